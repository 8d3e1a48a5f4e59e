"""Whether a mirror image keeps its label, as the training data shows it.

Flips harm where one class is another's mirror image: left and right arrows, hands or lungs. So a ridge regression is
cross-validated on frozen features of a sample of the images, or of their objects. Two classes are mirror images if
mirroring makes it swap them, and if it confuses them once it is blind to left and right, as flips would make a network.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core.errors import UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.workers import chunks, map_batches
from resnetkit.runtime import Runtime, start
from resnetkit.tasks.classification.whitening import standardising_scale
from resnetkit.weights import catalogue

STAGE = "trying flips"
WEIGHTS = "cifar-resnet20"  # in the package, so the answer is the same offline, and for every model and recipe
USUAL_EXAMPLES, MOST_EXAMPLES, FEWEST_OF_A_CLASS = 240, 1500, 12
PHOTO_SIDE, OBJECT_SIDE = 96, 48
MARGIN = 0.3  # of a box's side. A crop takes up to this much more on each side, as a loose proposal would.
FOLDS, PENALTY = 10, 0.3
ANTISYMMETRIC_WEIGHTS = (
    0.3,
    1.5,
)  # of the features that change sign in a mirror, beside the others
# Of two classes' examples, flips must swap the first fraction, and blindness to left and right confuse the second.
SWAPPED, CONFUSED, FEWEST_SWAPPED = 0.35, 0.25, 5
SWAPPED_ALONE = 0.7  # is enough with no confusion, which among a few videos is a matter of chance


@dataclass(frozen=True)
class _Examples:
    """Whole images, or objects."""

    images: np.ndarray  # (N,): positions in the split
    labels: np.ndarray  # (N,)
    extents: np.ndarray  # (N, 4): the part of the image, as fractions of its sides

    def where(self, keep: np.ndarray) -> "_Examples":
        return _Examples(self.images[keep], self.labels[keep], self.extents[keep])


def mirrored_classes(
    split: Split, short_side: int | None, seed: int, runtime: Runtime, reporter: Reporter
) -> tuple[int, int] | None:
    """Return two classes that are each other's mirror image, if there are any. `short_side` is a typical image's.

    With several labels an image, the class -1 stands for images that have none.
    """
    generator = np.random.default_rng(seed)
    examples = _sample(
        _objects(split, generator) if split.objects else _whole_images(split), generator
    )
    if len(np.unique(examples.labels)) < 2:
        return None
    side = OBJECT_SIDE if split.objects else max(32, min(PHOTO_SIDE, short_side or PHOTO_SIDE))
    pixels = _pixels(split, examples, side, runtime.threads)
    if (
        runtime.accelerated
    ):  # it is too little work to repay a GPU's start, and the GPU's memory is the run's
        runtime = start(Hardware("cpu", "fp32", runtime.threads, "torch"))
    plain, mirrored = _features(pixels, runtime, reporter)
    symmetric, antisymmetric = _kernel(plain + mirrored), _kernel(plain - mirrored)
    trials = [(symmetric, weight * antisymmetric) for weight in ANTISYMMETRIC_WEIGHTS]
    if split.objects:  # a left lung looks like a right one, and differs in where it lies
        centres = torch.from_numpy(examples.extents[:, :2] + examples.extents[:, 2:] - 1)
        trials.append((symmetric + _kernel(centres.abs()), _kernel(centres[:, :1])))
    folds = np.unique(split.group_numbers[examples.images], return_inverse=True)[1] % FOLDS
    if not folds.any():
        folds = examples.images % FOLDS
    for kernels in trials:
        if pair := _swapped_pair(*kernels, examples.labels, folds):
            return pair
    return None


def _whole_images(split: Split) -> _Examples:
    return _Examples(
        np.arange(len(split)), splitting.strata(split), np.tile([0.0, 0, 1, 1], (len(split), 1))
    )


def _objects(split: Split, generator: np.random.Generator) -> _Examples:
    images, labels, extents = [], [], []
    for position, name in enumerate(split.names):
        objects = split.objects[name]
        boxes = objects.boxes[objects.counted].astype(float)
        margins = generator.uniform(0, MARGIN, boxes.shape) * np.tile(
            boxes[:, 2:] - boxes[:, :2], 2
        )
        images.append(np.full(len(boxes), position))
        labels.append(objects.labels[objects.counted])
        extents.append((boxes + margins * [-1, -1, 1, 1]) / np.tile(objects.size, 2))
    return _Examples(
        np.concatenate(images), np.concatenate(labels), np.concatenate(extents).clip(0, 1)
    )


def _sample(examples: _Examples, generator: np.random.Generator) -> _Examples:
    """Return equally many examples of each class, if it has them. Of very many classes, the largest are taken."""
    chosen = np.zeros(len(examples.labels), bool)
    labels, counts = np.unique(examples.labels, return_counts=True)
    quota = max(FEWEST_OF_A_CLASS, USUAL_EXAMPLES // len(labels))
    for label in labels[np.argsort(-counts, kind="stable")]:
        if chosen.sum() < MOST_EXAMPLES:
            chosen[generator.permutation(np.flatnonzero(examples.labels == label))[:quota]] = True
    return examples.where(chosen)


def _pixels(split: Split, examples: _Examples, side: int, workers: int) -> np.ndarray:
    """Return uint8 (N, side, side, 3). Each image is read once, and an unreadable one stays black."""
    pixels = np.zeros((len(examples.images), side, side, 3), np.uint8)

    def read(position: int) -> None:
        try:
            image = split.image(position, None if split.objects else side)
        except UnreadableImage:
            return
        for row in np.flatnonzero(examples.images == position):
            box = tuple(examples.extents[row] * np.tile(image.size, 2))
            pixels[row] = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))

    list(map_batches(read, [np.unique(examples.images).tolist()], workers, ahead=0))
    return pixels


@torch.no_grad()
def _features(pixels: np.ndarray, runtime: Runtime, reporter: Reporter) -> list[Tensor]:
    """Return the features of the examples and of their mirror images: for each channel its mean, its maximum, and its
    first moment from left to right."""
    model, backend = (
        catalogue.load(WEIGHTS, Reporter()),
        choosing.choose(runtime, reporter, training=False),
    )
    first, *later = model.network.stages
    stages = [
        backend.for_inference(nn.Sequential(*layers))
        for layers in [(model.network.stem, first), *zip(later)]
    ]
    assert model.mean_image is not None
    normalize = Normalize(model.card.preprocessing, model.mean_image.mean((0, 1)))

    def pooled(batch: Tensor) -> Tensor:
        maps, parts = normalize(batch).to(runtime.dtype), []
        for stage in stages:
            maps = stage(maps)
            columns = maps.mean(2, dtype=torch.float32)
            left_to_right = torch.linspace(-1, 1, columns.shape[2])
            parts += [columns.mean(2), maps.amax((2, 3)).float(), (columns * left_to_right).mean(2)]
        return torch.cat(parts, 1)

    plain, mirrored = [], []
    for rows in chunks(len(pixels), 16):
        batch = torch.from_numpy(pixels[rows])
        plain.append(pooled(batch))
        mirrored.append(pooled(batch.flip(2)))
        reporter.advance(STAGE, rows.stop, len(pixels))
    return [torch.cat(plain), torch.cat(mirrored)]


def _kernel(features: Tensor) -> Tensor:
    """Return the inner products (N, N) of the standardised features, scaled so that the typical length is 1."""
    variance, mean = torch.var_mean(features.float(), 0)
    scaled = (features.float() - mean) * standardising_scale(variance)
    products = scaled @ scaled.T
    return products / (products.diagonal().mean() + 1e-12)


def _swapped_pair(
    symmetric: Tensor, antisymmetric: Tensor, labels: np.ndarray, folds: np.ndarray
) -> tuple[int, int] | None:
    """Return the two classes that a mirror most clearly swaps. Mirroring negates the `antisymmetric` kernel."""
    classes, truth = np.unique(labels, return_inverse=True)
    targets = torch.eye(len(classes))[truth]
    targets = targets / targets.sum(0).sqrt()  # so that a rare class is answered too
    plain, mirrored, flip_invariant = np.zeros((3, len(labels)), np.int64)
    for fold in np.unique(folds):
        held, rest = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        penalty = PENALTY * torch.eye(len(rest))
        within, across = np.ix_(rest, rest), np.ix_(held, rest)
        weights = torch.linalg.solve(
            symmetric[within] + antisymmetric[within] + penalty, targets[rest]
        )
        plain[held] = ((symmetric[across] + antisymmetric[across]) @ weights).argmax(1)
        mirrored[held] = ((symmetric[across] - antisymmetric[across]) @ weights).argmax(1)
        flip_invariant[held] = (
            symmetric[across] @ torch.linalg.solve(symmetric[within] + penalty, targets[rest])
        ).argmax(1)

    def mix_ups(answers: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Return how often either of each two classes is answered for the other."""
        table = np.zeros((len(classes), len(classes)))
        np.add.at(table, (truth[counted], answers[counted]), 1)
        return np.triu(table + table.T, 1)

    swaps = mix_ups(mirrored, plain == truth) - mix_ups(plain, mirrored == truth)
    confusions = mix_ups(flip_invariant, np.ones(len(labels), bool))
    counts = np.bincount(truth)
    sizes = 2 * np.minimum.outer(counts, counts)
    needed = np.where(confusions >= CONFUSED * sizes, SWAPPED, SWAPPED_ALONE) * sizes
    swaps[swaps < np.maximum(FEWEST_SWAPPED, needed)] = 0
    first, second = np.unravel_index(swaps.argmax(), swaps.shape)
    return (int(classes[first]), int(classes[second])) if swaps.any() else None
