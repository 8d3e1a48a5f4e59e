"""Groups: images of one patient, product or video, which are not independent of each other."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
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

HEADINGS = ("group", "groupid")  # of a table's column, without case or punctuation
LIKELY_HEADING = re.compile(
    r"(patient|subject|participant|person|lesion|product|video)(id|no|number)?"
)
WHOLE_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")


def assigned(dataset: Dataset, groups: Mapping[str, str]) -> Dataset:
    """With these groups, by image, in place of any that it had. An image with an empty group stands alone."""
    splits = {
        where: replace(
            split,
            groups={name: _one_spelling(groups[name]) for name in split.names if groups.get(name)},
        )
        for where, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)


def ungrouped(split: Split) -> Split:
    """Return the images that share a group with no other. Twins are looked for only among those.

    Named groups are trusted, since a few chance likenesses between large groups would chain them all into one.
    """
    numbers = split.group_numbers
    return split.where(np.bincount(numbers)[numbers] == 1)


def with_twins(split: Split, twins: Mapping[str, str]) -> Split:
    """Return `split` with each set of twins in one group. `twins` maps each later image of a set to the first."""
    if not twins:
        return split
    units = splitting.units(split, twins)
    is_grouped = (np.bincount(units)[units] > 1) | split.among(split.groups)
    first_names = [split.names[at] for at in np.unique(units, return_index=True)[1]]
    return replace(
        split, groups={split.names[at]: first_names[units[at]] for at in np.flatnonzero(is_grouped)}
    )


def _one_spelling(group: str) -> str:
    """pandas writes 7 as 7.0, and a spreadsheet writes 007 as 7. Two spellings would let one group cross a split."""
    number = WHOLE_NUMBER.fullmatch(group := unicodedata.normalize("NFKC", group))
    return (number[1].lstrip("0") or "0") if number else tidy(group.lower())


def by_image(dataset: Dataset) -> dict[str, str]:
    splits = dataset.splits.values()
    return {
        name: split.groups[name]
        for split in splits
        if split.groups
        for name in split.names
        if name in split.groups
    }


def by_pattern(
    dataset: Dataset, pattern: str | None, reporter: Reporter, must_match: bool = True
) -> Dataset:
    """A group is the first match of `pattern` in an image's `_places`: the parts in brackets, or all of it."""
    if pattern is None:
        return dataset
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise ResnetkitError(
            f"--group takes a regular expression, and '{pattern}' is not one: {error}."
        ) from error
    names, found = [name for split in dataset.splits.values() for name in split.names], {}
    for split in dataset.splits.values():
        for name in split.names:
            if match := next(filter(None, map(search, _places(split, name))), None):
                found[name] = "/".join(filter(None, match.groups() or [match[0]]))
    unmatched = [name for name in names if not found.get(name)]
    if len(unmatched) == len(names) and must_match:
        raise ResnetkitError(
            f"--group '{pattern}' matches no image, such as {names[0]}. It is a regular expression for the part of "
            "the name that a group shares, as in '^([^_]+)_'. A table's column needs no flag: name it 'group'."
        )
    if unmatched:
        reporter.note(
            f"The group pattern '{pattern}' misses {counted(len(unmatched), 'image')}, as {unmatched[0]}."
        )
    return assigned(
        dataset, by_image(dataset) | {name: group for name, group in found.items() if group}
    )


def _places(split: Split, name: str) -> list[str]:
    """The file's name, its path inside the DATA that it came from, and its folders' names from the innermost."""
    path = split.source.places[name][1] if isinstance(split.source, Gathered) else name
    file, *folders = reversed(path.split("/"))
    return [file, path, *folders]


def note_sizes(dataset: Dataset, reporter: Reporter) -> None:
    """The largest group shows a pattern that matches too much or too little, and a cell such as N/A."""
    if not (sizes := Counter(by_image(dataset).values())):
        return
    ((largest, size),) = sizes.most_common(1)
    if size == 1:
        reporter.note(
            f"Each group, such as '{largest}', has just one image, so the groups keep nothing together."
        )
    else:
        reporter.note(f"The largest group is '{largest}', with {size:,} images.")


def count(dataset: Dataset) -> int | None:
    """None if the data has no groups. Otherwise an image that stands alone counts as one."""
    groups = by_image(dataset)
    return len(set(groups.values())) + dataset.size - len(groups) if groups else None


def digest(dataset: Dataset) -> str:
    """Empty if the data has no groups."""
    groups = sorted(by_image(dataset).items())
    return hashlib.sha256(ascii(groups).encode()).hexdigest() if groups else ""


def leaks(dataset: Dataset) -> list[Problem]:
    """One problem for each group that is in more than one split."""
    members: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for where, split in dataset.splits.items():
        for name in filter(split.groups.__contains__, split.names):
            members[split.groups[name]][where].append(name)
    problems = []
    for group, by_split in members.items():
        if len(by_split) > 1:
            places = " and ".join(
                f"{counted(len(names), 'image')} in {where}" for where, names in by_split.items()
            )
            problems.append(
                Problem("leak", list(by_split.values())[-1][0], f"its group '{group}' has {places}")
            )
    return problems
