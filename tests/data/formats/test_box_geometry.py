"""What YOLO, VOC and COCO files can say beyond upright boxes is read, or named."""

import json
import math

import numpy as np
import pytest
from box_exports import coco_content, write_json
from box_helpers import SIZE, masks_of, only_image, opened, said, scene, write, xml
from helpers import model_file, refusal, save
from PIL import Image
from pycocotools import mask as rle

IMAGE = scene(0)[0]
# A rectangle of 40 x 10 about (40, 30), turned by the angle of the 3-4-5 triangle,
# and the upright box around it.
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
CORNERS, AROUND = [27, 14, 59, 38, 53, 46, 21, 22], (21, 14, 59, 46)


def yolo(root, rows, settings="", count=1):
    for index in range(count):
        save(scene(index)[0].resize((200, 100)), root / f"images/train/{index}.png")
        write(root / f"labels/train/{index}.txt", rows)
    if settings is not None:
        write(root / "data.yaml", f"train: images/train\nnames: [heron]\n{settings}")
    return root


@pytest.mark.parametrize(
    ("points", "settings"),
    [
        ("0.5 0.4 0.7 0.6", "kpt_shape: [2, 2]"),
        ("0.5 0.4 2 0.7 0.6 2", "kpt_shape: [2, 3]"),
        ("0.5 0.4 2 0.7 0.6 2", ""),
        ("0.1 0.9 1 0.95 0.1 1", ""),  # outside the box
    ],
)
def test_a_pose_gives_its_box_and_no_mask(tmp_path, points, settings):
    yolo(tmp_path / "data", f"0 0.6 0.5 0.4 0.4 {points}", settings, count=4)
    assert list(opened("data")[0]["train"].values()) == [[("heron", (80, 30, 160, 70))]] * 4
    assert "keypoints" in said("data")
    assert "no masks" in refusal("train", "data", "--task", "segment")


@pytest.mark.parametrize("settings", ["", None])
@pytest.mark.parametrize(
    "points", ["0.1 0.9 0.95 0.1", "0.5 0.4 0.1 0.9 -1 -1", "0.1 0.9 0.8 0.95 0.1 0.7"]
)
def test_rows_whose_keypoints_may_lie_outside_their_box_are_refused(tmp_path, points, settings):
    yolo(tmp_path / "data", f"0 0.6 0.5 0.4 0.4 {points}", settings, count=4)
    assert "--layout yolo-polygons or --layout yolo-pose" in refusal("check", "data")
    assert opened("data", layout="yolo-pose")[0]["train"]["0"][0][1] == (80, 30, 160, 70)


@pytest.mark.parametrize(
    "other", ["0.8 0.7 0.9 0.7 0.95 0.9 0.8 0.8", "0.6 0.5 0.4 0.4 0.1 0.9 0.5 0.95 0.7 0.8"]
)
def test_a_row_that_can_be_no_pose_shows_that_the_rows_are_polygons(tmp_path, other):
    yolo(tmp_path / "data", f"0 0.6 0.5 0.4 0.4 0.1 0.6 0.5 0.9\n0 {other}")
    assert only_image("data")[0] == ("heron", (20, 40, 120, 90))


@pytest.mark.parametrize("settings", ["", None])
def test_a_layout_says_whether_rows_are_poses_or_polygons(tmp_path, settings):
    yolo(tmp_path / "data", "0 0.6 0.5 0.4 0.4 0.5 0.4 0.7 0.6", settings)
    assert "--layout yolo-polygons or --layout yolo-pose" in refusal("check", "data")
    for layout, box in (("yolo-pose", (80, 30, 160, 70)), ("yolo-polygons", (80, 40, 140, 60))):
        assert opened("data", layout=layout)[0]["train"]["0"][0][1] == box


