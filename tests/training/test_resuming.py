"""Runs that are killed, stopped, moved or starved of disk."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from box_helpers import scenes, voc
from helpers import (
    TINY,
    Crash,
    finished,
    history,
    model_file,
    picture,
    python,
    refusal,
    resnet,
    save,
    stop_at,
    weights,
)
from safetensors.torch import load_file
from system_helpers import KILLED, TERMINATE, send_signal, stoppable

import resnetkit
from resnetkit import ResnetkitError, runtime
from resnetkit.backends.native import trial
from resnetkit.config.hardware import Hardware
from resnetkit.tasks.classification.losses import Objective
from resnetkit.weights import file

FLAGS = shlex.split("--recipe paper --model cifar-resnet8 --steps 60 --batch-size 16 --out run")
OPTIONS = {**TINY, "steps": 60, "batch_size": 16, "out": "run", "set": {"checkpoint_steps": 7}}
CHECKPOINT = Path("run/resume/network.safetensors")
# Dies with half of the third checkpoint written.
DIE_MID_SAVE = """
import os
from resnetkit.cli import main
saves, fsync = [], os.fsync
def dying(descriptor):
    if os.fstat(descriptor).st_size > 100_000:
        saves.append(descriptor)
    if len(saves) == 3:
        os.ftruncate(descriptor, 50_000)
        os._exit(9)
    fsync(descriptor)
