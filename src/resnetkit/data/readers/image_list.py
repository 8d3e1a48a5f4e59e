"""From images that each come with their labels, as in shards, Parquet and Python, to a data set.

Unlike a table's rows in `labelled`, these keep their classes' numbering, and may run to millions.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import UNSPLIT, Dataset, LabelKind, Split
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.labelled import MAX_LABEL_CELLS, unlabelled_split
from resnetkit.data.readers.tables import cells, not_classes
from resnetkit.data.sources.protocol import ImageSource

NO_LABEL = -1  # how the Hugging Face hub marks the images of a test split whose labels are withheld
MOST_WORDS_IN_A_NAME = 4  # longer texts are taken for captions

Label = int | str
Labels = tuple[Label, ...]


class NoLabels(ResnetkitError):
    """None of the images has a label."""


@dataclass
class ImageList:
    """Lists with an item for each image. They are kept apart, and items are shared, so that a million take little."""

    names: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    class_names: Sequence[str] = ()  # what numbers stand for, if the data says
    problems: list[Problem] = field(default_factory=list)
    _shared: dict[Labels, Labels] = field(default_factory=dict)

    def add(self, name: str, split: str, labels: Labels) -> None:
        self.names.append(name)
        self.splits.append(split)
        self.labels.append(self._shared.setdefault(labels, labels))

    def make_names_unique(self) -> None:
        """Files from different folders often share a name, once a container has dropped the folders."""
        if len(set(self.names)) == len(self.names):
            return
        if len(set(self.splits)) > 1:
            self.names = [
                f"{split}/{name}" for split, name in zip(self.splits, self.names, strict=True)
            ]
        uses = Counter(self.names)
        self.names = [
            f"{name}#{row}" if uses[name] > 1 else name for row, name in enumerate(self.names)
        ]


def as_labels(value: Any, where: str) -> Labels:
    """One image's labels, from a class's name or number, a list of those, or nothing. `where` is for messages."""
    labels: list[Label] = []
    for item in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        if isinstance(item, bytes):
            item = item.decode(errors="backslashreplace")
        if item is None or (isinstance(item, float) and np.isnan(item)):
            continue
        if isinstance(item, str | bool):
            labels += filter(None, [tidy(str(item))])
        elif isinstance(item, int) or (isinstance(item, float) and item.is_integer()):
            labels.append(int(item))
        elif isinstance(item, float):
            raise ResnetkitError(
                f"{where} has the label {item:g}, which looks like a quantity. Only classes are learnt: "
                "give whole numbers or names."
            )
        else:
            raise ResnetkitError(
                f"{where} has a label of type {type(item).__name__}. Give a class's name or number."
            )
    return tuple(labels)


def positions_of_ones(labels: list[Labels]) -> list[Labels]:
    """Rows of zeros and ones, all of one length, have a place for each class. Other labels are returned as they are."""
    distinct, flags = set(labels), {0: False, 1: True, "False": False, "True": True}
    if len({len(row) for row in distinct}) != 1 or not all(
        len(row) > 1 and set(row) <= set(flags) for row in distinct
    ):
        return labels
    positions = {row: tuple(at for at, item in enumerate(row) if flags[item]) for row in distinct}
    return [positions[row] for row in labels]


def assemble(
    path: Path, images: ImageList, source: ImageSource, request: Request, by_class: bool
) -> Dataset:
    """With `by_class`, images take the order that class folders would give them, so that both train alike."""
    problems = list(images.problems)
    classes, positions = _classes(path, images, request, problems)
    several = any(len(own) > 1 for own in positions.values())
    wanted = request.wanted if request.wanted and not request.wanted.has_objects else None
    kind = wanted or (LabelKind.SEVERAL_CLASSES if several else LabelKind.ONE_CLASS)
    if kind is LabelKind.SEVERAL_CLASSES and len(images.names) * len(classes) > MAX_LABEL_CELLS:
        raise ResnetkitError(
            f"{path}: images times classes is over the limit of {MAX_LABEL_CELLS:,}."
        )
    splits = {}
    for split in ("train", "val", "test", UNSPLIT):
        rows = [row for row, own in enumerate(images.splits) if own == split]
        if rows and not any(positions[images.labels[row]] for row in rows):
            problems.append(unlabelled_split(split, len(rows)))
            continue
        if kind is LabelKind.ONE_CLASS:
            for row in rows:
                if len(own := positions[images.labels[row]]) != 1:
                    problems.append(_left_out(images.names[row], [classes[at] for at in own]))
            rows = [row for row in rows if len(positions[images.labels[row]]) == 1]
        if by_class:
            rows.sort(key=images.names.__getitem__)
            if kind is LabelKind.ONE_CLASS:
                rows.sort(key=lambda row: positions[images.labels[row]])
        if rows:
            labels = _label_array(
                [positions[images.labels[row]] for row in rows], len(classes), kind
            )
            splits[split] = Split([images.names[row] for row in rows], labels, source, kind)
    if not splits:
        raise ResnetkitError(
            f"Every labelled image of {path} has several labels. Use --task multilabel."
        )
    return Dataset(path, classes, splits, problems)


def _classes(
    path: Path, images: ImageList, request: Request, problems: list[Problem]
) -> tuple[tuple[str, ...], dict[Labels, tuple[int, ...]]]:
    """The classes, and for each different list of labels its positions among them."""
    distinct: dict[Labels, Sequence[Label]] = {labels: labels for labels in images.labels}
    if all(len(labels) < 2 for labels in distinct):  # a text may still hold several labels
        texts = [labels[0] for labels in distinct if labels and isinstance(labels[0], str)]
        parts = cells.labels(path, "label", texts, request, problems)
        distinct |= {(text,): own for text, own in zip(texts, parts, strict=True)}
    used = {label for labels in distinct.values() for label in labels}
    if images.class_names or used != {-1, 1}:  # two classes are sometimes numbered -1 and 1
        used.discard(NO_LABEL)
    if not used:
        raise NoLabels(f"No image in {path} has a label.")
    named = [tidy(name) for name in images.class_names]
    numbers = sorted(label for label in used if isinstance(label, int))
    if named and (wrong := [number for number in numbers if not 0 <= number < len(named)]):
        raise ResnetkitError(
            f"{path} has the label {wrong[0]}, but names classes only from 0 to {len(named) - 1}."
        )
    if len(set(named)) < len(named):  # ImageNet has two classes that are both called crane
        uses = Counter(named)
        named = [
            f"{name} ({number})" if uses[name] > 1 else name for number, name in enumerate(named)
        ]
    if not named and all(len(labels) < 2 for labels in distinct.values()):
        joined = {labels: "".join(map(str, own)) for labels, own in distinct.items()}
        wordy = np.median([len(text.split()) for text in joined.values()]) > MOST_WORDS_IN_A_NAME
        column = [joined[labels] for labels in images.labels]
        not_classes.refuse(path, "caption" if wordy else "label", column, request.wanted, problems)
    name_of = {
        label: named[label] if named and isinstance(label, int) else str(label) for label in used
    }
    words = sorted(label for label in used if isinstance(label, str))
    classes = tuple(dict.fromkeys([*named, *map(name_of.__getitem__, numbers), *words]))
    position = {name: at for at, name in enumerate(classes)}
    return classes, {
        labels: tuple(sorted({position[name_of[label]] for label in own if label in used}))
        for labels, own in distinct.items()
    }


def _left_out(name: str, labels: list[str]) -> Problem:
    if not labels:
        return Problem("unlabelled", name, "it has no label")
    return Problem(
        "conflict",
        name,
        f"labelled {listing(labels)}, so left out; if all apply, use --task multilabel",
    )


def _label_array(positions: list[tuple[int, ...]], classes: int, kind: LabelKind) -> np.ndarray:
    if kind is LabelKind.ONE_CLASS:
        return np.array([own[0] for own in positions], dtype=np.int64)
    labels = np.zeros((len(positions), classes), dtype=bool)
    for row, own in zip(labels, positions, strict=True):
        row[list(own)] = True
    return labels