def test_rows_that_could_be_poses_or_polygons_are_refused_until_a_yaml_file_says(tmp_path):
    row = "0 0.5 0.5 0.4 0.4 0.6 0.35"
    assert "kpt_shape: [1, 2]" in refusal("check", yolo(tmp_path / "data", row, None))
    assert only_image(yolo(tmp_path / "data", row)) == [("heron", (80, 35, 120, 50))]
    assert "kpt_shape [17, 3]" in refusal(
        "check", yolo(tmp_path / "data", row, "kpt_shape: [17, 3]")
    )


@pytest.mark.parametrize(
    "row",
    [
        " ".join(str(value / side) for value, side in zip(CORNERS, (200, 100) * 4, strict=True)),
        f"0.2 0.3 0.2 0.1 {-RADIANS}",
        f"0.2 0.3 0.2 0.1 {DEGREES}",
    ],
)
def test_yolo_rotated_boxes(tmp_path, row):
    assert only_image(yolo(tmp_path / "data", f"0 {row}")) == [("heron", AROUND)]
    assert "1 rotated box" in said("data")


@pytest.mark.parametrize("last", ["0.93", "17"])
def test_a_confidence_or_track_id_is_named(tmp_path, last):
    assert only_image(yolo(tmp_path / "data", f"0 0.6 0.5 0.4 0.4 {last}")) == [
        ("heron", (80, 30, 160, 70))
    ]
    assert "a confidence or a track id" in said("data")


UPRIGHT = "<bndbox><xmin>20</xmin><ymin>25</ymin><xmax>60</xmax><ymax>35</ymax></bndbox>"
NUMBERED = "".join(
    f"<{'xy'[at % 2]}{at // 2 + 1}>{v}</{'xy'[at % 2]}{at // 2 + 1}>"
    for at, v in enumerate(CORNERS)
)
POINTS = "".join(
    f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in zip(CORNERS[::2], CORNERS[1::2], strict=True)
)


@pytest.mark.parametrize(
    ("geometry", "words"),
    [
        (
            f"<robndbox><cx>40</cx><cy>30</cy><w>40</w><h>10</h><angle>{RADIANS}</angle></robndbox>",
            "rotated",
        ),
        (
            f"{UPRIGHT}<attributes><attribute><name>rotation</name><value>{DEGREES}</value></attribute></attributes>",
            "rotated",
        ),
        (f"<bndbox>{NUMBERED}</bndbox>", "rotated"),
        (f"<polygon>{NUMBERED}</polygon>", "has masks"),
        (f"<polygon>{POINTS}</polygon>", "has masks"),
    ],
)
def test_voc_rotations_and_polygons(tmp_path, geometry, words):
    save(IMAGE, tmp_path / "data/a.png")
    write(
        tmp_path / "data/a.xml",
        f"<annotation><object><name>cup</name>{geometry}</object></annotation>",
    )
    assert only_image("data") == [("cup", AROUND)]
    assert words in said("data")


def coco(root, *annotations, **more):
    save(IMAGE, root / "a.png")
    content = coco_content({"a": (IMAGE, [])}, ["cup"]) | more
    content["annotations"] = [{"image_id": 0, "category_id": 0} | one for one in annotations]
    return write_json(root / "labels.json", content).parent


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [20, 25, 40, 10], "attributes": {"rotation": DEGREES}},
        {"bbox": [20, 25, 40, 10], "rotation": DEGREES},
        {"bbox": [40, 30, 40, 10, -DEGREES], "bbox_mode": 4},
        {"bbox": [1, 1, 40, 10, 0.6], "segmentation": [CORNERS]},
    ],
)
def test_coco_rotated_boxes(tmp_path, annotation):
    assert only_image(coco(tmp_path / "data", annotation)) == [("cup", AROUND)]
    assert "1 rotated box" in said("data")


def test_five_numbers_are_read_only_where_the_images_show_their_meaning(tmp_path):
    assert "could be" in refusal("check", coco(tmp_path / "data", {"bbox": [25, 25, 20, 10, 30]}))
    assert "a score or an angle" in refusal(
        "check", coco(tmp_path / "data", {"bbox": [5, 5, 60, 50, 0.9]})
    )
    assert only_image(coco(tmp_path / "data", {"bbox": [70, 40, 30, 10, 90]})) == [
        ("cup", (65, 25, 75, 55))
    ]
    assert "in degrees, are read as the centre, width and height" in said("data")


