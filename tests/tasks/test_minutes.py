"""`--minutes`, and what a run says about time. The clock is made up, so that nothing here depends on this machine."""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import pytest
from box_helpers import FEW, SMALL, coco, scenes
from helpers import (
    TINY,
    Crash,
    as_json,
    class_folders,
    labelled,
    recipe_for,
    refusal,
    stop_at,
    weights,
)

import resnetkit
from resnetkit.config import architectures
from resnetkit.results import Metric
from resnetkit.tasks import timing
from resnetkit.tasks.classification import diagnostics
from resnetkit.tasks.classification.minutes import choose_finetune
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.training.step import TrainingStep
from resnetkit.weights import catalogue

STEP_SECONDS = 5


@pytest.fixture
def clock(monkeypatch):
    """Only training steps on images take time, apart from a tick at each reading."""
    steps, ticks, step = [], itertools.count(), TrainingStep.__call__

    def counted(self, micro_batches, lr_factor):
        steps.extend([STEP_SECONDS] * (micro_batches[0][0].ndim > 2))
        return step(self, micro_batches, lr_factor)

    monkeypatch.setattr(TrainingStep, "__call__", counted)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(steps) + next(ticks) * 1e-6)


def test_from_scratch_the_steps_fill_the_time(photos, clock):
    result = as_json(
        "train",
        photos,
        "--model",
        "cifar-resnet8",
        "--recipe",
        "paper",
        "--batch-size",
        4,
        "--minutes",
        2,
    )
    assert result["seconds"] == pytest.approx(120, abs=2 * STEP_SECONDS)
    assert any(
        note.startswith("For --minutes 2 on this machine, the plan is") for note in result["notes"]
    )


def test_a_plan_is_saved_and_resumes_exactly(tmp_path, trained, clock):
    photos = class_folders(tmp_path / "data", {"a": 7, "b": 7, "c": 7}, first_seed=100)
    options = {"model": trained.run, "minutes": 1, "batch_size": 4, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(photos, **options)
    assert unbroken.seconds == pytest.approx(60, rel=0.25)
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, out="run", progress=stop_at("network", 3))
    assert json.loads(Path("run/recipe.json").read_text())["steps"] == unbroken.steps
    assert "started with minutes=1" in refusal(
        "train", photos, "--out", "run", "--resume", "--minutes", 5
    )
    resnetkit.train(photos, **options, out="run", resume=True)
    assert weights("run") == weights(unbroken.run)


def test_a_detectors_schedule_is_scaled(tmp_path, clock):
    data, crops = coco(tmp_path / "data", scenes(4, 2)), ["--set", "window=32", "--set", "crops=3"]
    result = as_json("train", data, *SMALL, *FEW, *crops, "--batch-size", 2, "--minutes", 1)
    assert result["steps"] > 1
    assert any(
        f"the plan is {result['steps'] * 2 / (4 * 3):.1f} epochs" in note
        for note in result["notes"]
    )
    assert result["seconds"] == pytest.approx(60, abs=2 * STEP_SECONDS)


@pytest.mark.parametrize(
    ("minutes", "given", "model"),
    [
        (1, {}, "cifar-resnet8"),
        (5, {}, "cifar-resnet14"),
        (5, {"model": "cifar-resnet8"}, "cifar-resnet8"),
    ],
)
def test_time_for_several_runs_buys_a_detector_a_larger_backbone(
    tmp_path, monkeypatch, clock, minutes, given, model
):
    """The usual run has 60 steps, and each takes a second."""
    monkeypatch.setitem(catalogue.WEIGHTS, "resnet18", "cifar-resnet8")
    monkeypatch.setitem(catalogue.WEIGHTS, "resnet50", "cifar-resnet14")
    monkeypatch.setattr(timing, "seconds_per_step", lambda *_: 1)
    with pytest.raises(Crash):
        data = coco(tmp_path / "data", scenes(4, 2))
        resnetkit.train(data, minutes=minutes, out="run", progress=stop_at("network", 0), **given)
    recipe = json.loads(Path("run/recipe.json").read_text())
    assert (recipe["model"], recipe["steps"]) == (model, pytest.approx(60 * minutes, abs=6))


def test_too_little_time_is_said_and_the_run_still_ends(photos, clock):
    result = resnetkit.train(photos, **TINY, batch_size=4, minutes=0.01)
    assert result.steps == 1
    assert any("will overrun --minutes" in note for note in result.notes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([0], "greater than 0"), (["nan"], "finite"), ([2, "--epochs", 1], "leave out --epochs")],
)
def test_refusals(photos, flags, cause):
    assert cause in refusal("train", photos, "--minutes", *flags)


def test_a_run_says_how_long_it_will_take_after_its_first_steps(photos, clock):
    events = []
    result = resnetkit.train(
        photos, **TINY, steps=14, batch_size=8, set={"evaluations": 0}, progress=events.append
    )
    (at,) = (at for at, event in enumerate(events) if "should take about" in event.text)
    assert events[at - 1].done == 5
    # Eight steps are left, and scoring 24 images would count as one more.
    assert (
        events[at].text
        == f"Training should take about {round((8 + result.images / 24) * STEP_SECONDS)} s."
    )
    assert result.top1 == 1
    assert "no mistakes left to measure" in Path(result.report).read_text(encoding="utf-8")


def test_a_run_resumed_on_a_slower_machine_forecasts_from_that_machines_steps(
    photos, clock, monkeypatch
):
    options = {
        **TINY,
        "steps": 34,
        "batch_size": 8,
        "out": "run",
        "set": {"evaluations": 0, "checkpoint_steps": 1},
    }
    with monkeypatch.context() as faster, pytest.raises(Crash):
        faster.setitem(globals(), "STEP_SECONDS", 0.1)
        resnetkit.train(photos, **options, progress=stop_at("network", 20))
    result = resnetkit.train(photos, **options, resume=True)
    assert (
        f"Training should take about {round((8 + result.images / 24) * STEP_SECONDS)} s."
        in result.notes
    )


def plan(minutes, images=1500, usual="resnet50", **given):
    """On a machine like two of today's cores."""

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
    assert [(one.model, one.data.size, one.freezing.stages) for one in plans] == [
        ("resnet18", 128, 3),
        ("resnet50", 192, 3),
        ("resnet50", 224, 1),
        ("resnet50", 256, 0),
    ]


def test_clip_is_kept_however_short_the_time_and_trains_at_the_size_that_it_is_tested_at():
    plans = [plan(minutes, usual="resnet50_clip") for minutes in (0.3, 0.7, 8, 20, 200)]
    assert {one.model for one in plans} == {"resnet50_clip"}
    assert [(one.data.size, one.freezing.stages) for one in plans] == [
        (160, 3),
        (224, 3),
        (224, 2),
        (224, 1),
        (256, 0),
    ]
    assert all(one.data.size == one.input.test_size == one.head.size for one in plans)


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
