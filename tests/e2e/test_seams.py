"""Each change that docs/architecture.md describes, made only by adding to the table it names."""

import ast
import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pipe_format
import pytest
import torch
import typer
from box_helpers import FEW, FEWEST, NAMES, SMALL, labels_of, opened, scenes, voc, write
from helpers import TINY, as_json, picture, save, stored_card
from torch import nn
from typer.testing import CliRunner

import resnetkit
from resnetkit.backends import choosing
from resnetkit.backends.eager import Eager
from resnetkit.cli.dispatch import commands_of
from resnetkit.config import architectures
from resnetkit.data.formats import catalogue
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.pipeline.records import Inventory, Item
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

PACKAGE = Path(resnetkit.__file__).parent


def compared_constants(path):
    """Yield each constant in a comparison in a Python file."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Compare):
            yield from (part for part in ast.walk(node) if isinstance(part, ast.Constant))


def test_no_code_outside_tasks_compares_the_names_of_tasks():
    places = []
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("tasks/**/*.py")):
        for constant in compared_constants(path):
            if constant.value in registry.TASKS:
                places.append(f"{path}:{constant.lineno}")
    assert places == []


def test_a_recipe_for_classifiers(photos, monkeypatch):
    def quick(context, given):
        return classifier_recipes.RECIPES["paper"](context, given) | {"steps": 3, "batch_size": 8}

    monkeypatch.setitem(classifier_recipes.RECIPES, "quick", quick)
    result = as_json("train", photos, "--recipe", "quick", "--model", "cifar-resnet8")
    assert result["recipe"] == "quick"
    assert result["steps"] == 3
    assert "quick" in as_json("info")["recipes"]


def test_a_recipe_for_boxes(tmp_path, monkeypatch):
    def quick(context, shapes, given):
        return box_recipes.RECIPES["finetune"](context, shapes, given) | {"epochs": 1}

    monkeypatch.setitem(box_recipes.RECIPES, "quick", quick)
    result = as_json(
        "train", voc(tmp_path / "data", scenes(4, 2)), *SMALL, *FEW, "--recipe", "quick"
    )
    assert (result["recipe"], result["steps"]) == ("quick", 1)


class Drawn(ImageSource):
    """Images that exist nowhere until they are asked for. A name is a colour and a seed."""

    def read(self, name, short_side=None):
        return picture(*map(int, name.split("-")))

    def open(self, name):
        return io.BytesIO(name.encode())

    def length(self, name):
        return len(name)


def test_a_format_of_boxes_is_one_file_and_one_line(monkeypatch):
    """`pipe_format.py` only parses. Stale paths, splits and class names are the pipeline's work."""
    monkeypatch.setattr(catalogue, "FORMATS", [*catalogue.FORMATS, pipe_format.FORMAT])
    expected = scenes(4, 2)
    rows = []
    for split, images in expected.items():
        write(Path(f"data/{split}.txt"), "\n".join(images))
        for name, (image, objects) in images.items():
            save(image, Path(f"data/shots/{name}.png"))
            boxes = [" ".join(map(str, [NAMES.index(label), *box])) for label, box in objects]
            rows.append("|".join([f"C:/old/{name.upper()}.PNG", *boxes]))
    write(Path("data/boxes.pipe"), "\n".join([*rows, "gone.png|0 1 1 9 9"]))
    write(Path("data/classes.txt"), "\n".join(NAMES))

    assert opened("data") == (labels_of(expected), [("missing", "gone.png")])
    checked = as_json("check", "data", "--layout", "pipe")
    assert (checked["task"], checked["splits"]) == ("detect", {"train": 4, "val": 2})


def test_a_layout_and_an_image_source(monkeypatch):
    def detect(tree, request):
        return FormatMatch(tree, [tree.file], False) if tree.path.suffix == ".seeds" else None

    def read(match, request):
        inventory = Inventory(match.tree, "a list of seeds", source=Drawn(), are_images_found=True)
        inventory.declare_classes(["red", "green"])
        for name in inventory.text(match.tree.file).split():
            inventory.add(Item(name, match.tree.file, (int(name[0]),)))
        return inventory

    seeds = Format("seeds", "a list of seeds", "a .seeds file", detect, read)
    monkeypatch.setattr(catalogue, "FORMATS", [*catalogue.FORMATS, seeds])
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
    assert calls[0] == "training"
    assert set(calls[1:]) == {"inference"}
    calls.clear()
    resnetkit.predict(run, photos / "a/0.png")
    assert calls == ["inference"]


def test_a_study(photos, monkeypatch):
    gates = replace(
        experiments.EXPERIMENTS["activation"], names=lambda depth, small: [f"cifar-highway{depth}"]
    )
    monkeypatch.setitem(experiments.EXPERIMENTS, "gates", gates)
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
    custom = replace(
        architectures.parse("cifar-resnet8"),
        name="custom",
        stem="halving",
        unit="damped",
        head="corner",
    )
    monkeypatch.setitem(architectures.FIXED_NAMES, "custom", custom)
    run = resnetkit.train(
        photos, model="custom", recipe="paper", epochs=1, batch_size=32, set={"size": 32}
    ).run
    model, image = resnetkit.load(run, precision="fp32"), picture(4, 0)
    pixels = torch.tensor(fit(image, model.preprocessing))[None]
    logits = model.module(Normalize(model.preprocessing)(pixels))
    scores = (logits / stored_card(run)["temperature"]).softmax(1)
    assert model.predict(image)[0].score == pytest.approx(scores.max().item(), abs=1e-3)

    boxes = voc(tmp_path / "data", scenes(4, 2))
    detector = resnetkit.train(boxes, model=run, steps=1, set=FEWEST)
    assert resnetkit.load(detector.run).module.body.strides == [2, 4, 8]


def test_a_recipe_field(photos, trained, monkeypatch):
    class Loss(LossSettings):
        focus: float = 0

    class Recipe(ClassifierRecipe):
        loss: Loss

    monkeypatch.setattr(Classification, "recipe_type", Recipe)
    monkeypatch.setattr(classifier_recipes, "ClassifierRecipe", Recipe)
    run = resnetkit.train(photos, **TINY, steps=1, set=["focus=2"]).run
    assert registry.recipe_of(Run(run).plan()).loss.focus == 2
    assert registry.recipe_of(Run(trained.run).plan()).loss.focus == 0


def test_a_command(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "resnetkit.api.greet", SimpleNamespace(greet=lambda out: Written(out=out))
    )
    monkeypatch.setattr(resnetkit, "__all__", [*resnetkit.__all__, "greet"])

    app = typer.Typer()
    command = commands_of(app)

    @command("resnet greet world")
    def greet(out: str) -> None: ...

    assert CliRunner().invoke(app, ["world", "--threads", "1"]).stdout == "Wrote world\n"
