"""The estimate of how many labels are wrong, on made-up logits whose errors are known."""

import itertools

import numpy as np
import pytest
from helpers import labelled
from scipy.special import expit, softmax

from resnetkit.config.card import Card, Preprocessing
from resnetkit.tasks.classification import diagnostics
from resnetkit.tasks.classification.schemes import OneLabel, SeveralLabels


def label_errors(logits, labels, folds=None):
    """Return the estimate, and the positions that are listed."""
    scheme = OneLabel() if labels.ndim == 1 else SeveralLabels()
    classes = logits.shape[1]
    card = Card(
        architecture="resnet18",
        classes=[str(number) for number in range(classes)],
        preprocessing=Preprocessing(size=32),
        thresholds=scheme.default_thresholds(classes),
    )
    split = labelled([str(number) for number in range(len(labels))], labels)
    folds = np.arange(len(labels)) % 5 if folds is None else folds
    errors = diagnostics.find_label_errors(
        scheme, card, split, folds, np.array_split(logits.astype(np.float32), 3)
    )
    return errors.estimate, [mistake.image for mistake in errors.mistakes]


def simulated(images, classes, swapped, signal=3.0):
    """Return logits that are often wrong, and labels of which the first `swapped` are."""
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=images)
    logits = generator.normal(size=(images, classes)) + signal * np.eye(classes)[labels]
    labels[:swapped] = (labels[:swapped] + generator.integers(1, classes, swapped)) % classes
    return logits, labels


@pytest.mark.parametrize(("classes", "swapped"), [(2, 50), (10, 50), (10, 200), (40, 50)])
def test_the_estimate_is_near_the_number_swapped_and_the_list_stops_there(classes, swapped):
    estimate, listed = label_errors(*simulated(1000, classes, swapped, signal=3 + classes / 40))
    assert estimate == len(listed) == pytest.approx(swapped, rel=0.35)
    assert sum(image < swapped for image in listed) >= 0.7 * swapped


@pytest.mark.parametrize("images", [100, 1000])
@pytest.mark.parametrize("signal", [0, 2, 50])
def test_clean_labels_get_a_short_list_however_hard_the_images(images, signal):
    estimate, listed = label_errors(*simulated(images, 10, 0, signal))
    assert len(listed) <= estimate <= (0.05 * images if signal < 50 else 0)


def test_the_estimate_counts_past_the_longest_list(monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_LISTED_ERRORS", 5)
    estimate, listed = label_errors(*simulated(300, 3, 20, signal=20))
    assert (estimate, len(listed), max(listed) < 20) == (pytest.approx(20, abs=3), 5, True)


def test_classes_that_the_heads_hardly_saw_are_not_judged():
    logits, labels = simulated(200, 2, 1, signal=20)
    logits, folds = np.pad(logits, ((0, 0), (0, 2)), constant_values=-20), np.arange(200) % 5
    labels[10:13] = 2  # a tiny class
    labels[20:40], folds[20:40] = 3, 0  # and one that lies in a single fold
    assert label_errors(logits, labels, folds) == (1, [0])
    assert label_errors(logits[10:13], labels[10:13]) == (0, [])


def test_several_labels_an_image():
    generator = np.random.default_rng(0)
    labels = generator.random((600, 8)) < 0.25
    logits = generator.normal(size=labels.shape) + 2.5 * np.where(labels, 1, -1)
    assert label_errors(logits, labels)[0] <= 6
    labels[np.arange(40), generator.integers(8, size=40)] ^= True
    estimate, listed = label_errors(logits, labels)
    assert estimate == pytest.approx(40, rel=0.25)
    assert sum(image < 40 for image in listed) >= 30


LOGITS = np.array([[0.5, -1, 2]])


def test_one_labels_likelihoods_equal_a_sum_over_every_true_label():
    scores, scheme = softmax(LOGITS[0]), OneLabel()
    likelihoods = np.exp(scheme.log_likelihoods(scheme.margins(LOGITS), np.array([1])))
    assert likelihoods[:, 0] == pytest.approx([scores[1], (scores[0] + scores[2]) / 2])


def test_several_labels_likelihoods_equal_a_sum_over_every_set_of_true_labels():
    labels = np.array([True, False, False])
    if_right = if_slipped = 0
    for truth in map(np.array, itertools.product([False, True], repeat=3)):
        chance = np.where(truth, expit(LOGITS[0]), expit(-LOGITS[0])).prod()
        changed = truth != labels
        if not changed.any():
            if_right += chance
        elif changed.sum() == 1:  # half of all slips add a label, and half leave one out
            if_slipped += chance / (2 * (truth == truth[changed][0]).sum())
    likelihoods = np.exp(SeveralLabels().log_likelihoods(LOGITS, labels[None]))
    assert likelihoods[:, 0] == pytest.approx([if_right, if_slipped])
