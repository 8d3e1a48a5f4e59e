"""A file of unknown design as a header and rows."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.readers import sheets
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.tables import records
from resnetkit.data.readers.text import read_text

LISTS = (".csv", ".tsv", ".txt", ".lst")
KEY, VALUE = (
    " ",
    "",
)  # the columns of a JSON mapping have no headings, so blanks of different lengths stand for them


def as_sheet(path: Path, is_row: Callable[[list[str]], bool]) -> Sheet:
    """Empty if the file cannot be read. What is not a regular table is cut into words, with empty headings."""
    suffix = path.suffix.lower()
    with contextlib.suppress(ResnetkitError, OSError):
        if suffix in (*records.SUFFIXES, ".manifest"):
            return records.as_sheet(path, _in_mapping(path) or records.load(path, Reporter()))
        if suffix in (*LISTS, *sheets.SUFFIXES) and (
            sheet := sheets.read_without_header(path, is_row, Reporter())
        ):
            return sheet
    with contextlib.suppress(ResnetkitError):
        if suffix in LISTS:
            lines = [line.strip().strip('"') for line in read_text(path).splitlines()]
            rows = [
                [line] if is_image(line) else re.split(r"[\s,;|]+", line) for line in lines if line
            ]
            width = len(rows[len(rows) // 2]) if rows else 0
            return Sheet(
                [""] * width,
                [(line, (row + [""] * width)[:width]) for line, row in enumerate(rows, 1)],
            )
    return Sheet([], [])


def _in_mapping(path: Path) -> records.Records:
    """A row for each entry of a JSON object, or for each item if its entries are lists. Their keys are a column."""
    content = None
    if path.suffix.lower() == ".json":
        with contextlib.suppress(ValueError, RecursionError):
            content = json.loads(read_text(path))
    if (
        not isinstance(content, dict) or "categories" in content
    ):  # COCO's design is left to the readers of boxes
        return []
    rows: list[dict[str, Any]] = []
    for key, value in content.items():
        for item in value if isinstance(value, list) and not is_image(key) else [value]:
            if isinstance(item, list) and not is_image(
                key
            ):  # a row of its own, such as a path and a class
                item = {KEY * place: cell for place, cell in enumerate(item[:10], 2)}
            rows.append({KEY: key} | (item if isinstance(item, dict) else {VALUE: item}))
    return list(enumerate(rows, 1))
