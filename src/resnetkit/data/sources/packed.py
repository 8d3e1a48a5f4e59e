"""Image files that lie inside larger files, such as tar shards and Parquet.

Any one image is read with a single seek: in its container if that allows it, or else in a copy.
"""

import bisect
import io
import itertools
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from resnetkit.core.errors import UnreadableImage
from resnetkit.data import decode
from resnetkit.data.deep import Decoded
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.scratch import Budget, Scratch

# Unpacking holds a Parquet page in memory, so a process does it for one file at a time.
_UNPACKING = threading.Lock()
INT64 = "q"  # the type code of an `array`


class ByteRange(NamedTuple):
    """Where an image's bytes are."""

    path: Path
    offset: int
    length: int


class Container(Protocol):
    """One large file, with an image in each of its rows."""

    def __len__(self) -> int: ...

    def locate(self, row: int) -> ByteRange: ...


@dataclass(frozen=True)
class InPlace:
    """A container whose images are stored uncompressed, at known offsets."""

    path: Path
    offsets: Sequence[int]
    lengths: Sequence[int]

    def __len__(self) -> int:
        return len(self.offsets)

    def locate(self, row: int) -> ByteRange:
        return ByteRange(self.path, self.offsets[row], self.lengths[row])


class Spooled:
    """A container that can only be read in order, such as a compressed stream or Parquet.

    Training asks for images at random. So when one is first needed, all `count` that `images`
    yields are copied end to end into `scratch`. `slot` tells this container from others there.
    """

    def __init__(
        self,
        path: Path,
        count: int,
        images: Callable[[], Iterable[bytes]],
        scratch: Scratch,
        slot: int,
    ) -> None:
        self._path = path
        self._count = count
        self._images = images
        self._scratch = scratch
        self._slot = slot
        self._copy: InPlace | None = None

    def __len__(self) -> int:
        return self._count

    def locate(self, row: int) -> ByteRange:
        return (self._copy or self._unpack()).locate(row)

    def _unpack(self) -> InPlace:
        with _UNPACKING:
            if self._copy is None:  # another thread may have made it in the meantime
                folder = self._scratch.filled(str(self._slot), self._write_copy)
                lengths = array(INT64, (folder / "lengths").read_bytes())
                offsets = array(INT64, itertools.accumulate(lengths[:-1], initial=0))
                self._copy = InPlace(folder / "images", offsets, lengths)
            return self._copy

    def _write_copy(self, folder: Path) -> None:
        budget = Budget(self._path)
        lengths = array(INT64)
        with (folder / "images").open("wb") as file:
            for content in self._images():
                budget.spend(len(content))
                lengths.append(file.write(content))
        (folder / "lengths").write_bytes(lengths)


class Packed(ImageSource):
    """The images in several containers.

    `names` has a different name for each row of each container in turn. `path` is for messages.
    """

    def __init__(self, path: Path, containers: Sequence[Container], names: Sequence[str]) -> None:
        self._path = path
        self._containers = containers
        self._names = names
        self._first_rows = list(itertools.accumulate(map(len, containers), initial=0))
        # Names are found by bisection, which takes a tenth of the memory that a dict would.
        self._sorted_rows = np.argsort(np.array(names, dtype=object))

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        full_name = f"{self._path}/{name}"
        try:
            return decode.read(decode.Upload(full_name, self.open(name)), short_side)
        except OSError as error:
            raise UnreadableImage(full_name, error.strerror or str(error)) from error

    def open(self, name: str) -> BinaryIO:
        path, offset, length = self._locate(name)
        with path.open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(length))

    def length(self, name: str) -> int:
        return self._locate(name).length

    def _locate(self, name: str) -> ByteRange:
        rank = bisect.bisect_left(self._sorted_rows, name, key=self._names.__getitem__)
        row = int(self._sorted_rows[rank])
        container = bisect.bisect_right(self._first_rows, row) - 1
        return self._containers[container].locate(row - self._first_rows[container])
