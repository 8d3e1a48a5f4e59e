"""Groups, splits that follow content, and cross-validation, through the commands."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from box_helpers import scene
from container_helpers import write_parquet
from helpers import (
    TINY,
    Crash,
    as_json,
    class_folders,
    held_out,
    picture,
    read,
    refusal,
    resnet,
    save,
    stop_at,
    text_of,
    trained_on,
    weights,
)
from PIL import ImageEnhance
from scipy import stats

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data import groups
from resnetkit.data.opening import open_dataset

PRODUCT = r"p\d+"


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    """Three shots of each of 30 products, whose labels say nothing about their looks."""
    root = tmp_path_factory.mktemp("products")
    for number, shot in itertools.product(range(30), range(3)):
        image = ImageEnhance.Brightness(picture(number // 2, 200 + number)).enhance(1 + 0.03 * shot)
        image = image.rotate(4 * shot, fillcolor=image.getpixel((0, 0)))
        save(image, root / f"{'xy'[number % 2]}/p{number}_{shot}.png")
    return root


def product_of(name):
    return Path(name).name.split("_")[0]


def groups_in(data):
    return groups.by_image(open_dataset(data, Reporter()))


def wilson(fraction, count):
    """Return Wilson's 95% interval, as the roots of the equation that defines it."""
    spread = stats.norm.ppf(0.975) ** 2 / count
    return sorted(np.roots([1 + spread, -2 * fraction - spread, fraction**2]))


def test_groups_stay_on_one_side_and_the_interval_counts_them(products, trained):
    result = as_json(
        "train", products, "--model", trained.run, "--steps", 1, "--group", PRODUCT, "--out", "run"
    )
    count = len(set(map(product_of, held_out("run"))))
    assert (result["groups"], result["images"]) == (count, 3 * count)
    assert f"in {count} groups" in text_of("run/report.html")
    for scored in (result, as_json("eval", "run", products)):
        assert scored["interval"] == pytest.approx(wilson(scored["top1"], count), abs=1e-5)

    shutil.copytree(products, "more")
    first_shots = {f"x/p{number}_0.png" for number in range(0, 30, 2)}
    learnt_shot = min(first_shots - set(held_out("run")))
    save(picture(0, 777), Path("more", f"{learnt_shot}.png"))  # a new image of that product
    problems = resnetkit.eval("run", "more").problems
    assert any("trained on its group" in problem.detail for problem in problems)


