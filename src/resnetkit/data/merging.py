"""Several DATA as one: a later part adds images, and corrects the labels of the earlier parts."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import realpath, relpath
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import vocabulary
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import UNSPLIT, Dataset, LabelKind, Split, class_counts
from resnetkit.data.objects import Objects
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.wrappers import Gathered, Prefixed
from resnetkit.data.splitting import relabel

SPLIT_ORDER = ("train", "val", "test", UNSPLIT)
SETTLED_BY_A_LABEL = ("unlabelled", "conflict")  # kinds of problem


@dataclass(slots=True)
class _Image:
    """One image with all that its split says of it, so that it can move to another split."""

    name: str  # in the merged data
    source: ImageSource
    name_in_source: str
    split: str
    labels: np.ndarray  # its row of the split's labels
    objects: Objects | None
    group: str | None
    is_predicted: bool  # whether its labels came from `predict`
    labelled_by: int  # the position of the part that gave those labels

    @property
    def file(self) -> Path | None:
        """Its real path, if it is a file in a folder."""
        if not isinstance(self.source, Files):
            return None
        return self.source.path(self.name_in_source).resolve()

    @property
    def label_bytes(self) -> bytes:
        return self.labels.tobytes() if self.objects is None else self.objects.content()


def merge(parts: Sequence[Dataset], reporter: Reporter) -> Dataset:
    """Return the parts as one data set, and note what each later one changed.

    An image is in two parts if they have the same file, or files with equal bytes. It then keeps
    its first name and its first split, and takes the later labels.
    """
    aligned_parts = with_shared_classes(parts)
    first = aligned_parts[0]
    images = _merged_images(aligned_parts, reporter)
    splits = _as_splits(images, first.label_kind)

    # A class is gone if all its images were given other labels.
    counts = replace(first, splits=splits).counts()
    classes = tuple(itertools.compress(first.classes, counts))
    spellings = _spellings(parts, first.classes, images)
    category_ids = _category_ids(parts, classes)
    return Dataset(
        first.path,
        tuple(spellings.get(name, name) for name in classes),
        {name: relabel(split, first.classes, classes)[0] for name, split in splits.items()},
        _problems(parts),
        mirrorable=all(part.mirrorable for part in parts),
        small_images=all(part.small_images for part in parts),
        category_ids={spellings.get(name, name): number for name, number in category_ids.items()},
        layout=" and ".join(dict.fromkeys(part.layout for part in parts)),
        later_paths=tuple(part.path for part in parts[1:]),
    )


def as_splits(path: Path, parts: Mapping[str, Dataset], problems: list[Problem]) -> Dataset:
    """Join data sets as the splits of one. Each name gains its split, to keep them apart."""
    shared = with_shared_classes(list(parts.values()))
    splits, problems = {}, list(problems)
    for split_name, part in zip(parts, shared, strict=True):
        if len(part.splits) > 1:
            raise ResnetkitError(
                f"The data for '{split_name}' has splits of its own, {listing(part.splits)}. "
                "Give it alone."
            )
        split = part.first_split
        prefix = split_name if split.names[0].startswith("#") else f"{split_name}/"
        splits[split_name] = replace(
            split,
            names=[prefix + name for name in split.names],
            objects={prefix + name: objects for name, objects in split.objects.items()},
            groups={prefix + name: group for name, group in split.groups.items()},
            unscored=frozenset(prefix + name for name in split.unscored),
            source=Prefixed(split.source, prefix),
        )
        for problem in part.problems:
            problems.append(
                replace(problem, path=f"{split_name}/{problem.path}".replace("/#", "#"))
            )
    return Dataset(
        path,
        shared[0].classes,
        splits,
        problems,
        mirrorable=all(part.mirrorable for part in shared),
        small_images=all(part.small_images for part in shared),
        category_ids=_category_ids(shared, shared[0].classes),
        layout=" and ".join(dict.fromkeys(part.layout for part in shared)),
        content_digest=b"".join(part.content_digest for part in shared),
    )


def with_shared_classes(parts: Sequence[Dataset]) -> list[Dataset]:
    """Return the same data sets, all with one list of classes and one kind of labels."""
    kinds = {part.label_kind for part in parts}
    if len(kinds) > 1 and any(kind.has_objects for kind in kinds):
        described = listing(sorted(kind.value for kind in kinds))
        raise ResnetkitError(f"The parts of the data have different kinds of labels: {described}.")
    classes: tuple[str, ...] = ()
    for part in parts:
        classes += class_names.missing(part.classes, classes)

    aligned_parts = []
    for part in parts:
        splits = {}
        for name, split in part.splits.items():
            if len(kinds) > 1:
                split = split.as_multilabel(len(part.classes))
            splits[name], _ = relabel(split, part.classes, classes)
        aligned_parts.append(replace(part, classes=classes, splits=splits))
    return aligned_parts


def without_left_out(dataset: Dataset, reporter: Reporter) -> Dataset:
    """Return the data without the images labelled `LEFT_OUT`, which `label` writes for a skip."""
    if class_names.LEFT_OUT not in dataset.classes or dataset.label_kind.has_objects:
        return dataset
    left_out = dataset.classes.index(class_names.LEFT_OUT)
    classes = dataset.classes[:left_out] + dataset.classes[left_out + 1 :]
    splits = {}
    for name, split in dataset.splits.items():
        remaining = split.where(~split.has_class(left_out))
        if len(remaining):
            splits[name], _ = relabel(remaining, dataset.classes, classes)
    if not splits:
        raise ResnetkitError(
            f"{dataset.path} only leaves images out. Give the data that it corrects before it."
        )
    reduced = replace(dataset, classes=classes, splits=splits)
    images = counted(dataset.size - reduced.size, "image")
    reporter.note(f"The label {class_names.LEFT_OUT} leaves out {images}.")
    return reduced


def with_validation_in_training(dataset: Dataset) -> Dataset:
    """Return the data with its validation images in the training split, for cross-validation."""
    if "train" not in dataset.splits or "val" not in dataset.splits:
        return dataset
    images = [replace(image, split="train") for image in _images(dataset) if image.split != "test"]
    splits = _as_splits(images, dataset.label_kind)
    if "test" in dataset.splits:
        splits["test"] = dataset.splits["test"]
    return replace(dataset, splits=splits)


def files(part: Dataset) -> Iterator[Path]:
    """Yield the real path of each image that is a file in a folder."""
    return filter(None, (image.file for image in _images(part)))


# From splits to single images, and back


def _images(part: Dataset, position: int = 0) -> list[_Image]:
    """Return the images of the part at `position` among the DATA."""
    images = []
    for split_name, split in part.splits.items():
        if split_name == UNSPLIT:  # `data/train` and `data/val`, given side by side, are two splits
            split_name = vocabulary.split_of_source(part.path) or UNSPLIT
        for name, labels in zip(split.names, split.labels, strict=True):
            image = _Image(
                name=name,
                source=split.source,
                name_in_source=name,
                split=split_name,
                labels=labels,
                objects=split.objects.get(name),
                group=split.groups.get(name),
                is_predicted=name in split.unscored,
                labelled_by=position,
            )
            images.append(image)
    return images


def _as_splits(images: Sequence[_Image], kind: LabelKind) -> dict[str, Split]:
    by_split: dict[str, dict[str, _Image]] = {name: {} for name in SPLIT_ORDER}
    origins = {}
    for image in images:
        by_split[image.split][image.name] = image
        origins[image.name] = image.source, image.name_in_source
    source = Gathered(origins)

    splits = {}
    for split_name, by_name in by_split.items():
        members = by_name.values()
        if not members:
            continue
        splits[split_name] = Split(
            names=list(by_name),
            labels=np.array([image.labels for image in members]),
            source=source,
            label_kind=kind,
            objects={image.name: image.objects for image in members if image.objects is not None},
            groups={image.name: image.group for image in members if image.group},
            unscored=frozenset(image.name for image in members if image.is_predicted),
        )
    return splits


# The steps of `merge`


def _merged_images(parts: Sequence[Dataset], reporter: Reporter) -> list[_Image]:
    """Apply each later part to the images of those before it. The parts share their classes."""
    first = parts[0]
    images = _images(first)
    is_known_class = first.counts() > 0
    for position, part in enumerate(parts[1:], 1):
        corrections, new_images = _match(images, _images(part, position))
        changed = _correct(images, corrections)
        _rename(new_images, part, first, taken={image.name for image in images})
        images += new_images
        added = counted(len(new_images), "image")
        reporter.note(f"{part.path} adds {added}, and changes the labels of {changed:,}.")

        is_in_part = part.counts() > 0
        new_classes = list(itertools.compress(part.classes, is_in_part & ~is_known_class))
        if new_classes:
            reporter.note(
                f"{part.path} has classes that no earlier source has: {listing(new_classes)}."
            )
        is_known_class |= is_in_part

    if any(image.split != UNSPLIT for image in images):
        for image in images:
            if image.split == UNSPLIT:
                image.split = "train"
    return images


def _match(earlier: list[_Image], later: list[_Image]) -> tuple[dict[int, _Image], list[_Image]]:
    """Return the later image that each position in `earlier` equals, if any; and the new ones."""
    # A file can only equal one of the same length, so no other is read.
    lengths = _file_lengths(earlier) & _file_lengths(later)
    earlier_hashes = _file_hashes(earlier, lengths)
    known_hashes = set(earlier_hashes) - {""}

    copies: dict[str, list[_Image]] = {}
    new_images = []
    for image, file_hash in zip(later, _file_hashes(later, lengths), strict=True):
        if file_hash in known_hashes:
            copies.setdefault(file_hash, []).append(image)
        else:
            new_images.append(image)
    matches = {}
    for index, file_hash in enumerate(earlier_hashes):
        if file_hash in copies:
            matches[index] = _best_copy(earlier[index], copies[file_hash])
    return matches, new_images


def _file_lengths(images: list[_Image]) -> set[str]:
    return {hashes.length(image.source, image.name_in_source) for image in images}


def _file_hashes(images: list[_Image], lengths: set[str]) -> list[str]:
    return [hashes.file_hash(image.source, image.name_in_source, lengths) for image in images]


def _best_copy(image: _Image, copies: list[_Image]) -> _Image:
    """Return the copy that is the very same file as `image`, or else the last one."""
    for copy in copies[:-1]:
        if copy.file == image.file:
            return copy
    return copies[-1]


def _correct(images: list[_Image], corrections: dict[int, _Image]) -> int:
    """Give the images at these positions the later labels. Return how many of those differ."""
    changed = 0
    for index, later in corrections.items():
        image = images[index]
        if later.is_predicted and not image.is_predicted:  # a prediction never replaces a label
            continue
        if image.label_bytes != later.label_bytes:
            changed += 1
        image.labels, image.objects = later.labels, later.objects
        image.is_predicted, image.labelled_by = later.is_predicted, later.labelled_by
        image.group = later.group or image.group
        if image.split == UNSPLIT:
            image.split = later.split
    return changed


def _rename(images: list[_Image], part: Dataset, first: Dataset, taken: set[str]) -> None:
    """Give the new images of `part` names that are not `taken`.

    Files are named by their paths from the first part's folder, as that part's own are.
    """
    first_source = first.first_split.source
    root = first_source.root.resolve() if isinstance(first_source, Files) else None
    uses = Counter(taken)
    for image in images:
        file = image.file
        if root is None or file is None:
            name = f"{part.path.name}/{image.name_in_source}"
        elif file.anchor == root.anchor:
            name = Path(relpath(file, root)).as_posix()
        else:  # on another drive
            name = file.as_posix()
        uses[name] += 1
        image.name = name if uses[name] == 1 else f"{name}#{uses[name]}"


def _spellings(
    parts: Sequence[Dataset], classes: Sequence[str], images: Sequence[_Image]
) -> dict[str, str]:
    """Return how each class is spelt by the first part whose labels of it still stand.

    So a later part renames `hot_dog` to `hot dog` if it relabels all of that class's images.
    """
    spellings: dict[str, str] = {}
    for position, part in enumerate(parts):
        labels = [image.labels for image in images if image.labelled_by == position]
        if not labels:
            continue
        counts = class_counts(np.array(labels), len(classes))
        for name, label in zip(part.classes, class_names.match(part.classes, classes), strict=True):
            if label >= 0 and counts[label]:
                spellings.setdefault(classes[label], name)
    return spellings


def _category_ids(parts: Sequence[Dataset], classes: Sequence[str]) -> dict[str, int]:
    """Return the parts' COCO ids, provided that they give each class a different one."""
    all_ids: dict[str, int] = {}
    for part in parts:
        all_ids |= part.category_ids
    ids = {name: all_ids[name] for name in classes if name in all_ids}
    return ids if len(set(ids.values())) == len(classes) else {}


def _problems(parts: Sequence[Dataset]) -> list[Problem]:
    """Return the problems of every part. Those of a later part say which it is."""
    problems = _unsettled_problems(parts[0], parts[1:])
    for position, part in enumerate(parts[1:], 1):
        for problem in _unsettled_problems(part, parts[position + 1 :]):
            problems.append(replace(problem, path=f"{part.path}: {problem.path}"))
    return problems


def _unsettled_problems(part: Dataset, later_parts: Sequence[Dataset]) -> list[Problem]:
    """Return a part's problems, but not a missing or double label that a later part has given."""
    source = part.first_split.source
    doubts = {problem for problem in part.problems if problem.kind in SETTLED_BY_A_LABEL}
    if not doubts or not later_parts or not isinstance(source, Files):
        return list(part.problems)
    labelled = set(itertools.chain.from_iterable(map(files, later_parts)))
    # Unlike `Path.resolve`, `realpath` accepts a loop of links.
    settled = {doubt for doubt in doubts if Path(realpath(source.path(doubt.path))) in labelled}
    return [problem for problem in part.problems if problem not in settled]
