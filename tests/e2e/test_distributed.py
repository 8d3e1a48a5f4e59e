"""Real processes under torchrun, on the CPU and over loopback."""

import contextlib
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from box_helpers import FEW, SMALL, coco, scenes
from helpers import (
    as_json,
    class_folders,
    finished,
    held_out,
    history,
    result_of,
    torchrun,
    weights,
)
from safetensors.torch import load_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
TRAIN = [
    "--recipe=paper",
    "--model=cifar-resnet8",
    "--batch-size=16",
    "--device=cpu",
    "--precision=fp32",
]


def test_two_nodes_resume_exactly_after_one_is_killed(photos):
    command = ["train", photos, *TRAIN, "--steps", 60, "--set", "checkpoint_steps=5"]
    unbroken = result_of(torchrun(1, 2, *command, "--out", "unbroken"))
    assert (unbroken["top1"], unbroken["images"]) == (1, len(held_out("unbroken")))
    first, second = torchrun(2, 1, *command, "--out", "run")
    while first.poll() is None and not Path("run/resume/network.safetensors").exists():
        time.sleep(0.005)
    for process in [*psutil.Process(second.pid).children(), second]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    finished(first, 1)
    finished(second, -9)
    result_of(torchrun(2, 1, *command, "--out", "run", "--resume"))
    assert weights("run") == weights("unbroken")
    assert history("run") == history("unbroken")


def parameters(run):
    """Return a run's weights and biases, without BatchNorm's statistics."""
    tensors = load_file(f"{run}/model.safetensors")
    return {key: tensor for key, tensor in tensors.items() if key.endswith(("weight", "bias"))}


def test_two_processes_equal_accumulation_in_one(photos):
    result_of(torchrun(1, 2, "train", photos, *TRAIN, "--steps", 3, "--out", "two"))
    as_json("train", photos, *TRAIN, "--steps", 3, "--set", "micro_batch=8", "--out", "one")
    torch.testing.assert_close(parameters("one"), parameters("two"), atol=1e-3, rtol=1e-3)


WATCHED = """
import atexit, pathlib, runpy
def note_threads():
    with open("threads", "a") as file:
        file.writelines(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
atexit.register(note_threads)
runpy.run_module("resnetkit", run_name="__main__")
"""


def test_fine_tuning_on_two_processes_leaves_no_thread_to_abort_the_exit(photos, trained):
    Path("watched.py").write_text(WATCHED)
    command = ["train", photos, "--model", trained.run, "--steps", 4, "--device", "cpu"]
    result = result_of(torchrun(1, 2, *command, module="watched"))
    assert (result["stages"]["head"], result["images"]) == (1, len(held_out(result["run"])))
    assert "gloo" not in Path("threads").read_text()


@pytest.mark.parametrize(("counts", "processes"), [((6, 5), 2), ((6, 5), 3), ((1, 1), 3)])
def test_evaluation_counts_every_image_once(tmp_path, counts, processes):
    data = class_folders(tmp_path / "data", dict(zip("ac", counts, strict=True)), first_seed=100)
    few = class_folders(tmp_path / "few", {"a": 2, "c": 2})
    # At 320 px a batch is three images, so that several processes have work.
    large = as_json("train", few, *TRAIN, "--steps", 1, "--set", "test_size=320")
    command = ["eval", large["run"], data, "--device", "cpu"]
    together = result_of(torchrun(1, processes, *command))
    assert together["images"] == sum(counts)
    assert together["confusion"] == as_json(*command)["confusion"]


def test_a_detector_trains_on_two_processes_and_scores_each_image_once(tmp_path):
    data = coco(tmp_path / "data", scenes(4, 3))
    options = ["--task", "segment", "--batch-size", 2, "--steps", 3, "--device", "cpu"]
    together = result_of(torchrun(1, 2, "train", data, *SMALL, *FEW, *options))
    alone = as_json(
        "eval", together["run"], data, "--device", "cpu", "--precision", "fp32", "--threads", 1
    )
    assert (together["images"], together["per_class"]) == (3, alone["per_class"])
