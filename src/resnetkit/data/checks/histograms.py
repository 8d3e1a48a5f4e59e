"""Describing an image by its colours and textures, wherever in the image they are.

Two shots of one object have similar histograms, even from sides that could never be aligned.

Shapes: N images of side S.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.data.checks.alignment import local_mean

# Each pixel counts in one bin by its brightness, redness and blueness,
COLOUR_LEVELS, HUES = 8, 10
COLOUR_BINS = COLOUR_LEVELS * HUES * HUES
# and in another by its brightness and its contrast with the pixels around it.
TEXTURE_LEVELS, CONTRASTS = 24, 8
TEXTURE_BINS = TEXTURE_LEVELS * CONTRASTS
TEXTURE_WEIGHT = 0.7
# From so many images on, descriptors are cut down to so many principal components.
REDUCED_FROM = 4000
REDUCED_WIDTH = 128


def root_counts(pictures: Tensor) -> Tensor:
    """Return the square roots of both histograms, side by side, for floats (N, 3, S, S)."""
    exposure = pictures.mean((1, 2, 3), keepdim=True) + 1
    red, green, blue = (pictures / exposure).unbind(1)
    brightness = (red + green + blue) / 3  # about 1 on average
    redness = (red - green) / (brightness + 0.1)
    blueness = (blue - (red + green) / 2) / (brightness + 0.1)
    contrast = brightness - local_mean(brightness, 5)

    hue = _signed_bin(5 * redness, HUES) * HUES + _signed_bin(5 * blueness, HUES)
    colour = _bin(4 * brightness, COLOUR_LEVELS) * HUES * HUES + hue
    texture_level = _bin(10 * brightness, TEXTURE_LEVELS)
    texture = texture_level * CONTRASTS + _signed_bin(15 * contrast, CONTRASTS)

    # The edges count for less, since they change most between shots.
    window = torch.hann_window(pictures.shape[-1] + 2, periodic=False)[1:-1].sqrt()
    weights = torch.outer(window, window).flatten().expand(len(pictures), -1)
    counts = torch.zeros(len(pictures), COLOUR_BINS + TEXTURE_BINS)
    counts.scatter_add_(1, colour.flatten(1), weights)
    counts.scatter_add_(1, COLOUR_BINS + texture.flatten(1), weights)
    return counts.sqrt()


def descriptors(histograms: Tensor) -> Tensor:
    """Return a unit vector for each image, which says how its `root_counts` differ from the mean.

    `histograms` is overwritten, since it may be large.
    """
    histograms -= histograms.mean(0)
    colour, texture = histograms.split([COLOUR_BINS, TEXTURE_BINS], 1)
    F.normalize(colour, out=colour)
    F.normalize(texture, out=texture).mul_(TEXTURE_WEIGHT)
    if len(histograms) >= REDUCED_FROM:
        sample = histograms[:: len(histograms) // REDUCED_FROM]
        axes = torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -REDUCED_WIDTH:]
        histograms = histograms @ axes
    return F.normalize(histograms)


def _bin(values: Tensor, count: int) -> Tensor:
    """Return the whole part of each positive value, as one of `count` bins."""
    return values.long().clamp(max=count - 1)


def _signed_bin(values: Tensor, count: int) -> Tensor:
    """Return one of `count` bins for each value, which are narrowest around zero."""
    return _bin((values.tanh() + 1) * count / 2, count)
