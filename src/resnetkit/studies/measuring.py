"""The figures of one network of a study, from its finished runs.

They are its errors and curves, and for some studies each layer's response or gradient norm.
"""

import copy
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.splitting import relabel
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.layers import ConvNorm
from resnetkit.results import Evaluation
from resnetkit.results.runs import Run
from resnetkit.results.studies import NetworkResult, Point, Trial
from resnetkit.runtime import Runtime
from resnetkit.studies import published
from resnetkit.studies.experiments import Experiment
from resnetkit.studies.own_candidates import OWN_KIND, OwnCandidate
from resnetkit.tasks import registry
from resnetkit.tasks.classification import scratch
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.predictor import centres
from resnetkit.tasks.classification.recipes import NETWORK_PHASE, ClassifierRecipe
from resnetkit.tasks.splits import Splits, divide
from resnetkit.weights.file import Model
from resnetkit.workflows.models import classifier_of, load_classifier

FINAL_FRACTION = 0.1  # of the steps, over which the final training error is taken
# A network has learnt if its training error is under this fraction of the error of guessing.
LEARNT_FRACTION = 0.8
# Responses and gradients are measured on a sample of this many images, in batches of this size.
SMALL_IMAGE_SAMPLE, SMALL_IMAGE_BATCH = 512, 128
PHOTO_SAMPLE, PHOTO_BATCH = 128, 32


@dataclass(frozen=True, kw_only=True)
class _MeasuredRun:
    trial: Trial
    curve: list[Point]
    evaluation: Evaluation
    architecture: Architecture  # for the user's own network, that of its first rival
    weighted_layers: int
    steps: int
    parameters: int
    guessing_error: float
    responses: list[float] | None  # these three go by layer, if the study measures them
    gradients: list[float] | None
    initial_gradients: list[float] | None


def measure(
    experiment: Experiment,
    runs: Sequence[Run],
    dataset: Dataset,
    runtime: Runtime,
    reporter: Reporter,
) -> NetworkResult:
    """Return one network's figures, as means over `runs`, which differ only in the seed."""
    return _mean([_measure_run(experiment, run, dataset, runtime, reporter) for run in runs])


def measure_own(
    experiment: Experiment,
    candidate: OwnCandidate,
    runs: Sequence[Run],
    dataset: Dataset,
    runtime: Runtime,
    reporter: Reporter,
) -> NetworkResult:
    """Return the figures of a network that was trained with the user's functions."""
    errors_only = replace(experiment, measures_responses=False)
    measured = [
        _measure_run(errors_only, run, dataset, runtime, reporter, candidate) for run in runs
    ]
    return replace(
        _mean(measured),
        model=candidate.name,
        kind=OWN_KIND,
        depth=candidate.depth or measured[0].weighted_layers,
        paper_error=None,
        paper_source=None,
    )


def _mean(measured: Sequence[_MeasuredRun]) -> NetworkResult:
    trials = [run.trial for run in measured]
    last = measured[-1]  # for what all the runs have in common
    architecture = last.architecture
    train_error = statistics.fmean(trial.train_error for trial in trials)
    paper_error, paper_source = published.error_of(architecture.name)
    return NetworkResult(
        model=architecture.name,
        kind=architecture.kind,
        depth=architecture.depth,
        parameters=last.parameters,
        steps=last.steps,
        split=last.evaluation.split,
        protocol=last.evaluation.protocol,
        train_error=train_error,
        learnt=train_error <= LEARNT_FRACTION * last.guessing_error,
        error=statistics.fmean(trial.error for trial in trials),
        response=_mean_of_known(trial.response for trial in trials),
        paper_error=paper_error,
        paper_source=paper_source,
        trials=trials,
        curve=_mean_curve([run.curve for run in measured]),
        responses=_mean_by_layer(run.responses for run in measured),
        gradients=_mean_by_layer(run.gradients for run in measured),
        initial_gradients=_mean_by_layer(run.initial_gradients for run in measured),
    )


def _measure_run(
    experiment: Experiment,
    run: Run,
    dataset: Dataset,
    runtime: Runtime,
    reporter: Reporter,
    own: OwnCandidate | None = None,
) -> _MeasuredRun:
    plan = run.plan()
    recipe = ClassifierRecipe.from_flat(plan.settings)
    model = load_classifier(run.model, reporter, network=own.functions.model if own else None)
    architecture = architectures.parse(own.rivals[0]) if own else model.card.spec
    # A run that the user supplied may have been trained on other data, and held out other images.
    splits = divide(
        dataset.windowed(plan.manifest.windowing), [] if experiment.takes_runs else plan.held_out
    )

    responses = gradients = initial_gradients = None
    if experiment.measures_responses:
        _, scored_split = splits.final
        responses = layer_responses(model, scored_split, runtime)
    if experiment.measures_gradients:
        train_split, _ = relabel(splits.train, splits.classes, model.card.classes)
        untrained = replace(model, network=scratch.initial_network(recipe, len(model.card.classes)))
        gradients = gradient_norms(model, train_split, runtime)
        initial_gradients = gradient_norms(untrained, train_split, runtime)

    evaluation: Evaluation = run.results().result
    if experiment.ten_crop and not architecture.small_images:
        evaluation = _ten_crop_evaluation(model, splits, runtime, reporter)
    history = [line for line in run.metrics() if line.phase == NETWORK_PHASE]
    curve = [Point(line.step, line.train_error, line.error) for line in history]
    train_error, final_steps = _final_training_error(curve)
    trial = Trial(
        run=str(run.folder),
        seed=recipe.seed,
        train_error=train_error,
        train_images=final_steps * min(recipe.data.batch_size, len(splits.train)),
        error=1 - registry.named(model.card.task).score(evaluation),
        images=evaluation.images,
        response=statistics.fmean(responses) if responses else None,
    )
    return _MeasuredRun(
        trial=trial,
        curve=curve,
        evaluation=evaluation,
        architecture=architecture,
        weighted_layers=sum(
            isinstance(layer, nn.Conv2d | nn.Linear) for layer in model.network.modules()
        ),
        steps=recipe.schedule.steps,
        parameters=sum(parameter.numel() for parameter in model.network.parameters()),
        guessing_error=_guessing_error(splits.train),
        responses=responses,
        gradients=gradients,
        initial_gradients=initial_gradients,
    )


