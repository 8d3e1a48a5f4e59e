"""Graphs, loss scaling and smaller passes must not change what a training step learns."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import Crash, recipe_for, stop_at
from safetensors.torch import load_file

import resnetkit
from resnetkit import runtime
from resnetkit.config import architectures
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.models.network import Network
from resnetkit.tasks.classification.losses import Objective
from resnetkit.tasks.criteria import CrossEntropy
from resnetkit.training import optimizers
from resnetkit.training.checkpoints import PhaseState
from resnetkit.training.micro_batches import activation_bytes
from resnetkit.training.step import TrainingStep
from resnetkit.weights.file import unpack_json

RECIPE = recipe_for("paper", "cifar-resnet8", lr=0.01)


@pytest.fixture
def started():
    """A runtime on the accelerator in fp32, whose settings are in force."""
    accelerated = runtime.start(Hardware(precision="fp32"))
    with accelerated.applied():
        yield accelerated


@pytest.fixture
def needs_graphs(started):
    if not started.accelerator.has_graphs:
        pytest.skip("needs CUDA graphs")


@dataclass
class Trained:
    losses: torch.Tensor  # (steps, 2): each step's loss and error
    weights: dict[str, torch.Tensor]  # with BatchNorm's statistics
    step: TrainingStep


def objective_on(started, kind=Objective):
    torch.manual_seed(0)
    network = Network(architectures.parse("cifar-resnet8"), 3)
    return started.place(kind(network, CrossEntropy(), RECIPE.loss, 6, False)).train()


def batch(started, seed, side=16):
    """Return six random inputs on the device, with their labels and weights."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(6, side, side, 3, generator=generator).permute(0, 3, 1, 2)
    labels = torch.randint(3, (6,), generator=generator)
    return started.send(inputs), started.send(labels), started.send(torch.ones(6))


def take_steps(step, started, sides):
    """Take a step on inputs of each side, at a falling learning rate, and return the losses."""
    losses = [step([batch(started, seed, side)], 1 / (1 + seed)) for seed, side in enumerate(sides)]
    return torch.stack(losses).cpu()


def train(started, objective, sides, graphed):
    optimizer = optimizers.build(objective, RECIPE.optimizer, 6, started)
    step = TrainingStep(objective, optimizer, started, False, graphed, Reporter())
    losses = take_steps(step, started, sides)
    weights = {key: value.cpu() for key, value in objective.state_dict().items()}
    return Trained(losses, weights, step)


def assert_learnt_the_same(actual, expected):
    torch.testing.assert_close(actual.losses, expected.losses, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(actual.weights, expected.weights, atol=1e-3, rtol=1e-3)


def test_replayed_steps_equal_plain_ones_also_after_the_size_changes(started, needs_graphs):
    sides = [16] * 5 + [12] * 4
    replayed = train(started, objective_on(started), sides, graphed=True)
    assert replayed.step.graphs.capture
    assert_learnt_the_same(replayed, train(started, objective_on(started), sides, graphed=False))


def test_a_failed_capture_loses_no_step_and_leaves_random_numbers_working(started, needs_graphs):
    class ReadsItsLoss(Objective):
        def forward(self, *micro_batch):
            loss, error = super().forward(*micro_batch)
            assert loss.item() > 0  # which a capture does not permit
            return loss, error

    sides = [16] * 5
    uncaptured = train(started, objective_on(started, ReadsItsLoss), sides, graphed=True)
    assert "could not be captured" in uncaptured.step.graphs.reporter.notes[0]
    assert_learnt_the_same(uncaptured, train(started, objective_on(started), sides, graphed=False))
    assert 0.3 < torch.rand(1000, device=started.device).mean() < 0.7


def test_measuring_activations_agrees_with_the_cpus_profiler_and_changes_nothing(started):
    objective, cpu = objective_on(started), runtime.start(Hardware("cpu", "fp32"))
    before = copy.deepcopy(objective.state_dict())
    measured = activation_bytes(objective, batch(started, 0, 64), started)
    assert all(value.equal(before[key]) for key, value in objective.state_dict().items())
    objective, micro_batch = objective_on(cpu), batch(cpu, 0, 64)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        outputs = objective(*micro_batch)  # holding them keeps the activations allocated
    del outputs
    profiled = sum(event.self_cpu_memory_usage for event in profile.function_events)
    assert measured == pytest.approx(profiled, rel=0.1)


def test_in_fp16_a_first_step_that_overflows_is_skipped_and_the_rest_follow_fp32(started, gpu):
    gpu.float64 = True  # as on CUDA, where GradScaler uses it
    half = replace(started, precision="fp16")
    objective = objective_on(half)
    optimizer = optimizers.build(objective, RECIPE.optimizer, 6, half)
    step = TrainingStep(objective, optimizer, half, compiled=False)
    step.scaler = torch.GradScaler(half.device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
    step([batch(half, 9)], 1)
    assert step.scaler.get_scale() == 1024
    losses = take_steps(step, half, [16] * 3)
    expected = train(started, objective_on(started), [16] * 3, graphed=False)
    torch.testing.assert_close(losses[:, 0], expected.losses[:, 0], atol=0.005, rtol=0)
    for key, parameter in objective.named_parameters():
        torch.testing.assert_close(parameter.cpu(), expected.weights[key], atol=0.002, rtol=0)


def test_muon_learns_in_fp16_and_a_resumed_run_keeps_its_loss_scale(few, gpu):
    gpu.float64 = True
    options = {
        "model": "fast-16-16-16",
        "recipe": "fast",
        "steps": 24,
        "batch_size": 8,
        "set": {"checkpoint_steps": 4},
        "out": "run",
        "resume": True,
    }

    def loss_scaling_at(step, **hardware):
        with pytest.raises(Crash):
            resnetkit.train(few, **options, **hardware, progress=stop_at("network", step))
        checkpoint = load_file("run/resume/network.safetensors")
        return unpack_json(checkpoint["state"], PhaseState).loss_scaling

    first = loss_scaling_at(8, precision="fp16")
    second = loss_scaling_at(12)
    assert second["scale"] == first["scale"]
    assert second["_growth_tracker"] == first["_growth_tracker"] + 4
    result = resnetkit.train(few, **options)
    assert result.precision == "fp16"
    assert result.top1 > 0.6
