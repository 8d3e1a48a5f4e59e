"""The one image decoder: any supported file becomes the upright 8-bit RGB picture that a viewer shows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data import colour_profiles, headers

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
HEIC_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    *(
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".avif",
        ".ppm",
        ".pgm",
    ),
    *HEIC_SUFFIXES,
)
ORIENTATION = 0x0112
TURNS = dict(
    enumerate(
        (
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ),
        2,
    )
)
# Formats whose later frames are pictures in their own right. In a JPEG or HEIC they are previews and depth maps.
FORMATS_WITH_FRAMES = ("GIF", "TIFF", "PNG", "WEBP", "AVIF")
TIFF_SUBFILE_TYPE, TIFF_PREVIEW_OR_MASK = 254, 0b101
SEVERAL_FRAMES = "resnetkit_several_frames"  # a key of a decoded image's `info`
BRIGHTEST = "resnetkit_brightest"  # another, for 16-bit grey: its highest value as stored
FIRST_FRAME_ONLY = "has several frames or pages, and only the first is used"


@dataclass(frozen=True)
class Upload:
    """An open file, such as an upload or a member of a shard. Its name is only for messages."""

    name: str
    file: BinaryIO


def decode(source: Path | Upload, short_side: int | None = None) -> Image.Image:
    """Read a file. Given the `short_side` that the caller will shrink it to, a large JPEG is decoded at a fraction of
    its size, though never under twice that side, so that the caller's filter still decides the result."""
    with _opened(source) as image:
        if short_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * short_side, 2 * short_side))
        headers.load(image)
        return _first_frame(image)


def _first_frame(image: ImageFile.ImageFile) -> Image.Image:
    """The upright RGB picture, marked if the file has more frames."""
    picture, several = upright_rgb(image), False
    with suppress(Exception):  # damage after the first frame does not make that frame unreadable
        several = image.format in FORMATS_WITH_FRAMES and getattr(image, "is_animated", False)
        if several and image.format == "TIFF":
            picture = picture.copy()
            image.seek(1)
            several = not image.getexif().get(TIFF_SUBFILE_TYPE, 0) & TIFF_PREVIEW_OR_MASK
    if several:
        picture.info[SEVERAL_FRAMES] = True
    return picture


def has_several_frames(image: Image.Image) -> bool:
    """Whether `decode` took this image from an animation or a file of several pages."""
    return image.info.get(SEVERAL_FRAMES) is True


def brightest_of_16_bits(image: Image.Image) -> int:
    """The highest value in the file that `decode` took this image from, if that is 16-bit grey. Otherwise 0."""
    return value if isinstance(value := image.info.get(BRIGHTEST), int) else 0


def raw(path: Path) -> Image.Image:
    """The values as they are stored, for a file whose pixels are not colours."""
    with _opened(path) as image:
        headers.load(image)
        return image


def measure(source: Path | Upload) -> tuple[tuple[int, int], int]:
    """The size that the image is stored at, and the EXIF orientation that `decode` will apply."""
    with _opened(source) as image:
        if image.format == "TIFF":  # Pillow turns these itself, and gives their upright size
            return image.size, 1
        return image.size, orientation if (
            orientation := image.getexif().get(ORIENTATION)
        ) in TURNS else 1


def upright_size(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (stored[1], stored[0]) if orientation >= 5 else stored


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(Image.Transpose[TURNS[orientation]]) if orientation in TURNS else image


@contextmanager
def _opened(source: Path | Upload) -> Iterator[ImageFile.ImageFile]:
    if isinstance(source, Path) and source.suffix.lower() in HEIC_SUFFIXES:
        extras.require("heic", source)
    name = str(source) if isinstance(source, Path) else source.name
    with (
        _naming_faults(name),
        source.open("rb") if isinstance(source, Path) else nullcontext(source.file) as file,
    ):
        yield headers.open_image(file, name, MAX_PIXELS)


def identify(file: BinaryIO, name: str, max_pixels: int) -> Image.Image:
    """Read only the header."""
    with _naming_faults(name):
        return headers.open_image(file, name, max_pixels)


@contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        raise UnreadableImage(
            name, getattr(error, "strerror", None) or str(error).rstrip(".")
        ) from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, scale deep grey to 8 bits, lay transparency over white, and convert to sRGB."""
    profile, stored_mode, marks = image.info.get("icc_profile"), image.mode, {}
    if image.getexif().get(ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
        marks = {} if image.mode == "F" else {BRIGHTEST: int(values.max())}
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = colour_profiles.to_srgb(image, profile, stored_mode)
    picture.info.update(marks.items())
    return picture


def from_pillow(image: Image.Image, name: str) -> Image.Image:
    """A caller's image, whose file Pillow may read only now."""
    with _naming_faults(name):
        image.load()
        if not image.width * image.height:
            raise UnreadableImage(name, "the image has no pixels")
        return upright_rgb(image)


def from_array(array: np.ndarray) -> Image.Image:
    layout = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not layout or not array.size:
        raise ResnetkitError(
            f"An image array must be uint8, shaped (height, width) or (height, width, 1, 3 or 4); "
            f"this one is {array.dtype}, shaped {array.shape}."
        )
    return upright_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
