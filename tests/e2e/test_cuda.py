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
    on_cpu = resnetkit.eval(result.run, SAMPLE, device="cpu")
    assert on_cpu.top1 == pytest.approx(result.top1, abs=0.01)


def test_fp32_scores_equal_the_cpus(trained):
    def scores(device):
        model = resnetkit.load(trained.run, device=device, precision="fp32")
        return [entry.score for entry in model.predict(picture(3, 0))[0].top]

    assert scores("cuda") == pytest.approx(scores("cpu"), abs=1e-4)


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
    resnetkit.train(
        photos, **TINY, steps=20, batch_size=16, set={"augment": "scale-jitter"}, out="run"
    )

    def score(device):
        options = {"protocol": protocol, "device": device, "precision": "fp32"}
        return resnetkit.predict("run", photos / "a/0.png", **options).predictions[0].score

    assert score("cuda") == pytest.approx(score("cpu"), abs=1e-4)


@pytest.mark.parametrize(
    ("task", "design"), [("segment", "pyramid"), ("detect", "conv4"), ("localize", None)]
)
def test_boxes_train_there_and_the_cpu_agrees(tmp_path, task, design):
    data = coco(tmp_path / "data", scenes(64, 10, count=1 if task == "localize" else 2))
    settings = {"channels": 32, "size": 48, "regions": 32, "region_size": 8}
    if design:
        settings["design"] = design
    result = resnetkit.train(
        data, model="cifar-resnet8", task=task, steps=120, batch_size=4, lr=0.004, set=settings
    )
    assert result.device == "cuda:0"
    assert result.map50 > 0.7
    options = {"precision": "fp32", "protocol": "multi-scale", "refine": task != "localize"}
    on_cpu = resnetkit.eval(result.run, data, device="cpu", **options)
    on_cuda = resnetkit.eval(result.run, data, device="cuda", **options)
    assert on_cuda.map == pytest.approx(on_cpu.map, abs=0.02)
