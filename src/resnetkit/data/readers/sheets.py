"""CSV, TSV and xlsx files as a header and rows of text."""

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.text import read_text
from resnetkit.data.readers.workbooks import worksheets

SUFFIXES = (".csv", ".tsv", ".xlsx")
SEPARATORS = (",", "\t", ";", "|")
MAX_BYTES = 1 << 30
HEADER_WITHIN = 50  # rows

Row = tuple[int, list[str]]  # the line number that an editor shows, and the cells


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[Row]  # each as long as the header


def read(
    path: Path, is_header: Callable[[list[str]], bool], reporter: Reporter | None = None
) -> Sheet | None:
    """The table below the first row that `is_header` accepts, or None if there is no such row."""
    if (found := _find(path, is_header, reporter)) is None:
        return None
    (*_, (_, header)), rest = found
    return _table(path, _trimmed(header), rest)


def read_without_header(
    path: Path, is_row: Callable[[list[str]], bool], reporter: Reporter
) -> Sheet | None:
    """The table that has the first row that `is_row` accepts. If no header is above it, the headings are empty."""
    if (found := _find(path, is_row, reporter)) is None:
        return None
    (*above, first), rest = found
    sheet = _table(path, None, itertools.chain([first], rest))
    columns = [set(column) for column in zip(*(cells for _, cells in sheet.rows), strict=True)]
    rows = sheet.rows
    for line, cells in reversed(above):
        if sum(map(bool, cells)) < 2:  # a title
            break
        # A row whose image is missing has a file's name, or values that its columns have elsewhere.
        repeats = [cell in column for cell, column in zip(cells, columns, strict=False) if cell]
        if not any(map(is_image, cells)) and not (
            any(repeats) and all(repeats[1:]) and line != above[0][0]
        ):
            return _table(path, _trimmed(cells), rows)
        rows = [(line, cells), *rows]
    return _table(path, None, rows)


def _find(
    path: Path, accept: Callable[[list[str]], bool], reporter: Reporter | None
) -> tuple[list[Row], Iterator[Row]] | None:
    """The filled rows up to the first that is accepted, and those after it, under the one reading that has one."""
    if path.stat().st_size > MAX_BYTES:
        raise ResnetkitError(f"{path} is over the limit of {MAX_BYTES >> 20:,} MB for a table.")
    found = {}
    readings = (
        worksheets(path)
        if path.suffix.lower() == ".xlsx"
        else _separations(read_text(path, reporter))
    )
    for name, rows in readings.items():
        filled = (
            (line, [cell.strip() for cell in cells])
            for line, cells in rows
            if "".join(cells).strip()
        )
        start = []
        with contextlib.suppress(csv.Error):  # quoted cells do not parse under the wrong separator
            for row in itertools.islice(filled, HEADER_WITHIN):
                start.append(row)
                if accept(row[1]):
                    found[name] = (start, filled)
                    break
    if len(found) > 1:
        raise ResnetkitError(
            f"{path} can be read in more than one way: {listing(found)}. Keep one table in the file."
        )
    return found.popitem()[1] if found else None


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _table(path: Path, header: list[str] | None, filled: Iterable[Row]) -> Sheet:
    rows: list[Row] = []
    try:
        rows.extend(filled)
    except csv.Error as error:
        line = rows[-1][0] if rows else 1
        raise ResnetkitError(
            f"{path} has a stray quote after line {line} ({error}). Remove or close it."
        ) from error
    header = header or [""] * max(len(_trimmed(cells)) for _, cells in rows)
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ResnetkitError(
                f"{path}, line {line}: there are more cells than the header has columns. "
                "Put quotes around a cell that contains the separator."
            )
        cells[:] = cells[: len(header)] + [""] * (len(header) - len(cells))
    return Sheet(
        header, [row for row in rows if row[1] != header]
    )  # files joined end to end repeat the header


def _separations(text: str) -> dict[str, Iterator[Row]]:
    def rows(separator: str) -> Iterator[Row]:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
        )
        return ((reader.line_num, cells) for cells in reader)

    return {f"separated by {separator!r}": rows(separator) for separator in SEPARATORS}
