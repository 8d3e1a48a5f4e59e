"""CSV, TSV and xlsx files, and lists of records, as a header and rows of text."""

import contextlib
import csv
import datetime
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import vocabulary
from resnetkit.data.parsing import documents
from resnetkit.data.tree import is_image

SUFFIXES = (".csv", ".tsv", ".xlsx")
SEPARATORS = (",", "\t", ";", "|")
MAX_BYTES = 1 << 30
MAX_COLUMNS = 10_000
HEADER_WITHIN = 50  # rows

Row = tuple[int, list[str]]  # the line number that an editor shows, and the cells
RowTest = Callable[[list[str]], bool]
Records = list[tuple[int, dict[str, Any]]]  # each with its line, or its place in a list


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # if the file has none, the headings are empty
    rows: list[Row]  # each as long as the header

    def column(self, position: int) -> list[str]:
        return [cells[position] for _, cells in self.rows]


def read(
    path: Path, is_header: RowTest, reporter: Reporter | None = None, most_rows: int | None = None
) -> Sheet | None:
    """Return the table below the first row that `is_header` accepts, if there is such a row."""
    start = _find_start(path, is_header, reporter, most_rows)
    if start is None:
        return None
    header = _trimmed(start.row[1])
    return _sheet(path, header, _collected(path, start.below, most_rows))


def read_by_rows(
    path: Path, is_row: RowTest, reporter: Reporter | None = None, most_rows: int | None = None
) -> Sheet | None:
    """Return the table that has the first row that `is_row` accepts, with its header if any."""
    start = _find_start(path, is_row, reporter, most_rows)
    if start is None:
        return None
    rows = [start.row, *_collected(path, start.below, most_rows)]
    known_rows = _sheet(path, None, rows)
    values = [set(known_rows.column(position)) for position in range(len(known_rows.header))]
    # The rows above are the header, a title, or rows of the table whose images are missing.
    for line, cells in reversed(start.above):
        if not any(is_image(cell) for cell in cells):
            if sum(bool(cell) for cell in cells) < 2:
                break
            repeats = [cell in column for cell, column in zip(cells, values, strict=False) if cell]
            repeats_values = any(repeats) and all(repeats[1:]) and line != start.above[0][0]
            if not repeats_values:
                return _sheet(path, _trimmed(cells), rows)
        rows.insert(0, (line, cells))
    return _sheet(path, None, rows)


def of_records(path: Path, records: Records) -> Sheet:
    """Return JSON objects as a table, with a column for each key."""
    keys: dict[str, bool] = {}  # whether each ever holds a list
    for _, record in records:
        for key, value in record.items():
            keys[key] = keys.get(key, False) or isinstance(value, list)
    if len(keys) > MAX_COLUMNS:
        raise ResnetkitError(
            f"{path} has {len(keys):,} different keys; the limit is {MAX_COLUMNS:,}."
        )
    rows = []
    for line, record in records:
        rows.append((line, [_json_cell(record.get(key), is_list) for key, is_list in keys.items()]))
    return Sheet(list(keys), rows)


def of_columns(columns: Mapping[str, Sequence[Any]]) -> Sheet:
    """Return columns of values, as a DataFrame or a Parquet file has, as a table of text."""
    rows = []
    for line, values in enumerate(zip(*columns.values(), strict=True)):
        rows.append((line, [as_text(value) for value in values]))
    return Sheet([heading.strip() for heading in columns], rows)


def as_text(value: Any) -> str:
    """Return a value of NumPy, pandas or Python as a CSV file would hold it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return json.dumps([text for text in map(as_text, value) if text], ensure_ascii=False)
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # one missing value turns a column of whole numbers into floats
    return str(value).strip()


def _json_cell(value: object, as_list: bool) -> str:
    if value is None or value == "":
        return ""
    if as_list and not isinstance(value, list):  # some writers give a lone label without its list
        value = [value]
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class _Start:
    """A file's rows that are not empty, around the first that a test accepts."""

    above: list[Row]
    row: Row
    below: Iterator[Row]


