"""Reading deep and many-banded files, and fitting a window to them."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from deep_helpers import frame, in_8_bits, scaled, texture, thermal_folders, write
from helpers import (
    CROP,
    TINY,
    as_json,
    blotches,
    class_folders,
    finished,
    model_file,
    python,
    refusal,
    save,
    save_on_its_side,
)
from PIL import Image

import resnetkit
from resnetkit.config.card import UNKNOWN_DEPTH, Windowing
from resnetkit.core.errors import UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data import decode
from resnetkit.data.checks import depths
from resnetkit.data.opening import open_dataset
from resnetkit.data.transforms.window import to_picture

GREY, COLOUR = texture(0)[:24], texture(0, colour=True)[:24]


def fitted(data):
    """Return the data, under the window that training would give it."""
    dataset = open_dataset(data, Reporter())
    return dataset.windowed(depths.for_training(dataset, 0, Reporter()))


def two_classes(images, suffix=".tif", root="data"):
    for number, values in enumerate(images):
        write(f"{root}/{'ab'[number % 2]}/{number:02}{suffix}", values)
    return root


def kinds_of_problem(data):
    return {problem["kind"] for problem in as_json("check", data)["problems"]}


# Files


@pytest.mark.parametrize("scene", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("name", "dtype", "window", "options"),
    [
        ("a.png", "u2", (0, 1023), {}),
        ("a.png", "u2", (40_000, 40_900), {}),
        ("a.tif", "u2", (0, 4095), {"compression": "lzw", "predictor": True}),
        ("a.tif", ">u2", (0, 4095), {"tile": (16, 16), "bigtiff": True}),
        ("a.tif", "i2", (-1000, 3000), {"compression": "zlib"}),
        ("a.tif", "i1", (-128, 127), {}),
        ("a.tif", "u4", (3e9, 3e9 + 2000), {}),
        ("a.tif", "f2", (0, 1), {}),
        ("a.tif", ">f4", (-40, -5), {"compression": "zlib", "predictor": True}),
        ("a.tif", "f8", (1e-9, 3e-9), {}),
    ],
)
def test_every_bit_reaches_the_window(scene, name, dtype, window, options):
    values = scaled(scene, *window, dtype)
    path = write(name, values, **options)
    windowing = Windowing(depths=("integer", "float"), window=window)
    picture = np.asarray(decode.decode(path, windowing=windowing), int)
    assert np.abs(picture - np.atleast_3d(in_8_bits(values, window))).max() <= 1
    assert decode.is_deep(path)
    assert decode.measure(path) == ((32, 24), 1)


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planarconfig", ["separate", "contig"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_three_bands_are_colours_however_they_are_laid_out(photometric, planarconfig, dtype):
    values = scaled(COLOUR, 0, 255, dtype)
    stored = values.transpose(2, 0, 1) if planarconfig == "separate" else values
    path = write("a.tif", stored, photometric=photometric, planarconfig=planarconfig)
    windowing = Windowing(depths=("8-bit", "integer"), window=(0, 255))
    assert np.array_equal(decode.decode(path, windowing=windowing), values)


@pytest.mark.parametrize(("magic", "scene"), [(b"P5", GREY), (b"P6", COLOUR)])
def test_a_12_bit_ppm_keeps_its_bits(magic, scene):
    values = scaled(scene, 100, 140, ">u2")
    Path("a.ppm").write_bytes(magic + b" 32 24 4095\n" + values.tobytes())
    assert (decode.read(Path("a.ppm")).values == values).all()
    with Image.open("a.ppm") as viewed:  # an earlier model gets it as a viewer shows it
        expected = np.asarray(viewed) / (257 if viewed.mode == "I" else 1)
    picture = np.asarray(decode.decode(Path("a.ppm"), windowing=UNKNOWN_DEPTH))
    assert np.abs(picture - np.atleast_3d(expected)).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_one_of_8_bits(orientation):
    tag = [(274, "H", 1, orientation)]
    with Image.open(write("8.tif", scaled(COLOUR, 0, 255, "u1"), extratags=tag)) as reference:
        expected = np.asarray(reference)
    for dtype in ("u2", "f4"):
        path = write("deep.tif", scaled(COLOUR, 0, 255, "u1").astype(dtype), extratags=tag)
        assert np.array_equal(decode.read(path).values, expected)
        assert decode.measure(path) == (expected.shape[1::-1], 1)


def test_a_deep_png_is_turned_upright():
    values = scaled(GREY, 0, 4095)
    path = save_on_its_side(Image.fromarray(values), Path("a.png"))
    assert np.array_equal(decode.read(path).values, values)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_deep_file_that_is_cut_short_is_unreadable(name):
    path = write(name, scaled(COLOUR, 0, 4095))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UnreadableImage):
        decode.read(path)


def test_a_stack_of_deep_pages_is_named():
    root = thermal_folders("data")
    tifffile.imwrite(root / "cool/stack.tif", np.stack([scaled(GREY, 30_000, 30_600)] * 5))
    assert kinds_of_problem(root) == {"several-frames"}


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_earlier_models_get_deep_colour_as_pillow_reads_it(name):
    path = write(name, scaled(COLOUR, 0, 40_000))
    with Image.open(path) as reference:
        assert np.array_equal(decode.decode(path, windowing=UNKNOWN_DEPTH), reference)


def test_earlier_models_get_floats_by_each_images_highest_value():
    path = write("a.tif", np.array([[-3, np.nan, 10, 50]], np.float32))
    assert np.asarray(decode.decode(path, windowing=UNKNOWN_DEPTH))[0, :, 0].tolist() == [
        0,
        0,
        51,
        255,
    ]


# Bands


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"extrasamples": ["unassalpha"]}),
        ("a.tif", {"extrasamples": ["assocalpha"]}),
        ("a.tif", {"extrasamples": ["unspecified"]}),
        ("a.png", {}),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_infrared_is_not_transparency(name, options, dtype):
    colours = scaled(COLOUR, 0, 150, dtype)
    infrared = scaled(texture(1)[:24], 20, np.iinfo(dtype).max, dtype)  # saturated in places
    path = write(name, np.dstack([colours, infrared]), **options)
    windowing = Windowing(depths=("8-bit", "integer"), window=(0, 255))
    assert np.array_equal(decode.decode(path, windowing=windowing), colours)


@pytest.mark.parametrize(
    "band",
    [scaled(GREY, 0, 1023), np.full(GREY.shape, 4095, "u2"), scaled(GREY, -30, -2, "f4")],
    ids=["10 bits", "opaque in 12 bits", "degrees"],
)
def test_a_deep_fourth_band_is_judged_by_its_stored_values(band):
    colours = scaled(COLOUR, 0, 255, "u1")
    raw = decode.from_array(np.dstack([colours.astype(band.dtype), band]))
    windowing = Windowing(depths=(raw.depth,), window=(0, 255))
    assert np.array_equal(to_picture(raw, windowing, "array"), colours)


def test_the_check_names_the_band_and_earlier_models_still_blend_it():
    images = [
        np.dstack([blotches(seed), scaled(texture(seed, 96), 30, 90, "u1")]) for seed in range(20)
    ]
    assert kinds_of_problem(two_classes(images)) == {"extra-band"}
    blended = Image.alpha_composite(
        Image.new("RGBA", (96, 96), "white"), Image.fromarray(images[0])
    )
    earlier = decode.decode(Path("data/a/00.tif"), windowing=UNKNOWN_DEPTH)
    assert np.array_equal(earlier, blended.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_true_transparency_is_still_laid_over_white(suffix):
    soft_edged = (texture(1, 96) * 4000 - 1500).clip(0, 255).astype(np.uint8)
    cut_out = np.dstack([blotches(0), soft_edged])
    in_one_ink = np.dstack([np.zeros((96, 96, 3), np.uint8), scaled(texture(1, 96), 1, 250, "u1")])
    faded = np.dstack([blotches(0), np.full((96, 96), 128, np.uint8)])
    for values in (cut_out, in_one_ink, faded):
        image = Image.fromarray(values)
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        assert np.array_equal(
            decode.decode(save(image, Path(f"a{suffix}"))), expected.convert("RGB")
        )


def test_premultiplied_transparency_is_read_as_pillow_reads_it():
    alpha = (GREY * 4000 - 1500).clip(0, 255)
    values = np.dstack([COLOUR * alpha[..., None], alpha]).astype(np.uint8)
    path = write("a.tif", values, extrasamples=["assocalpha"])
    with Image.open(path) as image:
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert np.array_equal(decode.decode(path), expected.convert("RGB"))


@pytest.mark.parametrize("planarconfig", ["separate", "contig"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_tiff_of_many_bands_is_refused_by_their_number(planarconfig, dtype):
    shape = (13, 24, 32) if planarconfig == "separate" else (24, 32, 13)
    for name in ("a/0.tif", "b/1.tif"):
        write(
            f"data/{name}",
            np.ones(shape, dtype),
            photometric="minisblack",
            planarconfig=planarconfig,
        )
    assert "it has 13 bands" in refusal("check", "data")


def test_a_tiff_of_many_bands_gets_only_our_own_message():
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    for name in ("a/0.tif", "b/1.tif"):
        write(f"data/{name}", np.ones((24, 32, 13), "u2"), **options)
    errors = finished(python("-m", "resnetkit", "check", "data"), status=2)[1]
    assert "it has 13 bands" in errors and "samples per pixel" not in errors


# The window


@pytest.mark.parametrize(
    ("suffix", "colour", "dtype", "window"),
    [
        (".png", False, "u2", (51_000, 52_000)),
        (".png", True, "u2", (0, 4095)),
        (".tif", False, "f4", (-900, -300)),
    ],
    ids=["narrow band", "12-bit colour", "negative floats"],
)
def test_the_network_gets_the_contrast(suffix, colour, dtype, window):
    scenes = [texture(seed, colour=colour) for seed in range(20)]
    root = two_classes([scaled(scene, *window, dtype) for scene in scenes], suffix)
    picture = np.asarray(fitted(root).first_split.image(0))
    assert np.abs(picture - 255 * np.atleast_3d(scenes[0])).max() < 4
    assert kinds_of_problem(root) == set()


def test_one_window_keeps_a_hot_class_brighter():
    bands = [(5, 15), (35, 70)]
    images = [scaled(texture(seed), *bands[seed % 2], "f4") for seed in range(20)]
    split = fitted(two_classes(images)).first_split
    cold, hot = np.asarray(split.image(0)), np.asarray(split.image(10))
    assert 30 < cold.max() < 45 < 110 < hot.min()


def hot_pixels(images):
    for number, values in enumerate(images):
        values[number, :3] = 50_000 + 1000 * np.arange(3)


def no_data(images):
    for values in images:
        values[:, :12] = -9999


def fill_value_and_nans(images):
    for values in images:
        values[:4], values[4:8], values[8, 0] = np.finfo(np.float32).min, np.nan, np.inf


def stray_frames(images):
    images[3] += 40_000
    images[8] *= 0.01
    images[11][:] = 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [hot_pixels, no_data, fill_value_and_nans, stray_frames])
def test_outliers_do_not_move_the_window(damage):
    images = [scaled(texture(seed), 2000, 3000, "f4") for seed in range(24)]
    damage(images)
    dataset = fitted(two_classes(images))
    assert dataset.windowing.window == pytest.approx((2000, 3000), abs=30)
    assert np.ptp(dataset.first_split.image(0)) > 200


@pytest.mark.parametrize("side", [8, 20])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_small_hot_spots_stay_apart_and_the_scene_keeps_its_contrast(side, noise):
    images = [scaled(texture(seed, 320), 20, 30, "f4") for seed in range(12)]
    for seed, values in enumerate(images):
        spot = np.random.default_rng(seed).normal((35, 90)[seed % 2], noise, (side, side))
        values[101 : 101 + side, 50 : 50 + side] = spot
    windowing = fitted(two_classes(images)).windowing
    scene, warm, hot = in_8_bits(np.array([30, 35, 90]), windowing.window)
    assert 50 < scene < warm - 20 and warm < hot - 100


def test_a_tiff_in_which_zero_is_white_looks_like_any_other():
    values = scaled(texture(0), 9000, 20_000)
    windowing = Windowing(depths=("integer",), window=(9000, 20_000))
    usual = decode.decode(write("usual.tif", values), windowing=windowing)
    inverted = write("inverted.tif", 65535 - values, photometric="miniswhite")
    assert decode.decode(inverted, windowing=windowing).tobytes() == usual.tobytes()


def test_a_split_of_another_depth_stops_the_check():
    thermal_folders("data/train")
    class_folders(Path("data/val"), {"cool": 2, "warm": 2})
    assert "No image of the split 'val'" in refusal("check", "data")


def test_a_rare_class_is_not_an_outlier_and_scored_images_have_no_say():
    two_classes([scaled(texture(seed), 100, 200) for seed in range(60)], root="data/train")
    for seed in range(3):
        write(f"data/train/fire/{seed}.tif", scaled(texture(100 + seed), 300, 500))
    two_classes([scaled(texture(seed), 0, 900) for seed in range(200, 260)], root="data/val")
    assert fitted("data").windowing.window == pytest.approx((100, 500), abs=5)


def test_a_frame_that_is_lost_in_the_window_is_named():
    root = thermal_folders("data")
    write(root / "cool/shutter.png", scaled(texture(99), 100, 400))
    (problem,) = resnetkit.check(root).problems
    assert (problem.kind, problem.path) == ("other-scale", "cool/shutter.png")


def test_copies_are_found_and_different_frames_are_not_taken_for_them():
    root = thermal_folders("data")
    write(root / "cool/copy.tif", np.asarray(Image.open(root / "cool/3.png")))
    assert [problem.kind for problem in resnetkit.check(root).problems] == ["duplicate"]


@pytest.mark.parametrize("white", [4095, 65535])
def test_8_bit_and_deep_files_of_one_scene_look_alike(white):
    root = class_folders(Path("data"), {"a": 10, "b": 10})
    scene = 0.1 + 0.7 * COLOUR
    write(root / "a/deep.png", scaled(scene, 0, white))
    write(root / "a/plain.png", scaled(scene, 0, 255, "u1"))
    dataset = fitted(root)
    deep, plain = (dataset.first_split.source.image(f"a/{name}.png") for name in ("deep", "plain"))
    assert np.abs(np.asarray(deep, int) - np.asarray(plain)).max() <= 1
    assert dataset.windowing.depths == ("8-bit", "integer")


def test_an_8_bit_file_outside_the_sample_is_used_too(monkeypatch):
    monkeypatch.setattr(depths, "SAMPLE_SIZE", 2)
    monkeypatch.setattr(depths, "IMAGES_OF_EACH_CLASS", 0)
    root = thermal_folders("data")
    write(root / "cool/plain.png", scaled(GREY, 0, 255, "u1"))
    assert resnetkit.check(root).images == 41


def test_a_rare_class_of_deep_files_outside_the_sample_is_used_too(monkeypatch):
    monkeypatch.setattr(depths, "SAMPLE_SIZE", 1)
    root = class_folders(Path("data"), {"a": 20, "b": 20})
    for seed in range(3):
        write(root / f"thermal/{seed}.png", frame(True, seed))
    assert resnetkit.check(root).images == 43


@pytest.mark.parametrize("other", [(0, 4095, "u2"), (0, 16383, "u2"), (-5, 40, "f4")], ids=str)
def test_two_scales_are_refused(other):
    scales = [(0, 65535, "u2"), (0, 65535, "u2"), other]
    root = two_classes([scaled(texture(seed), *scales[seed % 3]) for seed in range(24)])
    assert "on two scales" in refusal("check", root)


def test_of_8_bit_data_no_file_is_decoded_for_the_window(monkeypatch):
    root = class_folders(Path("data"), {"a": 3, "b": 3})
    monkeypatch.setattr(decode, "read", None)
    assert fitted(root).windowing == Windowing()


@pytest.mark.parametrize(
    ("black", "white", "dtype", "is_deep"),
    [
        (0, 4095, "u2", True),
        (-20, 45, "f4", True),
        (10, 60, "f4", True),
        (0.70, 0.72, "f8", True),
        (0, 1, "f4", False),
        (0, 255, "f4", False),
        (0, 100, "i8", False),
    ],
)
def test_arrays_are_deep_unless_they_are_8_bit_images_in_another_type(black, white, dtype, is_deep):
    arrays = np.stack([scaled(texture(seed), black, white, dtype) for seed in range(8)])
    window = fitted((arrays, [0, 1] * 4)).windowing.window
    assert window == (pytest.approx((black, white), abs=(white - black) / 50) if is_deep else None)


# Cameras of different depths


def exposed(whites):
    """Return a scene for each white, which its brightest parts nearly reach."""
    return [scaled(texture(seed), 0, white) for seed, white in enumerate(whites)]


@pytest.mark.parametrize(
    "whites",
    [
        [4095] * 12 + [16383] * 12,
        [4095] * 40 + [16383] * 3,
        [4000] * 10 + [16000] * 12 + [5000, 6000],
        [1023] * 3 + [4095] * 21,
    ],
    ids=["halves", "few of 14 bits", "some dark ones of 14 bits", "few of 10 bits"],
)
def test_a_mix_of_bit_depths_is_refused(whites):
    assert "on two scales" in refusal("check", two_classes(exposed(whites)))


def test_a_mix_of_bit_depths_shows_by_its_clipping_among_many_exposures():
    exposures = np.geomspace(0.2, 1.4, 20)
    images = [values.clip(max=4095) for values in exposed(4095 * exposures)]
    images += [values.clip(max=16383) for values in exposed(16383 * exposures)]
    assert "on two scales" in refusal("check", two_classes(images))


def test_one_image_of_fewer_bits_is_named():
    (problem,) = resnetkit.check(two_classes(exposed([4095] * 23 + [1023]))).problems
    assert (problem.kind, problem.path) == ("other-scale", "b/23.tif")
    assert "10 bits" in problem.detail


def test_a_split_of_fewer_bits_is_named():
    two_classes(exposed([16383] * 20), root="data/train")
    two_classes([scaled(texture(seed), 0, 4095) for seed in range(50, 54)], root="data/val")
    assert [problem.kind for problem in resnetkit.check("data").problems] == ["other-scale"] * 4


@pytest.mark.parametrize("white", [4095, 16383, 65535])
def test_a_spread_of_exposures_is_no_problem(white):
    result = resnetkit.check(two_classes(exposed(white * np.geomspace(0.1, 1, 40))))
    assert (result.problems, any("bits" in note for note in result.notes)) == ([], False)


def test_a_spread_of_exposures_that_ends_in_black_is_not_refused():
    result = resnetkit.check(two_classes(exposed(4095 * np.geomspace(0.02, 1, 60))))
    assert result.images == 60
    assert all("black or white" in problem.detail for problem in result.problems)


def test_a_dark_class_is_used_with_a_note():
    result = resnetkit.check(two_classes(exposed([3000, 15_000] * 12)))
    assert result.problems == []
    assert any("12 stay within 12 bits" in note for note in result.notes)


@pytest.mark.parametrize(("white", "is_warned"), [(1023, True), (700, False), (1300, False)])
def test_a_12_bit_model_warns_of_a_10_bit_image_and_not_of_a_dark_one(white, is_warned):
    preprocessing = CROP.changed(windowing=Windowing(depths=("integer",), window=(20, 4000)))
    model_file(Path("model.safetensors"), preprocessing=preprocessing)
    (answer,) = resnetkit.load("model.safetensors").predict(scaled(texture(0), 0, white))
    assert answer.label and ("10 bits" in (answer.warning or "")) == is_warned


# Copies


def test_frames_outside_the_window_are_copies_only_if_their_values_are():
    root = thermal_folders("data", count=60)
    for seed in range(6):
        write(root / f"cool/shutter{seed}.png", scaled(texture(200 + seed), 40_000, 40_300))
    write(root / "cool/shutter_again.tif", scaled(texture(200), 40_000, 40_300))
    write(root / "warm/hotter.png", scaled(texture(201), 50_000, 50_300))
    for level in (100, 200):
        write(root / f"warm/blank{level}.png", np.full((32, 32), level, np.uint16))
    problems = resnetkit.check(root).problems
    copies = [(problem.kind, problem.path) for problem in problems if problem.kind != "other-scale"]
    assert copies == [("duplicate", "cool/shutter_again.tif")]


# Arrays


@pytest.mark.parametrize(
    "stored",
    [
        lambda levels: levels / 255,
        lambda levels: levels.astype(np.float32),
        lambda levels: levels.astype(np.int64),
        lambda levels: torch.from_numpy(levels / 255).float().permute(0, 3, 1, 2),
    ],
    ids=["0 to 1", "0 to 255", "int64", "tensor"],
)
def test_an_8_bit_model_predicts_on_the_arrays_that_it_could_be_trained_on(stored):
    model_file(Path("model.safetensors"))
    model = resnetkit.load("model.safetensors", precision="fp32")
    levels = np.stack([scaled(COLOUR, 0, white, "u1") for white in (255, 30)])
    assert model.predict(stored(levels)) == model.predict(levels)


def test_a_model_that_was_trained_on_floats_predicts_on_them():
    scenes = np.stack([texture(seed, colour=True) for seed in range(8)])
    scenes[1] *= 0.123  # dark, and between the levels of 8 bits
    model = resnetkit.load(resnetkit.train((scenes, [0, 1] * 4), **TINY, steps=1).run)
    assert model.predict(scenes) == model.predict(scaled(scenes, 0, 255, "u1"))


@pytest.mark.parametrize(
    ("black", "white", "dtype", "words"),
    [(-2, 2, "f4", "Normalize"), (0, 4095, "u2", "8-bit images"), (20, 45, "f4", "8-bit images")],
)
def test_an_8_bit_model_refuses_other_arrays(black, white, dtype, words):
    model_file(Path("model.safetensors"))
    with pytest.raises(resnetkit.ResnetkitError, match=words):
        resnetkit.load("model.safetensors").predict(scaled(GREY, black, white, dtype))
