"""What every format parses into: an `Inventory` of `Item`s, as the files give them."""

import contextlib
import enum
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline.shapes import Convention, Rectangle, Shape
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.tree import Tree

T = TypeVar("T")
Label = str | int  # a class's name, or its number counted from 0
Labels = tuple[Label, ...]

UNNAMED_CLASS = "object"  # of shapes that have no class


class NoLabels(ResnetkitError):
    """There are images, and nothing labels them."""


@dataclass(frozen=True)
class Request:
    """What is asked of DATA, beside its path."""

    wanted: LabelKind | None  # None lets the data decide
    options: ReadOptions
    reporter: Reporter
    # Of several sources, one that a stated option does not fit is read without that option.
    is_only_source: bool = True
    used_flags: set[str] = field(default_factory=set)  # so that none is ignored in silence

    @property
    def wants_objects(self) -> bool:
        return self.wanted is not None and self.wanted.has_objects


@dataclass(slots=True)
class Item:
    """What one file says of one image. The pipeline's steps resolve its fields in place."""

    image: str
    origin: str  # the name of the label file, for messages
    labels: Labels = ()  # of the whole image
    shapes: Sequence[Shape] = ()
    split: str | None = None
    group: str | None = None
    stated_size: tuple[float | None, float | None] = (None, None)  # of the image
    in_fractions: bool = False  # whether coordinates are fractions of the image's sides
    # Whether shapes are on the upright picture, even if `stated_size` is that of the stored one.
    is_drawn_upright: bool = False
    unused_shape_count: int = 0  # of its lines, points and other shapes that enclose nothing
    instances: Path | None = None  # a PNG with one value for each object
    class_mask: Callable[[], np.ndarray] | None = None  # reads a class map of the declared classes
    id: int | str | None = None  # the image's, in a COCO file
    # Why the image is left out, if so. Otherwise its objects would be taught as background.
    is_missing: bool = False
    damage: str | None = None
    lack_of_labels: str | None = None

    @property
    def has_label_file(self) -> bool:
        """False where a format has a file for each image, and this image has none."""
        return self.origin != self.image

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Confine a fault in this image's labels to it, so that the other images are still read."""
        try:
            yield
        except UnusableLabels as fault:
            self.damage = str(fault)


@dataclass(frozen=True)
class OpenConvention:
    """Rectangles whose file does not say what their four numbers are. The images' sizes may."""

    rectangles: list[tuple[Item, Rectangle]]
    candidates: Sequence[Convention]
    subject: str  # for messages: "the boxes under 'bbox'"
    remedy: str
    preferred: Sequence[Convention] = ()  # the first of these that fits is taken, without doubt
    unlikely: Sequence[Convention] = ()  # taken only if no other fits


class Order(enum.Enum):
    """How a split's images are ordered. Training depends on it, and so do stored runs."""

    BY_NAME = enum.auto()
    BY_CLASS = enum.auto()  # and then by name, as class folders would give them
    AS_LISTED = enum.auto()


class FolderSplits(enum.Enum):
    """When the folder that an image is in, such as `train/`, gives it its split."""

    NEVER = enum.auto()
    IF_NOTHING_ELSE = enum.auto()  # if no image has a split, and each lies in a split's folder
    ALWAYS = enum.auto()  # for any image whose record gives none


