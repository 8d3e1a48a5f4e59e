"""Average precision and the minimum score, against figures worked by hand and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.results import Object
from resnetkit.tasks import rates
from resnetkit.tasks.detection import metrics, outcomes
from resnetkit.tasks.detection.predictor import Detections

A = (0, 0, 20, 20)
B = (30, 30, 50, 50)
FAR = (100, 0, 120, 20)


def truth(*boxes, difficult=(), crowd=()):
    """Return an image's objects, all of one class. `difficult` and `crowd` list their indices."""
    return Objects(
        size=(200, 200),
        boxes=np.float32(boxes).reshape(-1, 4),
        labels=np.zeros(len(boxes), int),
        difficult=np.isin(range(len(boxes)), difficult),
        crowd=np.isin(range(len(boxes)), crowd),
        outlines=(),
        frame=(200, 200),
    )


def answers(*boxes):
    """Return a model's answers for an image, with falling scores."""
    return [Object("a", 1 - rank / 10, box) for rank, box in enumerate(boxes)]


def average_precisions(truths, answers_by_image):
    """Return COCO's AP, then VOC's at 11 points and at all."""
    coco = metrics.coco_precisions(truths, answers_by_image, ["a"], of_masks=False).mean()
    matches = metrics.voc_matches(truths, answers_by_image, ["a"])
    object_count = sum(objects.counted.sum() for objects in truths)
    return coco, *metrics.voc_average_precision(matches, 0, object_count)


def test_average_precision_by_hand():
    # A hit, a false alarm, the first object again, and a hit. So the precision is 1 up to half of
    # the objects, and then a half.
    figures = average_precisions([truth(A, B)], [answers(A, FAR, A, B)])
    assert figures == pytest.approx((76 / 101, 8.5 / 11, 0.75))
    assert average_precisions([truth(A)], [[]]) == (0, 0, 0)


def test_an_answer_in_an_image_with_no_objects_is_a_false_alarm():
    figures = average_precisions([truth(), truth(A)], [answers(A), [Object("a", 0.9, A)]])
    assert figures == pytest.approx((0.5, 0.5, 0.5))


def test_hits_on_crowds_and_difficult_objects_change_nothing():
    marked = truth(A, B, (100, 100, 190, 190), difficult=[1], crowd=[2])
    with_extra_hits = answers(B, (110, 110, 130, 130), (150, 150, 170, 170), A)
    assert average_precisions([marked], [answers(A)]) == pytest.approx((1, 1, 1))
    assert average_precisions([marked], [with_extra_hits]) == pytest.approx((1, 1, 1))
    assert average_precisions([truth(A)], [with_extra_hits]) == pytest.approx((0.25, 0.25, 0.25))


def test_the_confusion_matrix_by_hand():
    corner, difficult = (60, 60, 80, 80), (150, 150, 170, 170)
    objects = replace(truth(A, B, corner, difficult, difficult=[3]), labels=np.array([0, 1, 1, 0]))
    split = Split.of_objects({"full": objects, "empty": truth()}, 2, None, LabelKind.BOXES)
    # A hit, the wrong class, the first object again, a difficult one, and one that scores too low.
    found = [*answers(A, B, A, difficult), Object("b", 0.2, corner)]
    matched = metrics.MatchedSplit(split, [Detections(found), Detections([])], ["a", "b"])
    by_image = outcomes.by_image(matched, np.full(5, 0.5))
    cells = {(cell.label, cell.predicted): cell.images for cell in outcomes.confusion(by_image)}
    assert cells == {("a", "a"): 1, ("b", "a"): 1, ("", "a"): 1, ("b", ""): 1}
    *_, miss, empty = outcomes.table(split.names, by_image)
    assert (miss, empty[:2]) == (["full", "b", "", 0.2, *corner], ["empty", None])


@pytest.mark.parametrize(
    ("mean", "shape", "copies"), [(0.05, 100, 1), (2, 100, 1), (2, 1, 1), (2, 1, 4)]
)
def test_the_interval_of_mistakes_for_each_image_holds_their_true_mean(mean, shape, copies):
    generator, groups = np.random.default_rng(0), np.arange(60).repeat(copies)
    held = []
    for _ in range(500):
        counts = generator.poisson(generator.gamma(shape, mean / shape, 60))[groups]
        low, high = rates.mean_count_interval(counts, groups)
        held.append(low <= mean <= high)
    assert 0.91 <= np.mean(held) <= 0.99


def test_voc_counts_both_end_pixels():
    assert metrics.voc_overlaps(np.array([1, 1, 10, 10]), np.array([1, 1, 10, 5])) == 0.5


@pytest.mark.parametrize("skill", [0.3, 1, 4])
def test_the_minimum_score_has_the_best_f1_on_scikit_learns_curve(skill):
    rng = np.random.default_rng(0)
    scores = np.sort(rng.integers(5, 96, 400))[::-1] / 100
    is_right = rng.random(400) < scores**skill
    precision, recall, thresholds = precision_recall_curve(is_right, scores)
    expected = thresholds[(precision * recall / (precision + recall)).argmax()]

    zeros = np.zeros(400, int)
    outcomes = np.where(is_right, 0, metrics.FALSE_ALARM)
    matches = metrics.VocMatches(zeros, zeros, zeros, scores, outcomes)
    assert metrics.best_min_score(matches, is_right.sum()) == expected


@pytest.mark.parametrize(("box", "min_score"), [(A, 0.5), (B, None)])
def test_the_minimum_score_is_the_default_if_all_tie_and_none_if_nothing_is_found(box, min_score):
    matches = metrics.voc_matches([truth(A)], [answers(box)], ["a"])
    assert metrics.best_min_score(matches, 1) == min_score
