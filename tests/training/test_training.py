"""Training from scratch, end to end."""

import json
import shlex
import shutil
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY,
    as_json,
    class_folders,
    finished,
    history,
    on_cpu,
    python,
    recipe_for,
    refusal,
    weights,
)
from safetensors.torch import load_file
from system_helpers import IS_WINDOWS

import resnetkit
from resnetkit.api.demo import SAMPLE
from resnetkit.config import architectures
from resnetkit.models.network import Network
from resnetkit.tasks.classification.losses import Objective
from resnetkit.tasks.criteria import CrossEntropy
from resnetkit.training import optimizers
from resnetkit.training.step import TrainingStep


def test_a_run_is_written_whole_and_a_fresh_process_gives_its_score():
    flags = shlex.split("--model cifar-resnet8 --steps 80 --batch-size 32 --precision fp32")
    result = as_json("train", SAMPLE, *flags)
    assert (result["split"], result["images"]) == ("test", 800)
    assert (result["steps"], result["recipe"]) == (80, "paper")
    assert result["top1"] > 0.45
    run = Path(result["run"])
    assert run.parent == Path("runs")
    files = {path.name for path in run.iterdir()}
    assert {"model.safetensors", "recipe.json", "metrics.jsonl", "report.html"} < files
    assert json.loads((run / "run.json").read_text())["precision"] == "fp32"
    output, _ = finished(
        python("-m", "resnetkit", "eval", run, SAMPLE, "--precision", "fp32", "--json")
    )
    assert json.loads(output)["confusion"] == result["confusion"]


def test_the_demo_learns_and_predicts():
    result = as_json("demo")
    assert result["top1"] > 0.85
    assert len(result["predictions"]) == 5
    assert Path(result["report"]).is_file()


def test_a_used_folder_is_never_overwritten(photos, trained):
    before = weights(trained.run)
    assert "never overwritten" in refusal(
        "train", photos, "--recipe", "paper", "--out", trained.run
    )
    assert "never overwritten" in refusal(
        "train", photos, "--recipe", "paper", "--out", photos, "--resume"
    )
    assert weights(trained.run) == before


def test_the_test_split_decides_nothing(tmp_path):
    for name, classes in (("right", {"a": 4, "b": 4}), ("wrong", {"b": 4, "a": 4})):
        class_folders(tmp_path / name / "train", {"a": 8, "b": 8})
        class_folders(tmp_path / name / "test", classes, first_seed=100)
    right, wrong = (
        resnetkit.train(name, **TINY, steps=40, set={"schedule": "plateau"})
        for name in ("right", "wrong")
    )
    assert right.top1 > 0.5 > wrong.top1
    assert weights(right.run) == weights(wrong.run)


@pytest.mark.parametrize("count", [65, 10])
def test_no_batch_of_one_reaches_batchnorm(tmp_path, count):
    data = class_folders(tmp_path / "data", {"a": 5, "b": count - 5})
    result = resnetkit.train(
        data,
        model="resnet18",
        recipe="paper",
        epochs=2,
        batch_size=64,
        set={"size": 32, "validation": 0},
    )
    assert history(result.run)[-1]["epoch"] >= 2


def test_seeds_change_the_batches_and_workers_do_not(photos):
    def run(seed, workers):
        settings = {"augment": "crop", "workers": workers}
        return weights(
            resnetkit.train(photos, **TINY, steps=3, batch_size=8, seed=seed, set=settings).run
        )

    assert run(0, 0) == run(0, 2) != run(1, 0)


def test_memory_is_flat_after_the_second_epoch(photos):
    memory = []

    def watch(event):
        if event.stage == "network" and event.done % 6 == 0:
            memory.append(psutil.Process().memory_info().rss)

    settings = {"augment": "crop", "workers": 4, "size": 64, "evaluations": 0}
    resnetkit.train(photos, **TINY, steps=60, batch_size=16, set=settings, progress=watch)
    assert len(memory) == 11
    assert memory[-1] - memory[2] < 25e6  # keeping each batch would take 38 MB


def test_loading_starts_no_process(photos):
    """So it works under any start method, and in a script with no `__name__` guard."""
    this_process, during = psutil.Process(), set()
    before, threads = set(this_process.children()), threading.active_count()

    def watch(event):
        if event.stage == "network" and event.done:
            has_new_process = bool(set(this_process.children()) - before)
            has_new_thread = threading.active_count() > threads
            during.add((has_new_process, has_new_thread))

    resnetkit.train(
        photos, **TINY, steps=3, batch_size=8, set={"augment": "crop", "workers": 2}, progress=watch
    )
    assert during == {(False, True)}


