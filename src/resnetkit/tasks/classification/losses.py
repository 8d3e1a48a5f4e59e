"""What a classifier minimises.

`tasks.criteria` has the shapes of logits and labels. `weights` is (N,): each image's weight in the
loss, which is 0 if it is unreadable.
"""

import copy
from typing import Self

from torch import Tensor, nn

from resnetkit.config.own_functions import Function
from resnetkit.core.errors import ResnetkitError
from resnetkit.tasks.classification.recipes import LossSettings
from resnetkit.tasks.classification.schemes import OneLabel, SeveralLabels
from resnetkit.tasks.criteria import BinaryCrossEntropy, Criterion, CrossEntropy
from resnetkit.training.step import StaticObjective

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
