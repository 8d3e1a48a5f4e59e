"""Images as files under a folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from resnetkit.data import decode
from resnetkit.data.deep import Decoded
from resnetkit.data.sources.protocol import ImageSource


@dataclass(frozen=True)
class Files(ImageSource):
    """An image's name is its path relative to `root`."""

    root: Path

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        return decode.read(self.root / name, short_side)

    def open(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    def path(self, name: str) -> Path:
        return self.root / name

    def length(self, name: str) -> int:
        return (self.root / name).stat().st_size
