"""Large images decoded once, so that cutting a crop from one does not cost decoding all of it."""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence

from PIL import Image

MAX_BYTES = 10 << 30


class RegionCache:
    """Raw pixels in a nameless temporary file. An image for which there is no room is decoded at each use instead."""

    def __init__(self, decode: Callable[[int], Image.Image]) -> None:
        self._decode = decode
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._room = min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._places: dict[
            int, tuple[int, tuple[int, int]]
        ] = {}  # an offset in the file, and a size
        self._lock = threading.Lock()

    def region(
        self, index: int, shares: Sequence[float]
    ) -> tuple[Image.Image, tuple[float, float, float, float]]:
        """The rows of an image that a box spans, and the box in their pixels. It is given as shares of the sides."""
        image = None if index in self._places else self._decoded(index)
        width, height = image.size if image else self._places[index][1]
        top, bottom = math.floor(shares[1] * height), math.ceil(shares[3] * height)
        box = (
            shares[0] * width,
            shares[1] * height - top,
            shares[2] * width,
            shares[3] * height - top,
        )
        if image:
            return image.crop((0, top, width, bottom)), box
        with self._lock:
            self._file.seek(self._places[index][0] + 3 * width * top)
            content = self._file.read(3 * width * (bottom - top))
        return Image.frombytes("RGB", (width, bottom - top), content), box

    def _decoded(self, index: int) -> Image.Image:
        image = self._decode(index)
        with self._lock:
            if (
                index not in self._places
                and (length := 3 * image.width * image.height) <= self._room
            ):
                self._room -= length
                with contextlib.suppress(OSError):  # something else may fill the disk
                    offset = self._file.seek(0, 2)
                    if self._file.write(image.tobytes()) == length:
                        self._places[index] = offset, image.size
        return image
