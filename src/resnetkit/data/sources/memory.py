"""Images of one size, as one array in memory."""

import io
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image

from resnetkit.data.sources.protocol import ImageSource


class Memory(ImageSource):
    """The rows of uint8 (N, H, W, 3), with a name for each."""

    in_memory = True

    def __init__(self, names: Sequence[str], pixels: np.ndarray) -> None:
        self._rows = {name: row for row, name in enumerate(names)}
        self._pixels = pixels

    def read(self, name: str, short_side: int | None = None) -> Image.Image:
        return Image.fromarray(self._pixels[self._rows[name]])

    def open(self, name: str) -> BinaryIO:
        return io.BytesIO(self._pixels[self._rows[name]].tobytes())

    def length(self, name: str) -> int:
        return self._pixels[0].nbytes

    def pixels(self, names: Sequence[str]) -> np.ndarray:
        rows = [self._rows[name] for name in names]
        is_whole_array = rows == list(range(len(self._pixels)))  # which then needs no copy
        return self._pixels if is_whole_array else self._pixels[rows]
