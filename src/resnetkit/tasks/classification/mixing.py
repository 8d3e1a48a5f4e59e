"""Mixup (arXiv 1710.09412) and CutMix (1905.04899): each image is blended with its neighbour in the batch."""

import math

import numpy as np
import torch

from resnetkit.tasks.classification.losses import Criterion
from resnetkit.tasks.classification.settings import AugmentationSettings
from resnetkit.training.micro_batches import MicroBatch


def mixed(
    batch: MicroBatch,
    criterion: Criterion,
    classes: int,
    settings: AugmentationSettings,
    seed: int,
    step: int,
) -> MicroBatch:
    """`batch` with a fourth part, the soft targets (N, classes). Its labels become those of the larger share.

    With both methods on, each step takes one of them.
    """
    inputs, labels, weights = batch
    generator = np.random.default_rng([seed, 4, step])
    theirs = 0.0  # the neighbour's share of each image
    if settings.cutmix and not (settings.mixup and generator.random() < 0.5):
        side = inputs.shape[2]
        length = round(side * math.sqrt(generator.beta(settings.cutmix, settings.cutmix)))
        top, left = generator.integers(side - length + 1, size=2)
        box = (..., slice(top, top + length), slice(left, left + length))
        inputs, theirs = inputs.clone(), (length / side) ** 2
        inputs[box] = inputs[box].roll(1, 0)
    elif settings.mixup:
        theirs = generator.beta(settings.mixup, settings.mixup)
        inputs = inputs.lerp(inputs.roll(1, 0), theirs).contiguous(
            memory_format=torch.channels_last
        )
    # Weighting the targets keeps the label of an unreadable neighbour, whose weight is zero, out of them.
    targets = criterion.soft_targets(labels, classes) * weights[:, None]
    targets, weights = (own.lerp(own.roll(1, 0), theirs) for own in (targets, weights))
    return (
        inputs,
        labels.roll(1, 0) if theirs > 0.5 else labels,
        weights,
        targets / weights[:, None].clamp(min=1e-12),
    )
