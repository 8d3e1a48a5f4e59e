"""The losses of logits against labels, for classifiers and for linear probes.

Shapes:
    logits, soft targets  (N, classes)
    labels                (N,) class numbers, or (N, classes) of bool for several labels
"""

import abc

import torch
import torch.nn.functional as F
from torch import Tensor


class Criterion(abc.ABC):
    """What makes logits a softmax over the classes, or a sigmoid for each."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        """Return each image's loss. `targets` are labels, or soft targets."""

    @abc.abstractmethod
    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return whether each image is answered wrongly."""

    @abc.abstractmethod
    def soft_targets(self, labels: Tensor, classes: int) -> Tensor:
        """Return the labels with a column for each class."""

    @abc.abstractmethod
    def activate(self, logits: Tensor) -> Tensor:
        """Return scores from 0 to 1."""

    @abc.abstractmethod
    def log_probabilities(self, logits: Tensor) -> Tensor:
        """Return the log-probability of every outcome, along the last axis."""

    def divergence(self, logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        """Return each image's KL divergence from the teacher.

        It is multiplied by the squared temperature, which keeps the gradient's size.
        """
        softened = torch.stack([logits, teacher_logits]) / temperature
        student, teacher = self.log_probabilities(softened)
        return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1) * temperature**2


class CrossEntropy(Criterion):
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)

    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(1) != labels

    def soft_targets(self, labels: Tensor, classes: int) -> Tensor:
        return F.one_hot(labels, classes)

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)


class BinaryCrossEntropy(Criterion):
    """For several labels. An image is wrong if any one of its labels is."""

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        smoothed = targets * (1 - smoothing) + smoothing / logits.shape[1]
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").sum(1)

    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits > 0) != labels).any(1)

    def soft_targets(self, labels: Tensor, classes: int) -> Tensor:
        return labels

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([F.logsigmoid(logits), F.logsigmoid(-logits)], -1)
