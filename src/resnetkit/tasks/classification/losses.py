"""What a classifier minimises."""

import abc
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.tasks.classification.one_label import OneLabel
from resnetkit.tasks.classification.settings import LossSettings
from resnetkit.tasks.classification.several_labels import SeveralLabels
from resnetkit.training.step import StaticObjective


class Criterion(abc.ABC):
    """The part of a label scheme that needs torch. Logits and soft targets are (N, classes)."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        """For each image. `targets` are labels, or soft targets."""

    @abc.abstractmethod
    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def soft_targets(self, labels: Tensor, classes: int) -> Tensor: ...

    @abc.abstractmethod
    def activate(self, logits: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def log_probabilities(self, logits: Tensor) -> Tensor:
        """Of every outcome, along the last axis."""

    def divergence(self, logits: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        """Each image's KL divergence from the teacher. The squared temperature keeps the gradient's size."""
        own, wanted = self.log_probabilities(torch.stack([logits, teachers]) / temperature)
        return F.kl_div(own, wanted, reduction="none", log_target=True).sum(1) * temperature**2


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
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        smoothed = targets * (1 - smoothing) + smoothing / logits.shape[1]
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").sum(1)

    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        """An image is wrong if any one of its labels is."""
        return ((logits > 0) != labels).any(1)

    def soft_targets(self, labels: Tensor, classes: int) -> Tensor:
        return labels

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([F.logsigmoid(logits), F.logsigmoid(-logits)], -1)


CRITERIA: dict[str, Criterion] = {
    OneLabel.task: CrossEntropy(),
    SeveralLabels.task: BinaryCrossEntropy(),
}


class Objective(StaticObjective):
    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion,
        settings: LossSettings,
        batch_size: int,
        frozen_norms: bool,
    ) -> None:
        super().__init__()
        self.network, self.criterion, self.batch_size, self.frozen_norms = (
            network,
            criterion,
            batch_size,
            frozen_norms,
        )
        self.smoothing = settings.label_smoothing
        self.teacher_share, self.temperature = settings.teacher_share, settings.teacher_temperature

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self.frozen_norms and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(
        self,
        inputs: Tensor,
        labels: Tensor,
        weights: Tensor,
        soft_targets: Tensor | None = None,
        teacher_logits: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The micro-batch's share of the mean loss and error. `soft_targets` replace the labels in the loss only."""
        logits = self.network(inputs)
        losses = self.criterion.loss(
            logits, labels if soft_targets is None else soft_targets, self.smoothing
        )
        if teacher_logits is not None:
            losses = losses.lerp(
                self.criterion.divergence(logits, teacher_logits, self.temperature),
                self.teacher_share,
            )
        wrong = self.criterion.wrong(logits, labels) & (weights > 0)
        return (losses * weights).sum() / self.batch_size, wrong.sum() / self.batch_size
