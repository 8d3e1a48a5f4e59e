"""Several data sets as one, where a later one adds images and corrects the labels of the earlier ones."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.wrappers import Gathered
from resnetkit.data.splitting import relabel


@dataclass(frozen=True, slots=True)
class _Image:
    source: ImageSource
    own_name: str  # by which `source` knows it
    split: str
    labels: np.ndarray
    objects: Objects | None
    group: str | None
    is_predicted: bool
    labelled_by: int = 0  # the position of the part

    @property
    def file(self) -> Path | None:
        return (
            (self.source.root / self.own_name).resolve() if isinstance(self.source, Files) else None
        )


def with_shared_classes(parts: Sequence[Dataset]) -> list[Dataset]:
    """The same data sets, all with one list of classes and one kind of labels."""
    classes: list[str] = []
    for part in parts:
        positions = class_names.match(part.classes, classes)
        classes += [name for name, at in zip(part.classes, positions, strict=True) if at < 0]
    kinds = {part.label_kind for part in parts}
    if len(kinds) > 1 and any(kind.has_objects for kind in kinds):
        raise ResnetkitError(
            f"The parts of the data have different kinds of labels: {listing(sorted(one.value for one in kinds))}."
        )

    def conformed(split: Split, own: Sequence[str]) -> Split:
        if len(kinds) > 1 and split.label_kind is LabelKind.ONE_CLASS:
            labels = split.labels[:, None] == np.arange(len(own))
            split = replace(split, labels=labels, label_kind=LabelKind.SEVERAL_CLASSES)
        return relabel(split, own, classes)[0]

    return [
        replace(
            one,
            classes=tuple(classes),
            splits={k: conformed(split, one.classes) for k, split in one.splits.items()},
        )
        for one in parts
    ]


def merge(parts: Sequence[Dataset], reporter: Reporter) -> Dataset:
    """An image that is in two parts, as one file or as two equal ones, keeps its first name and its first split."""
    first, *later = shared = with_shared_classes(parts)
    images = [(image.own_name, image) for image in _images(first, _named_split(first))]
    for position, part in enumerate(later, 1):
        own = [replace(image, labelled_by=position) for image in _images(part, _named_split(part))]
        matches, new = _match([image for _, image in images], own)
        changed = 0
        for at, match in matches.items():
            name, image = images[at]
            if (
                match.is_predicted and not image.is_predicted
            ):  # a prediction never replaces a real label
                continue
            changed += _content(image) != _content(match)
            split, group = (
                match.split if image.split == UNSPLIT else image.split,
                match.group or image.group,
            )
            images[at] = (
                name,
                replace(
                    match, source=image.source, own_name=image.own_name, split=split, group=group
                ),
            )
        images += zip(_new_names(new, part, first, {name for name, _ in images}), new, strict=True)
        reporter.note(
            f"{part.path} adds {counted(len(new), 'image')}, and changes the labels of {changed:,}."
        )
        earlier = np.any([_has_class(one) for one in shared[:position]], 0)
        if added := list(itertools.compress(first.classes, _has_class(part) & ~earlier)):
            reporter.note(f"{part.path} has classes that no earlier source has: {listing(added)}.")
    if any(image.split != UNSPLIT for _, image in images):
        images = [
            (name, replace(one, split="train") if one.split == UNSPLIT else one)
            for name, one in images
        ]
    splits = _splits(images, first.label_kind)
    # A class whose every image was given another label is gone.
    counts = np.sum([split.counts(len(first.classes)) for split in splits.values()], 0)
    classes = tuple(name for name, count in zip(first.classes, counts, strict=True) if count)
    ids = {
        name: number
        for part in parts
        for name, number in part.category_ids.items()
        if name in classes
    }
    spellings = _spellings(parts, first, [image for _, image in images])
    return Dataset(
        first.path,
        tuple(spellings.get(name, name) for name in classes),
        {name: relabel(split, first.classes, classes)[0] for name, split in splits.items()},
        list(_problems(parts)),
        mirrorable=all(part.mirrorable for part in parts),
        small_images=all(part.small_images for part in parts),
        category_ids={
            spellings.get(name, name): ids[name]
            for name in ids
            if len(set(ids.values())) == len(classes)
        },
        layout=" and ".join(dict.fromkeys(part.layout for part in parts)),
        later_paths=tuple(part.path for part in later),
    )


def without_left_out(dataset: Dataset, reporter: Reporter) -> Dataset:
    """The data without the images whose label is `LEFT_OUT`, which `label` writes for a photo that is skipped."""
    if class_names.LEFT_OUT not in dataset.classes or dataset.label_kind.has_objects:
        return dataset
    column = dataset.classes.index(class_names.LEFT_OUT)
    classes = dataset.classes[:column] + dataset.classes[column + 1 :]
    splits = {}
    for name, split in dataset.splits.items():
        one_class = split.label_kind is LabelKind.ONE_CLASS
        kept = split.where(split.labels != column if one_class else ~split.labels[:, column])
        if len(kept):
            splits[name] = relabel(kept, dataset.classes, classes)[0]
    if not splits:
        raise ResnetkitError(
            f"{dataset.path} only leaves images out. Give the data that it corrects before it."
        )
    remaining = replace(dataset, classes=classes, splits=splits)
    reporter.note(
        f"The label {class_names.LEFT_OUT} leaves out {counted(dataset.size - remaining.size, 'image')}."
    )
    return remaining


def with_validation_in_training(dataset: Dataset) -> Dataset:
    """For cross-validation, which has no use for a validation split."""
    if not {"train", "val"} <= dataset.splits.keys():
        return dataset
    images = {
        one.own_name: replace(one, split="train")
        for one in _images(dataset, UNSPLIT)
        if one.split != "test"
    }
    others = {name: split for name, split in dataset.splits.items() if name == "test"}
    return replace(dataset, splits=_splits(images.items(), dataset.label_kind) | others)


def files(part: Dataset) -> Iterator[Path]:
    return filter(None, (image.file for image in _images(part, UNSPLIT)))


def _has_class(part: Dataset) -> np.ndarray:
    return np.any([split.counts(len(part.classes)) for split in part.splits.values()], 0)


def _spellings(
    parts: Sequence[Dataset], shared: Dataset, images: Sequence[_Image]
) -> dict[str, str]:
    """Each class's name in the first part whose labels of it still stand, so `hot_dog` can be renamed `hot dog`."""
    spellings: dict[str, str] = {}
    for position, part in enumerate(parts):
        if labels := [image.labels for image in images if image.labelled_by == position]:
            one_class = shared.label_kind is LabelKind.ONE_CLASS
            standing = set(np.unique(labels) if one_class else np.flatnonzero(np.any(labels, 0)))
            for name, at in zip(
                part.classes, class_names.match(part.classes, shared.classes), strict=True
            ):
                if at in standing:
                    spellings.setdefault(shared.classes[at], name)
    return spellings


