"""Training batches: square crops of the scaled images, each with its class map.

Crops that lie anywhere would seldom show a crack or a rare class. So some are placed on a class:
the rarer its pixels, the more often, in any image that has it and at any of its pixels there.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from resnetkit.config.card import Card
from resnetkit.core.errors import UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.data.regions import IGNORED
from resnetkit.data.sampling import Sampler
from resnetkit.data.sources.caches import RegionCache
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.data.workers import map_batches
from resnetkit.tasks.semantic.recipes import PixelRecipe
from resnetkit.tasks.semantic.scaling import Size, resized
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch

STRETCH = 0.3  # how much a crop's aspect varies, relative to its scale
POINTS = 64  # of a region's pixels, on which a crop may be placed


class Crop(NamedTuple):
    pixels: np.ndarray  # uint8 (side, side, 3)
    class_map: np.ndarray  # with a cell for each of the network's logits


class Cropper:
    """Cuts crops from a split. Each image is decoded once, and kept at the most that they need."""

    def __init__(self, split: Split, job: Job[PixelRecipe]) -> None:
        self.split = split
        self.job = job
        self.settings = job.recipe.training
        self.stride = job.recipe.decoder.stride
        self.images = RegionCache(self._decode)
        self.class_maps = RegionCache(self._decode_class_map)
        self.points = functools.cache(self._spread_points)

        areas = np.zeros(split.labels.shape[1])
        for index in range(len(split)):
            regions = split.regions(index)
            areas[regions.labels] += regions.areas / np.prod(regions.size)
        weights = np.divide(1, np.sqrt(areas), out=np.zeros_like(areas), where=areas > 0)
        self.class_chances = weights / weights.sum()
        self.images_with = [np.flatnonzero(column) for column in split.labels.T]

    def load(self, position: int, random: np.random.Generator, mirrored: bool) -> Crop:
        """Return the crop at a position in an epoch. This runs on a worker thread."""
        index = position % len(self.split)
        point = random.random(2)
        if random.random() < self.settings.on_classes:
            label = int(random.choice(len(self.class_chances), p=self.class_chances))
            index = int(random.choice(self.images_with[label]))
            point = random.choice(self.points(index)[label])
        side = self.settings.crop
        pixels = np.full((side, side, 3), GREY, np.uint8)
        class_map = np.full((side // self.stride,) * 2, IGNORED, np.uint8)
        try:
            picture, labels = self._cut(index, point, random)
        except UnreadableImage as error:
            self.job.unreadable[self.split.names[index]] = error.reason
            return Crop(pixels, class_map)

        turns = [Image.Transpose.FLIP_LEFT_RIGHT] if mirrored else []
        if self.settings.turns:
            turns += [Image.Transpose.ROTATE_90] * int(random.integers(4))
        for turn in turns:
            picture, labels = picture.transpose(turn), labels.transpose(turn)
        pixels[: picture.height, : picture.width] = np.asarray(self._relit(picture, random))
        class_map[: labels.height, : labels.width] = np.asarray(labels)
        return Crop(pixels, class_map)

    def decode_all(self) -> None:
        """Do now what each image's first crop would."""
        for index in range(len(self.split)):
            with contextlib.suppress(UnreadableImage):  # its crops report it
                self.points(index)
                self._cut(index, np.zeros(2), np.random.default_rng(0))

    def _cut(
        self, index: int, point: np.ndarray, random: np.random.Generator
    ) -> tuple[Image.Image, Image.Image]:
        """Return the pixels and labels around a point, which is in fractions of the image's sides.

        They are smaller than a crop where the scaled image is.
        """
        zoom, stretch = random.uniform(-1, 1, 2)
        exponents = zoom + STRETCH * stretch * np.array([1, -1])
        zoomed_size = (1 + self.settings.jitter) ** exponents * self._scaled_size(index, 1)
        cells = (np.minimum(zoomed_size, self.settings.crop) // self.stride).clip(1).astype(int)
        extent = (cells * self.stride / zoomed_size).clip(max=1)
        corner = (point - extent * random.uniform(0.1, 0.9, 2)).clip(0, 1 - extent)
        fractions = [*corner, *(corner + extent).clip(max=1)]

        rows, box = self.images.region(index, fractions)
        picture = rows.resize((cells * self.stride).tolist(), Image.Resampling.BILINEAR, box)
        rows, box = self.class_maps.region(index, fractions)
        return picture, rows.resize(cells.tolist(), Image.Resampling.NEAREST, box)

    def _relit(self, picture: Image.Image, random: np.random.Generator) -> Image.Image:
        """Apply a random gain and gamma. Hues stay, since they may tell classes apart."""
        gain, gamma = (1 + self.settings.lighting) ** random.uniform(-1, 1, 2)
        levels = (255 * gain * np.linspace(0, 1, 256) ** gamma).round().clip(0, 255)
        return picture.point(3 * levels.astype(int).tolist())

    def _scaled_size(self, index: int, zoom: float) -> Size:
        return self.job.recipe.scaling.scaled_size(self.split.original_size(index), zoom)

    def _kept_size(self, index: int) -> Size:
        """Return the size of an image in its most enlarged crop, or its own if that is less."""
        most_enlarged = self._scaled_size(index, 1 + self.settings.jitter)
        return min(most_enlarged, self.split.original_size(index))

    def _decode(self, index: int) -> Image.Image:
        size = self._kept_size(index)
        return resized(self.split.image(index, min(size)), size)

    def _decode_class_map(self, index: int) -> Image.Image:
        class_map = Image.fromarray(self.split.regions(index).class_map())
        return class_map.resize(self._kept_size(index), Image.Resampling.NEAREST)

    def _spread_points(self, index: int) -> dict[int, np.ndarray]:
        return self.split.regions(index).points(POINTS)


class CropBatcher:
    """A `BatchStream`. A micro-batch is the input, the class maps, and its part of the batch."""

    def __init__(self, split: Split, card: Card, job: Job[PixelRecipe]) -> None:
        recipe, group = job.recipe, job.runtime.group
        self.job = job
        self.cropper = Cropper(split, job)
        self.normalize = Normalize(card.preprocessing.changed(size=recipe.training.crop))
        self.normalize.to(job.runtime.device)
        self.epoch_length = len(split) * recipe.training.crops
        self.batch_size = min(recipe.data.batch_size, self.epoch_length)
        self.sampler = Sampler(
            self.epoch_length,
            self.batch_size,
            recipe.seed,
            recipe.data.mirror,
            group.rank,
            group.size,
        )

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        job = self.job
        steps = map(self._loaders, range(start, job.recipe.schedule.steps))
        passes = self.sampler.micro_batch_count(job.recipe.data.micro_batch)
        for crops in map_batches(operator.call, steps, job.workers, job.runtime.prefetch):
            yield [self._micro_batch(crops[first::passes]) for first in range(passes)]

    def _loaders(self, step: int) -> Iterator[Callable[[], Crop]]:
        draw = self.sampler.draw(step)
        for position, uniforms, mirrored in zip(
            draw.indices.tolist(), draw.uniforms, draw.mirrored.tolist(), strict=True
        ):
            random = np.random.default_rng(uniforms.view(np.uint32))  # a crop needs more numbers
            yield functools.partial(self.cropper.load, position, random, mirrored)

    def _micro_batch(self, crops: Sequence[Crop]) -> MicroBatch:
        send = self.job.runtime.send
        pixels = send(np.stack([crop.pixels for crop in crops]))
        class_maps = send(np.stack([crop.class_map for crop in crops]))
        fraction = send(np.array(len(crops) / self.batch_size, np.float32))
        return self.normalize(pixels), class_maps, fraction
