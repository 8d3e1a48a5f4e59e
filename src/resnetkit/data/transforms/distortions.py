"""The stronger augmentation of `modern`: TrivialAugment Wide (arXiv 2103.10158) and random erasing (1708.04896)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

LEVELS = 31
ERASED_AREA, ERASED_ASPECT = (0.02, 0.33), 3.3
Operation = Callable[[Image.Image, float], Image.Image]  # the strength is from -1 to 1


def _affine(matrix: Callable[[float], tuple[float, ...]]) -> Operation:
    return lambda image, strength: image.transform(
        image.size, Image.Transform.AFFINE, matrix(strength)
    )


def _enhance(kind: Any) -> Operation:
    return lambda image, strength: kind(image).enhance(1 + 0.99 * strength)


OPERATIONS: dict[str, Operation] = {
    "identity": lambda image, strength: image,
    "shear-x": _affine(lambda strength: (1, 0.99 * strength, 0, 0, 1, 0)),
    "shear-y": _affine(lambda strength: (1, 0, 0, 0.99 * strength, 1, 0)),
    "translate-x": _affine(lambda strength: (1, 0, -int(32 * strength), 0, 1, 0)),
    "translate-y": _affine(lambda strength: (1, 0, 0, 0, 1, -int(32 * strength))),
    "rotate": lambda image, strength: image.rotate(135 * strength),
    "brightness": _enhance(ImageEnhance.Brightness),
    "colour": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "sharpness": _enhance(ImageEnhance.Sharpness),
    "posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(6 * abs(strength))),
    "solarize": lambda image, strength: ImageOps.solarize(
        image, math.ceil(255 * (1 - abs(strength)))
    ),
    "autocontrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalize": lambda image, strength: ImageOps.equalize(image),
}
_IN_ORDER = list(OPERATIONS.values())


def trivial(pixels: np.ndarray, chances: Sequence[float]) -> np.ndarray:
    """One operation at one strength, on uint8 (H, W, 3). It takes three uniform numbers."""
    strength = math.copysign(int(chances[1] * LEVELS) / (LEVELS - 1), chances[2] - 0.5)
    return np.asarray(
        _IN_ORDER[int(chances[0] * len(_IN_ORDER))](Image.fromarray(pixels), strength)
    )


def erased(chances: Tensor, chance: float, side: int) -> Tensor:
    """A mask (N, 1, side, side) with a random box in a share `chance` of the images, from five uniform numbers each."""
    area = (ERASED_AREA[0] + chances[:, 1:2] * (ERASED_AREA[1] - ERASED_AREA[0])) * (
        chances[:, :1] < chance
    )
    aspect = ERASED_ASPECT ** (2 * chances[:, 2:3] - 1)
    lengths = (side * torch.cat([area * aspect, area / aspect], 1).sqrt()).round().clamp(max=side)
    starts = (chances[:, 3:5] * (side - lengths + 1)).floor()
    offsets = torch.arange(side, device=chances.device) - starts[..., None]
    rows, columns = ((offsets >= 0) & (offsets < lengths[..., None])).unbind(1)
    return (rows[:, :, None] & columns[:, None, :])[:, None]
