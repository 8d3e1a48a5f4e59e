"""The decoder, class folders and `check`."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, as_json, class_folders, picture, read, refusal, resnet, save
from PIL import Image

import resnetkit
from resnetkit.core.errors import UnreadableImage
from resnetkit.data.decode import decode


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def problems_in(data):
    return {(problem["kind"], problem["path"]) for problem in as_json("check", data)["problems"]}


@pytest.mark.parametrize("name", ["a.jpg", "a.JPEG", "a.png", "a.webp", "a.tif", "a.bmp"])
def test_each_format(tmp_path, name):
    image = picture(0, 0, (96, 64))
    assert difference(decode(save(image, tmp_path / name)), image) < 4


def test_heic():
    assert difference(decode(FIXTURES / "picture.heic"), picture(0, 0, (96, 64))) < 4


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_orientation_is_applied_once(tmp_path, trained, suffix):
    upright, exif = picture(2, 0, (96, 64)), Image.Exif()
    exif[0x0112] = 6
    sideways = save(
        upright.transpose(Image.Transpose.ROTATE_90), tmp_path / f"sideways{suffix}", exif=exif
    )
    assert difference(decode(sideways), upright) < 4
    with Image.open(sideways) as opened:
        twin, by_path, by_image = resnetkit.load(trained.run).predict([upright, sideways, opened])
    assert by_path.score == pytest.approx(by_image.score)
    assert by_path.score == pytest.approx(twin.score, abs=0.02)


@pytest.mark.parametrize("name", ["ramp.png", "ramp.tif"])
def test_a_16_bit_ramp_stays_a_ramp(tmp_path, name):
    ramp = np.tile(np.arange(256, dtype=np.uint16) * 257, (4, 1))
    decoded = decode(save(Image.fromarray(ramp), tmp_path / name))
    assert np.asarray(decoded)[0, :, 1].tolist() == list(range(256))


def test_cmyk_and_transparency_look_as_in_a_viewer(tmp_path):
    red = save(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), tmp_path / "a.jpg")
    assert decode(red).getpixel((0, 0)) == (255, 0, 0)
    clear = save(Image.new("RGBA", (8, 8), (9, 9, 9, 0)), tmp_path / "a.png")
    assert decode(clear).getpixel((0, 0)) == (255, 255, 255)
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 0, 0, 255])
    palette.putpixel((1, 0), 1)
    decoded = decode(save(palette, tmp_path / "p.png", transparency=0))
    assert np.asarray(decoded).tolist() == [[[255, 255, 255], [0, 0, 255]]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_over_the_limit_is_refused_by_its_header(tmp_path):
    content = bytearray(save(picture(0, 0), tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">2I", 16_000, 16_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(UnreadableImage, match="over the limit of 250,000,000 pixels"):
        decode(Path("huge.png"))


def test_a_large_jpeg_is_decoded_small(tmp_path):
    path = save(picture(0, 0, (2400, 1600)), tmp_path / "a.jpg")
    assert 200 <= decode(path, short_side=100).height < 400


def test_clutter_changes_nothing(tmp_path):
    root = class_folders(tmp_path / "data", {"a": 3, "b": 3})
    clean = read(root)
    for name in (
        ".ipynb_checkpoints/x.png",
        "__MACOSX/a/x.png",
        "a/.ipynb_checkpoints/x.png",
        "a/._0.png",
    ):
        save(picture(0, 0), root / name)
    for name in (".DS_Store", "a/.DS_Store", "b/Thumbs.db"):
        (root / name).write_text("clutter")
    assert read(root) == clean
    assert {kind for kind, _ in problems_in(root)} == {"tiny-class"}


def test_split_folders_in_any_case_and_a_class_named_train(tmp_path):
    class_folders(tmp_path / "split/Training", {"a": 1, "b": 1})
    class_folders(tmp_path / "split/VALID", {"b": 1})
    assert read("split") == {
        "train": {"Training/a/0.png": "a", "Training/b/0.png": "b"},
        "val": {"VALID/b/0.png": "b"},
    }
    assert read(class_folders(tmp_path / "vehicles", {"bus": 1, "train": 1})) == {
        "all": {"bus/0.png": "bus", "train/0.png": "train"}
    }


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("seg_train", "Seg Test")]
)
def test_split_folders_with_longer_names(tmp_path, train, test):
    for name in (train, test):
        class_folders(tmp_path / "data" / name, {"a": 1, "b": 1})
    assert {split: list(images.values()) for split, images in read("data").items()} == {
        "train": ["a", "b"],
        "test": ["a", "b"],
    }


def test_classes_that_hold_the_same_folders_are_doubted(tmp_path):
    for seed, name in enumerate(("monday", "friday")):
        class_folders(tmp_path / "data" / name, {"a": 1, "b": 1}, seed)
    assert "each holds 'a', 'b'" in as_json("check", "data")["problems"][0]["detail"]


def test_check_finds_each_kind_of_problem(tmp_path):
    train = class_folders(tmp_path / "data/train", {"a": 12, "b": 12, "few": 2})
    val = class_folders(tmp_path / "data/val", {"a": 2, "b": 2}, first_seed=100)
    (train / "a/empty.jpg").touch()
    half = save(picture(0, 50, (300, 300)), train / "a/half.jpg")
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    save(
        Image.open(train / "a/1.png").resize((200, 160), Image.Resampling.BICUBIC),
        train / "a/larger.jpg",
        quality=90,
    )
    shutil.copy(train / "a/2.png", train / "b/mislabelled.png")
    shutil.copy(train / "b/3.png", val / "b/leaked.png")
    assert problems_in("data") == {
        ("unreadable", "train/a/empty.jpg"),
        ("unreadable", "train/a/half.jpg"),
        ("duplicate", "train/a/larger.jpg"),
        ("conflict", "train/b/mislabelled.png"),
        ("leak", "val/b/leaked.png"),
        ("tiny-class", "few"),
    }


def test_predict_goes_on_past_an_unreadable_file(trained, tmp_path):
    folder = class_folders(tmp_path / "new", {"a": 1, "b": 1}, first_seed=500)
    (folder / "a/1.jpg").touch()
    result = resnet("predict", trained.run, "new")
    assert result.exit_code == 1
    assert [line.split(": ")[1][0] for line in result.stdout.splitlines()] == ["a", "b"]
    assert "1.jpg: the file is empty" in result.stderr


def test_top_lists_the_best_classes_as_text_too(trained, photos):
    arguments = ["predict", trained.run, photos / "b/0.png", "--top", 2]
    (answer,) = as_json(*arguments)
    first, second = (f"{entry['label']} {entry['score']:.1%}" for entry in answer["top"])
    assert resnet(*arguments).stdout.splitlines() == [
        f"{answer['path']}: {first}",
        f"  1. {first}",
        f"  2. {second}",
    ]


def test_data_that_cannot_be_trained_on(tmp_path):
    Path("empty").mkdir()
    class_folders(tmp_path / "photos", {"only": 3})
    for command in ("train", "check"):
        assert "no images" in refusal(command, "empty")
        assert "at least two classes" in refusal(command, "photos")
        assert "Did you mean 'photos'" in refusal(command, "fotos")
        assert "Did you mean 'cifar10'" in refusal(command, "cifar-10")
    assert not Path("runs").exists()
