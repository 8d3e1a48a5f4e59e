"""The phase that trains a whole network on images, whether from scratch or from pretrained weights."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from resnetkit.card import Card, Preprocessing
from resnetkit.classification import evaluation, metrics
from resnetkit.classification.calibration import DEFAULT_THRESHOLD
from resnetkit.classification.losses import Objective, image_weights
from resnetkit.classification.material import Material
from resnetkit.data.batches import Batch, Batches
from resnetkit.data.dataset import Split
from resnetkit.data.preprocess import Normalize
from resnetkit.inference.engine import Engine, optimised
from resnetkit.inference.passes import Outputs
from resnetkit.models.network import Network
from resnetkit.progress import Reporter
from resnetkit.results import Doubt
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.weights.file import Model

NAME = "network"


@dataclass(frozen=True)
class Trained:
    model: Model
    images_per_second: float
    validation: Outputs | None = None  # the model's logits, if they are known already
    stages: dict[str, float] = field(default_factory=dict)
    stage: str = NAME
    suspects: tuple[Split, list[tuple[int, int, Doubt]]] | None = None


def new_card(architecture: str, material: Material, preprocessing: Preprocessing, origin: str) -> Card:
    thresholds = (DEFAULT_THRESHOLD,) * len(material.classes) if material.task == "multilabel" else None
    return Card(
        architecture=architecture,
        classes=material.classes,
        preprocessing=preprocessing,
        task=material.task,
        thresholds=thresholds,
        origin=origin,
    )


def at_size(preprocessing: Preprocessing, size: int) -> Preprocessing:
    scale_to = preprocessing.scale_to and round(preprocessing.scale_to * size / preprocessing.size)
    return preprocessing.model_copy(update={"size": size, "scale_to": scale_to})


def train(model: Model, material: Material, split: Split, job: Job) -> float:
    """Train `model` in place on `split`, and return the steady rate in images a second."""
    runtime = job.runtime
    recipe = job.recipe.model_copy(update={"batch_size": min(job.recipe.batch_size, len(split))})
    network = model.network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    normalize = Normalize(at_size(model.card.preprocessing, recipe.size), model.mean_image)
    weights = image_weights(split, len(material.classes), recipe.balance)
    batches = Batches(split, weights, normalize, recipe, runtime, job.unreadable)

    def watch() -> tuple[str, float]:
        assert material.watched
        name, images = material.watched
        engine = Engine(model, runtime)
        judged = evaluation.judge(engine, name, images, Reporter())
        return name, 1 - metrics.headline(evaluation.summarise(engine, name, judged))

    trainable, source = _after_frozen_stages(network, batches, job) if recipe.frozen_stages else (network, batches)
    phase = loop.Phase(NAME, recipe, Objective(trainable, recipe), source, len(split), compiled=job.compiled)
    state = loop.train(replace(phase, evaluate=watch) if material.watched else phase, job)
    if recipe.norm_batches:
        _average_norms(network, batches, job)
    network.eval()
    steps, seconds = (state.steady_steps, state.steady_seconds) if state.steady_steps else (state.step, state.seconds)
    return steps * recipe.batch_size / seconds


def _after_frozen_stages(
    network: Network, batches: Batches, job: Job
) -> tuple[nn.Module, Callable[[int], Iterator[list[Batch]]]]:
    """The layers that train, and batches of their inputs. The others run as they do in `predict`, which is faster."""
    count, stages, runtime = job.recipe.frozen_stages, list(network.stages), job.runtime
    frozen = optimised(nn.Sequential(network.stem, *stages[:count]), runtime)

    def source(start: int) -> Iterator[list[Batch]]:
        for pieces in batches(start):
            yield [(frozen(inputs.to(runtime.dtype)), *rest) for inputs, *rest in pieces]

    return nn.Sequential(*stages[count:], network.head), source


@torch.no_grad()
def _average_norms(network: nn.Module, batches: Batches, job: Job) -> None:
    """Replace BatchNorm's moving averages by true ones over the final weights, as the authors' release did."""
    for module in network.train().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None
    count = min(job.recipe.norm_batches, max(1, job.recipe.steps // 10))
    for done, pieces in enumerate(itertools.islice(batches(job.recipe.steps - count), count), 1):
        for inputs, _, _ in pieces:
            with job.runtime.autocast():
                network(inputs)
        job.reporter.advance("averaging BatchNorm", done, count)
    job.runtime.share_buffers(network)
