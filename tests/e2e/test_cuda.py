"""The CUDA path against the CPU's."""

import json
from pathlib import Path

import pytest
import torch
from box_helpers import coco, scenes
from helpers import TINY, Crash, picture, stop_at

import resnetkit
from resnetkit.api.demo import SAMPLE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("compiled", [False, True])
def test_training_is_the_default_there_and_the_cpu_agrees(compiled):
    result = resnetkit.train(SAMPLE, recipe="fast", epochs=6, set={"compile": compiled})
    assert result.device == "cuda:0"
    assert json.loads(Path(result.run, "run.json").read_text())["compiled"] == compiled
    assert result.top1 > 0.85
    assert resnetkit.eval(result.run, SAMPLE, device="cpu").top1 == pytest.approx(
        result.top1, abs=0.01
    )


def test_fp32_scores_equal_the_cpus(trained):
    cpu, cuda = (
        resnetkit.load(trained.run, device=name, precision="fp32").predict(picture(3, 0))
        for name in ("cpu", "cuda")
    )
    assert [one.score for one in cuda[0].top] == pytest.approx(
        [one.score for one in cpu[0].top], abs=1e-4
    )


def test_fine_tuning_from_files(photos, trained):
    assert resnetkit.train(photos, model=trained.run, steps=10, set={"augment": "crop"}).top1 == 1


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(photos, first, second):
    options = {**TINY, "steps": 60, "batch_size": 16, "out": "run", "set": {"checkpoint_steps": 10}}
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, device=first, progress=stop_at("network", 25))
    result = resnetkit.train(photos, **options, device=second, resume=True)
    assert result.device.startswith(second)
    assert result.top1 == 1


def test_modern_with_a_teacher_and_recomputed_activations(photos, trained):
    settings = {
        "recompute": True,
        "stochastic_depth": 0.1,
        "trivial_augment": True,
        "erasing": 0.2,
        "cutmix": 1,
    }
    options = {
        "model": "cifar-preact14",
        "recipe": "modern",
        "steps": 100,
        "batch_size": 16,
        "lr": 0.02,
    }
    assert resnetkit.train(photos, **options, teacher=trained.run, set=settings).top1 > 0.9


@pytest.mark.parametrize("protocol", ["ten-crop", "dense"])
def test_the_test_protocols_equal_the_cpus(photos, protocol):
    run = resnetkit.train(
        photos, **TINY, steps=20, batch_size=16, set={"augment": "scale-jitter"}
    ).run
    cpu, cuda = (
        resnetkit.predict(
            run, photos / "a/0.png", protocol=protocol, device=name, precision="fp32"
        ).predictions[0]
        for name in ("cpu", "cuda")
    )
    assert cuda.score == pytest.approx(cpu.score, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "design"), [("segment", "pyramid"), ("detect", "conv4"), ("localize", None)]
)
def test_boxes_train_there_and_the_cpu_agrees(tmp_path, task, design):
    data = coco(tmp_path / "data", scenes(64, 10, count=1 if task == "localize" else 2))
    settings = {"channels": 32, "size": 48, "regions": 32, "region_size": 8} | (
        {"design": design} if design else {}
    )
    result = resnetkit.train(
        data, model="cifar-resnet8", task=task, steps=120, batch_size=4, lr=0.004, set=settings
    )
    assert (result.device, result.map50 > 0.7) == ("cuda:0", True)
    options = {"precision": "fp32", "protocol": "multi-scale", "refine": task != "localize"}
    cpu, cuda = (
        resnetkit.eval(result.run, data, device=name, **options).map for name in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, abs=0.02)
