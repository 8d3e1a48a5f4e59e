"""Training batches of square crops, most of which lie over an object.

For the same number of pixels, crops show more objects than whole images do, from more images, and need no padding.
"""

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.data.transforms.preprocess import FILTERS
from resnetkit.tasks.detection.batches import Batches, Window, largest_short_side
from resnetkit.tasks.detection.resizing import whole_size
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.tasks.detection.tile_batches import ON_AN_OBJECT, labelled
from resnetkit.training.job import Job

ANYWHERE = -1  # in place of an object's row
STRETCH = 0.15  # the width is scaled by up to one plus this, and the height by the inverse
# Objects that a crop shows less of are ignored. Prediction sees whole images, and the labels alone should teach whether
# an object that the edge cuts counts.
NEARLY_WHOLE = 0.85


def targets(images: list[Objects]) -> tuple[np.ndarray, np.ndarray]:
    """Where a crop can lie, as rows of an image's index and an object's row, and the chance of each.

    An object's chance falls with the square root of its class's size, and of the number of objects in its image.
    """
    rows = [np.flatnonzero(own.counted) for own in images]
    owners = np.repeat(np.arange(len(images)), list(map(len, rows)))
    labels = np.concatenate([own.labels[own.counted] for own in images])
    weights = (np.bincount(labels)[labels] * np.bincount(owners)[owners]) ** -0.5
    anywhere = np.c_[np.arange(len(images)), np.full(len(images), ANYWHERE)]
    chances = np.r_[
        ON_AN_OBJECT * weights / weights.sum(),
        np.full(len(images), (1 - ON_AN_OBJECT) / len(images)),
    ]
    return np.r_[np.c_[owners, np.concatenate(rows)], anywhere], chances


def around(
    box: np.ndarray, sides: np.ndarray, size: tuple[int, int], chances: list[float]
) -> np.ndarray:
    """A region with these `sides` in an image of `size`. It holds `box`, or lies inside it if that is larger."""
    ends = np.sort([box[:2], box[2:] - sides], 0).clip(0, size - sides)
    start = ends[0] + (ends[1] - ends[0]) * chances
    return np.r_[start, np.minimum(start + sides, size)]


class WindowBatches(Batches):
    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        super().__init__(split, card, job)
        self.targets, chances = targets([split.objects[name] for name in split.names])
        self.limits = chances.cumsum()[:-1]

    def _load(self, use: int, chances: list[float], mirrored: bool) -> Window:
        """Each use of an epoch draws from its own slice of the targets, so an epoch covers them evenly."""
        index, row = self.targets[
            np.searchsorted(self.limits, (use + chances[0]) / self.sampler.images)
        ].tolist()
        return self._finished(index, chances, lambda: self._crop(index, row, chances[1:], mirrored))

    def _crop(self, index: int, row: int, chances: list[float], mirrored: bool) -> Window:
        recipe, objects = self.job.recipe, self.split.objects[self.split.names[index]]
        side = recipe.training.window
        assert side
        tested = np.divide(whole_size(objects.size, self.card), objects.size)
        zoom = (1 + recipe.training.jitter) ** (2 * chances[0] - 1)
        box = np.r_[0, 0, objects.size] if row == ANYWHERE else objects.boxes[row]
        if row != ANYWHERE:  # it is not enlarged beyond the crop
            zoom = min(zoom, max(1, side / max(1, *(box[2:] - box[:2]) * tested)))
        scales = tested * zoom * (1 + STRETCH) ** ((2 * chances[1] - 1) * np.array([1, -1]))
        region = around(box, np.minimum(side / scales, objects.size), objects.size, chances[2:4])
        width, height = (
            max(1, round(length)) for length in ((region[2:] - region[:2]) * scales).tolist()
        )
        image = self.split.image(index, largest_short_side(recipe))
        cut = np.minimum(
            region * np.tile(np.divide(image.size, objects.size), 2), np.tile(image.size, 2)
        )
        picture = image.resize(
            (width, height), FILTERS[self.card.preprocessing.interpolation], tuple(cut)
        )
        window = labelled(picture, objects, region, self.mask_side, NEARLY_WHOLE)
        return window.mirrored() if mirrored else window
