"""`--minutes`, and what a run says about time.

The clock is simulated, so nothing here depends on this machine's speed.
"""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from box_helpers import FEWEST, coco, scenes
from helpers import (
    FIXTURES,
    TINY,
    Crash,
    class_folders,
    labelled,
    recipe_for,
    refusal,
    stop_at,
    weights,
)
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import resnetkit
from resnetkit.backends import choosing
from resnetkit.backends.eager import Eager
from resnetkit.config import architectures
from resnetkit.reports import render
from resnetkit.results import Metric
from resnetkit.results.runs import Run
from resnetkit.tasks import timing
from resnetkit.tasks.classification import diagnostics
from resnetkit.tasks.classification.minutes import choose_finetune
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.weights import catalogue

# The simulated machine. A 32 px image takes cifar-resnet8 about 0.1 s, and a step on it 0.3 s.
FLOPS = 250e6
DECODE_SECONDS = 0.05
CLOCK_TICK = 1e-6
# In inference mode these arrive whole, and it is their parts whose work can be counted.
COMPOSITES = {torch.ops.aten.conv2d, torch.ops.aten.linear, torch.ops.aten.matmul}
DETR = str(FIXTURES / "detr-7.safetensors")
UNMIRRORED = {"mirror": "none"}  # the trial of flips would take minutes on such a machine


class SimulatedClock(TorchDispatchMode):
    """Charges for all the work of a run, whichever code does it.

    That is every convolution and matrix product, every image file that is opened, and the report.
    """

    def __init__(self):
        super().__init__()
        self.flops = FLOPS
        self.charges = []  # decoding threads append to it too
        self.seconds = 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket in COMPOSITES:
            with self:
                return operator.decompose(*args, **kwargs)
        output = operator(*args, **kwargs)
        count_flops = flop_registry.get(operator.overloadpacket)
        if count_flops:
            self.charges.append(count_flops(*args, **kwargs, out_val=output) / self.flops)
        return output

    def charging(self, function, seconds):
        """Return `function` as one that takes so many seconds."""

        def charged(*args, **kwargs):
            self.charges.append(seconds)
            return function(*args, **kwargs)

        return charged

    def read(self):
        while self.charges:
            self.seconds += self.charges.pop()
        self.seconds += CLOCK_TICK
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr(time, "perf_counter", clock.read)
    monkeypatch.setattr(Image, "open", clock.charging(Image.open, DECODE_SECONDS))
    monkeypatch.setattr(render, "run_page", clock.charging(render.run_page, timing.REPORT_SECONDS))
    # The other back ends have kernels of their own, whose work the clock would not see.
    monkeypatch.setattr(choosing, "choose", lambda runtime, *args, **kwargs: Eager(runtime))
    with clock:
        yield clock


@pytest.fixture
def new_photos(tmp_path):
    """Photos that the model `trained` has not seen."""
    return class_folders(tmp_path / "data", {"a": 30, "b": 30, "c": 30}, first_seed=100)


def seconds_in_steps(result):
    """Return how long a run's steps on images took, by its curves."""
    last_lines = {metric.phase: metric for metric in Run(result.run).metrics()}
    return sum(last_lines[phase].seconds for phase in last_lines.keys() & {"network", "r-cnn"})


def assert_fills(result, minutes):
    """The run takes its time, of which the work outside its steps is too much to overlook."""
    assert result.seconds == pytest.approx(60 * minutes, rel=0.08)
    assert result.steps > 1 and seconds_in_steps(result) < 0.7 * result.seconds


def announced_seconds(text):
    return int(re.fullmatch(r".* should take about (\d+) s\.", text)[1])


def test_from_scratch_the_steps_fill_the_time(photos, clock):
    result = resnetkit.train(photos, **TINY, batch_size=4, minutes=1.5, set=UNMIRRORED)
    assert_fills(result, 1.5)
    assert any(note.startswith("For --minutes 1.5 on this machine") for note in result.notes)


def test_scores_on_the_way_are_allowed_for(photos, clock):
    settings = UNMIRRORED | {"evaluations": 12}
    assert_fills(resnetkit.train(photos, **TINY, batch_size=4, minutes=2, set=settings), 2)


@pytest.mark.parametrize(("folds", "minutes"), [(None, 1.5), (2, 4)])
def test_a_fine_tune_allows_for_its_features_and_heads(new_photos, trained, clock, folds, minutes):
    result = resnetkit.train(
        new_photos, model=trained.run, batch_size=4, minutes=minutes, folds=folds, set=UNMIRRORED
    )
    assert_fills(result, minutes)


