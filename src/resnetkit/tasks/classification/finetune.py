"""The recipe `finetune`, in two stages. Each gives a candidate, and `selection` keeps one.

1. New heads are fitted to the frozen network's features, and cross-validated.
2. A copy of the network is tuned, starting from those heads. That is skipped if the heads'
   error is under the recipe's `error_to_tune`.

The heads' out-of-fold logits point to label errors. With --folds they are what is scored. Where
validation images are few, they help to calibrate, and show whether tuning has done harm.
"""

import copy
import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.dataset import Split
from resnetkit.results.runs import Run
from resnetkit.tasks.classification import diagnostics, heads, minutes, recall_targets, selection
from resnetkit.tasks.classification.context import (
    Candidate,
    ClassifierContext,
    HeadLogits,
    TrainedStages,
)
from resnetkit.tasks.classification.network_phase import train_network, training_images
from resnetkit.tasks.classification.recipes import HEAD_PHASE, NETWORK_PHASE
from resnetkit.tasks.evaluation import VALIDATING
from resnetkit.tasks.features import FeatureExtractor, read_logits
from resnetkit.training.job import Job
from resnetkit.weights.file import Model


def finetune(start: Model, context: ClassifierContext) -> TrainedStages:
    """Run both stages from the weights `start`, whose heads are replaced."""
    recipe = context.recipe
    # These two may refuse a size, so they come before any work.
    untrained = with_new_heads(start, context)
    tuned_card = _finetuned_card(start, recipe.test_size, context)
    _forecast(start, context)

    first_stage = _fit_frozen(untrained, context)
    (frozen,) = first_stage.candidates
    if recipe.head.only:
        return first_stage
    if recipe.head.error_to_tune:
        if not _tuning_pays(frozen, context):
            return first_stage
        rest = minutes.estimate_finetune(start, context, timed_steps=1, has_heads=True)
        context.job.forecast.announce(rest.seconds(recipe.schedule.steps), "With tuning, the run")

    tuned, images_per_second = _tune(frozen.model, tuned_card, context)
    if recipe.data.folds:
        tuned = replace(tuned, unseen=_tune_each_fold(start, tuned_card, frozen.unseen, context))
    else:
        tuned = replace(tuned, unseen=tuned.unseen.restricted_to(frozen.unseen.split))
    if frozen.calibration_sample:
        tuned = _with_calibration_sample(tuned, frozen, context)
    return TrainedStages([frozen, tuned], images_per_second, first_stage.label_errors)


def _forecast(start: Model, context: ClassifierContext) -> None:
    """Say how long the run will take, or its first stage if the second is not yet decided."""
    recipe, forecast = context.recipe, context.job.forecast
    if recipe.schedule.minutes:  # measuring again would take time that the plan has given away
        forecast.omit()
    elif recipe.head.only or recipe.head.error_to_tune:
        forecast.announce(minutes.seconds_for_heads(start, context), "Without tuning, the run")
    else:
        estimate = minutes.estimate_finetune(start, context, timed_steps=1)
        forecast.announce(estimate.seconds(recipe.schedule.steps), "A whole run")


def _finetuned_card(start: Model, size: int, context: ClassifierContext) -> Card:
    """Return the card of a model that goes on from `start`, and takes images of `size`."""
    recipe, preprocessing = context.recipe, start.card.preprocessing
    if preprocessing.per_pixel_mean and size != preprocessing.size:
        raise ResnetkitError(
            f"These weights have a mean image of {preprocessing.size} px, so they train at that "
            "size only."
        )
    preprocessing = preprocessing.changed(
        size=size,
        resize=recipe.input.resize,
        scale_to=None,
        interpolation="bilinear",
        mirror=recipe.input.mirror_test,
    )
    origin = f"fine-tuned from {ShortPaths().path(recipe.model)}"
    card = context.new_card(start.card.architecture, preprocessing, origin)
    return card.changed(intermediate_head=recipe.head.intermediate)