def test_a_file_that_proves_unreadable_late_is_named_and_left_out(photos):
    shutil.copytree(photos, "data")
    Path("data/a/0.png").write_bytes(b"not a picture")
    settings = {"check_limit": 10, "augment": "crop", "validation": 0}
    result = resnetkit.train("data", **TINY, epochs=1, batch_size=40, set=settings)
    unreadable = [problem.path for problem in result.problems if problem.kind == "unreadable"]
    assert unreadable == ["a/0.png"]
    assert result.images == 119


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_step_equals_plain_pytorchs(micro_batches):
    """Also in micro-batches, and with an image whose weight of zero leaves it out."""
    recipe = recipe_for("paper", "cifar-resnet8")
    ours, plain = (Network(architectures.parse("cifar-resnet8"), 3).eval() for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    inputs = torch.randn(6, 3, 16, 16)
    labels = torch.tensor([0, 1, 2] * 2)
    image_weights = torch.tensor([1.0] * 5 + [0])
    chunks = [tensor.chunk(micro_batches) for tensor in (inputs, labels, image_weights)]
    batch = list(zip(*chunks, strict=True))
    runtime = on_cpu()
    objective = Objective(ours, CrossEntropy(), recipe.loss, 6, frozen_norms=False)
    our_optimizers = optimizers.build(objective, recipe.optimizer, 6, runtime)
    step = TrainingStep(objective, our_optimizers, runtime, compiled=False)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    for _ in range(2):
        step(batch, lr_factor=1)
        optimizer.zero_grad()
        (F.cross_entropy(plain(inputs[:5]), labels[:5], reduction="sum") / 6).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_machine_with_no_working_compiler_still_trains(photos, compiler):
    flags = shlex.split("--recipe paper --model cifar-resnet8 --steps 2 --batch-size 8 --out run")
    compiling = ("--device", "cpu", "--set", "compile=true")
    process = python("-m", "resnetkit", "train", photos, *flags, *compiling, CXX=compiler)
    assert "uncompiled" in finished(process)[1]
    assert all(value.isfinite().all() for value in load_file("run/model.safetensors").values())
    assert not json.loads(Path("run/run.json").read_text())["compiled"]


@pytest.mark.skipif(
    IS_WINDOWS and not shutil.which("cl"), reason="torch.compile needs Microsoft's compiler"
)
def test_a_compiled_run_follows_an_uncompiled_one(photos):
    options = {**TINY, "steps": 3, "batch_size": 8, "device": "cpu", "precision": "fp32"}
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    plain, compiled = (
        resnetkit.train(photos, **options, set={"compile": flag, "size": 16}).run
        for flag in (False, True)
    )
    assert json.loads(Path(compiled, "run.json").read_text())["compiled"]
    new_graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    assert new_graphs >= 2  # the trial, and the step
    assert [line["loss"] for line in history(compiled)] == pytest.approx(
        [line["loss"] for line in history(plain)], rel=0.01
    )


@pytest.fixture
def batches(monkeypatch):
    """A list that receives the arguments of each training pass."""
    calls = []
    forward = Objective.forward

    def recording(objective, *arguments):
        calls.append(arguments)
        return forward(objective, *arguments)

    monkeypatch.setattr(Objective, "forward", recording)
    return calls


def test_the_first_part_of_a_run_trains_at_the_start_size(photos, batches):
    resnetkit.train(
        photos, **TINY, steps=5, batch_size=8, set={"start_size": 16, "start_share": 0.4}
    )
    sides = [inputs.shape[2:] for inputs, *_ in batches]
    assert sides == [(16, 16)] * 2 + [(32, 32)] * 3


@pytest.mark.parametrize(("balance", "rare_over_common"), [(0, 1), (0.5, 3), (1, 9)])
def test_balance_weighs_a_rare_class_more(tmp_path, batches, balance, rare_over_common):
    data = class_folders(tmp_path / "data", {"common": 18, "rare": 2})
    resnetkit.train(data, **TINY, steps=1, batch_size=20, set={"balance": balance, "validation": 0})
    ((_, labels, image_weights),) = batches
    common, rare = image_weights[labels == 0][0], image_weights[labels == 1][0]
    assert (rare / common).item() == pytest.approx(rare_over_common)
    assert image_weights.mean().item() == pytest.approx(1)
