"""With no flags, a run's score is not flattered, and its model is the one that was asked for."""

import base64
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from box_helpers import FEWEST, scenes, voc
from helpers import (
    FIXTURES,
    TINY,
    Crash,
    as_json,
    blotches,
    class_folders,
    held_out,
    picture,
    refusal,
    resnet,
    save,
    shots,
    stop_at,
    stored_card,
    text_of,
    trained_on,
)
from PIL import Image

import resnetkit
from resnetkit.config.reading import ReadOptions
from resnetkit.core.progress import Reporter
from resnetkit.tasks.classification import finetune
from resnetkit.weights import file
from resnetkit.workflows import scoring

START = "cifar-resnet20"  # packaged, and trained on none of these images
OTHER_DATA = "is not the data that this run was started on"


def products(root, count=40, first=0):
    """Four shots of each product, under a label that says nothing about its looks."""
    for product in range(first, first + count):
        for take, shot in enumerate(shots(blotches(product), 4, product)):
            save(shot, root / f"{'xy'[product % 2]}/{product}-{take}.png")
    return root


def product_of(name):
    return int(Path(name).stem.partition("-")[0])


def noisy(root, count, first_seed):
    """Write three classes whose colours are so faint that many images are in doubt."""
    for colour, name in enumerate("abc"):
        for seed in range(first_seed, first_seed + count):
            background = blotches(3 * seed + colour, 32)
            image = Image.blend(background, picture(colour, seed, (32, 32)), 0.12)
            save(image, root / f"{name}/{seed}.png")
    return root


def division(run):
    return json.loads(Path(run, "division.json").read_text())


def held_out_by_product(run):
    """Return how many images of each product, or frames of each video, a run held out."""
    return Counter(product_of(name) for name in held_out(run))


def input_size(result):
    return resnetkit.info(result.run).preprocessing.size


@pytest.mark.parametrize("folds", [None, 5])
def test_shots_of_a_product_stay_on_one_side(tmp_path, folds):
    data = products(tmp_path / "data")
    options = {"model": START, "folds": folds}
    result = resnetkit.train(data, **options, set={"heads_only": True})
    assert set(held_out_by_product(result.run).values()) == (set() if folds else {4})
    assert result.groups == result.images / 4
    assert result.interval[0] < 0.5 < result.interval[1]
    flattered = resnetkit.train(data, **options, set={"heads_only": True, "twins": False})
    assert flattered.interval[0] > 0.7


def test_frames_of_a_video_stay_on_one_side_of_a_detectors_split(tmp_path):
    frames = {}
    for video in range(10):
        for take, frame in enumerate(shots(blotches(video), 6, video)):
            frames[f"{video}-{take}"] = frame, [("gem", (10, 10, 40, 40))]
    data = voc(tmp_path / "data", {"train": frames})
    result = resnetkit.train(data, model="cifar-resnet8", steps=1, set=FEWEST)
    assert set(held_out_by_product(result.run).values()) == {6}
    assert result.groups >= 3
    assert result.cross_fitted


def test_the_users_split_stands_and_its_copies_and_groups_are_not_trained_on(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 12, "b": 12}, size=(80, 64))
    class_folders(tmp_path / "data/val", {"a": 3, "b": 3}, first_seed=100, size=(80, 64))
    shutil.copy("data/train/a/0.png", "data/val/a/copy.png")
    Image.open("data/train/b/0.png").resize((60, 48)).save("data/val/b/resized.jpg", quality=95)
    Path("data/train/a/1.png").rename("data/train/a/patient7-1.png")
    Path("data/val/a/100.png").rename("data/val/a/patient7-2.png")

    result = resnetkit.train("data", **TINY, steps=1, group=r"patient\d")
    left_out = division(result.run)["left_out"]
    assert left_out == ["train/a/0.png", "train/a/patient7-1.png", "train/b/0.png"]
    assert (result.images, len(trained_on(result.run))) == (8, 21)
    assert "the score too high" not in text_of(result.report)

    shutil.copytree("data/train/b", "data/val/b", dirs_exist_ok=True)
    assert "Every training image of 'b' is a copy" in refusal("train", "data", "--model", START)


