"""The sheets of an xlsx file as rows of the text that a spreadsheet shows."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.names import split_of

Rows = list[tuple[int, list[str]]]


def worksheets(path: Path) -> dict[str, Iterator[tuple[int, list[str]]]]:
    import openpyxl

    try:
        with path.open("rb") as file:
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some writers record too small a range
                rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
                _fill_merged(sheet, rows)
                sheets[sheet.title] = list(enumerate(rows, 1))
            return {
                f"sheet {title}": iter(rows) for title, rows in _with_splits_joined(sheets).items()
            }
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise ResnetkitError(
            f"{path} is not a readable xlsx file ({error}). Save it again."
        ) from error


def _with_splits_joined(sheets: dict[str, Rows]) -> dict[str, Rows]:
    """Sheets named after splits that start with the same header become one sheet, with a column for the split."""
    own = {
        title: [row for row in rows if any(row[1])]
        for title, rows in sheets.items()
        if split_of(title)
    }
    headers = {tuple(rows[0][1]) if rows else () for rows in own.values()}
    if len(own) < 2 or len(headers) > 1 or len(set(map(split_of, own))) < len(own):
        return sheets
    if not (header := headers.pop()) or "split" in map(str.lower, header):
        return sheets
    joined = [(1, ["split", *header])]
    joined += [
        (line, [split_of(title) or "", *cells])
        for title, rows in own.items()
        for line, cells in rows[1:]
    ]
    return {title: rows for title, rows in sheets.items() if title not in own} | {
        " and ".join(own): joined
    }


def _fill_merged(sheet: Any, rows: list[list[str]]) -> None:
    """A cell that is merged down several rows, as pandas writes a repeated label, applies to each of them."""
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
    """The text that a spreadsheet shows: 7 under the format `000` is `007`."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        return str(int(value)).zfill(
            len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        )
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
