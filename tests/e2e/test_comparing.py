"""`report` on several runs: the same images, none trained on, and a paired test."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from box_helpers import scenes, voc
from helpers import FIXTURES, TINY, as_json, class_folders, held_out, picture, refusal, save, shots
from scipy import stats

import resnetkit
from resnetkit.tasks.classification.metrics import average_precision
from resnetkit.weights import file
from resnetkit.workflows import significance


@pytest.fixture(scope="module")
def confused(trained, tmp_path_factory):
    """The trained run, with its names for the classes b and c swapped."""
    run = shutil.copytree(trained.run, tmp_path_factory.mktemp("runs") / "confused")
    model = file.load(run / "model.safetensors")
    file.save(
        replace(model, card=model.card.changed(classes=("a", "c", "b"))), run / "model.safetensors"
    )
    return run


def test_the_verdict_is_mcnemars_and_counts_groups(trained, confused, tmp_path):
    for seed in range(14):  # the last two are labelled as the confused run answers
        save(
            picture(1 if seed < 12 else 2, 500 + seed),
            tmp_path / f"new/b/video{seed // 4}_{seed}.png",
        )
    class_folders(tmp_path / "new", {"a": 5, "b": None, "c": None, "unknown": 2}, first_seed=500)
    result = as_json("report", confused, trained.run, "--data", "new")
    assert (result["better"], [one["top1"] for one in result["evaluations"]]) == (
        trained.run,
        [7 / 19, 17 / 19],
    )
    assert result["p_value"] == pytest.approx(stats.binomtest(12, 14).pvalue, abs=0.002)
    assert result["verdict"].startswith(
        f"{trained.run} is better than {confused}: 89.5% accuracy against 36.8%"
    )
    shown = (
        result["verdict"]
        .replace(trained.run, Path(trained.run).name)
        .replace(str(confused), "confused")
    )
    assert shown in Path(result["out"]).read_text(encoding="utf-8")
    assert "No run knows 'unknown'" in result["notes"][-1]
    grouped = as_json("report", confused, trained.run, "--data", "new", "--group", r"video\d")
    assert (grouped["better"], "too close to call" in grouped["verdict"]) == (None, True)
    assert grouped["p_value"] == pytest.approx(
        4 / 16, abs=0.005
    )  # the sums of 4, 4, 4 and 2 that reach 10
    tied = resnetkit.report([confused, trained.run, trained.run], data="new")
    assert (tied.better, tied.p_value) == (None, 1)


def test_images_that_any_run_trained_on_are_left_out(photos, trained, confused):
    assert as_json("report", trained.run, confused)["evaluations"][0]["images"] == trained.images
    other = resnetkit.train(photos, **TINY, steps=1, batch_size=4, seed=1)
    shared = set(held_out(trained.run)) & set(held_out(other.run))
    for data in (None, shutil.copytree(photos, "copy")):
        result = resnetkit.report([trained.run, other.run], data=data)
        assert [one.images for one in result.evaluations] == [len(shared)] * 2
        assert any(note.startswith("Left out") for note in result.notes)
    for name in shared:
        Path("copy", name).unlink()
    assert "trained on all" in refusal("report", trained.run, other.run, "--data", "copy")


def test_a_run_that_kept_no_hashes_is_checked_by_name_or_doubted(photos, trained, tmp_path):
    other = resnetkit.train(photos, **TINY, steps=1, batch_size=4, set={"check_limit": 0})
    result = resnetkit.report([other.run, trained.run], data=photos)
    assert result.evaluations[0].images == len(
        set(held_out(trained.run)) & set(held_out(other.run))
    )
    result = resnetkit.report(
        [other.run, trained.run], data=class_folders(tmp_path / "new", {"a": 2, "b": 2}, 500)
    )
    assert result.verdict.endswith(
        f"It cannot be told whether '{other.run}' trained on these images."
    )


def test_runs_whose_data_differs_or_has_gone(photos, trained):
    data = class_folders(shutil.copytree(photos, Path("grown")), {"a": 30}, first_seed=500)
    first, other = (
        resnetkit.train(own, **TINY, steps=1, batch_size=4, set={"twins": False})
        for own in (photos, data)
    )
    assert (
        other.images
        > first.images
        == resnetkit.report([first.run, other.run]).evaluations[0].images
    )
    shutil.rmtree(data)
    result = as_json("report", trained.run, other.run)
    assert (result["verdict"], "There is no verdict" in result["notes"][-1]) == (None, True)
    assert "not scored on the same images" in Path(result["out"]).read_text(encoding="utf-8")


def test_a_table_of_corrections_may_lie_in_the_earlier_runs_folder(tmp_path):
    class_folders(tmp_path / "data", {"a": 10, "b": 10})
    before = resnetkit.train("data", **TINY, steps=1, batch_size=4)
    Path("data/labels.csv").write_text(
        f"image,label\n{min({'a/0.png', 'a/1.png'} - {*held_out(before.run)})},new"
    )
    after = resnetkit.train(["data", "data/labels.csv"], **TINY, steps=1, batch_size=4)
    assert resnetkit.report([before.run, after.run]).evaluations[0].images == before.images


def test_a_class_that_a_run_lacks_counts_against_it_and_a_new_one_is_shown(trained, tmp_path):
    data = class_folders(tmp_path / "new", {"a": 30, "b": None, "c": None, "d": 30}, first_seed=300)
    assert "'b', 'c'" in (refused := refusal("train", data, "--model", trained.run))
    assert "EARLIER_DATA NEW_DATA" in refused and "forget_classes=true" in refused
    forgetful = resnetkit.train(data, model=trained.run, steps=1, set={"forget_classes": True}).run
    for runs in ([trained.run, forgetful], [forgetful, trained.run]):
        result = resnetkit.report(runs)
        old, new = result.evaluations if runs[0] == trained.run else reversed(result.evaluations)
        recalls = [
            {score.label: score.recall for score in one.per_class if score.images}
            for one in (old, new)
        ]
        assert recalls == [{"a": 1, "b": 1, "c": 1, "d": 0}, {"a": 1, "b": 0, "c": 0, "d": 1}]
        assert f"{forgetful} lacks 'b', 'c', which counts against it" in result.verdict
        assert f"{trained.run} lacks 'd', which counts against it" in result.verdict
        assert result.better != forgetful


def test_a_run_cannot_win_on_images_that_lack_the_classes_it_forgot(trained, confused, tmp_path):
    settings = {"forget_classes": True}
    fewer = resnetkit.train(
        class_folders(tmp_path / "ab", {"a": 8, "b": 8}, 300),
        model=trained.run,
        steps=1,
        set=settings,
    )
    result = resnetkit.report(
        [confused, fewer.run], data=class_folders(tmp_path / "new", {"a": 4, "b": 12}, 400)
    )
    assert result.evaluations[1].top1 == 1 > result.evaluations[0].top1 and result.p_value < 0.01
    assert (result.better, "lacks 'c'" in result.verdict) == (None, True)


def test_twins_count_once_in_a_verdict_and_in_an_interval(trained, confused, tmp_path):
    for product in range(12):
        for take, image in enumerate(shots(picture(int(product < 3), 640 + product, (96, 96)), 4)):
            save(image, tmp_path / f"new/{'ab'[product < 3]}/{product}-{take}.png")
    result = resnetkit.report([confused, trained.run], data="new")
    assert (result.better, result.p_value) == (None, pytest.approx(2 / 2**3, abs=0.01))
    assert resnetkit.eval(trained.run, "new").interval == pytest.approx(
        tuple(stats.binomtest(12, 12).proportion_ci(method="wilson"))
    )


def test_detectors_are_compared_by_map(tmp_path):
    data, start = voc(tmp_path / "boxes", scenes(4, 12)), FIXTURES / "detector-3.safetensors"
    resnetkit.train(data, model=start, steps=1, lr=1e-9, set={"size": 64}, out="good")
    resnetkit.train(data, model="cifar-resnet8", steps=1, set={"size": 32}, out="bad")
    result = resnetkit.report(["bad", "good"])
    assert (result.better, result.evaluations[1].map) == ("good", resnetkit.eval("good", data).map)
    blobs = resnetkit.train(
        data, model=start, steps=1, lr=1e-9, set={"size": 64, "classes": "blob"}
    ).run
    by_class = {
        score.label: score.ap50
        for score in resnetkit.report([blobs, "good"]).evaluations[0].per_class
    }
    assert by_class["gem"] == 0 < by_class["blob"]
    assert "no score in common" in refusal("report", "good", FIXTURES / "run-1", "--data", data)


def test_the_p_value_is_that_of_scipys_permutation_test():
    differences = np.random.default_rng(0).normal(0.6, 1, 12)
    expected = stats.permutation_test((differences,), np.sum, permutation_type="samples").pvalue
    assert significance.p_value(differences) == pytest.approx(expected, abs=0.003)


def test_equally_good_rankers_are_rarely_told_apart_and_a_better_one_usually_is(monkeypatch):
    monkeypatch.setattr(significance, "DRAWS", 1000)
    monkeypatch.setattr(significance, "DRAWS_AT_ONCE", 1000)
    generator, groups = np.random.default_rng(0), np.arange(240) // 4

    def told_apart(gain):
        truth = generator.random(60)[groups] < 0.4

        def parts(skill):
            scores = 1 / (1 + np.exp(-skill * truth - generator.normal(size=60)[groups]))
            own = significance.parts_by_jackknife(
                lambda keep: average_precision(scores[keep], truth[keep]), groups
            )
            assert own.sum() == pytest.approx(average_precision(scores, truth))
            return own

        return significance.p_value(parts(1 + gain) - parts(1)) < significance.LEVEL

    assert np.mean([told_apart(0) for _ in range(200)]) < 0.08
    assert np.mean([told_apart(2.5) for _ in range(30)]) > 0.7
