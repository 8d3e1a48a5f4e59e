"""The default recipe for photos, and using what it trains."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    COLOURS,
    as_json,
    class_folders,
    csv_rows,
    held_out,
    picture,
    refusal,
    resnet,
    save,
    text_of,
    weights,
)
from PIL import Image

import resnetkit
from resnetkit.api.demo import SAMPLE


def tune(data, start, set=None, **options):
    """Fine-tune the run `start` for a few steps, on any classes."""
    settings = {"forget_classes": True, **(set or {})}
    return resnetkit.train(data, model=start.run, steps=4, set=settings, **options)


@pytest.mark.hub
def test_no_flags(photos):
    result = as_json("train", photos)
    assert result["recipe"] == "finetune"
    assert result["split"] == "val"
    assert result["images"] == len(held_out(result["run"]))
    assert result["top1"] == max(result["stages"].values()) > 0.9
    assert any("Chose the weights" in note for note in result["notes"])
    assert any("should take about" in note for note in result["notes"])
    assert as_json("eval", result["run"], photos)["confusion"] == result["confusion"]


def labels_of(predictions):
    return [prediction.label for prediction in predictions]


@pytest.mark.hub
def test_photos_start_from_clip(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 8, "b": 8}, size=(90, 70))
    result = resnetkit.train(data, steps=1, batch_size=4)
    assert (result.architecture, result.top1) == ("resnet50_clip", 1)
    model = resnetkit.load(result.run)
    assert labels_of(model.predict([picture(1, 99), picture(0, 99)])) == ["b", "a"]


@pytest.mark.hub
def test_a_class_that_shows_at_one_edge_is_learnt(tmp_path):
    for name, colour in zip("ab", COLOURS, strict=False):
        for seed in range(25):
            image = picture(4, seed + 100 * ord(name), (600, 100))
            image.paste(colour, (0, 0, 60, 100))
            save(image, tmp_path / ("data" if seed < 15 else "new") / name / f"{seed}.png")
    result = resnetkit.train("data", model="resnet18", steps=2)
    on_new_images = resnetkit.eval(result.run, "new")
    assert (on_new_images.images, on_new_images.top1) == (20, 1)
    assert resnetkit.info(result.run).preprocessing.resize == "squash"


def test_the_better_stage_is_kept(photos, trained):
    result = tune(photos, trained, lr=1)
    assert result.stages["network"] < result.stages["head"]
    assert result.stage == "head"
    assert result.top1 == result.stages["head"] == resnetkit.eval(result.run, photos).top1


@pytest.mark.parametrize(
    ("options", "setting", "cause"),
    [
        (["--model", "cifar-resnet20"], "size=64", "mean image"),
        (["--model", "cifar-resnet20"], "test_size=64", "mean image"),
        (["--recipe", "fast"], "augment=crop", "augment=shift"),
    ],
)
def test_a_refused_setting_leaves_the_folder_free(photos, options, setting, cause):
    arguments = ["train", photos, *options, "--steps", 1, "--batch-size", 4, "--out", "run"]
    assert cause in refusal(*arguments, "--set", setting)
    assert as_json(*arguments)["steps"] == 1


def test_a_student_is_not_validated_on_what_its_teacher_learnt_even_in_memory():
    options = {"model": "cifar-resnet8", "steps": 1, "batch_size": 4, "set": {"validation": 0.05}}
    first = resnetkit.train(SAMPLE, recipe="paper", **options)
    teacher = shutil.copy(Path(first.run, "model.safetensors"), "teacher.safetensors")
    second = resnetkit.train(SAMPLE, teacher=teacher, seed=1, **options)
    assert held_out(second.run)
    assert set(held_out(second.run)) <= set(held_out(first.run))


def test_going_on_with_a_new_class(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"a": None, "b": 20, "c": 20, "new": 20})
    model = resnetkit.load(tune(data, trained).run)
    assert model.classes == ["b", "c", "new"]
    assert labels_of(model.predict([picture(3, 99), np.asarray(picture(1, 99))])) == ["new", "b"]


def test_going_on_validates_on_what_the_first_run_did_not_train_on(photos, trained):
    result = tune(shutil.copytree(photos, "moved"), trained, seed=5)
    assert set(held_out(result.run)) <= set(held_out(trained.run))
    assert result.problems == []
    for before, after in zip(trained.per_class, result.per_class, strict=True):
        assert after.images >= min(8, before.images)

    for name in held_out(trained.run):
        Path("moved", name).unlink()
    result = tune("moved", trained)
    assert (result.split, result.images, result.top1) == ("train", 0, None)
    assert "No score on unseen images" in text_of(result.report)
    assert "no score" in text_of(resnetkit.report([result.run, result.run]).out)


@pytest.mark.parametrize("is_copied", [False, True])
def test_eval_leaves_out_the_images_that_were_trained_on(photos, trained, is_copied):
    model = trained.run
    if is_copied:
        model = shutil.copy(Path(trained.run, "model.safetensors"), "copy.safetensors")
    class_folders(shutil.copytree(photos, Path("grown")), {"a": 5}, first_seed=500)
    learnt = 120 - trained.images
    result = as_json("eval", model, "grown", "--report", "page.html")
    assert (result["split"], result["images"]) == ("all", trained.images + 5)
    assert [problem["kind"] for problem in result["problems"]] == ["trained-on"] * learnt
    assert as_json("eval", model, "grown", "--split", "train")["images"] == learnt


def test_eval_says_when_validation_images_have_gone(trained, tmp_path):
    run = tune(class_folders(tmp_path / "data", {"a": 10, "b": 10}, first_seed=100), trained).run
    Path("data", held_out(run)[0]).unlink()
    result = resnetkit.eval(run, "data")
    assert result.images == len(held_out(run)) - 1
    assert any("1 of the run's validation images" in note for note in result.notes)


def test_predict_names_the_files_that_it_skips(trained, tmp_path):
    save(picture(0, 0), tmp_path / "new/one.avif")
    save(picture(0, 0), tmp_path / "new/bare", format="JPEG")
    result = resnetkit.predict(trained.run, "new")
    assert [answer.label for answer in result.predictions] == ["a"]
    assert "skipped: 'bare'" in result.notes[0]
    assert "The model comes first" in refusal("predict", "new/one.avif", trained.run)
    for in_memory in (picture(0, 0), [picture(0, 0)], np.asarray(picture(0, 0))):
        with pytest.raises(resnetkit.ResnetkitError, match="images in memory"):
            resnetkit.predict(trained.run, in_memory)


def test_classes_of_50_2_and_1_all_reach_training(trained, tmp_path):
    result = tune(class_folders(tmp_path / "data", {"many": 50, "two": 2, "one": 1}), trained)
    assert resnetkit.load(result.run).classes == ["many", "one", "two"]
    assert {name.split("/")[0] for name in held_out(result.run)} == {"many"}
    assert '<p id="absent">one, two</p>' in text_of(result.report)


def test_unreadable_files_are_left_out_before_the_first_step(photos, trained):
    shutil.copytree(photos, "data")
    Path("data/a/empty.jpg").touch()
    events = []
    result = tune("data", trained, progress=events.append)
    first_step = [event.stage for event in events].index("head")
    assert any("a/empty.jpg" in event.text for event in events[:first_step])
    assert result.confusion == tune(photos, trained).confusion


def test_swapped_labels_head_the_list_of_likely_errors(trained, tmp_path):
    class_folders(tmp_path / "data/train", {"a": 40, "b": 40, "c": 40})
    class_folders(tmp_path / "data/val", {"a": 2, "b": 2, "c": 2}, first_seed=100)
    Path("data/train/a/0.png").rename("data/train/b/x.png")
    Path("data/train/c/0.png").rename("data/train/a/y.png")
    printed = resnet("train", "data", "--model", trained.run, "--steps", 4, "--out", "run").stdout
    result = resnetkit.train("data", out="run", resume=True)
    assert result.estimated_label_errors == 2
    assert "about 2 training images" in printed
    assert "An estimated <b>2</b> of the training images" in text_of(result.report)
    listed = {(error.path, error.predicted) for error in result.label_errors}
    assert listed == {("train/b/x.png", "a"), ("train/a/y.png", "c")}


def test_classes_match_by_name(trained, tmp_path):
    fewer = class_folders(tmp_path / "fewer", {"a": None, "b": 3, "c": 3}, 100)
    result = resnetkit.eval(trained.run, fewer)
    assert (result.split, result.top1) == ("all", 1)

    more = class_folders(tmp_path / "more", {"a": None, "B": 3, "c": 3, "d": 2}, 100)
    result = as_json("eval", trained.run, more)
    assert (result["images"], result["top1"], result["unknown_classes"]) == (6, 1, {"d": 2})

    others = class_folders(tmp_path / "others", {"x": 1, "y": 1}, 100)
    assert "match by name" in refusal("eval", trained.run, others)

    numbers = tune(class_folders(tmp_path / "numbers", {"1": 10, "2": 10, "10": 10}), trained)
    two_numbers = class_folders(tmp_path / "two", {"1": None, "2": 2, "10": 2}, 100)
    assert resnetkit.eval(numbers.run, two_numbers).top1 == 1


def test_every_command_works_with_two_classes_named_like_code(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"=1+1": 10, "@b": 10})
    run = as_json("train", data, "--model", trained.run, "--steps", 2)["run"]
    scored = as_json("eval", run, data, "--report", "page.html")
    cells = [(cell["label"], cell["predicted"]) for cell in scored["confusion"]]
    assert cells == [("=1+1", "=1+1"), ("@b", "@b")]
    assert as_json("info", run)["classes"] == as_json("check", data)["classes"] == ["=1+1", "@b"]
    assert Path(as_json("report", run)["out"]).is_file()

    first, *_ = as_json("predict", run, data, "--csv", "labels.csv", "--maps", "maps")
    assert (first["label"], len(first["top"])) == ("=1+1", 2)
    assert {row["label"] for row in csv_rows("labels.csv")} == {"'=1+1", "'@b"}
    with Image.open(first["activation_map"]) as activation_map:
        assert activation_map.size == (320, 320)
    assert "never overwritten" in refusal("predict", run, data, "--csv", "labels.csv")


def test_no_label_under_the_minimum_score(trained, tmp_path):
    photo = save(Image.blend(picture(0, 0), picture(1, 0), 0.5), tmp_path / "between.png")
    (plain,) = as_json("predict", trained.run, photo)
    (over,) = as_json("predict", trained.run, photo, "--min-score", plain["score"] - 1e-6)
    (under,) = as_json("predict", trained.run, photo, "--min-score", plain["score"] + 1e-6)
    assert over["label"] == plain["top"][0]["label"]
    assert (under["label"], under["top"]) == (None, plain["top"])


def test_several_labels_an_image(trained, tmp_path):
    rows = ["image,labels"]
    for seed in range(120):
        left, right = seed % 3, seed // 3 % 3
        image = picture(left, seed)
        image.paste(picture(right, 1000 + seed, (20, 32)), (20, 0))
        save(image, tmp_path / f"{seed}.png")
        rows.append(f"{seed}.png,{'abc'[left]}|{'abc'[right]}")
    Path("labels.csv").write_text("\n".join(rows))
    result = as_json(
        "train", "labels.csv", "--model", trained.run, "--label-separator", "|", "--steps", 4
    )
    assert result["top1"] is None
    assert min(result["map"], result["f1"]) > 0.9
    assert len({score["threshold"] for score in result["per_class"]}) == 3
    assert as_json("eval", result["run"], "labels.csv")["map"] == pytest.approx(result["map"])
    (answer,) = as_json("predict", result["run"], "1.png")
    assert {entry["label"] for entry in answer["labels"]} == {"a", "b"}


@pytest.mark.parametrize(
    ("count", "settings", "split"), [(20, {"validation": 0}, "train"), (3, {}, "folds")]
)
def test_with_no_validation_split_the_tuned_network_is_kept(
    trained, tmp_path, count, settings, split
):
    data = class_folders(tmp_path / "data", {"a": count, "b": count}, first_seed=100)
    result = tune(data, trained, set=settings)
    assert (result.split, result.stage) == (split, "network")
    tuned_layer = "stages.conv4.0.layers.0.conv.weight"
    assert weights(result.run)[tuned_layer] != weights(trained.run)[tuned_layer]


def test_with_no_validation_split_a_tuning_that_diverged_is_not_kept(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"a": 20, "b": 20}, 100)
    result = tune(data, trained, lr=1, set={"validation": 0})
    assert (result.stage, result.top1) == ("head", 1)
    assert any("so the frozen one is kept" in note for note in result.notes)


def test_a_score_on_training_images_is_never_the_headline(photos, trained):
    options = ["--model", trained.run, "--steps", 1, "--set", "validation=0", "--out", "run"]
    printed = resnet("train", photos, *options).stdout
    assert "no score on unseen images" in printed
    assert "Top-1 accuracy" not in printed
    assert '<p class="headline">No score on unseen images' in text_of("run/report.html")


def test_images_may_be_bytes_files_or_tensors(trained, tmp_path):
    path = save(picture(1, 500), tmp_path / "photo.png")
    model = resnetkit.load(trained.run)
    (expected,) = model.predict(path)
    channels_last = torch.from_numpy(np.array(Image.open(path)))
    channels_first = channels_last.permute(2, 0, 1)
    with path.open("rb") as file:
        for image in (path.read_bytes(), file, channels_last, channels_first, channels_first[None]):
            assert [answer.top for answer in model.predict(image)] == [expected.top]
    with pytest.raises(resnetkit.ResnetkitError, match="not int"):
        model.predict(7)
