"""What is chosen once a classifier is trained, and the score of that choice.

Images that the model has not learnt from choose the stage to keep, its two heads' shares, its temperature and its
thresholds. Scoring the choice on those same images would flatter it. So the score is cross-fitted: each fold of the
images is scored by what the other folds choose.
"""

from dataclasses import dataclass, replace

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data import splitting
from resnetkit.results import Evaluation
from resnetkit.tasks.classification import blending, calibration
from resnetkit.tasks.classification.context import Candidate, Context, Trained
from resnetkit.tasks.evaluation import CROSS_FITTING_FOLDS


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    share: float  # of the intermediate head
    card: Card  # calibrated
    scores: dict[str, float]  # by stage, on the images that chose

    @property
    def logits(self) -> np.ndarray:
        """(N, classes), of all the unseen images."""
        return blending.blended(self.candidate.logits, self.share)


def choose(trained: Trained, context: Context, choosing: np.ndarray | None = None) -> Choice:
    """Choose by the unseen images, or by those of them that are in the mask `choosing`."""
    if choosing is None:
        choosing = np.ones(len(trained.unseen), bool)
    scheme, images = context.scheme, trained.unseen.where(choosing)
    shares, scores = {}, {}
    for candidate in trained.candidates:
        logits = candidate.logits[choosing]
        shares[candidate.stage] = blending.fitted_share(context.criterion, logits, images.labels)
        if len(images):
            logits = blending.blended(logits, shares[candidate.stage])
            scores[candidate.stage] = scheme.score(
                scheme.evaluate_logits(candidate.model.card, "", images, logits)
            )
    sound = [candidate for candidate in trained.candidates if not candidate.is_wrecked]
    best = max(
        reversed(sound), key=lambda candidate: scores.get(candidate.stage, 0)
    )  # a tie goes to the later stage

    logits, labels = best.logits[choosing], images.labels
    if best.out_of_fold is not None:
        logits = np.concatenate([logits, best.out_of_fold.logits])
        labels = np.concatenate([labels, best.out_of_fold.split.labels])
    card = calibration.calibrated(
        scheme, best.model.card, blending.blended(logits, shares[best.stage]), labels
    )
    return Choice(best, shares[best.stage], card, scores)


def changes_answers(trained: Trained) -> bool:
    """Return whether a choice can change which labels an image gets. A temperature alone cannot."""
    first = trained.candidates[0]
    return (
        len(trained.candidates) > 1
        or first.logits.shape[1] > 1
        or first.model.card.thresholds is not None
    )


def cross_fitted(result: Evaluation, trained: Trained, saved: Card, context: Context) -> Evaluation:
    """Return `result`, which is the `saved` model's on the unseen images, with cross-fitted figures."""
    scheme, images = context.scheme, trained.unseen
    folds = splitting.folds(images, CROSS_FITTING_FOLDS, context.job.recipe.seed)
    rows, thresholds = [], []
    for fold in np.unique(folds):
        choice = choose(trained, context, folds != fold)
        rows.append(
            scheme.results(choice.card, choice.logits[folds == fold], images.labels[folds == fold])
        )
        thresholds += [choice.card.thresholds or ()] * len(rows[-1])
    in_order = np.argsort(np.argsort(folds, kind="stable"))
    figures = scheme.evaluate(
        saved, result.split, images, np.concatenate(rows)[in_order], np.array(thresholds)[in_order]
    )
    return replace(
        figures,
        groups=result.groups,
        folds=result.folds,
        problems=result.problems,
        cross_fitted=True,
    )
