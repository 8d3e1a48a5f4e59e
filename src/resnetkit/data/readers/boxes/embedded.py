"""The images of a labelme folder, some of which exist only inside their JSON files."""

import base64
import errno
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data.decode import Upload, decode
from resnetkit.data.readers.text import read_text
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource


class EmbeddedImages(ImageSource):
    def __init__(self, root: Path, holders: Mapping[str, str]) -> None:
        """`holders` gives the JSON file of each image that has no file of its own. Both are relative to `root`."""
        self._files = Files(root)
        self._holders = holders

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        if name not in self._holders:
            return self._files.image(name, short_side)
        try:
            return decode(Upload(name, self.open(name)), short_side)
        except OSError as error:
            raise UnreadableImage(name, str(error.strerror)) from error

    def open(self, name: str) -> BinaryIO:
        if name not in self._holders:
            return self._files.open(name)
        try:
            content = json.loads(read_text(self._files.root / self._holders[name]))
            return io.BytesIO(base64.b64decode(content["imageData"]))
        except (ResnetkitError, ValueError, LookupError, TypeError) as error:
            raise OSError(
                errno.EINVAL, f"the imageData in {self._holders[name]} is damaged"
            ) from error

    def length(self, name: str) -> int:
        return (
            self.open(name).seek(0, io.SEEK_END)
            if name in self._holders
            else self._files.length(name)
        )
