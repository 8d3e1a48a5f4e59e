"""Which ResNet-50 a fine-tune starts from: ImageNet's or CLIP's, by a quick trial of both on the training images.

CLIP's features are the more general, and hold up better when new photos differ from the training ones, which no trial
on training images can show. ImageNet's win where the classes resemble its own. So CLIP's are taken unless they clearly
lose.
"""

import copy

import numpy as np
import torch
from torch import Tensor

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.runtime import Runtime, forked_rng
from resnetkit.tasks.classification.features import features_of, side_by_side
from resnetkit.tasks.classification.whitening import standardising_scale
from resnetkit.weights.file import Model
from resnetkit.workflows.models import classifier_of

TRIAL_IMAGES, TRIAL_CLASSES, TRIAL_SIZE = 240, 20, 128
PENALTIES = (0.03, 0.1, 0.3, 1, 3)  # for features of unit length
CLEAR_LEAD = 2  # standard errors


def clearly_better(
    one: Model, other: Model, split: Split, seed: int, runtime: Runtime, reporter: Reporter
) -> bool:
    """Whether the frozen features of `one` tell the classes of `split` apart better than those of `other`."""
    sample = split.where(trial_sample(split.labels, seed))
    (images, first), (_, second) = (
        _features(model, sample, runtime, reporter) for model in (one, other)
    )
    return runtime.group.decide(lambda: lead(first, second, images.labels) > CLEAR_LEAD, bool)


def trial_sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """A mask of equally many images from each of a few classes, as far as they have that many."""
    generator, chosen = np.random.default_rng(seed), np.zeros(len(labels), dtype=bool)
    counts = np.bincount(labels) if labels.ndim == 1 else labels.sum(0)
    enough = np.minimum(counts, TRIAL_IMAGES // TRIAL_CLASSES)
    classes = np.lexsort((generator.random(len(counts)), -enough))[
        : min(TRIAL_CLASSES, np.count_nonzero(counts))
    ]
    for label in classes:
        members = np.flatnonzero(labels == label if labels.ndim == 1 else labels[:, label])
        chosen[generator.permutation(members)[: TRIAL_IMAGES // len(classes)]] = True
    return chosen


def lead(first: list[Tensor], second: list[Tensor], labels: np.ndarray) -> float:
    """By how many standard errors `first` predicts the labels better. Each list has choices of features (N, width)."""
    targets = torch.from_numpy(
        labels[:, None] == np.unique(labels) if labels.ndim == 1 else labels
    ).double()
    if len(targets) < 3:
        return 0
    first_errors, second_errors = (
        min(
            (errors for features in choices for errors in leave_one_out_errors(features, targets)),
            key=torch.sum,
        )
        for choices in (first, second)
    )
    gains = second_errors - first_errors
    return float(gains.mean() / (gains.std() / len(gains) ** 0.5 + 1e-9))


def leave_one_out_errors(features: Tensor, targets: Tensor) -> list[Tensor]:
    """For each of `PENALTIES`, each image's squared error under a ridge regression that was fitted to the others."""
    variance, mean = torch.var_mean(features.double(), 0)
    scaled = (features - mean) * standardising_scale(variance)
    kernel = scaled @ scaled.T
    kernel = kernel / (kernel.diagonal().mean() + 1e-12) + 1  # the constant stands for a bias
    inverses = (
        torch.linalg.inv(kernel + penalty * torch.eye(len(kernel))) for penalty in PENALTIES
    )
    return [
        (inverse @ targets / inverse.diagonal()[:, None]).square().sum(1) for inverse in inverses
    ]


def _features(
    start: Model, split: Split, runtime: Runtime, reporter: Reporter
) -> tuple[Split, list[Tensor]]:
    """The readable images, with the last stage's features and with those of all stages."""
    network = copy.deepcopy(start.network)
    with forked_rng(runtime.device):
        network.new_heads(1, intermediate=True)
    preprocessing = start.card.preprocessing.changed(
        size=TRIAL_SIZE, resize="squash", scale_to=None
    )
    classifier = classifier_of(
        Model(start.card.changed(preprocessing=preprocessing), network), runtime
    )
    split, features, _ = features_of(
        split, classifier, side_by_side, runtime.group, reporter, "comparing weights"
    )
    last = features[:, : network.head.fc.in_features]
    return split, [last if start.projection is None else last @ start.projection.T, features]
