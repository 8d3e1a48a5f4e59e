"""Sources that stand in front of other sources."""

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
class SourceWrapper(ImageSource):
    """Reads images and their bytes from `source`. A subclass overrides what it changes."""

    source: ImageSource

    def name_in_source(self, name: str) -> str:
        return name

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        return self.source.image(self.name_in_source(name), short_side)

    def open(self, name: str) -> BinaryIO:
        return self.source.open(self.name_in_source(name))

    def length(self, name: str) -> int:
        return self.source.length(self.name_in_source(name))


@dataclass(frozen=True)
class Unpacked(SourceWrapper):
    """Images from an archive's temporary copy, which this keeps alive. Errors name the archive."""

    archive: Path
    scratch: Scratch

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        try:
            return self.source.image(name, short_side)
        except UnreadableImage as error:
            raise type(error)(f"{self.archive}/{name}", error.reason) from error


@dataclass(frozen=True)
class Prefixed(SourceWrapper):
    """The same images, with `prefix` before each name."""

    prefix: str

    def name_in_source(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def path(self, name: str) -> Path | None:
        return self.source.path(self.name_in_source(name))

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        return self.source.pixels([self.name_in_source(name) for name in names])


class Gathered(ImageSource):
    """Images from several sources. `origins` has each one's source, and its name in that."""

    def __init__(self, origins: Mapping[str, tuple[ImageSource, str]]) -> None:
        self.origins = origins
        self.in_memory = all(source.in_memory for source, _ in origins.values())

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        source, name_in_source = self.origins[name]
        return source.image(name_in_source, short_side)

    def open(self, name: str) -> BinaryIO:
        source, name_in_source = self.origins[name]
        return source.open(name_in_source)

    def length(self, name: str) -> int:
        source, name_in_source = self.origins[name]
        return source.length(name_in_source)

    def path(self, name: str) -> Path | None:
        source, name_in_source = self.origins[name]
        return source.path(name_in_source)

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        if not self.in_memory:
            return None
        images = [np.asarray(self.image(name)) for name in names]
        shapes = {image.shape for image in images}
        return np.stack(images) if len(shapes) == 1 else None
