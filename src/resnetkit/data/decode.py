"""The one image decoder: any supported file becomes an upright image.

A file is first opened as far as its header, where its size is checked. Then its pixels are loaded,
and last come its orientation, transparency and colour profile. An ordinary file is then 8-bit RGB,
as in a viewer. A deep one keeps its values until `transforms.window` makes a picture of them.

Pillow's global settings belong to the host program, and stay untouched. `Image.open` enforces
`Image.MAX_IMAGE_PIXELS`, and raising that even for a moment would remove the protection of the
host's other threads. So each format's reader is called directly, under a limit of our own. Some
readers apply the host's limit themselves, and then the message names it.
"""

import contextlib
import importlib
import logging
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile

from resnetkit.config.card import EIGHT_BITS, Windowing
from resnetkit.core import extras
from resnetkit.core.errors import MAX_PIXELS, ResnetkitError, TooManyPixels, UnreadableImage
from resnetkit.data import colours, deep
from resnetkit.data.deep import Decoded, RawImage
from resnetkit.data.transforms import window

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
HEIC_SUFFIXES = (".heic", ".heif")
OTHER_SUFFIXES = (".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm")
SUFFIXES = (*JPEG_SUFFIXES, *OTHER_SUFFIXES, *HEIC_SUFFIXES)
# Content decides the format, but only among these: some of Pillow's other readers start programs.
PLUGINS = ("Jpeg", "Png", "WebP", "Tiff", "Bmp", "Gif", "Avif", "Ppm")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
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
MIRRORED_ACROSS = (2, 3, 6, 7)  # after any such swap
MIRRORED_DOWN = (3, 4, 7, 8)
ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # in `info`

# Formats whose later frames are pictures too. In JPEG and HEIC they are previews and depth maps.
FORMATS_WITH_FRAMES = ("GIF", "TIFF", "PNG", "WEBP", "AVIF")
FIRST_FRAME_ONLY = "has several frames or pages, and only the first is used"

# Both log what they cannot read, which we report ourselves. With no handler, Python prints that.
logging.getLogger("PIL").addHandler(logging.NullHandler())
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Upload:
    """An open file, such as an upload or a member of a shard. Its name is only for messages."""

    name: str
    file: BinaryIO


def decode(
    source: Path | Upload, short_side: int | None = None, windowing: Windowing = EIGHT_BITS
) -> Image.Image:
    """Return a file as the 8-bit RGB that a model with this `windowing` gets."""
    name = source.name if isinstance(source, Upload) else str(source)
    return window.to_picture(read(source, short_side), windowing, name)


def read(source: Path | Upload, short_side: int | None = None) -> Decoded:
    """Return a file's first frame upright, with all its bits, or raise `UnreadableImage`.

    Given the `short_side` that the caller will shrink it to, a large JPEG is decoded at a fraction
    of its size. That is never under twice the side, so the caller's filter decides the result.
    """
    with _opened(source) as image:
        assert image.fp
        file = cast(BinaryIO, image.fp)
        if deep.needs_tifffile(image):
            return _oriented(*deep.read_tiff(file))
        if deep.needs_own_reader(image):
            stored = deep.read_png_or_ppm(image, file)
            return _oriented(stored, _orientation(image))
        if short_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * short_side, 2 * short_side))
        _load(image)
        return _first_frame(image)


def is_deep(source: Path | Upload) -> bool:
    """Return whether a file's header says that it has over 8 bits a value."""
    try:
        with _opened(source) as image:
            return deep.is_deep(image)
    except UnreadableImage:  # decoding reports it
        return False


def raw(path: Path) -> Image.Image:
    """Return the values as they are stored, for a file whose pixels are not colours."""
    with _opened(path) as image:
        _load(image)
        return image


def from_pillow(image: Image.Image, name: str) -> Decoded:
    """Return a caller's image upright. Pillow may read its file only now."""
    with _as_unreadable(name):
        image.load()
        if not image.width or not image.height:
            raise UnreadableImage(name, "the image has no pixels")
        return _upright(image)


def check_array(array: np.ndarray) -> None:
    """Refuse an array that is no image."""
    has_channels = array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS
    if array.dtype.kind not in "uif" or not (array.ndim == 2 or has_channels) or not array.size:
        raise ResnetkitError(
            "An image array must be of numbers, shaped (height, width) or (height, width, 1, 3 or "
            f"4); this one is {array.dtype}, shaped {array.shape}."
        )


