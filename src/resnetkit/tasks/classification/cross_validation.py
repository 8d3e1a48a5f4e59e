"""`--folds`: the score of heads on the frozen network, each on the fold that it was fitted without.

Nothing is chosen by that score. The two heads keep even shares, and no temperature or threshold is fitted.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification import blending, head_phase, pictures
from resnetkit.tasks.classification.context import HEAD_PHASE, Context
from resnetkit.tasks.classification.evaluator import PICTURED_MISTAKES, ClassifierEvaluator, logits_of
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.exportable import sample
from resnetkit.tasks.trainer import Fitted
from resnetkit.weights.file import Model

SPLIT = "folds"
CHECKED_IMAGES = 200


def check(classes: int) -> None:
    if classes > head_phase.MOST_CLASSES_FOR_FOLDS:
        raise ResnetkitError(f"--folds takes up to {head_phase.MOST_CLASSES_FOR_FOLDS:,} classes, not {classes:,}.")


def results(frozen: Model, split: Split, logits: Iterable[np.ndarray], context: Context) -> PerImage[np.ndarray]:
    """From out-of-fold logits in batches of (n, heads, classes)."""
    rows = list[np.ndarray]()
    for batch in logits:
        labels = split.labels[len(rows) : len(rows) + len(batch)]
        rows += list(context.scheme.results(frozen.card, blending.blended(batch, blending.EVEN), labels))
    return PerImage(split, rows, {})


def tuning_failed(tuned: Model, frozen: Model, out_of_fold: PerImage[np.ndarray], context: Context) -> bool:
    """Whether it does worse on images that it has trained on than the frozen network's heads did on unseen ones."""
    job, scheme = context.job, context.scheme
    some = out_of_fold.where(sample(out_of_fold.split, CHECKED_IMAGES))
    found = logits_of(some.split, context.classifier(tuned), job.runtime.group, job.reporter)
    own = scheme.score(scheme.evaluate_logits(tuned.card, "train", found.split, np.array(found.results)))
    if own >= scheme.score(scheme.evaluate(frozen.card, SPLIT, some.split, np.array(some.results))):
        return False
    job.reporter.note(f"The tuned network scores only {own:.1%} on its own training images, so the frozen one is kept.")
    return True


def scored(fitted: Fitted, out_of_fold: PerImage[np.ndarray], context: Context) -> Fitted:
    """`fitted`, with the out-of-fold score in place of its own."""
    classifier, note, folds = context.classifier(fitted.model), context.job.reporter.note, context.job.recipe.data.folds
    evaluation = replace(ClassifierEvaluator(classifier).summarise(SPLIT, out_of_fold), folds=folds)
    tuning = "" if fitted.stage == HEAD_PHASE else ", and was tuned as well, which the score does not measure"
    note(
        f"The score is that of new heads on the frozen network, each fitted without one of {folds} folds and scored on "
        f"it. The saved model has learnt from every fold{tuning}. Its scores are not calibrated."
    )
    if (own := fitted.evaluation).split == "test":
        note(f"On the {counted(own.images, 'test image')}, the saved model scores {context.scheme.score(own):.1%}.")
    _note_classes_in_one_fold(out_of_fold.split, context)
    split, rows = out_of_fold.split, np.array(out_of_fold.results)
    worst = context.scheme.mistakes(classifier.card, split, rows, PICTURED_MISTAKES)
    # Activation maps, and accuracy by minimum score, would be those of another model than the one that is saved.
    pictured = pictures.illustrate(classifier, split, worst, maps=False)
    findings = replace(fitted.findings, coverage=[], advice=None, mistakes=pictured)
    return replace(fitted, evaluation=evaluation, findings=findings)


def _note_classes_in_one_fold(split: Split, context: Context) -> None:
    classes, folds = context.splits.classes, head_phase.folds_of(split, context)
    present = np.sum([split.where(folds == fold).counts(len(classes)) > 0 for fold in np.unique(folds)], 0)
    if alone := [name for name, count in zip(classes, present, strict=True) if count == 1]:
        context.job.reporter.note(
            f"All images of {listing(alone, 20)} are in one fold, so the heads that scored them never saw that class."
        )