def test_twins_across_the_users_own_split_are_named(tmp_path):
    for shot in products(tmp_path / "data/train", count=12).glob("*/*-0.png"):
        folder = tmp_path / "data/val" / shot.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shot.rename(folder / shot.name)
    for seed in range(5):
        save(blotches(900 + seed), tmp_path / f"new/x/{seed}.png")
    shutil.copytree("new", "data/val", dirs_exist_ok=True)

    result = resnetkit.train("data", model=START, set={"heads_only": True})
    on_new = resnetkit.eval(result.run, "new").top1
    note = f"On the 5 scored images with no twin in training, the model has {on_new:.1%} accuracy."
    assert note in result.notes
    lookalikes = [problem for problem in result.problems if problem.kind == "lookalike"]
    assert len(lookalikes) == 12
    for problem in lookalikes:
        twin = problem.detail.split()[-1]
        assert product_of(problem.path) == product_of(twin)
    assert "On more images like these" not in text_of(result.report)


@pytest.mark.parametrize(
    "options", [{"folds": 5}, {"steps": 4}, {"steps": 4, "set": {"validation": 0}}]
)
def test_a_few_photos_are_enough_to_calibrate(tmp_path, options):
    new = sorted(noisy(tmp_path / "new", 50, 1000).glob("*/*"))
    gaps = []
    for seed in range(3):
        few = noisy(tmp_path / f"few{seed}", 10, 10 * seed)
        run = resnetkit.train(few, model=START, **options).run
        assert stored_card(run)["temperature"] != 1
        answers = resnetkit.load(run).predict(new)
        accuracy = np.mean([answer.label == Path(answer.path).parent.name for answer in answers])
        gaps.append(np.mean([answer.score for answer in answers]) - accuracy)
    assert abs(np.mean(gaps)) < 0.1


def test_a_split_that_would_lack_small_classes_gives_way_to_folds(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 24, "b": 3, "c": 3, "d": 3})
    result = resnetkit.train(data, model=START)
    assert (result.folds, [score.images for score in result.per_class]) == (3, [24, 3, 3, 3])


def test_out_of_fold_logits_follow_a_tuning_that_shifts_and_stretches_each_head():
    generator = np.random.default_rng(0)
    logits, before = generator.normal(size=(2, 9, 2, 4))
    stretch, shift = np.array([[3], [0.5]]), generator.normal(size=(2, 4))
    moved = finetune.rescale_logits(logits, before, before * stretch + shift)
    assert moved == pytest.approx(logits * stretch + shift, abs=1e-4)


def test_thresholds_that_the_validation_images_chose_do_not_flatter_f1(tmp_path):
    """Labels are random, so fitted thresholds gain only on the images that they were fitted to."""
    labels = np.random.default_rng(0).random((440, 30)) < 0.25
    table = pd.DataFrame(labels.astype(int)).add_prefix("c")
    table.insert(0, "image", [f"{seed}.png" for seed in range(440)])
    for seed, name in enumerate(table["image"]):
        save(blotches(seed, 32), tmp_path / name)
    table[:100].to_csv("few.csv", index=False)
    table[100:].to_csv("new.csv", index=False)

    result = resnetkit.train("few.csv", **TINY, steps=2, batch_size=8)
    on_the_same = resnetkit.eval(result.run, "few.csv")
    on_new = resnetkit.eval(result.run, "new.csv")
    assert result.cross_fitted
    assert result.f1 < on_new.f1 + 0.02
    assert on_the_same.f1 > on_new.f1 + 0.1
    reported = f"the run reported {result.map:.1%} mAP, {result.f1:.1%} F1"
    assert any(reported in note for note in on_the_same.notes)


def test_predictions_are_trained_on_and_never_scored_against(photos, trained, tmp_path):
    pool = class_folders(tmp_path / "pool", {"a": 20, "b": 20, "c": 20}, 200)
    resnetkit.predict(trained.run, pool, csv="p.csv")
    printed = resnet("train", "p.csv", "--model", START, "--steps", 1, "--out", "run").stdout
    assert "no score on unseen images" in printed
    assert "%" not in printed
    assert len(trained_on("run")) == 60
    assert "delete the table's column 'score'" in refusal("eval", trained.run, "p.csv")
    assert "no image to score" in refusal("train", "p.csv", "--model", START, "--folds", 3)

    both = resnetkit.train([photos, "p.csv"], **TINY, steps=1, set={"twins": False})
    alone = resnetkit.train(photos, **TINY, steps=1, set={"twins": False})
    assert held_out(both.run) == held_out(alone.run)
    folded = resnetkit.train([photos, "p.csv"], model=START, folds=3, set={"twins": False})
    assert folded.images == 120

    predictions = Path("p.csv").read_text(encoding="utf-8-sig")
    Path("checked.csv").write_text(predictions.replace("score", "was", 1))
    assert as_json("eval", trained.run, "checked.csv")["images"] == 60


