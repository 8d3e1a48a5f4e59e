"""The one image decoder: any supported file becomes the upright 8-bit RGB picture of a viewer.

A file is first opened as far as its header, where its size is checked. Then its pixels are loaded,
and last come its orientation, depth, transparency and colour profile.

Pillow's global settings belong to the host program, and stay untouched. `Image.open` enforces
`Image.MAX_IMAGE_PIXELS`, and raising that even for a moment would remove the protection of the
host's other threads. So each format's reader is called directly, under a limit of our own.
"""

import contextlib
import functools
import importlib
import io
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, TooManyPixels, UnreadableImage

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
HEIC_SUFFIXES = (".heic", ".heif")
OTHER_SUFFIXES = (".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm")
SUFFIXES = (*JPEG_SUFFIXES, *OTHER_SUFFIXES, *HEIC_SUFFIXES)
# Content decides the format, but only among these: some of Pillow's other readers start programs.
PLUGINS = ("Jpeg", "Png", "WebP", "Tiff", "Bmp", "Gif", "Avif", "Ppm")
NOT_THIS_FORMAT = (SyntaxError, IndexError, TypeError, struct.error)  # from Pillow's readers
CHANNEL_COUNTS = (1, 3, 4)  # of an array: grey, RGB or RGBA

# What takes a picture upright, for each EXIF orientation. Orientation 1 is upright already.
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height

# Formats whose later frames are pictures too. In JPEG and HEIC they are previews and depth maps.
FORMATS_WITH_FRAMES = ("GIF", "TIFF", "PNG", "WEBP", "AVIF")
TIFF_PREVIEW_OR_MASK = 0b101  # bits of the tag NewSubfileType
FIRST_FRAME_ONLY = "has several frames or pages, and only the first is used"
# Keys in a decoded image's `info`, for what the check reports about its file.
SEVERAL_FRAMES_KEY = "resnetkit_several_frames"
BRIGHTEST_KEY = "resnetkit_brightest"

PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
SRGB_TOLERANCE = 2  # editions of the sRGB profile differ by up to this many levels, by rounding


@dataclass(frozen=True)
class Upload:
    """An open file, such as an upload or a member of a shard. Its name is only for messages."""

    name: str
    file: BinaryIO


def decode(source: Path | Upload, short_side: int | None = None) -> Image.Image:
    """Return a file's first frame as upright RGB, or raise `UnreadableImage`.

    Given the `short_side` that the caller will shrink it to, a large JPEG is decoded at a fraction
    of its size. That is never under twice the side, so the caller's filter decides the result.
    """
    with _opened(source) as image:
        if short_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * short_side, 2 * short_side))
        _load(image)
        return _first_frame(image)


def raw(path: Path) -> Image.Image:
    """Return the values as they are stored, for a file whose pixels are not colours."""
    with _opened(path) as image:
        _load(image)
        return image


def from_pillow(image: Image.Image, name: str) -> Image.Image:
    """Return a caller's image as upright RGB. Pillow may read its file only now."""
    with _as_unreadable(name):
        image.load()
        if not image.width or not image.height:
            raise UnreadableImage(name, "the image has no pixels")
        return upright_rgb(image)


def from_array(array: np.ndarray) -> Image.Image:
    """Return uint8 (H, W) or (H, W, C) as an RGB image."""
    has_channels = array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS
    if array.dtype != np.uint8 or not (array.ndim == 2 or has_channels) or not array.size:
        raise ResnetkitError(
            "An image array must be uint8, shaped (height, width) or (height, width, 1, 3 or 4); "
            f"this one is {array.dtype}, shaped {array.shape}."
        )
    if has_channels and array.shape[2] == 1:
        array = array[..., 0]
    return upright_rgb(Image.fromarray(array))


def has_several_frames(image: Image.Image) -> bool:
    """Return whether `decode` took this image from an animation or a file of several pages."""
    return image.info.get(SEVERAL_FRAMES_KEY) is True


def brightest_of_16_bits(image: Image.Image) -> int:
    """Return the highest value in the 16-bit grey file that this was decoded from, or else 0."""
    brightest = image.info.get(BRIGHTEST_KEY)
    return brightest if isinstance(brightest, int) else 0


# Sizes and orientations


def measure(source: Path | Upload) -> tuple[tuple[int, int], int]:
    """Return the size that an image is stored at, and the orientation that `decode` will apply."""
    with _opened(source) as image:
        if image.format == "TIFF":  # Pillow rotates these itself, and gives their upright size
            return image.size, 1
        stored_size = image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return stored_size, orientation if orientation in TRANSPOSITIONS else 1


