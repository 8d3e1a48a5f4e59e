"""Photos decoded once and kept small, so that an epoch costs the same whatever the camera."""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from PIL import Image

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.sources.protocol import ImageSource

MAX_ASPECT = 4


class Thumbnails:
    """Raw pixels in a nameless temporary file: memory stays flat, and the file goes with the process."""

    def __init__(self, short_side: int) -> None:
        self.short_side = short_side
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._places: dict[str, tuple[int, int, int]] = {}
        self._lock = threading.Lock()

    def put(self, name: str, image: Image.Image) -> None:
        scale = min(1, self.short_side / min(image.size))
        width, height = (
            min(round(side * scale), MAX_ASPECT * self.short_side) for side in image.size
        )
        content = image.resize((width, height), Image.Resampling.BICUBIC).tobytes()
        with self._lock:
            try:
                self._places[name] = (self._file.seek(0, 2), width, height)
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise ResnetkitError(
                    f"Cannot keep shrunken copies in {tempfile.gettempdir()}: {error.strerror}. "
                    "Free some space, or point TMPDIR at a larger disk."
                ) from error

    def get(self, name: str) -> Image.Image:
        offset, width, height = self._places[name]
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(3 * width * height)
        return Image.frombytes("RGB", (width, height), content)


@dataclass(frozen=True)
class Cached(ImageSource):
    """Another source, whose images are read from `thumbnails`."""

    source: ImageSource
    thumbnails: Thumbnails

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        return self.thumbnails.get(name)

    def open(self, name: str) -> BinaryIO:
        return self.source.open(name)

    def length(self, name: str) -> int:
        return self.source.length(name)

    def uncached(self) -> ImageSource:
        return self.source


MAX_REGION_BYTES = 10 << 30


class RegionCache:
    """Raw pixels in a nameless temporary file. An image for which there is no room is decoded at each use instead."""

    def __init__(self, decode: Callable[[int], Image.Image]) -> None:
        self._decode = decode
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._room = min(MAX_REGION_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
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
