"""Grids of training images, which show more objects at once, and smaller, than any image does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from resnetkit.data.dataset import Split
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.tasks.detection.boxes import at_both_corners, scale_between

GRID_SIDES = (2, 3)  # in images
MOST_OF_EACH_GRID = 40


@dataclass(frozen=True)
class Mosaic:
    image: Image.Image
    boxes: np.ndarray  # (n, 4), in its pixels
    counted: np.ndarray  # bool (n,): whether each is neither a crowd nor difficult


def of(split: Split, short_side: int, most_objects: int, seed: int) -> Iterator[Mosaic]:
    """Yield mosaics in the shape of a typical image. Each size of grid shows an image at most once.

    A mosaic with over `most_objects` is left out.
    """
    sizes = np.array([split.objects[name].size for name in split.names])
    size = np.median(sizes / sizes.min(1, keepdims=True), 0) * short_side
    random = np.random.default_rng(seed)
    for side in GRID_SIDES:
        count = min(MOST_OF_EACH_GRID, len(split) // side**2)
        order = random.permutation(len(split))[: count * side**2]
        for indices in order.reshape(count, side, side):
            mosaic = _pasted(split, indices, np.ceil(size / side).astype(int))
            if len(mosaic.boxes) <= most_objects:
                yield mosaic


def _pasted(split: Split, indices: np.ndarray, cell_size: np.ndarray) -> Mosaic:
    """Return the mosaic of the images at `indices` (rows, columns)."""
    cell_width, cell_height = cell_size.tolist()
    side = len(indices)
    image = Image.new("RGB", (side * cell_width, side * cell_height), (GREY,) * 3)
    boxes, counted = [], []
    for (row, column), index in np.ndenumerate(indices):
        truth = split.objects[split.names[index]]
        decoded = split.image(int(index), min(cell_width, cell_height))
        cell = ImageOps.contain(decoded, (cell_width, cell_height))
        corner = (column * cell_width, row * cell_height)
        image.paste(cell, corner)
        boxes.append(truth.boxes * scale_between(truth.size, cell.size) + at_both_corners(corner))
        counted.append(truth.counted)
    return Mosaic(image, np.concatenate(boxes), np.concatenate(counted))
