"""Grids of training images, which show more objects at once, and smaller, than any image does."""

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


def choose(split: Split, most_objects: int, seed: int) -> list[np.ndarray]:
    """Return grids (rows, columns) of the images' indices. Each size has an image at most once."""
    object_counts = np.array([len(split.objects[name]) for name in split.names])
    random = np.random.default_rng(seed)
    grids: list[np.ndarray] = []
    for side in GRID_SIDES:
        count = min(MOST_OF_EACH_GRID, len(split) // side**2)
        grids.extend(random.permutation(len(split))[: count * side**2].reshape(count, side, side))
    return [grid for grid in grids if object_counts[grid].sum() <= most_objects]


def pasted(split: Split, grid: np.ndarray, short_side: int) -> Mosaic:
    """Return the mosaic of a grid of images, in their typical shape."""
    side = len(grid)
    sizes = np.array([split.objects[split.names[index]].size for index in grid.flat])
    shape = np.median(sizes / sizes.min(1, keepdims=True), 0)
    cell_width, cell_height = np.ceil(shape * short_side / side).astype(int).tolist()
    image = Image.new("RGB", (side * cell_width, side * cell_height), (GREY,) * 3)
    boxes, counted = [], []
    for (row, column), index in np.ndenumerate(grid):
        truth = split.objects[split.names[index]]
        decoded = split.image(int(index), min(cell_width, cell_height))
        cell = ImageOps.contain(decoded, (cell_width, cell_height))
        corner = (column * cell_width, row * cell_height)
        image.paste(cell, corner)
        boxes.append(truth.boxes * scale_between(truth.size, cell.size) + at_both_corners(corner))
        counted.append(truth.counted)
    return Mosaic(image, np.concatenate(boxes), np.concatenate(counted))