# Errors


def _ten_crop_evaluation(
    model: Model, splits: Splits, runtime: Runtime, reporter: Reporter
) -> Evaluation:
    name, split = splits.final
    split, _ = relabel(split, splits.classes, model.card.classes)
    task = registry.named(model.card.task)
    evaluator = task.torch_side().evaluator(classifier_of(model, runtime, "ten-crop"))
    return evaluator.summarise(name, evaluator.run(name, split, runtime.group, reporter))


def _final_training_error(curve: Sequence[Point]) -> tuple[float, int]:
    """Return the mean training error near the end of a curve, and how many steps that covers.

    It is the error on augmented batches, as in the paper's curves.
    """
    errors = []
    steps = []  # that each of those errors covers
    previous_step = 0
    for point in curve:
        if point.step > (1 - FINAL_FRACTION) * curve[-1].step:
            errors.append(point.train_error)
            steps.append(point.step - previous_step)
        previous_step = point.step
    return statistics.fmean(errors, steps), sum(steps)


def _guessing_error(split: Split) -> float:
    """Return the error of always answering with the commonest label."""
    _, counts = np.unique(split.labels, axis=0, return_counts=True)
    return 1 - int(counts.max()) / len(split)


# Layers


@torch.no_grad()
def layer_responses(model: Model, split: Split, runtime: Runtime) -> list[float]:
    """Return the standard deviation of each 3x3 layer's output, as in Figure 7.

    The output is taken after BatchNorm, and before ReLU or the sum. The deviation runs over images,
    channels and positions together.
    """
    network = runtime.place(copy.deepcopy(model.network)).eval()
    # For each layer, a row for each batch: the mean, the mean square and the number of images.
    moments: dict[nn.Module, list[tuple[float, float, int]]] = {}

    def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
        variance, mean = torch.var_mean(output, correction=0)
        moments[layer].append((float(mean), float(variance + mean**2), len(output)))

    for layer in _main_path(network):
        if layer.conv.kernel_size == (3, 3):
            moments[layer] = []
            layer.register_forward_hook(record)
    for inputs, _ in _sample_batches(model, split, runtime):
        network(inputs)

    deviations = []
    for batches in moments.values():
        rows = np.array(batches)
        mean, mean_square = np.average(rows[:, :2], axis=0, weights=rows[:, 2])
        deviations.append(math.sqrt(max(0, mean_square - mean**2)))
    return deviations


def gradient_norms(model: Model, split: Split, runtime: Runtime) -> list[float]:
    """Return the norm of the loss's gradient for each convolution, as a training step sees it."""
    network = runtime.place(copy.deepcopy(model.network)).train()
    network.recompute()
    weights = [layer.conv.weight for layer in _main_path(network)]
    norms = []  # (batches, layers)
    for inputs, labels in _sample_batches(model, split, runtime):
        loss = CRITERIA[model.card.task].loss(network(inputs), labels, 0).mean()
        norms.append([float(gradient.norm()) for gradient in torch.autograd.grad(loss, weights)])
    return np.mean(norms, 0).tolist()


def _main_path(network: nn.Module) -> list[ConvNorm]:
    """Return the convolutions in order, without those of the shortcuts."""
    return [
        layer
        for name, layer in network.named_modules()
        if isinstance(layer, ConvNorm) and "shortcut" not in name
    ]


def _sample_batches(
    model: Model, split: Split, runtime: Runtime
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the inputs and labels of one fixed sample of `split`, without augmentation."""
    if model.card.spec.small_images:
        sample_size, batch_size = SMALL_IMAGE_SAMPLE, SMALL_IMAGE_BATCH
    else:
        sample_size, batch_size = PHOTO_SAMPLE, PHOTO_BATCH
    sample = np.random.default_rng(0).permutation(len(split))[:sample_size]
    parts = np.array_split(sample, math.ceil(len(sample) / batch_size))
    normalize = Normalize(model.card.preprocessing, model.mean_image)
    for batch in classifier_of(model, runtime).load(split, [part.tolist() for part in parts]):
        if batch.indices:
            inputs = normalize(torch.from_numpy(centres(batch.prepared)))
            yield runtime.send(inputs), runtime.send(split.labels[batch.indices])


# Means over the runs


def _mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _mean_by_layer(runs: Iterable[list[float] | None]) -> list[float] | None:
    known = [layers for layers in runs if layers is not None]
    return np.mean(known, 0).tolist() if known else None


def _mean_curve(curves: Sequence[Sequence[Point]]) -> list[Point]:
    mean_curve = []
    # Seeds can hold out a few images more or fewer, so their curves can differ in length.
    for points in zip(*curves, strict=False):
        train_error = statistics.fmean(point.train_error for point in points)
        error = _mean_of_known(point.error for point in points)
        mean_curve.append(Point(points[0].step, train_error, error))
    return mean_curve
