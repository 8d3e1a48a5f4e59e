"""One pass over a caller's images: whether they can be used, what to call them, and a digest of their content."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.python_images import PythonImages, SmallImages, channels_last

SMALL_SIDE = 64  # up to this many pixels, images count as CIFAR-sized
MAX_SMALL_BYTES = 4 << 30
ROUNDING = 0.01  # by which resizing may take a float image outside its range
# Floats that reach this are on the scale from 0 to 255. A largest value between 1 and this fits neither scale.
LEAST_MAXIMUM_OF_255 = 16


@dataclass(frozen=True)
class Images:
    names: list[str]
    source: ImageSource
    digest: bytes = b""  # empty for files, whose names and lengths stand for them
    small: bool = False


def is_image(value: Any) -> bool:
    return (
        isinstance(value, str | os.PathLike | bytes | Image.Image) or getattr(value, "ndim", 0) >= 2
    )


def of_paths(paths: list[str], root: str | None = None) -> Images:
    """Named from the folder that holds them all, as they would be if that folder were DATA."""
    absolute = [os.path.abspath(path) for path in paths]  # noqa: PTH100 - links keep their own names
    try:
        top = os.path.commonpath(
            [*map(os.path.dirname, absolute), *([Path(root).absolute()] if root else [])]
        )
    except ValueError:  # on different drives
        return Images(absolute, Files(Path()))
    return Images(
        [path[len(top) :].lstrip(os.sep).replace(os.sep, "/") for path in absolute],
        Files(Path(top)),
    )


def of_objects(what: str, count: int, fetch: Callable[[int], Any], reporter: Reporter) -> Images:
    names = [f"#{row}" for row in range(count)]
    digest, low, high = hashlib.sha256(), np.inf, -np.inf
    sizes: set[tuple[int, ...] | None] = set()  # None stands for a file
    whole_numbers = True
    for row in range(count):
        item = fetch(row)
        if isinstance(item, str | os.PathLike | bytes):
            digest.update(item if isinstance(item, bytes) else os.fsencode(Path(item).name))
            sizes.add(None)
        elif isinstance(item, Image.Image):
            digest.update(_content(item))
            sizes.add(item.size[::-1])
        elif item is not None:
            array = _checked_array(what, row, item)
            digest.update(repr(array.shape).encode() + array.tobytes())
            sizes.add(array.shape[:2])
            if array.dtype != np.uint8:
                low, high = np.minimum(low, array.min()), np.maximum(high, array.max())
                whole_numbers &= array.dtype.kind in "iu"
        if row % 256 == 255:
            reporter.advance("reading", row + 1, count)
    source = PythonImages(names, fetch, _scale(what, low, high, whole_numbers))
    small = all(size and max(size) <= SMALL_SIDE for size in sizes)
    return Images(
        names,
        (small and len(sizes) == 1 and _stacked(names, source)) or source,
        digest.digest(),
        small,
    )


def _content(image: Image.Image) -> bytes:
    try:
        return repr((image.size, image.mode, image.getpalette())).encode() + image.tobytes()
    except (OSError, ValueError):  # the check reports it as unreadable
        return b""


def _checked_array(what: str, row: int, item: Any) -> np.ndarray:
    if not (isinstance(item, np.ndarray) or hasattr(item, "detach")):
        raise ResnetkitError(
            f"Image {row} of {what} is of type {type(item).__name__}. An image is a path, a Pillow image, an array, "
            "a tensor or a file's bytes."
        )
    if (array := channels_last(item)) is None or array.dtype.kind not in "buif":
        raise ResnetkitError(
            f"Image {row} of {what} is {item.dtype}, shaped {tuple(item.shape)}. An image holds numbers, shaped "
            "(height, width), or with 1, 3 or 4 channels before or after those."
        )
    return array


def _scale(what: str, low: float, high: float, whole_numbers: bool) -> float:
    """What takes the values of all the arrays that are not uint8 to the range from 0 to 255."""
    if low > high:  # there are none
        return 1
    if not whole_numbers and low >= -ROUNDING and high <= 1 + ROUNDING:
        return 255
    if low >= 0 and high <= 255 + ROUNDING and (whole_numbers or high >= LEAST_MAXIMUM_OF_255):
        return 1
    cause = (
        "They look normalised, and resnetkit normalises images itself: leave out Normalize. "
        if low < 0
        else ""
    )
    raise ResnetkitError(
        f"The images of {what} have values from {low:.3g} to {high:.3g}. {cause}Give uint8, or floats from 0 to 1."
    )


def _stacked(names: list[str], source: ImageSource) -> SmallImages | None:
    try:
        first = np.asarray(source.image(names[0]))
        if first.nbytes * len(names) > MAX_SMALL_BYTES:
            return None
        pixels = np.empty((len(names), *first.shape), np.uint8)
        for row, name in enumerate(names):
            if (
                image := np.asarray(source.image(name))
            ).shape != first.shape:  # its EXIF has turned it
                return None
            pixels[row] = image
    except UnreadableImage:
        return None
    return SmallImages(names, pixels)
