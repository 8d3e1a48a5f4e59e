"""The phase that trains a whole network on images, from scratch or from pretrained weights."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from resnetkit.backends import choosing
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Preprocessing
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.batches import ClassifierBatches, load_into_memory, mix
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator
from resnetkit.tasks.classification.losses import Objective, OwnLoss
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.recipes import NETWORK_PHASE, ClassifierRecipe
from resnetkit.training import loop
from resnetkit.training.averaging import averaged
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch
from resnetkit.training.step import BatchStream, through_frozen_prefix
from resnetkit.weights.file import Model

CPU_ACTIVATION_BYTES = 5e9  # the most that training keeps. A GPU may fill half of its memory.


def train_network(model: Model, split: Split, context: ClassifierContext) -> float:
    """Train `model` in place on `training_images`, and return the rate in images a second."""
    job, recipe, network = context.job, context.recipe, model.network
    phase, batches = prepare_phase(model, split, context)
    phase, kept = averaged(phase, network, recipe.network.averaging)
    if context.splits.monitored:
        monitored = replace(model, network=kept)
        phase = replace(phase, evaluate=functools.partial(_monitored_error, monitored, context))

    state = loop.train(phase, job)

    network.load_state_dict(kept.state_dict())
    if recipe.network.norm_batches:
        _average_norms(network, batches, job)
    network.eval()
    return state.steps_per_second * phase.batch_size


def prepare_phase(
    model: Model, split: Split, context: ClassifierContext
) -> tuple[loop.Phase, ClassifierBatches]:
    """Return the phase, without its evaluations or weight average, and its unmixed batches."""
    job, recipe, runtime = context.job, context.recipe, context.job.runtime
    normalize = Normalize(at_size(model.card.preprocessing, recipe.data.size), model.mean_image)
    weights, soft_targets = context.image_weights(split), context.soft_targets(split)
    batches = ClassifierBatches(split, weights, normalize, job, soft_targets)
    stream = _with_soft_targets(batches, context)

    network = runtime.place(model.network)
    if not model.card.has_own_network:
        _configure_for_training(model, job)
    trainable: nn.Module = network
    frozen = recipe.freezing.stages
    if frozen:
        prefix = nn.Sequential(network.stem, *network.stages[:frozen])
        stream = through_frozen_prefix(prefix, stream, runtime)
        trainable = nn.Sequential(*network.stages[frozen:], network.head)
    objective = Objective(
        trainable, context.criterion, recipe.loss, batches.batch_size, recipe.freezing.norms
    )
    if context.own.loss is not None:
        objective.own_loss = OwnLoss(context.own.loss).to(runtime.device)
    phase = loop.Phase(
        NETWORK_PHASE,
        objective,
        stream,
        len(split),
        batches.batch_size,
        recipe.optimizer,
        recipe.schedule,
        compiled=job.compiled,
        own_optimizer=context.own.optimizer,
    )
    return phase, batches


def training_images(
    split: Split, preprocessing: Preprocessing, job: Job[ClassifierRecipe]
) -> Split:
    """Return `split` as the phase takes it: in memory for augment=shift, and otherwise as it is."""
    if job.recipe.augmentation.kind != "shift":
        return split
    preprocessing = at_size(preprocessing, job.recipe.data.size)
    return load_into_memory(split, preprocessing, job.workers, job.unreadable)


def at_size(preprocessing: Preprocessing, size: int) -> Preprocessing:
    """Return `preprocessing` for another size, with a crop that covers as much of the image."""
    scale_to = preprocessing.scale_to and round(preprocessing.scale_to * size / preprocessing.size)
    return preprocessing.changed(size=size, scale_to=scale_to)


def recomputes_activations(
    recipe: ClassifierRecipe, architecture: Architecture, runtime: Runtime
) -> bool:
    """Return whether activations are computed twice, because keeping all would not fit."""
    if recipe.execution.recompute is not None:
        return recipe.execution.recompute
    data = recipe.data
    side = data.size / (1 if architecture.small_images else 4)  # of the first stage's maps
    values = 0.0  # that one image keeps
    for blocks, width in zip(architecture.blocks, architecture.widths, strict=True):
        # Each convolution's output is kept twice: before and after BatchNorm.
        values += 2 * blocks * sum(architecture.branch_channels(width)) * side**2
        side /= 2
    images = min(data.batch_size / runtime.group.size, data.micro_batch or data.batch_size)
    limit = runtime.device_memory / 2 if runtime.device_memory else CPU_ACTIVATION_BYTES
    return values * images * runtime.dtype.itemsize > limit


def _configure_for_training(model: Model, job: Job[ClassifierRecipe]) -> None:
    """Set up stochastic depth (arXiv 1603.09382) and activation checkpointing."""
    blocks = model.network.residual_blocks()
    for depth, block in enumerate(blocks, 1):
        block.drop = job.recipe.network.stochastic_depth * depth / len(blocks)
    if recomputes_activations(job.recipe, model.card.spec, job.runtime):
        job.reporter.note(
            "To save memory, activations are computed twice. --set recompute=false keeps them all."
        )
        model.network.recompute()


def _with_soft_targets(batches: ClassifierBatches, context: ClassifierContext) -> BatchStream:
    """Return `batches`, mixed if the recipe says so, and with any teacher's logits."""
    settings, seed = context.recipe.augmentation, context.recipe.seed
    teacher = context.teacher if context.recipe.loss.teacher_share else None
    if not (settings.mixup or settings.cutmix or teacher):
        return batches
    columns = teacher.columns(context.splits.classes) if teacher else []

    def add_targets(micro_batch: MicroBatch, step: int) -> MicroBatch:
        inputs, *targets = mix(
            micro_batch, context.criterion, context.class_count, settings, seed, step
        )
        if teacher:
            targets.append(teacher.logits(inputs, batches.normalize)[:, columns])
        return (inputs, *targets)

    def stream(start: int) -> Iterator[list[MicroBatch]]:
        for step, micro_batches in enumerate(batches(start), start):
            yield [add_targets(micro_batch, step) for micro_batch in micro_batches]

    return stream


def _monitored_error(model: Model, context: ClassifierContext) -> tuple[str, float]:
    """Return the name of the split that the curves show, and the model's error on it."""
    assert context.splits.monitored
    name, split = context.splits.monitored
    engine = Engine(model, context.job.runtime)
    evaluator = ClassifierEvaluator(Classifier(context.scheme, [engine]))
    per_image = evaluator.run(name, split, context.job.runtime.group, Reporter())
    return name, 1 - context.scheme.score(evaluator.evaluate(name, per_image))


@torch.no_grad()
def _average_norms(
    network: nn.Module, batches: ClassifierBatches, job: Job[ClassifierRecipe]
) -> None:
    """Replace BatchNorm's moving averages by true ones, as the authors' release did."""
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().reset_running_stats()
            module.momentum = None  # every batch counts the same
    forward = choosing.choose(job.runtime).for_training(network)
    steps = job.recipe.schedule.steps
    count = min(job.recipe.network.norm_batches, max(1, steps // 10))
    for done, micro_batches in enumerate(itertools.islice(batches(steps - count), count), 1):
        for inputs, *_ in micro_batches:
            with job.runtime.autocast():
                forward(inputs)
        job.reporter.advance("averaging BatchNorm", done, count)
    job.runtime.group.broadcast_buffers(network)
