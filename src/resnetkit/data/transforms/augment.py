"""Augmentation, as plain functions of an image or a batch, and of random numbers.

The numbers are `uniforms`, from 0 to 1: a row of eight for each image, from `data/sampling.py`.
Each choice has its own column, so turning one augmentation on does not change the others.

Shapes: N images of side S.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

# The columns of `Draw.uniforms`.
POSITION = slice(0, 2)
ZOOM = 2
ASPECT = 3
COLOUR = slice(4, 7)
# The columns of `Sampler.extra_uniforms`.
OPERATION = 0
STRENGTH = 1
SIGN = 2
ERASING = slice(3, 8)

SHORT_SIDES = (256 / 224, 480 / 224)  # the paper's section 3.4, relative to the crop
ASPECT_JITTER = 1.2
# Of the colours in ImageNet, for AlexNet's colour noise. The eigenvectors are columns.
RGB_EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]], np.float32
)
RGB_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045], np.float32)

# TrivialAugment Wide's number of strengths, and what each operation does at the greatest.
LEVELS = 31
MAX_SHEAR = 0.99
MAX_TRANSLATION = 32  # pixels
MAX_ROTATION = 135  # degrees
MAX_ENHANCEMENT = 0.99
MAX_DROPPED_BITS = 6

ERASED_AREAS = (0.02, 0.33)  # as fractions of the image
MAX_ERASED_ASPECT = 3.3


# Crops of small images, a batch at a time


def shift(images: Tensor, uniforms: Tensor, mirrored: Tensor, reach: int, reflect: bool) -> Tensor:
    """Pad (N, 3, S, S) by `reach`, take a random crop of each image and mirror it, in one gather.

    The padding is zeros, or with `reflect` the image's reflection in its edge.
    """
    count, _, side, _ = images.shape
    offsets = (uniforms[:, POSITION] * (2 * reach + 1)).long() - reach  # (N, 2): down and across
    forwards = torch.arange(side, device=images.device)
    backwards = side - 1 - forwards
    rows = forwards + offsets[:, :1]  # (N, S), some of which lie in the padding
    columns = torch.where(mirrored[:, None], backwards, forwards) + offsets[:, 1:]
    source_rows, source_columns = _reflected(rows, side), _reflected(columns, side)

    row_starts = (torch.arange(count, device=images.device)[:, None] * side + source_rows) * side
    sources = row_starts[:, :, None] + source_columns[:, None, :]  # (N, S, S), among all pixels
    pixels = images.permute(0, 2, 3, 1).reshape(-1, 3)
    shifted = pixels.index_select(0, sources.flatten()).view(count, side, side, 3)
    if not reflect:
        inside = (rows == source_rows)[:, :, None] & (columns == source_columns)[:, None, :]
        shifted *= inside[..., None]
    return shifted.permute(0, 3, 1, 2)


def _reflected(positions: Tensor, side: int) -> Tensor:
    """Return the positions, with any beyond the first or last pixel reflected back inside."""
    last = side - 1
    return last - (last - positions.abs()).abs()


# Crops of photos. First one function chooses the crop's extent, and then `crop` takes it.


def scale_jitter(image: Image.Image, uniforms: Sequence[float]) -> tuple[float, float]:
    """Return the extent that a square crop of the randomly rescaled image covers (section 3.4)."""
    shortest, longest = SHORT_SIDES
    side = min(image.size) / (shortest + uniforms[ZOOM] * (longest - shortest))
    return side, side


def varied_area(
    whole: tuple[int, int], uniforms: Sequence[float], min_area: float
) -> tuple[float, float]:
    """Return an extent that has from `min_area` to all of `whole`, in a slightly changed shape."""
    width, height = whole
    scale = math.sqrt(min_area + uniforms[ZOOM] * (1 - min_area))
    stretch = ASPECT_JITTER ** (uniforms[ASPECT] - 0.5)
    return width * min(1, scale * stretch), height * min(1, scale / stretch)


def crop(
    image: Image.Image,
    extent: tuple[float, float],
    uniforms: Sequence[float],
    mirrored: bool,
    size: int,
) -> np.ndarray:
    """Return a crop of `extent` from a random place, as uint8 (size, size, 3).

    Only the crop is resampled, not the whole photo.
    """
    width, height = extent
    across, down = uniforms[POSITION]
    left, top = across * (image.width - width), down * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    window = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.asarray(window.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else window)


def colour_noise(uniforms: np.ndarray, sigma: float) -> Tensor:
    """Return an RGB offset (N, 3) for each image, on the scale from 0 to 1."""
    normal = torch.special.ndtri(torch.from_numpy(uniforms[:, COLOUR]).clamp(1e-6, 1 - 1e-6))
    return sigma * normal @ torch.from_numpy(RGB_EIGENVECTORS * RGB_EIGENVALUES).T


# TrivialAugment Wide (arXiv 2103.10158). An operation's strength is from -1 to 1.


def _affine(image: Image.Image, matrix: tuple[float, ...]) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _shear_x(image: Image.Image, strength: float) -> Image.Image:
    return _affine(image, (1, MAX_SHEAR * strength, 0, 0, 1, 0))


def _shear_y(image: Image.Image, strength: float) -> Image.Image:
    return _affine(image, (1, 0, 0, MAX_SHEAR * strength, 1, 0))


def _translate_x(image: Image.Image, strength: float) -> Image.Image:
    return _affine(image, (1, 0, -int(MAX_TRANSLATION * strength), 0, 1, 0))


def _translate_y(image: Image.Image, strength: float) -> Image.Image:
    return _affine(image, (1, 0, 0, 0, 1, -int(MAX_TRANSLATION * strength)))


def _enhance(enhancer: Any, image: Image.Image, strength: float) -> Image.Image:
    return enhancer(image).enhance(1 + MAX_ENHANCEMENT * strength)


def _posterize(image: Image.Image, strength: float) -> Image.Image:
    return ImageOps.posterize(image, 8 - round(MAX_DROPPED_BITS * abs(strength)))


def _solarize(image: Image.Image, strength: float) -> Image.Image:
    return ImageOps.solarize(image, math.ceil(255 * (1 - abs(strength))))


OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, strength: image,
    "shear-x": _shear_x,
    "shear-y": _shear_y,
    "translate-x": _translate_x,
    "translate-y": _translate_y,
    "rotate": lambda image, strength: image.rotate(MAX_ROTATION * strength),
    "brightness": functools.partial(_enhance, ImageEnhance.Brightness),
    "colour": functools.partial(_enhance, ImageEnhance.Color),
    "contrast": functools.partial(_enhance, ImageEnhance.Contrast),
    "sharpness": functools.partial(_enhance, ImageEnhance.Sharpness),
    "posterize": _posterize,
    "solarize": _solarize,
    "autocontrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalize": lambda image, strength: ImageOps.equalize(image),
}


def trivial_augment(pixels: np.ndarray, extra_uniforms: Sequence[float]) -> np.ndarray:
    """Apply one random operation at one random strength to uint8 (H, W, 3)."""
    operation = list(OPERATIONS.values())[int(extra_uniforms[OPERATION] * len(OPERATIONS))]
    magnitude = int(extra_uniforms[STRENGTH] * LEVELS) / (LEVELS - 1)
    strength = math.copysign(magnitude, extra_uniforms[SIGN] - 0.5)
    return np.asarray(operation(Image.fromarray(pixels), strength))


# Random erasing (arXiv 1708.04896)


def erasing_mask(uniforms: Tensor, probability: float, side: int) -> Tensor:
    """Return a mask (N, 1, S, S) in which each image has one random box, with this `probability`.

    `uniforms` (N, 5) are the columns `ERASING`.
    """
    for_choice, for_area, for_aspect, for_position = uniforms.split([1, 1, 1, 2], dim=1)
    smallest, largest = ERASED_AREAS
    area = (smallest + for_area * (largest - smallest)) * (for_choice < probability)
    aspect = MAX_ERASED_ASPECT ** (2 * for_aspect - 1)
    fractions = torch.cat([area * aspect, area / aspect], 1).sqrt()  # (N, 2): height and width
    lengths = (side * fractions).round().clamp(max=side)
    starts = (for_position * (side - lengths + 1)).floor()
    from_start = torch.arange(side, device=uniforms.device) - starts[..., None]  # (N, 2, S)
    in_rows, in_columns = ((from_start >= 0) & (from_start < lengths[..., None])).unbind(1)
    return (in_rows[:, :, None] & in_columns[:, None, :])[:, None]
