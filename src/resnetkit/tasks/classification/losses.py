"""What a classifier minimises.

Shapes:
    logits, soft targets  (N, classes)
    labels                (N,) class numbers, or (N, classes) of bool for several labels
    weights               (N,): each image's weight in the loss, which is 0 if it is unreadable
"""

import abc
import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config.own_functions import Function
from resnetkit.core.errors import ResnetkitError
from resnetkit.tasks.classification.recipes import LossSettings
from resnetkit.tasks.classification.schemes import OneLabel, SeveralLabels
from resnetkit.training.step import StaticObjective


class Criterion(abc.ABC):
    """The part of a label scheme that needs torch."""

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


CRITERIA: dict[str, Criterion] = {
    OneLabel.task: CrossEntropy(),
    SeveralLabels.task: BinaryCrossEntropy(),
}


class OwnLoss(nn.Module):
    """The mean of the user's loss. One that is a module is copied, and trains with the network."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = copy.deepcopy(function) if isinstance(function, nn.Module) else function

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not len(logits):  # no image could be read
            return logits.sum()
        losses = self.function(logits, targets.float() if targets.ndim == 2 else targets)
        if not (isinstance(losses, Tensor) and losses.requires_grad):
            raise ResnetkitError(
                f"Your loss must return a tensor that has a gradient, and returned {losses!r:.60}."
            )
        return losses.mean()


class Objective(StaticObjective):
    """A network with its loss, as the training loop takes them."""

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion,
        settings: LossSettings,
        batch_size: int,
        frozen_norms: bool,
    ) -> None:
        super().__init__()
        self.network = network
        self.criterion = criterion
        self.own_loss: OwnLoss | None = None  # in place of the criterion's
        self.batch_size = batch_size
        self.frozen_norms = frozen_norms
        self.smoothing = settings.label_smoothing
        self.teacher_weight = settings.teacher_share
        self.teacher_temperature = settings.teacher_temperature

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen_norms:
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return each image's loss, which is yet to be multiplied by its weight."""
        if self.own_loss is not None:
            is_readable = weights > 0
            return self.own_loss(logits[is_readable], targets[is_readable]).expand(len(logits))
        return self.criterion.loss(logits, targets, self.smoothing)

    def forward(
        self,
        inputs: Tensor,
        labels: Tensor,
        weights: Tensor,
        soft_targets: Tensor | None = None,
        teacher_logits: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the micro-batch's part of the batch's mean loss, and of its error.

        `soft_targets` replace the labels in the loss, but not in the error.
        """
        logits = self.network(inputs)
        targets = labels if soft_targets is None else soft_targets
        losses = self.losses(logits, targets, weights)
        if teacher_logits is not None:
            divergence = self.criterion.divergence(logits, teacher_logits, self.teacher_temperature)
            losses = losses.lerp(divergence, self.teacher_weight)
        wrong = self.criterion.wrong(logits, labels) & (weights > 0)
        return (losses * weights).sum() / self.batch_size, wrong.sum() / self.batch_size