def upright_size(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the width and height once an EXIF orientation is applied."""
    width, height = stored
    return (height, width) if orientation in SIDEWAYS else (width, height)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the image rotated and mirrored as an EXIF orientation says."""
    return image.transpose(TRANSPOSITIONS[orientation]) if orientation in TRANSPOSITIONS else image


# Opening and loading


def identify(file: BinaryIO, name: str, max_pixels: int) -> ImageFile.ImageFile:
    """Read only a file's header. Raise `UnreadableImage` for a bad one, or for too many pixels."""
    with _as_unreadable(name):
        file.seek(0)
        for reader in _readers(file.read(16)):
            file.seek(0)
            try:
                image = reader(file)
            except NOT_THIS_FORMAT:
                continue
            except Image.DecompressionBombError:  # GIF and WebP apply the host's limit themselves
                limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
                raise TooManyPixels(name, f"over the limit of {limit:,} pixels") from None
            if image.width * image.height > max_pixels:
                raise TooManyPixels(name, f"over the limit of {max_pixels:,} pixels")
            return image
        if file.seek(0, os.SEEK_END) == 0:
            raise UnreadableImage(name, "the file is empty")
        raise UnreadableImage(name, "not an image of a supported kind")


def _readers(first_bytes: bytes) -> Iterator[Callable[[BinaryIO], ImageFile.ImageFile]]:
    """Yield the readers that recognise the start of a file."""
    for plugin in PLUGINS:
        if plugin.upper() not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        reader, accepts = Image.OPEN[plugin.upper()]
        if accepts is None or accepts(first_bytes) is True:  # a string means a missing codec
            yield reader  # type: ignore[misc]
    if first_bytes[4:8] == b"ftyp" and extras.installed("heic"):
        # It is not registered with Pillow, since that would change the host's `Image.open`.
        from pi_heif import HeifImageFile

        yield HeifImageFile


@contextlib.contextmanager
def _opened(source: Path | Upload) -> Iterator[ImageFile.ImageFile]:
    """Give the image with its header read. Any failure in the block becomes `UnreadableImage`."""
    if isinstance(source, Upload):
        with _as_unreadable(source.name):
            yield identify(source.file, source.name, MAX_PIXELS)
        return
    if source.suffix.lower() in HEIC_SUFFIXES:
        extras.require("heic", source)
    with _as_unreadable(str(source)), source.open("rb") as file:
        yield identify(file, str(source), MAX_PIXELS)


@contextlib.contextmanager
def _as_unreadable(name: str) -> Iterator[None]:
    """Turn any error into `UnreadableImage`: Pillow's decoders raise many types on damaged data."""
    try:
        yield
    except UnreadableImage:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UnreadableImage(name, reason) from error


def _load(image: ImageFile.ImageFile) -> None:
    """Decode the pixels of an image that `identify` accepted."""
    host_limit = Image.MAX_IMAGE_PIXELS
    if image.format == "TIFF" and host_limit and image.width * image.height > host_limit:
        # The TIFF reader applies the host's limit when it allocates the pixels, so we allocate.
        tags = image.tag_v2  # type: ignore[attr-defined]
        stored_size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored_size).im
    image.load()


def _first_frame(image: ImageFile.ImageFile) -> Image.Image:
    """Return the loaded frame as upright RGB, marked if the file has more."""
    picture = upright_rgb(image)
    has_more = False
    with contextlib.suppress(Exception):  # damage after the first frame leaves that one readable
        has_more = image.format in FORMATS_WITH_FRAMES and getattr(image, "is_animated", False)
        if has_more and image.format == "TIFF":
            picture = picture.copy()  # it may be `image` itself, which now moves on
            image.seek(1)
            second_page_type = image.getexif().get(ExifTags.Base.NewSubfileType, 0)
            has_more = not second_page_type & TIFF_PREVIEW_OR_MASK
    if has_more:
        picture.info[SEVERAL_FRAMES_KEY] = True
    return picture


# From stored values to what a viewer shows


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image upright, in 8 bits, with any transparency laid over white, and in sRGB."""
    profile, stored_mode = image.info.get("icc_profile"), image.mode
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    brightest = 0.0
    if stored_mode.startswith(("I", "F")):  # grey, as integers of 16 or 32 bits or as floats
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        brightest = float(values.max())
        white = max(1.0 if stored_mode == "F" else 65535.0, brightest)
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = _to_srgb(image, profile, stored_mode)
    if stored_mode.startswith("I"):
        picture.info[BRIGHTEST_KEY] = int(brightest)
    return picture


def _to_srgb(image: Image.Image, profile: object, stored_mode: str) -> Image.Image:
    """Return the image as RGB. A profile is ignored if broken, or for another colour space."""
    transform = _srgb_transform(profile) if profile and isinstance(profile, bytes) else None
    if transform is None or transform.input_mode != _colour_space(stored_mode):
        return _in_mode(image, "RGB")
    return transform.apply(_in_mode(image, transform.input_mode))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert the image, without the copy that Pillow makes if it has that mode already."""
    return image if image.mode == mode else image.convert(mode)


def _colour_space(mode: str) -> str:
    if mode in ("CMYK", "LAB"):
        return mode
    return "RGB" if mode.startswith("P") else Image.getmodebase(mode)


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes) -> "ImageCmsTransform | None":
    """Return the transform from an ICC profile to sRGB, or None if it is unusable or is sRGB."""
    from PIL import ImageCms  # which loads LittleCMS

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space.strip()]
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (ImageCms.PyCMSError, OSError, ValueError, KeyError, ImportError):
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colour_cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(len(levels), -1, 3)
    samples = Image.fromarray(colour_cube).convert(mode)
    change = np.asarray(transform.apply(samples), np.int16) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None
