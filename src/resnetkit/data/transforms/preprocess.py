"""The first half of the card's preprocessing: resizing and cropping each image. This imports no torch."""

import numpy as np
from PIL import Image

from resnetkit.config.card import Preprocessing

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MAX_ASPECT = 8
GREY = 128  # fills padding, and stands in a batch for an unreadable file, whose weight in the loss is zero


def fit(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """uint8 (size, size, 3)."""
    size = preprocessing.size
    side = preprocessing.short_side if preprocessing.resize == "crop" else size
    return np.asarray(centre(scaled(image, preprocessing, side), size, size))


def scaled(image: Image.Image, preprocessing: Preprocessing, side: int) -> Image.Image:
    """At a short side of `side`. The rounding is torchvision's, which published weights expect."""
    resample = FILTERS[preprocessing.interpolation]
    if preprocessing.resize == "squash":
        return image.resize((side, side), resample)
    short = min(image.size)
    if max(image.size) > MAX_ASPECT * short:  # scaling all of a sliver up would take gigabytes
        image = centre(
            image, min(image.width, MAX_ASPECT * short), min(image.height, MAX_ASPECT * short)
        )
    return image.resize((side * image.width // short, side * image.height // short), resample)


def fits_already(pixels: np.ndarray | None, preprocessing: Preprocessing) -> bool:
    """Whether there are `pixels` in memory that `fit` would leave as they are."""
    size = preprocessing.size
    return (
        pixels is not None
        and pixels.shape[1:3] == (size, size)
        and preprocessing.short_side == size
    )


def centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