@pytest.mark.parametrize(("task", "minutes"), [("detect", 1), ("localize", 2)])
def test_a_model_for_boxes_allows_for_its_scoring(tmp_path, clock, task, minutes):
    data = coco(tmp_path / "data", scenes(20, 20))
    settings = UNMIRRORED | FEWEST
    if task == "localize":
        settings = UNMIRRORED | {"size": 48, "proposals": 4, "regions": 4, "region_size": 32}
    result = resnetkit.train(
        data, task=task, model="cifar-resnet8", batch_size=2, minutes=minutes, set=settings
    )
    assert_fills(result, minutes)


def test_a_detectors_epochs_count_its_crops(tmp_path, clock):
    data, settings = coco(tmp_path / "data", scenes(4, 2)), FEWEST | {"window": 32, "crops": 3}
    result = resnetkit.train(
        data, model="cifar-resnet8", batch_size=2, minutes=0.5, set=UNMIRRORED | settings
    )
    epochs = result.steps * 2 / (4 * 3)
    assert result.steps > 1
    assert any(f"the plan is {epochs:.1f} epochs" in note for note in result.notes)


def test_a_plan_is_saved_and_resumes_exactly(tmp_path, trained, clock):
    photos = class_folders(tmp_path / "data", {"a": 7, "b": 7, "c": 7}, first_seed=100)
    settings = UNMIRRORED | {"checkpoint_steps": 2}
    options = {"model": trained.run, "minutes": 0.7, "batch_size": 4, "set": settings}
    unbroken = resnetkit.train(photos, **options)
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, out="run", progress=stop_at("network", 3))
    assert json.loads(Path("run/recipe.json").read_text())["steps"] == unbroken.steps
    other_time = refusal("train", photos, "--out", "run", "--resume", "--minutes", 5)
    assert "started with minutes=0.7" in other_time

    clock.flops *= 10  # which would get another plan
    resnetkit.train(photos, **options, out="run", resume=True)
    assert weights("run") == weights(unbroken.run)


@pytest.mark.parametrize(
    ("minutes", "given", "model"),
    [
        (1, {}, "cifar-resnet8"),
        (5, {}, DETR),
        (5, {"model": "cifar-resnet8"}, "cifar-resnet8"),
    ],
)
def test_time_for_several_runs_buys_a_detector_a_larger_backbone(
    tmp_path, monkeypatch, minutes, given, model
):
    """The usual run has 60 steps. Each takes a second, and nothing else takes any time."""
    monkeypatch.setitem(catalogue.WEIGHTS, "resnet18", "cifar-resnet8")
    monkeypatch.setattr("resnetkit.tasks.detection.trainer.DETR_WEIGHTS", DETR)
    monkeypatch.setattr(time, "perf_counter", SimulatedClock().read)
    monkeypatch.setattr(timing, "seconds_per_step", lambda *_: 1)
    data = coco(tmp_path / "data", scenes(4, 2))
    with pytest.raises(Crash):
        resnetkit.train(data, minutes=minutes, out="run", progress=stop_at("network", 0), **given)
    recipe = json.loads(Path("run/recipe.json").read_text())
    assert (recipe["model"], recipe["steps"]) == (model, pytest.approx(60 * minutes, abs=6))
    assert recipe["design"] == "pyramid"


def test_too_little_time_is_said_and_the_run_still_ends(photos, clock):
    result = resnetkit.train(photos, **TINY, batch_size=4, minutes=0.01, set=UNMIRRORED)
    assert result.steps == 1
    assert any("will overrun --minutes" in note for note in result.notes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([0], "greater than 0"), (["nan"], "finite"), ([2, "--epochs", 1], "leave out --epochs")],
)
def test_refusals(photos, flags, cause):
    assert cause in refusal("train", photos, "--minutes", *flags)


def train_and_time_forecast(clock, data, **options):
    """Return a run's result, its one forecast, and the seconds that it really took after that."""
    forecasts = []

    def listen(event):
        if "should take about" in event.text:
            forecasts.append((event.text, clock.read()))

    result = resnetkit.train(data, **options, progress=listen)
    ((forecast, announced_at),) = forecasts
    return result, forecast, clock.read() - announced_at


def test_a_run_says_how_long_it_will_take_after_its_first_steps(photos, clock):
    settings = UNMIRRORED | {"evaluations": 0}
    result, forecast, seconds = train_and_time_forecast(
        clock, photos, **TINY, steps=34, batch_size=8, set=settings
    )
    assert forecast.startswith("Training should take")
    assert announced_seconds(forecast) == pytest.approx(seconds, rel=0.25)
    assert result.top1 == 1
    assert "no mistakes left to measure" in Path(result.report).read_text(encoding="utf-8")


def test_a_fine_tune_says_how_long_the_whole_run_will_take(new_photos, trained, clock):
    result, forecast, _ = train_and_time_forecast(
        clock, new_photos, model=trained.run, steps=5, batch_size=4, set=UNMIRRORED
    )
    assert forecast.startswith("A whole run should take")
    assert announced_seconds(forecast) == pytest.approx(result.seconds, rel=0.1)


