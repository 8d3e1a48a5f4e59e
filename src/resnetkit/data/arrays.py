"""A caller's arrays and tensors as images, for training and for prediction alike.

One that is not uint8 may be an 8-bit image in another type, such as floats from 0 to 1. Its
*scale* takes it back to 0 to 255. Any other is a deep image.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import decode, deep
from resnetkit.data.deep import Decoded

ROUNDING = 0.01  # by which resizing may take a float image outside its range
LEAST_MAXIMUM_OF_255 = 16  # floats that stay under this do not run from 0 to 255
FEWEST_LEVELS = 128  # of 255. Floats that span fewer, and lie between them, need a window.
MOST_DEVIATIONS = 6  # from their mean, at which the values of normalised images lie


def to_numpy(value: Any) -> Any:
    """Return a tensor as an array, and anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16
    return tensor.numpy()


def channels_last(image: Any) -> np.ndarray | None:
    """Return an array or a tensor as (H, W, C), or None if its shape is not an image's.

    Where both orders of axes fit, a tensor has its channels first, and an array last.
    """
    array = to_numpy(image)
    if array.ndim not in (2, 3) or not array.size:
        return None
    if array.ndim == 2:
        return array[..., None]
    is_tensor = array is not image
    first_fits = array.shape[0] in decode.CHANNEL_COUNTS
    last_fits = array.shape[2] in decode.CHANNEL_COUNTS
    if first_fits and (is_tensor or not last_fits):
        return array.transpose(1, 2, 0)
    return array if last_fits else None


@dataclass
class ValueRange:
    """What has been seen of the values in arrays that are not uint8."""

    lowest: float = np.inf
    highest: float = -np.inf
    are_integers: bool = True  # by their type
    first: np.ndarray | None = None

    def add(self, pixels: np.ndarray) -> None:
        self.lowest = float(np.minimum(self.lowest, pixels.min()))  # unlike `min`, it keeps a NaN
        self.highest = float(np.maximum(self.highest, pixels.max()))
        self.are_integers &= pixels.dtype.kind in "iu"
        if self.first is None:
            self.first = pixels

    @property
    def are_fractions(self) -> bool:
        """Whether the values run from 0 to 1."""
        return not self.are_integers and self.lowest >= -ROUNDING and self.highest <= 1 + ROUNDING

    def scale(self, what: str) -> float | None:
        """Return what takes the arrays back to 0 to 255, or None if they are deep images."""
        lowest, highest = self.lowest, self.highest
        if self.first is None:
            return 1
        could_reach_255 = self.are_integers or highest >= LEAST_MAXIMUM_OF_255
        if self.are_fractions:
            scale = 255
        elif lowest >= 0 and highest <= 255 + ROUNDING and could_reach_255:
            scale = 1
        elif lowest < 0 and max(-lowest, highest) <= MOST_DEVIATIONS:
            raise ResnetkitError(
                f"The images of {what} have values from {lowest:.3g} to {highest:.3g}. They look "
                "normalised, which resnetkit does itself: leave out Normalize. If they are "
                "measurements, save them as float TIFFs."
            )
        else:
            return None
        levels = self.first * np.float32(scale)
        are_whole_levels = np.allclose(levels, levels.round(), rtol=0, atol=ROUNDING)
        has_contrast = (highest - lowest) * scale >= FEWEST_LEVELS
        return scale if are_whole_levels or has_contrast else None


def as_image(array: np.ndarray, scale: float | None) -> Decoded:
    """Return (H, W, C) as an image. Without a `scale`, any type but uint8 is deep."""
    if array.dtype == np.uint8 or not scale:
        return decode.from_array(array)
    if array.dtype == bool or array.shape[2] == 4:  # no camera stores these
        levels = (array.astype(np.float32) * scale).round().clip(0, 255)
        return decode.from_array(levels.astype(np.uint8))
    return replace(deep.of_bands(array), scale=scale)


def as_8_bit_image(array: np.ndarray) -> Decoded:
    """Return (H, W) or (H, W, C) for a model that has no window, or refuse a deep image."""
    decode.check_array(array)
    if array.dtype == np.uint8:
        return decode.from_array(array)
    values = ValueRange()
    values.add(array)
    # Unlike a whole data set, a single picture may well have little contrast.
    scale = 255 if values.are_fractions else values.scale("this call")
    if scale is None:
        raise ResnetkitError(
            f"An image array has values from {values.lowest:.7g} to {values.highest:.7g}, and the "
            "model is for 8-bit images. Give it as uint8, or as floats from 0 to 1."
        )
    return as_image(np.atleast_3d(array), scale)
