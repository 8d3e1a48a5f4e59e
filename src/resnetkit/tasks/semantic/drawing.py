"""Class maps as pictures: a palette PNG, and a tint over the image. This imports no torch."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from resnetkit.data.dataset import Split
from resnetkit.data.pictures import BLACK, Colour, InputPreview, class_colour
from resnetkit.data.regions import IGNORED

OPACITY = 140  # of 255
WHITE = (255, 255, 255)


def with_palette(class_map: np.ndarray, colours: Sequence[Colour]) -> Image.Image:
    """Return an image whose pixels are the labels, and show as their colours."""
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colours)] = colours
    palette[IGNORED] = WHITE
    mask = Image.fromarray(class_map)
    mask.putpalette(palette.tobytes())
    return mask


def tinted(picture: Image.Image, class_map: np.ndarray, colours: Sequence[Colour]) -> Image.Image:
    """Return a picture of an image at any size, with each class in its colour."""
    mask = with_palette(class_map, colours).resize(picture.size, Image.Resampling.NEAREST)
    tint = mask.convert("RGB")
    opacity = tint.convert("L").point(lambda level: OPACITY if level else 0)
    return Image.composite(tint, picture, opacity)


def thumbnail(split: Split, index: int, side: int) -> Image.Image:
    return ImageOps.contain(split.image(index, side), (side, side))


class MaskPreview(InputPreview):
    """For `check --report`: the image with one class tinted."""

    description = "Each sample has its class tinted, and its ignored pixels in white."
    side = 320

    def __init__(self, classes: Sequence[str]) -> None:
        self.class_count = len(classes)

    def picture(self, split: Split, index: int, label: int | None) -> Image.Image:
        colours: list[Colour] = [BLACK] * self.class_count
        if label is not None:
            colours[label] = class_colour(label, brightness=1)
        class_map = split.regions(index).class_map()
        return tinted(thumbnail(split, index, self.side), class_map, colours)
