"""Image files that lie inside larger files, such as tar shards and Parquet. Any one is read with a single seek."""

import bisect
import io
import itertools
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from PIL import Image

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.decode import Upload, decode
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.scratch import Budget, Scratch

# Unpacking holds a Parquet page in memory, so one process does it for one file at a time.
_UNPACKING = threading.Lock()


class Container(Protocol):
    def __len__(self) -> int: ...

    def locate(self, row: int) -> tuple[Path, int, int]:
        """The file that holds an image's bytes, where they start, and how many there are."""


@dataclass(frozen=True)
class InPlace:
    """Images that are stored uncompressed, at known offsets."""

    path: Path
    offsets: Sequence[int]
    lengths: Sequence[int]

    def __len__(self) -> int:
        return len(self.offsets)

    def locate(self, row: int) -> tuple[Path, int, int]:
        return self.path, self.offsets[row], self.lengths[row]


class Spooled:
    """Images that can only be read in order, as from a compressed stream or a Parquet row group.

    Training asks for them at random, so when one is first needed all are copied end to end into `scratch`.
    """

    def __init__(
        self,
        path: Path,
        count: int,
        images: Callable[[], Iterable[bytes]],
        scratch: Scratch,
        slot: int,
    ):
        self._path, self._count, self._images, self._scratch, self._slot = (
            path,
            count,
            images,
            scratch,
            slot,
        )
        self._copy: InPlace | None = None

    def __len__(self) -> int:
        return self._count

    def locate(self, row: int) -> tuple[Path, int, int]:
        return (self._copy or self._unpack()).locate(row)

    def _unpack(self) -> InPlace:
        with _UNPACKING:
            if self._copy is None:
                folder = self._scratch.filled(str(self._slot), self._write)
                lengths = array("q", (folder / "lengths").read_bytes())
                self._copy = InPlace(
                    folder / "images", array("q", itertools.accumulate([0, *lengths[:-1]])), lengths
                )
            return self._copy

    def _write(self, folder: Path) -> None:
        budget, lengths = Budget(self._path), array("q")
        with (folder / "images").open("wb") as file:
            for content in self._images():
                budget.spend(len(content))
                lengths.append(file.write(content))
        (folder / "lengths").write_bytes(lengths)


class Packed(ImageSource):
    def __init__(self, path: Path, containers: Sequence[Container], names: Sequence[str]) -> None:
        """`names` has a different name for each row of each container in turn. `path` is for messages."""
        self._path, self._containers, self._names = path, containers, names
        self._starts = list(itertools.accumulate(map(len, containers), initial=0))
        self._by_name = np.argsort(
            np.array(names, dtype=object)
        )  # a tenth of the memory that a dict would take

    def _locate(self, name: str) -> tuple[Path, int, int]:
        position = int(
            self._by_name[bisect.bisect_left(self._by_name, name, key=self._names.__getitem__)]
        )
        container = bisect.bisect_right(self._starts, position) - 1
        return self._containers[container].locate(position - self._starts[container])

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        shown = f"{self._path}/{name}"
        try:
            return decode(Upload(shown, self.open(name)), short_side)
        except OSError as error:
            raise UnreadableImage(shown, error.strerror or str(error)) from error

    def open(self, name: str) -> BinaryIO:
        path, offset, length = self._locate(name)
        with path.open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(length))

    def length(self, name: str) -> int:
        return self._locate(name)[2]
