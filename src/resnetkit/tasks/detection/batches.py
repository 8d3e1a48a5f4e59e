"""Training batches for the networks on boxes.

One `BoxBatcher` draws, loads and sends the batches, from any step on. Its `ExampleSource` says what
an example is. For a localizer's R-CNN it is a warped proposal. For a detector or a localizer's RPN
it is a `Crop` of an image with its objects, from one of these sources:

    WholeImages  the image, at about the size at which prediction sees it
    Windows      a square of that, most often over an object
    Tiles        a square at the scale of the tiles in which prediction sees it

A *region* is a box in the original's pixels that a crop shows. Stored runs resume exactly only as
long as each source draws its random numbers in the same order.
"""

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from resnetkit.config.card import Card
from resnetkit.core.errors import UnreadableImage
from resnetkit.data import masks
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.sampling import Sampler
from resnetkit.data.sources.caches import RegionCache
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import FILTERS, GREY
from resnetkit.data.workers import map_batches
from resnetkit.models.detection.localizer import Localizer
from resnetkit.tasks.detection.boxes import (
    Size,
    areas,
    at_both_corners,
    centres,
    intersections,
    mirrored_boxes,
    scale_between,
    sides,
    touching,
)
from resnetkit.tasks.detection.inference import InferenceNetwork
from resnetkit.tasks.detection.localization import CropCutter, LocalizerView
from resnetkit.tasks.detection.losses import FOREGROUND_IOU, IGNORED, PADDING
from resnetkit.tasks.detection.recipes import BoxRecipe
from resnetkit.tasks.detection.resizing import Picture, scaled_size, size_of
from resnetkit.tasks.predictor import TorchModel
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch
from resnetkit.weights.file import Model

MASK_SIDE = 56
CANVAS_STEP = 32  # batches are padded to multiples of this, as kernels are chosen for each shape
MIN_OBJECT_SIDE = 1.0  # in a crop's pixels
MIN_VISIBLE = 0.4  # the fraction of an object that a crop must show for it to be trained on
# A window must show more. Prediction then sees whole images, so the labels alone should teach
# whether an object that the edge cuts counts.
MIN_VISIBLE_IN_WINDOW = 0.85
ON_AN_OBJECT = 0.75  # the fraction of windows and tiles that lie over one; the rest lie anywhere
STRETCH = 0.15  # a window's width is scaled by up to one plus this, and its height by the inverse

ExampleT = TypeVar("ExampleT")


class RandomNumbers:
    """One example's random numbers, handed out in turn. They follow from the seed and the step."""

    def __init__(self, uniforms: Sequence[float]) -> None:
        self._uniforms = list(uniforms)

    def uniform(self) -> float:
        """Return a number from 0 to 1."""
        return self._uniforms.pop(0)

    def point(self) -> np.ndarray:
        """Return an x and a y from 0 to 1."""
        return np.array([self.uniform(), self.uniform()])

    def signed(self) -> float:
        """Return a number from -1 to 1."""
        return 2 * self.uniform() - 1

    def factor(self, spread: float) -> float:
        """Return a factor from 1 / (1 + spread) to 1 + spread."""
        return (1 + spread) ** self.signed()

    def index(self, count: int) -> int:
        """Return a whole number under `count`."""
        return int(self.uniform() * count)

    def split_off(self, count: int) -> Self:
        """Set `count` numbers aside, which then do not depend on how many others are drawn."""
        last = self._uniforms[-count:]
        del self._uniforms[-count:]
        return type(self)(last)


class ExampleSource(abc.ABC, Generic[ExampleT]):
    """What one phase of training learns from."""

    epoch_length: int  # in examples
    batch_size: int

    @abc.abstractmethod
    def load(self, position: int, random: RandomNumbers, mirrored: bool) -> ExampleT:
        """Return the example at a position in an epoch. This runs on a worker thread."""

    @abc.abstractmethod
    def stack(self, examples: Sequence[ExampleT]) -> Sequence[np.ndarray]:
        """Return the arguments of a loss. The first is the pixels, as uint8 (N, H, W, 3)."""


