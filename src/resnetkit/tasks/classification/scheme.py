"""What differs between one label an image and several, once there are logits. This imports no torch."""

import abc
from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import Split
from resnetkit.results import Coverage, Evaluation, Mistake, Prediction, Score

RankedMistake = tuple[
    int, int, Mistake
]  # with the image's position, and that of the class at issue


@dataclass(frozen=True)
class BatchOutputs:
    """All that a network or its export gives for a batch."""

    logits: np.ndarray  # (N, classes)
    embeddings: (
        np.ndarray | None
    )  # (N, features): what the last layer takes. Older exports do not give them.
    distances: np.ndarray | None  # (N,): from the training features, if the model has their summary


class LabelScheme(abc.ABC):
    """`rows` are per-image results: what `results` keeps of each image's logits."""

    task: str

    @abc.abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """From logits (N, classes) to scores from 0 to 1."""

    @abc.abstractmethod
    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        """The inverse of `activate`."""

    @abc.abstractmethod
    def answer(
        self, card: Card, path: str | None, scores: np.ndarray, top: int, min_score: float
    ) -> Prediction: ...

    @abc.abstractmethod
    def results(self, card: Card, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A row for each image."""

    @abc.abstractmethod
    def evaluate(
        self,
        card: Card,
        name: str,
        split: Split,
        rows: np.ndarray,
        thresholds: np.ndarray | None = None,
    ) -> Evaluation:
        """`thresholds` (N, classes) give each image its own, in place of any that the card has."""

    @abc.abstractmethod
    def score(self, result: Evaluation) -> float: ...

    @abc.abstractmethod
    def mistakes(
        self, card: Card, split: Split, rows: np.ndarray, limit: int
    ) -> list[RankedMistake]:
        """The images that the model gets most firmly wrong, the worst first."""

    @abc.abstractmethod
    def margins(self, logits: np.ndarray) -> np.ndarray:
        """Logits with the same scores, in which 0 means that a class is just good enough to be answered."""

    @abc.abstractmethod
    def log_likelihoods(self, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(2, N): of each image's labels if they are right, and if they are the right ones after a random slip."""

    def image_scores(self, rows: np.ndarray) -> np.ndarray | None:
        """Each image's own score, if `score` is their mean."""
        return None

    def coverage(self, rows: np.ndarray) -> list[Coverage]:
        return []

    def thresholds(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, ...] | None:
        """The card's thresholds, fitted to validation images."""
        return None

    def default_thresholds(self, classes: int) -> tuple[float, ...] | None:
        return None

    def image_weights(self, split: Split, classes: int, balance: float) -> np.ndarray:
        """Each image's weight in the loss, with a mean of 1."""
        return np.ones(len(split), np.float32)

    def scores(self, card: Card, logits: np.ndarray) -> np.ndarray:
        return self.activate(logits / card.temperature)

    def evaluate_logits(
        self, card: Card, name: str, split: Split, logits: np.ndarray
    ) -> Evaluation:
        return self.evaluate(card, name, split, self.results(card, logits, split.labels))


def ranked(card: Card, scores: np.ndarray, positions: np.ndarray) -> list[Score]:
    """The classes at `positions`, with their scores."""
    return [Score(card.classes[at], float(scores[at])) for at in positions]


def best_first(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")
