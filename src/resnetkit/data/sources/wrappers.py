"""Sources that stand in front of other sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from resnetkit.config.card import Windowing
from resnetkit.core.errors import UnreadableImage
from resnetkit.data.deep import Decoded
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.scratch import Scratch
from resnetkit.data.transforms import window


@dataclass(frozen=True)
class SourceWrapper(ImageSource):
    """Reads images and their bytes from `source`. A subclass overrides what it changes."""

    source: ImageSource

    def name_in_source(self, name: str) -> str:
        return name

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        return self.source.read(self.name_in_source(name), short_side)

    def is_deep(self, name: str) -> bool:
        return self.source.is_deep(self.name_in_source(name))

    def open(self, name: str) -> BinaryIO:
        return self.source.open(self.name_in_source(name))

    def length(self, name: str) -> int:
        return self.source.length(self.name_in_source(name))


@dataclass(frozen=True)
class Unpacked(SourceWrapper):
    """Images from an archive's temporary copy, which this keeps alive. Errors name the archive."""

    archive: Path
    scratch: Scratch

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        try:
            return self.source.read(name, short_side)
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


@dataclass(frozen=True)
class Windowed(SourceWrapper):
    """The same images, as a model with this `windowing` gets them."""

    windowing: Windowing
    warnings: dict[str, str] = field(default_factory=dict)  # by name, of the images given so far

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return self.source.in_memory

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        picture = window.to_picture(self.read(name, short_side), self.windowing, name)
        warning = window.warning_of(picture)
        if warning:
            self.warnings[name] = warning
        return picture

    def path(self, name: str) -> Path | None:
        return self.source.path(name)

    def pixels(self, names: Sequence[str]) -> np.ndarray | None:
        return self.source.pixels(names) if self.windowing.takes_8_bits else None


class Gathered(ImageSource):
    """Images from several sources. `origins` has each one's source, and its name in that."""

    def __init__(self, origins: Mapping[str, tuple[ImageSource, str]]) -> None:
        self.origins = origins
        self.in_memory = all(source.in_memory for source, _ in origins.values())

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        source, name_in_source = self.origins[name]
        return source.read(name_in_source, short_side)

    def is_deep(self, name: str) -> bool:
        source, name_in_source = self.origins[name]
        return source.is_deep(name_in_source)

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
