"""Noticing groups that the user has not named: scored images that each have a near twin among the training images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.core.problems import Problem
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification import head_phase, probing
from resnetkit.tasks.classification.context import HEAD_PHASE, Context
from resnetkit.tasks.exportable import sample
from resnetkit.weights.file import Model

# An image's nearest training image is a twin if it is under some share as far as others with its labels. The first
# rule finds a few shots. Its fixed rank keeps large data, where all have close neighbours, from looking suspect. The
# second finds a long video, whose own frames fill the first ranks.
USUAL_RANK, SHARE_OF_USUAL, SHARE_OF_MEDIAN = 20, 1 / 3, 1 / 10
# Under this cosine distance the features hardly tell a class's images apart, as when they were trained on that class.
LEAST_SPREAD, FEWEST_CLASSMATES = 0.2, 5
MANY, FEWEST = 0.25, 5  # the share and the number of such images from which they are reported
MOST_COMPARED = 500
NAMED_GROUP_SIZE = 2  # from this mean size, the user's groups are trusted to hold the twins


def find(model: Model, context: Context) -> list[Problem]:
    """By the frozen network's features, which no label has shaped. Only fine-tuning has those."""
    known, with_folds = probing.known_features(HEAD_PHASE, model, context), context.job.recipe.data.folds
    scored = "train" if with_folds else "val"
    named = context.splits.train.group_count
    if (named and len(context.splits.train) >= NAMED_GROUP_SIZE * named) or not {"train", scored} <= known.keys():
        return []
    (train, references), (split, features) = known["train"], known[scored]
    chosen = sample(split, MOST_COMPARED)
    distances = cosine_distances(features[chosen], references)
    if with_folds:
        folds = head_phase.folds_of(train, context)
        distances[folds[chosen, None] == folds] = np.inf
    names, found = split.where(chosen).names, twins(distances, train)
    if not are_many(len(found), len(names)):
        return []
    context.job.reporter.note(
        f"{len(found):,} of {len(names):,} scored images are far closer to one training image than is usual. If they "
        "show the same product, patient or video, the score is too high. Keep such images together with --group, or "
        "with a column named 'group'."
    )
    return [Problem("lookalike", names[at], f"far closer than is usual to {twin}") for at, twin in found.items()]


def are_many(found: int, scored: int) -> bool:
    """Small data may have under `FEWEST` scored images in all. There half of them are enough, unless that is one."""
    return found >= max(2, min(FEWEST, scored / 2), MANY * scored)


def cosine_distances(features: Tensor, references: Tensor) -> np.ndarray:
    """(features, references), seen from the references' mean."""
    mean = references.mean(0, dtype=torch.float32)
    unit = F.normalize(features.float() - mean)
    return torch.cat([1 - unit @ F.normalize(some.float() - mean).T for some in references.split(4096)], 1).numpy()


def twins(distances: np.ndarray, train: Split) -> dict[int, str]:
    """The rows of `distances` whose nearest training image is far closer than is usual, with that image's name."""
    kinds, found = np.unique(train.labels, axis=0, return_inverse=True)[1].ravel(), {}
    for at, row in enumerate(distances):
        nearest = int(row.argmin())
        classmates = np.sort(row[(kinds == kinds[nearest]) & np.isfinite(row)])
        if len(classmates) >= FEWEST_CLASSMATES:
            middle = len(classmates) // 2
            rules = (classmates[min(USUAL_RANK, middle)], SHARE_OF_USUAL), (classmates[middle], SHARE_OF_MEDIAN)
            if any(usual > LEAST_SPREAD and row[nearest] < share * usual for usual, share in rules):
                found[at] = train.names[nearest]
    return found
