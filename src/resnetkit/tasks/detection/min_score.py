"""Choosing a detector's minimum score from its answers on validation images."""

import numpy as np

from resnetkit.tasks.detection import voc_ap
from resnetkit.tasks.detection.predictor import MIN_SCORE

CANDIDATES = np.arange(5, 96) / 100


def best(matches: voc_ap.Matches, objects: int, counted: np.ndarray | bool = True) -> float | None:
    """The score with the highest F1 over all classes together, or None if no answer is right.

    `counted` is a mask of the answers to go by. Few images leave many scores tied. Then the one nearest to the usual
    default is the safest.
    """
    hits, answers = (
        np.array([(rows & counted & (matches.scores >= score)).sum() for score in CANDIDATES])
        for rows in (matches.objects >= 0, matches.objects != voc_ap.NEITHER)
    )
    if not hits.any():
        return None
    f1 = 2 * hits / (answers + objects)
    tied = CANDIDATES[f1 == f1.max()]
    return float(tied[np.abs(tied - MIN_SCORE).argmin()])


def cross_fitted(matches: voc_ap.Matches, objects: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return for each answer the best score by the other folds. `objects` and `folds` have an entry for each image."""
    scores = np.zeros(len(matches.scores))
    for fold in np.unique(folds):
        in_fold = folds[matches.images] == fold
        scores[in_fold] = best(matches, int(objects[folds != fold].sum()), ~in_fold) or MIN_SCORE
    return scores
