"""What every layout is read into: a `Dataset` of classes, and `Split`s of labelled images."""

import enum
import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from resnetkit.config.card import EIGHT_BITS, Windowing
from resnetkit.core.problems import Problem
from resnetkit.data.objects import Objects
from resnetkit.data.regions import Regions
from resnetkit.data.sources.memory import Memory
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.wrappers import Windowed

UNSPLIT = "all"  # the name of the only split of data that has none of its own
UNLABELLED = "unlabelled"  # and of the photos that `--unlabelled` gives
SMALL_SIDES = range(16, 65)  # square images of these sizes are trained on as they are

# What a caller gives as DATA: a path, a name, a list of those, or images and labels in Python.
Data = object


class LabelKind(enum.Enum):
    """What the data says of each image. A task names the kind it needs; readers know no tasks."""

    ONE_CLASS = "one class for each image"
    SEVERAL_CLASSES = "several classes for each image"
    BOXES = "boxes"
    MASKS = "boxes with masks"
    PIXELS = "a class for each pixel"  # the objects are `Regions`

    @property
    def has_boxes(self) -> bool:
        return self in (LabelKind.BOXES, LabelKind.MASKS)

    @property
    def has_objects(self) -> bool:
        return self.has_boxes or self is LabelKind.PIXELS


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return the number of images that have each class, for rows of a `Split`'s labels."""
    if labels.ndim == 1:
        return np.bincount(labels, minlength=classes)
    return labels.sum(0)


@dataclass(frozen=True)
class Split:
    """Labelled images. Its mappings are by image name, and may also have images that it lacks."""

    # How `source` knows the images. For files, these are paths relative to the data's folder.
    names: list[str]
    # For ONE_CLASS, int64 (N,). Otherwise bool (N, classes), true where the image has the class.
    labels: np.ndarray
    source: ImageSource
    label_kind: LabelKind = LabelKind.ONE_CLASS
    objects: Mapping[str, Objects] = field(default_factory=dict)  # for boxes and masks
    groups: Mapping[str, str] = field(default_factory=dict)  # an image without one stands alone
    # Images to train on but never to score, as when their labels are predictions.
    unscored: frozenset[str] = frozenset()

    @classmethod
    def of_pixels(cls, name: str, pixels: np.ndarray, labels: np.ndarray) -> Self:
        """Make a split of uint8 (N, H, W, 3). Its images are named `name#0`, `name#1` and so on."""
        names = [f"{name}#{index}" for index in range(len(labels))]
        return cls(names, labels.astype(np.int64), Memory(names, pixels))

    @classmethod
    def of_objects(
        cls, objects: Mapping[str, Objects], classes: int, source: ImageSource, kind: LabelKind
    ) -> Self:
        """Make a split of boxes or masks. An image has the classes of its counted objects."""
        labels = np.zeros((len(objects), classes), dtype=bool)
        for index, image_objects in enumerate(objects.values()):
            labels[index, image_objects.labels[image_objects.counted]] = True
        return cls(list(objects), labels, source, kind, objects)

    def __len__(self) -> int:
        return len(self.names)

    # Images

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        """Return the upright RGB image. Given a `short_side` to shrink to, it may come smaller."""
        return self.source.image(self.names[index], short_side)

    def original_size(self, index: int) -> tuple[int, int]:
        """Return the upright width and height, in which boxes are measured."""
        return self.objects[self.names[index]].size if self.objects else self.image(index).size

    @functools.cached_property
    def pixels(self) -> np.ndarray | None:
        """uint8 (N, H, W, 3), if the images are in memory at one size."""
        return self.source.pixels(self.names)

    def uncached(self) -> Self:
        """Return the same split, read from the originals as `eval` and `predict` read it."""
        return replace(self, source=self.source.uncached())

    def windowed(self, windowing: Windowing) -> Self:
        """Return the same split, with its images as a model with this `windowing` gets them."""
        return replace(self, source=Windowed(self.source, windowing))

    # Labels

    def labels_of(self, index: int) -> list[int]:
        """Return the classes that one image has."""
        if self.label_kind is LabelKind.ONE_CLASS:
            return [int(self.labels[index])]
        return np.flatnonzero(self.labels[index]).tolist()

    def regions(self, index: int) -> Regions:
        """Return the labels of an image that has a class for each pixel."""
        regions = self.objects[self.names[index]]
        assert isinstance(regions, Regions)
        return regions

    def has_class(self, label: int) -> np.ndarray:
        """Return a mask of the images that have the class `label`."""
        if self.label_kind is LabelKind.ONE_CLASS:
            return self.labels == label
        return self.labels[:, label]

    def has_no_class(self) -> np.ndarray:
        """Return a mask of the images without any label or counted object."""
        if self.label_kind is LabelKind.ONE_CLASS:
            return np.zeros(len(self), dtype=bool)
        return np.logical_not(self.labels.any(1))

    def counts(self, classes: int) -> np.ndarray:
        """Return the number of images that have each class."""
        return class_counts(self.labels, classes)

    def as_multilabel(self, classes: int) -> Self:
        """Return a split of one class an image as one that could have several; any other as is."""
        if self.label_kind is not LabelKind.ONE_CLASS:
            return self
        labels = self.labels[:, None] == np.arange(classes)
        return replace(self, labels=labels, label_kind=LabelKind.SEVERAL_CLASSES)

    # Groups

    @functools.cached_property
    def group_numbers(self) -> np.ndarray:
        """Each image's group, numbered from 0. An image that stands alone has its own number."""
        number_of: dict[str | int, int] = {}
        numbers = []
        for index, name in enumerate(self.names):
            key = self.groups.get(name, index)
            numbers.append(number_of.setdefault(key, len(number_of)))
        return np.array(numbers, dtype=np.int64)

    @property
    def group_count(self) -> int | None:
        """The number of groups, or None if every image stands alone."""
        if not any(name in self.groups for name in self.names):
            return None
        return int(self.group_numbers.max()) + 1

    # Subsets

    def among(self, names: Iterable[str]) -> np.ndarray:
        """Return a mask of the images that have one of `names`."""
        wanted = set(names)
        return np.array([name in wanted for name in self.names], dtype=bool)

    def where(self, keep: np.ndarray) -> Self:
        """Return the images for which the mask `keep` is true."""
        if keep.all():
            return self
        names = list(itertools.compress(self.names, keep))
        return replace(self, names=names, labels=self.labels[keep])

    @property
    def scorable(self) -> Self:
        """The images that are not `unscored`."""
        return self.where(~self.among(self.unscored)) if self.unscored else self


