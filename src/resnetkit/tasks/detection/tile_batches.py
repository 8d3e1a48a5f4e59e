"""Training batches for large images: random crops at the scale of the tiles that prediction will use."""

import math

import numpy as np
from PIL import Image

from resnetkit.config.card import Card
from resnetkit.data import masks
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.data.sources.caches import RegionCache
from resnetkit.data.transforms.preprocess import FILTERS
from resnetkit.tasks.detection.batches import IGNORED, LEAST_SIDE, LEAST_VISIBLE, Batches, Window
from resnetkit.tasks.detection.found import areas, intersections
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.training.job import Job

ON_AN_OBJECT = 0.75  # the share of crops that are placed over an object. The rest fall anywhere, to teach background.


def placed(objects: Objects, side: float, chances: list[float]) -> np.ndarray:
    """A square of `side` inside the image, or as much of one as fits. It uses four of `chances`."""
    sides, candidates = np.minimum(side, objects.size), objects.boxes[objects.counted]
    room = objects.size - sides
    if chances[2] < ON_AN_OBJECT and len(candidates):
        centre = candidates[int(chances[3] * len(candidates))].reshape(2, 2).mean(0)
        start = (centre - sides * chances[:2]).clip(0, room)
    else:
        start = room * chances[:2]
    return np.r_[start, np.minimum(start + sides, objects.size)]


def labelled(
    picture: Image.Image, objects: Objects, region: np.ndarray, mask_side: int, least_visible: float
) -> Window:
    """`picture`, which shows `region` of the original, with the objects that reach into it.

    An object of which it shows less than the share `least_visible` is ignored.
    """
    rows = np.flatnonzero(areas(intersections(objects.boxes, region)))
    whole, seen = objects.boxes[rows], intersections(objects.boxes[rows], region)
    boxes = (seen - np.tile(region[:2], 2)) * np.tile(picture.size / (region[2:] - region[:2]), 2)
    most = np.minimum(whole[:, 2:] - whole[:, :2], region[2:] - region[:2]).prod(
        1
    )  # that any crop could show
    trained_on = objects.counted[rows] & (areas(seen) >= least_visible * most)
    trained_on &= (boxes[:, 2:] - boxes[:, :2]).min(1) >= LEAST_SIDE
    outlines = np.zeros((len(rows), mask_side, mask_side), np.uint8)
    for at in np.flatnonzero(trained_on).tolist() if mask_side else ():
        outlines[at] = np.asarray(
            masks.patch(objects, int(rows[at]), seen[at], 2 * mask_side).reduce(2)
        )
    labels = np.where(trained_on, objects.labels[rows], IGNORED)
    return Window(np.asarray(picture), boxes, labels, outlines)


class TileBatches(Batches):
    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        super().__init__(split, card, job)
        assert card.detection and card.detection.tile
        self.tile, self.size = card.detection.tile, card.preprocessing.size
        largest_scale = self.size / self.tile * (1 + job.recipe.training.jitter)
        self.cache = RegionCache(
            lambda at: split.image(at, math.ceil(min(split.original_size(at)) * largest_scale))
        )

    def window(self, index: int, chances: list[float], mirrored: bool) -> Window:
        objects = self.split.objects[self.split.names[index]]
        side = self.tile * (1 + self.job.recipe.training.jitter) ** (2 * chances[0] - 1)
        region = placed(objects, side, chances[1:])
        rows, box = self.cache.region(index, (region / np.tile(objects.size, 2)).tolist())
        width, height = (
            max(1, round(length * self.size / side))
            for length in (region[2:] - region[:2]).tolist()
        )
        picture = rows.resize((width, height), FILTERS[self.card.preprocessing.interpolation], box)
        window = labelled(picture, objects, region, self.mask_side, LEAST_VISIBLE)
        return window.mirrored() if mirrored else window
