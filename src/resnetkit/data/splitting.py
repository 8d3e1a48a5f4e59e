"""Dividing labelled images: a validation split, folds, and the part of a split that a model's classes cover.

Images that must stay on one side form a unit: a group, a set of twins or copies, or one image alone.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset, LabelKind, Split

VALIDATION_FRACTION, DEFAULT_FOLDS = 0.2, 5  # of a validation split, and of cross-validation
FEWEST_TO_SPARE = (
    4  # a class with fewer images trains on them all, unless its share comes to a whole image
)
# One video or product would say little of the next. With under nine units, a third of them is enough.
FEWEST_HELD_UNITS = 3
MOST_EXCESS = 0.3  # chance may hold out this much more of a class than its share, or half of it


def connected(count: int, links: Iterable[Sequence[int]]) -> np.ndarray:
    """Return the connected component of each of `count` positions, numbered from 0. Each link joins two positions."""
    parents = list(range(count))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    for first, second in links:
        parents[root(first)] = root(second)
    return np.unique([root(at) for at in range(count)], return_inverse=True)[1]


def merge_twins(*twins: Mapping[str, str]) -> dict[str, str]:
    """Return several maps from an image to its first twin as one, in which a twin's twins are twins too."""
    pairs = [pair for mapping in twins for pair in mapping.items()]
    names = sorted({name for pair in pairs for name in pair})
    position = {name: at for at, name in enumerate(names)}
    components = connected(
        len(names), [(position[later], position[first]) for later, first in pairs]
    )
    first_of: dict[int, str] = {}
    for name, component in zip(names, components.tolist(), strict=True):
        first_of.setdefault(component, name)
    return {
        name: first_of[own]
        for name, own in zip(names, components.tolist(), strict=True)
        if first_of[own] != name
    }


def units(split: Split, twins: Mapping[str, str], contents: Sequence[str] = ()) -> np.ndarray:
    """Each image's unit, numbered from 0. `twins` maps an image to its first twin, and equal `contents` are copies."""
    links = []
    for keys in (
        split.group_numbers.tolist(),
        [twins.get(name, name) for name in split.names],
        contents,
    ):
        first_with: dict[object, int] = {}
        for at, key in enumerate(keys):
            links.append((at, first_with.setdefault(key, at)))
    return connected(len(split), links)


def _hashed(seed: int, key: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((seed, key)).encode(), digest_size=8).digest())


def _class_count(split: Split) -> int:
    return (
        int(split.labels.max()) + 1
        if split.label_kind is LabelKind.ONE_CLASS
        else split.labels.shape[1]
    )


def _counts(split: Split, members: list[int], classes: int) -> np.ndarray:
    labels = split.labels[members]
    return (
        np.bincount(labels, minlength=classes)
        if split.label_kind is LabelKind.ONE_CLASS
        else labels.sum(0)
    )


def groups_with_each_class(split: Split, classes: int) -> np.ndarray:
    """Return how many groups have each class. An image with no group counts as one."""
    if split.label_kind is LabelKind.ONE_CLASS:
        images, labels = np.arange(len(split)), split.labels
    else:
        images, labels = np.nonzero(split.labels)
    return np.bincount(
        np.unique(split.group_numbers[images] * classes + labels) % classes, minlength=classes
    )


