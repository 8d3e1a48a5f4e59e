"""Files that say what class numbers stand for: `classes.txt`, `label_map.json` and the like."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline.records import Inventory, Label
from resnetkit.data.tree import folder_of, is_image

# Lists with a name on each line, which count from 0.
LIST_ENDINGS = ("classes.txt", "classnames.txt", ".names", "darknet.labels")
MAP_NAME = re.compile(
    r"(?!.*submission).*(map|label|class|categor|name|synset).*\.(json|csv|tsv|txt)", re.IGNORECASE
)
CLASS_NUMBER = re.compile(r"\d{1,9}")
NUMBER_FIRST = re.compile(r'"?(?P<number>\d{1,9})(\.0)?"?\s*[,;:\t ]\s*"?(?P<name>.*?)"?')
NUMBER_LAST = re.compile(r'"?(?P<name>.*?)"?\s*[,;:\t]\s*"?(?P<number>\d{1,9})(\.0)?"?')
MAX_BYTES = 10**7
MOST_HEADING_LINES = 4  # a header, and titles above it


def nearest_list(inventory: Inventory, label_files: Iterable[str]) -> dict[Label, str] | None:
    """Return the names in the list that lies beside the label files or in a folder above them."""
    prefixes = {""}
    for prefix in {folder_of(name) for name in label_files}:
        while prefix and inventory.tree.has_folder(prefix):
            prefixes.add(prefix)
            prefix = folder_of(prefix.rstrip("/"))
    files = []
    for prefix in sorted(prefixes):
        files += [prefix + name for name in inventory.tree.files(prefix, *LIST_ENDINGS)]
    lists = [by_line(inventory.text(name)) for name in files]
    if any(other != lists[0] for other in lists):
        raise ResnetkitError(
            f"In {inventory.root}, the lists of classes in {listing(files)} differ. "
            "Keep the right one."
        )
    return lists[0] if lists else None


def by_line(text: str) -> dict[Label, str]:
    """Return the names in a list by their lines. An empty line between names keeps its number."""
    lines = [line.strip() for line in text.strip().splitlines()]
    if not any(lines[1::2]):  # saved twice over with Windows' line ends, which doubles them
        lines = lines[::2]
    return {number: name for number, name in enumerate(lines) if name}


def label_map(inventory: Inventory, labels: set[str]) -> dict[str, str]:
    """Return names for a table's labels, if they are numbers and one file names them all."""
    if not labels or not all(map(CLASS_NUMBER.fullmatch, labels)):
        return {}
    numbers = {int(label) for label in labels}
    tables = {item.origin for item in inventory.items}
    maps = {}
    for prefix in dict.fromkeys(["", *sorted(map(folder_of, tables))]):
        for name in inventory.tree.files(prefix):
            file = prefix + name
            names = {} if file in tables else read_map(inventory.root / file, numbers)
            unnamed = sorted(numbers - names.keys())
            if names and unnamed:
                detail = f"it has no name for the class numbers {listing(unnamed)}"
                inventory.report("ignored", file, detail)
            elif names:
                maps[file] = {label: names[int(label)] for label in labels}
    if not maps:
        return {}
    first_file, first_map = next(iter(maps.items()))
    if any(other != first_map for other in maps.values()):
        detail = f"{listing(maps)} name the classes differently, so numbers are kept"
        inventory.report("ignored", first_file, detail)
        return {}
    inventory.used_files.update(maps)
    inventory.notes.note(f"Class names come from {first_file}.")
    return first_map


def names_these_numbers(path: Path, classes: Collection[str]) -> bool:
    return bool(classes) and set(classes) <= set(map(str, read_map(path, set())))


def read_map(path: Path, used: set[int], may_repeat: bool = False) -> dict[int, str]:
    """Return a file's names by number, or nothing if it is not such a file.

    `used` has the numbers that the labels use, which show where a plain list starts. With
    `may_repeat`, several numbers can have one name.
    """
    if not MAP_NAME.fullmatch(path.name) or vocabulary.split_mentioned(path.name):
        return {}
    try:
        if path.stat().st_size > MAX_BYTES:
            return {}
        if path.suffix.lower() == ".json":
            pairs = _pairs_in_json(documents.load_json(path), used)
        else:
            pairs = _pairs_in_lines(documents.read_lines(path), used)
        names = {int(number): tidy(name) for number, name in pairs}
    except (ResnetkitError, UnusableLabels, OSError, ValueError):
        return {}
    are_distinct = len(names if may_repeat else set(names.values())) == len(pairs)
    are_names = all(name and not is_image(name) and not name.isdecimal() for name in names.values())
    return names if are_distinct and are_names else {}


def _pairs_in_json(content: object, used: set[int]) -> list[tuple[str, str]]:
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return _numbered(content, used)
    if not isinstance(content, dict):
        return []
    if not all(isinstance(value, str | int) for value in content.values()):
        return []
    if all(map(CLASS_NUMBER.fullmatch, content)):
        return [(number, str(name)) for number, name in content.items()]
    return [(str(number), name) for name, number in content.items()]


def _pairs_in_lines(lines: list[str], used: set[int]) -> list[tuple[str, str]]:
    lines = list(filter(None, (line.strip(" \t,;") for line in lines)))
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        first = next((row for row, match in enumerate(matches) if match), len(lines))
        is_table = len(lines) > first + 1 and re.search("[,;\t]", lines[-1])
        is_headed = first <= (MOST_HEADING_LINES if is_table else 1)
        if len(lines) > 1 and is_headed and all(matches[max(1, first) :]):
            header_has_more_columns = first and len(re.split("[,;\t]", lines[first - 1])) > 2
            if header_has_more_columns:
                return []
            return [(match["number"], match["name"]) for match in matches if match]
    return [] if any(re.search("[;\t]", line) for line in lines) else _numbered(lines, used)


def _numbered(names: list[str], used: set[int]) -> list[tuple[str, str]]:
    """Number a plain list. It may count from 0 or from 1, so the labels must reach both ends."""
    if not used or min(used) not in (0, 1) or max(used) - min(used) + 1 != len(names):
        return []
    return [(str(number), name) for number, name in enumerate(names, min(used))]
