"""The forms in which a caller may give images to predict on."""

import io
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from resnetkit.config.card import Windowing
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.data import arrays, decode
from resnetkit.data.deep import Decoded
from resnetkit.data.transforms import window

ImageInput = PathLike | Image.Image | np.ndarray | bytes | BinaryIO  # or a torch tensor
Readable = Path | decode.Upload | Image.Image | np.ndarray  # what each of those is turned into


def as_inputs(images: ImageInput | Iterable[ImageInput]) -> list[Any]:
    """Return one image or many as a list. An array or a tensor with four axes is many."""
    if hasattr(images, "ndim") and hasattr(images, "shape") and hasattr(images, "dtype"):
        is_many = images.ndim == 4 or images.dtype == object
    elif isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read"):
        is_many = False
    else:
        is_many = isinstance(images, Iterable)
    return list(images) if is_many else [images]  # type: ignore[arg-type]


class ImageInputs:
    """A caller's images, read by position as a `Split`'s are, for a model with this `windowing`."""

    pixels = None  # they are never one array of the network's input size, as a split's can be

    def __init__(self, inputs: Sequence[ImageInput | decode.Upload], windowing: Windowing) -> None:
        self.names = [_name(image) for image in inputs]
        self.with_several_frames: set[int] = set()  # positions, among those read so far
        self.warnings: dict[int, str] = {}  # likewise
        self._windowing = windowing
        self._inputs = [_readable(image) for image in inputs]
        # A Pillow image decodes itself on first use, and may be in the list twice.
        self._pillow_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._inputs)

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        """Return the upright RGB image. Given a `short_side` to shrink to, it may come smaller."""
        name = self.names[index] or "the image"
        picture = window.to_picture(self._read(index, short_side), self._windowing, name)
        if window.has_several_frames(picture):
            self.with_several_frames.add(index)
        warning = window.warning_of(picture)
        if warning:
            self.warnings[index] = warning
        return picture

    def original_size(self, index: int) -> tuple[int, int]:
        """Return the upright width and height, of which `image` may give a fraction."""
        source = self._inputs[index]
        if isinstance(source, np.ndarray | Image.Image):
            return self._read(index).size
        return decode.upright_size(*decode.measure(source))

    def _read(self, index: int, short_side: int | None = None) -> Decoded:
        source = self._inputs[index]
        if isinstance(source, np.ndarray):
            has_window = self._windowing.window is not None
            return decode.from_array(source) if has_window else arrays.as_8_bit_image(source)
        if isinstance(source, Image.Image):
            with self._pillow_lock:
                return decode.from_pillow(source, "the image")
        return decode.read(source, short_side)


def is_pipe(path: Path) -> bool:
    """Return whether `path` is something like /dev/stdin, which can be read only once."""
    try:
        return path.is_fifo()
    except OSError:  # decoding will name the fault
        return False


def _name(image: object) -> str | None:
    """Return the path to show in an answer, if the image has one."""
    if isinstance(image, decode.Upload):
        return image.name
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def _readable(image: Any) -> Readable:
    """Return the image in a form that the decoder takes, and that can be read more than once."""
    if isinstance(image, decode.Upload | Image.Image | np.ndarray):
        return image
    if isinstance(image, str | os.PathLike):
        path = Path(image)
        return decode.Upload(str(path), io.BytesIO(path.read_bytes())) if is_pipe(path) else path
    if hasattr(image, "numpy"):  # a torch tensor, whose channels come first as a rule
        array = arrays.channels_last(image)
        return arrays.to_numpy(image) if array is None else array  # which the decoder refuses
    is_binary_file = hasattr(image, "read") and not isinstance(image, io.TextIOBase)
    content = image.read() if is_binary_file else image
    if isinstance(content, bytes | bytearray | memoryview):
        return decode.Upload("the image", io.BytesIO(content))
    raise ResnetkitError(
        "An image must be a path, a Pillow image, an array or tensor, or a file's content as "
        f"bytes or a binary file object, not {type(image).__name__}."
    )