class BoxBatcher:
    """A `BatchStream` of the examples of a source."""

    def __init__(self, source: ExampleSource[Any], card: Card, job: Job[BoxRecipe]) -> None:
        recipe, group = job.recipe, job.runtime.group
        self.source = source
        self.job = job
        self.normalize = Normalize(card.preprocessing).to(job.runtime.device)
        self.sampler = Sampler(
            source.epoch_length,
            source.batch_size,
            recipe.seed,
            recipe.data.mirror,
            group.rank,
            group.size,
            least=1,
        )

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        """Yield this process's micro-batches for each step from `start` on."""
        job = self.job
        loaders = (self._loaders(step) for step in range(start, job.recipe.schedule.steps))
        count = self.sampler.micro_batch_count(job.recipe.data.micro_batch)
        for examples in map_batches(operator.call, loaders, job.workers, job.runtime.prefetch):
            yield [self._micro_batch(examples[first::count]) for first in range(count)]

    def _loaders(self, step: int) -> Iterator[Callable[[], Any]]:
        """Yield a function for each of this process's examples in a step, which loads it."""
        draw = self.sampler.draw(step)
        for row, position in enumerate(draw.indices.tolist()):
            random = RandomNumbers(draw.uniforms[row].tolist())
            yield functools.partial(self.source.load, position, random, bool(draw.mirrored[row]))

    def _micro_batch(self, examples: Sequence[Any]) -> MicroBatch:
        pixels, *targets = (self.job.runtime.send(array) for array in self.source.stack(examples))
        return self.normalize(pixels), *targets


# Crops of images, with their objects


@dataclass(frozen=True)
class Crop:
    """A part of an image or all of it, scaled for the network, with its objects."""

    pixels: np.ndarray  # uint8 (H, W, 3)
    boxes: np.ndarray  # (n, 4), in those pixels
    labels: np.ndarray  # int64 (n,), with IGNORED for an object that is not trained on
    masks: np.ndarray  # uint8 (n, side, side), each spanning its box; the side is 0 if unused

    def mirrored(self) -> Self:
        boxes = mirrored_boxes(self.boxes, self.pixels.shape[1])
        return replace(self, pixels=self.pixels[:, ::-1], boxes=boxes, masks=self.masks[:, :, ::-1])

    def relit(self, strength: float, random: RandomNumbers) -> Self:
        """Return it with a random gain and gamma. Hues stay, since they may tell classes apart."""
        gain = random.factor(strength)
        gamma = random.factor(strength)
        levels = 255 * gain * np.linspace(0, 1, 256) ** gamma
        table = levels.round().clip(0, 255).astype(np.uint8)
        return replace(self, pixels=table.take(self.pixels))


