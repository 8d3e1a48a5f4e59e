"""The interface through which training, checking and hashing all read a split's images."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image


class ImageSource(abc.ABC):
    """Images by name. Every method may be called from several threads at once."""

    in_memory = False  # whether the images are held as decoded pixels, with no files behind them

    @abc.abstractmethod
    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        """Return the upright RGB image, or raise `UnreadableImage`.

        Given the `short_side` that the caller will shrink it to, it may be under its full size.
        """

    @abc.abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open the bytes that identify the image: its file's, if it has one. May raise OSError."""

    @abc.abstractmethod
    def length(self, name: str) -> int:
        """Return the number of bytes that `open` gives, without reading them."""

    def path(self, name: str) -> Path | None:
        """Return the user's own file, if the image is one."""
        return None

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        """Return uint8 (N, H, W, 3), if these images are in memory at one size."""
        return None

    def uncached(self) -> "ImageSource":
        """Return the same images as `predict` would read them, without any shrunken copies."""
        return self