def _problems(parts: Sequence[Dataset]) -> Iterator[Problem]:
    """Those of every part, except that an image has no label or two if a later part gives it one."""
    for position, part in enumerate(parts):
        source, settled = next(iter(part.splits.values())).source, set()
        doubts = {
            problem for problem in part.problems if problem.kind in ("unlabelled", "conflict")
        }
        if doubts and isinstance(source, Files):
            labelled = {file for later in parts[position + 1 :] for file in files(later)}
            settled = {
                one
                for one in doubts
                if labelled and Path(os.path.realpath(source.root / one.path)) in labelled
            }
        for problem in itertools.filterfalse(settled.__contains__, part.problems):
            yield replace(problem, path=f"{part.path}: {problem.path}") if position else problem


def _named_split(part: Dataset) -> str:
    """`data/train` and `data/val`, given side by side, are two splits."""
    return SPLIT_NAMES.get(part.path.stem.lower(), UNSPLIT)


def _images(part: Dataset, unsplit: str) -> list[_Image]:
    return [
        _Image(
            split.source,
            name,
            unsplit if where == UNSPLIT else where,
            labels,
            split.objects.get(name),
            split.groups.get(name),
            name in split.unscored,
        )
        for where, split in part.splits.items()
        for name, labels in zip(split.names, split.labels, strict=True)
    ]


def _content(image: _Image) -> bytes:
    return image.objects.content() if image.objects is not None else image.labels.tobytes()


def _match(earlier: list[_Image], later: list[_Image]) -> tuple[dict[int, _Image], list[_Image]]:
    """The later image that each position in `earlier` is the same as, if any; and the later images that are new."""
    lengths = [
        {hashes.length(image.source, image.own_name) for image in side} for side in (earlier, later)
    ]
    shared = lengths[0] & lengths[1]  # no other file needs to be read
    old, new = (
        [hashes.file_hash(one.source, one.own_name, shared) for one in side]
        for side in (earlier, later)
    )
    copies = defaultdict(list)
    for file_hash, image in zip(new, later, strict=True):
        copies[file_hash].append(image)
    matches = {}
    for at, file_hash in enumerate(old):
        if file_hash and (found := copies.get(file_hash)):
            same_file = (one for one in found if len(found) > 1 and one.file == earlier[at].file)
            matches[at] = next(same_file, found[-1])
    known = set(old) - {""}
    return matches, [
        image for file_hash, image in zip(new, later, strict=True) if file_hash not in known
    ]


def _new_names(images: list[_Image], part: Dataset, first: Dataset, taken: set[str]) -> list[str]:
    """Files are named by their paths from the first part's folder, as that part's own are."""
    home, names, uses = next(iter(first.splits.values())).source, [], Counter(taken)
    root = home.root.resolve() if isinstance(home, Files) else None
    for image in images:
        name = f"{part.path.name}/{image.own_name}"
        if root and (file := image.file):
            name = Path(
                os.path.relpath(file, root) if file.anchor == root.anchor else file
            ).as_posix()
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return names


def _splits(images: Iterable[tuple[str, _Image]], kind: LabelKind) -> dict[str, Split]:
    by_split: dict[str, dict[str, _Image]] = {
        name: {} for name in ("train", "val", "test", UNSPLIT)
    }
    for name, image in images:
        by_split[image.split][name] = image
    source = Gathered(
        {name: (one.source, one.own_name) for own in by_split.values() for name, one in own.items()}
    )
    return {
        where: Split(
            list(own),
            np.array([image.labels for image in own.values()]),
            source,
            kind,
            {name: image.objects for name, image in own.items() if image.objects is not None},
            {name: image.group for name, image in own.items() if image.group},
            frozenset(name for name, image in own.items() if image.is_predicted),
        )
        for where, own in by_split.items()
        if own
    }
