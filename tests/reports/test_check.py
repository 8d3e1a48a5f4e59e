"""What `check --items` and `check --report` write, for every kind of DATA."""

import base64
import html
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_helpers import WRITERS, coco, scene, scenes, voc, write, xml
from container_helpers import class_label, png, write_parquet, write_tar
from helpers import as_json, class_folders, finished, picture, python, refusal, resnet, save
from PIL import Image
from system_helpers import IS_WINDOWS, MAKES_LINKS

import resnetkit
from resnetkit.api.demo import SAMPLE

BOTH = ("--items", "items.jsonl", "--report", "page.html")
GREY = (128, 128, 128)


def items():
    return [json.loads(line) for line in Path("items.jsonl").read_text().splitlines()]


def page():
    return Path("page.html").read_text(encoding="utf-8")


def galleries():
    """Return each heading's pictures, by the path under each."""
    by_heading = {}
    for section in page().split("<section>")[1:]:
        heading = html.unescape(re.search(r"<h3>(.*)</h3>", section)[1])
        figures = re.findall(r'base64,([^"]+)".*?<small>([^<]*?)(?: \(\w+\))?<', section, re.DOTALL)
        by_heading[heading] = {
            html.unescape(path): Image.open(io.BytesIO(base64.b64decode(jpeg)))
            for jpeg, path in figures
        }
    return by_heading


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def test_items_are_the_usable_images_with_their_splits_groups_and_labels(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 2, "b": 1})
    class_folders(tmp_path / "data/val", {"a": None, "b": 1}, first_seed=7)
    Path("data/train/a/empty.png").touch()
    result = as_json("check", "data", "--group", "^[01]", "--items", "items.jsonl")
    assert items() == [
        {"path": "train/a/0.png", "split": "train", "group": "0", "labels": ["a"], "objects": None},
        {"path": "train/a/1.png", "split": "train", "group": "1", "labels": ["a"], "objects": None},
        {"path": "train/b/0.png", "split": "train", "group": "0", "labels": ["b"], "objects": None},
        {"path": "val/b/7.png", "split": "val", "group": None, "labels": ["b"], "objects": None},
    ]
    assert (result["images"], result["report"]) == (4, None)


@pytest.mark.parametrize("layout", WRITERS)
def test_items_have_the_boxes_in_pixels_whatever_the_layout(layout):
    splits = scenes(3, 2)
    as_json("check", WRITERS[layout](Path("boxes"), splits), *BOTH)
    assert len(items()) == 5
    for item in items():
        _, objects = splits[item["split"]][Path(item["path"]).stem]
        assert item["objects"] == [{"label": name, "box": list(box)} for name, box in objects]
        assert set(item["labels"]) == {name for name, _ in objects}
    assert set(galleries()) == {"blob", "gem"}


def test_a_difficult_object_is_marked_and_an_image_without_objects_is_shown():
    voc(Path("boxes"), scenes(4, 0))
    write(Path("boxes/Annotations/s0.xml"), xml(scene(0)[1], extra="<difficult>1</difficult>"))
    as_json("check", "boxes", *BOTH)
    assert [entry["difficult"] for entry in items()[0]["objects"]] == [True, True]
    assert list(galleries()["<i>No objects</i>"]) == ["JPEGImages/s0.png"]


def as_table():
    class_folders(Path("images"), {"x": 3, "y": 3})
    rows = [f"images/x/{n}.png,a\nimages/y/{n}.png,b\n" for n in range(3)]
    return write(Path("labels.csv"), "image,label\n" + "".join(rows))


def as_zip():
    return shutil.make_archive("data", "zip", class_folders(Path("data"), {"a": 3, "b": 3}))


def as_parquet():
    images = [{"bytes": png(n % 2, n), "path": None} for n in range(6)]
    columns = {"image": images, "label": [0, 1] * 3}
    return write_parquet("data.parquet", columns, {"label": class_label("a", "b")})


def as_shard():
    members = {}
    for n in range(6):
        members |= {f"{n}.png": png(n % 2, n), f"{n}.cls": "ab"[n % 2]}
    return write_tar("shard-0.tar", members)


def as_python_objects():
    return [(picture(n % 2, n), "ab"[n % 2]) for n in range(6)]


def as_two_sources():
    return [class_folders(Path("x"), {"a": 3}), class_folders(Path("y"), {"a": None, "b": 3})]


