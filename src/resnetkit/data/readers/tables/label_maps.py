"""Files that name the classes of a table whose labels are numbers."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.readers.labelled import Labelled
from resnetkit.data.readers.names import parts, split_of
from resnetkit.data.readers.text import read_text

NAME = re.compile(
    r"(?!.*submission).*(map|label|class|categor|name|synset).*\.(json|csv|tsv|txt)", re.IGNORECASE
)
NUMBER = re.compile(r"\d{1,9}")
NUMBER_FIRST = re.compile(r'"?(\d{1,9})"?\s*[,;:\t ]\s*"?(.*?)"?')
NUMBER_LAST = re.compile(r'"?(.*?)"?\s*[,;:\t]\s*"?(\d{1,9})"?')
MAX_BYTES = 10**7


def find(
    folders: Iterable[Path],
    tables: set[Path],
    labels: set[str],
    request: Request,
    problems: list[Problem],
) -> dict[str, str]:
    """The name of each of `labels`, or nothing if they are not numbers or no file in `folders` names them all."""
    if not labels or not all(map(NUMBER.fullmatch, labels)):
        return {}
    numbers = set(map(int, labels))
    maps = {}
    for path in (
        folder / name for folder in folders for name in entries(folder)[1] if NAME.fullmatch(name)
    ):
        if path in tables or not (names := read(path, numbers)):
            continue
        if unnamed := sorted(numbers - set(names)):
            problems.append(
                Problem(
                    "ignored", path.name, f"it has no name for the class numbers {listing(unnamed)}"
                )
            )
        else:
            maps[path] = {label: names[int(label)] for label in labels}
    if not maps:
        return {}
    file, found = next(iter(maps.items()))
    if any(other != found for other in maps.values()):
        detail = f"{listing(path.name for path in maps)} name the classes differently, so numbers are kept"
        problems.append(Problem("ignored", file.name, detail))
        return {}
    request.used_files.update(maps)
    request.reporter.note(f"Class names come from {file.name}.")
    return found


def named_by_folders(rows: list[Labelled]) -> list[Labelled]:
    """In lists such as `cat/1.jpg 0`, each class number belongs to one folder, whose name is the class's."""
    pairs = {
        (label, tidy(Path(row.name).parent.name))
        for row in rows
        if row.found
        for label in row.labels
    }
    names = dict(pairs)
    one_to_one = len(pairs) == len(names) == len(set(names.values())) > 1
    if (
        not one_to_one
        or not all(map(NUMBER.fullmatch, names))
        or parts(set(names.values()))
        or "" in names.values()
    ):
        return rows
    return [replace(row, labels=[names.get(label, label) for label in row.labels]) for row in rows]


def read(path: Path, used: set[int]) -> dict[int, str]:
    """Empty unless the file gives different names to different numbers. `used` shows where a plain list starts."""
    with contextlib.suppress(ResnetkitError, OSError, ValueError, RecursionError):
        if not split_of(path.name) and path.stat().st_size <= MAX_BYTES:
            text = read_text(path)
            pairs = (
                _in_json(json.loads(text), used)
                if path.suffix.lower() == ".json"
                else _in_lines(text, used)
            )
            names = {int(number): tidy(name) for number, name in pairs}
            distinct = len(set(names.values())) == len(pairs)
            if distinct and all(
                name and not is_image(name) and not name.isdecimal() for name in names.values()
            ):
                return names
    return {}


def _in_json(content: object, used: set[int]) -> list[tuple[str, str]]:
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return _counted(content, used)
    if isinstance(content, dict) and all(
        isinstance(value, str | int) for value in content.values()
    ):
        pairs = [(str(key), str(value)) for key, value in content.items()]
        return (
            pairs
            if all(NUMBER.fullmatch(key) for key, _ in pairs)
            else [(value, key) for key, value in pairs]
        )
    return []


def _in_lines(text: str, used: set[int]) -> list[tuple[str, str]]:
    lines = [line for line in (line.strip(" \t,;") for line in text.splitlines()) if line]
    for pattern, number, name in ((NUMBER_FIRST, 1, 2), (NUMBER_LAST, 2, 1)):
        matches = [pattern.fullmatch(line) for line in lines]
        if len(lines) > 1 and all(matches[1:]):  # the first line may be a header
            pairs = [(match[number], match[name]) for match in matches if match]
            columns = max(len(re.findall("[,;\t]", line)) for line in lines[:1]) + 1
            return pairs if matches[0] or columns <= 2 else []
    return [] if any(re.search("[;\t]", line) for line in lines) else _counted(lines, used)


def _counted(names: list[str], used: set[int]) -> list[tuple[str, str]]:
    """A plain list may count from 0 or from 1, so it is used only if the labels reach both of its ends."""
    if used and min(used) in (0, 1) and max(used) - min(used) + 1 == len(names):
        return [(str(number), name) for number, name in enumerate(names, min(used))]
    return []
