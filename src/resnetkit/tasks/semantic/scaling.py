"""The scale at which a network for pixels sees an image, and the tiles that it is cut into.

This imports no torch. Sizes are width then height.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from resnetkit.config.card import Card

SIZE_STEP = 32  # the encoder's stride. Inputs are padded to multiples of it.
MAX_ENLARGEMENT = 4
LARGEST_INPUT = 1024  # a longer side is cut into tiles, which bounds the memory
MARGIN = 96  # that a tile reaches into its neighbours, so that its own pixels have their context

Size = tuple[int, int]


@dataclass(frozen=True)
class Scaling:
    """An image's short side becomes `size` pixels; or, given a `tile`, that many pixels do."""

    size: int
    tile: int | None

    @classmethod
    def of(cls, card: Card) -> Self:
        assert card.segmentation
        return cls(card.preprocessing.size, card.segmentation.tile)

    def scaled_size(self, original: Sequence[int], zoom: float = 1) -> Size:
        factor = zoom * min(MAX_ENLARGEMENT, self.size / (self.tile or min(original)))
        return max(1, round(original[0] * factor)), max(1, round(original[1] * factor))


def resized(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)


@dataclass(frozen=True)
class Span:
    """One tile's extent along one side of the scaled image, and what it answers for."""

    start: int
    end: int
    answered: range  # in the original's pixels


def spans(scaled_length: int, original_length: int) -> list[Span]:
    """Return the tiles along one side. They answer for each of the original's pixels once.

    Each starts at a multiple of SIZE_STEP, so its maps line up with those of the whole image.
    """
    steps = math.ceil(scaled_length / SIZE_STEP)
    count = 1
    if scaled_length > LARGEST_INPUT:
        count = math.ceil(scaled_length / (LARGEST_INPUT - 2 * MARGIN))
    cuts = (SIZE_STEP * (np.arange(count + 1) * steps // count)).clip(max=scaled_length).tolist()
    scale = original_length / scaled_length
    tiles = []
    for start, end in itertools.pairwise(cuts):
        answered = range(round(start * scale), round(end * scale))
        tiles.append(Span(max(0, start - MARGIN), min(scaled_length, end + MARGIN), answered))
    return tiles