@pytest.mark.parametrize(
    "make", [as_table, as_zip, as_parquet, as_shard, as_python_objects, as_two_sources]
)
def test_each_kind_of_data_shows_its_own_images_under_each_class(make):
    result = resnetkit.check(make(), items="items.jsonl", report="page.html")
    assert (result.report, len(items())) == ("page.html", 6)
    for channel, name in enumerate("ab"):  # a is red, and b green
        samples = galleries()[name]
        assert set(samples) == {item["path"] for item in items() if item["labels"] == [name]}
        assert [np.mean(sample, (0, 1)).argmax() for sample in samples.values()] == [channel] * 3


def test_arrays_in_memory_are_shown_at_their_own_size_with_each_pixel_enlarged():
    result = as_json("check", SAMPLE, *BOTH)
    assert len(items()) == result["images"]
    assert list(galleries()) == result["classes"]
    assert "scaled to 28 by 28 px" in page()
    assert [sample.size for sample in galleries()["Bag"].values()] == [(140, 140)] * 6


def test_an_image_with_several_labels_is_in_each_of_their_galleries():
    class_folders(Path("images"), {"": 3})
    write(Path("labels.csv"), "image,labels\nimages/0.png,a;b\nimages/1.png,a\nimages/2.png,b")
    as_json("check", "labels.csv", "--label-separator", ";", *BOTH)
    assert [item["labels"] for item in items()] == [["a", "b"], ["a"], ["b"]]
    assert list(galleries()["b"]) == ["images/0.png", "images/2.png"]
    assert page().count("<b>a, b</b>") == 2


@pytest.mark.parametrize(("size", "side"), [((300, 100), 224), ((60, 40), 96)])
def test_a_photo_is_squashed_to_the_size_that_fine_tuning_uses(size, side):
    as_json("check", class_folders(Path("data"), {"a": 1, "b": 1}, size=size), *BOTH)
    expected = picture(0, 0, size).resize((side, side), Image.Resampling.BILINEAR)
    assert distance(galleries()["a"]["a/0.png"], expected) < 3


@pytest.mark.parametrize(("task", "is_filled"), [("detect", False), ("segment", True)])
def test_boxes_and_masks_are_drawn_where_the_objects_are(task, is_filled):
    blank = Image.new("RGB", (400, 300), GREY)
    images = {f"{n}": (blank, [("gem", (200, 100, 360, 260))]) for n in range(2)}
    as_json("check", coco(Path("boxes"), {"train": images}), "--task", task, *BOTH)
    sample = galleries()["gem"]["train2017/0.png"]
    short_side = int(re.search(r"short side of (\d+) px", page())[1])
    assert sample.size == (round(short_side * 4 / 3), short_side)

    def is_coloured(x, y):
        """Whether anything is drawn within two pixels of this place in the original."""
        left, top = (round(value * short_side / 300) - 2 for value in (x, y))
        return distance(sample.crop((left, top, left + 5, top + 5)), GREY) > 5

    on_frame = [is_coloured(200, 240), is_coloured(360, 240), is_coloured(340, 260)]
    outside_mask = [is_coloured(100, 180), is_coloured(220, 240)]  # a gem is a diamond
    assert (on_frame, outside_mask) == ([True] * 3, [False] * 2)
    assert is_coloured(280, 180) == is_filled


def test_the_size_for_boxes_is_the_one_that_train_chooses():
    as_json("check", coco(Path("boxes"), scenes(4, 2)), *BOTH)
    settings = {"pretrained": False, "channels": 16}
    run = resnetkit.train("boxes", model="cifar-resnet8", steps=1, set=settings).run
    assert f"short side of {resnetkit.info(run).preprocessing.size} px" in page()


@pytest.mark.parametrize("task", ["detect", "segment", "localize"])
@pytest.mark.parametrize("size", [(3, 3), (3000, 4), (5, 900)])
def test_images_of_any_shape_are_drawn(task, size):
    objects = [("blob", (0, 0, *size)), ("blob", (size[0] - 2, size[1] - 2, *size))]
    images = {f"{n}": (picture(0, n, size), objects) for n in range(2)}
    as_json("check", coco(Path("boxes"), {"train": images}), "--task", task, *BOTH)
    assert len(galleries()["blob"]) == 2


