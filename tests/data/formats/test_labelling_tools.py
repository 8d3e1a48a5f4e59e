"""What labelme, CVAT and Label Studio can say beyond upright boxes is read, or named."""

import cmath
import math

import numpy as np
import pytest
from box_exports import EXPORTS, cvat_box, png_text, region, write_json
from box_helpers import SIZE, labels_of, masks_of, only_image, opened, said, scene, scenes, write
from helpers import as_json, class_folders, read, refusal, save
from PIL import Image

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

IMAGE = scene(0)[0]
PATCH = np.array([[0, 1, 1, 0, 1], [1, 1, 0, 0, 1], [0, 0, 1, 0, 0]], bool)
PAINTED = np.pad(PATCH, ((20, 41), (10, 65)))


def around_turned(box, degrees, pivot):
    """The upright box around a rotated one, by complex numbers."""
    turn, pivot = cmath.exp(1j * math.radians(degrees)), complex(*pivot)
    points = [(complex(x, y) - pivot) * turn + pivot for x in box[::2] for y in box[1::2]]
    xs, ys = [point.real for point in points], [point.imag for point in points]
    return pytest.approx((min(xs), min(ys), max(xs), max(ys)), abs=0.011)


def shape(kind, points, label="cup", **more):
    return {"label": label, "points": points, "shape_type": kind} | more


def labelme(root, *shapes, name="a"):
    save(IMAGE, root / f"{name}.png")
    write_json(
        root / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.png", "imageData": None}
    )
    return root


@pytest.mark.parametrize(
    ("drawn", "box", "area"),
    [
        (shape("polygon", [[10, 10], [50, 10], [10, 40]]), (10, 10, 50, 40), 600),
        (shape(None, [[10, 10], [50, 10], [10, 40]]), (10, 10, 50, 40), 600),
        (shape("circle", [[40, 30], [52, 46]]), (20, 10, 60, 50), math.pi * 400),
        (
            shape("mask", [[10, 20], [14, 22]], mask=png_text(Image.fromarray(PATCH))),
            (10, 20, 15, 23),
            7,
        ),
    ],
)
def test_labelme_shapes_with_an_area_give_a_box_and_a_mask(tmp_path, drawn, box, area):
    assert only_image(labelme(tmp_path / "data", drawn)) == [("cup", box)]
    assert masks_of("data")[0].sum() == pytest.approx(area, rel=0.03)


def test_labelme_rotated_rectangles_lines_and_points(tmp_path):
    tilted = shape("oriented_rectangle", [[30, 10], [50, 30], [40, 40], [20, 20]])
    others = [shape(kind, [[1, 1], [9, 9]]) for kind in ("point", "points", "line", "linestrip")]
    assert only_image(labelme(tmp_path / "data", tilted, *others)) == [("cup", (20, 10, 50, 40))]
    assert all(
        words in said("data")
        for words in ("1 rotated box", "'point'", "'points'", "'line'", "'linestrip'")
    )
    assert "'spline'" in refusal(
        "check", labelme(tmp_path / "other", shape("spline", [[1, 1], [9, 9]]))
    )


def test_labelme_shapes_of_one_group_and_label_are_one_object(tmp_path):
    square = shape("polygon", [[40, 40], [50, 40], [50, 50], [40, 50]], group_id=0)
    painted = shape("mask", [[10, 20], [14, 22]], mask=png_text(Image.fromarray(PATCH)), group_id=0)
    labelme(tmp_path / "data", square, square | {"label": "fork"}, painted)
    assert only_image("data") == [("cup", (10, 20, 50, 50)), ("fork", (40, 40, 50, 50))]
    expected = PAINTED.copy()
    expected[40:50, 40:50] = True
    assert np.array_equal(masks_of("data")[0], expected)


def test_an_embedded_image_is_read_and_nothing_is_written_beside_it(tmp_path):
    EXPORTS["labelme_embedded"](tmp_path / "data", splits := scenes(3, 2))
    before = sorted((tmp_path / "data").rglob("*"))
    split = open_dataset("data", Reporter()).splits["train"]
    assert np.array_equal(split.image(0), splits["train"]["s0"][0])
    assert as_json("check", "data")["splits"] == {"train": 3, "val": 2}
    assert sorted((tmp_path / "data").rglob("*")) == before


