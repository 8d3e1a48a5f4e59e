"""Groups: images of one patient, product or video, which are not independent of each other."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.sources.wrappers import Gathered

WHOLE_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")


# Putting images in groups


def assigned(dataset: Dataset, groups: Mapping[str, str]) -> Dataset:
    """Return the data with these groups, by image, in place of any that it had.

    An image with an empty group stands alone.
    """
    splits = {}
    for split_name, split in dataset.splits.items():
        names = [name for name in split.names if groups.get(name)]
        splits[split_name] = replace(split, groups={name: _tidy(groups[name]) for name in names})
    return replace(dataset, splits=splits)


def _tidy(group: str) -> str:
    """Return one spelling for a group, since with two it could be on both sides of a split.

    pandas writes 7 as 7.0, and a spreadsheet writes 007 as 7.
    """
    group = unicodedata.normalize("NFKC", group)
    number = WHOLE_NUMBER.fullmatch(group)
    if number:
        return number[1].lstrip("0") or "0"
    return tidy(group.lower())


def by_pattern(
    dataset: Dataset, pattern: str | None, reporter: Reporter, must_match: bool = True
) -> Dataset:
    """Return the data with the groups that `--group` finds in the images' names.

    An image that the pattern misses keeps any group that it had. With `must_match`, a pattern that
    misses them all is refused.
    """
    if pattern is None:
        return dataset
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ResnetkitError(
            f"--group takes a regular expression, and '{pattern}' is not one: {error}."
        ) from error
    matched, missed = {}, []
    for split in dataset.splits.values():
        for name in split.names:
            group = _matched_group(compiled, split, name)
            if group:
                matched[name] = group
            else:
                missed.append(name)
    if must_match and not matched:
        raise ResnetkitError(
            f"--group '{pattern}' matches no image, such as {missed[0]}. It is a regular "
            "expression for the part of the name that a group shares, as in '^([^_]+)_'. "
            "A table's column needs no flag: name it 'group'."
        )
    if missed:
        reporter.note(
            f"The group pattern '{pattern}' misses {counted(len(missed), 'image')}, as {missed[0]}."
        )
    return assigned(dataset, by_image(dataset) | matched)


def _matched_group(pattern: re.Pattern[str], split: Split, name: str) -> str:
    """Return the bracketed parts of the pattern's first match, or all of it, or "" for none.

    It is tried on the file's name, then on its path inside the DATA that it came from, and then on
    the name of each folder in that path, from the innermost.
    """
    path = split.source.origins[name][1] if isinstance(split.source, Gathered) else name
    file_name, *folders = reversed(path.split("/"))
    for text in (file_name, path, *folders):
        match = pattern.search(text)
        if match:
            parts = match.groups() or [match[0]]
            return "/".join(part for part in parts if part)
    return ""


def with_twins(split: Split, twins: Mapping[str, str]) -> Split:
    """Return `split` with each set of twins in one group, which is named after its first image.

    `twins` maps each later image of a set to the first.
    """
    if not twins:
        return split
    units = splitting.units(split, twins)
    _, first_images = np.unique(units, return_index=True)
    is_grouped = (np.bincount(units)[units] > 1) | split.among(split.groups)
    groups = {}
    for index in np.flatnonzero(is_grouped):
        groups[split.names[index]] = split.names[first_images[units[index]]]
    return replace(split, groups=groups)


def ungrouped(split: Split) -> Split:
    """Return the images that share a group with no other. Twins are looked for only among those.

    Named groups are trusted, since a few chance likenesses between large groups would chain them
    all into one.
    """
    numbers = split.group_numbers
    return split.where(np.bincount(numbers)[numbers] == 1)


# Describing the groups


def by_image(dataset: Dataset) -> dict[str, str]:
    """Return the group of each image that has one."""
    groups: dict[str, str] = {}
    for split in dataset.splits.values():
        if split.groups:
            groups |= {name: split.groups[name] for name in split.names if name in split.groups}
    return groups


def count(dataset: Dataset) -> int | None:
    """Return the number of groups, with each lone image as one; or None if there are none."""
    groups = by_image(dataset)
    if not groups:
        return None
    lone_images = dataset.size - len(groups)
    return len(set(groups.values())) + lone_images


def digest(dataset: Dataset) -> str:
    """Return what a run stores to recognise its groups, which is empty if there are none."""
    groups = sorted(by_image(dataset).items())
    return hashlib.sha256(ascii(groups).encode()).hexdigest() if groups else ""


def note_sizes(dataset: Dataset, reporter: Reporter) -> None:
    """Name the largest group, which exposes a wrong pattern or a cell such as N/A."""
    sizes = Counter(by_image(dataset).values())
    if not sizes:
        return
    largest, size = sizes.most_common(1)[0]
    if size == 1:
        reporter.note(
            f"Each group, such as '{largest}', has just one image, "
            "so the groups keep nothing together."
        )
    else:
        reporter.note(f"The largest group is '{largest}', with {size:,} images.")


def leaks(dataset: Dataset) -> list[Problem]:
    """Return a problem for each group that is in more than one split."""
    members: dict[str, dict[str, list[str]]] = {}  # by group, and then by split
    for split_name, split in dataset.splits.items():
        for name in split.names:
            if name in split.groups:
                members.setdefault(split.groups[name], {}).setdefault(split_name, []).append(name)
    problems = []
    for group, by_split in members.items():
        if len(by_split) > 1:
            sizes = [f"{counted(len(by_split[name]), 'image')} in {name}" for name in by_split]
            in_last_split = list(by_split.values())[-1]
            detail = f"its group '{group}' has {' and '.join(sizes)}"
            problems.append(Problem("leak", in_last_split[0], detail))
    return problems