def from_array(array: np.ndarray) -> Decoded:
    """Return (H, W) or (H, W, C) as an image. Any type but uint8 is deep."""
    check_array(array)
    if array.dtype != np.uint8:
        return deep.of_bands(np.atleast_3d(array))
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return _upright(Image.fromarray(array))


# Sizes and orientations


def measure(source: Path | Upload) -> tuple[tuple[int, int], int]:
    """Return the size that an image is stored at, and the orientation that `decode` will apply."""
    with _opened(source) as image:
        if image.format == "TIFF":  # Pillow rotates these itself, and gives their upright size
            return image.size, 1
        return image.size, _orientation(image)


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
            except Image.DecompressionBombError:
                host_limit = 2 * (Image.MAX_IMAGE_PIXELS or max_pixels)
                if host_limit >= max_pixels:
                    raise _over_the_limit(name, max_pixels) from None
                remedy = ", which is twice PIL.Image.MAX_IMAGE_PIXELS; your program can raise that"
                raise _over_the_limit(name, host_limit, remedy) from None
            if image.width * image.height > max_pixels:
                raise _over_the_limit(name, max_pixels)
            return image
        if file.seek(0, os.SEEK_END) == 0:
            raise UnreadableImage(name, "the file is empty")
        raise UnreadableImage(name, "not an image of a supported kind")


def _over_the_limit(name: str, limit: int, remedy: str = "") -> TooManyPixels:
    return TooManyPixels(name, f"over the limit of {limit:,} pixels{remedy}")


def _readers(first_bytes: bytes) -> Iterator[Callable[[BinaryIO], ImageFile.ImageFile]]:
    """Yield the readers that recognise the start of a file."""
    for plugin in PLUGINS:
        if plugin.upper() not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        reader, accepts = Image.OPEN[plugin.upper()]
        if accepts is None or accepts(first_bytes) is True:  # a string means a missing codec
            yield reader  # type: ignore[misc]
    if first_bytes.startswith(TIFF_SIGNATURES):
        yield deep.TiffHeader
    if first_bytes[4:8] == b"ftyp" and extras.installed("heic"):
        # It is not registered with Pillow, since that would change the host's `Image.open`.
        from pillow_heif import HeifImageFile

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


def _first_frame(image: ImageFile.ImageFile) -> Decoded:
    """Return the loaded frame upright, marked if the file has more."""
    decoded = _upright(image)
    has_more = False
    with contextlib.suppress(Exception):  # damage after the first frame leaves that one readable
        has_more = image.format in FORMATS_WITH_FRAMES and getattr(image, "is_animated", False)
        if has_more and image.format == "TIFF":
            if decoded is image:  # which now moves on
                decoded = image.copy()
            image.seek(1)
            second_page_type = image.getexif().get(ExifTags.Base.NewSubfileType, 0)
            has_more = not second_page_type & deep.PREVIEW_OR_MASK
    if isinstance(decoded, RawImage):
        return replace(decoded, has_several_frames=has_more)
    if has_more:
        decoded.info[window.SEVERAL_FRAMES_KEY] = True
    return decoded


# From a loaded image to an upright one


def _upright(image: Image.Image) -> Decoded:
    """Return the image upright: in RGB if it is an ordinary picture, or else as its values."""
    profile, is_tiff = image.info.get("icc_profile"), image.format == "TIFF"
    orientation = _orientation(image)
    if orientation != 1:
        image = apply_orientation(image, orientation)
        for key in ORIENTATION_KEYS:  # so that it is not applied again
            image.info.pop(key, None)
    if image.mode.startswith(("I", "F")):
        return RawImage(np.asarray(image), profile=profile)
    has_alpha = image.mode in ("RGBA", "LA")
    if has_alpha and deep.is_measurement(np.asarray(image.getchannel("A")), is_tiff):
        return deep.of_bands(np.asarray(image), is_tiff=is_tiff, profile=profile)
    return colours.as_srgb(image, profile, image.mode)


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. As in a viewer, it is 1 if that cannot be read."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (*NOT_THIS_FORMAT, ValueError):
        return 1
    return orientation if orientation in TRANSPOSITIONS else 1


def _oriented(raw: RawImage, orientation: int) -> RawImage:
    """Do to stored values what `apply_orientation` does to a picture."""

    def upright(array: np.ndarray) -> np.ndarray:
        if orientation in SIDEWAYS:
            array = array.swapaxes(0, 1)
        if orientation in MIRRORED_ACROSS:
            array = array[:, ::-1]
        return array[::-1] if orientation in MIRRORED_DOWN else array

    alpha = None if raw.alpha is None else upright(raw.alpha)
    return replace(raw, values=upright(raw.values), alpha=alpha)
