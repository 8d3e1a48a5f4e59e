"""Several DATA as one."""

import shutil
from pathlib import Path

import pytest
from box_helpers import scenes, voc
from helpers import TINY, Crash, as_json, class_folders, held_out, picture, read, refusal, save, stop_at, weights

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset


def table(path, *rows, header="image,label"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join([header, *rows]))
    return path


def test_a_later_table_corrects_labels_and_adds_images(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 2, "b": 1})
    class_folders(tmp_path / "data/val", {"a": 1, "b": 1}, first_seed=5)
    save(picture(2, 0), tmp_path / "new/0.png")
    fixes = table("out/fixes.csv", "../data/train/a/1.png,b", f"{tmp_path}/data/val/b/5.png,a", "../new/0.png,c")
    assert read(["data", fixes]) == {
        "train": {"train/a/0.png": "a", "train/a/1.png": "b", "train/b/0.png": "b", "../new/0.png": "c"},
        "val": {"val/a/5.png": "a", "val/b/5.png": "a"},
    }
    assert read([fixes, "data"])["train"]["../data/train/a/1.png"] == "a"
    checked = as_json("check", "data", fixes)
    assert checked["images"] == 6
    assert "out/fixes.csv adds 1 image, and changes the labels of 2." in checked["notes"]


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
    assert read(["data", fixes], label_separator=";") == {"all": {"a/0.png": ["a", "b"], "b/0.png": ["b"]}}


def test_later_boxes_replace_earlier_ones_and_do_not_mix_with_classes(tmp_path, photos):
    data = voc(tmp_path / "boxes", scenes(4, 0))
    before = open_dataset(data, Reporter()).splits["train"]
    name = before.names[0]
    fixes = table("fixes.csv", f"boxes/{name},new,1,2,30,40", header="image,label,xmin,ymin,xmax,ymax")
    merged = open_dataset([data, fixes], Reporter())
    after = merged.splits["train"]
    assert after.names == before.names
    assert after.objects[name].boxes.tolist() == [[1, 2, 30, 40]]
    assert merged.classes[after.objects[name].labels[0]] == "new"
    assert "different kinds of labels" in refusal("check", data, photos)


def test_a_run_on_two_sources_resumes_and_is_scored(tmp_path):
    class_folders(tmp_path / "data", {"a": 10, "b": 10})
    class_folders(tmp_path / "more", {"a": None, "b": 5, "c": 10}, first_seed=20)
    options = {**TINY, "steps": 4, "batch_size": 8, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(["data", "more"], **options)
    assert (unbroken.run, [one.label for one in unbroken.per_class]) == ("runs/data-1", ["a", "b", "c"])
    with pytest.raises(Crash):
        resnetkit.train(["data", "more"], **options, out="run", progress=stop_at("network", 3))
    assert "not the data" in refusal("train", "data", "--out", "run", "--resume")
    as_json("train", "data", "more", "--out", "run", "--resume")
    assert weights("run") == weights(unbroken.run)
    assert as_json("eval", "run", "data", "more")["images"] == len(held_out("run"))