@pytest.mark.parametrize(("error", "subject"), [(1, "Without"), (0.01, "With")])
def test_a_run_with_a_trial_says_how_long_it_will_take_either_way(
    new_photos, trained, clock, error, subject
):
    class_folders(new_photos, {"like-a": 10}, first_seed=200)
    settings = UNMIRRORED | {"error_to_tune": error}
    result = resnetkit.train(new_photos, model=trained.run, steps=5, batch_size=4, set=settings)
    forecast = [note for note in result.notes if "should take about" in note][-1]
    assert forecast.startswith(f"{subject} tuning, the run should take")
    assert announced_seconds(forecast) == pytest.approx(result.seconds, rel=0.1)


def test_a_run_resumed_on_a_slower_machine_forecasts_from_that_machines_steps(photos, clock):
    settings = UNMIRRORED | {"evaluations": 0, "checkpoint_steps": 10}
    options = {**TINY, "steps": 54, "batch_size": 8, "out": "run", "set": settings}
    clock.flops = 50 * FLOPS
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, progress=stop_at("network", 20))
    clock.flops = FLOPS
    _, forecast, seconds = train_and_time_forecast(clock, photos, **options, resume=True)
    assert announced_seconds(forecast) == pytest.approx(seconds, rel=0.25)


def plan(minutes, images=1500, usual="resnet50", **given):
    """Return the fine-tune that is chosen for a machine with two cores."""

    def recipe(chosen):
        settings = {"model": usual} | chosen | given
        name = "resnet18" if "resnet18" in settings.pop("model") else usual
        return recipe_for("finetune", name, images, 300, **settings)

    def measure(recipe):
        image = (0.004 if recipe.model == "resnet18" else 0.012) * (recipe.data.size / 192) ** 2
        return TimeEstimate(
            16 * image * (5 - recipe.freezing.stages), image * min(images, recipe.head.images)
        )

    class FixedBudget(TimeBudget):
        def __init__(self):
            self.splits = Splits(("a",), labelled([""] * images, np.zeros(images, int)), {}, {})
            self.overrides, self.recipe = given, recipe

        def seconds_left(self):
            return 60 * minutes

    choices = choose_finetune(
        FixedBudget(), architectures.parse(usual), lambda choices: measure(recipe(choices))
    )
    chosen = recipe(choices)
    assert measure(chosen).seconds(chosen.schedule.steps) == pytest.approx(60 * minutes, rel=0.05)
    return chosen


def test_more_time_buys_a_larger_network_larger_images_and_deeper_tuning():
    plans = [plan(minutes) for minutes in (0.4, 2, 20, 200)]
    assert [(recipe.model, recipe.data.size, recipe.freezing.stages) for recipe in plans] == [
        ("resnet18", 128, 3),
        ("resnet50", 192, 3),
        ("resnet50", 224, 1),
        ("resnet50", 256, 0),
    ]


def test_clip_is_kept_however_short_the_time_and_trains_at_the_size_that_it_is_tested_at():
    plans = [plan(minutes, usual="resnet50_clip") for minutes in (0.3, 0.7, 8, 20, 200)]
    assert {recipe.model for recipe in plans} == {"resnet50_clip"}
    assert [(recipe.data.size, recipe.freezing.stages) for recipe in plans] == [
        (160, 3),
        (224, 3),
        (224, 2),
        (224, 1),
        (256, 0),
    ]
    assert all(recipe.data.size == recipe.input.test_size == recipe.head.size for recipe in plans)


def test_what_was_given_stands_and_the_heads_do_not_take_all_the_time():
    assert plan(0.4, model="resnet50").model == "resnet50"
    assert (plan(200, size=100).data.size, plan(200, size=100).input.test_size) == (100, None)
    assert 1000 < plan(1, images=40_000).head.images < 40_000


@pytest.mark.parametrize(
    ("train_error", "epochs", "stages", "expected"),
    [
        (0.08, 30, {}, "More time"),
        (0.01, 3, {"head": 0.8, "network": 0.9}, "More time"),
        (0.01, 30, {"head": 0.8, "network": 0.9}, "More data"),
        (0.01, 3, {"head": 0.89, "network": 0.9}, "More data"),
    ],
)
def test_more_time_or_more_data(train_error, epochs, stages, expected):
    curve = [
        Metric("network", 1, 0.1, 0, 0, 0, 0.9),
        Metric("network", 100, epochs, 0, 0, 0, train_error),
    ]
    assert diagnostics.advise_time_or_data(curve, stages, 0.1, comparable=True).startswith(expected)
