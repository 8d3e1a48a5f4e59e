"""What the loop minimises."""

from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.data.dataset import Split
from resnetkit.recipes import Recipe


def loss_and_error(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """For each image. `logits` is (N, classes); with several labels, an image is wrong if any one is."""
    if labels.ndim == 1:
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return losses, logits.argmax(1) != labels
    targets = labels * (1 - smoothing) + smoothing / labels.shape[1]
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1), ((logits > 0) != labels).any(1)


class Objective(nn.Module):
    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.smoothing, self.batch_size = recipe.label_smoothing, recipe.batch_size
        self.frozen_norms = recipe.frozen_norms

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen_norms)

    def forward(self, inputs: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        losses, wrong = loss_and_error(self.network(inputs), labels, self.smoothing)
        return (losses * weights).sum() / self.batch_size, (wrong & (weights > 0)).sum() / self.batch_size


def image_weights(split: Split, classes: int, balance: float) -> np.ndarray:
    """Mean 1. At `balance` 1 every class counts the same; at 0 every image does.

    With several labels an image, each class's own threshold makes up for its rarity instead.
    """
    if split.labels.ndim == 2:
        return np.ones(len(split), np.float32)
    weights = split.counts(classes)[split.labels] ** -float(balance)
    return (weights / weights.mean()).astype(np.float32)
