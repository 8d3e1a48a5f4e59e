"""The forms in which a caller may give images to predict on."""

import contextlib
import io
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.data import decode

ImageInput = (
    PathLike | Image.Image | np.ndarray | bytes | BinaryIO
)  # or a torch tensor, which converts to an array
Readable = Path | decode.Upload | Image.Image | np.ndarray


def as_inputs(images: ImageInput | Iterable[ImageInput]) -> list[Any]:
    """One image or many, as a list. An array or tensor with four axes is many."""
    if hasattr(images, "ndim") and hasattr(images, "shape") and hasattr(images, "dtype"):
        many = images.ndim == 4 or images.dtype in (object,)
    else:
        many = isinstance(images, Iterable) and not isinstance(
            images, str | bytes | bytearray | memoryview
        )
        many = many and not hasattr(images, "read")
    return list(images) if many else [images]  # type: ignore[arg-type]


class ImageInputs:
    """A caller's images, read by position."""

    pixels = None  # they are never one array of the network's input size, as a split's can be

    def __init__(self, inputs: Sequence[ImageInput | decode.Upload]) -> None:
        self.names = list(map(_name, inputs))
        self._inputs = list(map(_readable, inputs))
        self.with_several_frames: set[int] = set()  # of those read so far
        self._lazily_decoded = (
            threading.Lock()
        )  # a Pillow image decodes on first use, and may be listed twice

    def __len__(self) -> int:
        return len(self._inputs)

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        given = self._inputs[index]
        if isinstance(given, np.ndarray):
            return decode.from_array(given)
        if isinstance(given, Image.Image):
            with self._lazily_decoded:
                return decode.from_pillow(given, "the image")
        image = decode.decode(given, short_side)
        if decode.has_several_frames(image):
            self.with_several_frames.add(index)
        return image

    def original_size(self, index: int) -> tuple[int, int]:
        """The upright width and height. `image` may decode a large file at a fraction of them."""
        given = self._inputs[index]
        if isinstance(given, np.ndarray | Image.Image):
            return self.image(index).size
        return decode.upright_size(*decode.measure(given))


def is_pipe(path: Path) -> bool:
    """Such as /dev/stdin, which can be read only once."""
    with contextlib.suppress(OSError):  # decoding names the fault
        return path.is_fifo()
    return False


def _name(given: object) -> str | None:
    if isinstance(given, decode.Upload):
        return given.name
    return os.fspath(given) if isinstance(given, str | os.PathLike) else None


def _readable(given: Any) -> Readable:
    if isinstance(given, decode.Upload | Image.Image | np.ndarray):
        return given
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        return decode.Upload(str(path), io.BytesIO(path.read_bytes())) if is_pipe(path) else path
    if hasattr(given, "numpy"):  # a torch tensor, whose channels come first as a rule
        array = given.detach().cpu().numpy()
        channels_first = (
            array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4)
        )
        return array.transpose(1, 2, 0) if channels_first else array
    content = (
        given.read() if hasattr(given, "read") and not isinstance(given, io.TextIOBase) else given
    )
    if isinstance(content, bytes | bytearray | memoryview):
        return decode.Upload("the image", io.BytesIO(content))
    raise ResnetkitError(
        "An image must be a path, a Pillow image, a uint8 array or tensor, or a file's content as bytes or a binary "
        f"file object, not {type(given).__name__}."
    )
