"""The same random scenes, written as each tool exports them, read back as the same boxes."""

import random
import warnings

import numpy as np
import pytest
from box_exports import EXPORTS
from box_helpers import is_read_inside_its_images, labels_of, opened, scenes
from helpers import as_json, refusal
from PIL import Image

CLASSES = ["café cup", "fork", "R&D", "007", "no"]


def random_scenes(seed):
    """Return images of several sizes, some with no object. Coordinates go in quarter pixels."""
    rng, splits = np.random.default_rng(seed), {}
    for split, count in (("train", 6), ("val", 3), ("test", 2)):
        splits[split] = {}
        for index in range(count):
            size, objects = rng.integers(40, 120, 2).tolist(), []
            for _ in range(rng.integers(index == 1, 5)):
                (x1, x2), (y1, y2) = (
                    np.sort(rng.choice(4 * side - 7, 2, replace=False)) / 4 for side in size
                )
                objects.append(
                    (str(rng.choice(CLASSES)), tuple(map(float, (x1, y1, x2 + 2, y2 + 2))))
                )
            splits[split][f"{rng.integers(10**6)} é.v{index}"] = (
                Image.new("RGB", size, "grey"),
                objects,
            )
    return splits


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_back_as_the_same_boxes(tmp_path, name, seed):
    splits = random_scenes(seed)
    EXPORTS[name](tmp_path / "data", splits)
    boxes, problems = opened("data")
    assert boxes == labels_of(splits)
    assert {kind for kind, _ in problems} <= {"ignored"}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("labelme_embedded", "labelme"),
        ("cvat_images", "CVAT"),
        ("label_studio_min", "Label Studio"),
        ("createml", "CreateML"),
        ("keras", "YOLO Keras"),
        ("tensorflow_csv", "table of boxes"),
        ("hugging_face", "Hugging Face objects"),
    ],
)
def test_check_names_the_layout_and_a_classifier_is_refused(tmp_path, name, layout):
    EXPORTS[name](tmp_path / "data", scenes(3, 2))
    checked = as_json("check", "data")
    assert (checked["task"], checked["classes"], checked["splits"]) == (
        "detect",
        ["blob", "gem"],
        {"train": 3, "val": 2},
    )
    assert any(note.startswith(f"Layout: {layout} (") for note in checked["notes"])
    assert "no masks" in refusal("train", "data", "--task", "segment")


@pytest.mark.parametrize("name", EXPORTS)
def test_a_split_with_no_objects_is_absent(tmp_path, name):
    splits = random_scenes(0)
    splits["test"] = {key: (image, []) for key, (image, _) in splits["test"].items()}
    EXPORTS[name](tmp_path / "data", splits)
    boxes, problems = opened("data")
    assert list(boxes) == ["train", "val"]
    assert any(
        kind in ("unlabelled", "ignored") and path.lower().startswith("test")
        for kind, path in problems
    )


@pytest.mark.parametrize("name", EXPORTS)
def test_label_files_in_utf_16_with_windows_line_ends(tmp_path, name):
    splits = random_scenes(1)
    EXPORTS[name](tmp_path / "data", splits)
    for path in (tmp_path / "data").rglob("*.*"):
        if path.suffix != ".png":
            path.write_bytes(
                (path.read_text("utf-8") + "\n\n").replace("\n", "\r\n").encode("utf-16")
            )
    assert opened("data")[0] == labels_of(splits)


JUNK = [
    "",
    "-",
    "nan",
    "1e999",
    "null",
    "[]",
    "{}",
    '"',
    ",",
    "\n",
    "<",
    " 0",
    "true",
    "9" * 400,
    "\0",
    "[[",
    '"a"',
]


@pytest.mark.parametrize("name", EXPORTS)
def test_damage_gives_a_message_or_boxes_inside_their_images(tmp_path, name):
    rng, splits = random.Random(name), scenes(2, 1)
    EXPORTS[name](tmp_path / "data", splits)
    files = sorted(path for path in (tmp_path / "data").rglob("*.*") if path.suffix != ".png")
    read_count = 0
    for _ in range(25):
        path = rng.choice(files)
        whole = path.read_text()
        at = rng.randrange(len(whole))
        path.write_text(whole[:at] + rng.choice(JUNK) + whole[at + rng.randrange(6) :])
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            read_count += is_read_inside_its_images("data", "detect")
        path.write_text(whole)
    assert read_count, "damage to one image's labels must not stop the others from being read"
