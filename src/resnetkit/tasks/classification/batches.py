"""Training batches, normalised and on the device, from any step on."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from resnetkit.config.card import Preprocessing
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.data.sampling import Draw, Sampler
from resnetkit.data.sources.memory import Memory
from resnetkit.data.transforms import augment
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import GREY, fit, fits_already
from resnetkit.data.workers import chunks, map_batches
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch

MAX_BYTES_IN_MEMORY = 8 << 30


def largest_short_side(recipe: ClassifierRecipe) -> int:
    """The resolution beyond which a photo's detail cannot reach a crop."""
    settings = recipe.augmentation
    zoom = augment.SHORT_SIDES[1] if settings.kind == "scale-jitter" else settings.min_area**-0.5
    return math.ceil(recipe.data.size * zoom)


def random_crop(
    image: Image.Image, chances: list[float], mirrored: bool, recipe: ClassifierRecipe
) -> np.ndarray:
    if recipe.augmentation.kind == "scale-jitter":
        extent = augment.scale_jitter(image, chances)
    else:
        whole = (
            image.size if recipe.input.resize == "squash" else (min(image.size), min(image.size))
        )
        extent = augment.varied_area(whole, chances, recipe.augmentation.min_area)
    return augment.crop(image, extent, chances, mirrored, recipe.data.size)


def load_into_memory(
    split: Split, preprocessing: Preprocessing, workers: int, unreadable: dict[str, str]
) -> Split:
    """`split` as one array at the network's size, without the files that cannot be read."""
    if fits_already(split.pixels, preprocessing):
        return split
    size = preprocessing.size
    if len(split) * size * size * 3 > MAX_BYTES_IN_MEMORY:
        raise ResnetkitError(
            f"{len(split):,} images of {size} px are over the {MAX_BYTES_IN_MEMORY >> 30} GB that augment=shift keeps "
            "in memory. Give --set augment=crop."
        )
    pixels = np.empty((len(split), size, size, 3), np.uint8)

    def load(index: int) -> None:
        try:
            pixels[index] = fit(split.image(index, preprocessing.short_side), preprocessing)
        except UnreadableImage as error:
            unreadable[split.names[index]] = error.reason

    for _ in map_batches(load, chunks(len(split), 256), workers, ahead=1):
        pass
    return replace(split, source=Memory(split.names, pixels)).where(~split.among(unreadable))


class Batches:
    """A `BatchStream`. Each micro-batch has inputs, labels, and each image's weight in the loss."""

    def __init__(
        self, split: Split, weights: np.ndarray, normalize: Normalize, job: Job[ClassifierRecipe]
    ) -> None:
        self.split, self.weights, self.unreadable, self.workers = (
            split,
            weights,
            job.unreadable,
            job.workers,
        )
        self.recipe, self.runtime = recipe, runtime = job.recipe, job.runtime
        self.normalize = normalize.to(runtime.device)
        batch_size = min(recipe.data.batch_size, len(split))
        self.sampler = Sampler(
            len(split),
            batch_size,
            recipe.seed,
            recipe.data.mirror,
            runtime.group.rank,
            runtime.group.size,
        )
        if recipe.augmentation.kind == "shift":
            fits = split.pixels is not None and split.pixels.nbytes < runtime.device_memory / 4
            on_device = (
                fits and not recipe.augmentation.trivial_augment
            )  # TrivialAugment runs in Pillow
            self.pixels = torch.as_tensor(
                split.pixels, device=runtime.device if on_device else "cpu"
            )

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        recipe, send = self.recipe, self.runtime.send
        steps = range(start, recipe.schedule.steps)
        source = self._shifted if recipe.augmentation.kind == "shift" else self._cropped
        for step, (draw, inputs, readable) in zip(steps, source(steps), strict=True):
            if recipe.augmentation.colour_noise:
                noise = (
                    send(augment.colour_noise(draw.uniforms, recipe.augmentation.colour_noise))
                    / self.normalize.std[0]
                )
                inputs += noise[:, :, None, None]
            if recipe.augmentation.erasing:
                chances = send(self.sampler.extra_uniforms(step)[:, augment.ERASING])
                inputs = inputs.masked_fill_(
                    augment.erasing_mask(chances, recipe.augmentation.erasing, recipe.data.size), 0
                )
            if recipe.input.start_size and step < recipe.input.start_share * recipe.schedule.steps:
                inputs = F.interpolate(
                    inputs, recipe.input.start_size, mode="bilinear", antialias=True
                )
            inputs = inputs.contiguous(memory_format=torch.channels_last)
            batch = (
                inputs,
                send(self.split.labels[draw.indices]),
                send(self.weights[draw.indices] * readable),
            )
            count = self.sampler.micro_batch_count(recipe.data.micro_batch)
            yield list(zip(*(part.tensor_split(count) for part in batch), strict=True))

    def _shifted(self, steps: range) -> Iterator[tuple[Draw, Tensor, np.ndarray]]:
        send, reflect = self.runtime.send, self.recipe.augmentation.padding == "reflect"
        for step in steps:
            draw = self.sampler.draw(step)
            indices = torch.from_numpy(draw.indices) if self.pixels.is_cpu else send(draw.indices)
            pixels = self.pixels.index_select(0, indices)
            if self.recipe.augmentation.trivial_augment:
                distorted = map(
                    augment.trivial_augment,
                    pixels.numpy(),
                    self.sampler.extra_uniforms(step).tolist(),
                )
                pixels = torch.from_numpy(np.stack(list(distorted)))
            images = self.normalize(send(pixels))
            inputs = augment.shift(
                images,
                send(draw.uniforms),
                send(draw.mirrored),
                self.recipe.augmentation.shift,
                reflect,
            )
            yield draw, inputs, np.ones(len(inputs), dtype=bool)

    def _cropped(self, steps: range) -> Iterator[tuple[Draw, Tensor, np.ndarray]]:
        recipe, runtime = self.recipe, self.runtime
        short_side = largest_short_side(recipe)
        blank = np.full((recipe.data.size, recipe.data.size, 3), GREY, np.uint8)

        def load(use: tuple[int, list[float], bool, list[float]]) -> np.ndarray:
            index, chances, mirrored, more_chances = use
            try:
                window = random_crop(self.split.image(index, short_side), chances, mirrored, recipe)
            except UnreadableImage as error:
                self.unreadable[self.split.names[index]] = error.reason
                return blank
            return (
                augment.trivial_augment(window, more_chances)
                if recipe.augmentation.trivial_augment
                else window
            )

        parts = (
            (*vars(self.sampler.draw(step)).values(), self.sampler.extra_uniforms(step))
            for step in steps
        )
        uses = (zip(*(part.tolist() for part in of_step), strict=True) for of_step in parts)
        for step, crops in zip(
            steps, map_batches(load, uses, self.workers, runtime.prefetch), strict=True
        ):
            readable = np.array([crop is not blank for crop in crops])
            yield self.sampler.draw(step), self.normalize(runtime.send(np.stack(crops))), readable
