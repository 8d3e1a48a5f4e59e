"""Boxes in sibling folders, and lists of each split's images."""

import shutil

import pytest
from box_helpers import (
    NAMES,
    WRITERS,
    labels_of,
    opened,
    said,
    scene,
    scenes,
    voc,
    write,
    xml,
    yolo,
)
from helpers import LABELS, refusal, save
from layout_helpers import tree

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.formats import side_by_side, yolo_rows
from resnetkit.data.opening import open_dataset

ROW = "0.5 0.5 0.25 0.25"


def some(*seeds):
    return {f"s{seed}": scene(seed) for seed in seeds}


def flat_voc(folder, images):
    for name, (image, objects) in images.items():
        save(image, folder / f"{name}.png")
        write(folder / f"{name}.xml", xml(objects))


def flat_yolo(folder, names=None, numbers=(0, 0), images="", labels=""):
    for seed, number in enumerate(numbers):
        save(scene(seed)[0], folder / images / f"{folder.name}{seed}.png")
        write(folder / labels / f"{folder.name}{seed}.txt", f"{number} {ROW}")
    if names:
        write(folder / "classes.txt", "\n".join(names))


def classes_by_image(data, task=None):
    return {name: objects[0][0] for name, objects in opened(data, task)[0]["all"].items()}


@pytest.mark.parametrize("write_as", WRITERS.values())
@pytest.mark.parametrize(
    "folders", [("day", "night"), ("kit/VOC2007", "kit/VOC2012"), ("a/kit/x", "b/kit/x")]
)
def test_exports_are_merged_with_their_own_splits(tmp_path, write_as, folders):
    write_as(tmp_path / "data" / folders[0], {"train": some(0, 1, 2), "val": some(3)})
    write_as(tmp_path / "data" / folders[1], {"train": some(4, 5, 6), "test": some(7)})
    expected = labels_of({"train": some(0, 1, 2, 4, 5, 6), "val": some(3), "test": some(7)})
    assert opened("data") == opened("data", "detect") == (expected, [])


def test_classes_are_matched_by_name_and_not_by_number(tmp_path):
    flat_yolo(tmp_path / "data/a", ["cat", "dog"], (0, 1))
    flat_yolo(tmp_path / "data/b", ["dog", "cat"], (0, 1))
    assert classes_by_image("data") == {"a0": "cat", "a1": "dog", "b0": "dog", "b1": "cat"}


@pytest.mark.parametrize(
    ("file", "text"), [("classes.txt", "cat\ndog"), ("data.yaml", "names: [cat, dog]")]
)
def test_one_list_of_classes_above_the_exports(tmp_path, file, text):
    for folder in "ab":
        flat_yolo(tmp_path / "data" / folder, None, (0, 1), "images", "labels")
    write(tmp_path / "data" / file, text)
    assert classes_by_image("data") == {"a0": "cat", "a1": "dog", "b0": "cat", "b1": "dog"}


@pytest.mark.parametrize("names", [("train", "val"), ("cars_train", "cars_val")])
def test_exports_inside_split_folders(tmp_path, names):
    flat_voc(tmp_path / "data" / names[0] / "job1", some(0, 1))
    flat_voc(tmp_path / "data" / names[0] / "job2", some(2))
    flat_voc(tmp_path / "data" / names[1] / "job3", some(3))
    assert opened("data")[0] == labels_of({"train": some(0, 1, 2), "val": some(3)})


def test_an_export_with_no_splits_is_trained_on_and_a_folder_with_no_labels_is_named(tmp_path):
    voc(tmp_path / "data/job1", {"train": some(0), "val": some(1)})
    flat_voc(tmp_path / "data/job2", some(2))
    save(scene(3)[0], tmp_path / "data/job3/new.png")
    assert opened("data") == (
        labels_of({"train": some(0, 2), "val": some(1)}),
        [("ignored", "job3")],
    )
    assert "Used for training" in said("data")


def test_an_export_beside_the_data_is_named(tmp_path):
    yolo(tmp_path / "data", scenes(2, 1))
    voc(tmp_path / "data/extra", {"train": some(7)})
    assert opened("data") == (labels_of(scenes(2, 1)), [("ignored", "extra")])


def test_unsafe_merges_are_refused(tmp_path):
    for name, write_as in WRITERS.items():
        write_as(tmp_path / "copies" / name, scenes(3, 1))
    flat_yolo(tmp_path / "half/job1", NAMES)
    flat_yolo(tmp_path / "half/job2")
    for data, cause in (("copies", "different formats"), ("half", "only some of them name")):
        with pytest.raises(ResnetkitError, match=f"{cause}.*Give one of these folders"):
            opened(data)


def test_a_damaged_export_is_not_passed_over(tmp_path):
    for name in ("job1", "job2"):
        WRITERS["coco"](tmp_path / "data" / name, scenes(2, 0))
    write(tmp_path / "data/job2/annotations/instances_train2017.json", '{"images": [')
    with pytest.raises(ResnetkitError, match=r"job2.*not a whole COCO file"):
        opened("data")


