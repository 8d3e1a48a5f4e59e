"""The recipe `finetune`: heads on cached features, then the network itself. Each stage is a candidate to keep."""

import copy
import time
from dataclasses import replace

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.dataset import Split
from resnetkit.results.runs import Run
from resnetkit.tasks.classification import (
    blending,
    cross_validation,
    finetune_pace,
    head_phase,
    network_phase,
    probing,
)
from resnetkit.tasks.classification.batches import load_into_memory
from resnetkit.tasks.classification.context import (
    HEAD_PHASE,
    NETWORK_PHASE,
    Candidate,
    Context,
    HeadLogits,
    Trained,
)
from resnetkit.training.job import Job
from resnetkit.weights.file import Model


def train(start: Model, context: Context) -> Trained:
    job, recipe = context.job, context.job.recipe
    probe = _without_heads(start, context)
    tuned_card = _card(
        start, recipe.input.test_size, context
    )  # which may refuse the size, so before any work is done
    job.forecast.announce(
        finetune_pace.finetuning(start, context, timed_steps=1).seconds(recipe.schedule.steps)
    )
    started = time.perf_counter()
    cross_validated = probing.fit_heads(probe, context)
    rate = len(context.splits.train) / (time.perf_counter() - started)

    unseen = probing.validation_logits(HEAD_PHASE, probe, context)
    calibration_sample, label_errors = None, None
    if cross_validated:
        images, batches = cross_validated
        # Out-of-fold logits stand in for a validation split, or help a small one to calibrate.
        if len(unseen.split) < cross_validation.ENOUGH_VALIDATION:
            batches = list(batches)  # they are read twice
            out_of_fold = HeadLogits(images, np.concatenate(batches)).scorable()
            if recipe.data.folds:
                unseen = out_of_fold
            else:
                calibration_sample = cross_validation.calibration_sample(out_of_fold, context)
        share = blending.fitted_share(context.criterion, unseen.logits, unseen.split.labels)
        label_errors = probing.label_errors(probe.card, images, batches, share, context)
        del cross_validated, batches  # which hold the features
    frozen = Candidate(HEAD_PHASE, probe, unseen.logits, calibration_sample)
    if recipe.head.only:
        return Trained([frozen], unseen.split, rate, label_errors)

    tuned, rate = _tuned(probe, tuned_card, context)
    if recipe.data.folds:
        candidate = Candidate(
            NETWORK_PHASE, tuned, _tuned_out_of_fold(start, tuned_card, unseen.split, context)
        )
    else:
        logits = probing.validation_logits(NETWORK_PHASE, tuned, context).of(unseen.split)
        candidate = Candidate(NETWORK_PHASE, tuned, logits)
        if calibration_sample:
            candidate = cross_validation.with_out_of_fold(candidate, frozen, context)
    return Trained([frozen, candidate], unseen.split, rate, label_errors)


def _without_heads(start: Model, context: Context) -> Model:
    """Return the starting network as this run's first stage, for `probing.fit_heads` to complete."""
    return replace(start, card=_card(start, context.job.recipe.head.size, context), summary=None)


def _tuned(probe: Model, card: Card, context: Context) -> tuple[Model, float]:
    """Return a tuned copy of `probe`, and the rate in images a second.

    It is trained through its last layer alone, so that the two heads make different mistakes.
    """
    job, recipe, split = context.job, context.job.recipe, context.splits.train
    network = copy.deepcopy(probe.network)
    model = Model(card, network, probe.mean_image)
    if recipe.augmentation.kind == "shift":
        training_size = network_phase.at_size(model.card.preprocessing, recipe.data.size)
        split = load_into_memory(split, training_size, job.workers, job.unreadable)
    intermediate, network.intermediate = network.intermediate, None
    rate = network_phase.train(model, split, context)
    network.intermediate = intermediate
    if recipe.refits_intermediate_head(len(network.channels)):
        probing.refit_intermediate_head(model, context)
    return model, rate


def _tuned_out_of_fold(start: Model, card: Card, images: Split, context: Context) -> np.ndarray:
    """Return the logits (N, heads, classes) of `images`, each by a network that was tuned without its fold."""
    job, train = context.job, context.splits.train
    folds = head_phase.folds_of(train, context)
    positions, logits = [], []
    for fold in np.unique(folds[train.among(images.names)]):
        job.reporter.note(f"Tuning without fold {fold + 1} of {job.recipe.data.folds}.")
        in_fold = images.among(train.where(folds == fold).names)
        splits = replace(
            context.splits,
            train=train.where(folds != fold),
            held_out={"val": images.where(in_fold)},
        )
        fold_job = Job(
            Run(job.run.state / f"fold-{fold + 1}"),
            job.recipe,
            job.runtime,
            job.reporter,
            job.compiled,
        )
        fold_job.forecast = job.forecast
        fold_context = replace(context, splits=splits, job=fold_job)
        probe = _without_heads(copy.deepcopy(start), fold_context)
        probing.fit_heads(probe, fold_context, cross_validate=False)
        tuned, _ = _tuned(probe, card, fold_context)
        logits.append(
            probing.validation_logits(NETWORK_PHASE, tuned, fold_context).of(images.where(in_fold))
        )
        positions.append(np.flatnonzero(in_fold))
        job.seconds_before += fold_job.seconds_before
    return np.concatenate(logits)[np.argsort(np.concatenate(positions))]


def _card(start: Model, size: int | None, context: Context) -> Card:
    recipe, given = context.job.recipe, start.card.preprocessing
    size = size or recipe.data.size
    if given.per_pixel_mean and size != given.size:
        raise ResnetkitError(
            f"These weights have a mean image of {given.size} px, so they train at that size only."
        )
    preprocessing = given.changed(
        size=size,
        resize=recipe.input.resize,
        scale_to=None,
        interpolation="bilinear",
        mirror=recipe.input.mirror_test,
    )
    origin = f"fine-tuned from {ShortPaths().path(recipe.model)}"
    return context.new_card(start.card.architecture, preprocessing, origin).changed(
        intermediate_head=recipe.head.intermediate
    )
