"""A task that the package knows nothing of: whether an image shows the first class, by its colour.

Everything that it needs is in this file. So these tests fail if code outside a family of tasks
comes to assume the built-in ones.
"""

import functools
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Crash, as_json, held_out, picture, refusal, resnet, save, stop_at, weights
from torch import nn

import resnetkit
from resnetkit.config.card import Card, Frozen, Preprocessing
from resnetkit.config.recipes import Recipe
from resnetkit.data.dataset import LabelKind
from resnetkit.data.sampling import Sampler
from resnetkit.results import Evaluation, Prediction
from resnetkit.tasks import planning, registry, timing
from resnetkit.tasks.evaluation import Evaluator
from resnetkit.tasks.evaluation import as_json as json_codec
from resnetkit.tasks.predictor import Predictor, TorchModel
from resnetkit.tasks.protocol import Task, TorchSide
from resnetkit.tasks.splits import divide
from resnetkit.tasks.trainer import Fitted, Trainer, TrainingPlan
from resnetkit.training import loop
from resnetkit.weights.file import Model

ARCHITECTURE = "cifar-resnet8"


class HingeSettings(Frozen):
    margin: float = 1


class SpotRecipe(Recipe):
    hinge: HingeSettings


def mean_colour(images, index):
    return np.asarray(images.image(index), np.float32).mean((0, 1)) / 255 - 0.5


class Hinge(nn.Module):
    def __init__(self, network, margin):
        super().__init__()
        self.network, self.margin = network, margin

    def forward(self, colours, signs):
        agreement = self.network(colours)[:, 0] * signs
        return F.relu(self.margin - agreement).mean(), (agreement <= 0).float().mean()


class SpotPredictor(Predictor):
    def __init__(self, members):
        super().__init__(members)
        self.network = members[0].model.network

    prepare = staticmethod(mean_colour)

    @torch.no_grad()
    def run(self, prepared):
        return self.network(torch.from_numpy(np.stack(prepared)))[:, 0].sigmoid().tolist()

    def answer(self, path, output, top, min_score):
        return Prediction(path, self.card.classes[0] if output > 0.5 else "something else", output)


class SpotEvaluator(Evaluator):
    codec = json_codec(bool)

    def process(self, split, batch):
        scores = self.predictor.run(batch.prepared)
        return ((np.array(scores) > 0.5) == (split.labels[batch.indices] == 0)).tolist()

    def evaluate(self, name, per_image):
        return Evaluation(
            split=name, images=len(per_image.results), top1=float(np.mean(per_image.results))
        )


def resolve(settings, context, start):
    defaults = {"steps": 40, "batch_size": 16, "lr": 0.5, "schedule": "cosine", "size": 16}
    return SpotRecipe.resolved(defaults, settings, context)


def new_model(classes):
    # A card must name an architecture, though this task builds its own network.
    card = Card(
        architecture=ARCHITECTURE,
        classes=classes,
        preprocessing=Preprocessing(size=16),
        task="spot",
    )
    model = Model(card, SpotTorchSide().network(card))
    for parameter in model.network.parameters():
        nn.init.zeros_(parameter)
    return model


def hinge_phase(model, train, recipe):
    colours = torch.from_numpy(np.stack([mean_colour(train, index) for index in range(len(train))]))
    signs = torch.from_numpy(np.where(train.labels == 0, 1.0, -1.0))
    sampler = Sampler(len(train), recipe.data.batch_size, recipe.seed, "none")

    def batches(start):
        for step in range(start, recipe.schedule.steps):
            indices = sampler.draw(step).indices
            yield [(colours[indices], signs[indices])]

    objective = Hinge(model.network, recipe.hinge.margin)
    return loop.Phase(
        "network",
        objective,
        batches,
        len(train),
        sampler.batch_size,
        recipe.optimizer,
        recipe.schedule,
    )


