"""The user's own network, loss and optimizer in `train` and `study`, and `Progress.metrics`."""

import functools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from box_helpers import coco, scenes
from helpers import (
    FIXTURES,
    ROOT,
    TINY,
    Crash,
    as_json,
    class_folders,
    code_blocks,
    history,
    picture,
    refusal,
    stop_at,
    text_of,
    weights,
)
from torch import nn

import resnetkit
from resnetkit import ResnetkitError

SHORT = {"steps": 6, "batch_size": 8}
RESUMABLE = SHORT | {"set": {"checkpoint_steps": 3, "evaluations": 0}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("own"), {"a": 15, "b": 15, "c": 15})


class Small(nn.Module):
    """It has a shared layer, a scalar, a constant outside its state, and a view of its maps."""

    def __init__(self, classes, gain=1):
        super().__init__()
        shared = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 4), shared, shared, nn.AdaptiveAvgPool2d(2))
        self.fc = nn.Linear(64, classes)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("gain", torch.full((64,), float(gain)), persistent=False)

    def forward(self, x):
        features = self.body(x).view(x.shape[0], -1) * self.gain
        return self.scale * self.fc(F.dropout(features, 0.1, self.training))


def focal(logits, targets, power=2):
    losses = F.cross_entropy(logits, targets, reduction="none")
    return (1 - (-losses).exp()) ** power * losses


class LearntTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, logits, targets):
        return F.cross_entropy(logits / self.temperature, targets)


