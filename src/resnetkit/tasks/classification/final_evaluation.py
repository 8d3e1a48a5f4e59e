"""The end of a classifier's run: choose and calibrate the model, score it, and gather what its report shows."""

from dataclasses import replace

import numpy as np

from resnetkit.core.errors import listing
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import Evaluation, Findings
from resnetkit.tasks.classification import advice, blending, cross_validation, pictures, selection, unfamiliar
from resnetkit.tasks.classification.context import Context, Trained
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.trainer import Fitted, no_score

PICTURED_LABEL_ERRORS = 24


def finish(trained: Trained, context: Context) -> Fitted:
    job, scheme = context.job, context.scheme
    choice = selection.choose(trained, context)
    model, stage = replace(choice.candidate.model, card=choice.card), choice.candidate.stage
    blending.apply(model.network, choice.share)
    for phase, score in choice.scores.items():
        job.log_final_error(cross_validation.SPLIT if job.recipe.data.folds else "val", 1 - score, phase)
    stages = choice.scores if len(trained.candidates) > 1 else {}

    classifier = context.classifier(model)
    evaluation, findings = _scored(trained, choice, ClassifierEvaluator(classifier), context)
    label_errors, estimate = None, None
    if evaluation.images and (errors := trained.label_errors):  # a run with no score has no findings either
        label_errors, estimate = [mistake for _, _, mistake in errors.mistakes], errors.estimate
        pictured = pictures.illustrate(classifier, errors.split, errors.mistakes[:PICTURED_LABEL_ERRORS], maps=False)
        findings = replace(findings, label_errors=pictured)
    model = unfamiliar.summarised(model, classifier, stage, context)
    if evaluation.split != "train" and not job.recipe.head.only:
        error, comparable = 1 - scheme.score(evaluation), evaluation.top1 is not None
        findings = replace(findings, advice=advice.time_or_data(job.history, stages, error, comparable))
    steps = 0 if job.recipe.head.only else None
    return Fitted(model, evaluation, findings, trained.images_per_second, stages, stage, label_errors, estimate, steps)


def _scored(
    trained: Trained, choice: selection.Choice, evaluator: ClassifierEvaluator, context: Context
) -> tuple[Evaluation, Findings]:
    """Return the run's score: out of fold with `--folds`, and otherwise on its final split."""
    job, scheme, folds = context.job, context.scheme, context.job.recipe.data.folds
    name, split = context.splits.final
    if not (folds or len(split)):
        return no_score(scheme.task)
    if name == "test" or (name == "train" and not folds):
        per_image = evaluator.run(name, split.uncached(), job.runtime.group, job.reporter)
        job.unreadable |= per_image.unreadable
        evaluation = evaluator.summarise(name, per_image)
        if not folds:
            if name == "test" and not choice.scores:
                job.log_final_error(name, 1 - scheme.score(evaluation))
            return evaluation, evaluator.findings(per_image)
        job.reporter.note(f"On the {len(split):,} test images, the saved model scores {scheme.score(evaluation):.1%}.")

    images = trained.unseen
    per_image = PerImage(images, list(scheme.results(choice.card, choice.logits, images.labels)), {})
    evaluation = replace(evaluator.summarise(cross_validation.SPLIT if folds else name, per_image), folds=folds)
    if selection.changes_answers(trained):
        evaluation = selection.cross_fitted(evaluation, trained, choice.card, context)
    _note_unscored_classes(images, context)
    # The saved model has learnt from every fold, so its activation maps would not explain out-of-fold mistakes.
    return evaluation, evaluator.findings(per_image, maps=not folds)


def _note_unscored_classes(scored: Split, context: Context) -> None:
    classes, note = np.array(context.splits.classes, dtype=object), context.job.reporter.note
    if absent := classes[scored.counts(len(classes)) == 0].tolist():
        note(f"No validation images for {listing(absent, 20)}: the score says nothing about them.")
    is_lone = splitting.groups_with_each_class(context.splits.train, len(classes)) == 1
    if context.job.recipe.data.folds and is_lone.any():
        lone = listing(classes[is_lone].tolist(), 20)
        note(f"All images of {lone} are in one fold, so the heads that scored them never saw that class.")
