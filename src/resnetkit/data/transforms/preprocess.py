"""The first half of the card's preprocessing: resizing and cropping. This imports no torch."""

import numpy as np
from PIL import Image

from resnetkit.config.card import Preprocessing

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MAX_ASPECT = 8  # only the middle of a longer image is scaled, since all of it could take gigabytes
GREY = 128  # fills padding, and stands in a batch for an unreadable file, whose weight is zero


def fit(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return the image as a classifier is tested on it: uint8 (size, size, 3)."""
    size = preprocessing.size
    side = preprocessing.short_side if preprocessing.resize == "crop" else size
    return np.asarray(centre(scaled(image, preprocessing, side), size, size))


def fits_already(pixels: np.ndarray | None, preprocessing: Preprocessing) -> bool:
    """Return whether there are `pixels` (N, H, W, 3) that `fit` would leave as they are."""
    if pixels is None:
        return False
    size = preprocessing.size
    return pixels.shape[1:3] == (size, size) and preprocessing.short_side == size


def scaled(image: Image.Image, preprocessing: Preprocessing, side: int) -> Image.Image:
    """Return the image at a short side of `side`, rounded as torchvision does for its weights."""
    resample = FILTERS[preprocessing.interpolation]
    if preprocessing.resize == "squash":
        return image.resize((side, side), resample)
    short_side = min(image.size)
    longest = MAX_ASPECT * short_side
    if max(image.size) > longest:
        image = centre(image, min(image.width, longest), min(image.height, longest))
    size = side * image.width // short_side, side * image.height // short_side
    return image.resize(size, resample)


def centre(image: Image.Image, width: int, height: int) -> Image.Image:
    """Return the crop of this size from the middle of the image."""
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
