"""Any number of labels an image: a sigmoid and a threshold for each class, mAP and F1.

An image's row holds every class's score. Each threshold makes up for its class's rarity, so images are not weighted.
"""

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import Split
from resnetkit.results import ClassScore, Evaluation, Mistake, Prediction
from resnetkit.tasks.classification.metrics import average_precision, best_threshold, ratio
from resnetkit.tasks.classification.scheme import LabelScheme, RankedMistake, best_first, ranked

DEFAULT_THRESHOLD = 0.5
FEWEST_POSITIVES = 3  # validation images of a class, for its threshold to be fitted
NO_LABEL = "(no label)"


class SeveralLabels(LabelScheme):
    task = "multilabel"

    def activate(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-logits))

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(scores) - np.log1p(-scores)

    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction:
        order, applies = (
            best_first(scores),
            scores >= np.maximum(np.array(card.thresholds), min_score),
        )
        best, labels = (
            ranked(card, scores, order[:top]),
            ranked(card, scores, order[applies[order]]),
        )
        return Prediction(
            path, labels[0].label if labels else None, (labels or best)[0].score, best, labels
        )

    def results(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.scores(card, logits)

    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        """mAP and F1 are means over the classes that the split has."""
        assert card.thresholds is not None
        applied = rows >= (np.array(card.thresholds) if thresholds is None else thresholds)
        actual, called, hits = split.labels.sum(0), applied.sum(0), (applied & split.labels).sum(0)
        present = np.flatnonzero(actual).tolist()
        precisions = {at: average_precision(rows[:, at], split.labels[:, at]) for at in present}
        return Evaluation(
            task=self.task,
            split=name,
            images=len(split),
            map=ratio(sum(precisions.values()), len(present)),
            f1=ratio((2 * hits[present] / (actual + called)[present]).sum(), len(present)),
            mirrored=card.preprocessing.mirror,
            per_class=[
                ClassScore(
                    label,
                    int(actual[at]),
                    ratio(hits[at], called[at]),
                    ratio(hits[at], actual[at]),
                    precisions.get(at),
                    threshold,
                )
                for at, (label, threshold) in enumerate(
                    zip(card.classes, card.thresholds, strict=True)
                )
            ],
        )

    def score(self, result: Evaluation) -> float:
        return result.map or 0

    def mistakes(
        self, card: Card, split: Split, rows: np.ndarray, limit: int
    ) -> list[RankedMistake]:
        """Ranked by the widest gap between a score and its label, among the classes that are wrong.

        A mistake's score is that class's own: low if the model left the class out, and high if it added it.
        """
        applied = rows >= np.array(card.thresholds)
        gaps = np.where(applied != split.labels, np.abs(rows - split.labels), -1)
        firmness = gaps.max(1)

        def names(flags: np.ndarray) -> str:
            return ", ".join(np.compress(flags, card.classes)) or NO_LABEL

        worst = []
        for image in best_first(firmness)[:limit].tolist():
            if firmness[image] >= 0:
                disputed = int(gaps[image].argmax())
                labelled, predicted = names(split.labels[image]), names(applied[image])
                mistake = Mistake(
                    split.names[image], labelled, predicted, float(rows[image, disputed])
                )
                worst.append((image, disputed, mistake))
        return worst

    def margins(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A slip leaves out one of the right labels, or as often adds one of the others."""
        against, count = np.where(labels, -margins, margins), labels.sum(1, keepdims=True)
        own = -np.logaddexp(0, against).sum(1)
        slips = 2 * np.where(
            labels, labels.shape[1] - count + 1, count + 1
        )  # had this class been otherwise
        return np.stack([own, own + np.logaddexp.reduce(against - np.log(slips), 1)])

    def thresholds(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, ...]:
        return tuple(
            best_threshold(own, positive)
            if positive.sum() >= FEWEST_POSITIVES
            else DEFAULT_THRESHOLD
            for own, positive in zip(scores.T, labels.T, strict=True)
        )

    def default_thresholds(self, classes: int) -> tuple[float, ...]:
        return (DEFAULT_THRESHOLD,) * classes
