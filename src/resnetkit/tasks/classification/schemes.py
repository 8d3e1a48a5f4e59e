"""What differs between one label an image and several, once there are logits.

This imports no torch. The part that needs it is in `losses.CRITERIA`.

Shapes:
    logits, scores  (N, classes)
    labels          (N,) class numbers for one label; (N, classes) of bool for several
    rows            (N, ...): what evaluation keeps of each image's logits
"""

import abc
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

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
    RocCurve,
    Score,
)
from resnetkit.tasks import rates, recall
from resnetkit.tasks.classification import metrics

ROC_CURVES = 10  # that a report draws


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

    @abc.abstractmethod
    def answered(self, card: Card, scores: np.ndarray) -> np.ndarray:
        """Return (N, classes) of bool: the labels that each image is given."""

    def best_classes(self, card: Card, scores: np.ndarray) -> np.ndarray:
        """Return (N,): the class that each image is given first."""
        return scores.argmax(1)

    # Evaluation

    @abc.abstractmethod
    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return what the methods below need of each image."""

    @abc.abstractmethod
    def class_scores(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the scores, if the rows keep them."""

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

    @abc.abstractmethod
    def score_logits(self, card: Card, split: Split, logits: np.ndarray) -> float:
        """Return that figure for the logits of a split's images."""

    def table(
        self, card: Card, split: Split, rows: np.ndarray, thresholds: np.ndarray | None = None
    ) -> Iterator[list[object]]:
        """Yield the rows of predictions.csv, from which `evaluate`'s figures follow."""
        scores = self.class_scores(rows)
        header: list[object] = ["path", "label", "predicted", "score"]
        if scores is not None:
            header += [f"score_{name}" for name in card.classes]
        yield header
        for image, (answers, score) in enumerate(self._answers_of_rows(card, rows, thresholds)):
            labels = ";".join(card.classes[label] for label in split.labels_of(image))
            predicted = ";".join(card.classes[answer] for answer in answers)
            all_scores = () if scores is None else scores[image]
            yield [split.names[image], labels, predicted, score, *all_scores]

    @abc.abstractmethod
    def _answers_of_rows(
        self, card: Card, rows: np.ndarray, thresholds: np.ndarray | None
    ) -> Iterator[tuple[list[int], float]]:
        """Yield the classes that each image is given, and its answer's score."""

    def roc_curves(self, card: Card, split: Split, rows: np.ndarray) -> list[RocCurve]:
        """Return the curves of the recall targets, and then of the classes with the least AUC."""
        scores = self.class_scores(rows)
        if scores is None:
            return []
        counts = split.counts(len(card.classes))
        areas = {}
        for label in np.flatnonzero((counts > 0) & (counts < len(split))).tolist():
            areas[label] = metrics.area_under_roc(scores[:, label], split.has_class(label))
        targets = card.recall_thresholds
        curves = []
        for label in sorted(areas, key=lambda label: (label not in targets, areas[label])):
            corners = metrics.roc_corners(scores[:, label], split.has_class(label))
            curves.append(RocCurve(card.classes[label], *corners))
            if len(curves) == ROC_CURVES:
                break
        return curves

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
    """Exactly one label an image: softmax, top-1 accuracy and the confusion matrix.

    The answer is the class with the best score, unless a recall target reaches its threshold.
    """

    task = "classify"
    # The columns of a row. Each class's score follows from CLASS_SCORES on, unless there are so
    # many classes that a large split would fill the memory.
    PREDICTED, SCORE, LABEL_SCORE, LABEL_RANK, CLASS_SCORES = range(5)
    MAX_CLASS_SCORES = 256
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
        best_class = self.best_classes(card, scores[None])
        (best,) = _named_scores(card, scores, best_class)
        is_sure = best.score >= _min_scores(card, min_score)[best_class[0]]
        return Prediction(path, best.label if is_sure else None, best.score, ranking)

    def answered(self, card: Card, scores: np.ndarray) -> np.ndarray:
        return self.best_classes(card, scores)[:, None] == np.arange(scores.shape[1])

    def best_classes(self, card: Card, scores: np.ndarray) -> np.ndarray:
        """Put first the recall targets that reach their thresholds."""
        priorities = scores.astype(np.float64)
        for label, threshold in card.recall_thresholds.items():
            priorities[scores[:, label] >= threshold, label] += 2
        return priorities.argmax(1)

    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scores = self.scores(card, logits)
        images = np.arange(len(labels))
        predicted = self.best_classes(card, scores)
        ranked = logits.copy()
        ranked[images, predicted] = np.inf
        label_logits = ranked[images, labels, None]
        # A tie goes to the earlier class, as it does in argmax.
        is_earlier = np.arange(logits.shape[1]) < labels[:, None]
        beats_label = (ranked > label_logits) | ((ranked == label_logits) & is_earlier)
        columns = [predicted, scores[images, predicted], scores[images, labels], beats_label.sum(1)]
        if len(card.classes) <= self.MAX_CLASS_SCORES:
            columns.append(scores)
        return np.column_stack(columns).astype(scores.dtype)

    def class_scores(self, rows: np.ndarray) -> np.ndarray | None:
        return rows[:, self.CLASS_SCORES :] if rows.shape[1] > self.CLASS_SCORES else None

    def _answers_of_rows(
        self, card: Card, rows: np.ndarray, thresholds: np.ndarray | None
    ) -> Iterator[tuple[list[int], float]]:
        for row in rows:
            yield [int(row[self.PREDICTED])], row[self.SCORE]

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
        answers = (predicted == label for label in range(len(classes)))
        per_class = _per_class(card, split, answers, self.class_scores(rows))
        pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        confusion = [
            Confusion(classes[label], classes[answer], images)
            for (label, answer), images in sorted(pairs.items())
        ]
        top1 = float((predicted == labels).mean())
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            top1=top1,
            top5=float((rows[:, self.LABEL_RANK] < 5).mean()),
            interval=rates.proportion_interval(top1, split.group_numbers),
            mirrored=card.preprocessing.mirror,
            per_class=per_class,
            confusion=confusion,
        )

    def score(self, evaluation: Evaluation) -> float:
        return evaluation.top1 or 0

    def score_logits(self, card: Card, split: Split, logits: np.ndarray) -> float:
        return float((self.best_classes(card, self.scores(card, logits)) == split.labels).mean())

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
        applies = scores >= np.maximum(np.array(card.thresholds), _min_scores(card, min_score))
        labels = _named_scores(card, scores, _descending_where(scores, applies))
        if not labels:
            return Prediction(path, None, ranking[0].score, ranking, labels)
        return Prediction(path, labels[0].label, labels[0].score, ranking, labels)

    def answered(
        self, card: Card, scores: np.ndarray, thresholds: np.ndarray | None = None
    ) -> np.ndarray:
        return scores >= (np.array(card.thresholds) if thresholds is None else thresholds)

    def rows(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.scores(card, logits)

    def class_scores(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def _answers_of_rows(
        self, card: Card, rows: np.ndarray, thresholds: np.ndarray | None
    ) -> Iterator[tuple[list[int], float]]:
        for scores, applies in zip(rows, self.answered(card, rows, thresholds), strict=True):
            answers = _descending_where(scores, applies)
            yield answers, scores[answers[0]] if answers else scores.max()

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
        predicted = self.answered(card, rows, thresholds)
        precisions = self._average_precisions(rows, split)
        present = list(precisions)
        hits = (predicted & split.labels).sum(0)
        f1_scores = 2 * hits[present] / (split.labels.sum(0) + predicted.sum(0))[present]
        per_class = [
            replace(
                score, average_precision=precisions.get(label), threshold=card.thresholds[label]
            )
            for label, score in enumerate(_per_class(card, split, predicted.T, rows))
        ]
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            map=rates.ratio(sum(precisions.values()), len(present)),
            f1=rates.ratio(f1_scores.sum(), len(present)),
            mirrored=card.preprocessing.mirror,
            per_class=per_class,
        )

    def score(self, evaluation: Evaluation) -> float:
        return evaluation.map or 0

    def score_logits(self, card: Card, split: Split, logits: np.ndarray) -> float:
        precisions = self._average_precisions(self.scores(card, logits), split)
        return rates.ratio(sum(precisions.values()), len(precisions)) or 0

    def _average_precisions(self, scores: np.ndarray, split: Split) -> dict[int, float]:
        """Return that of each class that the split has."""
        return {
            label: metrics.average_precision(scores[:, label], split.labels[:, label])
            for label in np.flatnonzero(split.labels.any(0)).tolist()
        }

    def mistakes(self, card: Card, split: Split, rows: np.ndarray) -> list[IndexedMistake]:
        """Rank by the widest gap between a score and its label, among the classes that are wrong.

        A mistake's score is that class's: low if the model left it out, and high if it added it.
        """
        predicted = self.answered(card, rows)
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


def _per_class(
    card: Card, split: Split, answers: Iterable[np.ndarray], scores: np.ndarray | None
) -> list[ClassScore]:
    """Return each class's figures. `answers` has a mask for each, of the images that get it."""
    per_class = []
    for label, is_answered in enumerate(answers):
        column = None if scores is None else scores[:, label]
        name, is_positive = card.classes[label], split.has_class(label)
        per_class.append(
            metrics.class_score(name, is_positive, is_answered, column, split.group_numbers)
        )
    return recall.with_targets(per_class, card)


def _min_scores(card: Card, min_score: float) -> np.ndarray:
    """Return each class's `--min-score`, which never undoes the threshold of a `--recall`."""
    min_scores = np.full(len(card.classes), float(min_score))
    for label, threshold in card.recall_thresholds.items():
        min_scores[label] = min(min_score, threshold)
    return min_scores


def _named_scores(card: Card, scores: np.ndarray, classes: Iterable[int]) -> list[Score]:
    return [Score(card.classes[index], float(scores[index])) for index in classes]


def _descending(values: np.ndarray) -> np.ndarray:
    """Return the positions of `values`, the highest first. Ties keep their order."""
    return np.argsort(-values, kind="stable")


def _descending_where(values: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return those of the positions that are in `mask`."""
    order = _descending(values)
    return order[mask[order]].tolist()
