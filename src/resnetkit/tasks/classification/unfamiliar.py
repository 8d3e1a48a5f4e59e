"""Giving a trained model the summary and the threshold by which it marks unfamiliar images."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.models.feature_summary import FeatureSummary
from resnetkit.tasks.classification import probing
from resnetkit.tasks.classification.context import Context
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.features import features_of
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.evaluation import SUMMARISING
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

FALSE_ALARMS = 0.03  # the share of familiar images that the threshold is meant to mark
FEWEST_IMAGES = 20
ENOUGH_VALIDATION = 50  # with fewer, training images help to set the threshold
MOST_SUMMARISED, MOST_CROSS_VALIDATED, FOLDS = 2000, 500, 5
# How many images are read if no phase has computed their features. More training images than these add little.
TRAINING_READ, READ_FOR_A_CLASS, VALIDATION_READ = 256, 3, 500


def summarised(model: Model, classifier: Classifier, phase: str, context: Context) -> Model:
    """`model` is the one that `phase` ended with, and `classifier` runs it."""
    known = probing.known_features(phase, model, context)
    train, count = context.splits.train, images_to_read(len(context.splits.classes))
    split, features = known.get("train") or _features(train, count, classifier, context)
    if len(split) < FEWEST_IMAGES:
        context.job.reporter.note(
            f"Unfamiliar images will not be marked: that takes {FEWEST_IMAGES} training images."
        )
        return model
    summary, distances = (
        FeatureSummary.fitted(features[fixed_sample(split, MOST_SUMMARISED)]),
        torch.empty(0),
    )
    if validation := context.splits.held_out.get("val"):
        _, held_out = known.get("val") or _features(
            validation.uncached(), VALIDATION_READ, classifier, context
        )
        distances = summary(held_out).nan_to_num()
    if len(distances) < ENOUGH_VALIDATION:
        distances = torch.cat([distances, _cross_validated(split, features, context)])
    return replace(
        model,
        card=model.card.changed(unfamiliar_above=threshold(distances.numpy())),
        summary=summary,
    )


def images_to_read(classes: int) -> int:
    """Of the training images, if no phase has computed their features under the final weights."""
    return min(MOST_SUMMARISED, max(TRAINING_READ, READ_FOR_A_CLASS * classes))


def threshold(distances: np.ndarray) -> float:
    """The distance that a new image like these exceeds with a chance of about `FALSE_ALARMS` (split conformal)."""
    rank = math.ceil((len(distances) + 1) * (1 - FALSE_ALARMS))
    return float(np.sort(distances)[min(rank, len(distances)) - 1])


def _features(
    split: Split, count: int, classifier: Classifier, context: Context
) -> tuple[Split, Tensor]:
    """Up to `count` of the images, with what the last layer takes of each."""

    def rows(engine: Engine, pixels: np.ndarray) -> Tensor:
        return engine.features(pixels)[0].nan_to_num()

    job, split = context.job, split.where(fixed_sample(split, count))
    found = features_of(split, classifier, rows, job.runtime.group, job.reporter, SUMMARISING)
    job.unreadable |= found.unreadable
    return found.split, found.values


def _cross_validated(split: Split, features: Tensor, context: Context) -> Tensor:
    """Training images' distances, each from a summary that was fitted without that image's fold."""
    chosen = fixed_sample(split, MOST_CROSS_VALIDATED)
    folds = splitting.folds(split.where(chosen), FOLDS, context.job.recipe.seed)
    if not folds.any():  # all are of one group, or copies of one picture
        folds = np.arange(len(folds)) % FOLDS
    features = features[chosen].float()
    return torch.cat(
        [
            FeatureSummary.fitted(features[folds != at])(features[folds == at])
            for at in np.unique(folds)
        ]
    )
