"""The head on the earlier stages: its arithmetic, its blend, and every way in which it is used."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FIXTURES,
    Crash,
    class_folders,
    history,
    on_cpu,
    picture,
    stop_at,
    stored_photos,
    weights,
)

import resnetkit
from resnetkit.config.card import Card, Preprocessing
from resnetkit.models.network import Network
from resnetkit.tasks.classification import selection
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.criteria import CrossEntropy
from resnetkit.weights import file


def random_model(name, size, **preprocessing):
    torch.manual_seed(0)
    unscaled = Preprocessing(size=size, mean=(0, 0, 0), std=(1, 1, 1), **preprocessing)
    card = Card(
        architecture=name, classes=("a", "b"), preprocessing=unscaled, intermediate_head=True
    )
    return file.Model(
        card, Network(card.spec, 2, intermediate_head=True).eval().requires_grad_(False)
    )


def has_intermediate_head(run):
    return file.load(Path(run, "model.safetensors")).card.intermediate_head


@pytest.mark.parametrize("name", ["cifar-resnet8", "cifar-preact8"])
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_the_logits_are_those_of_plain_pytorch(name, backend):
    model = random_model(name, 24, mirror=True)
    pixels = np.stack([picture(seed, seed, (24, 24)) for seed in range(3)])
    network, images = model.network, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255

    def by_hand(images):
        first = network.stages[0](network.stem(images))
        second = network.stages[1](first)
        pooled = []
        for maps in (first, second):
            pooled += [maps.mean((2, 3)), maps.flatten(2).max(2).values]
        last = network.stages[2:](second).mean((2, 3))
        return network.head.fc(last) + network.intermediate.fc(torch.cat(pooled, 1))

    torch.testing.assert_close(network(images), by_hand(images))
    expected = (by_hand(images) + by_hand(images.flip(3))) / 2
    np.testing.assert_allclose(
        Engine(model, on_cpu(backend=backend)).logits(pixels), expected, atol=1e-3
    )


@pytest.mark.parametrize("columns", [slice(0, 16), slice(16, 32)], ids=["means", "maxima"])
def test_the_map_shows_evidence_that_only_this_head_reads(columns):
    model = random_model("cifar-resnet8", 64)
    for name, weight in model.network.named_parameters():
        if name.endswith(("conv.weight", "fc.weight")):
            weight.fill_(0.01 if name.startswith("stem") else 0)
    model.network.intermediate.fc.weight[0, columns] = 1
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[10:14, 44:48] = 255
    row, column = divmod(int(Engine(model, on_cpu()).activation_map(pixels, 0).argmax()), 64)
    assert (row in range(8, 16), column in range(42, 50)) == (True, True)


def test_the_blend_follows_the_evidence_as_far_as_there_is_any():
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=600)
    logits = generator.normal(size=(600, 2, 3)).astype(np.float32)
    logits[np.arange(600), 1, labels] += 2

    def blend(logits):
        return selection.fit_blend(CrossEntropy(), logits, labels[: len(logits)])

    assert 0.5 < blend(logits[:2]) < 0.75 < 0.85 < blend(logits)
    assert blend(logits[:, ::-1].copy()) == pytest.approx(1 - blend(logits), abs=1e-4)


def test_it_reads_what_the_last_stage_has_lost(photos, trained):
    blind = file.load(Path(trained.run, "model.safetensors"))
    for name, weight in blind.network.stages[-1].named_parameters():
        weight.data.fill_(-1e3 if name.endswith("norm.bias") else 0)
    file.save(blind, Path("blind.safetensors"))
    options = {"model": "blind.safetensors", "steps": 1}
    plain = resnetkit.train(photos, **options, set={"intermediate_head": False})
    both = resnetkit.train(photos, **options)
    assert len({cell.predicted for cell in plain.confusion}) == 1
    assert (both.top1, resnetkit.eval(both.run, photos).top1) == (1, 1)
    assert (has_intermediate_head(plain.run), has_intermediate_head(both.run)) == (False, True)
    parameters = resnetkit.load(both.run).module.parameters()
    assert resnetkit.info(both.run).parameters == sum(weight.numel() for weight in parameters)
    assert resnetkit.export(both.run, out="int8.onnx", int8=True, data=photos).accuracy == 1


def test_both_of_its_phases_resume_exactly(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"a": 7, "b": 7, "c": 7}, first_seed=100)
    options = {
        "model": trained.run,
        "steps": 2,
        "set": {"checkpoint_steps": 60, "frozen_norms": False},
    }
    unbroken = resnetkit.train(data, **options)
    for phase in ("intermediate-head", "intermediate-head-again"):
        with pytest.raises(Crash):
            resnetkit.train(data, **options, out="run", resume=True, progress=stop_at(phase, 70))
    resnetkit.train(data, out="run", resume=True)
    assert (weights("run"), history("run")) == (weights(unbroken.run), history(unbroken.run))


def test_an_unfinished_run_of_the_first_release_goes_on_without_it(tmp_path):
    data = stored_photos(tmp_path)
    shutil.copy(FIXTURES / "run-1/model.safetensors", "start.safetensors")
    shutil.copytree(FIXTURES / "finetune-1-unfinished", "run")
    result = resnetkit.train(data, out="run", resume=True)
    assert (result.steps, result.top1, has_intermediate_head("run")) == (6, 1, False)
    tuning_steps = [line["step"] for line in history("run") if line["phase"] == "network"]
    assert tuning_steps == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["classifier-3.safetensors", "export-3.onnx"])
def test_format_3(name):
    (answer,) = resnetkit.load(FIXTURES / name, precision="fp32").predict(picture(1, 1000))
    assert (answer.label, answer.score) == ("b", pytest.approx(0.9519, abs=1e-3))
