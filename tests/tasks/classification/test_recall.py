"""`--recall` and each class's figures, from the tolerance limit to every way of getting answers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    COLOURS,
    TINY,
    as_json,
    class_folders,
    csv_rows,
    picture,
    refusal,
    resnet,
    save,
    stored_card,
    text_of,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import special, stats
from sklearn import metrics as reference

import resnetkit
from resnetkit.tasks import recall

RARE = "=rare"  # which a spreadsheet would run


def overlapping(root, count, first_seed):
    """Write class folders of three classes, of which the first two are often alike."""
    for seed in range(first_seed, first_seed + count):
        generator = np.random.default_rng(seed)
        for name, centre in (("common", 0.42), (RARE, 0.58)):
            fraction = float(np.clip(generator.normal(centre, 0.12), 0, 1))
            colour = np.average(COLOURS[:2], axis=0, weights=[1 - fraction, fraction])
            tint = Image.new("RGB", (40, 32), tuple(colour.astype(int).tolist()))
            texture = picture(0, 2 * seed + (name == RARE))
            save(Image.blend(tint, texture, 0.3), root / name / f"{seed}.png")
        save(picture(2, seed), root / "other" / f"{seed}.png")
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return overlapping(tmp_path_factory.mktemp("overlapping"), 40, 1000)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return overlapping(tmp_path_factory.mktemp("new"), 60, 2000)


@pytest.fixture(scope="module", params=["classify", "multilabel"])
def run(request, data, trained, tmp_path_factory):
    return resnetkit.train(
        data,
        model=trained.run,
        task=request.param,
        recall={RARE: 0.95},
        set={"heads_only": True, "twins": False},
        out=tmp_path_factory.mktemp("run"),
    )


def of_class(result, label=RARE):
    return next(score for score in result.per_class if score.label == label)


def answers_of(prediction):
    return [score.label for score in prediction.labels or ()] or [prediction.label]


def test_a_minimum_score_withholds_only_the_other_classes(run, new):
    usual = resnetkit.predict(run.run, new).predictions
    strict = resnetkit.predict(run.run, new, min_score=1).predictions
    expected = [[RARE] if RARE in answers_of(answer) else [None] for answer in usual]
    assert [answers_of(answer) for answer in strict] == expected
    assert 0 < expected.count([RARE]) < len(expected)


def test_a_run_that_goes_on_says_that_it_drops_the_threshold(run, data):
    settings = {"heads_only": True, "twins": False}
    notes = resnetkit.train(data, model=run.run, task=run.task, set=settings).notes
    assert f"threshold for '{RARE}' does not carry over" in " ".join(notes)


@given(st.integers(1, 3000), st.floats(0.3, 0.999))
def test_the_rank_is_the_highest_that_the_binomial_distribution_allows(examples, asked):
    rank = recall.rank_of_limit(examples, asked)
    assert stats.binom.cdf(rank - 1, examples, 1 - asked) <= 0.1 + 1e-9
    assert stats.binom.cdf(rank, examples, 1 - asked) > 0.1 - 1e-9


@pytest.mark.parametrize("size", [2, 5, 10, 40, 2000])
def test_the_tolerance_factor_is_that_of_the_non_central_t_distribution(size):
    exact = stats.nct.ppf(0.9, size - 1, stats.norm.ppf(0.95) * size**0.5) / size**0.5
    assert recall.tolerance_factor(size, 0.95) == pytest.approx(exact, rel=0.005)


@pytest.mark.parametrize(("groups", "copies"), [(8, 1), (30, 1), (300, 1), (30, 10), (100, 3)])
def test_the_recall_is_reached_about_nine_times_in_ten(groups, copies):
    generator = np.random.default_rng(0)
    numbers = np.arange(groups).repeat(copies)
    reached = []
    for _ in range(500):
        scores = special.expit(generator.normal(size=groups))[numbers]
        threshold = recall.threshold_for(0.95, scores, numbers)
        reached.append(stats.norm.sf(special.logit(threshold)) >= 0.95)
    assert 0.86 <= np.mean(reached) <= 0.98


def test_the_runs_figures_follow_from_its_predictions(run):
    rows = csv_rows(Path(run.run, "predictions.csv"))
    assert len(rows) == run.images
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    for score in run.per_class:
        truth = [row["label"].lstrip("'") == score.label for row in rows]
        answered = [score.label in row["predicted"].lstrip("'").split(";") for row in rows]
        scores = [float(row[f"score_{score.label}"]) for row in rows]
        assert score.auc == pytest.approx(reference.roc_auc_score(truth, scores))
        assert score.recall == pytest.approx(reference.recall_score(truth, answered))
        specificity = reference.recall_score(truth, answered, pos_label=False)
        assert score.specificity == pytest.approx(specificity)


def test_eval_and_predict_obey_the_threshold_and_reach_the_recall(run, new):
    (target,) = stored_card(run.run)["recall_targets"]
    assert (target["label"], target["recall"]) == (RARE, 0.95)
    predictions = resnetkit.predict(run.run, new).predictions
    truth = np.array([Path(answer.path).parent.name == RARE for answer in predictions])
    answered = np.array([RARE in answers_of(answer) for answer in predictions])
    scores = np.array([{s.label: s.score for s in answer.top}[RARE] for answer in predictions])
    assert answered.tolist() == (scores >= target["threshold"]).tolist()
    assert (scores[truth] >= 0.5).mean() < 0.9 <= answered[truth].mean()

    scored = of_class(resnetkit.eval(run.run, new))
    assert (scored.threshold, scored.target_recall) == (target["threshold"], 0.95)
    assert (scored.recall, scored.false_alarms) == (answered[truth].mean(), answered[~truth].sum())
    assert scored.auc == pytest.approx(reference.roc_auc_score(truth, scores), abs=1e-3)


def test_an_export_has_the_threshold(run, new):
    resnetkit.export(run.run, out="model.onnx")
    expected = resnetkit.predict(run.run, new, precision="fp32").predictions
    actual = resnetkit.predict("model.onnx", new).predictions
    assert list(map(answers_of, actual)) == list(map(answers_of, expected))


@pytest.mark.pages
def test_the_terminal_and_the_report_say_what_it_costs(run, new):
    assert any("false alarms go from" in note for note in run.notes)
    printed = resnet("eval", run.run, new, "--report", "new.html").stdout
    assert "The weakest class is 'common': the model finds" in printed
    assert f"For a recall of 0.95, '{RARE}' is answered from a score of" in printed
    assert 'alt="ROC curves"' in text_of("new.html")
    if run.task == "classify":
        assert "(reaches its threshold; best: common" in resnet("predict", run.run, new).stdout


def test_a_run_from_scratch_holds_images_out_for_it_and_resumes(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 50, "b": 50})
    class_folders(tmp_path / "data/test", {"a": 3, "b": 3}, first_seed=100)
    command = ["train", "data", "--model=cifar-resnet8", "--recipe=paper", "--steps=2", "--out=run"]
    result = as_json(*command, "--recall", "A=0.9", "--recall", "b=0.8")
    assert [score["target_recall"] for score in result["per_class"]] == [0.9, 0.8]
    assert {row["path"][:4] for row in csv_rows("run/predictions.csv")} == {"test"}
    assert as_json(*command, "--resume", "--recall=A=0.9", "--recall=b=0.8") == result
    assert "was started with recall" in refusal(*command, "--resume", "--recall", "a=0.5")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("0.95", "as CLASS=0.95"),
        ("a=95", "less than 1"),
        ("a=1", "less than 1"),
        ("z=0.9", "The classes are 'a', 'b'"),
        ("b=0.9", "needs 5 unrelated ones of 'b'"),
    ],
)
def test_a_recall_that_cannot_be_served_is_refused_before_training(tmp_path, asked, message):
    data = class_folders(tmp_path / "data", {"a": 30, "b": 4})
    options = [f"--{name}={value}" for name, value in TINY.items()]
    assert message in refusal("train", data, *options, "--recall", asked)
    assert not Path("runs").exists()