def with_new_heads(start: Model, context: ClassifierContext) -> Model:
    """Give the network of `start` untrained heads for this run's classes, and return its model."""
    card = _finetuned_card(start, context.recipe.head_size, context)
    start.network.new_heads(context.class_count, card.intermediate_head)
    return replace(start, card=card, summary=None)


# Stage 1


def _fit_frozen(model: Model, context: ClassifierContext) -> TrainedStages:
    """Fit `model`'s heads to its frozen network, validate them, and look for label errors."""
    started = time.perf_counter()
    train = heads.read_training_features(model, context)
    out_of_fold = heads.fit_heads(model, train, context)
    images_per_second = len(context.splits.train) / (time.perf_counter() - started)

    frozen = replace(context.validate(HEAD_PHASE, model), train_features=train.last_only())
    stage = with_out_of_fold(frozen, train.split, out_of_fold, context)
    return replace(stage, images_per_second=images_per_second)


def with_out_of_fold(
    frozen: Candidate,
    train: Split,
    out_of_fold: Iterable[np.ndarray] | None,
    context: ClassifierContext,
) -> TrainedStages:
    """Return the first stage, with what the heads' out-of-fold logits of `train` add to it."""
    if out_of_fold is None:  # there are too many classes to cross-validate
        return TrainedStages([frozen])

    # Out-of-fold logits stand in for a validation split, or help a small one to calibrate.
    card = frozen.model.card
    scarce = recall_targets.scarce_classes(card, frozen.unseen.split)
    if len(frozen.unseen.split) < selection.ENOUGH_TO_CALIBRATE or scarce.any():
        out_of_fold = list(out_of_fold)  # they are read again below
        logits = HeadLogits(train, np.concatenate(out_of_fold))
        if context.recipe.data.folds:
            frozen = replace(frozen, unseen=logits.scorable())
        else:
            sample = selection.calibration_sample(logits, scarce)
            frozen = replace(frozen, calibration_sample=sample)
    if context.soft_labels:  # most of the labels are the teacher's, and not the user's to correct
        return TrainedStages([frozen])

    blend = selection.fit_blend(context.criterion, frozen.unseen.logits, frozen.unseen.split.labels)
    label_errors = diagnostics.find_label_errors(
        context.scheme,
        card,
        train,
        heads.assign_folds(train, context.recipe),
        (selection.blend_heads(batch, blend) for batch in out_of_fold),
    )
    return TrainedStages([frozen], label_errors=label_errors)


# Stage 2


def _tuning_pays(frozen: Candidate, context: ClassifierContext) -> bool:
    """Return whether the frozen network leaves enough for tuning to gain, and tell the user."""
    job = context.job
    # On other hardware, a resumed run might judge a close case otherwise, and lose its tuning.
    if job.checkpoints.has(NETWORK_PHASE):
        return True
    error = job.runtime.group.decide(lambda: selection.trial_error(frozen, context), float | None)
    pays = selection.is_worth_tuning(error, context)
    decision = "a short tuning is unlikely to pay. --set heads_only=false tunes anyway"
    if pays:
        decision = "tuning is likely to pay. --set heads_only=true skips it"
    if error is not None:
        images = counted(len(context.splits.train), "training image")
        job.reporter.note(
            f"On validation and out-of-fold images, the frozen network's error is about "
            f"{error:.0%}, so with {images} {decision}."
        )
    return pays


def _tune(frozen: Model, card: Card, context: ClassifierContext) -> tuple[Candidate, float]:
    """Return a tuned and validated copy of `frozen`, and the rate in images a second."""
    network = copy.deepcopy(frozen.network)
    model = Model(card, network, frozen.mean_image)
    split = training_images(context.splits.train, card.preprocessing, context.job)
    # It is trained through its last layer alone, so that the two heads make different mistakes.
    intermediate = network.intermediate
    network.intermediate = None
    images_per_second = train_network(model, split, context)
    network.intermediate = intermediate

    train_features = None
    if context.recipe.refits_intermediate_head(len(network.channels)):
        train_features = heads.refit_intermediate_head(model, context).last_only()
    tuned = replace(context.validate(NETWORK_PHASE, model), train_features=train_features)
    return tuned, images_per_second