def test_labelme_files_that_were_renamed_moved_or_left_out(tmp_path):
    root = labelme(tmp_path / "data", shape("rectangle", [[1, 2], [30, 40]]))
    labelme(root, shape("rectangle", [[5, 6], [30, 40]]), name="b")
    for old, new in (
        ("a.json", "labels/c.json"),
        ("a.png", "images/c.png"),
        ("b.png", "images/b.png"),
    ):
        (root / new).parent.mkdir(exist_ok=True)
        (root / old).rename(root / new)
    save(IMAGE, root / "images/a.png")
    boxes = {"b": [("cup", (5, 6, 30, 40))], "c": [("cup", (1, 2, 30, 40))]}
    assert opened(root) == ({"all": boxes}, [("unlabelled", "images/a.png")])


def test_folders_of_labelme_files_are_classes_only_if_the_labels_agree(tmp_path):
    for folder in ("monday", "tuesday"):
        labelme(tmp_path / "days" / folder, shape("rectangle", [[1, 2], [30, 40]]), name=folder)
    assert list(opened("days")[0]["all"]) == ["monday", "tuesday"]
    assert set(read("days", "classify")["all"].values()) == {"monday", "tuesday"}
    for folder in class_folders(tmp_path / "kinds", {"cup": 2, "fork": 2}).iterdir():
        labelme(folder, shape("rectangle", [[1, 2], [30, 40]], folder.name))
    assert set(read("kinds")["all"].values()) == {"cup", "fork"}
    assert "labels only 2 of 6 images. To use it, pass --layout labelme" in said("kinds")


def cvat(root, shapes):
    save(IMAGE, root / "images/a.png")
    image = f'<image id="0" name="a.png" width="{SIZE[0]}" height="{SIZE[1]}">{shapes}</image>'
    write(root / "annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>")
    return root


@pytest.mark.parametrize("degrees", [30, 90, 200.5])
def test_cvat_boxes_turn_about_their_centres(tmp_path, degrees):
    cvat(tmp_path / "data", cvat_box((20, 25, 60, 35), f'label="cup" rotation="{degrees}"'))
    assert only_image("data") == only_image("data/annotations.xml")
    assert only_image("data") == [("cup", around_turned((20, 25, 60, 35), degrees, (40, 30)))]
    assert ("rotated box" in said("data")) == (degrees != 90)


def test_cvat_masks_ellipses_and_grouped_polygons(tmp_path):
    shapes = """
        <mask label="a" rle="1, 2, 1, 3, 2, 1, 2, 1, 2" left="10" top="20" width="5" height="3"/>
        <ellipse label="b" cx="40" cy="30" rx="25" ry="5" rotation="45"/>
        <polygon label="c" points="0,0;10,0;10,10;0,10" group_id="2"/>
        <polygon label="c" points="20,0;30,0;30,10;20,10" group_id="2"/>
        <polyline label="d" points="0,0;9,9"/><skeleton label="e"/><tag label="f"/>"""
    painted, ellipse, parts = masks_of(cvat(tmp_path / "data", shapes))
    assert np.array_equal(painted, PAINTED)
    assert ellipse[44, 54] and not ellipse[16, 54]  # turned clockwise
    assert parts.sum() == 200
    reach = math.sqrt((25**2 + 5**2) / 2)
    assert only_image("data")[1][1] == pytest.approx(
        (40 - reach, 30 - reach, 40 + reach, 30 + reach), abs=0.01
    )
    assert all(f"<{tag}>" in said("data") for tag in ("polyline", "skeleton", "tag"))


def test_cvat_tracks_label_the_saved_frames(tmp_path):
    places = {
        0: 0,
        1: 0,
        2: 1,
        4: 0,
        6: 0,
    }  # whether the object is outside; nothing is listed for frames 3 and 5
    shapes = "".join(
        cvat_box((at, 2, 30, 40), f'frame="{at}" outside="{out}"') for at, out in places.items()
    )
    write(
        tmp_path / "data/annotations.xml",
        f'<annotations><track id="0" label="car">{shapes}</track></annotations>',
    )
    assert "Save images" in refusal("check", "data")
    for frame in range(7):
        save(IMAGE, tmp_path / f"data/images/frame_{frame:06}.PNG")
    boxes = {
        f"frame_{at:06}": [("car", (at, 2, 30, 40))] * (at not in (2, 3))
        for at in (0, 1, 2, 3, 4, 6)
    }
    assert opened("data") == ({"all": boxes}, [("unlabelled", "images/frame_000005.PNG")])


def annotation(*values, **more):
    size = {"original_width": SIZE[0], "original_height": SIZE[1], "from_name": "label"}
    return {
        "result": [
            size | {"id": value.pop("id", at), "value": value} for at, value in enumerate(values)
        ]
    } | more


