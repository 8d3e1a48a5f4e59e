"""The full CIFAR-10 runs in the package: drawing them, and that they fit the packaged weights."""

import html
import json
from pathlib import Path

import pytest
from helpers import as_json, finished, python, refusal, resnet

import resnetkit
from resnetkit.core.files import read_json
from resnetkit.results.studies import NetworkResult
from resnetkit.studies import concluding

RUNS = read_json(concluding.PACKAGED_MEASUREMENTS, list[NetworkResult])
each_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.model)


def test_the_figures_need_no_data_and_no_download(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "RESNETKIT_HOME": str(tmp_path / "home")}
    result = json.loads(
        finished(python("-m", "resnetkit", "study", "figures", "--json", **offline))[0]
    )
    assert not (tmp_path / "home").exists()
    written = sorted(path.name for path in Path("runs/figures-1").iterdir())
    assert written == [
        "figure-1.svg",
        "figure-6.svg",
        "figure-7.svg",
        "figures.html",
        "figures.json",
    ]
    assert [
        (entry["model"], entry["steps"], entry["paper_error"]) for entry in result["results"]
    ] == [
        ("cifar-plain20", 64_000, None),
        ("cifar-resnet20", 64_000, 0.0875),
        ("cifar-plain56", 64_000, None),
        ("cifar-resnet56", 64_000, 0.0697),
    ]
    page = html.unescape(Path(result["report"]).read_text(encoding="utf-8"))
    assert "Nothing was trained now" in page
    assert (
        "cifar-resnet20 beats the paper's error, with 7.80% against 8.75%." in result["conclusion"]
    )
    assert (
        "cifar-resnet56 misses the paper's error, with 7.58% against 6.97%." in result["conclusion"]
    )
    assert "read back from a plot" in page
    assert "read back from a plot" in result["notes"][0]
    assert "need not hold for each layer" in page
    assert len(result["claims"]) == 9
    assert all(f"{claim['claim']}<td><b>{claim['verdict']}" in page for claim in result["claims"])
    assert "in the paper: 6.97%" in Path("runs/figures-1/figure-6.svg").read_text(encoding="utf-8")


def test_the_verdicts_follow_the_measurements(monkeypatch, tmp_path):
    entries = json.loads(concluding.PACKAGED_MEASUREMENTS.read_text(encoding="utf-8"))
    entries[2]["train_error"], entries[3]["error"] = 0, 0.072
    monkeypatch.setattr(concluding, "PACKAGED_MEASUREMENTS", tmp_path / "changed.json")
    concluding.PACKAGED_MEASUREMENTS.write_text(json.dumps(entries), encoding="utf-8")
    printed = resnet("study", "figures").stdout
    assert "disagrees: cifar-plain20 has a lower training error than cifar-plain56" in printed
    assert "misses the paper" not in printed
    assert printed.startswith("More layers made the plain network worse on new images, but not")


@each_run
def test_the_responses_are_those_of_the_packaged_weights(run):
    """BatchNorm gives each channel its shift as a mean and its scale as a deviation.

    That is exact only on the images of training, which are padded and cropped.
    """
    module = resnetkit.load(run.model).module
    norms = [layer.norm for layer in module.modules() if hasattr(layer, "conv")]
    expected = [
        (norm.weight.square().mean() + norm.bias.var(correction=0)).sqrt().item() for norm in norms
    ]
    assert run.responses == pytest.approx(expected, rel=0.2)
    assert run.parameters == sum(parameter.numel() for parameter in module.parameters())


@each_run
def test_the_manual_quotes_the_final_weights_of_each_run(run):
    assert (run.curve[-1].step, run.curve[-1].error) == (64_000, pytest.approx(run.error))
    manual = (Path(__file__).parents[2] / "docs/paper.md").read_text(encoding="utf-8")
    row = next(line for line in manual.splitlines() if line.startswith(f"| `{run.model}` |"))
    assert all(
        figure in row
        for figure in (f"{run.train_error:.2%}", f"{run.error:.2%}", f"{run.response:.3f}")
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["degradation"], "needs DATA"),
        (["figures", "--steps", 600], "Leave out the settings:"),
        (["figures", "--depths", 20], "Leave out --depths:"),
        (["figures", "--seeds", 2], "Leave out --seeds:"),
        (["figures", "--out", "used", "--resume"], "Leave out --resume:"),
        (["figures", "--out", "used"], "never overwritten"),
    ],
)
def test_mistakes_are_refused(arguments, cause):
    before = Path(as_json("study", "figures", "--out", "used")["report"]).stat().st_mtime_ns
    assert cause in refusal("study", *arguments)
    assert (Path("used/figures.html").stat().st_mtime_ns, Path("runs").exists()) == (before, False)