def hold_out(
    split: Split,
    share: float,
    twins: Mapping[str, str],
    seed: int,
    contents: Sequence[str],
    barred: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about `share` of the images, with none of `barred`. `contents` stands for each image's content.

    Each unit draws a number from the seed and its group or content, and is held out if that is under `share`. Neither
    labels nor other images take part in that. They only correct it for a class that would get no validation image,
    or lose too many training images, and where too few groups are drawn.
    """
    members: dict[int, list[int]] = {}
    for at, unit in enumerate(units(split, twins, contents).tolist()):
        members.setdefault(unit, []).append(at)

    def draw(own: list[int]) -> float:
        groups = [split.groups[split.names[at]] for at in own if split.names[at] in split.groups]
        return _hashed(seed, min(groups or [contents[at] for at in own])) / 2**64

    drawn = sorted((draw(own), own) for own in members.values())
    total = split.counts(classes := _class_count(split))
    even_share = (share * total + 0.25).astype(np.int64)
    most = np.where(
        (even_share > 0) | (total >= FEWEST_TO_SPARE), max(0.5, share + MOST_EXCESS) * total, 0
    )
    held, taken, wanted = (
        np.zeros(len(split), dtype=bool),
        np.zeros(classes, np.int64),
        np.minimum(even_share, 1),
    )

    def is_free(own: list[int]) -> bool:
        return barred is None or not barred[own].any()

    def take(own: list[int], limit: np.ndarray) -> None:
        if (taken + (counts := _counts(split, own, classes)) <= limit).all():
            held[own] = True
            taken[:] += counts

    for own in (own for number, own in drawn if number < share):
        if is_free(own):
            take(own, most)
        else:  # chance cannot give these classes their share
            wanted = np.where(_counts(split, own, classes), even_share, wanted)
    for limit in (
        most,
        np.maximum(total - 1, 0),
    ):  # the second is for data whose every group is too large
        lacking = has_any_class(split, taken < wanted) & ~held
        for _, own in drawn if lacking.any() else ():
            if (
                lacking[own].any()
                and is_free(own)
                and _counts(split, own, classes)[taken < wanted].any()
            ):
                take(own, limit)
        if held.any():
            break
    lacking_units = min(FEWEST_HELD_UNITS, len(drawn) // 3) - sum(held[own[0]] for _, own in drawn)
    for _, own in drawn:
        if lacking_units > 0 and len(own) > 1 and not held[own[0]] and is_free(own):
            take(own, most)
            lacking_units -= held[own[0]]
    return held


def has_any_class(split: Split, classes: np.ndarray) -> np.ndarray:
    """A mask of the images that have any class of the mask `classes`."""
    return (
        classes[split.labels]
        if split.label_kind is LabelKind.ONE_CLASS
        else split.labels[:, classes].sum(1) > 0
    )


def strata(split: Split) -> np.ndarray:
    """Return one class for each image. With several labels that is its rarest, or -1 if it has none."""
    if split.label_kind is LabelKind.ONE_CLASS:
        return split.labels
    rarest_first = np.argsort(split.labels.sum(0), kind="stable")
    return np.where(split.labels.any(1), rarest_first[split.labels[:, rarest_first].argmax(1)], -1)


def _units_by_class(split: Split, unit: np.ndarray, seed: int) -> list[list[list[int]]]:
    """For each class, its units in a seeded order.

    A resumed run must get the samples and folds that it started with, so this order must not change.
    """
    stratum = strata(split)
    members: dict[int, list[int]] = {}
    for at in sorted(range(len(split)), key=lambda at: _hashed(seed, split.names[at])):
        members.setdefault(int(unit[at]), []).append(at)
    by_class: dict[int, list[list[int]]] = {}
    for own in members.values():
        by_class.setdefault(int(stratum[own[0]]), []).append(own)
    return list(by_class.values())


def sample(split: Split, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of each class, whatever the groups. It takes no class's last image."""
    chosen, left = np.zeros(len(split), dtype=bool), split.counts(classes := _class_count(split))
    for images in _units_by_class(split, np.arange(len(split)), seed):
        wanted = int(share * len(images) + 0.25)
        for own in images:
            if wanted and (left > (counts := _counts(split, own, classes)))[counts > 0].all():
                chosen[own] = True
                left, wanted = left - counts, wanted - 1
    return chosen


def folds(split: Split, count: int, seed: int) -> np.ndarray:
    """A fold number for each image. Each class's groups are dealt out in turn."""
    assigned = np.zeros(len(split), dtype=np.int64)
    dealt = (
        own for of_class in _units_by_class(split, split.group_numbers, seed) for own in of_class
    )
    for turn, own in enumerate(dealt):
        assigned[own] = turn % count
    return assigned


def relabel(
    split: Split, names: Sequence[str], classes: Sequence[str]
) -> tuple[Split, dict[str, int]]:
    """`split`, whose labels index `names`, with labels that index `classes`; and the image count of each name that
    `classes` lacks. An image whose one label is such a name is left out."""
    positions = np.array(class_names.match(names, classes), dtype=np.int64)
    counts = split.counts(len(names))
    unknown = {
        name: int(n) for name, n, at in zip(names, counts, positions, strict=True) if n and at < 0
    }
    if split.label_kind is not LabelKind.ONE_CLASS:
        labels = np.zeros((len(split), len(classes)), dtype=bool)
        labels[:, positions[positions >= 0]] = split.labels[:, positions >= 0]
        objects = {name: own.relabelled(positions) for name, own in split.objects.items()}
        return replace(split, labels=labels, objects=objects), unknown
    labels = positions[split.labels]
    return replace(split, labels=labels).where(labels >= 0), unknown


def by_class_numbers(dataset: Dataset) -> Dataset:
    """The data as it reads without its label map. A run that did not have the map knows the classes by number."""
    if not dataset.class_numbers:
        return dataset
    numbers = [dataset.class_numbers.get(name, name) for name in dataset.classes]
    classes = tuple(sorted(numbers))
    splits = {name: relabel(split, numbers, classes)[0] for name, split in dataset.splits.items()}
    return replace(dataset, classes=classes, splits=splits, class_numbers={})