def test_coco_keypoints_and_a_run_length_mask_with_no_bbox(tmp_path):
    pixels = np.zeros(SIZE[::-1], np.uint8, order="F")
    pixels[5:20, 30:70] = 1
    runs = {"size": [64, 80], "counts": rle.encode(pixels)["counts"].decode()}
    assert only_image(coco(tmp_path / "data", {"segmentation": runs, "keypoints": [40, 9, 2]})) == [
        ("cup", (30, 5, 70, 20))
    ]
    assert np.array_equal(masks_of("data")[0], pixels)
    assert "keypoints" in said("data")


def test_a_panoptic_file_gives_its_things_with_their_masks(tmp_path):
    pixels = np.full((64, 80, 3), (9, 0, 0), np.uint8)
    pixels[5:20, 30:70] = (1, 2, 3)
    save(Image.fromarray(pixels), tmp_path / "data/labels/a.png")
    segments = [
        {"id": 1 + 2 * 256 + 3 * 256**2, "category_id": 0, "bbox": [30, 5, 40, 15]},
        {"id": 9, "category_id": 1, "bbox": [0, 0, 80, 64]},
    ]
    categories = [{"id": 0, "name": "cup", "isthing": 1}, {"id": 1, "name": "sky", "isthing": 0}]
    coco(
        tmp_path / "data", {"file_name": "a.png", "segments_info": segments}, categories=categories
    )
    assert only_image("data") == [("cup", (30, 5, 70, 20))]
    assert np.array_equal(masks_of("data")[0], pixels[..., 2] == 3)
    assert "'stuff'" in said("data")


@pytest.mark.parametrize("key", ["train", "path", "names", "kpt_shape"])
def test_yaml_aliases_are_not_expanded(tmp_path, key):
    levels = [
        f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)
    ]
    write(
        tmp_path / "data/data.yaml",
        "\n".join(["names: [cup]", "a0: &a0 x", *levels, f"{key}: *a12"]),
    )
    assert f"'{key}' must be" in refusal("check", "data")


@pytest.mark.parametrize("start", ["", '{"images": ', '{"shapes": ', '{"annotations": '])
def test_deeply_nested_json_is_refused(tmp_path, start):
    save(IMAGE, tmp_path / "data/a.png")
    write(tmp_path / "data/a.json", start + "[" * 100_000 + "]" * 100_000)
    assert "nested too deeply" in refusal("check", "data")
    assert "nested too deeply" in refusal("check", "data/a.json")
    model_file(tmp_path / "model.safetensors")
    assert "nested too deeply" in refusal("predict", "model.safetensors", "data/a.json")


@pytest.mark.parametrize("top", ["annotation", "annotations"])
def test_xml_entities_are_refused(tmp_path, top):
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    save(IMAGE, tmp_path / "data/a.png")
    write(tmp_path / "data/a.xml", f'<!DOCTYPE x [<!ENTITY e0 "x">{entities}]><{top}>&e10;</{top}>')
    assert "declares XML entities" in refusal("check", "data")
    write(tmp_path / "data/a.xml", "<!DOCTYPE annotation>" + xml([("cup", AROUND)]))
    assert only_image("data") == [("cup", AROUND)]


def test_a_split_field_on_coco_images(tmp_path):
    content = coco_content({name: scene(seed) for seed, name in enumerate("ab")}, ["blob", "gem"])
    for image, split in zip(content["images"], ("train", "validation"), strict=True):
        image["split"] = split
        save(IMAGE, tmp_path / "data" / image["file_name"])
    write(tmp_path / "data/labels.json", json.dumps(content))
    assert {split: list(images) for split, images in opened("data")[0].items()} == {
        "train": ["a"],
        "val": ["b"],
    }
