"""Fitting a model's linear heads to the features of its frozen network.

Each head is a logistic regression, and one phase of the training loop. It is cross-validated at the
same time, which gives every training image logits from a head that never saw it.
"""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from resnetkit.config.recipes import OptimizerSettings, ScheduleSettings
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.classification.recipes import HEAD_PHASE, ClassifierRecipe
from resnetkit.tasks.features import FeatureCache, FeatureExtractor, SplitFeatures, read_features
from resnetkit.tasks.probe import LinearLayer, LogisticRegressions, Scaler, Whitening
from resnetkit.training import loop
from resnetkit.weights.file import Model

INTERMEDIATE_PHASE = "intermediate-head"
REFIT_PHASE = "intermediate-head-again"
# The caches of the training images' features, from the frozen network and from the tuned one.
TRAINING_FEATURES = "features-train"
TUNED_FEATURES = "features-train-again"

MAX_CLASSES_FOR_FOLDS = 2000
EPOCHS = 10
BATCH_SIZE = 512


@dataclass(frozen=True)
class _SolverSettings:
    """How a head is fitted, which depends on what has been done to its features."""

    standardise: bool
    lr: float
    decay_factor: float  # of the recipe's `head_decay`
    min_steps: int

    def steps(self, images: int) -> int:
        return max(self.min_steps, EPOCHS * images // min(BATCH_SIZE, images))


PLAIN = _SolverSettings(standardise=False, lr=0.1, decay_factor=1, min_steps=200)
# Standardising speeds convergence, and spreads the signal over more, and weaker, directions.
STANDARDISED = _SolverSettings(standardise=True, lr=0.1, decay_factor=0.125, min_steps=100)
# Whitened features need larger weights. Less decay would let the heads learn wrong labels.
WHITENED = _SolverSettings(standardise=False, lr=0.4, decay_factor=0.5, min_steps=200)


@dataclass(frozen=True)
class FittedHead:
    layer: LinearLayer
    # Batches (n, classes) of the training images in order, or None if it was not cross-validated.
    # They are computed as they are taken, because with many classes they would fill the memory.
    out_of_fold_logits: Iterator[Tensor] | None


def fitting_sample(
    train: Split, recipe: ClassifierRecipe, unlabelled: Collection[str] = ()
) -> Split:
    """Return the training images that heads are fitted to: all, or about `head_images` of them.

    Any `unlabelled` photos are sampled apart, so that they do not crowd out the user's few labels.
    """
    if len(train) <= recipe.head.images:
        return train
    if not unlabelled:
        return train.where(splitting.sample(train, recipe.head.images / len(train), recipe.seed))
    is_unlabelled = train.among(unlabelled)
    labelled = fitting_sample(train.where(~is_unlabelled), recipe)
    photos = fitting_sample(train.where(is_unlabelled), recipe)
    return train.where(train.among(labelled.names + photos.names))


def assign_folds(split: Split, recipe: ClassifierRecipe) -> np.ndarray:
    """Return each image's fold."""
    return splitting.folds(split, _fold_count(recipe), recipe.seed)


def read_training_features(
    model: Model, context: ClassifierContext, cache_name: str = TRAINING_FEATURES
) -> SplitFeatures:
    """Return what `model`'s heads take of the training images, in half precision."""
    job = context.job
    train = read_features(
        FeatureExtractor(model, job.runtime),
        fitting_sample(context.splits.train, context.recipe, context.soft_labels),
        job.reporter,
        "features of train",
        FeatureCache(job.checkpoints, cache_name),
        half=True,
    )
    job.unreadable |= train.unreadable
    return train


def fit_heads(
    model: Model, train: SplitFeatures, context: ClassifierContext, cross_validate: bool = True
) -> Iterator[np.ndarray] | None:
    """Fit `model`'s heads in place, and return any out-of-fold logits.

    They come in batches (n, heads, classes), in the order of the images.
    """
    network = model.network
    intermediate = None
    if network.intermediate:
        intermediate = fit_head(
            INTERMEDIATE_PHASE,
            train.features.earlier,
            train.split,
            context,
            standardise=True,
            cross_validate=cross_validate,
        )
        intermediate.layer.copy_to(network.intermediate.fc)
    projection = model.projection if context.recipe.head.projection else None
    last = _fit_last_layer(train, projection, context, cross_validate)
    last.layer.copy_to(network.head.fc)

    if last.out_of_fold_logits is None:
        return None
    by_head = [last.out_of_fold_logits]
    if intermediate and intermediate.out_of_fold_logits:
        by_head.append(intermediate.out_of_fold_logits)
    return (np.stack(batches, axis=1) for batches in zip(*by_head, strict=True))


def _fit_last_layer(
    train: SplitFeatures,
    projection: Tensor | None,
    context: ClassifierContext,
    cross_validate: bool,
) -> FittedHead:
    """Fit the last layer, to CLIP's embeddings if there is a `projection` onto them.

    Few labels go further on those than on the features behind them. The two layers fold into one.
    """
    features = train.features.last
    if projection is not None:
        embeddings = [(batch.float() @ projection.T).half() for batch in features.split(BATCH_SIZE)]
        features = torch.cat(embeddings)
    head = fit_head(HEAD_PHASE, features, train.split, context, cross_validate=cross_validate)
    if projection is None:
        return head
    return replace(head, layer=LinearLayer(head.layer.weight @ projection, head.layer.bias))


def refit_intermediate_head(model: Model, context: ClassifierContext) -> SplitFeatures:
    """Fit that head again, once tuning has changed its features. Return the new features."""
    assert model.network.intermediate
    train = read_training_features(model, context, TUNED_FEATURES)
    earlier = train.features.earlier
    head = fit_head(
        REFIT_PHASE, earlier, train.split, context, standardise=True, cross_validate=False
    )
    head.layer.copy_to(model.network.intermediate.fc)
    return train


def fit_head(
    phase_name: str,
    features: Tensor,
    split: Split,
    context: ClassifierContext,
    standardise: bool = False,
    cross_validate: bool = True,
) -> FittedHead:
    """Fit a linear layer to the `features` (N, F) of `split`.

    Features from several stages differ in scale, and need `standardise`. Whitening includes that.
    """
    recipe = context.recipe
    solver = STANDARDISED if standardise else PLAIN
    whitening = None
    if recipe.head.whitening:
        solver = WHITENED
        whitening = Whitening(features, recipe.head.whitening)
        features = whitening(features)

    cross_validate = cross_validate and context.class_count <= MAX_CLASSES_FOR_FOLDS
    folds = assign_folds(split, recipe) if cross_validate else np.full(len(split), -1)
    regressions = LogisticRegressions(
        Scaler.fit(features, solver.standardise),
        context.criterion,
        context.class_count,
        folds=_fold_count(recipe) if cross_validate else 0,
        penalty=recipe.head.decay * solver.decay_factor / len(split),
        batch_size=min(BATCH_SIZE, len(split)),
    )
    _train(phase_name, regressions, solver, features, folds, split, context)

    def out_of_fold_logits() -> Iterator[Tensor]:
        for start in range(0, len(split), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            batch = Whitening.as_if_new(features[rows]) if whitening else features[rows]
            yield regressions.out_of_fold_logits(batch, torch.from_numpy(folds[rows]))

    layer = whitening.fold_into(regressions.layer()) if whitening else regressions.layer()
    return FittedHead(layer, out_of_fold_logits() if cross_validate else None)


def _train(
    phase_name: str,
    regressions: LogisticRegressions,
    solver: _SolverSettings,
    features: Tensor,
    folds: np.ndarray,
    split: Split,
    context: ClassifierContext,
) -> None:
    """Run `regressions` through the training loop, and leave them on the CPU."""
    job, batch_size = context.job, regressions.batch_size
    per_image = [split.labels, context.image_weights(split), folds]
    soft_targets = context.soft_targets(split)
    if soft_targets is not None:
        per_image.append(soft_targets)
    columns = [features, *map(torch.from_numpy, per_image)]
    optimizer = OptimizerSettings(kind="adamw", lr=solver.lr, momentum=0.9, weight_decay=0)
    schedule = ScheduleSettings(kind="cosine", steps=solver.steps(len(split)))
    regressions.to(job.runtime.device)
    loop.train_on_rows(phase_name, regressions, columns, batch_size, optimizer, schedule, job)
    regressions.cpu().requires_grad_(False)


def _fold_count(recipe: ClassifierRecipe) -> int:
    return recipe.data.folds or splitting.DEFAULT_FOLDS


def estimate_seconds(images: int, width: int, classes: int, runtime: Runtime) -> float:
    """Return about how long heads on `width` features take, from one step's matrix products."""
    outputs = classes
    if classes <= MAX_CLASSES_FOR_FOLDS:
        outputs *= 1 + splitting.DEFAULT_FOLDS
    timed_outputs = min(outputs, 256)
    inputs = torch.ones(min(BATCH_SIZE, images), width, device=runtime.device)
    weight = torch.ones(width, timed_outputs, device=runtime.device)
    timings = []
    for _ in range(2):  # the first includes warm-up
        started = time.perf_counter()
        logits = (inputs - 1) * 2 @ weight  # scaling, and the forward pass
        (inputs.T @ logits).cpu()  # the backward pass
        timings.append(time.perf_counter() - started)
    return min(timings) * outputs / timed_outputs * PLAIN.steps(images)
