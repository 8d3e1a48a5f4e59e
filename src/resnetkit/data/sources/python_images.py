"""Images as a Python program holds them: paths, Pillow images, arrays, tensors and files' bytes."""

import io
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from resnetkit.core.errors import UnreadableImage
from resnetkit.data import decode
from resnetkit.data.sources.protocol import ImageSource

CHANNELS = (1, 3, 4)


def to_numpy(value: Any) -> Any:
    """A tensor as an array. Anything else is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() else value).numpy()


def channels_last(image: Any) -> np.ndarray | None:
    """(H, W, C) from any order of axes that is in use, or None. Where both fit, a tensor has its channels first."""
    array = to_numpy(image)
    if array.ndim not in (2, 3) or not array.size:
        return None
    if array.ndim == 2:
        return array[..., None]
    first, last = array.shape[0] in CHANNELS, array.shape[2] in CHANNELS
    return (
        array.transpose(1, 2, 0)
        if first and (array is not image or not last)
        else array
        if last
        else None
    )


def to_image(array: np.ndarray, scale: float) -> Image.Image:
    """`scale` takes the values of an array that is not uint8 to the range from 0 to 255."""
    if array.dtype != np.uint8:
        array = (array.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
    return decode.from_array(array)


class PythonImages(ImageSource):
    """Unlike the published sets in `Memory`, a caller's images are checked and hashed as files are."""

    def __init__(self, names: Sequence[str], fetch: Callable[[int], Any], scale: float) -> None:
        self._rows = {name: row for row, name in enumerate(names)}
        self._fetch, self._scale = fetch, scale
        self._lock = (
            threading.Lock()
        )  # neither a caller's Dataset nor an unread Pillow image expects threads

    def _item(self, name: str) -> Any:
        """A path, a file's bytes, or a finished image."""
        with self._lock:
            item = self._fetch(self._rows[name])
            if isinstance(item, Image.Image):
                return decode.from_pillow(item, name)
        if isinstance(item, str | os.PathLike | bytes):
            return item if isinstance(item, bytes) else Path(item)
        if item is None or (array := channels_last(item)) is None:
            raise UnreadableImage(name, "there is no image")
        return to_image(array, self._scale)

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        if isinstance(item := self._item(name), Image.Image):
            return item
        return decode.decode(
            item if isinstance(item, Path) else decode.Upload(name, io.BytesIO(item)), short_side
        )

    def open(self, name: str) -> BinaryIO:
        try:
            item = self._item(name)
        except UnreadableImage as error:
            raise OSError(error.reason) from error
        return (
            item.open("rb")
            if isinstance(item, Path)
            else io.BytesIO(item if isinstance(item, bytes) else item.tobytes())
        )

    def length(self, name: str) -> int:
        with self.open(name) as file:
            return file.seek(0, os.SEEK_END)


class SmallImages(PythonImages):
    """Small images of one size, which are also kept as one array, since the recipes for them train from that."""

    def __init__(self, names: Sequence[str], pixels: np.ndarray) -> None:
        super().__init__(names, pixels.__getitem__, 1)
        self._pixels = pixels

    def pixels(self, names: Sequence[str]) -> np.ndarray:
        rows = [self._rows[name] for name in names]
        return self._pixels if rows == list(range(len(self._pixels))) else self._pixels[rows]