def test_evals_interval_is_wilsons_of_the_groups(trained, tmp_path):
    rows = ["image,label,Group ID"]
    for number in range(40):
        group = number // 4
        label = group % 3
        colour = (label + 1) % 3 if group < 3 else label  # the model is wrong on three whole groups
        save(picture(colour, 500 + number), tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{'abc'[label]},{group}")
    Path("labels.csv").write_text("\n".join(rows))
    result = as_json("eval", trained.run, "labels.csv")
    assert (result["top1"], result["groups"], result["problems"]) == (0.7, 10, [])
    expected = stats.binomtest(7, 10).proportion_ci(method="wilson")
    assert result["interval"] == pytest.approx(expected, abs=1e-6)


def test_check_reports_a_group_in_two_splits(tmp_path):
    names = ["train/a/p1_0", "train/a/p1_1", "train/b/p2/x", "val/a/p1_2", "val/b/p3_0", "val/b/y"]
    for seed, name in enumerate(names):
        save(picture(0, seed), tmp_path / f"data/{name}.png")
    result = as_json("check", "data", "--group", r"p(\d)")
    (leak,) = [problem for problem in result["problems"] if problem["kind"] == "leak"]
    assert leak["path"] == "val/a/p1_2.png"
    assert leak["detail"] == "its group '1' has 2 images in train and 1 image in val"
    assert (result["groups"], as_json("check", "data")["groups"]) == (4, None)
    assert "misses 1 image" in result["notes"][-2]
    assert result["notes"][-1] == "The largest group is '1', with 3 images."
    assert "keep nothing together" in resnetkit.check("data", group=".+").notes[-1]
    assert "matches no image" in refusal("check", "data", "--group", "patient")
    assert "regular expression" in refusal("train", "data", "--group", "(")


def test_a_column_gives_groups_unless_it_holds_the_labels(tmp_path):
    files = [save(picture(0, seed), tmp_path / f"{seed}.png") for seed in range(3)]
    Path("t.csv").write_text("image,group,kind\n0.png,x,a\n1.png,,b\n2.png,x,b\n")
    assert groups_in("t.csv") == {"0.png": "x", "2.png": "x"}
    assert read("t.csv")["all"]["0.png"] == "a"
    Path("later.csv").write_text("image,label\n0.png,b\n")
    assert (
        groups_in(["t.csv", "later.csv"]) == groups_in(pd.read_csv("t.csv")) == groups_in("t.csv")
    )
    Path("t.csv").write_text("image,group\n0.png,x\n1.png,y\n")
    assert (groups_in("t.csv"), read("t.csv")["all"]["0.png"]) == ({}, "x")
    Path("t.csv").write_text("image,group,portrait\n0.png,1,1\n1.png,0,1\n")
    assert (groups_in("t.csv"), read("t.csv")["all"]["0.png"]) == ({}, ["group", "portrait"])
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    columns = {"image": images, "label": ["a", "b", "b"], "group": [7, 7, None]}
    write_parquet(tmp_path / "p/0.parquet", columns, {})
    assert groups_in("p") == {"0.png": "7", "1.png": "7"}


def test_a_group_is_one_however_it_is_spelt(tmp_path):
    cells = ["7", "7.0", "007", "\uff170", "P1", "p1", "7.5"]
    class_folders(tmp_path, {"data": len(cells)})
    rows = "".join(f"data/{row}.png,{'ab'[row % 2]},{cell}\n" for row, cell in enumerate(cells))
    Path("t.csv").write_text("image,label,group\n" + rows, encoding="utf-8")
    assert list(groups_in("t.csv").values()) == ["7", "7", "7", "70", "p1", "p1", "7.5"]
    Path("t.csv").write_text("image,label,Patient ID\n" + rows, encoding="utf-8")
    assert "name that column 'group'" in resnetkit.check("t.csv").problems[0].detail


@pytest.mark.parametrize("pattern", [r"^patient\d", "^[ab]/([^/]+)/"])
def test_a_pattern_finds_folders_in_each_source(tmp_path, pattern):
    class_folders(tmp_path / "data", {"a/patient1": 2, "b/patient2": 2})
    class_folders(tmp_path / "more", {"a/patient1": 1, "b/patient3": 1}, first_seed=5)
    checked = resnetkit.check(["data", "more"], group=pattern)
    assert checked.groups == 3
    assert checked.notes[-1] == "The largest group is 'patient1', with 3 images."


def test_groups_of_boxes_stay_on_one_side(tmp_path):
    rows = ["image,label,xmin,ymin,xmax,ymax,group"]
    for seed in range(16):
        image, objects = scene(seed)
        save(image, tmp_path / f"{seed}.png")
        for label, (x1, y1, x2, y2) in objects:
            rows.append(f"{seed}.png,{label},{x1},{y1},{x2},{y2},video {seed // 4}")
    Path("boxes.csv").write_text("\n".join(rows))

    options = {"model": "cifar-resnet8", "set": {"size": 32}, "out": "run"}
    with pytest.raises(Crash):
        resnetkit.train("boxes.csv", **options, progress=stop_at("network", 1))
    frames_by_video = Counter(int(Path(name).stem) // 4 for name in held_out("run"))
    assert set(frames_by_video.values()) == {4}

    assert "for classifiers" in refusal("train", "boxes.csv", "--model=cifar-resnet8", "--folds=2")
    Path("boxes.csv").write_text("\n".join(rows).replace("video 1", "video 0"))
    assert "groups differ" in refusal("train", "boxes.csv", "--out", "run", "--resume")


def test_correcting_renaming_and_adding_leave_the_split_as_it_was(photos):
    # Twins are off, because a new twin can move an image.
    options = {**TINY, "steps": 1, "batch_size": 4, "set": {"twins": False}}
    before = held_out(resnetkit.train(photos, **options).run)

    data = class_folders(shutil.copytree(photos, Path("data")), {"a": 10, "b": 10}, first_seed=900)
    added = {path.relative_to(data).as_posix() for path in data.glob("*/9??.png")}
    new_names = {}
    for name in {*before[:2], "a/0.png", "a/1.png", "b/0.png"}:
        new_names[name] = f"c/was-{name.replace('/', '-')}"
        Path(data, name).rename(Path(data, new_names[name]))

    after = held_out(resnetkit.train(data, **options).run)
    assert set(after) - added == {new_names.get(name, name) for name in before}


def test_folds_score_every_image_unseen_from_one_pass_of_features(products, trained):
    events = []
    options = {"model": trained.run, "folds": 3}
    settings = {"head_decay": 0.0001, "intermediate_head": False}
    honest = resnetkit.train(
        products, **options, group=PRODUCT, set=settings, out="run", progress=events.append
    )
    features = [event for event in events if event.stage == "features of train"]
    assert sum(event.done == event.total for event in features) == 1
    assert (honest.folds, honest.images, honest.groups, held_out("run")) == (3, 90, 30, [])
    assert len(trained_on("run")) == 90 + 120 - trained.images

    flattered = resnetkit.train(products, **options, set={"head_decay": 0.0001, "twins": False})
    assert honest.top1 < 0.5 < flattered.interval[0]

    # The saved network is the frozen one that the folds scored.
    assert (honest.stage, honest.steps) == ("head", 0)
    layer = "stages.conv4.0.layers.0.conv.weight"
    assert weights("run")[layer] == weights(trained.run)[layer]
    printed = resnet("train", products, "--out", "run", "--resume").stdout
    assert "each scored out of 3 folds" in printed


def test_folds_take_in_the_validation_split_spare_the_test_split_and_resume(trained, tmp_path):
    for number, name in enumerate(("train", "val", "test")):
        class_folders(
            tmp_path / "data" / name, {"a": 4, "b": 4, "c": 4}, first_seed=100 * (number + 1)
        )
    options = {"model": trained.run, "steps": 4, "folds": 4, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train("data", **options)
    assert (unbroken.images, unbroken.top1, unbroken.stage) == (24, 1, "network")
    assert "On the 12 test images, the saved model scores 100.0%." in unbroken.notes
    with pytest.raises(Crash):
        resnetkit.train("data", **options, out="run", progress=stop_at("network", 3))
    with pytest.raises(Crash):  # in the tuning of a fold
        resnetkit.train("data", out="run", resume=True, progress=stop_at("network", 1))
    resumed = resnetkit.train("data", out="run", resume=True)
    assert (resumed.folds, resumed.confusion) == (4, unbroken.confusion)


def test_folds_keep_the_frozen_network_if_tuning_wrecks_it_and_know_what_the_start_has_seen(
    photos, trained
):
    result = resnetkit.train(photos, model=trained.run, steps=4, lr=1, folds=2)
    assert (result.stage, resnetkit.eval(result.run, photos, split="train").top1) == ("head", 1)
    assert "--split train" in refusal("eval", result.run, photos)
    assert result.images == trained.images
    assert result.stages["network"] < result.stages["head"]


def test_folds_that_cannot_be_made_are_refused(products, trained):
    start = ["train", products, "--model", trained.run]
    assert "This data has 2" in refusal(*start, "--folds", 3, "--group", "[xy]/")
    assert "'folds' cannot be 1" in refusal(*start, "--folds", 1)
    assert "leave out --set validation" in refusal(*start, "--folds", 3, "--set", "validation=0.1")
    assert "--recipe finetune" in refusal("train", products, "--recipe", "fast", "--folds", 3)
    assert not Path("runs").exists()