@dataclass(frozen=True)
class Dataset:
    """DATA as it was read. The labels of every split index `classes`."""

    path: Path  # of DATA
    classes: tuple[str, ...]
    splits: dict[str, Split]  # any of train, val and test; or `UNSPLIT` alone
    problems: list[Problem] = field(default_factory=list)  # those that show without decoding
    mirrorable: bool = True  # False where a mirrored image means something else, as with digits
    small_images: bool = False  # CIFAR-sized, so by default a small network trains from scratch
    category_ids: Mapping[str, int] = field(default_factory=dict)  # by class, from a COCO file
    # Each class's number in a table, if a label map gave names to those numbers.
    class_numbers: Mapping[str, str] = field(default_factory=dict)
    layout: str = ""  # as users call it: "class folders", "YOLO"
    given_in_python: bool = False  # then `path` only describes the data, and is no file
    content_digest: bytes = b""  # of images that have no file names to stand for them
    later_paths: tuple[Path, ...] = ()  # of any further DATA, which was merged into this
    windowing: Windowing = EIGHT_BITS  # that its splits apply; `windowed` sets it

    @property
    def first_split(self) -> Split:
        """Any one split, for what they all have in common."""
        return next(iter(self.splits.values()))

    @property
    def label_kind(self) -> LabelKind:
        return self.first_split.label_kind

    @property
    def in_memory(self) -> bool:
        """Whether the images are decoded pixels, with no files behind them."""
        return self.first_split.source.in_memory

    @property
    def location(self) -> str:
        """What a run stores as the place of its data."""
        return str(self.path if self.given_in_python else self.path.resolve())

    @property
    def size(self) -> int:
        """The number of images in all splits together."""
        return sum(len(split) for split in self.splits.values())

    @property
    def small_square_side(self) -> int | None:
        """The side of the training images, if they are small squares of one size in memory."""
        pixels = (self.splits.get("train") or self.first_split).pixels
        if pixels is None:
            return None
        height, width = pixels.shape[1:3]
        return width if height == width and width in SMALL_SIDES else None

    def windowed(self, windowing: Windowing) -> Self:
        """Return the same data, with its images as a model with this `windowing` gets them."""
        splits = {name: split.windowed(windowing) for name, split in self.splits.items()}
        return replace(self, splits=splits, windowing=windowing)

    def counts(self) -> np.ndarray:
        """Return the number of images that have each class, in all splits together."""
        return np.sum([split.counts(len(self.classes)) for split in self.splits.values()], 0)

    def fingerprint(self, contents: bytes = b"") -> str:
        """Return a digest of the classes, names, labels, pixels in memory, and `contents`.

        It does not change when the whole folder moves. Runs store it and compare it when they
        resume, so for data that an earlier release read it must stay the same.
        """
        digest = hashlib.sha256(repr(self.classes).encode() + contents + self.content_digest)
        for split_name, split in sorted(self.splits.items()):
            digest.update("\0".join([split_name, *split.names]).encode(errors="backslashreplace"))
            digest.update(np.ascontiguousarray(split.labels).data)
            if split.objects:
                for name in split.names:
                    digest.update(split.objects[name].content())
            if split.pixels is not None:
                digest.update(np.ascontiguousarray(split.pixels).data)
        return digest.hexdigest()


def training_images(splits: Mapping[str, Split]) -> Split | None:
    """Return the split `train`, or all the images of data that has no splits."""
    return splits.get("train") or splits.get(UNSPLIT)
