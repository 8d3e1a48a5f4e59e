"""The end of a classifier's run: select the model, score it, and gather what its report shows."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from resnetkit.core.errors import listing
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import Evaluation
from resnetkit.tasks.classification import diagnostics, recall_targets, selection, unfamiliar
from resnetkit.tasks.classification.context import ClassifierContext, TrainedStages
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.selection import Selection
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.outputs import Table
from resnetkit.tasks.trainer import FINETUNE, Fitted, no_score

FOLDS_SPLIT = "folds"  # the name of the scored split under --folds
PICTURED_LABEL_ERRORS = 24


@dataclass(frozen=True)
class _Scored:
    evaluation: Evaluation
    per_image: PerImage[np.ndarray]  # by the selected model
    table: Table  # of the answers that `evaluation` counts, which may be cross-fitted


def finish(trained: TrainedStages, context: ClassifierContext) -> Fitted:
    """Return the best candidate as a finished model, with its score and findings."""
    job, recipe = context.job, context.recipe
    selected = selection.select(trained, context)
    model = replace(selected.candidate.model, card=selected.card)
    selection.apply_blend(model.network, selected.blend)
    for stage, score in selected.stage_scores.items():
        job.log_final_error(FOLDS_SPLIT if recipe.data.folds else "val", 1 - score, stage)
    for note in recall_targets.costs(context.scheme, selected.card, selected.evidence):
        job.reporter.note(note)

    evaluation, findings = no_score(context.scheme.task)
    fitted = Fitted(
        model,
        evaluation,
        findings,
        trained.images_per_second,
        stages=selected.stage_scores if recipe.name == FINETUNE else {},
        stage=selected.candidate.stage,
        steps=None if trained.has_trained_network else 0,
    )
    engine = Engine(model, job.runtime)
    evaluator = ClassifierEvaluator(Classifier(context.scheme, [engine]))
    _, final_images = context.splits.final
    if recipe.data.folds or len(final_images):
        fitted = _with_findings(fitted, trained, selected, evaluator, context)
    if not model.card.has_own_network:  # whose features are hidden
        model = unfamiliar.add_summary(model, selected.candidate, engine.extractor, context)
    return replace(fitted, model=model)


def _with_findings(
    fitted: Fitted,
    trained: TrainedStages,
    selected: Selection,
    evaluator: ClassifierEvaluator,
    context: ClassifierContext,
) -> Fitted:
    """Return `fitted` with its score, its mistakes, its likely label errors and advice."""
    recipe = context.recipe
    scored = _final_score(trained, selected, evaluator, context)
    evaluation, per_image = scored.evaluation, scored.per_image
    # The saved model has learnt from every fold, so its maps would not explain these mistakes.
    findings = evaluator.findings(per_image, maps=not recipe.data.folds)

    errors = trained.label_errors
    if errors:
        likeliest = errors.mistakes[:PICTURED_LABEL_ERRORS]
        pictures = evaluator.illustrate(errors.split, likeliest, maps=False)
        findings = replace(findings, label_errors=pictures)
        listed = [error.mistake for error in errors.mistakes]
        fitted = replace(fitted, label_errors=listed, estimated_label_errors=errors.estimate)

    if evaluation.split != "train":
        advice = diagnostics.advise_time_or_data(
            context.job.history,
            fitted.stages,
            error=1 - context.scheme.score(evaluation),
            comparable=evaluation.top1 is not None,
        )
        findings = replace(findings, advice=advice)
        fitted = replace(fitted, predictions=scored.table)
    without = functools.partial(evaluator.without, evaluation.split, per_image)
    return replace(fitted, evaluation=evaluation, findings=findings, evaluate_without=without)


def _final_score(
    trained: TrainedStages,
    selected: Selection,
    evaluator: ClassifierEvaluator,
    context: ClassifierContext,
) -> _Scored:
    """Return the run's score and each image's result: out of fold, or else on its final split."""
    job, scheme = context.job, context.scheme
    name, split = context.splits.final
    if context.recipe.data.folds:
        if name == "test":
            evaluation = _score_by_reading(name, split, evaluator, context).evaluation
            job.reporter.note(
                f"On the {len(split):,} test images, the saved model scores "
                f"{scheme.score(evaluation):.1%}."
            )
        return _score_unseen(FOLDS_SPLIT, trained, selected, evaluator, context)
    if name == "val":
        return _score_unseen(name, trained, selected, evaluator, context)
    scored = _score_by_reading(name, split, evaluator, context)
    if name == "test" and not selected.stage_scores:  # the curve has no validation error to end on
        job.log_final_error(name, 1 - scheme.score(scored.evaluation))
    return scored


def _score_by_reading(
    name: str, split: Split, evaluator: ClassifierEvaluator, context: ClassifierContext
) -> _Scored:
    """Score the finished model on the original files of `split`, as `eval` would."""
    job = context.job
    per_image = evaluator.run(name, split.uncached(), job.runtime.group, job.reporter)
    job.unreadable |= per_image.unreadable
    table = context.scheme.table(evaluator.card, per_image.split, np.array(per_image.results))
    return _Scored(evaluator.summarise(name, per_image), per_image, table)


def _score_unseen(
    name: str,
    trained: TrainedStages,
    selected: Selection,
    evaluator: ClassifierEvaluator,
    context: ClassifierContext,
) -> _Scored:
    """Score the images that made the selection, from the logits that it was made by."""
    scheme, images = context.scheme, trained.unseen_images
    rows = scheme.rows(selected.card, selected.logits, images.labels)
    per_image = PerImage(images, list(rows), {})
    is_cross_fitted, thresholds = selection.changes_answers(trained), None
    if is_cross_fitted:
        rows, thresholds = selection.cross_fit(trained, context)
    evaluation = replace(
        scheme.evaluate(selected.card, name, images, rows, thresholds),
        groups=images.group_count,
        folds=context.recipe.data.folds,
        cross_fitted=is_cross_fitted,
    )
    _note_unscored_classes(images, context)
    return _Scored(evaluation, per_image, scheme.table(selected.card, images, rows, thresholds))


def _note_unscored_classes(scored: Split, context: ClassifierContext) -> None:
    note = context.job.reporter.note
    classes = np.array(context.splits.classes, dtype=object)
    absent = classes[scored.counts(len(classes)) == 0].tolist()
    if absent:
        note(f"No validation images for {listing(absent, 20)}: the score says nothing about them.")
    groups = splitting.groups_with_each_class(context.splits.train, len(classes))
    in_one_fold = classes[groups == 1].tolist()
    if context.recipe.data.folds and in_one_fold:
        note(
            f"All images of {listing(in_one_fold, 20)} are in one fold, so the heads that scored "
            "them never saw that class."
        )
