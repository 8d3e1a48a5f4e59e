"""A classifier's training batches: augmented, normalised and on the device, from any step on.

Shapes:
    pixels   uint8 (N, size, size, 3)
    inputs   (N, 3, size, size), normalised
    weights  (N,): each image's weight in the loss, which is 0 if it is unreadable
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from resnetkit.tasks.classification.recipes import AugmentationSettings, ClassifierRecipe
from resnetkit.tasks.criteria import Criterion
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch

MAX_BYTES_IN_MEMORY = 8 << 30
MIXING_STREAM = 4  # keeps the mixing's random numbers apart from the sampler's, which has 1 to 3


def largest_short_side(recipe: ClassifierRecipe) -> int:
    """Return the resolution beyond which a photo's detail cannot reach a crop."""
    settings = recipe.augmentation
    zoom = augment.SHORT_SIDES[1] if settings.kind == "scale-jitter" else settings.min_area**-0.5
    return math.ceil(recipe.data.size * zoom)


def random_crop(
    image: Image.Image, uniforms: list[float], mirrored: bool, recipe: ClassifierRecipe
) -> np.ndarray:
    """Return the recipe's kind of crop, as uint8 (size, size, 3)."""
    if recipe.augmentation.kind == "scale-jitter":
        extent = augment.scale_jitter(image, uniforms)
    else:
        side = min(image.size)
        largest = image.size if recipe.input.resize == "squash" else (side, side)
        extent = augment.varied_area(largest, uniforms, recipe.augmentation.min_area)
    return augment.crop(image, extent, uniforms, mirrored, recipe.data.size)


