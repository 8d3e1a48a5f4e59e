"""Dividing labelled images: a validation split, folds, samples, and the part that a model covers.

Images that must stay on one side of a split form a *unit*: a group, a set of twins or copies, or
one image alone. Twins are given as a map from each later image of a set to the set's first.

A resumed run must get the images that it started with, so no choice here may change for a seed.
"""

import hashlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset, LabelKind, Split, class_counts
from resnetkit.data.disjoint_sets import components, first_members

VALIDATION_FRACTION = 0.2
DEFAULT_FOLDS = 5
ROUNDING = 0.25  # a fraction of a class is rounded up only from three quarters of an image
# A class with fewer images trains on them all, unless its fraction comes to a whole image.
FEWEST_TO_SPARE = 4
# Chance may hold out this much more of a class than the fraction, or up to half of the class.
MAX_EXCESS = 0.3
# One video or product would say little of the next. With under nine units, a third is enough.
FEWEST_HELD_OUT_UNITS = 3


# Units


def merge_twins(*twins: Mapping[str, str]) -> dict[str, str]:
    """Return several maps of twins as one, in which a twin's twins are twins too."""
    pairs = list(itertools.chain.from_iterable(mapping.items() for mapping in twins))
    names = sorted(set(itertools.chain.from_iterable(pairs)))
    positions = {name: position for position, name in enumerate(names)}
    links = [(positions[later], positions[first]) for later, first in pairs]
    return first_members(names, components(len(names), links))


def units(split: Split, twins: Mapping[str, str], contents: Sequence[str] = ()) -> np.ndarray:
    """Return each image's unit, numbered from 0. Images with equal `contents` are copies."""
    first_twins = [twins.get(name, name) for name in split.names]
    links = []
    for keys in (split.group_numbers.tolist(), first_twins, contents):
        first_with_key: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            links.append((index, first_with_key.setdefault(key, index)))
    return components(len(split), links)


def _seeded_hash(seed: int, key: str) -> int:
    """Return 64 random bits that depend on nothing but the arguments."""
    return int.from_bytes(hashlib.blake2b(ascii((seed, key)).encode(), digest_size=8).digest())


# The classes of a split


def _class_count(split: Split) -> int:
    if split.label_kind is LabelKind.ONE_CLASS:
        return int(split.labels.max()) + 1
    return split.labels.shape[1]


def has_any_class(split: Split, classes: np.ndarray) -> np.ndarray:
    """Return a mask of the images that have any class of the mask `classes`."""
    if split.label_kind is LabelKind.ONE_CLASS:
        return classes[split.labels]
    return split.labels[:, classes].sum(1) > 0


def groups_with_each_class(split: Split, classes: int) -> np.ndarray:
    """Return how many groups have each class. An image with no group counts as one."""
    if split.label_kind is LabelKind.ONE_CLASS:
        images, labels = np.arange(len(split)), split.labels
    else:
        images, labels = np.nonzero(split.labels)
    pairs = np.unique(split.group_numbers[images] * classes + labels)  # of a group and a class
    return np.bincount(pairs % classes, minlength=classes)


def strata(split: Split) -> np.ndarray:
    """Return one class for each image: its rarest if it has several, and -1 if it has none."""
    if split.label_kind is LabelKind.ONE_CLASS:
        return split.labels
    rarest_first = np.argsort(split.labels.sum(0), kind="stable")
    rarest = rarest_first[split.labels[:, rarest_first].argmax(1)]
    return np.where(split.labels.any(1), rarest, -1)


# The validation split


@dataclass(slots=True)
class _Unit:
    members: list[int]  # positions in the split
    lot: float  # a random number from 0 to 1
    is_barred: bool  # from being held out