def _find_start(
    path: Path, accepts: RowTest, reporter: Reporter | None, most_rows: int | None
) -> _Start | None:
    """Try each separator or worksheet, and return the only one in which a row is accepted."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ResnetkitError(f"{path} is over the limit of {MAX_BYTES >> 20:,} MB for a table.")
    if path.suffix.lower() == ".xlsx":
        readings = _worksheets(path, most_rows)
    else:
        text = documents.read_text(path, reporter)
        readings = {f"separated by {mark!r}": _separated(text, mark) for mark in SEPARATORS}

    starts = {}
    for description, rows in readings.items():
        filled, above = _filled(rows), list[Row]()
        with contextlib.suppress(csv.Error):  # quoted cells do not parse under the wrong separator
            for row in itertools.islice(filled, HEADER_WITHIN):
                if accepts(row[1]):
                    starts[description] = _Start(above, row, filled)
                    break
                above.append(row)
    if len(starts) > 1:
        raise ResnetkitError(
            f"{path} can be read in more than one way: {listing(starts)}. "
            "Keep one table in the file."
        )
    return next(iter(starts.values()), None)


def _separated(text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        yield reader.line_num, cells


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    for line, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield line, stripped


def _trimmed(cells: list[str]) -> list[str]:
    """Return a row that is not empty, without the empty cells at its end."""
    end = len(cells)
    while not cells[end - 1]:
        end -= 1
    return cells[:end]


def _collected(path: Path, rows: Iterator[Row], most_rows: int | None) -> list[Row]:
    collected: list[Row] = []
    try:
        collected.extend(itertools.islice(rows, most_rows))
    except csv.Error as error:
        line = collected[-1][0] if collected else 1
        raise ResnetkitError(
            f"{path} has a stray quote after line {line} ({error}). Remove or close it."
        ) from error
    return collected


def _sheet(path: Path, header: list[str] | None, rows: list[Row]) -> Sheet:
    if header is None:
        header = [""] * max(len(_trimmed(cells)) for _, cells in rows)
    width, table_rows = len(header), []
    for line, cells in rows:
        if any(cells[width:]):
            raise ResnetkitError(
                f"{path}, line {line}: there are more cells than the header has columns. "
                "Put quotes around a cell that contains the separator."
            )
        cells = cells[:width] + [""] * (width - len(cells))
        if cells != header:  # files that were joined end to end repeat it
            table_rows.append((line, cells))
    return Sheet(header, table_rows)


def _worksheets(path: Path, most_rows: int | None) -> dict[str, Iterator[Row]]:
    """Return the rows of each sheet of an xlsx file, as the text that a spreadsheet shows."""
    import openpyxl  # slow to import, and most data has no workbook

    worksheets = {}
    try:
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some writers record too small a range
                rows = [list(map(_shown, row)) for row in itertools.islice(sheet.rows, most_rows)]
                if most_rows is None:  # merged ranges come last in the file
                    _fill_merged_cells(sheet, rows)
                worksheets[sheet.title] = list(enumerate(rows, 1))
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        message = f"{path} is not a readable xlsx file ({error}). Save it again."
        raise ResnetkitError(message) from error
    return {f"sheet {title}": iter(rows) for title, rows in _join_splits(worksheets).items()}


def _join_splits(worksheets: dict[str, list[Row]]) -> dict[str, list[Row]]:
    """Make one sheet, with a column of splits, of sheets named after splits that share a header."""
    splits = vocabulary.splits_mentioned(worksheets)
    tables = {title: list(_filled(worksheets[title])) for title in splits}
    if len(splits) < 2 or len(set(splits.values())) < len(splits) or not all(tables.values()):
        return worksheets
    header, *other_headers = (rows[0][1] for rows in tables.values())
    if any(other != header for other in other_headers) or "split" in map(str.lower, header):
        return worksheets
    joined = [(1, ["split", *header])]
    for title, rows in tables.items():
        joined += [(line, [splits[title], *cells]) for line, cells in rows[1:]]
    others = {title: rows for title, rows in worksheets.items() if title not in splits}
    return others | {" and ".join(splits): joined}


def _fill_merged_cells(sheet: Any, rows: list[list[str]]) -> None:
    """Repeat a cell that is merged down several rows, as pandas writes a repeated label."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # a streamed sheet does not list its merged ranges
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, top, _, bottom = range_boundaries(element.attrib["ref"])
                if top <= len(rows) and column <= len(rows[top - 1]):
                    for row in rows[top:bottom]:
                        row.extend([""] * (column - len(row)))
                        row[column - 1] = rows[top - 1][column - 1]
            element.clear()


def _shown(cell: Any) -> str:
    """Return the text that a spreadsheet shows: 7 under the format `000` is `007`."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        is_padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
