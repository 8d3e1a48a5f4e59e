"""Each line of "Where a change goes" in docs/architecture.md, tried by adding to the named table and nothing else."""

import ast
import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import typer
from box_helpers import FEW, SMALL, scenes, voc
from helpers import TINY, as_json, picture
from torch import nn
from typer.testing import CliRunner

import resnetkit
from resnetkit.backends import choosing
from resnetkit.backends.eager import Eager
from resnetkit.cli.dispatch import commands_of
from resnetkit.config import architectures
from resnetkit.data.dataset import UNSPLIT, Dataset, Split
from resnetkit.data.readers import layouts
from resnetkit.data.readers.claims import Claim
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import fit
from resnetkit.models import blocks, heads, stems
from resnetkit.results import Written
from resnetkit.results.runs import Run
from resnetkit.studies import experiments
from resnetkit.tasks import registry
from resnetkit.tasks.classification import recipes as classifier_recipes
from resnetkit.tasks.classification.recipes import ClassifierRecipe, LossSettings
from resnetkit.tasks.classification.task import Classification
from resnetkit.tasks.detection import recipes as box_recipes
from resnetkit.weights import file

PACKAGE = Path(resnetkit.__file__).parent


def test_no_code_outside_tasks_compares_the_names_of_tasks():
    found = []
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] != "tasks":
            comparisons = (
                node
                for node in ast.walk(ast.parse(path.read_bytes()))
                if isinstance(node, ast.Compare)
            )
            constants = (
                part
                for node in comparisons
                for part in ast.walk(node)
                if isinstance(part, ast.Constant)
            )
            found += [f"{path}:{one.lineno}" for one in constants if one.value in registry.TASKS]
    assert found == []


def test_a_recipe_for_classifiers(photos, monkeypatch):
    def quick(situation, given):
        return classifier_recipes.RECIPES["paper"](situation, given) | {"steps": 3, "batch_size": 8}

    monkeypatch.setitem(classifier_recipes.RECIPES, "quick", quick)
    result = as_json("train", photos, "--recipe", "quick", "--model", "cifar-resnet8")
    assert (result["recipe"], result["steps"], "quick" in as_json("info")["recipes"]) == (
        "quick",
        3,
        True,
    )


def test_a_recipe_for_boxes(tmp_path, monkeypatch):
    def quick(situation, shapes, given):
        return box_recipes.RECIPES["finetune"](situation, shapes, given) | {"epochs": 1}

    monkeypatch.setitem(box_recipes.RECIPES, "quick", quick)
    result = as_json(
        "train", voc(tmp_path / "data", scenes(4, 2)), *SMALL, *FEW, "--recipe", "quick"
    )
    assert (result["recipe"], result["steps"]) == ("quick", 1)


class Drawn(ImageSource):
    """Images that exist nowhere until they are asked for. A name is a colour and a seed."""

    def image(self, name, short_side=None):
        return picture(*map(int, name.split("-")))

    def open(self, name):
        return io.BytesIO(name.encode())

    def length(self, name):
        return len(name)


def test_a_layout_and_an_image_source(monkeypatch):
    def read(path):
        names = path.read_text().split()
        return Dataset(
            path,
            ("red", "green"),
            {UNSPLIT: Split(names, np.array([int(n[0]) for n in names]), Drawn())},
        )

    def claim(path, request):
        return (
            Claim("a list of seeds", "its suffix", lambda: read(path))
            if path.suffix == ".seeds"
            else None
        )

    monkeypatch.setattr(layouts, "READERS", (*layouts.READERS, claim))
    Path("data.seeds").write_text(
        " ".join(f"{colour}-{seed}" for colour in range(2) for seed in [*range(20), "00"])
    )
    assert [problem["kind"] for problem in as_json("check", "data.seeds")["problems"]] == [
        "duplicate"
    ] * 2
    result = resnetkit.train("data.seeds", **TINY, steps=30, batch_size=8)
    assert result.top1 == resnetkit.eval(result.run, "data.seeds").top1 == 1
    assert len(json.loads(Path(result.run, "trained-on.json").read_text())) == 42 - result.images


