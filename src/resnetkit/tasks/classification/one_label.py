"""Exactly one label an image: softmax, top-1 accuracy and the confusion matrix."""

from collections import Counter

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import Split
from resnetkit.results import ClassScore, Confusion, Coverage, Evaluation, Mistake, Prediction
from resnetkit.tasks.classification.metrics import independent_count, ratio, wilson
from resnetkit.tasks.classification.scheme import LabelScheme, RankedMistake, best_first, ranked

# The columns of an image's row. With these four, a large split costs little memory however many classes there are.
PREDICTED, SCORE, LABEL_SCORE, LABEL_RANK = range(4)
MIN_SCORES = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


class OneLabel(LabelScheme):
    task = "classify"

    def activate(self, logits: np.ndarray) -> np.ndarray:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(scores)

    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction:
        best = ranked(card, scores, best_first(scores)[:top])
        return Prediction(
            path, best[0].label if best[0].score >= min_score else None, best[0].score, best
        )

    def results(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scores, images, best = self.scores(card, logits), np.arange(len(labels)), logits.argmax(1)
        own = logits[images, labels, None]
        # A tie goes to the earlier class, as it does in argmax.
        ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))
        return np.stack(
            [best, scores[images, best], scores[images, labels], ahead.sum(1)], 1
        ).astype(scores.dtype)

    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        classes, labels, predicted = card.classes, split.labels, rows[:, PREDICTED].astype(np.int64)
        actual, called, hits = (
            np.bincount(x, minlength=len(classes))
            for x in (labels, predicted, labels[labels == predicted])
        )
        cells = sorted(Counter(zip(labels.tolist(), predicted.tolist(), strict=True)).items())
        top1, count = int(hits.sum()) / len(split), independent_count(split.group_numbers)
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            top1=top1,
            top5=float((rows[:, LABEL_RANK] < 5).mean()),
            interval=wilson(top1 * count, count),
            mirrored=card.preprocessing.mirror,
            per_class=[
                ClassScore(
                    label, int(actual[at]), ratio(hits[at], called[at]), ratio(hits[at], actual[at])
                )
                for at, label in enumerate(classes)
            ],
            confusion=[
                Confusion(classes[label], classes[answer], count)
                for (label, answer), count in cells
            ],
        )

    def score(self, result: Evaluation) -> float:
        return result.top1 or 0

    def mistakes(
        self, card: Card, split: Split, rows: np.ndarray, limit: int
    ) -> list[RankedMistake]:
        """Ranked by how low the label's score is. The winner's score would favour confusions of similar classes."""
        firmness = np.where(
            rows[:, LABEL_RANK] > 0, 1 - rows[:, LABEL_SCORE].astype(np.float64), -1
        )
        worst = [
            (at, int(rows[at, PREDICTED]))
            for at in best_first(firmness)[:limit].tolist()
            if firmness[at] >= 0
        ]
        return [
            (
                at,
                answer,
                Mistake(
                    split.names[at],
                    card.classes[split.labels[at]],
                    card.classes[answer],
                    float(rows[at, SCORE]),
                ),
            )
            for at, answer in worst
        ]

    def margins(self, logits: np.ndarray) -> np.ndarray:
        return logits - logits.max(1, keepdims=True)

    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A slip gives any other class alike."""
        own = margins[np.arange(len(labels)), labels] - np.log(np.exp(margins).sum(1))
        with np.errstate(divide="ignore"):
            return np.stack([own, np.log(-np.expm1(own) / max(1, margins.shape[1] - 1))])

    def image_scores(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, LABEL_RANK] == 0

    def coverage(self, rows: np.ndarray) -> list[Coverage]:
        answered, right = (
            {bar: rows[:, SCORE] >= bar for bar in MIN_SCORES},
            rows[:, LABEL_RANK] == 0,
        )
        return [
            Coverage(bar, float(mask.mean()), float(right[mask].mean()))
            for bar, mask in answered.items()
            if mask.any()
        ]

    def image_weights(self, split: Split, classes: int, balance: float) -> np.ndarray:
        """At a `balance` of 1 every class counts the same; at 0 every image does."""
        weights = split.counts(classes)[split.labels] ** -float(balance)
        return (weights / weights.mean()).astype(np.float32)
