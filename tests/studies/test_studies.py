"""`study`: the command, its measurements against plain PyTorch, its verdicts on made-up figures."""

import base64
import dataclasses
import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Crash, as_json, class_folders, history, refusal, resnet, weights
from PIL import Image

import resnetkit
from resnetkit.api.demo import SAMPLE
from resnetkit.config import architectures
from resnetkit.results.studies import NetworkResult, Trial
from resnetkit.studies import claims, concluding, plain_words, published
from resnetkit.studies.experiments import EXPERIMENTS
from resnetkit.tasks import mirroring

SHORT = {"steps": 4, "batch_size": 8, "set": {"evaluations": 2, "size": 16}, "precision": "fp32"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    class_folders(root / "train", {"a": 6, "b": 6})
    return class_folders(root / "test", {"a": 4, "b": 4}, first_seed=10).parent


@pytest.fixture(scope="module")
def degradation(data, tmp_path_factory):
    return resnetkit.study(
        "degradation", data, depths=[8, 14], out=tmp_path_factory.mktemp("study"), **SHORT
    )


@pytest.fixture
def used(degradation):
    return ("--out", shutil.copytree(degradation.out, "study"), "--resume", "--precision", "fp32")


def inputs_of(model, folder):
    images = np.array(
        [
            Image.open(p).resize((16, 16), Image.Resampling.BILINEAR)
            for p in sorted(folder.glob("*/*"))
        ]
    )
    return (torch.from_numpy(images) / 255 - model.mean_image).permute(0, 3, 1, 2)


def test_flips_are_tried_once_for_each_seed(data, monkeypatch):
    seeds = []
    monkeypatch.setattr(
        mirroring, "mirrored_classes", lambda *arguments: seeds.append(arguments[2])
    )
    result = resnetkit.study("degradation", data, depths=[8], seeds=2, **SHORT)
    assert seeds == [0, 1]
    for network in result.results:
        for trial in network.trials:
            assert json.loads(Path(trial.run, "recipe.json").read_text())["mirror"] == "random"


def test_a_study_reports_its_runs_and_how_it_departs_from_the_paper(degradation):
    assert [entry.model for entry in degradation.results] == [
        f"cifar-{kind}{depth}" for depth in (8, 14) for kind in ("plain", "resnet")
    ]
    for entry in degradation.results:
        last = history(entry.trials[0].run)[-1]
        assert (entry.train_error, entry.error) == (last["train_error"], last["error"])
    page = html.unescape(Path(degradation.report).read_text(encoding="utf-8"))
    assert degradation.shortened
    assert degradation.conclusion in page
    for words in (
        "shortened to 4 of 64,000 steps",
        "not the paper's: batch_size",
        "on this data",
        "8.75%",
    ):
        assert words in page
    stored = json.loads(Path(degradation.out, "degradation.json").read_text())
    assert stored["claims"] == [dataclasses.asdict(claim) for claim in degradation.claims]


def test_a_broken_study_resumes_and_takes_more_seeds(data, degradation):
    def crash(event):
        if (event.stage, event.done) == ("cifar-resnet8, seed 0: network", 2):
            raise Crash

    with pytest.raises(Crash):
        resnetkit.study("degradation", data, depths=[8], out="study", **SHORT, progress=crash)
    plain, residual = resnetkit.study(
        "degradation", data, depths=[8], seeds=2, out="study", resume=True, precision="fp32"
    ).results
    assert weights(residual.trials[0].run) == weights(degradation.results[1].trials[0].run)
    assert weights(plain.trials[0].run) != weights(plain.trials[1].run)
    assert plain.steps == 4
    assert plain.train_error == sum(trial.train_error for trial in plain.trials) / 2


def test_the_deepest_network_trains_first(data):
    stages = []
    resnetkit.study(
        "degradation",
        data,
        depths=[8, 14],
        **SHORT,
        progress=lambda event: stages.append(event.stage),
    )
    order = dict.fromkeys(stage.split(",")[0] for stage in stages if stage.startswith("cifar-"))
    assert list(order) == ["cifar-resnet14", "cifar-plain14", "cifar-resnet8", "cifar-plain8"]


def test_going_on_keeps_the_seeds_and_highway_networks_and_unlike_runs_get_no_verdict(
    data, degradation
):
    options = {"depths": [8], "out": "study", "resume": True, "precision": "fp32"}
    first = resnetkit.study(
        "degradation",
        data,
        seeds=2,
        highway=True,
        steps=1,
        batch_size=4,
        set={"size": 16},
        **options,
    )
    assert resnetkit.study("degradation", data, **options).results == first.results
    mixed = resnetkit.study(
        "responses",
        data,
        run=[first.results[0].trials[0].run, degradation.results[1].trials[0].run],
    )
    assert [claim.verdict for claim in mixed.claims] == ["unclear"]
    assert "differ in data, steps" in mixed.conclusion


def test_going_on_keeps_the_highway_networks_of_the_imagenet_family(data):
    options = {"depths": [18], "out": "study", "resume": True}
    first = resnetkit.study("degradation", data, highway=True, steps=1, set={"size": 32}, **options)
    again = resnetkit.study("degradation", data, **options)
    assert [entry.model for entry in again.results] == ["plain18", "resnet18-a", "highway18"]
    assert again.results == first.results


def test_responses_of_runs_that_exist(data, degradation):
    runs = [word for entry in degradation.results for word in ("--run", entry.trials[0].run)]
    result = as_json("study", "responses", data, *runs)
    assert [len(entry["responses"]) for entry in result["results"]] == [7, 7, 13, 13]
    assert len(result["claims"]) == 3
    model = resnetkit.load(runs[3])
    stem = model.module.stem.layer(inputs_of(model, data / "test"))
    block = model.module.stages[0][0].layers
    inner = block[0](stem.relu())
    expected = [stem, inner, block[1](inner.relu())]
    assert result["results"][1]["responses"][:3] == pytest.approx(
        [x.std(correction=0).item() for x in expected], 1e-4
    )


@pytest.mark.pages
def test_the_figures_join_degradation_and_responses(data, used):
    figures, degradation, responses = (
        as_json("study", name, data, "--depths", "8,14", *used)
        for name in ("figures", "degradation", "responses")
    )
    assert figures["claims"] == degradation["claims"] + responses["claims"]
    assert figures["results"] == responses["results"]
    models = [entry["model"] for entry in figures["results"]]
    page = Path(figures["report"]).read_text(encoding="utf-8")
    for number, shown in ((1, models[::2]), (6, models), (7, models)):
        plot = Path(f"study/figure-{number}.svg").read_bytes()
        assert [model for model in models if model.encode() in plot] == shown
        assert base64.b64encode(plot).decode() in page


def test_gradients_reuse_the_runs_of_another_study(data, used):
    before = Path("study/runs/cifar-plain8-seed0/model.safetensors").stat().st_mtime_ns
    plain, _ = as_json("study", "gradients", data, "--depths", 8, *used)["results"]
    assert Path(plain["trials"][0]["run"], "model.safetensors").stat().st_mtime_ns == before
    model = resnetkit.load(plain["trials"][0]["run"])
    F.cross_entropy(
        model.module.train()(inputs_of(model, data / "train")), torch.arange(12) // 6
    ).backward()
    expected = [p.grad.norm().item() for p in model.module.parameters() if p.ndim == 4]
    assert plain["gradients"] == pytest.approx(expected, rel=1e-2)
    assert plain["initial_gradients"] != pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("arguments", "model"),
    [
        (["shortcuts"], "cifar-resnet8-c"),
        (["activation"], "cifar-preact8"),
        (["degradation", "--highway"], "cifar-highway8"),
    ],
)
@pytest.mark.pages
def test_the_other_networks(data, used, arguments, model):
    shown = resnet("study", arguments[0], data, "--depths", 8, *arguments[1:], *used).stdout
    assert f"\n{model} " in shown
    assert model in Path(f"study/{arguments[0]}.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("study", ["degradation", "figures"])
def test_photos_take_the_imagenet_family_and_ten_crops(data, study):
    result = resnetkit.study(study, data, depths="18", steps=1, set={"size": 32})
    assert [(entry.model, entry.protocol, entry.paper_error) for entry in result.results] == [
        ("plain18", "ten-crop", 0.2794),
        ("resnet18-a", "ten-crop", 0.2788),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--depths", "8"], "add --resume"),
        (["--resume", "--steps", "5"], "were given steps=4, not 5"),
        (["--resume", "--depths", "8,21"], "6n+2"),
        (["--resume", "--depths", "deep"], "such as 20,56"),
        (["--resume", "--seeds", "0"], "how many times"),
        (["--resume", "--set", "seed=3"], "--seeds"),
        (["--resume", "--run", "x"], "only to the study responses"),
    ],
)
def test_mistakes_are_refused(data, degradation, options, cause):
    assert cause in refusal("study", "degradation", data, "--out", degradation.out, *options)