class Cropper(ExampleSource[Crop]):
    """A source of crops. A subclass decides only where they lie."""

    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        self.split = split
        self.truths = [split.objects[name] for name in split.names]
        self.card = card
        self.job = job
        self.jitter = job.recipe.training.jitter
        self.filter = FILTERS[card.preprocessing.interpolation]
        self.mask_side = MASK_SIDE if split.label_kind is LabelKind.MASKS else 0
        self.epoch_length = len(split) * job.recipe.training.crops
        self.batch_size = min(job.recipe.data.batch_size, self.epoch_length)

    def choose_target(self, position: int, random: RandomNumbers) -> tuple[int, int | None]:
        """Return the index of the image to crop, and of any object that the crop must hold."""
        return position % len(self.split), None

    @abc.abstractmethod
    def crop(self, image: int, target: int | None, random: RandomNumbers) -> Crop:
        """Return a crop of an image, or raise `UnreadableImage`."""

    def load(self, position: int, random: RandomNumbers, mirrored: bool) -> Crop:
        lighting_random = random.split_off(2)
        image, target = self.choose_target(position, random)
        try:
            crop = self.crop(image, target, random)
        except UnreadableImage as error:
            self.job.unreadable[self.split.names[image]] = error.reason
            return self._blank()
        if mirrored:
            crop = crop.mirrored()
        lighting = self.job.recipe.training.lighting
        return crop.relit(lighting, lighting_random) if lighting else crop

    def stack(self, examples: Sequence[Crop]) -> Sequence[np.ndarray]:
        """Return the pixels and then the fields of `losses.Targets`, padded to one shape."""
        count = len(examples)
        sizes = np.array([size_of(crop.pixels) for crop in examples])
        width, height = CANVAS_STEP * np.ceil(sizes.max(0) / CANVAS_STEP).astype(int)
        most_objects = max(len(crop.labels) for crop in examples)
        pixels = np.full((count, height, width, 3), GREY, np.uint8)
        boxes = np.zeros((count, most_objects, 4), np.float32)
        labels = np.full((count, most_objects), PADDING)
        object_masks = np.zeros((count, most_objects, self.mask_side, self.mask_side), np.uint8)
        for row, crop in enumerate(examples):
            crop_width, crop_height = size_of(crop.pixels)
            objects = len(crop.labels)
            pixels[row, :crop_height, :crop_width] = crop.pixels
            boxes[row, :objects] = crop.boxes
            labels[row, :objects] = crop.labels
            object_masks[row, :objects] = crop.masks
        batch_fraction = np.array(count / self.batch_size, np.float32)
        return pixels, sizes.astype(np.float32), boxes, labels, object_masks, batch_fraction

    def _blank(self) -> Crop:
        """Return a grey crop that is all ignored, to stand in for an unreadable image."""
        pixels = np.full((CANVAS_STEP, CANVAS_STEP, 3), GREY, np.uint8)
        everything = np.array([[-1e4, -1e4, 1e4, 1e4]], np.float32)
        return Crop(pixels, everything, np.array([IGNORED]), self._empty_masks(1))

    def _empty_masks(self, count: int) -> np.ndarray:
        return np.zeros((count, self.mask_side, self.mask_side), np.uint8)

    def _cut(self, image: int, box: np.ndarray, frame: ArrayLike, size: Size) -> Image.Image:
        """Return a box of an image, resized to `size`. In the box's units, the image is `frame`."""
        decoded = self.split.image(image, self.job.recipe.largest_short_side)
        box = np.minimum(box * scale_between(frame, decoded.size), at_both_corners(decoded.size))
        return decoded.resize(size, self.filter, tuple(box))

    def _with_objects(
        self, picture: Image.Image, truth: Objects, region: np.ndarray, min_visible: float
    ) -> Crop:
        """Return `picture`, which shows `region`, with the objects that reach into it.

        An object is ignored unless `min_visible` of it is there, of the most that could be.
        """
        rows = touching(truth.boxes, region)
        visible = intersections(truth.boxes[rows], region)
        boxes = (visible - at_both_corners(region[:2])) * scale_between(sides(region), picture.size)
        most_visible = np.minimum(sides(truth.boxes[rows]), sides(region)).prod(1)
        is_visible = areas(visible) >= min_visible * most_visible
        is_trained = truth.counted[rows] & is_visible & (sides(boxes).min(1) >= MIN_OBJECT_SIDE)
        object_masks = self._empty_masks(len(rows))
        if self.mask_side:
            for index in np.flatnonzero(is_trained).tolist():
                patch = masks.patch(truth, int(rows[index]), visible[index], 2 * self.mask_side)
                object_masks[index] = np.asarray(patch.reduce(2))
        labels = np.where(is_trained, truth.labels[rows], IGNORED)
        return Crop(np.asarray(picture), boxes, labels, object_masks)


class WholeImages(Cropper):
    """Each image at a random scale, cut to the size that prediction gives it if it is larger.

    The cut is at whole pixels of the scaled image, so this works in those and not in a region.
    """

    def crop(self, image: int, target: int | None, random: RandomNumbers) -> Crop:
        truth = self.truths[image]
        usual_size = np.array(scaled_size(truth.size, self.card))
        zoomed_size = np.maximum(1, (usual_size * random.factor(self.jitter)).round())
        width, height = size = np.minimum(zoomed_size, usual_size).astype(int)
        origin = at_both_corners(((zoomed_size - size) * random.point()).round())
        view = origin + np.array([0, 0, width, height])
        picture = self._cut(image, view, zoomed_size, (width, height))

        uncut_boxes = truth.boxes * scale_between(truth.size, zoomed_size) - origin
        boxes = uncut_boxes.clip(0, at_both_corners(size))
        is_visible = areas(boxes) >= MIN_VISIBLE * areas(uncut_boxes)
        is_trained = truth.counted & is_visible & (sides(boxes).min(1) >= MIN_OBJECT_SIDE)
        object_masks = self._empty_masks(len(boxes))
        if self.mask_side:
            fractions = np.minimum((boxes + origin) / at_both_corners(zoomed_size), 1)
            for index in np.flatnonzero(is_trained).tolist():
                bitmap = masks.bitmap(truth, index)
                box = tuple(fractions[index] * at_both_corners(bitmap.size))
                mask = bitmap.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR, box)
                object_masks[index] = np.asarray(mask)
        labels = np.where(is_trained, truth.labels, IGNORED)
        return Crop(np.asarray(picture), boxes, labels, object_masks)


