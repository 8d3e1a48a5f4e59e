"""The end of a classifier's run: choose and calibrate the model, score it, and gather what its report shows."""

import functools
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import listing
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import Evaluation
from resnetkit.tasks.classification import (
    advice,
    blending,
    cross_validation,
    pictures,
    selection,
    unfamiliar,
)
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
        job.log_final_error(
            cross_validation.SPLIT if job.recipe.data.folds else "val", 1 - score, phase
        )
    stages = choice.scores if len(trained.candidates) > 1 else {}

    classifier = context.classifier(model)
    evaluator = ClassifierEvaluator(classifier)
    steps = 0 if job.recipe.head.only else None
    fitted = Fitted(
        model, *no_score(scheme.task), trained.images_per_second, stages, stage, steps=steps
    )
    if job.recipe.data.folds or len(context.splits.final[1]):
        fitted = _with_findings(fitted, trained, choice, evaluator, context)
    return replace(fitted, model=unfamiliar.summarised(model, classifier, stage, context))


def _with_findings(
    fitted: Fitted,
    trained: Trained,
    choice: selection.Choice,
    evaluator: ClassifierEvaluator,
    context: Context,
) -> Fitted:
    """Return `fitted` with its score, its mistakes, its likely label errors and advice."""
    job = context.job
    evaluation, per_image = _scored(trained, choice, evaluator, context)
    # The saved model has learnt from every fold, so its activation maps would not explain out-of-fold mistakes.
    findings = evaluator.findings(per_image, maps=not job.recipe.data.folds)
    if errors := trained.label_errors:
        worst = errors.mistakes[:PICTURED_LABEL_ERRORS]
        findings = replace(
            findings,
            label_errors=pictures.illustrate(evaluator.predictor, errors.split, worst, maps=False),
        )
        listed = [mistake for _, _, mistake in errors.mistakes]
        fitted = replace(fitted, label_errors=listed, estimated_label_errors=errors.estimate)
    if evaluation.split != "train" and not job.recipe.head.only:
        error, comparable = 1 - context.scheme.score(evaluation), evaluation.top1 is not None
        findings = replace(
            findings, advice=advice.time_or_data(job.history, fitted.stages, error, comparable)
        )
    without = functools.partial(evaluator.without, evaluation.split, per_image)
    return replace(fitted, evaluation=evaluation, findings=findings, evaluate_without=without)


def _scored(
    trained: Trained, choice: selection.Choice, evaluator: ClassifierEvaluator, context: Context
) -> tuple[Evaluation, PerImage[np.ndarray]]:
    """Return the run's score and each image's result: out of fold with `--folds`, and otherwise on its final split."""
    job, scheme, folds = context.job, context.scheme, context.job.recipe.data.folds
    name, split = context.splits.final
    if name == "test" or (name == "train" and not folds):
        per_image = evaluator.run(name, split.uncached(), job.runtime.group, job.reporter)
        job.unreadable |= per_image.unreadable
        evaluation = evaluator.summarise(name, per_image)
        if not folds:
            if name == "test" and not choice.scores:
                job.log_final_error(name, 1 - scheme.score(evaluation))
            return evaluation, per_image
        job.reporter.note(
            f"On the {len(split):,} test images, the saved model scores {scheme.score(evaluation):.1%}."
        )

    images = trained.unseen
    per_image = PerImage(
        images, list(scheme.results(choice.card, choice.logits, images.labels)), {}
    )
    evaluation = replace(
        evaluator.summarise(cross_validation.SPLIT if folds else name, per_image), folds=folds
    )
    if selection.changes_answers(trained):
        evaluation = selection.cross_fitted(evaluation, trained, choice.card, context)
    _note_unscored_classes(images, context)
    return evaluation, per_image


def _note_unscored_classes(scored: Split, context: Context) -> None:
    classes, note = np.array(context.splits.classes, dtype=object), context.job.reporter.note
    if absent := classes[scored.counts(len(classes)) == 0].tolist():
        note(f"No validation images for {listing(absent, 20)}: the score says nothing about them.")
    is_lone = splitting.groups_with_each_class(context.splits.train, len(classes)) == 1
    if context.job.recipe.data.folds and is_lone.any():
        lone = listing(classes[is_lone].tolist(), 20)
        note(
            f"All images of {lone} are in one fold, so the heads that scored them never saw that class."
        )
