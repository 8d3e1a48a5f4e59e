"""Teaching a trained model to mark images that are unlike its training images.

The model gets a summary of the training images' features, and its card a distance from that
summary which few familiar images exceed.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.data import splitting
from resnetkit.models.feature_summary import FeatureSummary
from resnetkit.tasks import probe
from resnetkit.tasks.classification.context import Candidate, ClassifierContext
from resnetkit.tasks.evaluation import SUMMARISING
from resnetkit.tasks.features import FeatureExtractor, SplitFeatures, read_features
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

FALSE_ALARM_RATE = 0.03  # the fraction of familiar images that the threshold is meant to mark
MIN_IMAGES = 20
MAX_COMPONENTS = 128
ADDED_VARIANCE = 0.5  # of the mean variance, in every direction
MAX_SUMMARISED = 2000  # training images
ENOUGH_VALIDATION = 50  # with fewer images, cross-validated training images help the threshold
MAX_CROSS_VALIDATED = 500
FOLDS = 5


def add_summary(
    model: Model, candidate: Candidate, extractor: FeatureExtractor, context: ClassifierContext
) -> Model:
    """Return `model` with a summary and a threshold, unless it has too few training images.

    `model` is the calibrated `candidate`, and `extractor` runs it.
    """
    job, train = context.job, candidate.train_features
    if train is None:
        split = context.splits.train
        split = split.where(fixed_sample(split, images_to_read(context.class_count)))
        train = read_features(extractor, split, job.reporter, SUMMARISING)
        job.unreadable |= train.unreadable
    if len(train.split) < MIN_IMAGES:
        job.reporter.note(
            f"Unfamiliar images will not be marked: that takes {MIN_IMAGES} training images."
        )
        return model

    summary = fit_summary(train.features.last[fixed_sample(train.split, MAX_SUMMARISED)])
    distances = torch.empty(0)
    if candidate.validation_features is not None:
        distances = summary(candidate.validation_features).nan_to_num()
    if len(distances) < ENOUGH_VALIDATION:
        distances = torch.cat([distances, _out_of_fold_distances(train, context.recipe.seed)])
    card = model.card.changed(unfamiliar_above=fit_threshold(distances.numpy()))
    return replace(model, card=card, summary=summary)


def images_to_read(classes: int) -> int:
    """Return how many training images are read, if no stage has their features. More add little."""
    return min(MAX_SUMMARISED, max(256, 3 * classes))


def fit_summary(features: Tensor) -> FeatureSummary:
    """Return the probabilistic PCA of `features` (N, width), once they have unit length."""
    images, width = features.shape
    count = min(MAX_COMPONENTS, images // 2, width - 1)
    pca = probe.principal_components(F.normalize(features.double(), dim=1), count)
    total_variance = pca.variances.sum() + pca.remaining_variance
    shared_variance = (
        pca.remaining_variance / (width - count)
        + ADDED_VARIANCE * total_variance / width
        + probe.EPSILON
    )
    lengths = (pca.variances / (pca.variances + shared_variance)).sqrt()
    return FeatureSummary(pca.mean.float(), (pca.axes * lengths[:, None]).float())


def fit_threshold(distances: np.ndarray) -> float:
    """Return the distance that a new image like these exceeds at about `FALSE_ALARM_RATE`.

    This is split conformal prediction.
    """
    rank = math.ceil((len(distances) + 1) * (1 - FALSE_ALARM_RATE))
    return float(np.sort(distances)[min(rank, len(distances)) - 1])


def _out_of_fold_distances(train: SplitFeatures, seed: int) -> Tensor:
    """Return some training images' distances, each from a summary of the other folds."""
    mask = fixed_sample(train.split, MAX_CROSS_VALIDATED)
    features = train.features.last[mask].float()
    folds = splitting.folds(train.split.where(mask), FOLDS, seed)
    if not folds.any():  # all are of one group, or copies of one picture
        folds = np.arange(len(folds)) % FOLDS
    distances = []
    for fold in np.unique(folds):
        summary = fit_summary(features[folds != fold])
        distances.append(summary(features[folds == fold]))
    return torch.cat(distances)