def test_predictions_are_known_in_any_table_and_as_any_split(trained, tmp_path):
    for number, name in enumerate(("first", "second")):
        class_folders(tmp_path / name, {"a": 4, "b": 4}, 200 + 10 * number)
        resnetkit.predict(trained.run, tmp_path / name, csv=f"{name}.csv")
    predicted, checked = pd.read_csv("first.csv"), pd.read_csv("second.csv")[["path", "label"]]
    reordered = predicted[["score", "label", "path"]].rename(columns=str.title)
    reordered.to_csv("reordered.csv", index=False, sep=";")
    for data in (predicted, "reordered.csv"):
        with pytest.raises(resnetkit.ResnetkitError, match="came from `predict`"):
            resnetkit.eval(trained.run, data)
    Path("data").mkdir()
    for train, val, scored in ((predicted, checked, "val"), (checked, predicted, "train")):
        train.to_csv("data/train.csv", index=False)
        val.to_csv("data/val.csv", index=False)
        assert resnetkit.train("data", **TINY, steps=1).split == scored

    shutil.copytree("second", "folders/train")
    resnetkit.predict(FIXTURES / "run-1", "first", sort="folders/val")
    assert resnetkit.train("folders", **TINY, steps=1).split == "train"
    Path("folders/val/mine.csv").write_text("image,label\na/200.png,a\nb/200.png,b\n")
    assert resnetkit.eval(trained.run, "folders/val/mine.csv").images == 2


def test_the_group_of_an_image_that_the_start_has_learnt_is_not_scored(photos, trained, tmp_path):
    class_folders(tmp_path / "data/train", {"a": 4, "b": 4, "c": 4}, 200)
    class_folders(tmp_path / "data/val", {"a": 2, "b": 2, "c": 2}, 300)
    learnt = min({"a/0.png", "a/1.png", "a/2.png"} - set(held_out(trained.run)))
    shutil.copy(photos / learnt, "data/train/a/patient1-old.png")
    Path("data/val/a/300.png").rename("data/val/a/patient1-new.png")
    assert resnetkit.train("data", model=trained.run, steps=1, group=r"patient\d").images == 5


def test_a_run_that_split_twins_is_not_compared_on_them(tmp_path):
    data = products(tmp_path / "data")
    resnetkit.train(data, **TINY, steps=1, set={"twins": False}, out="split")
    resnetkit.train(data, **TINY, steps=1, set={"twins": True}, out="grouped")
    assert set(held_out("split")) & set(held_out("grouped"))
    notes = resnetkit.report(["split", "grouped"]).notes
    assert "trained on all the images or on their groups" in notes[-1]


def test_twins_are_found_beside_named_groups(tmp_path):
    data = products(tmp_path / "data", count=12)
    for seed in range(100):
        save(blotches(500 + seed), data / f"{'xy'[seed % 2]}/video{seed % 10}_{seed}.png")
    twins = division(resnetkit.train(data, **TINY, steps=1, group=r"video\d").run)["twins"]
    assert len(twins) == 36
    assert all(product_of(name) == product_of(first) for name, first in twins.items())


@pytest.mark.parametrize("check_limit", [0, 50_000])
def test_a_run_is_measured_on_what_it_held_out_with_or_without_a_record(photos, check_limit):
    result = resnetkit.train(photos, **TINY, steps=1, set={"check_limit": check_limit})
    card = file.load(Path(result.run, "model.safetensors")).card
    _, splits = scoring.open_splits(result.run, card, photos, ReadOptions(), Reporter())
    assert splits["val"].names == held_out(result.run)
    assert resnetkit.eval(result.run, photos).problems == []


def test_a_prediction_never_replaces_a_real_label(photos):
    rows = ["path,label,score,error", f"{photos}/a/0.png,b,0.9,", f"{photos}/b/0.png,a,0.9,"]
    Path("p.csv").write_text("\n".join(rows))
    notes = resnetkit.check([photos, "p.csv"]).notes
    assert any("changes the labels of 0" in note for note in notes)


