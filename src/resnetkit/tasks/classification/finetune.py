"""The recipe `finetune`: heads on cached features, then the network itself. The one that validates better is kept."""

import copy
from dataclasses import replace

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.tasks.classification import cross_validation, finetune_pace, network_phase, probing
from resnetkit.tasks.classification.batches import load_into_memory
from resnetkit.tasks.classification.context import HEAD_PHASE, NETWORK_PHASE, Context, Trained
from resnetkit.tasks.evaluation import PerImage
from resnetkit.weights.file import Model

ENOUGH_VALIDATION = 50  # fewer images may not show that tuning has gone wrong


def train(start: Model, context: Context) -> Trained:
    job, recipe = context.job, context.job.recipe
    probe = replace(start, card=_card(start, recipe.head.size, context), summary=None)  # frozen, with new heads
    tuned_card = _card(start, recipe.input.test_size, context)
    job.forecast.announce(finetune_pace.measure(start, context, timed_steps=1).seconds(recipe.schedule.steps))
    out_of_fold = probing.fit_heads(probe, context)
    cross_validated = None
    if out_of_fold and (recipe.data.folds or len(context.splits.held_out.get("val", ())) < ENOUGH_VALIDATION):
        out_of_fold = out_of_fold[0], list(out_of_fold[1])  # they are read twice
        cross_validated = cross_validation.results(probe, *out_of_fold, context)
    tuned = Model(tuned_card, copy.deepcopy(probe.network), probe.mean_image)
    frozen = probing.blend_heads(HEAD_PHASE, probe, context)
    label_errors = out_of_fold and probing.label_errors(probe.card, *out_of_fold, frozen.share, context)
    del out_of_fold  # which holds the features
    scores = {HEAD_PHASE: _validate(HEAD_PHASE, probe.card, frozen.logits, context)} if frozen.logits else {}

    rate = _tune(tuned, context)
    logits = probing.blend_heads(NETWORK_PHASE, tuned, context).logits
    if logits:
        scores[NETWORK_PHASE] = _validate(NETWORK_PHASE, tuned_card, logits, context)
    scored = cross_validated if recipe.data.folds else None
    lost = bool(scores) and scores[NETWORK_PHASE] < scores[HEAD_PHASE]
    if lost or (cross_validated and cross_validation.tuning_failed(tuned, probe, cross_validated, context)):
        return Trained(probe, rate, frozen.logits, scores, HEAD_PHASE, label_errors, scored)
    return Trained(tuned, rate, logits, scores, NETWORK_PHASE, label_errors, scored)


def _tune(model: Model, context: Context) -> float:
    """Train `model` in place through its last layer alone, so that the two heads make different mistakes."""
    job, recipe, split, network = context.job, context.job.recipe, context.splits.train, model.network
    if recipe.augmentation.kind == "shift":
        training_size = network_phase.at_size(model.card.preprocessing, recipe.data.size)
        split = load_into_memory(split, training_size, job.workers, job.unreadable)
    intermediate, network.intermediate = network.intermediate, None
    rate = network_phase.train(model, split, context)
    network.intermediate = intermediate
    if recipe.refits_intermediate_head(len(network.channels)):
        probing.refit_intermediate_head(model, context)
    return rate


def _validate(phase: str, card: Card, logits: PerImage[np.ndarray], context: Context) -> float:
    score = context.scheme.score(context.scheme.evaluate_logits(card, "val", logits.split, np.array(logits.results)))
    context.job.log_final_error("val", 1 - score, phase)
    return score


def _card(start: Model, size: int | None, context: Context) -> Card:
    recipe, given = context.job.recipe, start.card.preprocessing
    size = size or recipe.data.size
    if given.per_pixel_mean and size != given.size:
        raise ResnetkitError(f"These weights have a mean image of {given.size} px, so they train at that size only.")
    preprocessing = given.changed(
        size=size, resize=recipe.input.resize, scale_to=None, interpolation="bilinear", mirror=recipe.input.mirror_test
    )
    card = context.new_card(start.card.architecture, preprocessing, f"fine-tuned from {recipe.model}")
    return card.changed(intermediate_head=recipe.head.intermediate)
