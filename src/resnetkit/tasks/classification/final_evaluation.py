"""The end of a classifier's run: calibrate the model, score it, and gather what its report shows."""

from dataclasses import replace

import numpy as np

from resnetkit.core.errors import listing
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification import advice, calibration, pictures, unfamiliar
from resnetkit.tasks.classification.context import Context, Trained
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator, logits_of
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.trainer import Fitted

PICTURED_LABEL_ERRORS = 24


def finish(trained: Trained, context: Context) -> Fitted:
    job, splits, scheme, group = context.job, context.splits, context.scheme, context.job.runtime.group
    classifier = context.classifier(trained.model)
    evaluator = ClassifierEvaluator(classifier)
    per_image: dict[str, PerImage[np.ndarray]] = {}
    if validation := splits.held_out.get("val"):
        found = trained.validation_logits or logits_of(validation, classifier, group, job.reporter)
        logits, labels = np.array(found.results), found.split.labels
        classifier.card = calibration.calibrated(scheme, classifier.card, logits, labels)
        per_image["val"] = replace(found, results=list(scheme.results(classifier.card, logits, labels)))
        _note_limits(found.split, bool(classifier.card.thresholds), context)
    name, split = splits.final
    if name == "train" and trained.out_of_fold:  # which takes the place of this score
        per_image[name] = trained.out_of_fold
    if name not in per_image:
        per_image[name] = evaluator.run(name, split.uncached(), group, job.reporter)
    for results in per_image.values():
        job.unreadable |= results.unreadable
    if splits.monitored and not trained.stages:  # with stages, each has logged its own score
        monitored = splits.monitored[0]
        job.log_final_error(monitored, 1 - scheme.score(evaluator.evaluate(monitored, per_image[monitored])))
    findings, label_errors, estimate = evaluator.findings(per_image[name]), None, None
    if errors := trained.label_errors:
        label_errors, estimate = [mistake for _, _, mistake in errors.mistakes], errors.estimate
        pictured = pictures.illustrate(classifier, errors.split, errors.mistakes[:PICTURED_LABEL_ERRORS], maps=False)
        findings = replace(findings, label_errors=pictured)
    model, evaluation = replace(trained.model, card=classifier.card), evaluator.summarise(name, per_image[name])
    model = unfamiliar.summarised(model, classifier, trained.stage, context)
    if name != "train":
        error, comparable = 1 - scheme.score(evaluation), evaluation.top1 is not None
        findings = replace(findings, advice=advice.time_or_data(job.history, trained.stages, error, comparable))
    return Fitted(
        model, evaluation, findings, trained.images_per_second, trained.stages, trained.stage, label_errors, estimate
    )


def _note_limits(validation: Split, has_thresholds: bool, context: Context) -> None:
    note, classes = context.job.reporter.note, context.splits.classes
    if len(validation) < calibration.FEWEST_IMAGES:
        note(f"Scores are not calibrated: that takes {calibration.FEWEST_IMAGES} validation images.")
    elif has_thresholds and "test" not in context.splits.held_out:
        note("The thresholds were fitted to the validation images, so F1 on new images will be a little lower.")
    if unscored := [name for name, count in zip(classes, validation.counts(len(classes)), strict=True) if not count]:
        note(f"No validation images for {listing(unscored, 20)}: the score says nothing about them.")