def test_a_sorted_folder_counts_as_predictions_until_it_is_corrected(trained, tmp_path):
    pool = class_folders(tmp_path / "pool", {"a": 5, "b": 5}, 200)
    resnetkit.predict(FIXTURES / "run-1", pool, sort="sorted")
    assert ".predictions.json" in refusal("eval", trained.run, "sorted")
    Path("sorted/a/200.png").rename("sorted/b/moved.png")
    assert resnetkit.eval(trained.run, "sorted").top1 == 0.9


def test_a_copied_model_file_keeps_its_training_images_out_of_the_next_validation(photos, trained):
    start = shutil.copy(Path(trained.run, "model.safetensors"), "copy.safetensors")
    child = resnetkit.train(photos, model=start, steps=1, seed=3)
    assert held_out(child.run)
    assert set(held_out(child.run)) <= set(held_out(trained.run))


def test_the_model_file_has_five_bytes_for_an_image_and_no_name_or_path(photos, trained, tmp_path):
    start = shutil.copy(Path(trained.run, "model.safetensors"), tmp_path / "start.safetensors")
    boxes = voc(tmp_path / "boxes", scenes(4, 1))
    tuned = resnetkit.train(photos, model=start, steps=1)
    taught = resnetkit.train(photos, **TINY, teacher=start, steps=1)
    detector = resnetkit.train(boxes, model=start, steps=1, set=FEWEST)
    for run in (tuned.run, taught.run, detector.run):
        assert resnetkit.info(run).origin.endswith(" start.safetensors")
        for name in ("model.safetensors", "report.html"):
            assert os.fsencode(tmp_path) not in Path(run, name).read_bytes()
    assert b".png" not in Path(tuned.run, "model.safetensors").read_bytes()
    record = base64.b64decode(stored_card(start)["trained_on"])
    assert len(record) == 5 * (120 - trained.images)


def test_a_model_keeps_its_parents_size(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 4, "b": 4}, size=(120, 100))
    parent = resnetkit.train(
        data, model="resnet18", recipe="paper", steps=1, batch_size=4, set={"size": 48}
    )
    assert input_size(resnetkit.train(data, model=parent.run, steps=1)) == 48
    assert input_size(resnetkit.train(data, model=parent.run, steps=1, set={"size": 64})) == 64

    boxes = voc(tmp_path / "boxes", scenes(4, 1))
    parent = resnetkit.train(boxes, model="cifar-resnet8", steps=1, set=FEWEST)
    assert input_size(resnetkit.train(boxes, model=parent.run, steps=1)) == FEWEST["size"]


def test_published_weights_may_lose_their_classes(tmp_path):
    data = class_folders(tmp_path / "data", {"cat": 4, "dog": 4})
    assert resnetkit.load(resnetkit.train(data, model=START, steps=1).run).classes == ["cat", "dog"]


@pytest.mark.parametrize("is_validated", [False, True])
def test_a_run_does_not_resume_on_images_that_changed_at_the_same_length(tmp_path, is_validated):
    names = [f"{seed % 2}/{seed}.bmp" for seed in range(20)]
    for seed, name in enumerate(names):
        save(picture(seed % 2, seed), tmp_path / "data" / name)
    with pytest.raises(Crash):
        resnetkit.train("data", **TINY, steps=4, out="run", progress=stop_at("network", 2))
    candidates = set(held_out("run")) if is_validated else set(names) - set(held_out("run"))
    save(picture(2, 99), Path("data", min(candidates)))
    assert OTHER_DATA in refusal("train", "data", "--out", "run", "--resume")


def test_nor_does_a_run_of_format_1(tmp_path):
    changed = min({"a/0.png", "a/1.png", "a/2.png"} - set(held_out(FIXTURES / "run-1-unfinished")))
    path = class_folders(tmp_path / "data", {"a": 15, "b": 15}) / changed
    path.write_bytes(path.read_bytes()[:-1] + b"?")  # the last checksum, which decoders do not read
    shutil.copytree(FIXTURES / "run-1-unfinished", "run")
    assert OTHER_DATA in refusal("train", "data", "--out", "run", "--resume")
