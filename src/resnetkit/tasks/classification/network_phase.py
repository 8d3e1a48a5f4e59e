"""The phase that trains a whole network on images, whether from scratch or from pretrained weights."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from resnetkit.backends import choosing
from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.network import Network
from resnetkit.tasks.classification import memory, mixing
from resnetkit.tasks.classification.batches import Batches
from resnetkit.tasks.classification.context import NETWORK_PHASE, Context
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator
from resnetkit.tasks.classification.losses import Objective
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch
from resnetkit.training.optimizers import WeightAverage
from resnetkit.training.step import BatchStream, through_frozen_prefix
from resnetkit.weights.file import Model


def at_size(preprocessing: Preprocessing, size: int) -> Preprocessing:
    scale_to = preprocessing.scale_to and round(preprocessing.scale_to * size / preprocessing.size)
    return preprocessing.changed(size=size, scale_to=scale_to)


def prepare(model: Model, split: Split, context: Context) -> tuple[loop.Phase, Batches]:
    """The phase's steps, without its evaluations or averages."""
    job, recipe, runtime = context.job, context.job.recipe, context.job.runtime
    batch_size = min(recipe.data.batch_size, len(split))
    network = runtime.place(model.network)
    normalize = Normalize(at_size(model.card.preprocessing, recipe.data.size), model.mean_image)
    batches = Batches(split, context.image_weights(split), normalize, job)
    _configure(network, model.card, job)
    stream = _with_soft_targets(batches, context)
    trainable: nn.Module = network
    if frozen := recipe.freezing.stages:
        stream = through_frozen_prefix(
            nn.Sequential(network.stem, *network.stages[:frozen]), stream, runtime
        )
        trainable = nn.Sequential(*network.stages[frozen:], network.head)
    objective = Objective(
        trainable, context.criterion, recipe.loss, batch_size, recipe.freezing.norms
    )
    phase = loop.Phase(
        NETWORK_PHASE,
        objective,
        stream,
        len(split),
        batch_size,
        recipe.optimizer,
        recipe.schedule,
        compiled=job.compiled,
    )
    return phase, batches


def train(model: Model, split: Split, context: Context) -> float:
    """Train `model` in place on `split`, and return the steady rate in images a second."""
    job, recipe, (phase, batches) = context.job, context.job.recipe, prepare(model, split, context)
    kept = network = model.network
    if recipe.network.averaging:
        phase.objective.average = average = WeightAverage(
            network, recipe.network.averaging * recipe.schedule.steps
        )
        phase, kept = replace(phase, after_step=average.update), average.mean
    if context.splits.monitored:
        phase = replace(
            phase, evaluate=lambda: _monitored_error(replace(model, network=kept), context)
        )
    state = loop.train(phase, job)
    if kept is not network:
        network.load_state_dict(kept.state_dict())
    if recipe.network.norm_batches:
        _average_norms(network, batches, job)
    network.eval()
    return state.steps_per_second * phase.batch_size


def _monitored_error(model: Model, context: Context) -> tuple[str, float]:
    assert context.splits.monitored
    name, images = context.splits.monitored
    evaluator = ClassifierEvaluator(context.classifier(model))
    per_image = evaluator.run(name, images, context.job.runtime.group, Reporter())
    return name, 1 - context.scheme.score(evaluator.evaluate(name, per_image))


def _configure(network: Network, card: Card, job: Job[ClassifierRecipe]) -> None:
    """Set what only training uses. The chance that a block is skipped rises with depth (arXiv 1603.09382)."""
    blocks = network.residual_blocks()
    for number, block in enumerate(blocks, 1):
        block.drop = job.recipe.network.stochastic_depth * number / len(blocks)
    if memory.recomputes(job.recipe, card.spec, job.runtime):
        job.reporter.note(
            "To save memory, activations are computed twice. --set recompute=false keeps them all."
        )
        network.recompute()


def _with_soft_targets(batches: Batches, context: Context) -> BatchStream:
    """Mixed batches, with the teacher's logits if there is one."""
    recipe, teacher, classes = context.job.recipe, context.teacher, context.splits.classes
    if not (recipe.augmentation.mixup or recipe.augmentation.cutmix or teacher):
        return batches
    columns = teacher.columns(classes) if teacher else []

    def completed(micro_batch: MicroBatch, step: int) -> MicroBatch:
        mixed = mixing.mixed(
            micro_batch, context.criterion, len(classes), recipe.augmentation, recipe.seed, step
        )
        return (
            (*mixed, teacher.logits(mixed[0], batches.normalize)[:, columns]) if teacher else mixed
        )

    def stream(start: int) -> Iterator[list[MicroBatch]]:
        for step, micro_batches in enumerate(batches(start), start):
            yield [completed(micro_batch, step) for micro_batch in micro_batches]

    return stream


@torch.no_grad()
def _average_norms(network: nn.Module, batches: Batches, job: Job[ClassifierRecipe]) -> None:
    """Replace BatchNorm's moving averages by true averages under the final weights, as the authors' release did."""
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().reset_running_stats()
            module.momentum = None
    steps, forward = job.recipe.schedule.steps, choosing.choose(job.runtime).for_training(network)
    count = min(job.recipe.network.norm_batches, max(1, steps // 10))
    for done, micro_batches in enumerate(itertools.islice(batches(steps - count), count), 1):
        for inputs, _, _ in micro_batches:
            with job.runtime.autocast():
                forward(inputs)
        job.reporter.advance("averaging BatchNorm", done, count)
    job.runtime.group.broadcast_buffers(network)