class _HeldOut:
    """The images that are held out so far, and how many of them have each class."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.mask = np.zeros(len(split), dtype=bool)
        self.counts = np.zeros(_class_count(split), np.int64)

    def __contains__(self, unit: _Unit) -> bool:
        return bool(self.mask[unit.members[0]])

    def counts_of(self, unit: _Unit) -> np.ndarray:
        return class_counts(self.split.labels[unit.members], len(self.counts))

    def try_to_add(self, unit: _Unit, limits: np.ndarray) -> None:
        """Hold the unit out, unless it is barred or would take a class over its limit."""
        new_counts = self.counts + self.counts_of(unit)
        if not unit.is_barred and (new_counts <= limits).all():
            self.mask[unit.members] = True
            self.counts = new_counts

    def fill_classes(self, candidates: list[_Unit], minima: np.ndarray, limits: np.ndarray) -> None:
        """Add each of `candidates` in turn, if it has a class that is still under its minimum."""
        may_help = has_any_class(self.split, self.counts < minima) & ~self.mask
        if not may_help.any():
            return
        for unit in candidates:
            if may_help[unit.members].any() and self.counts_of(unit)[self.counts < minima].any():
                self.try_to_add(unit, limits)

    def fill_groups(self, candidates: list[_Unit], minimum: int, limits: np.ndarray) -> None:
        """Add those of `candidates` that have several images, until `minimum` units are held."""
        unit_count = sum(unit in self for unit in candidates)
        for unit in candidates:
            if unit_count >= minimum:
                break
            if len(unit.members) > 1 and unit not in self:
                self.try_to_add(unit, limits)
                if unit in self:
                    unit_count += 1


def hold_out(
    split: Split,
    fraction: float,
    twins: Mapping[str, str],
    seed: int,
    contents: Sequence[str],
    barred: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of about `fraction` of the images, with none of the mask `barred`.

    `contents` stands for each image's content, as a file's hash does.

    Each unit draws a lot from the seed and its group or content, and is held out if that is under
    `fraction`. Neither labels nor other images take part in that, so an image keeps its side as
    the data grows. They only correct the outcome: for a class that would get no validation image
    or lose too many training images, and where too few groups were drawn.
    """
    by_lot = _draw_lots(split, units(split, twins, contents), seed, contents, barred)
    class_sizes = split.counts(_class_count(split))
    quotas = (fraction * class_sizes + ROUNDING).astype(np.int64)
    can_spare = (quotas > 0) | (class_sizes >= FEWEST_TO_SPARE)
    limits = np.where(can_spare, max(0.5, fraction + MAX_EXCESS) * class_sizes, 0)
    minima = np.minimum(quotas, 1)

    held_out = _HeldOut(split)
    for unit in by_lot:
        if unit.lot >= fraction:
            break
        held_out.try_to_add(unit, limits)
        if unit.is_barred:  # chance cannot give its classes their quotas, so they are filled below
            minima = np.where(held_out.counts_of(unit) > 0, quotas, minima)
    held_out.fill_classes(by_lot, minima, limits)
    if not held_out.mask.any():  # every group is too large, so just leave each class an image
        held_out.fill_classes(by_lot, minima, np.maximum(class_sizes - 1, 0))
    held_out.fill_groups(by_lot, min(FEWEST_HELD_OUT_UNITS, len(by_lot) // 3), limits)
    return held_out.mask


def _draw_lots(
    split: Split,
    unit_numbers: np.ndarray,
    seed: int,
    contents: Sequence[str],
    barred: np.ndarray | None,
) -> list[_Unit]:
    """Return the units, with the lowest lot first."""
    members_of: dict[int, list[int]] = {}
    for index, number in enumerate(unit_numbers.tolist()):
        members_of.setdefault(number, []).append(index)
    barred_numbers = set() if barred is None else set(unit_numbers[barred].tolist())

    drawn = []
    for number, members in members_of.items():
        names = [split.names[index] for index in members]
        groups = [split.groups[name] for name in names if name in split.groups]
        key = min(groups or [contents[index] for index in members])
        drawn.append(_Unit(members, _seeded_hash(seed, key) / 2**64, number in barred_numbers))
    return sorted(drawn, key=lambda unit: unit.lot)


# Samples and folds


def sample(split: Split, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of `fraction` of each class, whatever the groups, but no class's last image."""
    classes = _class_count(split)
    remaining = split.counts(classes)
    chosen = np.zeros(len(split), dtype=bool)
    for stratum in _shuffled_strata(split, np.arange(len(split)), seed):
        wanted = int(fraction * len(stratum) + ROUNDING)
        for members in stratum:
            if not wanted:
                break
            counts = class_counts(split.labels[members], classes)
            if (remaining > counts)[counts > 0].all():
                chosen[members] = True
                remaining = remaining - counts
                wanted -= 1
    return chosen


def folds(split: Split, count: int, seed: int) -> np.ndarray:
    """Return a fold number for each image. Each class's groups are dealt out in turn."""
    fold_numbers = np.zeros(len(split), dtype=np.int64)
    groups = itertools.chain.from_iterable(_shuffled_strata(split, split.group_numbers, seed))
    for turn, members in enumerate(groups):
        fold_numbers[members] = turn % count
    return fold_numbers


def _shuffled_strata(split: Split, unit_numbers: np.ndarray, seed: int) -> list[list[list[int]]]:
    """Return, for each of the `strata`, its units in a seeded order, each as its members."""
    shuffled = sorted(range(len(split)), key=lambda index: _seeded_hash(seed, split.names[index]))
    members_of: dict[int, list[int]] = {}
    for index in shuffled:
        members_of.setdefault(int(unit_numbers[index]), []).append(index)
    image_strata = strata(split)
    by_stratum: dict[int, list[list[int]]] = {}
    for members in members_of.values():
        by_stratum.setdefault(int(image_strata[members[0]]), []).append(members)
    return list(by_stratum.values())


# Another list of classes


def relabel(
    split: Split, names: Sequence[str], classes: Sequence[str]
) -> tuple[Split, dict[str, int]]:
    """Return `split`, whose labels index `names`, with labels that index `classes`.

    Also return the image count of each name that `classes` lacks. Those labels are dropped, and so
    is an image of one class whose label that was.
    """
    positions = np.array(class_names.match(names, classes), dtype=np.int64)
    is_known = positions >= 0
    counts = split.counts(len(names))
    unknown = {}
    for label in np.flatnonzero(~is_known & (counts > 0)).tolist():
        unknown[names[label]] = int(counts[label])

    if split.label_kind is LabelKind.ONE_CLASS:
        labels = positions[split.labels]
        return replace(split, labels=labels).where(labels >= 0), unknown
    labels = np.zeros((len(split), len(classes)), dtype=bool)
    labels[:, positions[is_known]] = split.labels[:, is_known]
    objects = {name: objects.relabelled(positions) for name, objects in split.objects.items()}
    return replace(split, labels=labels, objects=objects), unknown


def by_class_numbers(dataset: Dataset) -> Dataset:
    """Return the data as it reads without its label map, which a run may not have had."""
    if not dataset.class_numbers:
        return dataset
    numbers = [dataset.class_numbers.get(name, name) for name in dataset.classes]
    classes = tuple(sorted(numbers))
    splits = {name: relabel(split, numbers, classes)[0] for name, split in dataset.splits.items()}
    return replace(dataset, classes=classes, splits=splits, class_numbers={})
