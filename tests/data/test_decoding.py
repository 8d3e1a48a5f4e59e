"""The decoder as a guest in another program, and what it does with colour profiles and frames."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, as_json, class_folders, finished, picture, python, save
from PIL import Image, ImageCms

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.decode import Upload, decode, from_pillow
from resnetkit.data.transforms.window import has_several_frames

# Adobe RGB (1998), section 4.3.5: the primaries as XYZ under D50, in rows, and the exponent.
ADOBE_PRIMARIES = [
    (0.60974, 0.31111, 0.01947),
    (0.20528, 0.62567, 0.06087),
    (0.14919, 0.06322, 0.74457),
]
ADOBE_GAMMA = 563 / 256
SRGB_PRIMARIES = [
    (0.43607, 0.22249, 0.01392),
    (0.38515, 0.71687, 0.09708),
    (0.14307, 0.06061, 0.71410),
]
D50 = (0.9642, 1.0, 0.8249)


def icc_profile(gamma, primaries=None):
    """A version 2 display profile: RGB by a matrix and one curve, or grey by the curve alone."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256))
    tags = {b"wtpt": xyz(D50)}
    if primaries:
        for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
            tags |= {channel + b"XYZ": xyz(primary), channel + b"TRC": curve}
    else:
        tags[b"kTRC"] = curve
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">2I", start + len(body), len(content))
        body += content
    space = b"RGB " if primaries else b"GRAY"
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, b"mntr", space, b"XYZ ", b"acsp"
    )
    return (header + xyz(D50)[8:]).ljust(128, b"\0") + table + body


def as_srgb(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")]
)
def test_adobe_rgb_is_converted_as_its_specification_says(name, mode):
    path = save(
        picture(1, 0).convert(mode),
        Path(name),
        icc_profile=icc_profile(ADOBE_GAMMA, ADOBE_PRIMARIES),
    )
    with Image.open(path) as opened:
        stored, converted = np.asarray(opened.convert("RGB")), from_pillow(opened, name)
    expected = as_srgb(
        (stored / 255) ** ADOBE_GAMMA @ np.array(ADOBE_PRIMARIES) @ np.linalg.inv(SRGB_PRIMARIES)
    )
    assert np.abs(np.asarray(decode(path)) - expected).mean() < 1
    assert np.abs(stored - expected).mean() > 10
    assert decode(path).tobytes() == converted.tobytes() == from_pillow(converted, name).tobytes()


def test_a_grey_profile_is_applied():
    ramp = np.arange(256, dtype=np.uint8)[None]
    decoded = decode(save(Image.fromarray(ramp), Path("linear.png"), icc_profile=icc_profile(1.0)))
    assert np.abs(np.asarray(decoded) - as_srgb(ramp / 255)[..., None])[:, 8:].max() < 2


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"not a profile",
        icc_profile(ADOBE_GAMMA, ADOBE_PRIMARIES)[:150],
        icc_profile(1.0),
    ],
    ids=["sRGB", "nonsense", "cut short", "grey on a colour image"],
)
def test_srgb_and_broken_profiles_change_no_pixel(profile):
    image = picture(0, 0)
    assert decode(save(image, Path("a.png"), icc_profile=profile)).tobytes() == image.tobytes()


def test_pillows_settings_stay_as_the_host_had_them():
    script = f"""
from pathlib import Path
from PIL import Image
Image.init()
state = lambda: (Image.MAX_IMAGE_PIXELS, dict(Image.OPEN), dict(Image.EXTENSION))
before = state()
from resnetkit.data.decode import decode
print(decode(Path({str(FIXTURES / "picture.heic")!r})).size, state() == before)
"""
    assert finished(python("-c", script))[0].strip() == "(96, 64) True"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "BMP", "GIF"])
def test_our_limit_is_apart_from_the_hosts_on_every_thread(monkeypatch, kind):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    picture(0, 0, (96, 64)).save(buffer, kind, exif=exif)
    expected = decode(Upload("a", buffer)).tobytes()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)

    def ours_and_the_hosts(_):
        with pytest.raises(Image.DecompressionBombError):
            Image.open(io.BytesIO(buffer.getvalue()))
        return decode(Upload("a", io.BytesIO(buffer.getvalue()))).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ours_and_the_hosts, range(16))) == {expected}


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".webp"])
def test_a_reader_that_applies_the_hosts_limit_names_it(monkeypatch, suffix):
    path = save(picture(0, 0, (96, 64)), Path(f"a{suffix}"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(UnreadableImage, match=r"200 pixels, which is twice PIL\.Image\.MAX_IMAGE"):
        decode(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 96 * 64)
    assert decode(path).size == (96, 64)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_rotated_photo_with_a_malformed_exif_tag_is_upright(suffix):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"72x\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    upright = picture(0, 0, (96, 64))
    path = save(upright.transpose(Image.Transpose.ROTATE_90), Path(f"a{suffix}"), exif=exif)
    assert np.abs(np.asarray(decode(path), float) - np.asarray(upright)).mean() < 4
    assert from_pillow(decode(path), "again").size == upright.size


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_exif_that_is_nonsense_is_ignored(suffix):
    path = save(picture(0, 0, (96, 64)), Path(f"a{suffix}"), exif=b"Exif\0\0no directory here")
    assert decode(path).size == (96, 64)


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.png", "a.webp"])
def test_the_first_of_several_frames_is_used_and_named(tmp_path, name):
    root = class_folders(tmp_path / "data", {"a": 10, "b": 10})
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    several = save(red, root / "a" / name, save_all=True, append_images=[blue], lossless=True)
    assert decode(several).getpixel((0, 0)) == (255, 0, 0)
    assert not has_several_frames(decode(save(blue, root / "b" / name)))
    [problem] = as_json("check", root)["problems"]
    assert (problem["kind"], problem["path"]) == ("several-frames", f"a/{name}")


def test_a_preview_is_not_a_frame():
    image, preview = picture(0, 0), picture(0, 0, (10, 8))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    for path in (Path("a.tif"), Path("a.mpo")):
        image.save(path, save_all=True, append_images=[preview])
        assert decode(path).size == image.size
        assert not has_several_frames(decode(path))
