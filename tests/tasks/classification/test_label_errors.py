"""The estimate of how many labels are wrong, on made-up logits whose errors are known."""

import itertools

import numpy as np
import pytest
from helpers import labelled
from scipy.special import expit, softmax

from resnetkit.config.card import Card, Preprocessing
from resnetkit.tasks.classification import label_errors
from resnetkit.tasks.classification.one_label import OneLabel
from resnetkit.tasks.classification.several_labels import SeveralLabels


def found(logits, labels, folds=None):
    """The estimate, and the positions that are listed."""
    scheme, classes = OneLabel() if labels.ndim == 1 else SeveralLabels(), logits.shape[1]
    card = Card(
        architecture="resnet18",
        classes=[str(at) for at in range(classes)],
        preprocessing=Preprocessing(size=32),
        thresholds=scheme.default_thresholds(classes),
    )
    split = labelled([str(at) for at in range(len(labels))], labels)
    folds = np.arange(len(labels)) % 5 if folds is None else folds
    errors = label_errors.find(
        scheme, card, split, folds, np.array_split(logits.astype(np.float32), 3)
    )
    return errors.estimate, [at for at, _, _ in errors.mistakes]


def simulated(images, classes, swapped, signal=3.0):
    """Logits that are often wrong, and labels of which the first `swapped` are."""
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=images)
    logits = generator.normal(size=(images, classes)) + signal * np.eye(classes)[labels]
    labels[:swapped] = (labels[:swapped] + generator.integers(1, classes, swapped)) % classes
    return logits, labels


@pytest.mark.parametrize(("classes", "swapped"), [(2, 50), (10, 50), (10, 200), (40, 50)])
def test_the_estimate_is_near_the_number_swapped_and_the_list_stops_there(classes, swapped):
    estimate, listed = found(*simulated(1000, classes, swapped, signal=3 + classes / 40))
    assert estimate == len(listed) == pytest.approx(swapped, rel=0.35)
    assert sum(at < swapped for at in listed) >= 0.7 * swapped


@pytest.mark.parametrize("images", [100, 1000])
@pytest.mark.parametrize("signal", [0, 2, 50])
def test_clean_labels_get_a_short_list_however_hard_the_images(images, signal):
    estimate, listed = found(*simulated(images, 10, 0, signal))
    assert len(listed) <= estimate <= (0.05 * images if signal < 50 else 0)


def test_the_estimate_counts_past_the_longest_list(monkeypatch):
    monkeypatch.setattr(label_errors, "MOST_LISTED", 5)
    estimate, listed = found(*simulated(300, 3, 20, signal=20))
    assert (estimate, len(listed), max(listed) < 20) == (pytest.approx(20, abs=3), 5, True)


def test_classes_that_the_heads_hardly_saw_are_not_judged():
    logits, labels = simulated(200, 2, 1, signal=20)
    logits, folds = np.pad(logits, ((0, 0), (0, 2)), constant_values=-20), np.arange(200) % 5
    labels[10:13], labels[20:40], folds[20:40] = (
        2,
        3,
        0,
    )  # a tiny class, and one that lies in a single fold
    assert found(logits, labels, folds) == (1, [0])
    assert found(logits[10:13], labels[10:13]) == (0, [])


def test_several_labels_an_image():
    generator = np.random.default_rng(0)
    labels = generator.random((600, 8)) < 0.25
    logits = generator.normal(size=labels.shape) + 2.5 * np.where(labels, 1, -1)
    assert found(logits, labels)[0] <= 6
    labels[np.arange(40), generator.integers(8, size=40)] ^= True
    estimate, listed = found(logits, labels)
    assert estimate == pytest.approx(40, rel=0.25)
    assert sum(at < 40 for at in listed) >= 30


def test_the_likelihoods_equal_a_sum_over_every_true_label():
    logits = np.array([[0.5, -1, 2]])
    scores, scheme = softmax(logits[0]), OneLabel()
    assert np.exp(scheme.log_likelihoods(scheme.margins(logits), np.array([1])))[
        :, 0
    ] == pytest.approx([scores[1], (scores[0] + scores[2]) / 2])
    given, expected = np.array([True, False, False]), [0, 0]
    for truth in map(np.array, itertools.product([False, True], repeat=3)):
        chance, changed = (
            np.where(truth, expit(logits[0]), expit(-logits[0])).prod(),
            truth != given,
        )
        if changed.sum() < 2:
            expected[changed.sum()] += chance / (
                2 * (truth == truth[changed][0]).sum() if changed.any() else 1
            )
    assert np.exp(SeveralLabels().log_likelihoods(logits, given[None]))[:, 0] == pytest.approx(
        expected
    )
