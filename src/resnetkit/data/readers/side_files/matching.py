"""Which of a data set's images, or of their folders, a file of unknown design lists."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from resnetkit.data.classes import tidy
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.side_files.contents import as_sheet
from resnetkit.data.readers.tables import columns, headings
from resnetkit.data.readers.tables.locating import normalised

SAMPLED_ROWS = 200
SEVERAL = -1  # in place of a position or a class, for a name that fits more than one


def _key(name: str) -> str:
    name = tidy(normalised(name)).casefold().strip("/")
    return name.rpartition(".")[0] if is_image(name) else name


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _by_ending(paths: Iterable[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for path, value in paths:
        for ending in _endings(
            "/" + _key(path)
        ):  # the longest starts with a slash, which marks it as a whole path
            if found.setdefault(ending, value) != value:
                found[ending] = SEVERAL
    return found


def _look_up(known: dict[str, int], folder: str, cell: str) -> int | None:
    """`cell` may be a path from `folder`, the end of a path, or a path that starts above the data."""
    key = _key(cell)
    longer = (ending if "/" in ending else f"/{ending}" for ending in _endings(key))
    options = (f"/{_key(folder + cell)}", key, *longer)
    value = next((known[option] for option in options if option in known), SEVERAL)
    return None if value == SEVERAL or not cell else value


class Index:
    """The images of a data set, numbered through its splits in order."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.names = [name for split in dataset.splits.values() for name in split.names]
        self._shared_stems: dict[
            str, dict[str, int]
        ] = {}  # the endings of images that only their folders tell apart

    @functools.cached_property
    def labels(self) -> list[int]:
        """Each image's class, in data that has one for each."""
        return [label for split in self.dataset.splits.values() for label in split.labels.tolist()]

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[_key(name).rpartition("/")[2]].append(position)
        return dict(positions)

    @functools.cached_property
    def _folders(self) -> dict[str, int]:
        own = {
            (name.rpartition("/")[0], label)
            for name, label in zip(self.names, self.labels, strict=True)
        }
        ends = (
            (folder, match.start(), label)
            for folder, label in own
            for match in re.finditer("/|$", folder)
        )
        return _by_ending((folder[:end], label) for folder, end, label in ends)

    def image(self, folder: str, cell: str) -> int | None:
        """The position of the one image that a cell names, in a file that lies in `folder`."""
        if not (positions := self._by_stem.get(stem := _key(cell).rpartition("/")[2])):
            return None
        known = self._shared_stems.get(stem) or _by_ending((self.names[at], at) for at in positions)
        if len(positions) > 1:
            self._shared_stems[stem] = known
        return _look_up(known, folder, cell)

    def class_of_folder(self, folder: str, cell: str) -> int | None:
        """The class of the images in the folder that a cell names, if they all have the same."""
        return _look_up(self._folders, folder, cell)


@dataclass(frozen=True)
class Listed:
    sheet: Sheet  # only the rows that name something in the data
    column: int  # the one that does so
    found: list[int]  # for each row


def listed(path: Path, find: Callable[[str], int | None]) -> Listed | None:
    """The file as a table, if `find` knows at least half of the cells in one of its columns."""
    sheet = as_sheet(
        path, lambda cells: len(cells) > 1 and any(find(cell) is not None for cell in cells)
    )
    sample = Sheet(sheet.header, sheet.rows[:: len(sheet.rows) // SAMPLED_ROWS + 1])
    scores = {}
    for column, heading in enumerate(sheet.header):
        known = [cell for cell in columns.values(sample, column) if find(cell) is not None]
        # Numbers fit by chance, as row numbers and class numbers do where the images are numbered too.
        numbers = all(map(str.isdecimal, known))
        by_chance = numbers and (
            len(set(known)) < len(known) or (any(sheet.header) and headings.is_row_number(heading))
        )
        if known and 2 * len(known) >= len(sample.rows) and not by_chance:
            scores[column] = (not numbers, len(set(known)))
    if not scores:
        return None
    column = max(scores, key=scores.__getitem__)
    pairs = [(row, value) for row in sheet.rows if (value := find(row[1][column])) is not None]
    return Listed(
        Sheet(sheet.header, [row for row, _ in pairs]), column, [value for _, value in pairs]
    )
