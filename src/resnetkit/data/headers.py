"""Opening an image file as far as its header, under our limit on pixels and with Pillow's global settings untouched.

`Image.open` enforces `Image.MAX_IMAGE_PIXELS`, which belongs to the host program: raising it, even for a moment, would
remove the protection of its other threads. So the format's own reader is called directly, and the size checked here.
"""

import importlib
import os
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

from PIL import Image, ImageFile

from resnetkit.core import extras
from resnetkit.core.errors import TooManyPixels, UnreadableImage

# Content decides the format, but only among these: some of Pillow's other readers start outside programs.
PLUGINS = ("Jpeg", "Png", "WebP", "Tiff", "Bmp", "Gif", "Avif", "Ppm")
TIFF_WIDTH, TIFF_HEIGHT = 256, 257


def open_image(file: BinaryIO, name: str, max_pixels: int) -> ImageFile.ImageFile:
    file.seek(0)
    for reader in _readers(file.read(16)):
        file.seek(0)
        try:
            image = reader(file)
        except (
            SyntaxError,
            IndexError,
            TypeError,
            struct.error,
        ):  # how Pillow's readers say "not my format"
            continue
        except (
            Image.DecompressionBombError
        ):  # the GIF and WebP readers apply the host's limit themselves
            limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
            raise TooManyPixels(name, f"over the limit of {limit:,} pixels") from None
        if image.width * image.height > max_pixels:
            raise TooManyPixels(name, f"over the limit of {max_pixels:,} pixels")
        return image
    raise UnreadableImage(
        name,
        "not an image of a supported kind" if file.seek(0, os.SEEK_END) else "the file is empty",
    )


def _readers(start: bytes) -> Iterator[Callable[[BinaryIO], ImageFile.ImageFile]]:
    """The readers that recognise a file's first bytes."""
    for plugin in PLUGINS:
        if plugin.upper() not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        reader, accepts = Image.OPEN[plugin.upper()]
        if accepts is None or accepts(start) is True:  # a string explains that the codec is missing
            yield reader  # type: ignore[misc]
    if start[4:8] == b"ftyp" and extras.installed("heic"):
        from pi_heif import (
            HeifImageFile,
        )  # not registered with Pillow, which would change the host's `Image.open`

        yield HeifImageFile


def load(image: ImageFile.ImageFile) -> None:
    """Decode the pixels of an image that `open_image` accepted."""
    if image.format == "TIFF" and image.width * image.height > (
        Image.MAX_IMAGE_PIXELS or float("inf")
    ):
        # The TIFF reader applies the host's limit when it allocates the pixels, so they are allocated for it.
        tags = image.tag_v2  # type: ignore[attr-defined]
        image.im = Image.new(image.mode, (tags[TIFF_WIDTH], tags[TIFF_HEIGHT])).im
    image.load()