@dataclass
class Inventory:
    tree: Tree
    layout: str  # as users call it: "YOLO", "class folders"
    has_objects: bool = False  # whether the labels are shapes, or those of whole images
    items: list[Item] = field(default_factory=list)
    order: Order = Order.BY_NAME
    path: Path | None = None  # of the data, if that is not the tree's root
    format_name: str = ""  # for --layout; it is filled in when the format is picked
    is_resolved: bool = False  # whether images, splits and classes have been resolved
    has_class_masks: bool = False  # whether the items have those in place of shapes

    # Images.
    source: ImageSource | None = None  # where they are, if they are not files in the tree
    are_images_found: bool = False  # whether the items' names need no looking for
    listed_images: set[str] = field(default_factory=set)  # once resolved: all that labels speak of
    paths_may_start_outside: bool = False  # as a table's may, from where its program was run
    # Splits.
    split_lists: Sequence[str] = ()  # files that list each split, if the format has its own
    reviews_side_files: bool = True  # False where other files are the format's own, or unrelated
    folder_splits: FolderSplits = FolderSplits.IF_NOTHING_ELSE
    # Classes.
    class_names: Mapping[Label, str] | None = None  # if the format says what labels stand for
    classes: Sequence[str] = ()  # in their order, if the format declares one
    label_heading: str | None = None  # if labels are cells as people type them, their column's
    category_ids: dict[str, int] = field(default_factory=dict)  # by class, from a COCO file
    class_numbers: dict[str, str] = field(default_factory=dict)  # by class, if a file named them
    open_conventions: list[OpenConvention] = field(default_factory=list)
    predicted_files: set[str] = field(default_factory=set)  # label files that `predict` wrote

    # What the user is told, if this inventory is the one that is used.
    notes: Reporter = field(default_factory=Reporter)
    problems: list[Problem] = field(default_factory=list)
    used_files: set[str] = field(default_factory=set)
    unnamed_classes: Problem | None = None
    _unused: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def root(self) -> Path:
        return self.tree.root

    @property
    def location(self) -> Path:
        """The path that stands for the data, in messages and in a run's folder."""
        return self.path or self.root

    @property
    def images(self) -> ImageSource:
        return self.source or Files(self.root)

    def add(self, item: Item) -> Item:
        self.items.append(item)
        return item

    def shapes(self) -> Iterator[Shape]:
        return itertools.chain.from_iterable(item.shapes for item in self.items)

    def declare_classes(self, names: Sequence[str]) -> None:
        """Set the classes, in the order of the numbers that stand for them."""
        tidied = [tidy(name) for name in names]
        uses = Counter(tidied)  # ImageNet has two classes that are both called crane
        self.classes = [
            name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(tidied)
        ]
        self.class_names = dict(enumerate(self.classes)) if names else None

    def text(self, name: str) -> str:
        """Read a label file, which then counts as used."""
        self.used_files.add(name)
        return documents.read_text(self.root / name, self.notes)

    def lines(self, name: str) -> list[str]:
        self.used_files.add(name)
        return documents.read_lines(self.root / name, self.notes)

    def json(self, name: str) -> Any:
        return documents.parse_json(self.text(name), self.root / name)

    def report(self, kind: str, path: str, detail: str) -> None:
        self.problems.append(Problem(kind, path, detail))

    def report_damage(self, item: Item) -> None:
        self.report("bad-labels", item.origin, f"{item.damage}, so {item.image} is left out")

    def report_unused(self, label_file: str, what: str) -> None:
        """Record something that a file says and that is not read. Each `what` is one problem."""
        self._unused[what][label_file] += 1

    def report_unnamed(self, label_file: str, detail: str) -> None:
        """Record, once for the whole data set, that classes have no names."""
        if self.unnamed_classes is None:
            self.unnamed_classes = Problem("unnamed-classes", label_file, detail)

    def report_unlabelled_split(self, name: str, image_count: int) -> None:
        detail = f"it has {counted(image_count, 'image')} and no labels, so it is left out"
        self.report("unlabelled", name, detail)

    def all_problems(self) -> list[Problem]:
        problems = list(self.problems)
        if self.unnamed_classes:
            problems.append(self.unnamed_classes)
        for what, files in self._unused.items():
            detail = f"not used: {what}"
            if files.total() > 1:
                detail += f" ({files.total():,} in {counted(len(files), 'file')})"
            problems.append(Problem("ignored", next(iter(files)), detail))
        return problems


def as_labels(value: Any, where: str) -> Labels:
    """Return one image's labels, from a class's name or number, a list of those, or nothing."""
    labels: list[Label] = []
    for label in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        if isinstance(label, bytes):
            label = label.decode(errors="backslashreplace")
        if label is None or (isinstance(label, float) and math.isnan(label)):
            continue
        if isinstance(label, str | bool):
            labels.extend(filter(None, [tidy(str(label))]))
        elif isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
            labels.append(int(label))
        elif isinstance(label, float):
            raise ResnetkitError(
                f"{where} has the label {label:g}, which looks like a quantity. "
                "Only classes are learnt: give whole numbers or names."
            )
        else:
            raise ResnetkitError(
                f"{where} has a label of type {type(label).__name__}. "
                "Give a class's name or number."
            )
    return tuple(labels)


def spread(items: list[T], most: int) -> list[T]:
    """Return at most `most` items, taken evenly from a list."""
    return items[:: len(items) // most + 1]
