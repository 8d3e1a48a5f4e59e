"""The head and the order, on made-up features."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from resnetkit.labelling import suggestions
from resnetkit.labelling.ordering import GRID_SIZE, Ordering, PhotoFlags
from resnetkit.labelling.suggestions import (
    NO_LABEL,
    PENALTY,
    Embedding,
    PhotoVectors,
    SuggestionHead,
)


def clusters(count, seed, noise=1.2, classes=4):
    generator = np.random.default_rng(seed)
    truth = generator.integers(classes, size=count)
    points = 2 * np.eye(classes, 16)[truth] + noise * generator.standard_normal((count, 16))
    return torch.nn.functional.normalize(torch.tensor(points, dtype=torch.float32)), truth


def state(values, truth, answered, model_scores=None, trained_on=()):
    labels = np.full(len(truth), NO_LABEL)
    photos = np.arange(len(truth))
    labels[answered] = truth[answered]
    scores = torch.empty(len(truth), 0) if model_scores is None else model_scores
    vectors = PhotoVectors(np.ones(len(truth), bool), values, scores, np.isin(photos, trained_on))
    return vectors, labels, truth.max() + 1, range(scores.shape[1])


def fitted(*arguments):
    return SuggestionHead(*state(*arguments))


def ordering(values, *arguments, skipped=(), aided=(), **options):
    """Every label was given with no suggestion in view, except for those that are `aided`."""
    photos = np.arange(len(values))
    flags = PhotoFlags(
        np.isin(photos, skipped), ~np.isin(photos, aided), np.zeros(len(values), bool)
    )
    return Ordering(*state(values, *arguments, **options), flags)


def answer(values, truth, count):
    answered = []
    while len(answered) < count:
        _, grid = ordering(values, truth, answered).next_grid()
        if not len(grid):
            break
        answered += grid.tolist()
    return answered


@pytest.mark.parametrize("with_model", [False, True])
def test_the_head_and_its_left_out_scores_are_scikit_learns_ridge(with_model):
    (values, truth), answered = clusters(50, 0), np.arange(30)
    prior = values[:, :4].softmax(1) * with_model
    head = fitted(values, truth, answered, prior if with_model else None)

    def reference(rows):
        ridge = Ridge(PENALTY, fit_intercept=False).fit(
            values[rows], np.eye(4)[truth[rows]] - prior[rows].numpy()
        )
        return ridge.predict(values) + prior.numpy()

    assert head.scores(np.arange(50)).numpy() == pytest.approx(reference(answered), abs=1e-4)
    left_out = np.array([reference(np.delete(answered, at))[at] for at in range(5)])
    assert head.leave_one_out_scores(answered[:5]).numpy() == pytest.approx(left_out, abs=1e-4)


def test_a_class_without_photos_is_never_suggested():
    values, truth = clusters(200, 0)
    head = fitted(values, truth, np.flatnonzero(truth > 1)[:20])
    assert set(head.scores(np.arange(200)).argmax(1).tolist()) == {2, 3}


def test_the_estimate_is_true_of_new_photos_although_the_labelled_ones_are_the_hard_ones():
    page, naive, true, held = [], [], [], 0
    for seed in range(20):
        values, truth = clusters(600, seed, noise=0.9)
        answered = np.array(answer(values, truth, 150))
        now = ordering(values, truth, answered)
        new_values, new_truth = clusters(2000, 100 + seed, noise=0.9)
        head = fitted(
            torch.cat([values, new_values]), np.concatenate([truth, new_truth]), now.head.fitted_on
        )
        right = head.best_classes(np.arange(600, 2600)) == new_truth
        estimate = now.estimate()
        left_out = fitted(values, truth, answered).leave_one_out_scores(answered)
        page.append(estimate.right / estimate.photos)
        naive.append((left_out.argmax(1).numpy() == truth[answered]).mean())
        true.append(right.mean())
        held += estimate.interval[0] <= right.mean() <= estimate.interval[1]
    assert np.mean(page) == pytest.approx(np.mean(true), abs=0.04)
    assert np.mean(naive) < np.mean(true) - 0.1
    assert held >= 18


def test_accepting_suggestions_unseen_cannot_raise_the_estimate():
    values, _ = clusters(300, 0)
    truth = np.random.default_rng(1).integers(2, size=300)  # nothing can be learnt
    answered = [*range(60), *range(100, 110)]
    while True:
        now = ordering(values, truth, answered)
        photos = now.bulk(None)
        if not len(photos):
            break
        truth[photos] = now.head.best_classes(photos)
        answered += photos.tolist()
    assert len(answered) == 300
    assert now.estimate().photos == 60
    assert now.estimate().interval[0] < 0.5


def test_only_an_unbroken_run_of_checks_that_the_model_has_not_seen_counts():
    values, truth = clusters(300, 0)
    assert ordering(values, truth, [*range(15), *range(16, 200)]).estimate().photos == 15
    assert ordering(values, truth, list(range(1, 200))).estimate() is None
    assert ordering(values, truth, list(range(100)), trained_on=range(100)).estimate() is None


def test_a_label_that_may_be_an_accepted_suggestion_is_asked_again_before_it_counts():
    values, truth = clusters(300, 0)
    now = ordering(values, truth, list(range(300)), aided=range(4, 300))
    assert (now.estimate(), now.spot_checks()[0]) == (None, 4)
    assert "6 more photos" in now.needed_for_estimate()


def test_skipping_the_checks_that_the_head_gets_wrong_does_not_raise_the_estimate():
    values, truth = clusters(300, 0)
    honest = ordering(values, truth, np.arange(200))
    wrong = honest.checks[honest.head.best_classes(honest.checks) != truth[honest.checks]]
    assert len(wrong) > 5
    assert (
        ordering(values, truth, np.setdiff1d(np.arange(200), wrong), skipped=wrong).estimate()
        == honest.estimate()
    )


def test_no_photo_is_set_aside_where_there_can_be_no_estimate():
    assert [len(ordering(*clusters(count, 0), []).checks) for count in (49, 50)] == [0, 10]


def test_every_photo_comes_once_and_a_check_never_comes_with_a_suggestion():
    values, truth = clusters(100, 0)
    assert sorted(answer(values, truth, 999)) == list(range(100))
    now = ordering(values, truth, list(range(90, 100)))
    assert now.next_grid()[0] == "teach"
    assert min(*now.next_grid()[1], *now.bulk(None)) >= 20 > max(now.spot_checks())


def test_the_order_finds_rare_classes_and_beats_chance():
    gains = []
    for seed in range(5):
        values, truth = clusters(3000, seed, noise=0.3, classes=12)
        kept = (truth < 2) | (np.arange(3000) % 20 == 0)
        values, truth = values[kept], truth[kept]
        answered = answer(values, truth, 60)
        heads = (fitted(values, truth, photos) for photos in (answered, np.arange(len(answered))))
        ours, chance = (
            (head.best_classes(np.arange(len(truth))) == truth).mean() for head in heads
        )
        gains.append(ours - chance)
        assert len(set(truth[answered])) == 12
    assert np.mean(gains) > 0.05


def test_a_grid_has_one_of_a_burst_of_copies():
    values, truth = clusters(30, 0)
    _, photos = ordering(values.repeat(10, 1), np.tile(truth, 10), []).next_grid()
    assert len(set(photos % 30)) == GRID_SIZE


def test_a_wrong_label_comes_first_among_the_labelled():
    values, truth = clusters(80, 0, noise=0.3)
    truth[37] = (truth[37] + 1) % 4
    assert ordering(values, truth, np.arange(80)).worst_fitting(np.arange(80))[0] == 37


@pytest.mark.parametrize("batch", [1, 7, 100])
def test_the_embedding_is_a_pca_of_the_first_photos_however_they_arrive(monkeypatch, batch):
    monkeypatch.setattr(suggestions, "DIMENSIONS", 5)
    monkeypatch.setattr(suggestions, "PCA_SAMPLE", 40)
    features = np.random.default_rng(0).random((100, 60))
    made = Embedding(101, 0)
    for start in range(0, 100, batch):
        rows = features[start : start + batch]
        photos = list(range(start, start + len(rows)))
        made.add(photos, rows, rows[:, :0], np.zeros(len(rows), bool))
    reference = PCA(5).fit(features[:40]).transform(features)
    reference /= np.linalg.norm(reference, axis=1, keepdims=True)
    ours = made.vectors.values[:100, :5].numpy()
    assert ours @ ours.T == pytest.approx(reference @ reference.T, abs=1e-3)
    assert made.vectors.ready.tolist() == [True] * 100 + [False]
