"""Fitting a model's heads to its features, and validating them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from resnetkit.config.card import Card
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification import blending, head_phase
from resnetkit.tasks.classification.context import HEAD_PHASE, NETWORK_PHASE, Context, HeadLogits
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.features import Features, Rows, features_of, side_by_side
from resnetkit.tasks.classification.label_errors import LabelErrors, find
from resnetkit.tasks.evaluation import VALIDATING
from resnetkit.weights.file import Model, pack_json, unpack_json

INTERMEDIATE_PHASE, REFIT_PHASE = "intermediate-head", "intermediate-head-again"
# The checkpoint that holds the training images' features, by the phase whose network gave them.
TRAINING_FEATURES = {HEAD_PHASE: "features-train", NETWORK_PHASE: "features-train-again"}


def fit_heads(
    model: Model, context: Context, cross_validate: bool = True
) -> tuple[Split, Iterable[np.ndarray]] | None:
    """Give `model` new heads. Returns the images with their out-of-fold logits, in batches of (n, heads, classes)."""
    network, width = model.network, model.network.head.fc.in_features
    network.new_heads(len(model.card.classes), model.card.intermediate_head)
    split, features = _training_features(HEAD_PHASE, model, context)
    fitted = []
    if network.intermediate:
        earlier = features[:, width:]
        fitted.append(
            head_phase.fit(
                INTERMEDIATE_PHASE,
                earlier,
                split,
                context,
                standardise=True,
                cross_validate=cross_validate,
            )
        )
    fitted.insert(
        0, _last_layer(features[:, :width], model.projection, split, context, cross_validate)
    )
    for head, own in zip(network.heads, fitted, strict=True):
        own.copy_to(head.fc)
    if fitted[0].out_of_fold_logits is None:
        return None
    by_head = (own.out_of_fold_logits or () for own in fitted)
    return split, (np.stack(batch, 1) for batch in zip(*by_head, strict=True))


def _last_layer(
    features: Tensor,
    projection: Tensor | None,
    split: Split,
    context: Context,
    cross_validate: bool,
) -> head_phase.Head:
    """Few labels go further on CLIP's embeddings than on the features behind them. The two layers fold into one."""
    if projection is None:
        return head_phase.fit(HEAD_PHASE, features, split, context, cross_validate=cross_validate)
    embeddings = torch.cat(
        [(rows.float() @ projection.T).half() for rows in features.split(head_phase.BATCH_SIZE)]
    )
    head = head_phase.fit(HEAD_PHASE, embeddings, split, context, cross_validate=cross_validate)
    return replace(head, weight=head.weight @ projection)


def refit_intermediate_head(model: Model, context: Context) -> None:
    """For a network whose earlier stages have been tuned since that head was fitted."""
    assert model.network.intermediate
    split, features = _training_features(NETWORK_PHASE, model, context)
    features = features[:, model.network.head.fc.in_features :]
    head = head_phase.fit(
        REFIT_PHASE, features, split, context, standardise=True, cross_validate=False
    )
    head.copy_to(model.network.intermediate.fc)


def validation_logits(phase: str, model: Model, context: Context) -> HeadLogits:
    """Return each head's logits for the validation images, of which there may be none. `phase` ended with `model`."""
    heads, train = len(model.network.heads), context.splits.train
    if "val" not in context.splits.held_out:
        no_logits = np.zeros((0, heads, len(model.card.classes)), np.float32)
        return HeadLogits(train.where(np.zeros(len(train), bool)), no_logits)
    images, values, _ = _validation_outputs(phase, model, context)
    return HeadLogits(
        images, values[:, model.network.head.fc.in_features :].unflatten(1, (heads, -1)).numpy()
    )


def head_logits(model: Model, split: Split, context: Context) -> HeadLogits:
    def rows(engine: Engine, pixels: np.ndarray) -> Tensor:
        return engine.head_logits(engine.features(pixels))

    job = context.job
    images, values, _ = features_of(
        split, context.classifier(model), rows, job.runtime.group, job.reporter, VALIDATING
    )
    return HeadLogits(images, values.numpy())


def label_errors(
    card: Card, split: Split, logits: Iterable[np.ndarray], share: float, context: Context
) -> LabelErrors:
    blended = (blending.blended(batch, share) for batch in logits)
    return find(context.scheme, card, split, head_phase.folds_of(split, context), blended)


def known_features(phase: str, model: Model, context: Context) -> dict[str, tuple[Split, Tensor]]:
    """By the split's name, the images whose input to the last layer has been computed already, with that input.

    `model` is the one that `phase` ended with.
    """
    found, has = dict[str, tuple[Split, Tensor]](), context.job.checkpoints.has
    if has(TRAINING_FEATURES[phase]):
        found["train"] = _training_features(phase, model, context)
    if has(f"validation-{phase}"):
        found["val"] = _validation_outputs(phase, model, context)[:2]
    return {
        name: (split, values[:, : model.network.head.fc.in_features])
        for name, (split, values) in found.items()
    }


def _validation_outputs(phase: str, model: Model, context: Context) -> Features:
    """An image's row has what the last layer takes, and then each head's logits."""

    def outputs(engine: Engine, pixels: np.ndarray) -> Tensor:
        features = engine.features(pixels)
        return torch.cat([features[0], engine.head_logits(features).flatten(1)], 1)

    stage, split = (
        "features of val" if phase == HEAD_PHASE else VALIDATING,
        context.splits.held_out["val"].uncached(),
    )
    return _remembered(f"validation-{phase}", stage, split, model, outputs, context)


def _training_features(phase: str, model: Model, context: Context) -> tuple[Split, Tensor]:
    """What the heads take, side by side, in half precision."""
    split, most = context.splits.train, context.job.recipe.head.images
    if len(split) > most:
        split = split.where(splitting.sample(split, most / len(split), context.job.recipe.seed))

    def features(engine: Engine, pixels: np.ndarray) -> Tensor:
        return side_by_side(engine, pixels).half().nan_to_num()  # a wrecked network's may overflow

    return _remembered(
        TRAINING_FEATURES[phase], "features of train", split, model, features, context
    )[:2]


def _remembered(
    name: str, stage: str, split: Split, model: Model, rows: Rows, context: Context
) -> Features:
    job = context.job

    def compute() -> dict[str, Tensor]:
        found = features_of(
            split, context.classifier(model), rows, job.runtime.group, job.reporter, stage
        )
        return {"values": found.values, "unreadable": pack_json(found.unreadable)}

    stored = job.checkpoints.remember(name, compute)
    unreadable = unpack_json(stored["unreadable"], dict[str, str])
    job.unreadable |= unreadable
    return Features(split.where(~split.among(unreadable)), stored["values"], unreadable)
