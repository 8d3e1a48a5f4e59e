"""The size at which a network for boxes sees an image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.ImageTransform import ExtentTransform

from resnetkit.config.card import Card
from resnetkit.data.transforms.preprocess import FILTERS

LEAST_SIDE = 33  # a detector's coarsest maps then have two cells
Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # which may be a shrunken copy
    size: Size  # of the original
    decode: Callable[[int], Image.Image] | None = (
        None  # gives the image again, for a short side that it will get
    )

    def at_least(self, short_side: int) -> Image.Image:
        """A copy with enough pixels to be scaled to `short_side`."""
        enough = self.image.size == self.size or min(self.image.size) >= 2 * short_side
        return self.image if enough or self.decode is None else self.decode(short_side)


def seen_side(size: Size, short_side: int, long_side: int) -> float:
    """How many of an image's pixels become the network's `short_side`: its own short side, unless it is long."""
    return max(min(size), max(size) * short_side / long_side)


def whole_size(size: Size, card: Card, scale: float = 1) -> Size:
    """The short side goes to the card's size, unless that takes the long side over its limit."""
    assert card.detection
    factor = scale * min(card.preprocessing.size / min(size), card.detection.long_side / max(size))
    rounded = int if card.detection.torchvision_transform else round
    return max(LEAST_SIDE, rounded(size[0] * factor)), max(LEAST_SIDE, rounded(size[1] * factor))


def whole(image: Image.Image, size: Size, card: Card, scale: float = 1) -> Image.Image:
    """`image` may be a shrunken copy of an original of `size`."""
    return image.resize(whole_size(size, card, scale), FILTERS[card.preprocessing.interpolation])


def whole_pixels(image: Image.Image, size: Size, card: Card, scale: float = 1) -> np.ndarray:
    """A detector's input (H, W, 3), from 0 to 255. It is uint8, or by torchvision's transform float32.

    That transform takes each pixel from its four nearest, however much the image shrinks, and does not round it.
    """
    assert card.detection
    if not card.detection.torchvision_transform:
        return np.array(whole(image, size, card, scale))
    scaled, extent = whole_size(size, card, scale), ExtentTransform((0, 0, *image.size))
    bands = (
        band.convert("F").transform(scaled, extent, resample=FILTERS["bilinear"])
        for band in image.split()
    )
    return np.dstack([np.asarray(band) for band in bands])