os.fsync = dying
main()
"""
pytestmark = pytest.mark.skipif(
    runtime.start(Hardware()).accelerated, reason="only a CPU repeats bit for bit"
)


def running(photos, *flags):
    """Start a run in a process of its own, and return that once it has logged ten steps."""
    process = stoppable("train", photos, *FLAGS, *flags)
    metrics = Path("run/metrics.jsonl")
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 9):
        time.sleep(0.005)
    return process


def resumes_to(unbroken, photos):
    """Check that the stopped run goes on from a checkpoint, and ends as the unbroken one did."""
    assert not Path("run/results.json").exists()
    events = []
    result = resnetkit.train(photos, **OPTIONS, resume=True, progress=events.append)
    first_step = next(event.done for event in events if event.stage == "network")
    assert first_step > 0
    assert weights("run") == weights(unbroken.run)
    assert history("run") == history(unbroken.run)
    assert result.confusion == unbroken.confusion


def crashed(data):
    with pytest.raises(Crash):
        resnetkit.train(data, **OPTIONS, progress=stop_at("network", 10))


def test_killed_mid_epoch_while_a_second_process_is_refused(photos, trained):
    process = running(photos, "--set", "checkpoint_steps=7")
    psutil.Process(process.pid).suspend()
    message = resnet("train", photos, *FLAGS, "--resume").stderr
    process.kill()
    finished(process, KILLED)
    assert "Another process" in message
    resumes_to(trained, photos)


def test_killed_mid_save(photos, trained):
    finished(python("-c", DIE_MID_SAVE, "train", photos, *FLAGS, "--set", "checkpoint_steps=7"), 9)
    assert CHECKPOINT.with_suffix(".safetensors.partial").stat().st_size == 50_000
    resumes_to(trained, photos)


@pytest.mark.parametrize("number", [signal.SIGINT, TERMINATE])
def test_a_signal_saves_a_checkpoint(photos, trained, number):
    process = running(photos)
    send_signal(process, number)
    assert re.search(r"Stopped run at step \d+\. Add --resume", finished(process, 130)[1])
    resumes_to(trained, photos)


@pytest.mark.parametrize(
    ("recipe", "stops"),
    [
        ("fast", [("network", 5)]),
        ("finetune", [("head", 50), ("network", 0), ("network", 5), ("validating", 0)]),
    ],
)
def test_every_recipe_and_phase_resumes_exactly(photos, trained, recipe, stops):
    model = "fast-24-24-32" if recipe == "fast" else trained.run
    options = {"recipe": recipe, "model": model, "steps": 8, "batch_size": 16}
    unbroken = resnetkit.train(photos, **options)
    for stop in stops:
        with pytest.raises(Crash):
            resnetkit.train(
                photos,
                **options,
                out="run",
                resume=True,
                set={"checkpoint_steps": 4},
                progress=stop_at(*stop),
            )
    result = resnetkit.train(photos, out="run", resume=True)
    assert weights("run") == weights(unbroken.run)
    assert history("run") == history(unbroken.run)
    assert (result.stages, result.label_errors) == (unbroken.stages, unbroken.label_errors)


def test_sigterm_before_the_first_step_stops_as_ctrl_c_does(photos):
    script = (
        "import signal, resnetkit, resnetkit.cli\n"
        "resnetkit.train = lambda data: signal.raise_signal(signal.SIGTERM)\n"
        "resnetkit.cli.main()"
    )
    assert "--resume" in finished(python("-c", script, "train", photos), 130)[1]


def test_changed_settings_or_data_are_refused(photos):
    shutil.copytree(photos, "data")
    crashed("data")
    before = CHECKPOINT.read_bytes()
    assert "started with lr=0.1" in refusal("train", "data", *FLAGS, "--resume", "--lr", 0.2)
    save(picture(0, 999), Path("data/a/0.png"))
    assert "not the data" in refusal("train", "data", *FLAGS, "--resume")
    Path("data/a/0.png").unlink()
    assert "not the data" in refusal("train", "data", *FLAGS, "--resume")
    assert CHECKPOINT.read_bytes() == before


def test_a_run_from_other_hardware_goes_on_with_moved_data(photos, monkeypatch):
    crashed(photos)
    manifest = Path("run/run.json")
    other = {"device": "cuda:0", "precision": "bf16", "hardware": "another", "threads": 64}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | other))
    monkeypatch.setattr(runtime.device, "cpu_features", frozenset)
    monkeypatch.setattr(trial, "int16_is_faster", lambda runtime: False)
    result = resnetkit.train(shutil.copytree(photos, "moved"), out="run", resume=True)
    assert (result.device, result.precision, result.top1) == ("cpu", "fp32", 1)
    changes = " ".join(note for note in result.notes if "in place of" in note)
    assert "device cpu in place of cuda:0" in changes
    assert "precision fp32 in place of bf16" in changes
    assert "processes" not in changes


def test_resuming_the_latest_run_names_it_before_any_refusal(photos):
    for seed in (1, 0):
        with pytest.raises(Crash):
            resnetkit.train(photos, **TINY, steps=4, seed=seed, progress=stop_at("network", 1))
    events = []
    with pytest.raises(resnetkit.ResnetkitError, match="started with seed=0"):
        resnetkit.train(photos, **TINY, steps=4, seed=1, resume=True, progress=events.append)
    assert f"--resume takes {Path('runs', photos.name + '-2')}, the latest run" in events[0].text


def test_resuming_where_no_run_is_says_so(photos):
    result = resnetkit.train(photos, **{**TINY, "steps": 1}, out="mistyped", resume=True)
    assert "mistyped holds no run to resume, so a new one starts there." in result.notes


def test_a_full_disk_keeps_the_last_checkpoint(photos, trained, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk_at_step_10(event):
        if (event.stage, event.done) == ("network", 10):
            patch.setattr(os, "fsync", full)

    with monkeypatch.context() as patch, pytest.raises(ResnetkitError, match="No space left"):
        resnetkit.train(photos, **OPTIONS, progress=fill_the_disk_at_step_10)
    resumes_to(trained, photos)


@pytest.mark.parametrize("scale", [1e25, float("inf")])
def test_a_batch_that_overflows_stops_at_a_good_checkpoint(photos, trained, monkeypatch, scale):
    forward, calls = Objective.forward, iter(range(100))

    def overflowing(self, inputs, *rest):
        return forward(self, inputs * scale if next(calls) == 10 else inputs, *rest)

    with monkeypatch.context() as patch, pytest.raises(ResnetkitError, match="no longer finite"):
        patch.setattr(Objective, "forward", overflowing)
        resnetkit.train(photos, **OPTIONS)
    assert all(value.isfinite().all() for value in load_file(CHECKPOINT).values())
    resumes_to(trained, photos)


def test_resuming_a_finished_run_changes_nothing(photos, trained):
    shutil.copytree(trained.run, "run")
    assert resnetkit.train(photos, out="run", resume=True).seconds == trained.seconds
    assert weights("run") == weights(trained.run)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_resuming_under_another_task_is_refused_and_changes_nothing(tmp_path):
    data = voc(tmp_path / "data", scenes(4, 2))
    settings = {"channels": 8, "size": 40, "proposals": 8, "regions": 4, "checkpoint_steps": 1}
    with pytest.raises(Crash):
        resnetkit.train(
            data,
            model="cifar-resnet8",
            steps=3,
            set=settings,
            out="run",
            progress=stop_at("network", 2),
        )
    before = contents("run")
    assert "started with the task detect" in refusal(
        "train", data, "--out", "run", "--resume", "--task", "localize"
    )
    assert contents("run") == before
    assert resnetkit.train(data, out="run", resume=True).task == "detect"


@pytest.mark.parametrize("role", ["model", "teacher"])
def test_the_default_fine_tune_resumes_exactly_but_not_from_replaced_weights(photos, role):
    """Frozen stages are not in the checkpoint, so they are read from --model again."""
    model_file(Path("start.safetensors"), "resnet18")
    model_file(Path("teacher.safetensors"))
    options = {
        "model": "start.safetensors",
        "steps": 4,
        "set": {"size": 64, "frozen_stages": 3, "checkpoint_steps": 2},
    }
    if role == "teacher":
        options["teacher"] = "teacher.safetensors"
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, out="run", progress=stop_at("network", 3))
    path, before = Path(options[role]), contents("run")
    original, replaced = path.read_bytes(), file.load(path)
    replaced.network.stem.layer.conv.weight.data += 0.01
    file.save(replaced, path)
    assert f"{path} no longer holds the weights" in refusal(
        "train", photos, "--out", "run", "--resume"
    )
    assert contents("run") == before
    path.write_bytes(original)
    resnetkit.train(photos, out="run", resume=True)
    assert weights("run") == weights(resnetkit.train(photos, **options).run)
