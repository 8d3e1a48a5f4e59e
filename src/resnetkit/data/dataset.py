"""What every layout is read into: classes, and splits of labelled images."""

import enum
import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from resnetkit.core.problems import Problem
from resnetkit.data.objects import Objects
from resnetkit.data.sources.memory import Memory
from resnetkit.data.sources.protocol import ImageSource

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNSPLIT = "all"
SMALL_SIDES = range(16, 65)
# What a caller gives as DATA: a path, a name, a list of those, or one of the objects in `readers/python`.
Data = object


class LabelKind(enum.Enum):
    """What the data says of each image. A task names the kind that it needs, and readers know nothing of tasks."""

    ONE_CLASS = "one class for each image"
    SEVERAL_CLASSES = "several classes for each image"
    BOXES = "boxes"
    MASKS = "boxes with masks"

    @property
    def has_objects(self) -> bool:
        return self in (LabelKind.BOXES, LabelKind.MASKS)


@dataclass(frozen=True)
class Split:
    names: list[
        str
    ]  # by which `source` knows the images; for files, paths relative to the data's folder
    labels: (
        np.ndarray
    )  # for ONE_CLASS, int64 (N,); otherwise bool (N, classes), true where the image has the class
    source: ImageSource
    label_kind: LabelKind = LabelKind.ONE_CLASS
    objects: Mapping[str, Objects] = field(default_factory=dict)  # by name, for boxes and masks
    groups: Mapping[str, str] = field(
        default_factory=dict
    )  # by name; an image that has none stands alone
    # Images to train on but never to score, as when their labels are predictions.
    unscored: frozenset[str] = frozenset()

    @classmethod
    def of_pixels(cls, name: str, pixels: np.ndarray, labels: np.ndarray) -> Self:
        """Images in memory are named by their split and position."""
        names = [f"{name}#{index}" for index in range(len(labels))]
        return cls(names, labels.astype(np.int64), Memory(names, pixels))

    @classmethod
    def of_objects(
        cls, objects: Mapping[str, Objects], classes: int, source: ImageSource, kind: LabelKind
    ) -> Self:
        labels = np.zeros((len(objects), classes), dtype=bool)
        for row, own in zip(labels, objects.values(), strict=True):
            row[own.labels[own.counted]] = True
        return cls(list(objects), labels, source, kind, objects)

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def pixels(self) -> np.ndarray | None:
        """uint8 (N, H, W, 3), if the images are in memory at one size."""
        return self.source.pixels(self.names)

    @functools.cached_property
    def group_numbers(self) -> np.ndarray:
        """Each image's group, numbered from 0."""
        numbers: dict[str | int, int] = {}
        keys = (self.groups.get(name, at) for at, name in enumerate(self.names))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)

    @property
    def group_count(self) -> int | None:
        """None unless some image has a group."""
        return (
            int(self.group_numbers.max()) + 1
            if any(name in self.groups for name in self.names)
            else None
        )

    @property
    def scorable(self) -> Self:
        return self.where(~self.among(self.unscored)) if self.unscored else self

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        return self.source.image(self.names[index], short_side)

    def original_size(self, index: int) -> tuple[int, int]:
        """The upright width and height, in which boxes are measured."""
        return self.objects[self.names[index]].size if self.objects else self.image(index).size

    def uncached(self) -> Self:
        """The same split, read from the originals as `eval` and `predict` read it."""
        return replace(self, source=self.source.uncached())

    def where(self, keep: np.ndarray) -> Self:
        if keep.all():
            return self
        names = [name for name, kept in zip(self.names, keep, strict=True) if kept]
        return replace(self, names=names, labels=self.labels[keep])

    def among(self, names: Iterable[str]) -> np.ndarray:
        wanted = set(names)
        return np.array([name in wanted for name in self.names], dtype=bool)

    def labels_of(self, index: int) -> list[int]:
        """Return the classes that one image has."""
        if self.label_kind is LabelKind.ONE_CLASS:
            return [int(self.labels[index])]
        return np.flatnonzero(self.labels[index]).tolist()

    def counts(self, classes: int) -> np.ndarray:
        """The number of images that have each class."""
        if self.label_kind is LabelKind.ONE_CLASS:
            return np.bincount(self.labels, minlength=classes)
        return self.labels.sum(0)


@dataclass(frozen=True)
class Dataset:
    path: Path  # of DATA
    classes: tuple[str, ...]
    splits: dict[str, Split]  # any of train, val and test; or `UNSPLIT` alone
    problems: list[Problem] = field(default_factory=list)  # those that show without decoding
    mirrorable: bool = True  # False where a mirrored image means something else, as with digits
    small_images: bool = (
        False  # CIFAR-sized, so that the default is to train a small network from scratch
    )
    category_ids: Mapping[str, int] = field(default_factory=dict)  # by class, from a COCO file
    class_numbers: Mapping[str, str] = field(
        default_factory=dict
    )  # by class, if a label map named a table's numbers
    layout: str = ""  # as users call it: "class folders", "YOLO"
    given_in_python: bool = False  # then `path` only describes the data, and is no file
    content_digest: bytes = b""  # of images that have no file names to stand for them
    later_paths: tuple[Path, ...] = ()  # of any further DATA, which was merged into this

    @property
    def label_kind(self) -> LabelKind:
        return next(iter(self.splits.values())).label_kind

    @property
    def in_memory(self) -> bool:
        return next(iter(self.splits.values())).source.in_memory

    @property
    def location(self) -> str:
        """What a run stores as the place of its data."""
        return str(self.path if self.given_in_python else self.path.resolve())

    @property
    def size(self) -> int:
        return sum(len(split) for split in self.splits.values())

    @property
    def small_square_side(self) -> int | None:
        """The side of the training images, if they are small squares of one size in memory."""
        split = self.splits.get("train") or next(iter(self.splits.values()))
        if split.pixels is None:
            return None
        height, width = split.pixels.shape[1:3]
        return width if height == width and width in SMALL_SIDES else None

    def counts(self) -> np.ndarray:
        """Return the number of images that have each class, in all splits together."""
        return np.sum([split.counts(len(self.classes)) for split in self.splits.values()], 0)

    def fingerprint(self, contents: bytes = b"") -> str:
        """Changes with any class, name, label or pixel in memory, but not when the whole folder moves.

        Runs store it and compare it when they resume, so for data that an earlier release read it must not change.
        """
        digest = hashlib.sha256(repr(self.classes).encode() + contents + self.content_digest)
        for name, split in sorted(self.splits.items()):
            digest.update("\0".join([name, *split.names]).encode(errors="backslashreplace"))
            digest.update(np.ascontiguousarray(split.labels).data)
            for image in split.names if split.objects else ():
                digest.update(split.objects[image].content())
            if split.pixels is not None:
                digest.update(np.ascontiguousarray(split.pixels).data)
        return digest.hexdigest()
