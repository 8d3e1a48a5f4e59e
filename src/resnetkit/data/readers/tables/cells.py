"""The labels in a table's one label column, where a cell may hold several."""

import json
import re
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.tables import headings

ITEM = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\d+\b"""
LIST = re.compile(rf"\[ *(?:(?:{ITEM}),? *)*\]")  # as JSON, pandas and NumPy write one
RECORD = re.compile(
    r"""\[?\s*\{\s*["'].*["']\s*:"""
)  # an object, or a list of them, as JSON and Python write it
WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+)?")
SPREADSHEET_ERROR = re.compile(
    r"#(N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|FIELD)!|NAME\?|GETTING_DATA)|Err:\d{3}"
)


def labels(
    path: Path, heading: str, cells: list[str], request: Request, problems: list[Problem]
) -> list[list[str]]:
    if record := next((cell for cell in cells if RECORD.match(cell[:200])), None):
        raise ResnetkitError(
            f"{path}: '{heading}' holds records ({record[:60]}), and not the names of classes. If they are boxes, "
            "convert them to COCO, YOLO or PASCAL VOC. Otherwise give each image's class as plain text."
        )
    cells = [unescaped(cell) for cell in cells]
    cells = _one_spelling_of_numbers(_without_errors(path, cells, problems))
    separator, names = request.label_separator, set(cells) - {""}
    if all(map(LIST.fullmatch, names)):
        parts = [list(map(_item, re.findall(ITEM, cell))) for cell in cells]
    elif separator and any(separator in name for name in names):
        parts = [cell.split(separator) for cell in cells]
    elif request.wanted != LabelKind.ONE_CLASS and _are_lists_of_words(heading, names):
        request.reporter.note(
            f"Spaces in '{heading}' separate labels. If each cell is one, pass --task classify."
        )
        parts = [cell.split() for cell in cells]
    else:
        parts = [[cell] for cell in cells]
        if request.wanted != LabelKind.ONE_CLASS:
            _refuse_joined(path, names, problems)
    return [[tidy(part) for part in row if part.strip()] for row in parts]


def unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _without_errors(path: Path, cells: list[str], problems: list[Problem]) -> list[str]:
    """A formula that failed, such as a lookup that found nothing, gives no label."""
    if errors := set(filter(SPREADSHEET_ERROR.fullmatch, set(cells))):
        detail = f"a spreadsheet's error ({listing(sorted(errors))}) stands in place of some labels, and is no class"
        problems.append(Problem("unlabelled", path.name, detail))
    return ["" if cell in errors else cell for cell in cells]


def _one_spelling_of_numbers(cells: list[str]) -> list[str]:
    """pandas writes 1 as 1.0 in a table that has an empty cell, so that two tables can spell one class in two ways."""
    names = set(cells) - {""}
    plain = {name: match[1] for name in names if (match := WHOLE_NUMBER.fullmatch(name))}
    return (
        [plain.get(cell, cell) for cell in cells]
        if len(set(plain.values())) < len(plain) == len(names)
        else cells
    )


def _item(item: str) -> str:
    try:
        return (
            str(json.loads(item))
            if item.startswith('"')
            else item
            if item.isdigit()
            else item[1:-1]
        )
    except ValueError:  # a backslash that is not one of JSON's escapes
        return item[1:-1]


def _are_lists_of_words(heading: str, names: set[str]) -> bool:
    """Kaggle's way to give several labels: class numbers, or under a plural heading words that also stand alone."""
    words = {word for name in names for word in name.split()}
    joined = [name.split() for name in names if " " in name]
    if not joined or any(re.search("[|;,]", word) for word in words):
        return False
    lengths = [len(name.split()) for name in names]
    if all(map(str.isdecimal, words)):
        return len(set(lengths)) > 1
    if (
        headings.key(heading) == "tags"
        and len(set(lengths)) > 1
        and sum(lengths) > 1.5 * len(words)
    ):
        return True  # the same few words keep coming back
    stand_alone = any(word in names for pieces in joined for word in pieces)
    return (
        headings.key(heading) in headings.PLURAL_LABEL and stand_alone and len(words) < len(names)
    )


def _refuse_joined(path: Path, names: set[str], problems: list[Problem]) -> None:
    """`dress;red` beside `dress` is probably two labels, and `sea lion` beside `lion` is probably one."""
    for separator in "|;, ":
        parts = {name: [part.strip() for part in name.split(separator)] for name in sorted(names)}
        combinations = len({part for pieces in parts.values() for part in pieces}) < len(names)
        advice = f"If it is several labels, pass --label-separator '{separator}'"
        for name, pieces in parts.items():
            known = [piece in names for piece in pieces]
            if len(pieces) > 1 and (
                all(known) or (any(known) and (separator != " " or combinations))
            ):
                raise ResnetkitError(
                    f"{path} has the label '{name}'. {advice}; if it is one, pass --task classify."
                )
            if len(pieces) > 1 and (separator in "|;" or any(known)):
                problems.append(Problem("similar-classes", name, f"taken as one class. {advice}"))
