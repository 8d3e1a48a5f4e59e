"""`predict --dataset`, read back by our readers, by pycocotools, by torchvision and by `train`."""

import json
import os
from pathlib import Path
from xml.etree.ElementTree import parse

import numpy as np
import pytest
import yaml
from box_helpers import FEW, SMALL, masks_of, opened, scene, stored_detector
from helpers import as_json, refusal, resnet, save
from PIL import Image
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection

import resnetkit
from resnetkit.data import masks

ODD = ("no", '<é & "x">: 007,\n#y')
NAMES = [
    "a/one.png",
    "b/one.png",
    "b/ONE.bmp",
    "classes.png",
    "=é <1>\n.png",
    os.fsdecode(b"\xff.png"),
    "x" * 240 + ".png",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stored_detector(tmp_path_factory.mktemp("model") / "odd.safetensors", classes=ODD)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    root, exif = tmp_path_factory.mktemp("pool"), Image.Exif()
    for seed, name in enumerate(NAMES):
        save(scene(1000 + seed)[0], root / name)
    exif[0x0112] = 6
    save(
        scene(1010)[0].transpose(Image.Transpose.ROTATE_90),
        root / "turned.jpg",
        exif=exif,
        quality=95,
    )
    save(scene(5, count=0)[0], root / "empty.jpg")
    return root


@pytest.mark.parametrize(("layout", "tolerance"), [("yolo", 0.011), ("voc", 0.5), ("coco", 0.011)])
def test_each_image_reads_back_upright_with_its_own_objects(model, pool, layout, tolerance):
    result = resnetkit.predict(model, pool, dataset="val", format=layout)
    splits, problems = opened(Path("val"))
    (read,) = splits.values()
    assert (len(read), problems, read["empty"], len(read["turned"])) == (9, [], [], 2)
    copies = {path.stem: Image.open(path) for path in Path("val").glob("*[iI]mages/*")}
    assert not any(copy.getexif() for copy in copies.values())
    for prediction in result.predictions:
        original = np.asarray(
            scene(1010)[0] if "turned" in prediction.path else Image.open(prediction.path), int
        )
        (stem,) = (stem for stem, copy in copies.items() if np.abs(original - copy).mean() < 4)
        assert read[stem] == [
            (one.label, pytest.approx(one.box, abs=tolerance)) for one in prediction.objects
        ]
    assert Path(copies["empty"].filename).read_bytes() == (pool / "empty.jpg").read_bytes()
    assert ("boxes alone" in " ".join(result.notes), "names differ" in " ".join(result.notes)) == (
        layout != "coco",
        True,
    )
    if layout == "yolo":
        assert yaml.safe_load(Path("val/data.yaml").read_text())["names"] == dict(enumerate(ODD))
    if layout == "voc":
        parsed = VOCDetection.parse_voc_xml(parse("val/Annotations/turned.xml").getroot())[
            "annotation"
        ]
        sides = ("xmin", "ymin", "xmax", "ymax")
        assert [
            (o["name"], tuple(int(o["bndbox"][s]) for s in sides)) for o in parsed["object"]
        ] == read["turned"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_go_to_coco_and_train_takes_them(model, pool):
    lines = as_json("predict", model, pool, "--dataset", "draft")
    index = COCO("draft/annotations/instances_default.json")
    for image, line in zip(index.imgs, lines, strict=True):
        for row, one in zip(index.imgToAnns[image], line["objects"], strict=True):
            assert np.array_equal(index.annToMask(row), masks.expand(one["mask"]))
            assert (index.cats[row["category_id"]]["name"], row["area"]) == (
                one["label"],
                index.annToMask(row).sum(),
            )
    assert all(mask.any() for mask in masks_of(Path("draft")))
    Path("draft/.predictions.json").unlink()
    result = as_json("train", "draft", "--task", "segment", *SMALL, *FEW, "--steps", 1)
    assert (result["split"], {score["label"] for score in result["per_class"]}) == ("val", set(ODD))


@pytest.mark.parametrize("layout", ["yolo", "voc", "coco"])
def test_no_format_offers_a_split_to_score_on_or_names_the_users_folders(model, pool, layout):
    resnetkit.predict(model, pool, dataset="draft", format=layout)
    written = [path for path in Path("draft").rglob("*.*") if path.suffix not in (".png", ".jpg")]
    assert not [
        path for path in Path("draft").rglob("*") if "val" in path.name or "test" in path.name
    ]
    assert not [path for path in written if str(pool.parent) in path.read_text(encoding="utf-8")]
    if layout == "yolo":
        assert list(yaml.safe_load(Path("draft/data.yaml").read_text())) == ["train", "names"]
    assert "came from `predict`" in refusal("eval", model, "draft")
    if layout == "yolo":
        unchecked = as_json("train", "draft/data.yaml", *SMALL, *FEW, "--steps", 1)
        assert (unchecked["images"], unchecked["map"]) == (0, None)
        corrected = next(path for path in Path("draft/labels").iterdir() if path.read_text())
        corrected.write_text(corrected.read_text().splitlines()[0])
        assert as_json("train", "draft", *SMALL, *FEW, "--steps", 1)["split"] == "val"


def test_coco_results_tell_images_apart_without_their_absolute_paths(model, pool):
    resnetkit.predict(
        model, [pool / "a/one.png", pool / "b/one.png", pool / "turned.jpg"], coco="results.json"
    )
    ids = {row["image_id"] for row in json.loads(Path("results.json").read_text())}
    assert ids == {"a/one.png", "b/one.png", "turned.jpg"}


def test_an_unreadable_image_is_left_out(tmp_path, model):
    Path("broken.jpg").write_bytes(b"\xff\xd8\xff")
    result = resnet(
        "predict",
        model,
        "broken.jpg",
        save(scene(1002)[0], tmp_path / "a.png"),
        "--dataset",
        "draft",
    )
    assert (result.exit_code, os.listdir("draft/images")) == (1, ["a.png"])  # noqa: PTH208


def test_mistakes_are_refused_before_anything_is_written(tmp_path, model, pool, trained):
    bell = stored_detector(model.with_name("bell.safetensors"), classes=("a\a", "b"))
    assert "XML cannot hold" in refusal(
        "predict", bell, pool, "--dataset", "draft", "--format", "voc"
    )
    assert "Did you mean 'yolo'" in refusal(
        "predict", model, pool, "--dataset", "draft", "--format", "yolo8"
    )
    assert "Add --dataset" in refusal("predict", model, pool, "--format", "voc")
    assert "never overwritten" in refusal("predict", model, pool, "--dataset", pool)
    assert "is a classifier" in refusal("predict", trained.run, pool, "--dataset", "draft")
    assert not list(tmp_path.iterdir())
