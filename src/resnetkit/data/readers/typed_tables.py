"""Tables whose cells are values rather than text, as in Parquet and DataFrames, read by the rules for a CSV file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from resnetkit.data.dataset import Dataset
from resnetkit.data.readers import sheets, tables
from resnetkit.data.readers.boxes import assembly
from resnetkit.data.readers.boxes import tables as box_tables
from resnetkit.data.readers.boxes.columns import lists_boxes
from resnetkit.data.readers.claims import Request
from resnetkit.data.sources.protocol import ImageSource


def read(
    origin: Path,
    columns: Mapping[str, Sequence[Any]],
    request: Request,
    source: ImageSource | None = None,
) -> Dataset:
    """With a `source`, the column `path` has its names. Without, paths start from the folder that `origin` is in."""
    rows = [
        (line, [as_text(cell) for cell in row])
        for line, row in enumerate(zip(*columns.values(), strict=True))
    ]
    sheet = sheets.Sheet([name.strip() for name in columns], rows)
    if source is None and lists_boxes(sheet):
        return assembly.to_dataset(
            box_tables.from_sheets(origin.parent, {origin.name: sheet}, request), request
        )
    return tables.from_rows(origin, sheet, request, source)


def as_text(cell: Any) -> str:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple | set | frozenset):
        return json.dumps([text for text in map(as_text, cell) if text], ensure_ascii=False)
    if (
        cell is None
        or type(cell).__name__ in ("NAType", "NaTType")
        or (isinstance(cell, float) and cell != cell)
    ):
        return ""
    # One missing value turns a pandas column of whole numbers into floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
