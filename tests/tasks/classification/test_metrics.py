"""Figures and calibration against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from helpers import labelled
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from resnetkit.config.card import Card, Preprocessing
from resnetkit.tasks import rates, registry
from resnetkit.tasks.classification import metrics, selection

CARD = Card(architecture="resnet18", classes=tuple("abcdefg"), preprocessing=Preprocessing(size=32))
SEVERAL = CARD.changed(task="multilabel", thresholds=(0.5,) * 7)


def evaluate(card, logits, labels):
    rows = scheme(card).rows(card, logits.numpy(), labels)
    return scheme(card).evaluate(card, "val", labelled([""] * len(labels), labels), rows)


def scheme(card):
    return registry.named(card.task).scheme


@pytest.mark.parametrize("seed", range(5))
def test_one_label(seed):
    generator = np.random.default_rng(seed)
    logits, labels = generator.normal(size=(90, 7)), generator.integers(7, size=90)
    result = evaluate(CARD, torch.from_numpy(logits), labels)
    precision, recall, _, _ = reference.precision_recall_fscore_support(labels, logits.argmax(1))
    assert result.top1 == pytest.approx(reference.accuracy_score(labels, logits.argmax(1)))
    assert result.top5 == pytest.approx(reference.top_k_accuracy_score(labels, logits, k=5))
    assert [score.precision for score in result.per_class] == pytest.approx(precision)
    assert [score.recall for score in result.per_class] == pytest.approx(recall)


@pytest.mark.parametrize("seed", range(5))
def test_several_labels_with_tied_scores(seed):
    generator = np.random.default_rng(seed)
    logits, labels = generator.normal(size=(60, 7)).round() + 0.5, generator.random((60, 7)) < 0.3
    result = evaluate(SEVERAL, torch.from_numpy(logits), labels)
    assert result.map == pytest.approx(reference.average_precision_score(labels, logits))
    assert result.f1 == pytest.approx(reference.f1_score(labels, logits > 0, average="macro"))


@pytest.mark.parametrize("card", [CARD, SEVERAL], ids=lambda card: card.task)
@pytest.mark.parametrize("seed", range(3))
def test_each_class_against_the_others_with_tied_scores(card, seed):
    generator = np.random.default_rng(seed)
    logits = np.tile(generator.normal(size=(30, 7)), (3, 1))
    labels = generator.integers(7, size=90) if card is CARD else generator.random((90, 7)) < 0.3
    split, scores = labelled([""] * 90, labels), scheme(card).scores(card, logits)
    answers = np.eye(7, dtype=bool)[logits.argmax(1)] if card is CARD else logits > 0
    curves = scheme(card).roc_curves(card, split, scheme(card).rows(card, logits, labels))
    for label, score in enumerate(evaluate(card, torch.from_numpy(logits), labels).per_class):
        truth = split.has_class(label)
        spared, alarms, misses, hits = reference.confusion_matrix(truth, answers[:, label]).ravel()
        assert score.auc == pytest.approx(reference.roc_auc_score(truth, scores[:, label]))
        assert score.false_alarms == alarms
        for rate, interval, right, wrong in (
            (score.recall, score.recall_interval, hits, misses),
            (score.specificity, score.specificity_interval, spared, alarms),
        ):
            test = stats.binomtest(right, right + wrong)
            assert rate == pytest.approx(test.statistic)
            assert interval == pytest.approx(test.proportion_ci(method="wilson"), abs=1e-6)
        (curve,) = [curve for curve in curves if curve.label == score.label]
        drawn_area = reference.auc(curve.false_alarm_rates, curve.recalls)
        assert drawn_area == pytest.approx(score.auc, abs=1e-3)


@pytest.mark.parametrize("gap", [0.5, 2, 3.5])
def test_the_interval_of_an_auc_holds_the_true_one(gap):
    generator, is_positive = np.random.default_rng(0), np.arange(60) < 15
    true_auc, held = stats.norm.cdf(gap / 2**0.5), []
    for _ in range(400):
        auc = metrics.area_under_roc(generator.normal(gap * is_positive + 10), is_positive)
        low, high = metrics.auc_interval(auc, 15, 45)
        held.append(low <= true_auc <= high and high - low < 0.35)
    assert np.mean(held) >= 0.92


def test_an_unlikely_label_is_listed_before_a_confusion_of_two_classes():
    scores = torch.tensor(
        [[0.05, 0.9, *[0.01] * 5], [0.001, 0.249, *[0.15] * 5], [0.4, *[0.1] * 6]]
    )
    split = labelled(["confused", "unlikely", "right"], np.zeros(3, np.int64))
    rows = scheme(CARD).rows(CARD, scores.log().numpy(), split.labels)
    mistakes = scheme(CARD).mistakes(CARD, split, rows)
    assert [indexed.mistake.path for indexed in mistakes] == ["unlikely", "confused"]


@given(st.integers(0, 500), st.integers(1, 500))
def test_the_interval_is_wilsons(hits, misses):
    expected = stats.binomtest(hits, hits + misses).proportion_ci(method="wilson")
    assert rates.wilson(hits, hits + misses) == pytest.approx(tuple(expected), abs=1e-6)


def test_calibration_undoes_overconfidence():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 7)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    card = selection.calibrate(scheme(CARD), CARD, 3 * logits.numpy(), labels)
    assert card.temperature == pytest.approx(3, rel=0.05)


def test_each_threshold_has_the_best_f1():
    generator = np.random.default_rng(0)
    labels = generator.random((200, 7)) < 0.2
    logits = torch.from_numpy(labels + generator.normal(size=(200, 7)) - np.arange(7) / 2)
    best_f1 = []
    for column in range(7):
        precision, recall, _ = reference.precision_recall_curve(
            labels[:, column], logits[:, column]
        )
        best_f1.append((2 * precision * recall / (precision + recall + 1e-12)).max())
    card = selection.calibrate(scheme(SEVERAL), SEVERAL, logits.numpy(), labels)
    assert evaluate(card, logits, labels).f1 == pytest.approx(np.mean(best_f1))
