"""The interface through which training, checking and hashing all read a split's images."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from resnetkit.config.card import EIGHT_BITS
from resnetkit.data import decode
from resnetkit.data.deep import Decoded
from resnetkit.data.transforms.window import to_picture


class ImageSource(abc.ABC):
    """Images by name. Every method may be called from several threads at once."""

    in_memory = False  # whether the images are held as decoded pixels, with no files behind them

    @abc.abstractmethod
    def read(self, name: str, short_side: int | None = None) -> Decoded:
        """Return the upright image with all its bits, or raise `UnreadableImage`.

        Given the `short_side` that the caller will shrink it to, it may be under its full size.
        """

    @abc.abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open the bytes that identify the image: its file's, if it has one. May raise OSError."""

    @abc.abstractmethod
    def length(self, name: str) -> int:
        """Return the number of bytes that `open` gives, without reading them."""

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        """Return what `read` does in 8-bit RGB. Deep images need a `Windowed` source for that."""
        return to_picture(self.read(name, short_side), EIGHT_BITS, name)

    def is_deep(self, name: str) -> bool:
        """Return whether the image has over 8 bits a value, without decoding it."""
        if self.in_memory:
            return False
        try:
            with self.open(name) as file:
                return decode.is_deep(decode.Upload(name, file))
        except OSError:  # decoding reports it
            return False

    def path(self, name: str) -> Path | None:
        """Return the user's own file, if the image is one."""
        return None

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        """Return uint8 (N, H, W, 3), if these images are in memory at one size."""
        return None

    def uncached(self) -> "ImageSource":
        """Return the same images as `predict` would read them, without any shrunken copies."""
        return self
