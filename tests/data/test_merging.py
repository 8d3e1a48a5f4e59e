"""Several DATA as one."""

import json
import shutil
from pathlib import Path

import pytest
from box_helpers import scenes, voc
from helpers import (
    TINY,
    Crash,
    as_json,
    class_folders,
    held_out,
    picture,
    read,
    refusal,
    save,
    stop_at,
    weights,
)

import resnetkit


def table(path, *rows, header="image,label"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join([header, *rows]))
    return path


def items(*data):
    """Return what `check` reads, by each image's path."""
    Path("items.jsonl").unlink(missing_ok=True)
    as_json("check", *data, "--items", "items.jsonl")
    lines = map(json.loads, Path("items.jsonl").read_text().splitlines())
    return {item["path"]: item for item in lines}


def paths_with(kind, checked):
    return [problem.path for problem in checked.problems if problem.kind == kind]


def test_a_later_table_corrects_labels_and_adds_images(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 2, "b": 1})
    class_folders(tmp_path / "data/val", {"a": 1, "b": 1}, first_seed=5)
    save(picture(2, 0), tmp_path / "new/0.png")
    fixes = table(
        "out/fixes.csv",
        "../data/train/a/1.png,b",
        f"{tmp_path}/data/val/b/5.png,a",
        "../new/0.png,c",
    )
    assert read(["data", fixes]) == {
        "train": {
            "train/a/0.png": "a",
            "train/a/1.png": "b",
            "train/b/0.png": "b",
            "../new/0.png": "c",
        },
        "val": {"val/a/5.png": "a", "val/b/5.png": "a"},
    }
    assert read([fixes, "data"])["train"]["../data/train/a/1.png"] == "a"
    checked = as_json("check", "data", fixes)
    assert checked["images"] == 6
    note = f"{Path('out/fixes.csv')} adds 1 image, and changes the labels of 2."
    assert note in checked["notes"]


def test_an_equal_file_is_the_same_image_and_an_emptied_class_is_gone(tmp_path):
    class_folders(tmp_path / "data", {"a": 1, "b": 1})
    class_folders(tmp_path / "more", {"renamed": 2, "b": 1})
    archive = shutil.make_archive("more", "zip", "more")
    assert read(["data", archive]) == {
        "all": {"a/0.png": "renamed", "b/0.png": "b", "more.zip/renamed/1.png": "renamed"}
    }
    assert resnetkit.check([Path("data"), archive]).classes == ["b", "renamed"]


def test_each_copy_of_a_picture_takes_its_own_row(tmp_path):
    class_folders(tmp_path / "data", {"a": 1, "b": 1})
    shutil.copy("data/a/0.png", "data/b/copy.png")
    fixes = table("fixes.csv", "data/a/0.png,x", "data/b/copy.png,y")
    assert read(["data", fixes]) == {"all": {"a/0.png": "x", "b/0.png": "b", "b/copy.png": "y"}}


def test_sources_named_like_splits_are_those_splits(tmp_path):
    class_folders(tmp_path / "train", {"a": 2, "b": 2})
    class_folders(tmp_path / "val", {"a": 1, "b": 1}, first_seed=5)
    assert as_json("check", "train", "val")["splits"] == {"train": 4, "val": 2}


def test_several_labels_in_one_source_make_the_whole_multilabel(tmp_path):
    class_folders(tmp_path / "data", {"a": 1, "b": 1})
    fixes = table("fixes.csv", "data/a/0.png,a;b")
    assert read(["data", fixes], label_separator=";") == {
        "all": {"a/0.png": ["a", "b"], "b/0.png": ["b"]}
    }


def test_later_boxes_replace_earlier_ones_and_do_not_mix_with_classes(tmp_path, photos):
    data = voc(tmp_path / "boxes", scenes(4, 0))
    before = items(data)
    name = min(before)
    fixes = table(
        "fixes.csv", f"boxes/{name},new,1,2,30,40", header="image,label,xmin,ymin,xmax,ymax"
    )
    corrected = {"labels": ["new"], "objects": [{"label": "new", "box": [1, 2, 30, 40]}]}
    after = items(data, fixes)
    assert list(after) == list(before)
    assert after == before | {name: before[name] | corrected}
    assert "different kinds of labels" in refusal("check", data, photos)


