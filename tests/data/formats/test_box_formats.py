"""Boxes as users save them: every format gives the same objects, or names the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_helpers import (
    SIZE,
    WRITERS,
    coco,
    is_read_inside_its_images,
    labels_of,
    masks_of,
    opened,
    scene,
    scenes,
    voc,
    write,
    xml,
    yolo,
)
from helpers import as_json, refusal, save
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.opening import open_dataset

SCENES = scenes(3, 2)
CLEAN = labels_of(SCENES)
LABEL_FILES = {
    "voc": ["Annotations/s0.xml", "ImageSets/Main/val.txt"],
    "coco": ["annotations/instances_train2017.json"],
    "yolo": ["labels/train/s0.txt", "data.yaml"],
}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_boxes_and_splits(tmp_path, name):
    assert opened(WRITERS[name](tmp_path / "data", SCENES)) == (CLEAN, [])
    checked = as_json("check", "data")
    assert (checked["task"], checked["classes"]) == ("detect", ["blob", "gem"])
    assert checked["splits"] == {"train": 3, "val": 2}


@pytest.mark.parametrize("name", WRITERS)
def test_files_saved_on_windows(tmp_path, name):
    root = WRITERS[name](tmp_path / "data", SCENES)
    for path in (root / file for file in LABEL_FILES[name]):
        path.write_bytes((path.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert opened(root) == (CLEAN, [])


def test_a_flat_folder_of_images_and_xml(tmp_path):
    for name, (image, objects) in SCENES["train"].items():
        save(image, tmp_path / f"flat/{name}.PNG")
        write(tmp_path / f"flat/{name}.XML", xml(objects))
    assert opened("flat") == ({"all": CLEAN["train"]}, [])


def test_images_in_a_wrapper_folder_are_named_from_inside_it(tmp_path):
    save(scene(0)[0], tmp_path / "download/photos/a.png")
    write(tmp_path / "download/photos/a.xml", xml(scene(0)[1]))
    write(tmp_path / "download/README.md", "Cups")
    assert open_dataset("download", Reporter()).splits["all"].names == ["a.png"]


def test_voc_decimals_flags_and_parts(tmp_path):
    sides = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
    part = f"<part><name>head</name><bndbox>{sides}</bndbox></part>"
    root = voc(tmp_path / "data", SCENES)
    write(root / "Annotations/s0.xml", xml([("gem", (45.7, "3,5", 60, 20))], extra=part))
    write(
        root / "Annotations/s1.xml",
        xml([("gem", (1, 2, 30, 40))], extra="<difficult>1</difficult>"),
    )
    assert opened(root)[0]["train"]["s0"] == [("gem", (45.7, 3.5, 60, 20))]
    objects = open_dataset(root, Reporter()).splits["train"].objects
    assert [objects[f"JPEGImages/s{n}.png"].difficult.tolist() for n in (0, 1)] == [[False], [True]]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("box", "kept", "kind"),
    [
        ((10, 10, 10, 30), [], "dropped-box"),
        ((30, 40, 10, 20), [(10, 20, 30, 40)], "repaired-box"),
        ((60, -4, 84, 30), [(60, 0, 80, 30)], "repaired-box"),
        ((78, 10, 110, 30), [], "dropped-box"),
    ],
)
def test_a_faulty_box_is_repaired_or_left_out_with_its_file_named(tmp_path, name, box, kept, kind):
    faulty = {**SCENES, "train": {**SCENES["train"], "s0": (scene(0)[0], [("gem", box)])}}
    boxes, problems = opened(WRITERS[name](tmp_path / "data", faulty))
    assert boxes["train"]["s0"] == [("gem", own) for own in kept]
    assert problems == [(kind, LABEL_FILES[name][0])]


@pytest.mark.parametrize(
    "row",
    ["0 40 30 20 20", "7 0.5 0.5 0.2 0.2", "0 0.5 0.5 0.2", "0 0.5 0.5 0.2 nan", "gem 1 1 1 1"],
)
def test_an_image_with_an_untrustworthy_yolo_row_is_not_taught_as_background(tmp_path, row):
    write(yolo(tmp_path / "data", SCENES) / "labels/train/s0.txt", row)
    boxes, problems = opened("data")
    assert (list(boxes["train"]), problems) == (
        ["s1", "s2"],
        [("bad-labels", "labels/train/s0.txt")],
    )


def test_yolo_wholly_in_pixels_is_refused(tmp_path):
    for path in yolo(tmp_path / "data", SCENES).glob("labels/*/*.txt"):
        write(path, "0 40 30 20 20")
    assert "look like pixels" in refusal("train", "data")


@pytest.mark.parametrize(
    ("misread", "cause"),
    [
        (lambda x, y, width, height: [x / 80, y / 64, width / 80, height / 64], "like fractions"),
        (lambda x, y, width, height: [x, y, 2 * (x + width), 2 * (y + height)], "mostly outside"),
    ],
)
def test_coco_boxes_in_another_convention_are_refused(tmp_path, misread, cause):
    labels = coco(tmp_path / "data", scenes(8, 0)) / LABEL_FILES["coco"][0]
    edit(
        labels,
        lambda content: [one.update(bbox=misread(*one["bbox"])) for one in content["annotations"]],
    )
    assert cause in refusal("check", "data")


@pytest.mark.parametrize("name", WRITERS)
def test_a_box_that_is_listed_twice_counts_once(tmp_path, name):
    image, objects = scene(0)
    doubled = {**SCENES, "train": {**SCENES["train"], "s0": (image, [*objects, objects[0]])}}
    assert opened(WRITERS[name](tmp_path / "data", doubled)) == (
        CLEAN,
        [("dropped-box", LABEL_FILES[name][0])],
    )


def test_yolo_labels_named_after_the_whole_file_are_read_and_orphans_are_named(tmp_path):
    labels = yolo(tmp_path / "data", SCENES) / "labels/train"
    shutil.copy((labels / "s0.txt").rename(labels / "s0.png.txt"), labels / "gone.txt")
    assert opened("data") == (CLEAN, [("missing", "labels/train/gone.txt")])


def test_the_folder_of_images_alone_says_what_to_give(tmp_path):
    assert "folder above" in refusal("check", voc(tmp_path / "data", SCENES) / "JPEGImages")


@pytest.mark.parametrize("name", ["voc", "yolo"])
def test_other_folders_of_images_beside_the_data_are_not_classes(tmp_path, name):
    for folder in ("SegmentationClass", "SegmentationObject", "previews"):
        save(Image.new("L", SIZE), WRITERS[name](tmp_path / "data", SCENES) / folder / "s0.png")
    assert opened("data") == (CLEAN, [])


def test_roboflows_yolo_layout(tmp_path):
    root = yolo(tmp_path / "data", SCENES)
    for split, folder in (("train", "train"), ("val", "valid")):
        for part in ("images", "labels"):
            shutil.move(root / part / split, tmp_path / "export" / folder / part)
    write(
        tmp_path / "export/data.yaml",
        "train: ../train/images\nval: ../valid/images\nnames: {0: gem, 1: blob}",
    )
    assert opened("export") == opened("export/data.yaml") == (CLEAN, [])


def test_boxes_follow_an_exif_turn(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, size, box in (
        ("stored", SIZE, (10, 4, 30, 24)),
        ("upright", SIZE[::-1], (40, 10, 60, 30)),
    ):
        save(scene(0)[0], tmp_path / f"flat/{name}.jpg", exif=exif)
        write(tmp_path / f"flat/{name}.xml", xml([("gem", box)], size))
    assert opened("flat")[0]["all"] == {
        name: [("gem", (40, 10, 60, 30))] for name in ("stored", "upright")
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content["annotations"][0].update(category_id=5), "category id 5"),
        (
            lambda content: content["annotations"][0].update(bbox=[1, 2, 3]),
            "no bbox of four numbers",
        ),
        (lambda content: content["images"][1].update(id=500), "more than once"),
        (lambda content: content.pop("categories"), "categories"),
    ],
)
def test_a_damaged_coco_file_names_its_fault(tmp_path, change, cause):
    edit(coco(tmp_path / "data", SCENES) / LABEL_FILES["coco"][0], change)
    assert cause in refusal("check", "data")


def test_an_emptied_coco_file_does_not_drop_its_split_unnoticed(tmp_path):
    write(coco(tmp_path / "data", SCENES) / "annotations/instances_val2017.json", "")
    assert "instances_val2017.json is not a whole COCO file" in refusal("check", "data")


def test_two_formats_in_one_folder_are_refused(tmp_path):
    voc(coco(tmp_path / "data", SCENES) / "train", {"train": SCENES["train"]})
    assert "more than one format" in refusal("check", "data")


def pixels_of(data):
    return sorted(mask.tolist() for mask in masks_of(data))


def test_polygons_run_lengths_and_instance_pngs_give_the_same_masks(tmp_path):
    labels = coco(tmp_path / "coco", SCENES) / LABEL_FILES["coco"][0]
    encoded = [
        rle.merge(rle.frPyObjects(one["segmentation"], 64, 80))
        for one in json.loads(labels.read_text())["annotations"]
    ]
    expected = sorted(masks.expand(one).tolist() for one in encoded[:2])
    assert pixels_of("coco") == expected

    def as_runs(content):
        for annotation, runs in zip(content["annotations"], encoded, strict=True):
            annotation["segmentation"] = {"size": [64, 80], "counts": runs["counts"].decode()}

    edit(labels, as_runs)
    assert pixels_of("coco") == expected
    values = Image.fromarray(
        (9 * masks.expand(encoded[0]) + 4 * masks.expand(encoded[1])).astype(np.uint8)
    )
    save(values, voc(tmp_path / "voc", SCENES) / "SegmentationObject/s0.png")
    save(values, tmp_path / "bare/masks/s0.png")
    save(scene(0)[0], tmp_path / "bare/images/s0.png")
    assert pixels_of("voc") == pixels_of("bare") == expected


def test_a_task_that_the_data_cannot_give(tmp_path, photos):
    voc(tmp_path / "data", SCENES)
    assert "no masks" in refusal("train", "data", "--task", "segment")
    assert "has boxes" in refusal("train", "data", "--task", "classify")
    assert "needs boxes" in refusal("train", photos, "--task", "detect")
    assert "has boxes" in refusal("study", "degradation", "data")


@pytest.mark.parametrize(
    ("name", "file"), [(name, file) for name, files in LABEL_FILES.items() for file in files]
)
def test_damage_gives_a_message_or_boxes_inside_their_images(name, file):
    path = WRITERS[name](Path(name), SCENES) / file
    whole, outcomes = path.read_bytes(), []
    junks = st.binary(max_size=6) | st.text('-.,:"[]{}<>e09 \n', max_size=6).map(str.encode)

    @settings(max_examples=40)
    @given(st.integers(0, len(whole)), st.integers(0, 12), junks)
    def damage(at, length, junk):
        path.write_bytes(whole[:at] + junk + whole[at + length :])
        outcomes.append(is_read_inside_its_images(name, "segment" if name == "coco" else None))

    damage()
    assert any(outcomes)
