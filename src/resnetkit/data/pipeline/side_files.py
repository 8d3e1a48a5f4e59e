"""Tables, lists and JSON files of no known design, which lie beside the data and list its images.

They may give the splits, or labels that contradict class folders. Those that do neither are named
in a problem, so that none is passed over in silence.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.data import vocabulary
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents, headings, sheets
from resnetkit.data.parsing.sheets import Sheet
from resnetkit.data.pipeline import class_files
from resnetkit.data.pipeline.finding import NameIndex
from resnetkit.data.pipeline.records import Inventory, spread
from resnetkit.data.tree import Tree, folder_of, is_image, without_suffix

DEPTH = 2  # as far down as train/site_a/labels.csv
MAX_BYTES = 10**8  # a larger file is named, and not looked into
MOST_OF_A_KIND = 30  # in one folder; more than this are files for single images
SAMPLED_ROWS = 200
MOST_CELLS = 10  # of a JSON list that is one row
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".manifest")


@dataclass(frozen=True)
class SideFile:
    tree: Tree  # the data's own, or that of a folder which wraps it
    name: str
    series_length: int = 0  # if it is the first of a series, with a file for each image

    @property
    def path(self) -> Path:
        return self.tree.root / self.name


@dataclass(frozen=True)
class Mentions:
    """The rows of a side file that name something in the data."""

    sheet: Sheet
    column: int  # the one that does so
    targets: list[str]  # what each row names
    unknown: list[str]  # that column's cells in the other rows


def unused(tree: Tree, used: Collection[str], wrappers: Sequence[Tree]) -> list[SideFile]:
    """Return the files near the data that could hold labels, and that its format did not read."""
    files = []
    if not tree.file:
        for prefix in tree.levels(DEPTH):
            files += _unused_in(tree, prefix, used)
    for wrapper in wrappers:
        files += _unused_in(wrapper, "", ())
    return files


def _unused_in(tree: Tree, prefix: str, used: Collection[str]) -> list[SideFile]:
    by_suffix = defaultdict(list)
    for name in tree.files(prefix, *vocabulary.LABEL_FILE_SUFFIXES):
        if prefix + name not in used and vocabulary.may_hold_labels(name):
            by_suffix[name.rpartition(".")[2].lower()].append(name)
    if not by_suffix:
        return []
    image_stems = {without_suffix(name) for name in tree.images_in(prefix)}
    files = []
    for suffix, names in by_suffix.items():
        if len(names) > MOST_OF_A_KIND or (suffix == "xml" and len(names) > 1):
            series = names
        else:
            series = [name for name in names if without_suffix(name) in image_stems]
            files += [SideFile(tree, prefix + name) for name in names if name not in series]
        if series:
            files.append(SideFile(tree, prefix + series[0], len(series)))
    return files


def report(inventory: Inventory, files: Iterable[SideFile]) -> None:
    """Name each of `files` in a problem, unless it has been used or named since it was listed."""
    mentioned = inventory.used_files | {problem.path for problem in inventory.problems}
    for file in files:
        if file.name in mentioned:
            continue
        detail = "not used for labels or splits"
        if file.series_length:
            detail += f" ({counted(file.series_length, f'{file.path.suffix.lower()} file')} here)"
        elif class_files.names_these_numbers(file.path, inventory.classes):
            detail = "it names the class numbers, but classes keep the names of their folders"
        inventory.report("ignored", file.name, detail)


def mentions(file: SideFile, index: NameIndex, is_known_list: bool = False) -> Mentions | None:
    """Return a file's rows, if most cells of one column name a path in `index`.

    In a file that is known to be a list, any number of them will do.
    """
    if file.series_length or not file.path.is_file() or file.path.stat().st_size > MAX_BYTES:
        return None
    look_up = functools.partial(index.look_up, home=folder_of(file.name))
    sheet = _as_sheet(file.path, lambda cells: len(cells) > 1 and any(map(look_up, cells)))
    column = 0 if is_known_list and sheet.header else _naming_column(sheet, look_up)
    if column is None:
        return None
    rows, targets, unknown = [], [], []
    for line, cells in sheet.rows:
        target = look_up(cells[column])
        if target is None:
            unknown.append(cells[column])
        else:
            rows.append((line, cells))
            targets.append(target)
    return Mentions(Sheet(sheet.header, rows), column, targets, unknown)


def _naming_column(sheet: Sheet, look_up: Callable[[str], str | None]) -> int | None:
    sample = Sheet(sheet.header, spread(sheet.rows, SAMPLED_ROWS))
    scores = {}
    for position, heading in enumerate(sheet.header):
        known = [cell for cell in sample.column(position) if look_up(cell)]
        # Row numbers and class numbers fit by chance, where the images are numbered too.
        are_numbers = all(cell.isdecimal() for cell in known)
        is_row_number = any(sheet.header) and headings.is_row_number(heading)
        by_chance = are_numbers and (len(set(known)) < len(known) or is_row_number)
        is_enough = len(sheet.header) == 1 or 2 * len(known) >= len(sample.rows)
        if known and is_enough and not by_chance:
            scores[position] = (not are_numbers, len(set(known)))
    return max(scores, key=scores.__getitem__, default=None)


def _as_sheet(path: Path, is_row: Callable[[list[str]], bool]) -> Sheet:
    """Return whatever table a file can be read as, which is empty if there is none."""
    suffix = path.suffix.lower()
    with contextlib.suppress(ResnetkitError, UnusableLabels):
        if suffix == ".json":
            return _json_as_sheet(path, documents.load_json(path))
        if suffix in JSON_LINES_SUFFIXES:
            return sheets.of_records(path, list(documents.json_lines(path, dict[str, Any], None)))
        if suffix in (*TEXT_SUFFIXES, *sheets.SUFFIXES):
            sheet = sheets.read_by_rows(path, is_row)
            if sheet:
                return sheet
    with contextlib.suppress(ResnetkitError):
        if suffix in TEXT_SUFFIXES:
            return _words_as_sheet(documents.read_lines(path), is_row)
    return Sheet([], [])


def _words_as_sheet(lines: list[str], is_row: Callable[[list[str]], bool]) -> Sheet:
    rows = []
    for line in lines:
        line = line.strip('"')
        is_one_name = is_image(line) or is_row([line, ""])  # which may have spaces in it
        rows.append([line] if is_one_name else re.split(r"[\s,;|]+", line))
    width = len(rows[len(rows) // 2]) if rows else 0
    padded = [(cells + [""] * width)[:width] for cells in rows]
    return Sheet([""] * width, list(enumerate(padded, 1)))


def _json_as_sheet(path: Path, content: Any) -> Sheet:
    """Make a row of each record in a list, or of each entry of a mapping with its key.

    Where an entry is a list, as in `{"train": [...]}`, each of its items is a row. Columns that
    have no name in the file get an empty heading.
    """
    if isinstance(content, list):
        content = {"": content}
    if not isinstance(content, dict) or "categories" in content:  # that is COCO's design
        return Sheet([], [])
    unnamed = [f"column {position}" for position in range(1 + MOST_CELLS)]
    records = []
    for key, value in content.items():
        holds_rows = isinstance(value, list) and not is_image(key)
        for row in value if holds_rows else [value]:
            if isinstance(row, dict):
                records.append({unnamed[0]: key} | row)
            else:
                cells = row if holds_rows and isinstance(row, list) else [row]
                records.append(dict(zip(unnamed, [key, *cells], strict=False)))
    sheet = sheets.of_records(path, list(enumerate(records, 1)))
    return Sheet(["" if heading in unnamed else heading for heading in sheet.header], sheet.rows)
