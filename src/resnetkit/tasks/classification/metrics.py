"""The arithmetic of a classifier's figures, in NumPy alone."""

import math
from dataclasses import dataclass

import numpy as np

Z_95 = 1.959964  # the standard normal's 97.5th percentile


def ratio(part: float, whole: float) -> float | None:
    """Return `part` / `whole`, or None if `whole` is zero."""
    return float(part / whole) if whole else None


def wilson(hits: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval of a proportion, which holds for few images and near 100%."""
    z = Z_95
    centre = hits + z * z / 2
    spread = z * math.sqrt(hits * (count - hits) / count + z * z / 4)
    return max(0, (centre - spread) / (count + z * z)), min(1, (centre + spread) / (count + z * z))


def effective_sample_size(groups: np.ndarray) -> float:
    """Return how many independent answers the images are worth, given each image's group.

    This is Kish's formula, for groups whose images are all right or all wrong together. It gives
    the number of groups if they are of one size, and less if they are not.
    """
    return len(groups) ** 2 / float(np.square(np.bincount(groups)).sum())


@dataclass(frozen=True)
class _Cutoffs:
    """What each possible threshold on one class's scores would give."""

    scores: np.ndarray  # each distinct score, the highest first
    predicted: np.ndarray  # how many images reach it
    true_positives: np.ndarray  # how many of those have the class


def _cutoffs(scores: np.ndarray, is_positive: np.ndarray) -> _Cutoffs:
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-1))
    true_positives = np.cumsum(is_positive[order])[last_of_ties]
    return _Cutoffs(scores[order][last_of_ties], last_of_ties + 1, true_positives)


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the area under one class's precision-recall curve, without interpolation."""
    cutoffs = _cutoffs(scores, is_positive)
    hits = cutoffs.true_positives
    return float((np.diff(hits, prepend=0) * hits / cutoffs.predicted).sum() / hits[-1])


def best_threshold(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold with the best F1, halfway between the scores on either side of it."""
    cutoffs = _cutoffs(scores, is_positive)
    half_f1 = cutoffs.true_positives / (cutoffs.predicted + cutoffs.true_positives[-1])
    best = int(half_f1.argmax())
    next_lower = np.append(cutoffs.scores, 0)[best + 1]
    return (float(cutoffs.scores[best]) + float(next_lower)) / 2
