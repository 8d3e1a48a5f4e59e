"""The phase that fits a linear head to cached features.

It also cross-validates: one more head for each fold is fitted without that fold's images. A training image whose
out-of-fold prediction disagrees with its label is a likely label error.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.config.recipes import OptimizerSettings, ScheduleSettings
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.data.sampling import Sampler
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.context import Context
from resnetkit.tasks.classification.losses import Criterion
from resnetkit.tasks.classification.whitening import Whitening, standardising_scale
from resnetkit.training import loop
from resnetkit.training.step import StaticObjective

FOLDS = splitting.DEFAULT_FOLDS
MOST_CLASSES_FOR_FOLDS = 2000
EPOCHS, BATCH_SIZE = 10, 512
FEWEST_STEPS = {
    False: 200,
    True: 100,
}  # by whether the features are standardised, which speeds convergence
OPTIMIZER = OptimizerSettings(kind="adamw", lr=0.1, momentum=0.9, weight_decay=0)
WHITENED_OPTIMIZER = OPTIMIZER.changed(lr=0.4)  # whitened features need larger weights
STANDARDISED_DECAY = (
    0.125  # of `head_decay`. Standardising spreads the signal over more, and weaker, directions.
)
WHITENED_DECAY = 0.5  # less does as well on clean labels, but lets the heads learn wrong ones


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor
    out_of_fold_logits: (
        Iterator[Tensor] | None
    )  # for the training images in order, a batch at a time

    def copy_to(self, layer: nn.Linear) -> None:
        layer.load_state_dict({"weight": self.weight, "bias": self.bias})


class _Heads(StaticObjective):
    """Logistic regressions on centred features of about unit length. Head k leaves out fold k; the last none."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        features: Tensor,
        criterion: Criterion,
        classes: int,
        heads: int,
        penalty: float,
        batch_size: int,
        standardise: bool,
    ) -> None:
        super().__init__()
        variance, mean = torch.var_mean(features[:: -(-len(features) // 5000)].float(), 0)
        own = standardising_scale(variance) if standardise else torch.tensor(1.0)
        self.register_buffer("scale", own * ((variance * own**2).sum() + 1e-12).rsqrt())
        self.register_buffer("mean", mean)
        self.weight = nn.Parameter(torch.zeros(heads, classes, len(mean)))
        self.bias = nn.Parameter(torch.zeros(heads * classes))
        self.criterion, self.penalty, self.batch_size = criterion, penalty, batch_size

    def logits(self, features: Tensor) -> Tensor:
        """(N, heads, classes)"""
        with torch.autocast(features.device.type, enabled=False):
            flat = torch.addmm(
                self.bias, (features - self.mean) * self.scale, self.weight.flatten(0, 1).T
            )
        return flat.unflatten(1, self.weight.shape[:2])

    def forward(
        self, features: Tensor, labels: Tensor, weights: Tensor, folds: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, heads = len(features), len(self.weight)
        logits, labels = self.logits(features).flatten(0, 1), labels.repeat_interleave(heads, 0)
        losses, wrong = self.criterion.loss(logits, labels, 0), self.criterion.wrong(logits, labels)
        seen = weights[:, None] * (folds[:, None] != torch.arange(heads, device=folds.device))
        loss = (
            losses.view(count, heads) * seen
        ).sum() + count * self.penalty / 2 * self.weight.square().sum()
        return loss / (heads * self.batch_size), wrong.view(count, heads)[
            :, -1
        ].sum() / self.batch_size


def seconds(images: int, features: int, classes: int, runtime: Runtime) -> float:
    """About how long `fit` will take, from the two matrix products of one step."""
    rows, outputs = (
        min(BATCH_SIZE, images),
        classes * (1 + FOLDS * (classes <= MOST_CLASSES_FOR_FOLDS)),
    )
    inputs = torch.ones(rows, features, device=runtime.device)
    weight = torch.ones(features, min(outputs, 256), device=runtime.device)
    times = []
    for _ in range(2):
        started = time.perf_counter()
        (inputs.T @ ((inputs - 1) * 2 @ weight)).cpu()
        times.append(time.perf_counter() - started)
    return min(times) * outputs / weight.shape[1] * _steps(images, standardise=False)


def _steps(images: int, standardise: bool) -> int:
    return max(FEWEST_STEPS[standardise], EPOCHS * images // min(BATCH_SIZE, images))


def folds_of(split: Split, context: Context) -> np.ndarray:
    recipe = context.job.recipe
    return splitting.folds(split, recipe.data.folds or FOLDS, recipe.seed)


def fit(
    name: str,
    features: Tensor,
    split: Split,
    context: Context,
    standardise: bool = False,
    cross_validate: bool = True,
) -> Head:
    """`name` is the phase's. Features from several stages differ in scale, and need `standardise`."""
    job, recipe, runtime = context.job, context.job.recipe, context.job.runtime
    classes, count = len(context.splits.classes), len(split)
    batch_size = min(BATCH_SIZE, count)
    whitening = Whitening(features, recipe.head.whitening) if recipe.head.whitening else None
    if whitening:
        features, standardise = whitening(features), False
    schedule = ScheduleSettings(kind="cosine", steps=_steps(count, standardise))
    with_folds = cross_validate and classes <= MOST_CLASSES_FOR_FOLDS
    folds = folds_of(split, context) if with_folds else np.full(count, -1)
    penalty = (
        recipe.head.decay
        * (WHITENED_DECAY if whitening else STANDARDISED_DECAY if standardise else 1)
        / count
    )
    head_count = 1 + (recipe.data.folds or FOLDS) * with_folds
    heads = _Heads(
        features, context.criterion, classes, head_count, penalty, batch_size, standardise
    )
    columns = (
        features,
        *map(torch.from_numpy, (split.labels, context.image_weights(split), folds)),
    )
    sampler = Sampler(
        count, batch_size, recipe.seed, "none", runtime.group.rank, runtime.group.size
    )

    def batches(start: int) -> Iterator[list[tuple[Tensor, ...]]]:
        for step in range(start, schedule.steps):
            indices = torch.from_numpy(sampler.draw(step).indices)
            yield [tuple(runtime.send(column[indices]) for column in columns)]

    optimizer = WHITENED_OPTIMIZER if whitening else OPTIMIZER
    loop.train(
        loop.Phase(name, heads.to(runtime.device), batches, count, batch_size, optimizer, schedule),
        job,
    )
    heads.cpu().requires_grad_(False)
    weight = (
        heads.weight[-1] * heads.scale
    )  # the centring and scaling of the features go into the layer itself
    out_of_fold = (
        heads.logits(whitening.as_if_new(part) if whitening else part)[
            torch.arange(len(part)), fold
        ]
        for part, fold in zip(
            features.split(BATCH_SIZE), columns[-1].split(BATCH_SIZE), strict=True
        )
    )
    layer = weight, heads.bias[-classes:] - weight @ heads.mean
    return Head(
        *(whitening.folded_into(*layer) if whitening else layer),
        out_of_fold if with_folds else None,
    )