def test_small_objects_in_a_large_image_are_shown_in_a_tile():
    image = Image.new("RGB", (3000, 2000), GREY)
    image.paste("white", (2900, 1900, 2920, 1920))
    objects = [("blob", (2900, 1900, 2920, 1920)), ("gem", (10, 10, 30, 30))]
    images = {"0": (image, objects), "1": (image.rotate(180), objects)}
    as_json("check", coco(Path("boxes"), {"train": images}), "--task", "segment", *BOTH)
    assert "the network gets tiles of" in page()
    green = np.asarray(galleries()["blob"]["train2017/0.png"])[..., 1]
    assert green.shape[0] == green.shape[1]
    assert (abs(green[200:, 200:] - 128.0) > 10).sum() > 300  # the object, at about its own size
    assert (abs(green[:100, :100] - 128.0) > 10).sum() == 0  # the other is in another tile


def test_the_page_is_bounded_for_thousands_of_classes():
    pixels = np.random.default_rng(0).integers(0, 256, (3020, 16, 16, 3), dtype=np.uint8)
    labels = [f"class {n}" for n in range(3000)] + ["class 1500"] * 20
    resnetkit.check(list(zip(pixels, labels, strict=True)), items="items.jsonl", report="page.html")
    assert (len(items()), len(galleries())) == (3020, 199)
    assert "class 1500" in galleries()
    assert "shows only 199 of 3,000" in page()
    assert len(page()) < 5_000_000


@pytest.mark.parametrize(
    ("folder", "counts", "reason"),
    [("data", {"a": 3}, "two classes"), ("data/test", {"a": 2, "b": 1}, "no training images")],
)
def test_both_are_written_for_data_that_is_then_refused(folder, counts, reason):
    class_folders(Path(folder), counts)
    message = refusal("check", "data", *BOTH)
    assert reason in message
    assert "page.html shows what was read" in message
    assert (len(items()), list(galleries())) == (3, list(counts))
    assert reason in re.search(r'id="refusal">(.*)', page())[1]


def test_boxes_with_no_training_images_are_still_drawn():
    assert "no training images" in refusal("check", coco(Path("boxes"), scenes(0, 4)), *BOTH)
    assert (len(items()), set(galleries())) == (4, {"blob", "gem"})


@pytest.mark.parametrize("flag", ["--items", "--report"])
def test_no_file_is_overwritten(flag):
    table = as_table()
    paths = [table, Path("images/x/0.png")]
    if MAKES_LINKS:
        paths.append(Path("link"))
        paths[-1].symlink_to(table)
    for path in paths:
        before = path.read_bytes()
        assert "never overwritten" in refusal("check", table, flag, path)
        assert path.read_bytes() == before
    assert "Cannot write" in refusal("check", table, flag, table / "inside")


def test_one_file_cannot_be_both():
    assert "Give two files" in refusal("check", as_table(), "--items", "x", "--report", "./x")
    assert not Path("x").exists()


def test_names_stay_text_and_the_users_folders_stay_private(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x>', "{{ 7 * 7 }} 猫"]
    rows = ["image\tlabel", f"<i>gone.png\t{names[0]}"]
    markup = "&lt;b&gt;" if IS_WINDOWS else "<b>"  # Windows has no < in a file's name
    for number, name in enumerate(names):
        image = save(picture(number, 0), tmp_path / f"{markup}{number}.png")
        rows.append(f"{image}\t" + '"' + name.replace('"', '""') + '"')
    write(tmp_path / "labels.tsv", "\n".join(rows))
    printed = resnet("check", tmp_path / "labels.tsv", *BOTH).stdout
    assert printed.endswith("Report: page.html\n")
    assert [item["labels"] for item in items()] == [[name] for name in names]
    assert set(galleries()) == set(names)
    assert not re.search(f"<script|<img src=x|<i>gone|{markup}0", page())
    assert "&lt;i&gt;gone.png" in page()
    assert str(tmp_path) not in page()


def test_neither_imports_torch():
    class_folders(Path("photos"), {"a": 2, "b": 2})
    coco(Path("boxes"), scenes(2, 0))
    script = """
import sys, resnetkit
resnetkit.check("photos", items="photos.jsonl")
print("jinja2" in sys.modules)
resnetkit.check("photos", report="photos.html")
resnetkit.check("boxes", task="segment", items="boxes.jsonl", report="boxes.html")
print("torch" in sys.modules)
"""
    assert finished(python("-c", script))[0].split() == ["False", "False"]
