"""Training batches of whole images with their objects, from any step on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from resnetkit.config.card import Card
from resnetkit.core.errors import UnreadableImage
from resnetkit.data import masks
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.sampling import Sampler
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import FILTERS, GREY
from resnetkit.data.workers import map_batches
from resnetkit.tasks.detection.resizing import whole_size
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch

ABSENT, IGNORED = (
    -1,
    -2,
)  # special labels: a row of padding; and a box that is neither object nor background
LEAST_VISIBLE = (
    0.4  # the share of an object that must stay inside the window for it to be trained on
)
LEAST_SIDE = 1.0  # pixels, after scaling
MASK_SIDE = 56
CANVAS_STEP = (
    32  # batches are padded to multiples of this, since kernels are chosen anew for each shape
)
T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    pixels: np.ndarray  # uint8 (H, W, 3)
    boxes: np.ndarray  # (n, 4)
    labels: np.ndarray  # int64 (n,)
    masks: np.ndarray  # uint8 (n, side, side), each spanning its box

    def mirrored(self) -> "Window":
        boxes = self.boxes.copy()
        boxes[:, ::2] = self.pixels.shape[1] - boxes[:, 2::-2]
        return Window(self.pixels[:, ::-1], boxes, self.labels, self.masks[:, :, ::-1])

    def relit(self, strength: float, chances: list[float]) -> "Window":
        """With a random gain and gamma. Hues are not shifted, since they may be what tells the classes apart."""
        gain, gamma = ((1 + strength) ** (2 * chance - 1) for chance in chances)
        levels = (
            (255 * gain * np.linspace(0, 1, 256) ** gamma).round().clip(0, 255).astype(np.uint8)
        )
        return replace(self, pixels=levels.take(self.pixels))


def window(
    image: Image.Image,
    objects: Objects,
    chances: list[float],
    mirrored: bool,
    jitter: float,
    card: Card,
    mask_side: int = 0,
) -> Window:
    """The image at a random scale, cut to the size that testing would give it if it comes out larger."""
    tested = np.array(whole_size(objects.size, card))
    scaled = np.maximum(1, (tested * (1 + jitter) ** (2 * chances[0] - 1)).round())
    size = np.minimum(scaled, tested).astype(int)
    start = np.tile(((scaled - size) * chances[1:3]).round(), 2)
    cut = (start + np.r_[0, 0, size]) * np.tile(np.divide(image.size, scaled), 2)
    cut = np.minimum(cut, np.tile(image.size, 2))
    picture = image.resize(tuple(size), FILTERS[card.preprocessing.interpolation], tuple(cut))
    whole = objects.boxes * np.tile(scaled / objects.size, 2) - start
    boxes = whole.clip(0, np.tile(size, 2))
    sides, whole_sides = (own[:, 2:] - own[:, :2] for own in (boxes, whole))
    trained_on = (
        objects.counted
        & (sides.min(1) >= LEAST_SIDE)
        & (sides.prod(1) >= LEAST_VISIBLE * whole_sides.prod(1))
    )
    outlines = np.zeros((len(boxes), mask_side, mask_side), np.uint8)
    for index in np.flatnonzero(trained_on).tolist() if mask_side else ():
        bitmap = masks.bitmap(objects, index)
        part = np.minimum((boxes[index] + start) / np.tile(scaled, 2), 1) * np.tile(bitmap.size, 2)
        outlines[index] = np.asarray(
            bitmap.resize((mask_side, mask_side), Image.Resampling.BILINEAR, tuple(part))
        )
    plain = Window(
        np.asarray(picture), boxes, np.where(trained_on, objects.labels, IGNORED), outlines
    )
    return plain.mirrored() if mirrored else plain


def sampler_for(images: int, batch_size: int, job: Job[BoxRecipe]) -> Sampler:
    recipe, group = job.recipe, job.runtime.group
    return Sampler(
        images, batch_size, recipe.seed, recipe.data.mirror, group.rank, group.size, least=1
    )


def loaded(
    sampler: Sampler, start: int, load: Callable[[int, list[float], bool], T], job: Job[BoxRecipe]
) -> Iterator[list[list[T]]]:
    """For each step from `start` on, what `load` makes of this process's draws, divided into micro-batches."""
    draws = map(sampler.draw, range(start, job.recipe.schedule.steps))
    uses = (
        zip(d.indices.tolist(), d.uniforms.tolist(), d.mirrored.tolist(), strict=True)
        for d in draws
    )
    count = sampler.micro_batch_count(job.recipe.data.micro_batch)
    for batch in map_batches(lambda use: load(*use), uses, job.workers, job.runtime.prefetch):
        yield [batch[first::count] for first in range(count)]


