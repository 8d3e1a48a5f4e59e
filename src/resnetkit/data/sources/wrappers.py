"""Sources that stand in front of another source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.scratch import Scratch


@dataclass(frozen=True)
class Unpacked(ImageSource):
    """Images from an archive's temporary copy, which this keeps alive. Errors name the archive."""

    source: ImageSource
    archive: Path
    scratch: Scratch

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        try:
            return self.source.image(name, short_side)
        except UnreadableImage as error:
            raise type(error)(f"{self.archive}/{name}", error.reason) from error

    def open(self, name: str) -> BinaryIO:
        return self.source.open(name)

    def length(self, name: str) -> int:
        return self.source.length(name)


@dataclass(frozen=True)
class Prefixed(ImageSource):
    """The same images, with `prefix` before each name."""

    source: ImageSource
    prefix: str

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        return self.source.image(name.removeprefix(self.prefix), short_side)

    def open(self, name: str) -> BinaryIO:
        return self.source.open(name.removeprefix(self.prefix))

    def length(self, name: str) -> int:
        return self.source.length(name.removeprefix(self.prefix))

    def path(self, name: str) -> Path | None:
        return self.source.path(name.removeprefix(self.prefix))

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        return self.source.pixels([name.removeprefix(self.prefix) for name in names])


class Gathered(ImageSource):
    """Images from several sources. `places` gives each name's source, and the name by which that knows the image."""

    def __init__(self, places: Mapping[str, tuple[ImageSource, str]]) -> None:
        self.places = places
        self.in_memory = all(source.in_memory for source, _ in places.values())

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        source, own = self.places[name]
        return source.image(own, short_side)

    def open(self, name: str) -> BinaryIO:
        source, own = self.places[name]
        return source.open(own)

    def length(self, name: str) -> int:
        source, own = self.places[name]
        return source.length(own)

    def path(self, name: str) -> Path | None:
        source, own = self.places[name]
        return source.path(own)

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        images = [np.asarray(self.image(name)) for name in names] if self.in_memory else []
        return np.stack(images) if len({image.shape for image in images}) == 1 else None