@pytest.mark.parametrize("inner", [("", ""), ("images", "labels")])
@pytest.mark.parametrize("named", [True, False])
def test_class_folders_with_boxes_train_a_classifier_unless_boxes_are_asked_for(
    tmp_path, inner, named
):
    for name in ("cat", "dog"):
        flat_yolo(tmp_path / "data" / name, [name] * named, (0, 0), *inner)
    dataset = open_dataset("data", Reporter())
    assert (dataset.classes, dataset.label_kind) == (("cat", "dog"), LABELS["classify"])
    assert "--task detect" in said("data")
    assert set(classes_by_image("data", "detect").values()) == ({"cat", "dog"} if named else {"0"})


def test_only_a_few_class_folders_are_searched_for_boxes(tmp_path, monkeypatch):
    for number in range(40):
        flat_yolo(tmp_path / f"data/breed{number}", ["dog"], (0,))
    read_rows, files = yolo_rows.read_rows, []

    def counting(inventory, name):
        files.append(name)
        return read_rows(inventory, name)

    monkeypatch.setattr(yolo_rows, "read_rows", counting)
    assert len(open_dataset("data", Reporter()).classes) == 40
    assert len(files) == side_by_side.PARTS_JUDGED


def unsplit(root, write_as):
    if write_as is voc:
        shutil.rmtree(voc(root, {"train": some(*range(5))}) / "ImageSets")
    else:
        write_as(root, {"all": some(*range(5))})


@pytest.mark.parametrize("write_as", WRITERS.values())
@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("autosplit_{}.txt", "./images/s{}.png"),
        ("splits/{}.txt", "s{}"),
        ("{}_files.csv", "C:\\old\\s{}.png,x,y"),
    ],
)
def test_lists_of_images_give_the_splits(tmp_path, write_as, file, line):
    unsplit(tmp_path / "data", write_as)
    for split, seeds in (("train", (0, 1, 2)), ("val", (3, 4))):
        write(tmp_path / "data" / file.format(split), "\n".join(map(line.format, seeds)))
    assert opened("data", "detect") == (labels_of({"train": some(0, 1, 2), "val": some(3, 4)}), [])


def test_the_images_outside_a_lone_list_of_test_images_are_trained_on(tmp_path):
    unsplit(tmp_path / "data", voc)
    write(tmp_path / "data/test.txt", "s4")
    assert opened("data") == (labels_of({"train": some(0, 1, 2, 3), "test": some(4)}), [])


def test_lists_that_cannot_be_followed_are_refused_or_named(tmp_path):
    unsplit(tmp_path / "folds", voc)
    lists = {"train1": "s0 s1 s2", "val1": "s3 s4", "train2": "s2 s3 s4", "val2": "s0 s1"}
    for name, images in lists.items():
        write(tmp_path / f"folds/splits/{name}.txt", images.replace(" ", "\n"))
    assert "divide the images in more than one way" in refusal("check", "folds")
    write(yolo(tmp_path / "split", scenes(2, 1)) / "autosplit_val.txt", "images/train/s0.png")
    assert opened("split") == (labels_of(scenes(2, 1)), [("ignored", "autosplit_val.txt")])


@pytest.mark.parametrize("folders", [("batch_1", "batch_2"), ("2024-01-01", "2024-01-02")])
def test_folders_of_batches_do_not_beat_a_file_of_boxes(folders):
    images = [f"{folder}/{folder}{index}.png" for folder in folders for index in range(2)]
    rows = ["image,x1,y1,x2,y2,label", *(f"{image},4,8,24,20,cup" for image in images)]
    boxes, _ = opened(tree(images, {"boxes.csv": rows}))
    assert list(boxes["all"].values()) == [[("cup", (4, 8, 24, 20))]] * 4


@pytest.mark.parametrize("folder", ["annotations", "label", "ann"])
def test_any_usual_folder_of_labels_serves_yolo_and_voc(folder):
    in_yolo = {f"{folder}/a.txt": ["0 0.35 0.4375 0.5 0.375"], "classes.txt": ["cup"]}
    in_voc = {f"{folder}/a.xml": xml([("cup", (4, 8, 24, 20))], (40, 32))}
    for files in (in_yolo, in_voc):
        assert opened(tree(["images/a.png"], files))[0] == {"all": {"a": [("cup", (4, 8, 24, 20))]}}


def test_class_numbers_survive_a_blank_line_and_a_no_break_space():
    row = {"labels/a.txt": ["3 0.35 0.4375 0.5 0.375"]}
    in_list = {"classes.txt": ["fork", "knife", "", "cup"]}
    in_yaml = {"data.yaml": "names:\n\N{NO-BREAK SPACE} 3:\N{NO-BREAK SPACE}cup\n"}
    for names in (in_list, in_yaml):
        boxes, _ = opened(tree(["images/a.png"], row | names))
        assert boxes == {"all": {"a": [("cup", (4, 8, 24, 20))]}}