def _tune_each_fold(
    start: Model, card: Card, unseen: HeadLogits, context: ClassifierContext
) -> HeadLogits:
    """Return new logits for the `unseen` images, each by a fine-tune without its fold."""
    job, train, images = context.job, context.splits.train, unseen.split
    folds = heads.assign_folds(train, context.recipe)
    logits = np.empty_like(unseen.logits)
    for fold in np.unique(folds[train.among(images.names)]):
        job.reporter.note(f"Tuning without fold {fold + 1} of {job.recipe.data.folds}.")
        in_fold = images.among(train.where(folds == fold).names)
        held_out = images.where(in_fold)
        fold_splits = replace(
            context.splits, train=train.where(folds != fold), held_out={"val": held_out}
        )
        fold_run = Run(job.run.state / f"fold-{fold + 1}")
        fold_job = Job(fold_run, job.recipe, job.runtime, job.reporter, job.compiled)
        fold_job.forecast = job.forecast
        fold_context = replace(context, splits=fold_splits, job=fold_job)

        frozen = with_new_heads(copy.deepcopy(start), fold_context)
        features = heads.read_training_features(frozen, fold_context)
        heads.fit_heads(frozen, features, fold_context, cross_validate=False)
        del features  # to free their memory for the tuning
        tuned, _ = _tune(frozen, card, fold_context)
        logits[in_fold] = tuned.unseen.restricted_to(held_out).logits
        job.seconds_before += fold_job.seconds_before
    return HeadLogits(images, logits)


def _with_calibration_sample(
    tuned: Candidate, frozen: Candidate, context: ClassifierContext
) -> Candidate:
    """Return `tuned` with the frozen stage's calibration sample, brought to its own scale.

    The tuned network has learnt those images. If it still scores less on them than heads that
    never saw them, it is marked as degraded instead.
    """
    sample = frozen.calibration_sample
    assert sample

    def logits_on_sample(model: Model) -> np.ndarray:
        extractor = FeatureExtractor(model, context.job.runtime)
        outputs = read_logits(extractor, sample.split, context.job.reporter, VALIDATING)
        return HeadLogits(outputs.split, outputs.logits.numpy()).restricted_to(sample.split).logits

    def score(logits: np.ndarray) -> float:
        blended = selection.blend_heads(logits, selection.EVEN_BLEND)
        return context.scheme.score_logits(tuned.model.card, sample.split, blended)

    tuned_logits = logits_on_sample(tuned.model)
    if score(tuned_logits) < score(sample.logits):
        context.job.reporter.note(
            f"The tuned network scores only {score(tuned_logits):.1%} on its own training images, "
            "so the frozen one is kept."
        )
        return replace(tuned, is_degraded=True)

    if len(frozen.unseen.split) >= 2:
        logits = rescale_logits(sample.logits, frozen.unseen.logits, tuned.unseen.logits)
    else:  # too few validation images to show a spread
        logits = rescale_logits(sample.logits, logits_on_sample(frozen.model), tuned_logits)
    return replace(tuned, calibration_sample=HeadLogits(sample.split, logits))


def rescale_logits(logits: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return `logits`, shifted and stretched as other images' went from `before` to `after`.

    All are (N, heads, classes). Each class has a shift of its own, and each head a stretch. No
    label takes part.
    """
    mean_before, mean_after = before.mean(0), after.mean(0)
    spread_before = (before - mean_before).std((0, 2), keepdims=True)
    spread_after = (after - mean_after).std((0, 2), keepdims=True)
    return (logits - mean_before) * (spread_after + 1e-6) / (spread_before + 1e-6) + mean_after