def test_a_back_end_serves_training_and_prediction(photos, monkeypatch):
    calls = []

    class Counting(Eager):
        def for_inference(self, layers):
            calls.append("inference")
            return super().for_inference(layers)

        def for_training(self, objective):
            calls.append("training")
            return objective

    monkeypatch.setattr(choosing, "choose", lambda runtime, *_, **__: Counting(runtime))
    run = resnetkit.train(photos, **TINY, steps=1, set={"mirror": "random"}).run
    assert calls[0] == "training" and set(calls[1:]) == {"inference"}
    calls.clear()
    resnetkit.predict(run, photos / "a/0.png")
    assert calls == ["inference"]


def test_a_study(photos, monkeypatch):
    own = replace(
        experiments.EXPERIMENTS["activation"], names=lambda depth, small: [f"cifar-highway{depth}"]
    )
    monkeypatch.setitem(experiments.EXPERIMENTS, "gates", own)
    result = resnetkit.study("gates", photos, depths=[8], steps=2, batch_size=8)
    assert [entry.model for entry in result.results] == ["cifar-highway8"]


def test_a_stem_a_block_and_a_head(tmp_path, photos, monkeypatch):
    class HalvingStem(nn.Sequential):
        outputs, stride = 16, 2

    class DampedBlock(blocks.Block):
        def branch(self, x):
            return super().branch(x) / 2

    class CornerHead(heads.AverageHead):
        def pool(self, maps):
            return maps[:, :, 0, 0].float()

    monkeypatch.setitem(stems.STEMS, "halving", lambda width: HalvingStem(nn.Conv2d(3, 16, 2, 2)))
    monkeypatch.setitem(blocks.BLOCKS, "damped", DampedBlock)
    monkeypatch.setitem(heads.HEADS, "corner", CornerHead)
    own = replace(
        architectures.parse("cifar-resnet8"),
        name="own",
        stem="halving",
        unit="damped",
        head="corner",
    )
    monkeypatch.setitem(architectures.FIXED_NAMES, "own", own)
    run = resnetkit.train(
        photos, model="own", recipe="paper", epochs=1, batch_size=32, set={"size": 32}
    ).run
    model, image = resnetkit.load(run, precision="fp32"), picture(4, 0)
    logits = model.module(
        Normalize(model.preprocessing)(torch.tensor(fit(image, model.preprocessing))[None])
    )
    expected = (
        (logits / file.load(Path(run, "model.safetensors")).card.temperature)
        .softmax(1)
        .max()
        .item()
    )
    assert model.predict(image)[0].score == pytest.approx(expected, abs=1e-3)
    detector = as_json(
        "train",
        voc(tmp_path / "data", scenes(4, 2)),
        *SMALL[2:],
        *FEW,
        "--model",
        run,
        "--steps",
        1,
    )
    assert resnetkit.load(detector["run"]).module.body.strides == [2, 4, 8]


def test_a_recipe_field(photos, trained, monkeypatch):
    class Loss(LossSettings):
        focus: float = 0

    class Recipe(ClassifierRecipe):
        loss: Loss

    monkeypatch.setattr(Classification, "recipe_type", Recipe)
    monkeypatch.setattr(classifier_recipes, "ClassifierRecipe", Recipe)
    run = resnetkit.train(photos, **TINY, steps=1, set=["focus=2"]).run
    assert [registry.recipe_of(Run(folder).plan()).loss.focus for folder in (run, trained.run)] == [
        2,
        0,
    ]


def test_a_command(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "resnetkit.api.greet", SimpleNamespace(greet=lambda out: Written(out=out))
    )
    monkeypatch.setattr(resnetkit, "__all__", [*resnetkit.__all__, "greet"])

    @commands_of(app := typer.Typer())("resnet greet world")
    def greet(out: str) -> None: ...

    assert CliRunner().invoke(app, ["world", "--threads", "1"]).stdout == "Wrote world\n"
