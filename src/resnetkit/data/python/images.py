"""One pass over a caller's images: whether they can be used, their names, and their digest."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from resnetkit.config.card import EIGHT_BITS
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data.arrays import ValueRange, channels_last
from resnetkit.data.deep import RawImage
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.python_images import PythonImages, SmallImages
from resnetkit.data.transforms.window import to_picture

SMALL_SIDE = 64  # up to this many pixels, images count as CIFAR-sized
MAX_SMALL_BYTES = 4 << 30


@dataclass(frozen=True)
class GivenImages:
    names: list[str]
    source: ImageSource
    digest: bytes = b""  # empty for files, whose names and lengths stand for them
    are_small: bool = False


def could_be_image(value: Any) -> bool:
    is_file_or_picture = isinstance(value, str | os.PathLike | bytes | Image.Image)
    return is_file_or_picture or getattr(value, "ndim", 0) >= 2


def of_paths(paths: list[str], root: str | None = None) -> GivenImages:
    """Name files from the folder that holds them all, as they would be if that were DATA."""
    absolute = [os.path.abspath(path) for path in paths]  # noqa: PTH100 - links keep their names
    holders = list(map(os.path.dirname, absolute))
    if root:
        holders.append(str(Path(root).absolute()))
    try:
        top = os.path.commonpath(holders)
    except ValueError:  # they are on different drives
        return GivenImages(absolute, Files(Path()))
    names = [path[len(top) :].lstrip(os.sep).replace(os.sep, "/") for path in absolute]
    return GivenImages(names, Files(Path(top)))


def of_objects(
    what: str, count: int, fetch: Callable[[int], Any], reporter: Reporter
) -> GivenImages:
    """Name images by their positions. `what` says in messages whose they are."""
    digest, values = hashlib.sha256(), ValueRange()
    sizes: set[tuple[int, ...] | None] = set()  # None stands for a file
    for row in range(count):
        image = fetch(row)
        if isinstance(image, str | os.PathLike | bytes):
            digest.update(image if isinstance(image, bytes) else os.fsencode(Path(image).name))
            sizes.add(None)
        elif isinstance(image, Image.Image):
            digest.update(_content(image))
            sizes.add((image.height, image.width))
        elif image is not None:
            pixels = _checked_array(what, row, image)
            digest.update(repr(pixels.shape).encode() + pixels.tobytes())
            sizes.add(pixels.shape[:2])
            if pixels.dtype != np.uint8:
                values.add(pixels)
        if (row + 1) % 256 == 0:
            reporter.advance("reading", row + 1, count)

    names = [f"#{row}" for row in range(count)]
    source: ImageSource = PythonImages(names, fetch, values.scale(what))
    are_small = all(size and max(size) <= SMALL_SIDE for size in sizes)
    if are_small and len(sizes) == 1:
        source = _stacked(names, source) or source
    return GivenImages(names, source, digest.digest(), are_small)


def _content(image: Image.Image) -> bytes:
    try:
        return repr((image.size, image.mode, image.getpalette())).encode() + image.tobytes()
    except (OSError, ValueError):  # the check reports it as unreadable
        return b""


def _checked_array(what: str, row: int, image: Any) -> np.ndarray:
    if not (isinstance(image, np.ndarray) or hasattr(image, "detach")):
        raise ResnetkitError(
            f"Image {row} of {what} is of type {type(image).__name__}. An image is a path, a "
            "Pillow image, an array, a tensor or a file's bytes."
        )
    pixels = channels_last(image)
    if pixels is None or pixels.dtype.kind not in "buif":
        raise ResnetkitError(
            f"Image {row} of {what} is {image.dtype}, shaped {tuple(image.shape)}. An image holds "
            "numbers, shaped (height, width), or with 1, 3 or 4 channels before or after those."
        )
    return pixels


def _stacked(names: list[str], source: ImageSource) -> SmallImages | None:
    """Return the images as one array, if they are readable, 8-bit, of one size and not too many."""
    try:
        first = np.asarray(source.image(names[0]))
        if first.nbytes * len(names) > MAX_SMALL_BYTES:
            return None
        pixels = np.empty((len(names), *first.shape), np.uint8)
        for row, name in enumerate(names):
            decoded = source.read(name)
            if isinstance(decoded, RawImage) and decoded.needs_window:
                return None
            image = np.asarray(to_picture(decoded, EIGHT_BITS, name))
            if image.shape != first.shape:  # its EXIF orientation has turned it
                return None
            pixels[row] = image
    except UnreadableImage:
        return None
    return SmallImages(names, pixels)
