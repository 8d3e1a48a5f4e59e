"""JSON and JSON Lines files as a header and rows."""

import json
import re
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.tables import headings
from resnetkit.data.readers.text import read_text

SUFFIXES = (".json", ".jsonl", ".ndjson")
# The start of a list of records, or of a mapping from file names. Other JSON, such as COCO's, is never parsed here.
START = re.compile(rb'\W*\[\s*\{|\W*\{\s*"[^"]*\.\w{3,4}"\s*:')
MAX_COLUMNS = 10_000

Records = list[tuple[int, dict[str, Any]]]  # each with its line, or its place in the list


def load(path: Path, reporter: Reporter) -> Records:
    """Empty if the file is JSON of another shape."""
    line = 0
    try:
        if path.suffix.lower() == ".json":
            with path.open("rb") as file:
                if not START.match(
                    file.read(1024).replace(b"\0", b"")
                ):  # UTF-16 has a zero byte in each letter
                    return []
            content = json.loads(read_text(path, reporter), parse_float=str)
            if isinstance(content, dict):
                content = _from_mapping(content)
            records = list(enumerate(content, 1))
        else:
            records = []
            for line, text in enumerate(read_text(path, reporter).split("\n"), 1):
                if text.strip():
                    records.append((line, json.loads(text, parse_float=str)))
    except (ValueError, RecursionError) as error:
        where = f"{path}, line {line}" if line else path
        raise ResnetkitError(
            f"{where}: this is not valid JSON ({error}). Correct it, or export it again."
        ) from error
    return records if all(isinstance(record, dict) for _, record in records) else []


def _from_mapping(content: dict[str, Any]) -> list[dict[str, Any]]:
    """File names map to labels, or to objects that hold them. Objects without a label describe something else."""
    rows = [
        (value if isinstance(value, dict) else {"label": value}) | {"image": name}
        for name, value in content.items()
        if is_image(name)
    ]
    return rows if any(headings.key(key) in headings.LABEL for row in rows for key in row) else []


def as_sheet(path: Path, records: Records) -> Sheet:
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) > MAX_COLUMNS:
        raise ResnetkitError(
            f"{path} has {len(header):,} different keys; the limit is {MAX_COLUMNS:,}."
        )
    # Some writers give one label as text and several as a list.
    lists = {
        key for _, record in records for key, value in record.items() if isinstance(value, list)
    }
    return Sheet(
        header,
        [(line, [_cell(row.get(key), key in lists) for key in header]) for line, row in records],
    )


def _cell(value: object, as_list: bool) -> str:
    if value is None or value == "":
        return ""
    if as_list and not isinstance(value, list):
        value = [value]
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
