"""From a list of images with their labels to a Dataset: the step that all files of whole-image labels share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import UNSPLIT, Dataset, LabelKind, Split
from resnetkit.data.sources.protocol import ImageSource

# Under this share of images with several labels, repeated rows are taken for slips in a one-label table.
SEVERAL_LABELS_FROM = 0.05
MAX_LABEL_CELLS = 2_000_000_000
PLACEHOLDERS = {
    "-1",
    "-1.0",
    "?",
}  # what published test splits have in place of the labels that they withhold

Images = dict[tuple[str, str], set[str]]  # the labels of each split and name


@dataclass(frozen=True, slots=True)
class Labelled:
    name: str  # as the image source knows it
    labels: list[str]
    split: str = UNSPLIT
    found: bool = True  # whether the image exists
    group: str = ""


def assemble(
    path: Path,
    rows: Iterable[Labelled],
    source: ImageSource,
    wanted: LabelKind | None,
    problems: list[Problem],
) -> Dataset:
    """An image may have several rows. With no `wanted` kind, it has one label unless many images have several."""
    images: Images = {}
    missing, several_in_a_row = set(), False
    for row in rows:
        images.setdefault((row.split, row.name), set()).update(row.labels)
        several_in_a_row |= len(row.labels) > 1
        if not row.found:
            missing.add(row.name)
    images = _without_unlabelled_splits(images, problems)
    if wanted is None or wanted.has_objects:
        several = sum(len(labels) > 1 for labels in images.values()) > SEVERAL_LABELS_FROM * len(
            images
        )
        wanted = LabelKind.SEVERAL_CLASSES if several_in_a_row or several else LabelKind.ONE_CLASS
    usable: Images = {}
    for (split, name), labels in images.items():
        if name in missing:
            problems.append(Problem("missing", name, "it is listed, but there is no such file"))
        elif wanted == LabelKind.ONE_CLASS and not labels:
            problems.append(Problem("unlabelled", name, "its label is empty"))
        elif wanted == LabelKind.ONE_CLASS and len(labels) > 1:
            detail = f"listed as {listing(sorted(labels))}, so left out; if all apply, use --task multilabel"
            problems.append(Problem("conflict", name, detail))
        else:
            usable[split, name] = labels
    if not usable:
        example = f" For one, {problems[-1].path}: {problems[-1].detail}." if problems else ""
        advice = " Paths are relative to the table's folder." if missing else ""
        raise ResnetkitError(f"{path} lists no usable image.{example}{advice}")
    classes = tuple(sorted({label for labels in usable.values() for label in labels}))
    if wanted == LabelKind.SEVERAL_CLASSES and len(usable) * len(classes) > MAX_LABEL_CELLS:
        raise ResnetkitError(
            f"{path}: images times classes is over the limit of {MAX_LABEL_CELLS:,}."
        )
    return Dataset(path, classes, _splits(usable, classes, source, wanted), problems)


def _without_unlabelled_splits(images: Images, problems: list[Problem]) -> Images:
    trained = {
        label for (split, _), labels in images.items() if split == "train" for label in labels
    }
    for split in ("val", "test"):
        own = [labels for (where, _), labels in images.items() if where == split]
        if own and trained and set().union(*own) <= PLACEHOLDERS - trained:
            problems.append(unlabelled_split(split, len(own)))
            images = {key: labels for key, labels in images.items() if key[0] != split}
    return images


def unlabelled_split(name: str, images: int) -> Problem:
    return Problem(
        "unlabelled", name, f"it has {counted(images, 'image')} and no labels, so it is left out"
    )


def _splits(
    images: Images, classes: tuple[str, ...], source: ImageSource, kind: LabelKind
) -> dict[str, Split]:
    position = {name: index for index, name in enumerate(classes)}
    splits = {}
    for split in ("train", "val", "test", UNSPLIT):
        names = sorted(name for where, name in images if where == split)
        if kind == LabelKind.ONE_CLASS:
            labels = np.array(
                [position[min(images[split, name])] for name in names], dtype=np.int64
            )
        else:
            labels = np.zeros((len(names), len(classes)), dtype=bool)
            for row, name in enumerate(names):
                labels[row, [position[label] for label in images[split, name]]] = True
        if names:
            splits[split] = Split(names, labels, source, kind)
    return splits
