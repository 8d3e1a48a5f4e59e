"""Splits that are published apart from the labels: as a list for each split, a JSON mapping, or a table."""

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnetkit.core.errors import counted
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, Split
from resnetkit.data.readers import names
from resnetkit.data.readers.side_files import matching
from resnetkit.data.readers.side_files.matching import Index
from resnetkit.data.readers.tables import columns

Members = dict[str, set[int]]  # the positions of each split's images


def stated_in(root: Path, name: str, index: Index) -> Members:
    """Empty if the file puts none of the images in a split."""
    path = root / name
    find = functools.partial(index.image, name.removesuffix(path.name))
    if (table := matching.listed(path, find)) is None:
        return {}
    members: Members = defaultdict(set)
    for column in range(len(table.sheet.header)):
        cells = columns.values(table.sheet, column)
        splits = {
            cell: names.split_of(cell) or "" for cell in set(cells) if names.is_split_folder(cell)
        }
        if len(splits) == len(set(cells)):
            for cell, position in zip(cells, table.found, strict=True):
                members[splits[cell]].add(position)
            return dict(members)
    own = _split_of_file(path.name)
    return {own: set(table.found)} if own else {}


def _split_of_file(name: str) -> str | None:
    """`train_val_list.txt` is what to train on, as `trainval.txt` is."""
    meant = {names.SPLIT_WORDS.get(word) for word in names.words(name)} - {None}
    return "train" if meant == {"train", "val"} else names.split_of(name)


def apply(dataset: Dataset, stated: dict[str, Members]) -> tuple[Dataset, list[str]]:
    """The data in the stated splits, and the files used. It stays whole unless they state just one division."""
    # Beside train.txt and val.txt, there may be trainval.txt or train_small.txt.
    plain = {name: own for name, own in stated.items() if Path(name).stem.lower() in SPLIT_NAMES}
    covered = {split for own in plain.values() for split in own}
    stated = {name: own for name, own in stated.items() if name in plain or covered.isdisjoint(own)}
    members = {split: positions for own in stated.values() for split, positions in own.items()}
    placed = set[int]().union(*members.values())
    if (
        UNSPLIT not in dataset.splits
        or not {"train"} < set(members)
        or len(members) < sum(map(len, stated.values()))  # two files give the same split
        or len(placed) < sum(map(len, members.values()))  # an image is in two splits
        or 2 * len(placed) <= dataset.size
    ):
        return dataset, []
    whole, positions = dataset.splits[UNSPLIT], np.arange(dataset.size)
    splits: dict[str, Split] = {
        split: whole.where(np.isin(positions, list(members[split])))
        for split in ("train", "val", "test")
        if split in members
    }
    problems = list(dataset.problems)
    if unlisted := [name for position, name in enumerate(whole.names) if position not in placed]:
        problems.append(
            Problem(
                "ignored", unlisted[0], f"in no split's list ({counted(len(unlisted), 'image')})"
            )
        )
    return replace(dataset, splits=splits, problems=problems), list(stated)
