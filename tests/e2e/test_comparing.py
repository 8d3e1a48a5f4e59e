"""`report` on several runs: the same images, none trained on, and a paired test."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_helpers import scenes, voc
from helpers import (
    FIXTURES,
    TINY,
    as_json,
    class_folders,
    held_out,
    picture,
    refusal,
    save,
    shots,
    stored_card,
    text_of,
)
from safetensors.torch import load_file, save_file
from scipy import stats

import resnetkit
from resnetkit.tasks.classification.metrics import average_precision
from resnetkit.workflows import significance


@pytest.fixture(scope="module")
def confused(trained, tmp_path_factory):
    """The trained run, with its names for the classes b and c swapped."""
    run = shutil.copytree(trained.run, tmp_path_factory.mktemp("runs") / "confused")
    path = run / "model.safetensors"
    header = json.dumps({"format": 6, "card": stored_card(run) | {"classes": ["a", "c", "b"]}})
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"resnetkit": header})
    return run


def recalls(evaluation):
    return {score.label: score.recall for score in evaluation.per_class if score.images}


def test_the_verdict_is_mcnemars_and_counts_groups(trained, confused, tmp_path):
    for seed in range(14):
        colour = 1 if seed < 12 else 2  # the confused run is right about the last two
        save(picture(colour, 500 + seed), tmp_path / f"new/b/video{seed // 4}_{seed}.png")
    class_folders(tmp_path / "new", {"a": 5, "b": None, "c": None, "unknown": 2}, first_seed=500)

    result = as_json("report", confused, trained.run, "--data", "new")
    verdict = result["verdict"]
    assert result["better"] == trained.run
    assert [evaluation["top1"] for evaluation in result["evaluations"]] == [7 / 19, 17 / 19]
    assert result["p_value"] == pytest.approx(stats.binomtest(12, 14).pvalue, abs=0.002)
    assert verdict.startswith(
        f"{trained.run} is better than {confused}: 89.5% accuracy against 36.8%"
    )
    for run in (trained.run, confused):
        verdict = verdict.replace(str(run), Path(run).name)  # the page shows no absolute path
    assert verdict in text_of(result["out"])
    assert "No run knows 'unknown'" in result["notes"][-1]

    grouped = as_json("report", confused, trained.run, "--data", "new", "--group", r"video\d")
    assert grouped["better"] is None
    assert "too close to call" in grouped["verdict"]
    # The groups differ by 4, 4, 4 and -2 images. Four of their 16 signs give a sum of 10 or more.
    assert grouped["p_value"] == pytest.approx(4 / 16, abs=0.005)

    tied = resnetkit.report([confused, trained.run, trained.run], data="new")
    assert (tied.better, tied.p_value) == (None, 1)


def test_images_that_any_run_trained_on_are_left_out(photos, trained, confused):
    assert as_json("report", trained.run, confused)["evaluations"][0]["images"] == trained.images
    other = resnetkit.train(photos, **TINY, steps=1, batch_size=4, seed=1)
    shared = set(held_out(trained.run)) & set(held_out(other.run))
    for data in (None, shutil.copytree(photos, "copy")):
        result = resnetkit.report([trained.run, other.run], data=data)
        assert [evaluation.images for evaluation in result.evaluations] == [len(shared)] * 2
        assert any(note.startswith("Left out") for note in result.notes)
    for name in shared:
        Path("copy", name).unlink()
    assert "trained on all" in refusal("report", trained.run, other.run, "--data", "copy")


def test_a_run_that_kept_no_hashes_is_checked_by_name_or_doubted(photos, trained, tmp_path):
    other = resnetkit.train(photos, **TINY, steps=1, batch_size=4, set={"check_limit": 0})
    runs = [other.run, trained.run]
    shared = set(held_out(trained.run)) & set(held_out(other.run))
    assert resnetkit.report(runs, data=photos).evaluations[0].images == len(shared)
    new = class_folders(tmp_path / "new", {"a": 2, "b": 2}, 500)
    verdict = resnetkit.report(runs, data=new).verdict
    assert verdict.endswith(f"It cannot be told whether '{other.run}' trained on these images.")


def test_runs_whose_data_differs_or_has_gone(photos, trained):
    grown = class_folders(shutil.copytree(photos, Path("grown")), {"a": 30}, first_seed=500)
    options = {**TINY, "steps": 1, "batch_size": 4, "set": {"twins": False}}
    first = resnetkit.train(photos, **options)
    second = resnetkit.train(grown, **options)
    assert second.images > first.images
    assert resnetkit.report([first.run, second.run]).evaluations[0].images == first.images

    shutil.rmtree(grown)
    result = as_json("report", trained.run, second.run)
    assert result["verdict"] is None
    assert "There is no verdict" in result["notes"][-1]
    assert "not scored on the same images" in text_of(result["out"])


def test_a_table_of_corrections_may_lie_in_the_earlier_runs_folder(tmp_path):
    class_folders(tmp_path / "data", {"a": 10, "b": 10})
    before = resnetkit.train("data", **TINY, steps=1, batch_size=4)
    training_image = min({"a/0.png", "a/1.png"} - set(held_out(before.run)))
    Path("data/labels.csv").write_text(f"image,label\n{training_image},new")
    after = resnetkit.train(["data", "data/labels.csv"], **TINY, steps=1, batch_size=4)
    assert resnetkit.report([before.run, after.run]).evaluations[0].images == before.images


def test_a_class_that_a_run_lacks_counts_against_it_and_a_new_one_is_shown(trained, tmp_path):
    data = class_folders(tmp_path / "new", {"a": 30, "b": None, "c": None, "d": 30}, first_seed=300)
    message = refusal("train", data, "--model", trained.run)
    for part in ("'b', 'c'", "EARLIER_DATA NEW_DATA", "forget_classes=true"):
        assert part in message
    forgetful = resnetkit.train(data, model=trained.run, steps=1, set={"forget_classes": True}).run
    for runs in ([trained.run, forgetful], [forgetful, trained.run]):
        result = resnetkit.report(runs)
        evaluations = dict(zip(runs, result.evaluations, strict=True))
        assert recalls(evaluations[trained.run]) == {"a": 1, "b": 1, "c": 1, "d": 0}
        assert recalls(evaluations[forgetful]) == {"a": 1, "b": 0, "c": 0, "d": 1}
        assert f"{forgetful} lacks 'b', 'c', which counts against it" in result.verdict
        assert f"{trained.run} lacks 'd', which counts against it" in result.verdict
        assert result.better != forgetful


def test_a_run_cannot_win_on_images_that_lack_the_classes_it_forgot(trained, confused, tmp_path):
    two_classes = class_folders(tmp_path / "ab", {"a": 8, "b": 8}, 300)
    fewer = resnetkit.train(two_classes, model=trained.run, steps=1, set={"forget_classes": True})
    new = class_folders(tmp_path / "new", {"a": 4, "b": 12}, 400)
    result = resnetkit.report([confused, fewer.run], data=new)
    assert result.evaluations[0].top1 < result.evaluations[1].top1 == 1
    assert result.p_value < 0.01
    assert result.better is None
    assert "lacks 'c'" in result.verdict


def test_twins_count_once_in_a_verdict_and_in_an_interval(trained, confused, tmp_path):
    for product, label in enumerate(["b"] * 3 + ["a"] * 9):
        original = picture("ab".index(label), 640 + product, (96, 96))
        for take, image in enumerate(shots(original, 4)):
            save(image, tmp_path / f"new/{label}/{product}-{take}.png")
    result = resnetkit.report([confused, trained.run], data="new")
    assert (result.better, result.p_value) == (None, pytest.approx(2 / 2**3, abs=0.01))
    wilson = stats.binomtest(12, 12).proportion_ci(method="wilson")
    assert resnetkit.eval(trained.run, "new").interval == pytest.approx(tuple(wilson))


def test_detectors_are_compared_by_map(tmp_path):
    data = voc(tmp_path / "boxes", scenes(4, 12))
    unchanged = {"model": FIXTURES / "detector-3.safetensors", "steps": 1, "lr": 1e-9}
    resnetkit.train(data, **unchanged, set={"size": 64}, out="good")
    resnetkit.train(data, model="cifar-resnet8", steps=1, set={"size": 32}, out="bad")
    result = resnetkit.report(["bad", "good"])
    assert (result.better, result.evaluations[1].map) == ("good", resnetkit.eval("good", data).map)

    resnetkit.train(data, **unchanged, set={"size": 64, "classes": "blob"}, out="blobs")
    per_class = resnetkit.report(["blobs", "good"]).evaluations[0].per_class
    ap50 = {score.label: score.ap50 for score in per_class}
    assert ap50["gem"] == 0 < ap50["blob"]
    assert "no score in common" in refusal("report", "good", FIXTURES / "run-1", "--data", data)


def test_the_p_value_is_that_of_scipys_permutation_test():
    differences = np.random.default_rng(0).normal(0.6, 1, 12)
    expected = stats.permutation_test((differences,), np.sum, permutation_type="samples").pvalue
    assert significance.p_value(differences) == pytest.approx(expected, abs=0.003)


def test_equally_good_rankers_are_rarely_told_apart_and_a_better_one_usually_is(monkeypatch):
    monkeypatch.setattr(significance, "DRAWS", 1000)
    monkeypatch.setattr(significance, "DRAWS_AT_ONCE", 1000)
    generator = np.random.default_rng(0)
    groups = np.arange(240) // 4

    def parts_of_a_ranker(truth, skill):
        scores = 1 / (1 + np.exp(-skill * truth - generator.normal(size=60)[groups]))
        parts = significance.parts_by_jackknife(
            lambda mask: average_precision(scores[mask], truth[mask]), groups
        )
        assert parts.sum() == pytest.approx(average_precision(scores, truth))
        return parts

    def told_apart(gain):
        truth = generator.random(60)[groups] < 0.4
        differences = parts_of_a_ranker(truth, 1 + gain) - parts_of_a_ranker(truth, 1)
        return significance.p_value(differences) < significance.LEVEL

    assert np.mean([told_apart(0) for _ in range(200)]) < 0.08
    assert np.mean([told_apart(2.5) for _ in range(30)]) > 0.7
