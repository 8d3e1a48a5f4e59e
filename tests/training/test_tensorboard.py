"""`train --tensorboard`. The tests of detectors cover their tasks."""

from pathlib import Path

import pytest
from helpers import TINY, Crash, as_json, refusal, stop_at
from tensorboard_helpers import assert_events_hold_the_history, points

import resnetkit


def test_a_resumed_fine_tune_has_each_step_of_each_phase_once(photos, trained):
    options = {"model": trained.run, "steps": 8, "set": {"checkpoint_steps": 4}, "out": "run"}
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, tensorboard=True, progress=stop_at("network", 7))
    assert max(step for tag, step, _ in points("run") if tag == "network/loss") == 7
    as_json("train", photos, "--out", "run", "--resume")
    assert_events_hold_the_history("run")
    assert {"head/val_error", "network/val_error"} < {tag for tag, _, _ in points("run")}


def test_the_flag_can_be_added_to_a_finished_run(photos):
    run = resnetkit.train(photos, **TINY, steps=2, batch_size=8).run
    assert not Path(run, "tensorboard").exists()
    as_json("train", photos, "--out", run, "--resume", "--tensorboard")
    assert_events_hold_the_history(run)


def test_a_refused_run_leaves_its_folder_free(photos):
    impossible = ("--recipe", "fast", "--set", "augment=crop")
    refusal("train", photos, *impossible, "--tensorboard", "--out", "run")
    assert list(Path("run").iterdir()) == []
