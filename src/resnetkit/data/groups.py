"""Groups: images of one patient, product or video, which are not independent of each other."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset

HEADINGS = ("group", "groupid")  # of a table's column, without case or punctuation


def assigned(dataset: Dataset, groups: Mapping[str, str]) -> Dataset:
    """With these groups, by image, in place of any that it had. An image with an empty group stands alone."""
    splits = {
        where: replace(split, groups={name: groups[name] for name in split.names if groups.get(name)})
        for where, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)


def of(dataset: Dataset) -> dict[str, str]:
    splits = dataset.splits.values()
    return {
        name: split.groups[name] for split in splits if split.groups for name in split.names if name in split.groups
    }


def by_pattern(dataset: Dataset, pattern: str | None, reporter: Reporter, must_match: bool = True) -> Dataset:
    """A group is what `pattern` finds in the file's name, or else in its path: the parts in brackets, or all of it."""
    if pattern is None:
        return dataset
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise ResnetkitError(f"--group takes a regular expression, and '{pattern}' is not one: {error}.") from error
    names, found = [name for split in dataset.splits.values() for name in split.names], {}
    for name in names:
        if match := search(name.rpartition("/")[2]) or search(name):
            found[name] = "/".join(filter(None, match.groups() or [match[0]]))
    unmatched = [name for name in names if not found.get(name)]
    if len(unmatched) == len(names) and must_match:
        raise ResnetkitError(
            f"--group '{pattern}' matches no image, such as {names[0]}. It is a regular expression for the part of "
            "the name that a group shares, as in '^([^_]+)_'. A table's column needs no flag: name it 'group'."
        )
    if unmatched:
        reporter.note(f"The group pattern '{pattern}' misses {counted(len(unmatched), 'image')}, as {unmatched[0]}.")
    return assigned(dataset, of(dataset) | {name: group for name, group in found.items() if group})


def count(dataset: Dataset) -> int | None:
    """None if the data has no groups. Otherwise an image that stands alone counts as one."""
    groups = of(dataset)
    return len(set(groups.values())) + dataset.size - len(groups) if groups else None


def digest(dataset: Dataset) -> str:
    """Empty if the data has no groups."""
    groups = sorted(of(dataset).items())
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
            places = " and ".join(f"{counted(len(names), 'image')} in {where}" for where, names in by_split.items())
            problems.append(Problem("leak", list(by_split.values())[-1][0], f"its group '{group}' has {places}"))
    return problems