def label_studio(root, *annotations, url="/data/upload/3/0123abcd-a.png"):
    save(IMAGE, root / "a.png")
    write_json(
        root / "export.json", [{"id": 1, "data": {"image": url}, "annotations": annotations}]
    )
    return root


def test_label_studio_rectangles_turn_about_their_first_corner(tmp_path):
    label_studio(
        tmp_path / "data", annotation(region("cup", (30, 10, 60, 20), IMAGE) | {"rotation": 40})
    )
    assert only_image("data") == [("cup", around_turned((30, 10, 60, 20), 40, (30, 10)))]
    assert "1 rotated box" in said("data")


def packed_brush(pixels):
    """Label Studio's bit stream, with single values and runs of one value in turn."""
    channels = np.repeat(pixels.ravel() * 255, 4).tolist()
    bits = f"{len(channels):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for at in range(0, len(channels), 4):
        bits += (
            f"000{3:03b}" + f"{channels[at]:08b}" * 4 if at % 8 else f"110{3:08b}{channels[at]:08b}"
        )
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


def test_label_studio_polygons_ellipses_brushes_and_keypoints(tmp_path):
    values = [
        {"points": [[0, 0], [50, 0], [50, 25]], "polygonlabels": ["a"]},
        {"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "rotation": 0, "ellipselabels": ["b"]},
        {"format": "rle", "rle": packed_brush(PAINTED), "brushlabels": ["c"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]},
        {"choices": ["daytime"]},
    ]
    label_studio(tmp_path / "data", annotation(*values))
    assert only_image("data") == [
        ("a", (0, 0, 40, 16)),
        ("b", (20, 16, 60, 48)),
        ("c", (10, 20, 15, 23)),
    ]
    assert np.array_equal(masks_of("data")[2], PAINTED)
    assert "keypoints" in said("data") and "'choices'" in said("data")


def test_a_shape_and_its_labels_from_two_controls_are_one_object(tmp_path):
    place = {"id": "x", "x": 25, "y": 25, "width": 50, "height": 50}
    label_studio(tmp_path / "data", annotation(dict(place), place | {"labels": ["cup"]}))
    assert only_image("data") == [("cup", (20, 16, 60, 48))]


@pytest.mark.parametrize(
    ("first", "second", "used"),
    [
        ({"updated_at": "2024-05-02"}, {"updated_at": "2024-05-01"}, "first"),
        ({}, {}, "second"),
        ({"ground_truth": True}, {"updated_at": "2024-05-01"}, "first"),
        ({}, {"was_cancelled": True}, "first"),
    ],
)
def test_one_annotation_of_a_task_counts(tmp_path, first, second, used):
    both = (
        annotation(region(name, (8, 8, 40, 32), IMAGE), **more)
        for name, more in (("first", first), ("second", second))
    )
    assert only_image(label_studio(tmp_path / "data", *both)) == [(used, (8, 8, 40, 32))]
    assert ("2 annotations" in said("data")) == ("was_cancelled" not in second)


def test_predictions_and_skipped_tasks_are_not_labels(tmp_path):
    drawn = annotation(region("cup", (8, 8, 40, 32), IMAGE))
    tasks = {"a": {"predictions": [drawn]}, "b": {"annotations": [drawn | {"was_cancelled": True}]}}
    for name in "abc":
        save(IMAGE, tmp_path / f"data/images/{name}.png")
    tasks = [
        {"data": {"image": f"{name}.png"}} | task
        for name, task in (tasks | {"c": {"annotations": [drawn]}}).items()
    ]
    write_json(tmp_path / "data/export.json", tasks)
    assert list(opened("data")[0]["all"]) == ["c"]
    assert "predictions" in said(
        "data"
    ) and "images/b.png: its task in export.json was skipped" in said("data")
    write_json(tmp_path / "data/export.json", tasks[:1])
    assert "predictions" in refusal("check", "data")


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d=old%5Ca.png", "s3://bucket/a.png", "https://host/a.png?sig=1"]
)
def test_label_studio_urls_name_local_files(tmp_path, url):
    assert only_image(
        label_studio(tmp_path / "data", annotation(region("cup", (8, 8, 40, 32), IMAGE)), url=url)
    )


def test_a_lost_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    splits = {
        split: {f"{at}": scene(at + 10 * n) for at in range(2)}
        for n, split in enumerate(("train", "val"))
    }
    EXPORTS["cvat_images"](tmp_path / "data", splits)
    (tmp_path / "data/images/Validation/1.png").unlink()
    del splits["val"]["1"]
    assert opened("data") == (labels_of(splits), [("missing", "1.png")])