def largest_short_side(recipe: BoxRecipe) -> int:
    return round(recipe.data.size * (1 + recipe.training.jitter))


class Batches:
    """A `BatchStream`. A micro-batch has inputs, their widths and heights, boxes, labels, masks, and its share of the
    whole batch."""

    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        self.split, self.card, self.job = split, card, job
        uses = len(split) * job.recipe.training.crops  # in an epoch
        self.batch_size = min(job.recipe.data.batch_size, uses)
        self.mask_side = MASK_SIDE if split.label_kind is LabelKind.MASKS else 0
        self.normalize = Normalize(card.preprocessing).to(job.runtime.device)
        self.sampler = sampler_for(uses, self.batch_size, job)

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        for micro_batches in loaded(self.sampler, start, self._load, self.job):
            yield [self._stacked(windows) for windows in micro_batches]

    def window(self, index: int, chances: list[float], mirrored: bool) -> Window:
        recipe, objects = self.job.recipe, self.split.objects[self.split.names[index]]
        image = self.split.image(index, largest_short_side(recipe))
        return window(
            image, objects, chances, mirrored, recipe.training.jitter, self.card, self.mask_side
        )

    def _load(self, use: int, chances: list[float], mirrored: bool) -> Window:
        index = use % len(self.split)
        return self._finished(index, chances, lambda: self.window(index, chances, mirrored))

    def _finished(self, index: int, chances: list[float], load: Callable[[], Window]) -> Window:
        """What `load` gives, relit by the last two of `chances`. An unreadable image is blank, and all ignored."""
        lighting = self.job.recipe.training.lighting
        try:
            return load().relit(lighting, chances[-2:]) if lighting else load()
        except UnreadableImage as error:
            self.job.unreadable[self.split.names[index]] = error.reason
            everything = np.array([[-1e4, -1e4, 1e4, 1e4]], np.float32)
            blank = np.full((CANVAS_STEP, CANVAS_STEP, 3), GREY, np.uint8)
            return Window(blank, everything, np.array([IGNORED]), np.zeros((1, 1, 1), np.uint8))

    def _stacked(self, windows: list[Window]) -> tuple[Tensor, ...]:
        corners = np.array([own.pixels.shape[1::-1] for own in windows])
        width, height = -(-corners.max(0) // CANVAS_STEP) * CANVAS_STEP
        count, most = len(windows), max(len(own.labels) for own in windows)
        pixels = np.full((count, height, width, 3), GREY, np.uint8)
        boxes, labels = np.zeros((count, most, 4), np.float32), np.full((count, most), ABSENT)
        outlines = np.zeros((count, most, self.mask_side, self.mask_side), np.uint8)
        for at, own in enumerate(windows):
            rows = slice(len(own.labels))
            pixels[at, : corners[at, 1], : corners[at, 0]] = own.pixels
            boxes[at, rows], labels[at, rows], outlines[at, rows] = own.boxes, own.labels, own.masks
        share = np.array(count / self.batch_size, np.float32)
        inputs, *rest = map(
            self.job.runtime.send,
            (pixels, corners.astype(np.float32), boxes, labels, outlines, share),
        )
        return self.normalize(inputs), *rest