class Counting(torch.optim.Optimizer):
    """Its state is in plain numbers and lists, and partly in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                signs = self.state[parameter].setdefault("signs", [])
                signs[:] = [*signs[-1:], parameter.grad.sign()]
                parameter -= group["lr"] * sum(signs) / group["count"]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("own-run")
    return resnetkit.train(data, model=Small, steps=40, batch_size=8, lr=0.02, out=out)


# Against the built-in parts


def test_functions_that_restate_the_recipe_give_the_recipes_run(data):
    options = SHORT | {"backend": "torch", "precision": "fp32", "set": {"evaluations": 0}}
    built_in = resnetkit.train(data, **TINY, **options)
    own = resnetkit.train(
        data,
        model=functools.partial(resnetkit.network, "cifar-resnet8"),
        loss=nn.CrossEntropyLoss(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=1e-4),
        **options,
    )
    for line, expected in zip(history(own.run), history(built_in.run), strict=True):
        for key in ("step", "lr", "loss", "train_error"):
            assert line[key] == pytest.approx(expected[key], rel=0.01)


def test_the_loss_and_the_optimizer_are_the_ones_that_train(data):
    def constant(logits, targets):
        return logits.sum() * 0 + 7

    sgd = functools.partial(torch.optim.SGD, lr=0.5)  # with no weight decay, nothing moves
    run = resnetkit.train(data, model=Small, loss=constant, optimizer=sgd, seed=3, **SHORT).run
    assert {line["loss"] for line in history(run)} == {7}
    assert history(run)[0]["lr"] == 0.5
    torch.manual_seed(3)
    assert resnetkit.load(run, network=Small).module.fc.weight.equal(Small(3).fc.weight)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "modern", "loss": focal, **SHORT},
        {"recipe": "fast", "minutes": 0.01},
        {"task": "multilabel", "loss": nn.BCEWithLogitsLoss, **SHORT},
    ],
)
def test_other_recipes_and_tasks_take_an_own_network(data, options):
    result = resnetkit.train(data, model=Small, **options)
    assert result.architecture == "own-Small"
    assert resnetkit.eval(result.run, data, network=Small).confusion == result.confusion


def test_an_own_network_on_photos_takes_the_defaults_for_photos():
    photos = class_folders(Path("photos"), {"a": 5, "b": 5}, size=(120, 90))
    run = resnetkit.train(photos, model=linear, steps=1, batch_size=4, set={"norm_batches": 0}).run
    assert resnetkit.load(run, network=linear).preprocessing.size == 224


def test_a_fine_tune_tunes_by_the_functions(data, trained):
    result = resnetkit.train(data, model=trained.run, loss=focal, optimizer=Counting, **SHORT)
    assert max(line["lr"] for line in history(result.run) if line["phase"] == "network") == 0.01
    assert resnetkit.eval(result.run, data).top1 == 1


# Resuming


@pytest.mark.parametrize(
    "functions",
    [
        {"model": Small, "loss": LearntTemperature(), "optimizer": torch.optim.Adafactor},
        {**TINY, "optimizer": functools.partial(torch.optim.AdamW, fused=True)},
        {**TINY, "loss": focal, "optimizer": Counting},
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(data, functions):
    unbroken = resnetkit.train(data, **functions, **RESUMABLE)
    with pytest.raises(Crash):
        resnetkit.train(data, **functions, **RESUMABLE, out="run", progress=stop_at("network", 4))
    resumed = resnetkit.train(data, **functions, out="run", resume=True)
    assert "Going on from step 3 of 6." in resumed.notes
    assert weights("run") == weights(unbroken.run)


def test_a_run_resumes_only_with_the_same_functions(data):
    functions = {"model": Small, "loss": focal, "optimizer": torch.optim.AdamW}
    with pytest.raises(Crash):
        resnetkit.train(data, **functions, **RESUMABLE, out="run", progress=stop_at("network", 4))
    assert "Resume it from Python" in refusal("train", data, "--out", "run", "--resume")
    edits = {
        "model": functools.partial(Small, gain=2),
        "loss": functools.partial(focal, power=1),
        "optimizer": functools.partial(torch.optim.AdamW, weight_decay=0.02),
    }
    for keyword, edited in edits.items():
        with pytest.raises(ResnetkitError, match=f"The {keyword} .* does not behave like"):
            resnetkit.train(data, **functions | {keyword: edited}, out="run", resume=True)


# The finished model


def test_it_is_scored_loaded_compared_and_exported(run, data, trained):
    assert (run.top1, run.architecture) == (1, "own-Small")
    assert resnetkit.eval(run.run, data, network=Small).confusion == run.confusion
    assert resnetkit.report([run.run, trained.run], data=data, network=Small).evaluations

    model = resnetkit.load(run.run, network=Small, precision="fp32")
    assert type(model.module) is Small
    image = data / "b/0.png"
    (answer,) = model.predict(image)
    assert resnetkit.predict(run.run, image, network=Small).predictions[0].label == "b"

    resnetkit.export(run.run, network=Small, out="own.onnx")
    (exported,) = as_json("predict", "own.onnx", image)
    assert (exported["label"], exported["score"]) == ("b", pytest.approx(answer.score, abs=1e-3))
    assert as_json("info", "own.onnx")["architecture"] == "own-Small"


def test_it_opens_only_with_its_function(run, data):
    for command in (
        ["eval", run.run, data],
        ["info", run.run],
        ["train", data, "--model", run.run],
    ):
        assert "as network=" in refusal(*command)
    with pytest.raises(ResnetkitError, match="answers otherwise"):
        resnetkit.load(run.run, network=functools.partial(Small, gain=2))
    with pytest.raises(ResnetkitError, match="does not fit the network that your function"):
        resnetkit.load(run.run, network=functools.partial(nn.Linear, 5))
    for output in ({"maps": "maps"}, {"embeddings": "rows.npy"}):
        with pytest.raises(ResnetkitError, match="shows only its logits"):
            resnetkit.predict(run.run, data, network=Small, **output)


def linear(classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))


def test_a_stored_model_with_an_own_network_opens():
    model = resnetkit.load(FIXTURES / "own-network.safetensors", network=linear)
    assert [model.predict(picture(colour, 1000))[0].label for colour in (0, 1)] == ["a", "b"]


SHARED = linear(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": SHARED}, "not the network itself"),
        ({"model": lambda: SHARED}, "Give one like model=lambda classes"),
        ({"model": lambda classes: SHARED}, "same weights at each call"),
        ({"model": lambda classes: None}, "must return a torch.nn.Module"),
        ({"model": lambda classes: linear(10)}, r"shape \(2, 3\).* returned \(2, 10\)"),
        ({"model": nn.LazyLinear}, "call the network once"),
        ({"model": linear, "recipe": "finetune"}, "paper, modern or fast"),
        ({"model": linear, "set": {"stochastic_depth": 0.1}}, "stochastic_depth does not go"),
        ({**TINY, "loss": "focal"}, "loss= cannot be a str, since it must be a function of 2"),
        ({**TINY, "loss": lambda logits, targets: 1.0}, "has a gradient"),
        ({**TINY, "optimizer": torch.optim.LBFGS}, "needs a closure"),
        ({**TINY, "optimizer": torch.optim.Adam, "lr": 0.1}, "lr does not go"),
        ({**TINY, "optimizer": lambda _: Counting(SHARED.parameters())}, "that your function is"),
        ({**TINY, "set": {"optimizer": "own"}}, "give optimizer="),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_used(data, options, message):
    with pytest.raises(ResnetkitError, match=message):
        resnetkit.train(data, **options, **SHORT, out="run")
    assert not Path("run").exists()


def test_detectors_and_studies_of_layers_refuse_functions(data):
    with pytest.raises(ResnetkitError, match="are for classifiers"):
        resnetkit.train(coco(Path("boxes"), scenes(4, 1)), loss=focal)
    with pytest.raises(ResnetkitError, match="such as degradation"):
        resnetkit.study("gradients", data, model=linear)


# Studies


def test_the_manuals_examples_run(data, monkeypatch, capsys):
    def shortened(function):
        def call(*arguments, epochs, **options):
            arguments = [data if argument == "cifar10" else argument for argument in arguments]
            return function(*arguments, steps=2, batch_size=8, **options)

        return call

    monkeypatch.setattr(resnetkit, "study", shortened(resnetkit.study))
    monkeypatch.setattr(resnetkit, "train", shortened(functools.partial(resnetkit.train, **TINY)))
    variables = {}
    for block in code_blocks(ROOT / "docs/research.md", "python")[1:]:
        exec(block, variables)

    result = variables["result"]
    networks = [(network.model, len(network.trials)) for network in result.results]
    assert networks == [("cifar-plain20", 3), ("cifar-resnet20", 3), ("own-scaled-20", 3)]
    (claim,) = result.own_claims
    assert claim.claim == "own-scaled-20 has a lower held-out error than cifar-resnet20"
    assert claim.claim in text_of(result.report)
    assert not any("own-" in papers.claim for papers in result.claims)
    assert resnetkit.load("scaled.onnx").classes == variables["model"].classes
    printed = capsys.readouterr().out
    assert claim.claim in printed
    assert "network {'step': 2," in printed


@pytest.mark.pages
def test_a_study_judges_ideas_in_turn_and_reuses_the_papers_runs(data):
    def ascending(logits, targets):
        return -F.cross_entropy(logits.clamp(-3, 3), targets)

    options = {"depths": [8], "steps": 30, "batch_size": 8, "out": "study", "resume": True}
    options["set"] = {"evaluations": 0}
    first = resnetkit.study("figures", data, loss=ascending, **options)
    assert [(claim.claim.split()[0], claim.verdict) for claim in first.own_claims] == [
        ("cifar-resnet8+ascending", "disagrees")
    ]
    assert first.conclusion.startswith("These runs contradict the claim that cifar-resnet8+")

    events = []
    second = resnetkit.study("degradation", data, model=linear, progress=events.append, **options)
    stages = {event.stage for event in events if event.metrics}
    assert stages == {"own-linear, seed 0: network", "own-linear, seed 0: network scored"}
    assert (second.results[-1].kind, second.results[-1].parameters) == ("own", 39)
    assert any("'cifar-resnet8+ascending' are kept" in note for note in second.notes)

    def edited(classes):
        return linear(classes).append(nn.Tanh())

    edited.__name__ = "linear"
    with pytest.raises(ResnetkitError, match="does not behave like"):
        resnetkit.study("degradation", data, model=edited, **options)


def test_progress_has_the_numbers_of_each_line_of_the_log(data):
    events = []
    run = resnetkit.train(data, **TINY, **SHORT, progress=events.append).run
    latest = {event.metrics["step"]: event.metrics for event in events if event.metrics}
    lines = map(json.loads, text_of(Path(run, "metrics.jsonl")).splitlines())
    numbers = [{key: line[key] for key in line.keys() - {"phase", "split"}} for line in lines]
    assert list(latest.values()) == numbers
    assert "error" in numbers[-1]


def test_int8_refuses_a_network_with_no_convolution(data):
    def linear(classes):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))

    run = resnetkit.train(data, model=linear, **SHORT).run
    with pytest.raises(ResnetkitError, match="Leave out --int8"):
        resnetkit.export(run, network=linear, out="small.onnx", int8=True, unlabelled=data)
