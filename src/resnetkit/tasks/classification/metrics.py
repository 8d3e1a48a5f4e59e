"""The arithmetic of a classifier's figures."""

import math

import numpy as np


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def cutoffs(
    class_scores: np.ndarray, positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score, highest first, with how many images and how many positives reach it."""
    order = np.argsort(-class_scores, kind="stable")
    ends = np.flatnonzero(np.diff(class_scores[order], append=-1))
    return class_scores[order][ends], ends + 1, np.cumsum(positive[order])[ends]


def average_precision(class_scores: np.ndarray, positive: np.ndarray) -> float:
    _, called, hits = cutoffs(class_scores, positive)
    return float((np.diff(hits, prepend=0) * hits / called).sum() / hits[-1])


def independent_count(groups: np.ndarray) -> float:
    """How many independent answers the images are worth, if those of a group are all right or all wrong together.

    This is Kish's effective sample size: the number of groups if they are of one size, and less if they are not.
    """
    return len(groups) ** 2 / float(np.square(np.bincount(groups)).sum())


def wilson(hits: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval of a proportion. Unlike the normal approximation, it holds for few images and near 100%."""
    z = 1.959964
    centre, spread = hits + z * z / 2, z * math.sqrt(hits * (count - hits) / count + z * z / 4)
    return max(0, (centre - spread) / (count + z * z)), min(1, (centre + spread) / (count + z * z))


def best_threshold(class_scores: np.ndarray, positive: np.ndarray) -> float:
    """The threshold with the best F1, halfway between the scores on either side of it."""
    values, called, hits = cutoffs(class_scores, positive)
    best = int((hits / (called + hits[-1])).argmax())
    return (float(values[best]) + float(np.append(values, 0)[best + 1])) / 2
