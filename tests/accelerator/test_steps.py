"""The training step on the accelerator: graphs, loss scaling and smaller passes must not change what is learnt."""

import copy
from dataclasses import replace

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
from resnetkit.tasks.classification.losses import CrossEntropy, Objective
from resnetkit.training import optimizers
from resnetkit.training.checkpoints import PhaseState
from resnetkit.training.micro_batches import activation_bytes
from resnetkit.training.step import TrainingStep
from resnetkit.weights.file import unpack_json

RECIPE = recipe_for("paper", "cifar-resnet8", lr=0.01)


@pytest.fixture
def here():
    with (started := runtime.start(Hardware(precision="fp32"))).applied():
        yield started


def objective_on(here, kind=Objective):
    torch.manual_seed(0)
    network = Network(architectures.parse("cifar-resnet8"), 3)
    return here.place(kind(network, CrossEntropy(), RECIPE.loss, 6, False)).train()


def batch(here, seed, side=16):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(6, side, side, 3, generator=generator).permute(0, 3, 1, 2)
    return tuple(
        map(here.send, (inputs, torch.randint(3, (6,), generator=generator), torch.ones(6)))
    )


def trained(here, objective, sides, graphed):
    """The losses, the weights and statistics, and the step."""
    built = optimizers.build(objective, RECIPE.optimizer, 6, here)
    step = TrainingStep(objective, built, here, False, graphed, Reporter())
    losses = torch.stack(
        [step([batch(here, seed, side)], 1 / (1 + seed)) for seed, side in enumerate(sides)]
    )
    return losses.cpu(), {key: value.cpu() for key, value in objective.state_dict().items()}, step


def test_replayed_steps_equal_plain_ones_also_after_the_size_changes(here):
    if not here.accelerator.has_graphs:
        pytest.skip("needs CUDA graphs")
    *replayed, step = trained(here, objective_on(here), [16] * 5 + [12] * 4, graphed=True)
    *plain, _ = trained(here, objective_on(here), [16] * 5 + [12] * 4, graphed=False)
    assert step.graphs.capture
    torch.testing.assert_close(replayed, plain, atol=1e-3, rtol=1e-3)


def test_a_failed_capture_loses_no_step_and_leaves_random_numbers_working(here):
    if not here.accelerator.has_graphs:
        pytest.skip("needs CUDA graphs")

    class Reading(Objective):
        def forward(self, *micro_batch):
            loss, error = super().forward(*micro_batch)
            assert loss.item() > 0
            return loss, error

    *fallen_back, step = trained(here, objective_on(here, Reading), [16] * 5, graphed=True)
    assert "could not be captured" in step.graphs.reporter.notes[0]
    torch.testing.assert_close(
        fallen_back, trained(here, objective_on(here), [16] * 5, False)[:2], atol=1e-3, rtol=1e-3
    )
    assert 0.3 < torch.rand(1000, device=here.device).mean() < 0.7


def test_measuring_activations_agrees_with_the_cpus_profiler_and_changes_nothing(here):
    objective, cpu = objective_on(here), runtime.start(Hardware("cpu", "fp32"))
    before = copy.deepcopy(objective.state_dict())
    measured = activation_bytes(objective, batch(here, 0, 64), here)
    assert all(value.equal(before[key]) for key, value in objective.state_dict().items())
    objective, micro_batch = objective_on(cpu), batch(cpu, 0, 64)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kept = objective(*micro_batch)
    del kept
    assert measured == pytest.approx(
        sum(event.self_cpu_memory_usage for event in profile.function_events), rel=0.1
    )


def test_in_fp16_a_first_step_that_overflows_is_skipped_and_the_rest_follow_fp32(here, card):
    card.float64 = True  # as on CUDA, where GradScaler uses it
    half = replace(here, precision="fp16")
    objective = objective_on(half)
    step = TrainingStep(
        objective, optimizers.build(objective, RECIPE.optimizer, 6, half), half, compiled=False
    )
    step.scaler = torch.GradScaler(half.device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
    step([batch(half, 9)], 1)
    assert step.scaler.get_scale() == 1024
    losses = torch.stack([step([batch(half, seed)], 1 / (1 + seed)) for seed in range(3)]).cpu()
    expected, weights, _ = trained(here, objective_on(here), [16] * 3, graphed=False)
    torch.testing.assert_close(losses[:, 0], expected[:, 0], atol=0.005, rtol=0)
    for key, parameter in objective.named_parameters():
        torch.testing.assert_close(parameter.cpu(), weights[key], atol=0.002, rtol=0)


def test_muon_learns_in_fp16_and_a_resumed_run_keeps_its_loss_scale(few, card):
    card.float64 = True
    options = {
        "model": "fast-16-16-16",
        "recipe": "fast",
        "steps": 24,
        "batch_size": 8,
        "out": "run",
    }
    options |= {"set": {"checkpoint_steps": 4}, "resume": True}

    def scaling(step, **given):
        with pytest.raises(Crash):
            resnetkit.train(few, **options, **given, progress=stop_at("network", step))
        return unpack_json(load_file("run/resume/network.safetensors")["state"], PhaseState).loss_scaling

    first, second = scaling(8, precision="fp16"), scaling(12)
    assert (second["scale"], second["_growth_tracker"]) == (
        first["scale"],
        first["_growth_tracker"] + 4,
    )
    result = resnetkit.train(few, **options)
    assert (result.precision, result.top1 > 0.6) == ("fp16", True)
