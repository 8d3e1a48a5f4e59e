"""The size at which a network for boxes sees an image, and its pixels. This imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.ImageTransform import ExtentTransform

from resnetkit.config.card import Card
from resnetkit.data.transforms.preprocess import FILTERS
from resnetkit.tasks.detection.boxes import Size

MIN_INPUT_SIDE = 33  # a detector's coarsest maps then have two cells


@dataclass(frozen=True)
class Picture:
    """An image for a network, which may have been decoded at less than its full size."""

    image: Image.Image
    size: Size  # of the original
    decode: Callable[[int], Image.Image] | None = None  # decodes it again, for a given short side

    def image_for(self, short_side: int) -> Image.Image:
        """Return the image with enough pixels to be scaled to `short_side`."""
        has_enough = self.image.size == self.size or min(self.image.size) >= 2 * short_side
        if has_enough or self.decode is None:
            return self.image
        return self.decode(short_side)


def seen_side(size: Size, short_side: int, long_side: int) -> float:
    """Return how many of an image's pixels become `short_side` pixels of the network's input.

    That is the image's own short side, unless it is so long that `long_side` limits the scale.
    """
    return max(min(size), max(size) * short_side / long_side)


def scaled_size(size: Size, card: Card, scale: float = 1) -> Size:
    """Return the size at which the network sees an original of `size`, times `scale`.

    The short side goes to the card's size, unless that takes the long side over its limit.
    """
    assert card.detection
    if card.detection.design == "detr":
        return _size_for_detr(size, card.preprocessing.size, card.detection.long_side)
    factor = scale * min(card.preprocessing.size / min(size), card.detection.long_side / max(size))
    to_pixels = int if card.detection.torchvision_transform else round
    width, height = to_pixels(size[0] * factor), to_pixels(size[1] * factor)
    return max(MIN_INPUT_SIDE, width), max(MIN_INPUT_SIDE, height)


def _size_for_detr(size: Size, short_side: int, long_side: int) -> Size:
    """Scale as transformers does, which rounds the short side but truncates the long one."""
    exact_short = min(short_side, long_side * min(size) / max(size))
    short = max(MIN_INPUT_SIDE, round(exact_short))
    long = max(MIN_INPUT_SIDE, int(exact_short * max(size) / min(size)))
    return (short, long) if size[0] < size[1] else (long, short)


def scaled_image(picture: Picture, card: Card, scale: float = 1) -> Image.Image:
    """Return the picture at its `scaled_size`, by the card's interpolation."""
    size = scaled_size(picture.size, card, scale)
    return picture.image.resize(size, FILTERS[card.preprocessing.interpolation])


def input_pixels(picture: Picture, card: Card, scale: float = 1) -> np.ndarray:
    """Return a detector's input (H, W, 3), from 0 to 255.

    It is uint8, or float32 by torchvision's transform. That takes each pixel from its four nearest,
    however much the image shrinks, and does not round it.
    """
    assert card.detection
    if not card.detection.torchvision_transform:
        return np.array(scaled_image(picture, card, scale))
    size = scaled_size(picture.size, card, scale)
    everything = ExtentTransform((0, 0, *picture.image.size))
    bands = []
    for band in picture.image.split():
        scaled = band.convert("F").transform(size, everything, resample=Image.Resampling.BILINEAR)
        bands.append(np.asarray(scaled))
    return np.dstack(bands)


def size_of(pixels: np.ndarray) -> Size:
    """Return the width and height of an array (H, W) or (H, W, 3)."""
    return pixels.shape[1], pixels.shape[0]
