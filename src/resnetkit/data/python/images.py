"""One pass over a caller's images: whether they can be used, their names, and their digest."""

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
# Floats that reach this run from 0 to 255. A largest value between 1 and this fits neither scale.
LEAST_MAXIMUM_OF_255 = 16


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
    digest, lowest, highest, are_integers = hashlib.sha256(), np.inf, -np.inf, True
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
                lowest = np.minimum(lowest, pixels.min())  # unlike `min`, this keeps a NaN
                highest = np.maximum(highest, pixels.max())
                are_integers &= pixels.dtype.kind in "iu"
        if (row + 1) % 256 == 0:
            reporter.advance("reading", row + 1, count)

    names = [f"#{row}" for row in range(count)]
    source: ImageSource = PythonImages(names, fetch, _scale(what, lowest, highest, are_integers))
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


def _scale(what: str, lowest: float, highest: float, are_integers: bool) -> float:
    """Return what takes all the arrays that are not uint8 to the range from 0 to 255."""
    if lowest > highest:  # there are none
        return 1
    if not are_integers and lowest >= -ROUNDING and highest <= 1 + ROUNDING:
        return 255
    could_reach_255 = are_integers or highest >= LEAST_MAXIMUM_OF_255
    if lowest >= 0 and highest <= 255 + ROUNDING and could_reach_255:
        return 1
    message = f"The images of {what} have values from {lowest:.3g} to {highest:.3g}. "
    if lowest < 0:
        message += "They look normalised, which resnetkit does itself: leave out Normalize. "
    raise ResnetkitError(f"{message}Give uint8, or floats from 0 to 1.")


def _stacked(names: list[str], source: ImageSource) -> SmallImages | None:
    """Return the images as one array, if they are readable, of one size and not too many."""
    try:
        first = np.asarray(source.image(names[0]))
        if first.nbytes * len(names) > MAX_SMALL_BYTES:
            return None
        pixels = np.empty((len(names), *first.shape), np.uint8)
        for row, name in enumerate(names):
            image = np.asarray(source.image(name))
            if image.shape != first.shape:  # its EXIF orientation has turned it
                return None
            pixels[row] = image
    except UnreadableImage:
        return None
    return SmallImages(names, pixels)
