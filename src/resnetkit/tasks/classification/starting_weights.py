"""Which ResNet-50 a fine-tune starts from, ImageNet's or CLIP's, by a quick trial of both.

CLIP's features are the more general, and hold up better when new photos differ from the training
ones, which no trial on training images can show. ImageNet's win where the classes resemble its own.
So CLIP's are taken unless they clearly lose.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.runtime import Runtime
from resnetkit.tasks import probe
from resnetkit.tasks.features import FeatureExtractor, SplitFeatures, read_features
from resnetkit.weights.file import Model

TRIAL_IMAGES = 240
TRIAL_CLASSES = 20
TRIAL_SIZE = 128
PENALTIES = (0.03, 0.1, 0.3, 1, 3)  # for features of unit length
CLEAR_LEAD = 2  # standard errors


def clearly_better(
    first: Model, second: Model, split: Split, seed: int, runtime: Runtime, reporter: Reporter
) -> bool:
    """Return whether the frozen features of `first` clearly tell the classes apart better.

    If `first` is behind on half of a large sample, the other half is not read.
    """
    images = split.where(trial_sample(split.labels, seed))
    first_features = _TrialFeatures(first, runtime)
    second_features = _TrialFeatures(second, runtime)

    def lead_so_far() -> float:
        return lead(first_features.sets(), second_features.sets(), first_features.labels())

    rounds = [(images, CLEAR_LEAD)]
    if len(images) > TRIAL_IMAGES // 2:  # so that each half has several images of a class
        in_first_half = np.arange(len(images)) % 2 == 0
        rounds = [(images.where(in_first_half), 0), (images.where(~in_first_half), CLEAR_LEAD)]
    for part, least_lead in rounds:
        first_features.read(part, reporter)
        second_features.read(part, reporter)
        if runtime.group.decide(lead_so_far, float) <= least_lead:
            return False
    return True


class _TrialFeatures:
    """One model's features of the images that have been read so far, at a small size."""

    def __init__(self, model: Model, runtime: Runtime) -> None:
        small = model.card.preprocessing.changed(size=TRIAL_SIZE, resize="squash", scale_to=None)
        small_model = Model(model.card.changed(preprocessing=small), model.network)
        self._extractor = FeatureExtractor(small_model, runtime, earlier_stages=True)
        self._projection = model.projection
        self._parts: list[SplitFeatures] = []

    def read(self, images: Split, reporter: Reporter) -> None:
        self._parts.append(read_features(self._extractor, images, reporter, "comparing weights"))

    def labels(self) -> np.ndarray:
        return np.concatenate([part.split.labels for part in self._parts])

    def sets(self) -> list[Tensor]:
        """Return what the last layer would be fitted to, and the features of all stages."""
        last = torch.cat([part.features.last for part in self._parts])
        if self._projection is not None:
            last = last @ self._projection.T
        return [last, torch.cat([part.features.of_all_stages() for part in self._parts])]


def trial_sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask of equally many images from each of a few classes, if they have that many."""
    generator = np.random.default_rng(seed)
    has_one_label = labels.ndim == 1
    counts = np.bincount(labels) if has_one_label else labels.sum(0)
    # Classes with enough images come first, in a random order, and then the others by their size.
    useful_counts = np.minimum(counts, TRIAL_IMAGES // TRIAL_CLASSES)
    order = np.lexsort((generator.random(len(counts)), -useful_counts))
    classes = order[: min(TRIAL_CLASSES, np.count_nonzero(counts))]
    mask = np.zeros(len(labels), dtype=bool)
    for label in classes:
        members = np.flatnonzero(labels == label if has_one_label else labels[:, label])
        mask[generator.permutation(members)[: TRIAL_IMAGES // len(classes)]] = True
    return mask


def lead(first: Sequence[Tensor], second: Sequence[Tensor], labels: np.ndarray) -> float:
    """Return by how many standard errors `first` predicts the labels better than `second`.

    Each is a list of features (N, F) for the same images, of which the best counts.
    """
    if len(labels) < 3:
        return 0
    one_hot = labels[:, None] == np.unique(labels) if labels.ndim == 1 else labels
    targets = torch.from_numpy(one_hot).double()
    gains = _least_errors(second, targets) - _least_errors(first, targets)
    standard_error = gains.std() / len(gains) ** 0.5
    return float(gains.mean() / (standard_error + 1e-9))


def _least_errors(feature_sets: Sequence[Tensor], targets: Tensor) -> Tensor:
    """Return each image's leave-one-out error, with the features and the penalty that do best."""
    errors = []
    for features in feature_sets:
        kernel = probe.standardised_kernel(features.double()) + 1  # the 1 stands for an intercept
        errors += [probe.leave_one_out_errors(kernel, targets, penalty) for penalty in PENALTIES]
    return min(errors, key=torch.sum)
