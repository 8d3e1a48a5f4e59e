"""Sheets of many scenes, and plain photos with many pixels, through the commands."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from box_helpers import FEW, SMALL, coco, scene
from helpers import FIXTURES, Crash, as_json, finished, python, refusal, save, stop_at, weights
from PIL import Image

import resnetkit
from resnetkit.tasks.detection import recipes, tiling
from resnetkit.tasks.detection.predictor import ExportedDetector

EARLIER = FIXTURES / "detector-1.onnx"


def sheet(first_seed, columns=4, rows=4):
    image, objects = Image.new("RGB", (80 * columns, 64 * rows)), []
    for seed, (x, y) in enumerate(np.ndindex(columns, rows), first_seed):
        part, own = scene(seed)
        image.paste(part, (80 * x, 64 * y))
        objects += [(label, np.add(box, (80 * x, 64 * y) * 2).tolist()) for label, box in own]
    return image, objects


def export_with(path, **fields):
    """The stored export in format 3, with these fields spelt as that format spells them."""
    proto = onnx.load(EARLIER)
    stored = json.loads(proto.metadata_props[0].value) | {"format": 3}
    stored["card"]["detection"] |= fields
    onnx.helper.set_model_props(proto, {"resnetkit": json.dumps(stored)})
    onnx.save(proto, path)
    return path


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return export_with(
        tmp_path_factory.mktemp("export") / "model.onnx", image_sides=[64, 64], min_score=0.6
    )


@pytest.fixture(scope="module")
def sheets(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("sheets"), {"val": {"sheet": sheet(1000)}})


def test_a_sheet_keeps_the_boxes_and_masks_that_its_scenes_get_apart(tmp_path, export, sheets):
    apart = as_json(
        "eval",
        export,
        coco(tmp_path / "apart", {"val": {f"s{n}": scene(n) for n in range(1000, 1016)}}),
    )
    tiled, whole = (as_json("eval", export, sheets, "--tiles", tiles) for tiles in ("auto", "off"))
    assert (apart["tiled"], tiled["tiled"], whole["tiled"], whole["map50"] < 0.3) == (0, 1, 0, True)
    assert all(tiled[key] >= 0.9 * apart[key] > 0.7 for key in ("map50", "mask_map50"))
    assert tiled["operating_point"]["min_score"] == 0.6


def test_an_export_is_tiled_without_torch(export, sheets):
    output, errors = finished(
        python("-X", "importtime", "-m", "resnetkit", "predict", export, sheets / "val2017")
    )
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert ("onnxruntime" in imported, "torch" in imported, "overlapping tiles" in errors) == (
        True,
        False,
        True,
    )
    assert output.splitlines()[0].endswith("blob, 12 gem")


def test_a_plain_photo_with_many_pixels_gets_the_answer_of_one_pass(tmp_path, export):
    files = [
        save(scene(1000 + n, n % 3)[0].resize((400, 320)), tmp_path / f"{n}.jpg") for n in range(6)
    ]
    lines = as_json("predict", export, *files)
    assert lines == as_json("predict", export, *files, "--tiles", "off")
    assert [len(line["objects"]) for line in lines] == [0, 1, 2] * 2


def test_one_scene_in_a_corner_is_found(export):
    (image, objects), canvas = scene(1002), Image.new("RGB", (480, 320), (120, 120, 120))
    canvas.paste(image, (390, 250))
    (answer,) = resnetkit.load(export).predict(canvas)
    expected = [
        (label, pytest.approx(np.add(box, (390, 250) * 2), abs=5)) for label, box in sorted(objects)
    ]
    assert sorted((one.label, one.box) for one in answer.objects) == expected


def plain_photo(seed):
    """Soft grey blotches, with 64 times the pixels of the training images."""
    return Image.fromarray(
        np.random.default_rng(seed).integers(90, 150, (20, 26, 3), np.uint8)
    ).resize((640, 512))


def test_an_empty_photo_takes_few_of_its_tiles(export, monkeypatch):
    passes, find = [], ExportedDetector.single_pass
    monkeypatch.setattr(
        ExportedDetector,
        "single_pass",
        lambda self, picture: passes.append(1) or find(self, picture),
    )
    (answer,) = resnetkit.load(export).predict(plain_photo(0))
    assert (answer.objects, len(passes)) == (
        [],
        9,
    )  # a photo with a find takes 7, and all the tiles would take 143


@pytest.mark.parametrize("corner", [(231, 277), (560, 448)])
def test_small_objects_are_found_away_from_the_most_detailed_part_of_a_photo(export, corner):
    (image, objects), photo = scene(1002), plain_photo(1)
    photo.paste(
        Image.fromarray(np.random.default_rng(0).integers(60, 180, (250, 250), np.uint8)), (390, 0)
    )
    photo.paste(image, corner)
    (answer,) = resnetkit.load(export).predict(photo)
    expected = [
        (label, pytest.approx(np.add(box, corner * 2), abs=6)) for label, box in sorted(objects)
    ]
    assert sorted((one.label, one.box) for one in answer.objects) == expected


def test_an_earlier_model_takes_tiles_only_when_told_or_past_the_size_of_photos(
    sheets, monkeypatch
):
    assert as_json("eval", EARLIER, sheets)["tiled"] == 0
    assert as_json("eval", EARLIER, sheets, "--tiles", 64)["map50"] > 0.8
    monkeypatch.setattr(tiling, "MAX_PHOTO_PIXELS", 80_000)
    assert as_json("eval", EARLIER, sheets)["map50"] > 0.8


def test_a_model_of_crops_keeps_its_scale_in_a_large_turned_jpeg_and_in_a_narrow_strip(tmp_path):
    (image, objects), exif = sheet(1000, 3, 1), Image.Exif()
    exif[0x0112] = 6
    path = save(
        image.resize((2400, 640)).transpose(Image.Transpose.ROTATE_90),
        tmp_path / "big.jpg",
        exif=exif,
    )
    (line,) = as_json("predict", export_with("crops.onnx", tile=700), path, "--draw", "drawn")
    found = sorted((one["box"], one["label"]) for one in line["objects"])
    assert found == [
        (pytest.approx(np.multiply(box, 10), abs=80), label)
        for box, label in sorted(o[::-1] for o in objects)
    ]
    assert (line["tiles"], line["objects"][0]["mask"]["size"]) == (5, [640, 2400])
    assert any(
        "trained on crops of 700 px" in note
        for note in resnetkit.predict("crops.onnx", path, tiles="off").notes
    )


def test_training_takes_crops_by_itself_learns_from_them_and_resumes_exactly(tmp_path, monkeypatch):
    # These sheets are large for a size of 64.
    monkeypatch.setattr(recipes, "ON_CPU", replace(recipes.ON_CPU, largest_size=64))
    data = coco(
        tmp_path / "data",
        {"train": {f"t{n}": sheet(16 * n) for n in range(3)}, "val": {"v": sheet(1000, 2, 2)}},
    )
    options = [
        "--model",
        "cifar-resnet8",
        "--precision",
        "fp32",
        "--set",
        "channels=16",
        *FEW,
        "--threads",
        1,
    ]
    result = as_json("train", data, *options, "--steps", 70, "--lr", 0.006)
    assert (
        result["tiled"],
        result["map50"] > 0.7,
        "trains on crops" in " ".join(result["notes"]),
    ) == (1, True, True)
    assert as_json("eval", result["run"], data, "--precision", "fp32")["map"] == pytest.approx(
        result["map"], abs=0.01
    )
    settings = {
        "channels": 8,
        "proposals": 8,
        "regions": 4,
        "region_size": 4,
        "checkpoint_steps": 2,
        "max_objects": 2,
    }
    brief = {
        "model": "cifar-resnet8",
        "task": "segment",
        "steps": 4,
        "batch_size": 2,
        "set": settings,
    }
    resnetkit.train(data, out="unbroken", **brief)
    with pytest.raises(Crash):
        resnetkit.train(data, out="run", **brief, progress=stop_at("network", 3))
    resnetkit.train(data, out="run", resume=True)
    assert weights("run") == weights("unbroken")


def test_mistakes_and_limits(export, sheets, trained, monkeypatch):
    images = sheets / "val2017"
    assert all(
        "auto, off, or" in refusal("predict", export, images, "--tiles", bad)
        for bad in ("4", "on", "²")
    )
    assert "for detectors" in refusal("predict", trained.run, images, "--tiles", 64)
    assert "main object" in refusal(
        "predict", FIXTURES / "localizer-1.safetensors", images, "--tiles", 64
    )
    data = coco(Path("data"), {"train": {"a": scene(0), "b": scene(1)}})
    assert "Also set tile" in refusal("train", data, *SMALL, "--set", "crops=3")
    monkeypatch.setattr(tiling, "MAX_TILES", 10)
    assert "the limit is 10" in resnetkit.predict(export, images, tiles=64).predictions[0].error
    assert resnetkit.predict(export, images).predictions[0].tiles is None
