"""What differs between one label an image and several, once there are logits.

This imports no torch. The part that needs it is `losses.Criterion`.

Shapes:
    logits, scores  (N, classes)
    labels          (N,) class numbers for one label; (N, classes) of bool for several
    rows            (N, ...): the little that evaluation keeps of each image's logits
"""

import abc
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import Split
from resnetkit.results import (
    ClassScore,
    Confusion,
    Coverage,
    Evaluation,
    Mistake,
    Prediction,
    Score,
)
from resnetkit.tasks.classification import metrics
from resnetkit.tasks.classification.metrics import ratio


@dataclass(frozen=True)
class IndexedMistake:
    mistake: Mistake
    image: int  # its position in the split
    disputed_class: int  # the one that was wrongly answered, or wrongly left out


class LabelScheme(abc.ABC):
    """How logits become answers, and how answers are scored against labels."""

    task: str

    # Answers

    @abc.abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """Return scores from 0 to 1."""

    @abc.abstractmethod
    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        """Return logits that `activate` turns into `scores`."""

    def scores(self, card: Card, logits: np.ndarray) -> np.ndarray:
        """Return the scores at the card's temperature."""
        return self.activate(logits / card.temperature)

    @abc.abstractmethod
    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction:
        """Return the prediction for one image's scores (classes,)."""

    # Evaluation

    @abc.abstractmethod
    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return what the methods below need of each image."""

    @abc.abstractmethod
    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        """Return the figures of the split called `name`.

        `thresholds` (N, classes) give each image its own, in place of any that the card has.
        """

    @abc.abstractmethod
    def score(self, evaluation: Evaluation) -> float:
        """Return the one figure that models are compared by."""

    def score_logits(self, card: Card, split: Split, logits: np.ndarray) -> float:
        """Return that figure for the logits of a split's images."""
        return self.score(self.evaluate(card, "", split, self.rows(card, logits, split.labels)))

    @abc.abstractmethod
    def mistakes(self, card: Card, split: Split, rows: np.ndarray) -> list[IndexedMistake]:
        """Return the images that the model gets wrong, the most firmly wrong first."""

    def image_scores(self, rows: np.ndarray) -> np.ndarray | None:
        """Return each image's own score, if `score` is their mean."""
        return None

    def coverage(self, rows: np.ndarray) -> list[Coverage]:
        """Return how many images are answered, and how well, at each of some minimum scores."""
        return []

    # Training

    def image_weights(self, split: Split, classes: int, balance: float) -> np.ndarray:
        """Return each image's weight in the loss, with a mean of 1."""
        return np.ones(len(split), np.float32)

    def default_thresholds(self, classes: int) -> tuple[float, ...] | None:
        """Return the thresholds of a card that is not calibrated."""
        return None

    def fit_thresholds(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, ...] | None:
        """Return the card's thresholds, from images that the model has not learnt from."""
        return None

    # Label errors

    @abc.abstractmethod
    def margins(self, logits: np.ndarray) -> np.ndarray:
        """Return logits with the same scores, in which 0 is just good enough to be answered."""

    @abc.abstractmethod
    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return (2, N): that of each image's labels if they are right, and after a random slip."""


