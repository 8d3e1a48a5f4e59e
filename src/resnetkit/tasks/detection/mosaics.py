"""Grids of training images, which show more objects at once, and smaller, than any image does.

A detector that learns only from close-ups takes a small, blurred object for background.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.data.sources.wrappers import SourceWrapper
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.tasks.detection.boxes import Size, areas, at_both_corners, scale_between

GRID_SIDES = (2, 3, 4)  # in images
# These bound the time that mosaics add.
IMAGES_PER_GRID_SIZE = 160
OBJECTS_PER_GRID_SIZE = 160
SMALLEST_SIDE = 12  # in a mosaic's pixels. A smaller object is too blurred to show its class.


@dataclass(frozen=True)
class _Cell:
    """One image's place in a mosaic."""

    name: str
    corner: tuple[int, int]
    size: Size


@dataclass(frozen=True)
class _Mosaic:
    size: Size
    cells: list[_Cell]


@dataclass(frozen=True)
class _WithMosaics(SourceWrapper):
    """The same images, and mosaics of them. Those have no files, so only `image` gives them."""

    mosaics: Mapping[str, _Mosaic]

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        if name not in self.mosaics:
            return self.source.image(name, short_side)
        mosaic = self.mosaics[name]
        image = Image.new("RGB", mosaic.size, (GREY,) * 3)
        for cell in mosaic.cells:
            image.paste(self.source.image(cell.name, min(cell.size)).resize(cell.size), cell.corner)
        return image


def added_to(split: Split, short_side: int, most_per_mosaic: int, seed: int) -> Split:
    """Return the split followed by mosaics of its images, whose objects have no outlines.

    No mosaic has more objects than `most_per_mosaic`.
    """
    objects = {name: split.objects[name] for name in split.names}
    mosaics = {}
    for number, grid in enumerate(_grids(split, most_per_mosaic, seed)):
        name = f"\0mosaic {number}"  # no file has such a name
        mosaics[name] = _laid_out(split, grid, short_side)
        objects[name] = _objects_in(mosaics[name], split.objects)
    source = _WithMosaics(split.source, mosaics)
    return Split.of_objects(objects, split.labels.shape[1], source, split.label_kind)


def _grids(split: Split, most_per_mosaic: int, seed: int) -> list[np.ndarray]:
    """Return grids (rows, columns) of image indices. No image is in two grids of one size."""
    object_counts = np.array([len(split.objects[name]) for name in split.names])
    random = np.random.default_rng(seed)
    chosen: list[np.ndarray] = []
    for side in GRID_SIDES:
        count = min(IMAGES_PER_GRID_SIZE, len(split)) // side**2
        grids = random.permutation(len(split))[: count * side**2].reshape(count, side, side)
        grids = grids[object_counts[grids].sum((1, 2)) <= most_per_mosaic]
        chosen.extend(grids[object_counts[grids].sum((1, 2)).cumsum() <= OBJECTS_PER_GRID_SIZE])
    return chosen


def _laid_out(split: Split, grid: np.ndarray, short_side: int) -> _Mosaic:
    """Return the mosaic of a grid of images, in their typical shape. Each keeps its own shape."""
    side = len(grid)
    sizes = np.array([split.original_size(index) for index in grid.flat])
    shape = np.median(sizes / sizes.min(1, keepdims=True), 0)
    cell_width, cell_height = np.ceil(shape * short_side / side).astype(int).tolist()
    cells = []
    for (row, column), index in np.ndenumerate(grid):
        width, height = split.original_size(index)
        scale = min(cell_width / width, cell_height / height)
        size = max(1, round(width * scale)), max(1, round(height * scale))
        cells.append(_Cell(split.names[index], (column * cell_width, row * cell_height), size))
    return _Mosaic((side * cell_width, side * cell_height), cells)


def _objects_in(mosaic: _Mosaic, objects: Mapping[str, Objects]) -> Objects:
    truths = [objects[cell.name] for cell in mosaic.cells]
    boxes_by_cell = []
    for cell, truth in zip(mosaic.cells, truths, strict=True):
        scaled = truth.boxes * scale_between(truth.size, cell.size)
        boxes_by_cell.append(scaled + at_both_corners(cell.corner))
    boxes = np.concatenate(boxes_by_cell).astype(np.float32)
    is_tiny = areas(boxes) < SMALLEST_SIDE**2
    labels = np.concatenate([truth.labels for truth in truths])
    return Objects(
        size=mosaic.size,
        boxes=boxes,
        labels=labels,
        difficult=np.concatenate([truth.difficult for truth in truths]) | is_tiny,
        crowd=np.concatenate([truth.crowd for truth in truths]),
        outlines=(None,) * len(labels),
        frame=mosaic.size,
    )