def made_up(model, *errors):
    spec = architectures.parse(model)
    trials = [
        Trial("", seed, error, 50_000, error, 10_000, None) for seed, error in enumerate(errors)
    ]
    known = {
        "model": model,
        "kind": spec.kind,
        "depth": spec.depth,
        "trials": trials,
        "learnt": True,
    }
    known |= {
        "error": np.mean(errors),
        "train_error": np.mean(errors),
        "paper_error": published.error_of(model)[0],
    }
    return NetworkResult(
        **{field.name: known.get(field.name) for field in dataclasses.fields(NetworkResult)}
    )


@pytest.mark.parametrize(
    ("deep", "verdict", "words"),
    [
        ([0.13], "agrees", "agree with the paper on 2 of 2"),
        ([0.07], "disagrees", "They contradict 2"),
        ([0.101], "unclear", "cannot tell"),
        ([0.05, 0.21], "unclear", "cannot tell"),
    ],
)
def test_the_conclusion_follows_the_figures(deep, verdict, words):
    judged = list(
        EXPERIMENTS["degradation"].claims(
            [made_up("cifar-plain20", 0.1), made_up("cifar-plain56", *deep)]
        )
    )
    assert [claim.verdict for claim in judged] == [verdict] * 2
    assert words in plain_words.conclusion(judged, [])