class OneLabel(LabelScheme):
    """Exactly one label an image: softmax, top-1 accuracy and the confusion matrix."""

    task = "classify"
    # The columns of a row. With only these, a large split with many classes takes little memory.
    PREDICTED, SCORE, LABEL_SCORE, LABEL_RANK = range(4)
    COVERAGE_MIN_SCORES = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)

    def activate(self, logits: np.ndarray) -> np.ndarray:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(scores)

    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction:
        ranking = _named_scores(card, scores, _descending(scores)[:top])
        best = ranking[0]
        label = best.label if best.score >= min_score else None
        return Prediction(path, label, best.score, ranking)

    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scores = self.scores(card, logits)
        images = np.arange(len(labels))
        predicted = logits.argmax(1)
        label_logits = logits[images, labels, None]
        # A tie goes to the earlier class, as it does in argmax.
        is_earlier = np.arange(logits.shape[1]) < labels[:, None]
        beats_label = (logits > label_logits) | ((logits == label_logits) & is_earlier)
        columns = [predicted, scores[images, predicted], scores[images, labels], beats_label.sum(1)]
        return np.stack(columns, 1).astype(scores.dtype)

    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        classes, labels = card.classes, split.labels
        predicted = rows[:, self.PREDICTED].astype(np.int64)
        label_counts = np.bincount(labels, minlength=len(classes))
        predicted_counts = np.bincount(predicted, minlength=len(classes))
        hits = np.bincount(labels[labels == predicted], minlength=len(classes))
        per_class = []
        for index, label in enumerate(classes):
            precision = ratio(hits[index], predicted_counts[index])
            recall = ratio(hits[index], label_counts[index])
            per_class.append(ClassScore(label, int(label_counts[index]), precision, recall))
        pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        confusion = [
            Confusion(classes[label], classes[answer], images)
            for (label, answer), images in sorted(pairs.items())
        ]
        top1 = int(hits.sum()) / len(split)
        sample_size = metrics.effective_sample_size(split.group_numbers)
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            top1=top1,
            top5=float((rows[:, self.LABEL_RANK] < 5).mean()),
            interval=metrics.wilson(top1 * sample_size, sample_size),
            mirrored=card.preprocessing.mirror,
            per_class=per_class,
            confusion=confusion,
        )

    def score(self, evaluation: Evaluation) -> float:
        return evaluation.top1 or 0

    def mistakes(self, card: Card, split: Split, rows: np.ndarray) -> list[IndexedMistake]:
        """Rank by how low the label's score is. The winner's would favour similar classes."""
        is_wrong = rows[:, self.LABEL_RANK] > 0
        severity = 1 - rows[:, self.LABEL_SCORE].astype(np.float64)
        mistakes = []
        for image in _descending_where(severity, is_wrong):
            predicted = int(rows[image, self.PREDICTED])
            label = card.classes[split.labels[image]]
            score = float(rows[image, self.SCORE])
            mistake = Mistake(split.names[image], label, card.classes[predicted], score)
            mistakes.append(IndexedMistake(mistake, image, predicted))
        return mistakes

    def image_scores(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.LABEL_RANK] == 0

    def coverage(self, rows: np.ndarray) -> list[Coverage]:
        is_right = self.image_scores(rows)
        coverage = []
        for min_score in self.COVERAGE_MIN_SCORES:
            is_answered = rows[:, self.SCORE] >= min_score
            if is_answered.any():
                accuracy = float(is_right[is_answered].mean())
                coverage.append(Coverage(min_score, float(is_answered.mean()), accuracy))
        return coverage

    def image_weights(self, split: Split, classes: int, balance: float) -> np.ndarray:
        """Make every class count the same at a `balance` of 1, and every image at 0."""
        weights = split.counts(classes)[split.labels] ** -float(balance)
        return (weights / weights.mean()).astype(np.float32)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        return logits - logits.max(1, keepdims=True)

    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Take a slip to give any other class with the same chance."""
        if_right = margins[np.arange(len(labels)), labels] - np.log(np.exp(margins).sum(1))
        other_classes = max(1, margins.shape[1] - 1)
        with np.errstate(divide="ignore"):
            if_slipped = np.log(-np.expm1(if_right) / other_classes)
        return np.stack([if_right, if_slipped])


class SeveralLabels(LabelScheme):
    """Any number of labels an image: a sigmoid and a threshold for each class, mAP and F1.

    A row holds every class's score. Each threshold makes up for its class's rarity, so images are
    not weighted.
    """

    task = "multilabel"
    DEFAULT_THRESHOLD = 0.5
    MIN_POSITIVES = 3  # validation images of a class, for its threshold to be fitted

    def activate(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-logits))

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(scores) - np.log1p(-scores)

    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction:
        ranking = _named_scores(card, scores, _descending(scores)[:top])
        applies = scores >= np.maximum(np.array(card.thresholds), min_score)
        labels = _named_scores(card, scores, _descending_where(scores, applies))
        if not labels:
            return Prediction(path, None, ranking[0].score, ranking, labels)
        return Prediction(path, labels[0].label, labels[0].score, ranking, labels)

    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.scores(card, logits)

    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        """Give mAP and F1 as means over the classes that the split has."""
        assert card.thresholds is not None
        predicted = rows >= (np.array(card.thresholds) if thresholds is None else thresholds)
        label_counts = split.labels.sum(0)
        predicted_counts = predicted.sum(0)
        hits = (predicted & split.labels).sum(0)
        present = np.flatnonzero(label_counts).tolist()
        average_precisions = {
            index: metrics.average_precision(rows[:, index], split.labels[:, index])
            for index in present
        }
        f1_scores = 2 * hits[present] / (label_counts + predicted_counts)[present]
        per_class = [
            ClassScore(
                label,
                int(label_counts[index]),
                ratio(hits[index], predicted_counts[index]),
                ratio(hits[index], label_counts[index]),
                average_precisions.get(index),
                card.thresholds[index],
            )
            for index, label in enumerate(card.classes)
        ]
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            map=ratio(sum(average_precisions.values()), len(present)),
            f1=ratio(f1_scores.sum(), len(present)),
            mirrored=card.preprocessing.mirror,
            per_class=per_class,
        )

    def score(self, evaluation: Evaluation) -> float:
        return evaluation.map or 0

    def mistakes(self, card: Card, split: Split, rows: np.ndarray) -> list[IndexedMistake]:
        """Rank by the widest gap between a score and its label, among the classes that are wrong.

        A mistake's score is that class's: low if the model left it out, and high if it added it.
        """
        predicted = rows >= np.array(card.thresholds)
        gaps = np.where(predicted != split.labels, np.abs(rows - split.labels), -1)
        severity = gaps.max(1)

        def names(has_class: np.ndarray) -> str:
            return ", ".join(np.compress(has_class, card.classes)) or "(no label)"

        mistakes = []
        for image in _descending_where(severity, severity >= 0):
            disputed = int(gaps[image].argmax())
            labels, answers = names(split.labels[image]), names(predicted[image])
            mistake = Mistake(split.names[image], labels, answers, float(rows[image, disputed]))
            mistakes.append(IndexedMistake(mistake, image, disputed))
        return mistakes

    def default_thresholds(self, classes: int) -> tuple[float, ...]:
        return (self.DEFAULT_THRESHOLD,) * classes

    def fit_thresholds(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, ...]:
        thresholds = []
        for class_scores, is_positive in zip(scores.T, labels.T, strict=True):
            if is_positive.sum() >= self.MIN_POSITIVES:
                thresholds.append(metrics.best_threshold(class_scores, is_positive))
            else:
                thresholds.append(self.DEFAULT_THRESHOLD)
        return tuple(thresholds)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Take a slip to leave out one of the right labels, or as often to add another."""
        log_odds_against = np.where(labels, -margins, margins)
        if_right = -np.logaddexp(0, log_odds_against).sum(1)
        # Had the truth differed in one class, it would take one of this many slips to get here.
        label_count = labels.sum(1, keepdims=True)
        slips = 2 * np.where(labels, labels.shape[1] - label_count + 1, label_count + 1)
        if_slipped = if_right + np.logaddexp.reduce(log_odds_against - np.log(slips), 1)
        return np.stack([if_right, if_slipped])


def _named_scores(card: Card, scores: np.ndarray, classes: Iterable[int]) -> list[Score]:
    return [Score(card.classes[index], float(scores[index])) for index in classes]


def _descending(values: np.ndarray) -> np.ndarray:
    """Return the positions of `values`, the highest first. Ties keep their order."""
    return np.argsort(-values, kind="stable")


def _descending_where(values: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return those of the positions that are in `mask`."""
    order = _descending(values)
    return order[mask[order]].tolist()
