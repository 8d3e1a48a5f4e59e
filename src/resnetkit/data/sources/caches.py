"""Decoded pixels kept on disk, so that training decodes each photo only once.

`Thumbnails` keeps photos shrunken, for training on whole images. `RegionCache` keeps large images
at full size, for training on crops of them.
"""

import contextlib
import errno
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.scratch import explaining_a_full_disk
from resnetkit.data.sources.wrappers import SourceWrapper

MAX_THUMBNAIL_ASPECT = 4  # a longer photo is squashed to this
MAX_REGION_BYTES = 10 << 30


@dataclass(frozen=True, slots=True)
class _StoredImage:
    offset: int  # in a `_PixelFile`
    width: int
    height: int
    mode: str  # RGB or L


class _PixelFile:
    """Raw images in a nameless temporary file: memory stays flat, and nothing is left."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def append(self, image: Image.Image) -> _StoredImage:
        """Write an image, and return where it is. Raises OSError if the disk is full."""
        content = image.tobytes()
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            if self._file.write(content) != len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return _StoredImage(offset, image.width, image.height, image.mode)

    def read_rows(self, stored: _StoredImage, top: int, bottom: int) -> Image.Image:
        row_bytes = Image.getmodebands(stored.mode) * stored.width
        with self._lock:
            self._file.seek(stored.offset + row_bytes * top)
            content = self._file.read(row_bytes * (bottom - top))
        return Image.frombytes(stored.mode, (stored.width, bottom - top), content)


class Thumbnails:
    """Photos shrunken to `short_side`, so that an epoch costs the same whatever the camera."""

    def __init__(self, short_side: int) -> None:
        self.short_side = short_side
        self._file = _PixelFile()
        self._stored: dict[str, _StoredImage] = {}

    def put(self, name: str, image: Image.Image) -> None:
        scale = min(1, self.short_side / min(image.size))
        longest = MAX_THUMBNAIL_ASPECT * self.short_side
        size = min(round(image.width * scale), longest), min(round(image.height * scale), longest)
        thumbnail = image.resize(size, Image.Resampling.BICUBIC)
        with explaining_a_full_disk("shrunken copies"):
            self._stored[name] = self._file.append(thumbnail)

    def get(self, name: str) -> Image.Image:
        stored = self._stored[name]
        return self._file.read_rows(stored, 0, stored.height)


@dataclass(frozen=True)
class ThumbnailSource(SourceWrapper):
    """Another source, whose images are read from `thumbnails`."""

    thumbnails: Thumbnails

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        return self.thumbnails.get(name)

    def uncached(self) -> ImageSource:
        return self.source


class RegionCache:
    """Large images, from which a crop is cut without decoding all of the image again.

    `decode` gives an image by its position. One for which there is no room is decoded at each use.
    """

    def __init__(self, decode: Callable[[int], Image.Image]) -> None:
        self._decode = decode
        self._file = _PixelFile()
        self._stored: dict[int, _StoredImage] = {}
        self._room = min(MAX_REGION_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._lock = threading.Lock()

    def region(
        self, index: int, fractions: Sequence[float]
    ) -> tuple[Image.Image, tuple[float, float, float, float]]:
        """Return the rows of an image that a box spans, and the box in the pixels of those rows.

        The box is given as x1, y1, x2, y2 in `fractions` of the image's sides.
        """
        image = self._stored.get(index) or self._decode_and_store(index)
        left, right = fractions[0] * image.width, fractions[2] * image.width
        top, bottom = fractions[1] * image.height, fractions[3] * image.height
        first_row, end_row = math.floor(top), math.ceil(bottom)
        if isinstance(image, _StoredImage):
            rows = self._file.read_rows(image, first_row, end_row)
        else:
            rows = image.crop((0, first_row, image.width, end_row))
        return rows, (left, top - first_row, right, bottom - first_row)

    def _decode_and_store(self, index: int) -> Image.Image:
        image = self._decode(index)
        length = len(image.getbands()) * image.width * image.height
        with self._lock:
            if index not in self._stored and length <= self._room:
                self._room -= length
                with contextlib.suppress(OSError):  # something else may fill the disk
                    self._stored[index] = self._file.append(image)
        return image