def test_a_run_on_two_sources_resumes_and_is_scored(tmp_path):
    class_folders(tmp_path / "data", {"a": 10, "b": 10})
    class_folders(tmp_path / "more", {"a": None, "b": 5, "c": 10}, first_seed=20)
    options = {**TINY, "steps": 4, "batch_size": 8, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(["data", "more"], **options)
    assert unbroken.run == str(Path("runs/data-1"))
    assert [score.label for score in unbroken.per_class] == ["a", "b", "c"]
    with pytest.raises(Crash):
        resnetkit.train(["data", "more"], **options, out="run", progress=stop_at("network", 3))
    assert "not the data" in refusal("train", "data", "--out", "run", "--resume")
    as_json("train", "data", "more", "--out", "run", "--resume")
    assert weights("run") == weights(unbroken.run)
    assert as_json("eval", "run", "data", "more")["images"] == len(held_out("run"))


def test_a_source_inside_a_folder_is_no_part_of_that_folder(tmp_path):
    class_folders(tmp_path / "data", {"a": 1, "b": 1})
    fixes = table("data/labels.csv", "a/0.png,new")
    assert read(["data", fixes]) == {"all": {"a/0.png": "new", "b/0.png": "b"}}
    assert read([fixes, "data"]) == {"all": {"a/0.png": "a", "b/0.png": "b"}}
    class_folders(tmp_path / "data/sorted", {"a": 1, "_unfamiliar": 1}, first_seed=5)
    checked = resnetkit.check(["data", "data/sorted", fixes])
    assert (checked.classes, checked.images) == (["a", "b", "new"], 3)
    assert paths_with("ignored", checked) == [f"{Path('data/sorted')}: _unfamiliar"]
    assert f"{Path(fixes)} has classes that no earlier source has: 'new'." in checked.notes
    assert "more than one source of labels" in refusal("check", "data")


@pytest.mark.parametrize(
    ("name", "prefix"), [("heap/labels.csv", ""), ("labels.csv", "heap/"), ("labels.csv", "")]
)
def test_a_folder_needs_no_labels_if_a_table_lists_its_images(tmp_path, name, prefix):
    class_folders(tmp_path, {"heap": 3, "other": 1})
    Path("other/0.png").rename("other/x.png")
    labels = table(name, f"{prefix}0.png,a", f"{prefix}1.png,b")
    assert read(["heap", labels]) == read(labels)
    assert "other holds images, but no labels" in refusal("check", "other", labels)


def test_an_image_that_a_later_source_labels_is_not_reported(tmp_path):
    class_folders(tmp_path / "data", {"a": 1, "b": 1, "": 2})
    checked = resnetkit.check(["data", table("fixes.csv", "data/0.png,a", "data/a/0.png,")])
    assert paths_with("unlabelled", checked) == ["1.png", "fixes.csv: data/a/0.png"]


def test_a_repeated_correction_is_a_conflict_unless_many_images_have_one(tmp_path):
    class_folders(tmp_path / "data", {"a": 10, "b": 10})
    rows = ["data/a/0.png,b", "data/a/1.png,b", "data/a/1.png,c"]
    checked = resnetkit.check(["data", table("fixes.csv", *rows)])
    assert (checked.task, checked.classes) == ("classify", ["a", "b"])
    assert paths_with("conflict", checked) == ["fixes.csv: data/a/1.png"]
    assert [note for note in checked.notes if "adds" in note] == [
        "fixes.csv adds 0 images, and changes the labels of 1."
    ]
    checked = resnetkit.check(["data", table("fixes.csv", *rows, "data/a/0.png,c")])
    assert checked.task == "multilabel"
    assert "so the task is multilabel" in " ".join(checked.notes)
    fixes = table("fixes.csv", "data/a/0.png,1", "data/a/1.png,1 2")
    assert read(["data", fixes])["all"]["a/1.png"] == ["1", "2"]


def test_a_class_takes_a_later_spelling_only_if_all_its_images_do(tmp_path):
    class_folders(tmp_path / "data", {"cat": 2, "hot_dog": 2})
    fixes = table(
        "fixes.csv",
        "data/cat/0.png,Cat",
        "data/hot_dog/0.png,Hot dog",
        "data/hot_dog/1.png,Hot dog",
    )
    assert list(read(["data", fixes])["all"].values()) == ["cat", "cat", "Hot dog", "Hot dog"]
