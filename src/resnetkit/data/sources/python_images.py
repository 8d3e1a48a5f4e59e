"""Images as a Python program holds them: paths, Pillow images, arrays, tensors and files' bytes."""

import io
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from resnetkit.config.card import EIGHT_BITS
from resnetkit.core.errors import UnreadableImage
from resnetkit.data import arrays, decode
from resnetkit.data.deep import Decoded, RawImage
from resnetkit.data.sources.memory import Memory
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.transforms.window import to_picture


class PythonImages(ImageSource):
    """A caller's images. Unlike the published sets in `Memory`, they are checked as files are.

    `fetch` gives the image for a position in `names`. `scale` takes the values of an array that is
    not uint8 to the range from 0 to 255. With none, such arrays are deep images.
    """

    def __init__(
        self, names: Sequence[str], fetch: Callable[[int], Any], scale: float | None
    ) -> None:
        self._rows = {name: row for row, name in enumerate(names)}
        self._fetch = fetch
        self._scale = scale
        # Neither a caller's Dataset nor an unread Pillow image expects threads.
        self._lock = threading.Lock()

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        item = self._item(name)
        if isinstance(item, Path):
            return decode.read(item, short_side)
        if isinstance(item, bytes):
            return decode.read(decode.Upload(name, io.BytesIO(item)), short_side)
        return item

    def open(self, name: str) -> BinaryIO:
        try:
            item = self._item(name)
        except UnreadableImage as error:
            raise OSError(error.reason) from error
        if isinstance(item, Path):
            return item.open("rb")
        if isinstance(item, RawImage):
            if not item.scale:
                return io.BytesIO(item.values.tobytes())
            item = to_picture(item, EIGHT_BITS, name)
        return io.BytesIO(item if isinstance(item, bytes) else item.tobytes())

    def is_deep(self, name: str) -> bool:
        try:
            item = self._item(name)
        except UnreadableImage:
            return False
        if isinstance(item, Path | bytes):
            return super().is_deep(name)
        return isinstance(item, RawImage) and item.needs_window

    def length(self, name: str) -> int:
        with self.open(name) as file:
            return file.seek(0, os.SEEK_END)

    def _item(self, name: str) -> Path | bytes | Decoded:
        """Fetch an image as its file's path, its file's bytes, or decoded."""
        with self._lock:
            item = self._fetch(self._rows[name])
            if isinstance(item, Image.Image):
                return decode.from_pillow(item, name)
        if isinstance(item, bytes):
            return item
        if isinstance(item, str | os.PathLike):
            return Path(item)
        array = None if item is None else arrays.channels_last(item)
        if array is None:
            raise UnreadableImage(name, "there is no image")
        return arrays.as_image(array, self._scale)


class SmallImages(PythonImages):
    """A caller's small images of one size, kept as the one array that their recipes train from."""

    def __init__(self, names: Sequence[str], pixels: np.ndarray) -> None:
        super().__init__(names, pixels.__getitem__, scale=1)
        self._memory = Memory(names, pixels)

    def pixels(self, names: Sequence[str]) -> np.ndarray:
        return self._memory.pixels(names)
