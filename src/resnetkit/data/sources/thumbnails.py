"""Photos decoded once and kept small, so that an epoch costs the same whatever the camera."""

import tempfile
import threading
import weakref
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