class Windows(Cropper):
    """Squares of the scaled images, most of which hold a chosen object.

    For as many pixels, they show more objects than whole images do, and they need no padding.
    """

    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        super().__init__(split, card, job)
        assert job.recipe.training.window
        self.side = job.recipe.training.window
        self.targets, probabilities = window_targets(self.truths)
        self.boundaries = probabilities.cumsum()[:-1]

    def choose_target(self, position: int, random: RandomNumbers) -> tuple[int, int | None]:
        """Draw from this position's slice of the targets, so that an epoch covers them evenly."""
        quantile = (position + random.uniform()) / self.epoch_length
        return self.targets[int(np.searchsorted(self.boundaries, quantile))]

    def crop(self, image: int, target: int | None, random: RandomNumbers) -> Crop:
        truth = self.truths[image]
        usual_scale = np.divide(scaled_size(truth.size, self.card), truth.size)
        zoom = random.factor(self.jitter)
        if target is None:
            box = np.array([0, 0, *truth.size])
        else:
            box = truth.boxes[target]
            longer_side = max(1, *(sides(box) * usual_scale))
            zoom = min(zoom, max(1, self.side / longer_side))  # never enlarged out of the window
        stretch = (1 + STRETCH) ** (random.signed() * np.array([1, -1]))
        scale = usual_scale * zoom * stretch

        region_size = np.minimum(self.side / scale, truth.size)
        region = region_around(box, region_size, truth.size, random)
        picture = self._cut(image, region, truth.size, _whole_pixels(sides(region) * scale))
        return self._with_objects(picture, truth, region, MIN_VISIBLE_IN_WINDOW)


def window_targets(truths: Sequence[Objects]) -> tuple[list[tuple[int, int | None]], np.ndarray]:
    """Return what a window can be placed on, and the probability of each.

    A target is an image's index with an object's, or with None for anywhere in it. An object's
    probability falls with the square root of its class's size, and of its image's objects.
    """
    targets: list[tuple[int, int | None]] = []
    for image, truth in enumerate(truths):
        targets += [(image, index) for index in np.flatnonzero(truth.counted).tolist()]
    images = np.array([image for image, _ in targets], int)
    labels = np.concatenate([truth.labels[truth.counted] for truth in truths])
    weights = (np.bincount(labels)[labels] * np.bincount(images)[images]) ** -0.5
    on_objects = ON_AN_OBJECT * weights / weights.sum()

    targets += [(image, None) for image in range(len(truths))]
    anywhere = np.full(len(truths), (1 - ON_AN_OBJECT) / len(truths))
    return targets, np.concatenate([on_objects, anywhere])


def region_around(
    box: np.ndarray, region_size: np.ndarray, image_size: Size, random: RandomNumbers
) -> np.ndarray:
    """Return a random region of the image that holds `box`, or lies in it if that is the larger."""
    extremes = np.sort([box[:2], box[2:] - region_size], 0)
    earliest, latest = extremes.clip(0, image_size - region_size)
    return _region(earliest + (latest - earliest) * random.point(), region_size, image_size)


class Tiles(Cropper):
    """Squares of large images at about the side of the model's tiles, most near some object."""

    def __init__(self, split: Split, card: Card, job: Job[BoxRecipe]) -> None:
        super().__init__(split, card, job)
        assert card.detection and card.detection.tile
        self.tile = card.detection.tile
        self.cache = RegionCache(self._decode)

    def crop(self, image: int, target: int | None, random: RandomNumbers) -> Crop:
        truth = self.truths[image]
        side = self.tile * random.factor(self.jitter)
        region_size = np.minimum(side, truth.size)
        room = truth.size - region_size
        offset = random.point()
        boxes = truth.boxes[truth.counted]
        if random.uniform() < ON_AN_OBJECT and len(boxes):
            centre = centres(boxes[random.index(len(boxes))])
            top_left = (centre - region_size * offset).clip(0, room)
        else:
            top_left = room * offset
        region = _region(top_left, region_size, truth.size)

        strip, box = self.cache.region(image, (region / at_both_corners(truth.size)).tolist())
        size = _whole_pixels(sides(region) * self.card.preprocessing.size / side)
        return self._with_objects(strip.resize(size, self.filter, box), truth, region, MIN_VISIBLE)

    def _decode(self, image: int) -> Image.Image:
        """Decode an image with enough pixels for the most enlarged tile."""
        scale = self.card.preprocessing.size / self.tile * (1 + self.jitter)
        return self.split.image(image, math.ceil(min(self.split.original_size(image)) * scale))