def load_into_memory(
    split: Split, preprocessing: Preprocessing, workers: int, unreadable: dict[str, str]
) -> Split:
    """Return `split` as one array at the network's size, which augment=shift needs.

    Files that cannot be read are left out, and added to `unreadable`.
    """
    if fits_already(split.pixels, preprocessing):
        return split
    size = preprocessing.size
    if len(split) * size * size * 3 > MAX_BYTES_IN_MEMORY:
        raise ResnetkitError(
            f"{len(split):,} images of {size} px are over the {MAX_BYTES_IN_MEMORY >> 30} GB that "
            "augment=shift keeps in memory. Give --set augment=crop."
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


@dataclass(frozen=True)
class _StepImages:
    draw: Draw
    inputs: Tensor
    is_readable: np.ndarray


@dataclass(frozen=True)
class _CropRequest:
    """One use of one image, with its random numbers."""

    index: int
    mirrored: bool
    uniforms: list[float]
    extra_uniforms: list[float]


class ClassifierBatches:
    """A `BatchStream` whose micro-batches are (inputs, labels, weights), and any soft targets."""

    def __init__(
        self,
        split: Split,
        weights: np.ndarray,
        normalize: Normalize,
        job: Job[ClassifierRecipe],
        soft_targets: np.ndarray | None = None,
    ) -> None:
        recipe, runtime = job.recipe, job.runtime
        self.split = split
        self.weights = weights
        self.soft_targets = soft_targets
        self.normalize = normalize.to(runtime.device)
        self.job = job
        self.batch_size = min(recipe.data.batch_size, len(split))
        self.sampler = Sampler(
            len(split),
            self.batch_size,
            recipe.seed,
            recipe.data.mirror,
            runtime.group.rank,
            runtime.group.size,
        )
        if recipe.augmentation.kind == "shift":
            assert split.pixels is not None
            fits_device = split.pixels.nbytes < runtime.device_memory / 4
            needs_pillow = recipe.augmentation.trivial_augment
            device = runtime.device if fits_device and not needs_pillow else "cpu"
            self.pixels = torch.as_tensor(split.pixels, device=device)

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        recipe, send = self.job.recipe, self.job.runtime.send
        steps = range(start, recipe.schedule.steps)
        read = self._shifted if recipe.augmentation.kind == "shift" else self._cropped
        micro_batch_count = self.sampler.micro_batch_count(recipe.data.micro_batch)
        for step, images in zip(steps, read(steps), strict=True):
            indices = images.draw.indices
            inputs = self._augment_on_device(images, step)
            labels = send(self.split.labels[indices])
            weights = send(self.weights[indices] * images.is_readable)
            columns = [inputs, labels, weights]
            if self.soft_targets is not None:
                columns.append(send(self.soft_targets[indices]))
            parts = [column.tensor_split(micro_batch_count) for column in columns]
            yield list(zip(*parts, strict=True))

    def _shifted(self, steps: range) -> Iterator[_StepImages]:
        """Yield images from memory, padded and cropped on the device."""
        settings, send = self.job.recipe.augmentation, self.job.runtime.send
        for step in steps:
            draw = self.sampler.draw(step)
            indices = torch.from_numpy(draw.indices) if self.pixels.is_cpu else send(draw.indices)
            pixels = self.pixels.index_select(0, indices)
            if settings.trivial_augment:
                uniforms = self.sampler.extra_uniforms(step).tolist()
                distorted = list(map(augment.trivial_augment, pixels.numpy(), uniforms))
                pixels = torch.from_numpy(np.stack(distorted))
            inputs = augment.shift(
                self.normalize(send(pixels)),
                send(draw.uniforms),
                send(draw.mirrored),
                settings.shift,
                reflect=settings.padding == "reflect",
            )
            yield _StepImages(draw, inputs, np.ones(len(inputs), dtype=bool))

    def _cropped(self, steps: range) -> Iterator[_StepImages]:
        """Yield random crops, decoded on threads. An unreadable image gives a grey one."""
        runtime, size = self.job.runtime, self.job.recipe.data.size
        grey = np.full((size, size, 3), GREY, np.uint8)
        requests = map(self._crop_requests, steps)
        crops_by_step = map_batches(self._crop, requests, self.job.workers, runtime.prefetch)
        for step, crops in zip(steps, crops_by_step, strict=True):
            is_readable = np.array([crop is not None for crop in crops])
            pixels = np.stack([grey if crop is None else crop for crop in crops])
            inputs = self.normalize(runtime.send(pixels))
            yield _StepImages(self.sampler.draw(step), inputs, is_readable)

    def _crop_requests(self, step: int) -> Iterator[_CropRequest]:
        draw = self.sampler.draw(step)
        columns = (draw.indices, draw.mirrored, draw.uniforms, self.sampler.extra_uniforms(step))
        return map(_CropRequest, *(column.tolist() for column in columns))

    def _crop(self, request: _CropRequest) -> np.ndarray | None:
        """Return one crop, or None if the image cannot be read. This runs on a worker thread."""
        recipe = self.job.recipe
        try:
            image = self.split.image(request.index, largest_short_side(recipe))
            crop = random_crop(image, request.uniforms, request.mirrored, recipe)
        except UnreadableImage as error:
            self.job.unreadable[self.split.names[request.index]] = error.reason
            return None
        if recipe.augmentation.trivial_augment:
            return augment.trivial_augment(crop, request.extra_uniforms)
        return crop

    def _augment_on_device(self, images: _StepImages, step: int) -> Tensor:
        """Return the inputs with colour noise and erasing, at the size that `step` trains at."""
        recipe, send = self.job.recipe, self.job.runtime.send
        settings, inputs = recipe.augmentation, images.inputs
        if settings.colour_noise:
            noise = send(augment.colour_noise(images.draw.uniforms, settings.colour_noise))
            inputs += (noise / self.normalize.std[0])[:, :, None, None]
        if settings.erasing:
            uniforms = send(self.sampler.extra_uniforms(step)[:, augment.ERASING])
            inputs.masked_fill_(
                augment.erasing_mask(uniforms, settings.erasing, recipe.data.size), 0
            )
        is_early = step < recipe.input.start_share * recipe.schedule.steps
        if recipe.input.start_size and is_early:
            inputs = F.interpolate(inputs, recipe.input.start_size, mode="bilinear", antialias=True)
        return inputs.contiguous(memory_format=torch.channels_last)


def mix(
    batch: MicroBatch,
    criterion: Criterion,
    classes: int,
    settings: AugmentationSettings,
    seed: int,
    step: int,
) -> MicroBatch:
    """Blend each image with its neighbour, and return (inputs, labels, weights, soft targets).

    This is mixup (arXiv 1710.09412) or CutMix (1905.04899). With both on, each step takes one of
    them. An image's label becomes that of its larger part.
    """
    inputs, labels, weights, *soft_targets = batch
    generator = np.random.default_rng([seed, MIXING_STREAM, step])
    use_cutmix = settings.cutmix > 0
    if settings.cutmix and settings.mixup:
        use_cutmix = generator.random() >= 0.5

    neighbour_fraction = 0.0
    if use_cutmix:
        side = inputs.shape[2]
        box_side = round(side * math.sqrt(generator.beta(settings.cutmix, settings.cutmix)))
        top, left = generator.integers(side - box_side + 1, size=2)
        box = (..., slice(top, top + box_side), slice(left, left + box_side))
        neighbour_fraction = (box_side / side) ** 2
        inputs = inputs.clone()
        inputs[box] = inputs[box].roll(1, 0)
    elif settings.mixup:
        neighbour_fraction = generator.beta(settings.mixup, settings.mixup)
        inputs = inputs.lerp(inputs.roll(1, 0), neighbour_fraction)
        inputs = inputs.contiguous(memory_format=torch.channels_last)

    # Weighting the targets keeps out the label of an unreadable neighbour, whose weight is zero.
    targets = soft_targets[0] if soft_targets else criterion.soft_targets(labels, classes)
    targets = targets * weights[:, None]
    targets = targets.lerp(targets.roll(1, 0), neighbour_fraction)
    weights = weights.lerp(weights.roll(1, 0), neighbour_fraction)
    if neighbour_fraction > 0.5:
        labels = labels.roll(1, 0)
    return inputs, labels, weights, targets / weights[:, None].clamp(min=1e-12)