@pytest.mark.parametrize("study", ["degradation", "shortcuts", "activation"])
def test_the_papers_own_figures_contradict_none_of_its_claims(study):
    for errors in EXPERIMENTS[study].quotes.values():
        judged = list(
            EXPERIMENTS[study].claims(
                [made_up(model, error / 100) for model, error in errors.items()]
            )
        )
        assert judged
        assert "disagrees" not in [claim.verdict for claim in judged]


@pytest.mark.parametrize(
    ("norms", "verdict"), [([1, 1, 1], "agrees"), ([1e-6, 1e-3, 1], "disagrees")]
)
def test_vanishing_gradients_would_be_noticed(norms, verdict):
    claim = claims.gradients_do_not_vanish(made_up("cifar-plain56", 0.5), "", norms)
    assert claim.verdict == verdict


def test_there_is_no_verdict_on_networks_that_have_not_learnt():
    result = resnetkit.study(
        "degradation", SAMPLE, depths=[8, 14], steps=3, batch_size=64, set={"evaluations": 0}
    )
    assert not any(entry.learnt for entry in result.results)
    assert {(claim.verdict, "guessing" in claim.evidence) for claim in result.claims} == {
        ("unclear", True)
    }
    assert "agree with the paper" not in result.conclusion


def test_a_missed_error_is_named_only_when_the_experiment_is_the_papers(
    data, tmp_path, monkeypatch
):
    options = {"depths": [20], "out": tmp_path / "study", **SHORT}
    assert "misses the paper" not in resnetkit.study("degradation", data, **options).conclusion
    none = concluding.Departures(shortened=False, sentences=[])
    monkeypatch.setattr(concluding, "departures_from_the_paper", lambda runs, dataset: none)
    result = resnetkit.study("degradation", data, resume=True, **options)
    error = next(entry.error for entry in result.results if entry.model == "cifar-resnet20")
    assert (
        f"cifar-resnet20 misses the paper's error, with {error:.2%} against 8.75%."
        in result.conclusion
    )


def test_failing_to_learn_where_another_network_succeeds_is_a_result():
    stuck = dataclasses.replace(made_up("cifar-plain110", 0.88), learnt=False)
    assert claims.is_lower("error", made_up("cifar-resnet110", 0.07), stuck).verdict == "agrees"