def _region(top_left: np.ndarray, region_size: np.ndarray, image_size: Size) -> np.ndarray:
    return np.concatenate([top_left, np.minimum(top_left + region_size, image_size)])


def _whole_pixels(size: np.ndarray) -> Size:
    width, height = size.tolist()
    return max(1, round(width)), max(1, round(height))


def detector_crops(split: Split, card: Card, job: Job[BoxRecipe]) -> Cropper:
    """Return the source of crops that the recipe asks for."""
    if job.recipe.detector.tile:
        return Tiles(split, card, job)
    if job.recipe.training.window:
        return Windows(split, card, job)
    return WholeImages(split, card, job)


# A localizer's second phase


class WarpedProposal(NamedTuple):
    """One example for the R-CNN, with the arguments of `losses.RcnnLoss`."""

    pixels: np.ndarray  # uint8 (side, side, 3)
    label: int
    proposal: np.ndarray  # (4,)
    true_box: np.ndarray  # (4,): the one that it overlaps most
    weight: np.float32


class WarpedProposals(ExampleSource[WarpedProposal]):
    """Crops at the trained RPN's proposals for each image's true classes. Half are positive.

    An epoch takes one for each pair of an image and a class, since one image's proposals overlap
    too much to make a batch.
    """

    def __init__(self, split: Split, model: Model[Localizer], job: Job[BoxRecipe]) -> None:
        self.split = split
        self.model = model
        self.job = job
        self.settings = model.network.rpn.settings
        self.pairs = np.argwhere(split.labels).tolist()
        self.epoch_length = len(self.pairs)
        self.batch_size = job.recipe.training.regions
        self.proposals = job.checkpoints.remember("proposals", self._propose)["boxes"]

    def load(self, position: int, random: RandomNumbers, mirrored: bool) -> WarpedProposal:
        image, label = self.pairs[position]
        truth = self.split.objects[self.split.names[image]]
        true_boxes = torch.from_numpy(truth.boxes[truth.counted & (truth.labels == label)])
        proposals = self.proposals[position]
        candidates = torch.cat([proposals[proposals.any(1)], true_boxes])
        overlaps, nearest = box_iou(candidates, true_boxes).max(1)
        is_positive = overlaps >= FOREGROUND_IOU
        takes_positive = random.uniform() < 0.5 or is_positive.all()
        rows = (is_positive if takes_positive else ~is_positive).nonzero()[:, 0]
        row = rows[random.index(len(rows))]
        boxes = np.stack([candidates[row], true_boxes[nearest[row]]])

        try:
            picture = Picture(self.split.image(image, self.job.recipe.data.size), truth.size)
            pixels = CropCutter(picture, self.model.card).cut(boxes[0])
            weight = 1 / self.batch_size
        except UnreadableImage:
            side = self.settings.region_size
            pixels = np.full((side, side, 3), GREY, np.uint8)
            weight = 0
        if mirrored:
            pixels = pixels[:, ::-1]
            boxes = mirrored_boxes(boxes, 0)  # the loss sees only how they lie to each other
        proposal, true_box = boxes
        return WarpedProposal(pixels, label, proposal, true_box, np.float32(weight))

    def stack(self, examples: Sequence[WarpedProposal]) -> Sequence[np.ndarray]:
        return [np.stack(column) for column in zip(*examples, strict=True)]

    @torch.no_grad()
    def _propose(self) -> dict[str, Tensor]:
        """Return the proposals (pairs, R, 4), in which a row of zeros is padding."""
        card, runtime = self.model.card, self.job.runtime
        member = InferenceNetwork[Localizer](TorchModel(self.model, runtime), card)
        boxes = torch.zeros(len(self.pairs), self.settings.proposals, 4)
        for position in range(runtime.group.rank, len(self.pairs), runtime.group.size):
            image, label = self.pairs[position]
            try:
                decoded = self.split.image(image, card.preprocessing.size)
            except UnreadableImage:
                continue
            picture = Picture(decoded, self.split.original_size(image))
            with runtime.autocast():
                proposals, _ = LocalizerView(member, picture, scales=[1]).propose(label)
            boxes[position, : len(proposals)] = proposals.cpu()
            self.job.reporter.advance("proposing", position + 1, len(self.pairs))
        return {"boxes": runtime.group.sum(boxes)}
