"""Sheets of many scenes, and plain photos with many pixels, through the commands."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from box_helpers import FEW, SMALL, coco, scene
from helpers import (
    FIXTURES,
    Crash,
    as_json,
    finished,
    python,
    refusal,
    save,
    save_on_its_side,
    stop_at,
    weights,
)
from PIL import Image

import resnetkit
from resnetkit.tasks.detection import recipes, tiling

EARLIER = FIXTURES / "detector-1.onnx"


def moved(objects, x, y):
    """Return the (label, box) pairs of a scene that is pasted at (x, y)."""
    return [(label, np.add(box, (x, y, x, y)).tolist()) for label, box in objects]


def assert_finds(answer, objects, tolerance):
    expected = [(label, pytest.approx(box, abs=tolerance)) for label, box in sorted(objects)]
    assert sorted((detection.label, detection.box) for detection in answer.objects) == expected


def sheet(first_seed, columns=4, rows=4):
    """Return a grid of scenes as one image, with all their objects."""
    image, objects = Image.new("RGB", (80 * columns, 64 * rows)), []
    for seed, (column, row) in enumerate(np.ndindex(columns, rows), first_seed):
        part, part_objects = scene(seed)
        image.paste(part, (80 * column, 64 * row))
        objects += moved(part_objects, 80 * column, 64 * row)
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
    same_scenes = {f"s{seed}": scene(seed) for seed in range(1000, 1016)}
    apart = as_json("eval", export, coco(tmp_path / "apart", {"val": same_scenes}))
    tiled = as_json("eval", export, sheets, "--tiles", "auto")
    whole = as_json("eval", export, sheets, "--tiles", "off")
    assert (apart["tiled"], tiled["tiled"], whole["tiled"]) == (0, 1, 0)
    assert whole["map50"] < 0.3
    for key in ("map50", "mask_map50"):
        assert tiled[key] >= 0.9 * apart[key] > 0.7
    assert tiled["operating_point"]["min_score"] == 0.6


def test_an_export_is_tiled_without_torch(export, sheets):
    output, errors = finished(
        python("-X", "importtime", "-m", "resnetkit", "predict", export, sheets / "val2017")
    )
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported
    assert "overlapping tiles" in errors
    assert output.splitlines()[0].endswith("blob, 12 gem")


def test_a_plain_photo_with_many_pixels_gets_the_answer_of_one_pass(tmp_path, export):
    files = [
        save(scene(1000 + n, n % 3)[0].resize((400, 320)), tmp_path / f"{n}.jpg") for n in range(6)
    ]
    lines = as_json("predict", export, *files)
    assert lines == as_json("predict", export, *files, "--tiles", "off")
    assert [len(line["objects"]) for line in lines] == [0, 1, 2] * 2


def test_one_scene_in_a_corner_is_found(export):
    image, objects = scene(1002)
    canvas = Image.new("RGB", (480, 320), (120, 120, 120))
    canvas.paste(image, (390, 250))
    (answer,) = resnetkit.load(export).predict(canvas)
    assert_finds(answer, moved(objects, 390, 250), tolerance=5)


def plain_photo(seed):
    """Return soft grey blotches, with 64 times the pixels of the training images."""
    coarse = np.random.default_rng(seed).integers(90, 150, (20, 26, 3), np.uint8)
    return Image.fromarray(coarse).resize((640, 512))


def test_an_empty_photo_takes_few_of_its_tiles(export):
    run = onnxruntime.InferenceSession.run
    model = resnetkit.load(export)
    with mock.patch.object(
        onnxruntime.InferenceSession, "run", autospec=True, side_effect=run
    ) as spy:
        (answer,) = model.predict(plain_photo(0))
    assert answer.objects == []
    assert spy.call_count == 9  # a photo with an object takes 7, and all the tiles would take 143


@pytest.mark.parametrize("corner", [(231, 277), (560, 448)])
def test_small_objects_are_found_away_from_the_most_detailed_part_of_a_photo(export, corner):
    photo = plain_photo(1)
    noise = np.random.default_rng(0).integers(60, 180, (250, 250), np.uint8)
    photo.paste(Image.fromarray(noise), (390, 0))
    image, objects = scene(1002)
    photo.paste(image, corner)
    (answer,) = resnetkit.load(export).predict(photo)
    assert_finds(answer, moved(objects, *corner), tolerance=6)


def test_an_earlier_model_takes_tiles_only_when_told_or_past_the_size_of_photos(
    sheets, monkeypatch
):
    assert as_json("eval", EARLIER, sheets)["tiled"] == 0
    assert as_json("eval", EARLIER, sheets, "--tiles", 64)["map50"] > 0.8
    monkeypatch.setattr(tiling, "MAX_PHOTO_PIXELS", 80_000)
    assert as_json("eval", EARLIER, sheets)["map50"] > 0.8


def test_a_model_of_crops_keeps_its_scale_in_a_large_turned_jpeg_and_in_a_narrow_strip(tmp_path):
    image, objects = sheet(1000, 3, 1)
    path = save_on_its_side(image.resize((2400, 640)), tmp_path / "big.jpg")
    model = export_with("crops.onnx", tile=700)
    (answer,) = resnetkit.predict(model, path, draw="drawn").predictions
    enlarged = [(label, np.multiply(box, 10).tolist()) for label, box in objects]
    assert_finds(answer, enlarged, tolerance=80)
    assert (answer.tiles, answer.objects[0].mask["size"]) == (5, [640, 2400])
    notes = resnetkit.predict(model, path, tiles="off").notes
    assert any("trained on crops of 700 px" in note for note in notes)


def test_training_takes_crops_by_itself_learns_from_them_and_resumes_exactly(tmp_path, monkeypatch):
    # These sheets are large for a size of 64.
    monkeypatch.setattr(recipes, "ON_CPU", replace(recipes.ON_CPU, largest_size=64))
    training = {f"t{number}": sheet(16 * number) for number in range(3)}
    data = coco(tmp_path / "data", {"train": training, "val": {"v": sheet(1000, 2, 2)}})
    options = ["--model", "cifar-resnet8", "--precision", "fp32", "--set", "channels=16", *FEW]
    result = as_json("train", data, *options, "--threads", 1, "--steps", 70, "--lr", 0.006)
    assert result["tiled"] == 1
    assert result["map50"] > 0.7
    assert "trains on crops" in " ".join(result["notes"])
    scored = as_json("eval", result["run"], data, "--precision", "fp32")
    assert scored["map"] == pytest.approx(result["map"], abs=0.01)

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
    for bad in ("4", "on", "²"):
        assert "auto, off, or" in refusal("predict", export, images, "--tiles", bad)
    assert "for detectors" in refusal("predict", trained.run, images, "--tiles", 64)
    localizer = FIXTURES / "localizer-1.safetensors"
    assert "main object" in refusal("predict", localizer, images, "--tiles", 64)
    data = coco(Path("data"), {"train": {"a": scene(0), "b": scene(1)}})
    assert "Also set tile" in refusal("train", data, *SMALL, "--set", "crops=3")
    monkeypatch.setattr(tiling, "MAX_TILES", 10)
    assert "the limit is 10" in resnetkit.predict(export, images, tiles=64).predictions[0].error
    assert resnetkit.predict(export, images).predictions[0].tiles is None
