"""Whether a mirror image keeps its label, as the training data shows it.

Flips harm where one class is another's mirror image: left and right arrows, hands or lungs. So a
ridge regression is cross-validated on frozen features of a sample of the images, or of their
objects. Two classes are mirror images if mirroring makes it swap them, and if it confuses them once
it is blind to left and right, as flips would make a network.

The features are split into a symmetric part, which a mirror keeps, and an antisymmetric part, which
it negates. Each has a kernel (N, N) over the N examples.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from resnetkit.config.hardware import Hardware
from resnetkit.core.errors import UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.data.workers import chunks, map_batches
from resnetkit.runtime import Runtime, start
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.tasks.probe import kernel_ridge_weights, standardised_kernel
from resnetkit.weights import loading

STAGE = "trying flips"
WEIGHTS = "cifar-resnet20"  # packaged, so the answer is the same offline, and for every model
BATCH_SIZE = 16

USUAL_EXAMPLES = 240
MAX_EXAMPLES = 1500
MIN_EXAMPLES_OF_A_CLASS = 12
MIN_SIDE, PHOTO_SIDE, OBJECT_SIDE = 32, 96, 48
MAX_MARGIN = 0.3  # of a box's side, which a crop may add on each side, as a loose proposal would

FOLDS = 10
PENALTY = 0.3
ANTISYMMETRIC_WEIGHTS = (0.3, 1.5)  # each is tried. The symmetric kernel has the weight 1.
# Fractions of two classes' examples. A mirror must swap the first, and blindness to left and right
# confuse the second. Or it must swap the third, since among a few videos confusion is by chance.
SWAPPED, CONFUSED, SWAPPED_ALONE = 0.35, 0.25, 0.7
MIN_SWAPS = 5


@dataclass(frozen=True)
class _Examples:
    """Whole images, or objects."""

    images: np.ndarray  # (N,): positions in the split
    labels: np.ndarray  # (N,)
    extents: np.ndarray  # (N, 4): left, top, right and bottom, as fractions of the image's sides

    def where(self, keep: np.ndarray) -> "_Examples":
        return _Examples(self.images[keep], self.labels[keep], self.extents[keep])


@dataclass(frozen=True)
class _Kernels:
    symmetric: Tensor
    antisymmetric: Tensor


def mirrored_classes(
    split: Split, short_side: int | None, seed: int, runtime: Runtime, reporter: Reporter
) -> tuple[int, int] | None:
    """Return two classes that are each other's mirror image, if there are any.

    `short_side` is a typical image's. With several labels an image, the class -1 stands for images
    that have none.
    """
    generator = np.random.default_rng(seed)
    if split.objects:
        examples = _objects(split, generator)
        side = OBJECT_SIDE
    else:
        examples = _whole_images(split)
        side = max(MIN_SIDE, min(PHOTO_SIDE, short_side or PHOTO_SIDE))
    examples = _balanced_sample(examples, generator)
    if len(np.unique(examples.labels)) < 2:
        return None

    pixels = _read_pixels(split, examples, side, runtime.threads)
    kernels = _feature_kernels(pixels, runtime, reporter)
    trials = [
        _Kernels(kernels.symmetric, weight * kernels.antisymmetric)
        for weight in ANTISYMMETRIC_WEIGHTS
    ]
    if split.objects:  # a left lung looks like a right one, and differs in where it lies
        centres = examples.extents[:, :2] + examples.extents[:, 2:] - 1  # from -1 to 1
        offsets = torch.from_numpy(centres).float()
        symmetric = kernels.symmetric + standardised_kernel(offsets.abs())
        trials.append(_Kernels(symmetric, standardised_kernel(offsets[:, :1])))

    _, groups = np.unique(split.group_numbers[examples.images], return_inverse=True)
    folds = (groups if groups.any() else examples.images) % FOLDS
    for trial in trials:
        pair = _swapped_pair(trial, examples.labels, folds)
        if pair:
            return pair
    return None


def _whole_images(split: Split) -> _Examples:
    extents = np.tile([0.0, 0, 1, 1], (len(split), 1))
    return _Examples(np.arange(len(split)), splitting.strata(split), extents)


def _objects(split: Split, generator: np.random.Generator) -> _Examples:
    """Return every object that counts, with random margins around its box."""
    images, labels, extents = [], [], []
    for position, name in enumerate(split.names):
        objects = split.objects[name]
        boxes = objects.boxes[objects.counted].astype(float)
        sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        margins = generator.uniform(0, MAX_MARGIN, boxes.shape) * sides
        images.append(np.full(len(boxes), position))
        labels.append(objects.labels[objects.counted])
        extents.append((boxes + margins * [-1, -1, 1, 1]) / np.tile(objects.size, 2))
    return _Examples(
        np.concatenate(images), np.concatenate(labels), np.concatenate(extents).clip(0, 1)
    )


def _balanced_sample(examples: _Examples, generator: np.random.Generator) -> _Examples:
    """Return equally many examples of each class that has them, or of the largest if many."""
    mask = np.zeros(len(examples.labels), bool)
    labels, counts = np.unique(examples.labels, return_counts=True)
    quota = max(MIN_EXAMPLES_OF_A_CLASS, USUAL_EXAMPLES // len(labels))
    for label in labels[np.argsort(-counts, kind="stable")]:
        if mask.sum() >= MAX_EXAMPLES:
            break
        members = np.flatnonzero(examples.labels == label)
        mask[generator.permutation(members)[:quota]] = True
    return examples.where(mask)


def _read_pixels(split: Split, examples: _Examples, side: int, workers: int) -> np.ndarray:
    """Return uint8 (N, side, side, 3). Each image is read once. An unreadable one stays black."""
    pixels = np.zeros((len(examples.images), side, side, 3), np.uint8)

    def read(position: int) -> None:
        try:
            image = split.image(position, None if split.objects else side)
        except UnreadableImage:
            return
        for row in np.flatnonzero(examples.images == position):
            box = tuple(examples.extents[row] * np.tile(image.size, 2))
            pixels[row] = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))

    for _ in map_batches(read, [np.unique(examples.images).tolist()], workers, ahead=0):
        pass
    return pixels


def _feature_kernels(pixels: np.ndarray, runtime: Runtime, reporter: Reporter) -> _Kernels:
    """Return the kernels of the examples' features."""
    if runtime.accelerated:  # this would not repay a GPU's start, and its memory is the run's
        runtime = start(Hardware("cpu", "fp32", runtime.threads, "torch"))
    model = loading.load(WEIGHTS, Reporter())
    assert model.mean_image is not None
    any_size = replace(model, mean_image=model.mean_image.mean((0, 1)))
    extractor = FeatureExtractor(any_size, runtime, earlier_stages=True)

    plain_batches, mirrored_batches = [], []
    for rows in chunks(len(pixels), BATCH_SIZE):
        batch = torch.from_numpy(pixels[rows])
        plain_batches.append(_pool_with_direction(extractor, batch))
        mirrored_batches.append(_pool_with_direction(extractor, batch.flip(2)))
        reporter.advance(STAGE, rows.stop, len(pixels))
    plain, mirrored = torch.cat(plain_batches), torch.cat(mirrored_batches)
    return _Kernels(standardised_kernel(plain + mirrored), standardised_kernel(plain - mirrored))


