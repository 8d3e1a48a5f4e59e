"""A task that the package knows nothing of: it says whether an image shows the first class, from its mean colour.

Everything that it needs is in this file, so this fails if code outside `tasks/` comes to assume the built-in tasks.
"""

import json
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
from resnetkit.tasks import planning, registry
from resnetkit.tasks.evaluation import Evaluator
from resnetkit.tasks.evaluation import as_json as json_codec
from resnetkit.tasks.predictor import Predictor, TorchModel
from resnetkit.tasks.protocol import Task, TorchSide
from resnetkit.tasks.splits import divide
from resnetkit.tasks.trainer import Fitted, Trainer, TrainingPlan
from resnetkit.training import loop
from resnetkit.weights.file import Model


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


class SpotTrainer(Trainer):
    def plan(self):
        if self.setup.resumed:
            recipe = planning.resumed_recipe(self.setup, SpotRecipe)
            data = planning.resumed_data(self.setup, recipe)
        else:
            # A card must name an architecture, though this task builds its own network.
            draft = planning.first_draft(self.setup, resolve, "colour", "cifar-resnet8")
            data = planning.check_and_divide(self.setup, draft)
            recipe = planning.adapt_to_data(self.setup, draft, data).recipe
        return TrainingPlan(recipe=recipe, data=data, splits=divide(data.dataset, data.held_out))

    def fit(self, plan, job):
        recipe, splits, train = plan.recipe, plan.splits, plan.splits.train
        card = Card(
            architecture=recipe.model,
            classes=splits.classes,
            preprocessing=Preprocessing(size=16),
            task="spot",
        )
        model = Model(card, SpotTorchSide().network(card))
        for parameter in model.network.parameters():
            nn.init.zeros_(parameter)
        colours = torch.from_numpy(np.stack([mean_colour(train, at) for at in range(len(train))]))
        signs = torch.from_numpy(np.where(train.labels == 0, 1.0, -1.0))
        sampler = Sampler(len(train), recipe.data.batch_size, recipe.seed, "none")

        def batches(start):
            for step in range(start, recipe.schedule.steps):
                yield [(colours[at := sampler.draw(step).indices], signs[at])]

        objective = Hinge(model.network, recipe.hinge.margin)
        phase = loop.Phase(
            "network",
            objective,
            batches,
            len(train),
            sampler.batch_size,
            recipe.optimizer,
            recipe.schedule,
        )
        rate = loop.train(phase, job).steps_per_second * sampler.batch_size
        evaluator, (name, split) = (
            SpotEvaluator(SpotPredictor([TorchModel(model, job.runtime)])),
            splits.final,
        )
        per_image = evaluator.run(name, split, job.runtime.group, job.reporter)
        return Fitted(
            model, evaluator.summarise(name, per_image), evaluator.findings(per_image), rate
        )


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
    assert (trained["task"], trained["split"], trained["images"], trained["top1"]) == (
        "spot",
        "val",
        count,
        1,
    )
    assert json.loads(Path("run/recipe.json").read_text())["margin"] == 2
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


def test_what_it_does_not_offer_is_refused(photos):
    run = resnetkit.train(photos, task="spot", device="cpu", steps=1).run
    assert "does not export" in refusal("export", run, "--out", "model.onnx")
    assert "Give --csv" in refusal("predict", run, photos, "--maps", "maps")
    assert "needs a classifier" in refusal("index", run, photos, "--out", "index")
    assert "a setting for classifiers" in refusal(
        "train", photos, "--task", "spot", "--set", "mixup=1"
    )
