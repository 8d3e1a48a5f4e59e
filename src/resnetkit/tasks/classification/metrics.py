"""The arithmetic of a classifier's figures, in NumPy alone."""

from dataclasses import dataclass

import numpy as np

from resnetkit.results import ClassScore
from resnetkit.tasks import rates

MAX_CURVE_POINTS = 200


def class_score(
    name: str,
    is_positive: np.ndarray,
    is_answered: np.ndarray,
    scores: np.ndarray | None,
    groups: np.ndarray,
) -> ClassScore:
    """Return one class's figures against all the others. Each array has an entry for each image."""
    positives, negatives = groups[is_positive], groups[~is_positive]
    hits = int(is_answered[is_positive].sum())
    false_alarms = int(is_answered.sum()) - hits
    recall = rates.ratio(hits, len(positives))
    specificity = rates.ratio(len(negatives) - false_alarms, len(negatives))
    auc, interval = None, None
    if scores is not None and len(positives) and len(negatives):
        auc = area_under_roc(scores, is_positive)
        sizes = rates.effective_sample_size(positives), rates.effective_sample_size(negatives)
        interval = auc_interval(auc, *sizes)
    return ClassScore(
        name,
        images=len(positives),
        precision=rates.ratio(hits, hits + false_alarms),
        recall=recall,
        recall_interval=rates.proportion_interval(recall, positives),
        specificity=specificity,
        specificity_interval=rates.proportion_interval(specificity, negatives),
        auc=auc,
        auc_interval=interval,
        false_alarms=false_alarms,
    )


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


def _roc(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false alarm rate and the recall at every threshold, from (0, 0) to (1, 1)."""
    cutoffs = _cutoffs(scores, is_positive)
    hits = np.append(0, cutoffs.true_positives)
    false_alarms = np.append(0, cutoffs.predicted) - hits
    return false_alarms / false_alarms[-1], hits / hits[-1]


def area_under_roc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the chance that an image of the class outscores another image. A tie counts half."""
    false_alarm_rates, recalls = _roc(scores, is_positive)
    return float(np.trapezoid(recalls, false_alarm_rates))


def roc_corners(scores: np.ndarray, is_positive: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the false alarm rates and the recalls of enough points to draw the ROC curve."""
    points = np.stack(_roc(scores, is_positive), axis=1)
    is_unchanged = points[:-2] == points[2:]  # on the way through a point
    corners = points[np.r_[True, ~is_unchanged.any(1), True]]
    kept = np.linspace(0, len(corners) - 1, min(len(corners), MAX_CURVE_POINTS)).round().astype(int)
    false_alarm_rates, recalls = corners[kept].round(4).T.tolist()
    return false_alarm_rates, recalls


def auc_interval(auc: float, positives: float, negatives: float) -> rates.Interval:
    """Return Newcombe's 95% interval (2006, method 5), which also holds for an AUC of 1.

    It has the true values that are near enough to `auc`, each by the variance that it would cause.
    """
    true = np.append(np.linspace(0, 1, 2001), auc)
    mean_size = (positives + negatives) / 2
    shape = 1 + (mean_size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variances = true * (1 - true) * shape / (positives * negatives)
    plausible = true[(true - auc) ** 2 <= rates.Z_95**2 * variances]
    return float(plausible.min()), float(plausible.max())


def best_threshold(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold with the best F1, halfway between the scores on either side of it."""
    cutoffs = _cutoffs(scores, is_positive)
    half_f1 = cutoffs.true_positives / (cutoffs.predicted + cutoffs.true_positives[-1])
    best = int(half_f1.argmax())
    next_lower = np.append(cutoffs.scores, 0)[best + 1]
    return (float(cutoffs.scores[best]) + float(next_lower)) / 2
