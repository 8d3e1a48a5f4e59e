"""Augmentation as plain functions of an image, or a batch, and `chances`: random numbers from 0 to 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

SHORT_SIDES = (256 / 224, 480 / 224)  # section 3.4, relative to the crop
ASPECT_JITTER = 1.2
# AlexNet's colour noise: ImageNet's RGB eigenvectors (columns), each times its eigenvalue.
COLOUR_AXES = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]],
    dtype=np.float32,
) * np.array([0.2175, 0.0188, 0.0045], dtype=np.float32)


def shift(images: Tensor, chances: Tensor, mirrored: Tensor, reach: int, reflect: bool) -> Tensor:
    """Pad (N, 3, S, S) by `reach`, take a random crop of each image and mirror it, all in one gather."""
    count, _, side, _ = images.shape
    offsets = (chances[:, :2] * (2 * reach + 1)).long() - reach
    line = torch.arange(side, device=images.device)
    rows = line + offsets[:, :1]
    columns = torch.where(mirrored[:, None], side - 1 - line, line) + offsets[:, 1:]
    source_rows, source_columns = (side - 1 - (side - 1 - at.abs()).abs() for at in (rows, columns))
    starts = (torch.arange(count, device=images.device)[:, None] * side + source_rows) * side
    places = starts[:, :, None] + source_columns[:, None, :]
    moved = (
        images.permute(0, 2, 3, 1)
        .reshape(-1, 3)
        .index_select(0, places.flatten())
        .view(count, side, side, 3)
    )
    if not reflect:
        inside = (rows == source_rows)[:, :, None] & (columns == source_columns)[:, None, :]
        moved *= inside[..., None]
    return moved.permute(0, 3, 1, 2)


def scale_jitter(image: Image.Image, chances: list[float]) -> tuple[float, float]:
    """Section 3.4: the width and height of the square that a crop of the randomly rescaled image would cover."""
    side = min(image.size) / (SHORT_SIDES[0] + chances[2] * (SHORT_SIDES[1] - SHORT_SIDES[0]))
    return side, side


def varied_area(
    whole: tuple[int, int], chances: list[float], min_area: float
) -> tuple[float, float]:
    """The width and height of a crop that has from `min_area` to all of `whole`, in a slightly different shape."""
    scale = math.sqrt(min_area + chances[2] * (1 - min_area))
    stretch = ASPECT_JITTER ** (chances[3] - 0.5)
    return whole[0] * min(1, scale * stretch), whole[1] * min(1, scale / stretch)


def crop(
    image: Image.Image, extent: tuple[float, float], chances: list[float], mirrored: bool, size: int
) -> np.ndarray:
    """A crop of `extent` at a random place, as uint8 (size, size, 3). Only the crop is resampled, not the photo."""
    width, height = extent
    left, top = chances[0] * (image.width - width), chances[1] * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    window = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.asarray(window.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else window)


def colour_noise(chances: np.ndarray, sigma: float) -> Tensor:
    """An RGB offset (N, 3) for each image, on the 0 to 1 scale."""
    normal = torch.special.ndtri(torch.from_numpy(chances[:, 4:7]).clamp(1e-6, 1 - 1e-6))
    return sigma * normal @ torch.from_numpy(COLOUR_AXES).T


ERASING = slice(3, 8)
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


def trivial_augment(pixels: np.ndarray, chances: Sequence[float]) -> np.ndarray:
    """One operation at one strength, on uint8 (H, W, 3). It takes three uniform numbers."""
    strength = math.copysign(int(chances[1] * LEVELS) / (LEVELS - 1), chances[2] - 0.5)
    return np.asarray(
        _IN_ORDER[int(chances[0] * len(_IN_ORDER))](Image.fromarray(pixels), strength)
    )


def erasing_mask(chances: Tensor, chance: float, side: int) -> Tensor:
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