class SpotTrainer(Trainer):
    def plan(self):
        setup = self.setup
        if setup.resumed:
            recipe = planning.resumed_recipe(setup, SpotRecipe)
            data = planning.resumed_data(setup, recipe)
            return TrainingPlan(
                recipe=recipe, data=data, splits=divide(data.dataset, data.held_out)
            )

        draft = planning.first_draft(setup, resolve, "colour", ARCHITECTURE)
        data = planning.check_and_divide(setup, draft)
        draft = planning.adapt_to_data(setup, draft, data)
        splits = divide(data.dataset, data.held_out)
        if draft.recipe.schedule.minutes:
            budget = timing.TimeBudget(setup, draft, splits, load_start=lambda model: None)
            draft = budget.settle(budget.fill({}, functools.partial(self.estimate, splits)))
        return TrainingPlan(recipe=draft.recipe, data=data, splits=splits)

    def estimate(self, splits, draft):
        model = new_model(splits.classes)
        job = timing.trial_job(draft.recipe, self.runtime, timing.timed_steps(draft.recipe))
        per_step = timing.seconds_per_step(hinge_phase(model, splits.train, job.recipe), job)
        predictor = SpotPredictor([TorchModel(model, self.runtime)])
        per_image = timing.seconds_per_image(predictor, splits.train, batches=1)
        images = len(splits.train) + timing.scored_images(splits, draft.recipe)
        return timing.TimeEstimate(per_step, images * per_image)

    def fit(self, plan, job):
        model = new_model(plan.splits.classes)
        phase = hinge_phase(model, plan.splits.train, plan.recipe)
        rate = loop.train(phase, job).steps_per_second * phase.batch_size

        evaluator = SpotEvaluator(SpotPredictor([TorchModel(model, job.runtime)]))
        name, split = plan.splits.final
        per_image = evaluator.run(name, split, job.runtime.group, job.reporter)
        evaluation = evaluator.summarise(name, per_image)
        return Fitted(model, evaluation, evaluator.findings(per_image), rate)


class SpotTorchSide(TorchSide):
    def network(self, card):
        return nn.Linear(3, 1)

    def trainer(self, setup):
        return SpotTrainer(setup)

    def evaluator(self, predictor):
        return SpotEvaluator(predictor)


class Spot(Task):
    name, label_kind, recipe_type, recipes = "spot", LabelKind.ONE_CLASS, SpotRecipe, ("colour",)

    def torch_side(self):
        return SpotTorchSide()

    def predictor(self, members, options):
        return SpotPredictor(members)

    def score(self, result):
        return result.top1


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.TASKS, "spot", Spot())


def test_it_trains_scores_predicts_and_reports(photos, tmp_path):
    trained = as_json(
        "train", photos, "--task", "spot", "--set", "margin=2", "--device", "cpu", "--out", "run"
    )
    count = len(held_out("run"))
    assert (trained["task"], trained["split"]) == ("spot", "val")
    assert (trained["images"], trained["top1"]) == (count, 1)
    settings = json.loads(Path("run/recipe.json").read_text())
    assert settings["margin"] == 2 and settings.keys() == SpotRecipe.flat_fields().keys()
    assert f"Score 100.0%, on {count} images" in resnet("eval", "run", photos).stdout
    new = [save(picture(colour, 999), tmp_path / f"{colour}.png") for colour in range(3)]
    lines = as_json("predict", "run", *new, "--csv", "answers.csv")
    assert [line["label"] for line in lines] == ["a", "something else", "something else"]
    assert len(Path("answers.csv").read_text().splitlines()) == 4
    assert resnetkit.load("run").predict(picture(0, 1000))[0].label == "a"
    assert "Score 100.0%" in Path(trained["report"]).read_text()
    assert "100.0%" in Path(as_json("report", "run", "run/model.safetensors")["out"]).read_text()


def test_it_resumes_exactly(photos):
    options = {"task": "spot", "device": "cpu", "set": {"checkpoint_steps": 5}}
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, out="run", progress=stop_at("network", 12))
    resnetkit.train(photos, out="run", resume=True)
    assert weights("run") == weights(resnetkit.train(photos, **options).run)


def test_it_fills_the_minutes(photos, monkeypatch):
    """On this clock each step takes a second, and nothing else takes any time."""
    steps, forward = [], Hinge.forward

    def counted_forward(*args):
        steps.append(1)
        return forward(*args)

    monkeypatch.setattr(Hinge, "forward", counted_forward)
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(steps)))
    result = resnetkit.train(photos, task="spot", device="cpu", minutes=1)
    assert result.seconds == 60 - timing.REPORT_SECONDS


def test_what_it_does_not_offer_is_refused(photos):
    run = resnetkit.train(photos, task="spot", device="cpu", steps=1).run
    assert "does not export" in refusal("export", run, "--out", "model.onnx")
    assert "Give --csv" in refusal("predict", run, photos, "--maps", "maps")
    assert "needs a classifier" in refusal("index", run, photos, "--out", "index")
    assert "a setting for classifiers" in refusal(
        "train", photos, "--task", "spot", "--set", "mixup=1"
    )