def _pool_with_direction(extractor: FeatureExtractor, pixels: Tensor) -> Tensor:
    """Return each channel's mean, maximum and first moment from left to right, for every stage."""
    parts = []
    for maps in extractor.stage_maps(pixels):
        columns = maps.mean(2, dtype=torch.float32)  # (N, channels, w)
        left_to_right = torch.linspace(-1, 1, columns.shape[2])
        parts += [columns.mean(2), maps.amax((2, 3)).float(), (columns * left_to_right).mean(2)]
    return torch.cat(parts, 1)


@dataclass(frozen=True)
class _Answers:
    """Each example's class (N,), by regressions that never saw its fold."""

    plain: np.ndarray
    mirrored: np.ndarray  # for its mirror image
    blind: np.ndarray  # from the symmetric features alone


def _cross_validate(kernels: _Kernels, truth: np.ndarray, folds: np.ndarray) -> _Answers:
    targets = torch.eye(truth.max() + 1)[truth]
    targets = targets / targets.sum(0).sqrt()  # so that a rare class is answered too
    plain_kernel = kernels.symmetric + kernels.antisymmetric
    mirrored_kernel = kernels.symmetric - kernels.antisymmetric
    answers = _Answers(np.zeros_like(truth), np.zeros_like(truth), np.zeros_like(truth))
    for fold in np.unique(folds):
        test, train = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        within, across = np.ix_(train, train), np.ix_(test, train)
        weights = kernel_ridge_weights(plain_kernel[within], targets[train], PENALTY)
        answers.plain[test] = (plain_kernel[across] @ weights).argmax(1)
        answers.mirrored[test] = (mirrored_kernel[across] @ weights).argmax(1)
        weights = kernel_ridge_weights(kernels.symmetric[within], targets[train], PENALTY)
        answers.blind[test] = (kernels.symmetric[across] @ weights).argmax(1)
    return answers


def _swapped_pair(
    kernels: _Kernels, labels: np.ndarray, folds: np.ndarray
) -> tuple[int, int] | None:
    """Return the two classes that a mirror most clearly swaps, if it swaps any."""
    classes, truth = np.unique(labels, return_inverse=True)
    answers = _cross_validate(kernels, truth, folds)

    def mix_ups(predicted: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return how often, in `mask`, either of each two classes is answered for the other."""
        table = np.zeros((len(classes), len(classes)))
        np.add.at(table, (truth[mask], predicted[mask]), 1)
        return np.triu(table + table.T, 1)

    made_wrong = mix_ups(answers.mirrored, answers.plain == truth)
    made_right = mix_ups(answers.plain, answers.mirrored == truth)
    swaps = made_wrong - made_right
    confusions = mix_ups(answers.blind, np.ones(len(labels), bool))
    counts = np.bincount(truth)
    pair_sizes = 2 * np.minimum.outer(counts, counts)
    needed = np.where(confusions >= CONFUSED * pair_sizes, SWAPPED, SWAPPED_ALONE) * pair_sizes
    swaps[swaps < np.maximum(MIN_SWAPS, needed)] = 0
    if not swaps.any():
        return None
    first, second = np.unravel_index(swaps.argmax(), swaps.shape)
    return int(classes[first]), int(classes[second])
