"""The numbers and labels in the cells of a table of boxes. One cell may hold a whole box, or a list of them."""

import re

from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import columns, documents
from resnetkit.data.readers.boxes.columns import NUMBER, BoxColumns
from resnetkit.data.readers.boxes.conventions import MAX_SHARE
from resnetkit.data.readers.sheets import Sheet

BLANKS = ("", "[]", "nan", "na", "n/a", "none", "null", "no_box")
INNERMOST_BRACKETS = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
NAMED_NUMBER = re.compile(rf"""["'](\w+)["']\s*:\s*({NUMBER})""")
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")


def is_blank(cells: list[str], box: BoxColumns) -> bool:
    return all(cells[at].lower() in BLANKS for at in box.positions)


def are_within_100(sheet: Sheet, box: BoxColumns) -> bool:
    """Whether the table's coordinates could be percentages: they are not shares, and none is much over 100."""
    written = (cells[at].replace(",", ".") for _, cells in sheet.rows for at in box.positions)
    return (
        MAX_SHARE
        < max((float(cell) for cell in written if re.fullmatch(NUMBER, cell)), default=0)
        <= 101
    )


def boxes(cells: list[str], box: BoxColumns) -> list[list[float]]:
    """The numbers of each box in a row."""
    if len(box.positions) > 1:
        return [[documents.number(cells[at]) for at in box.positions]]
    cell = re.sub(
        r"np\.\w+\(([^()]*)\)", r"\1", cells[box.positions[0]]
    )  # NumPy 2 prints np.float64(1.5)
    return [_numbers(group) for group in INNERMOST_BRACKETS.findall(cell) or [cell]]


def labels(cell: str, count: int) -> list[str]:
    """A label for each of a row's boxes."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return [cell] * count
    found = ["".join(groups) for groups in LIST_ITEM.findall(cell)]
    if len(found) != count:
        raise UnusableLabels(f"the row has {count} boxes and {len(found)} labels")
    return found


def _numbers(text: str) -> list[float]:
    if named := dict(NAMED_NUMBER.findall(text)):
        if list(map(columns.key, named)) not in (
            ["x", "y", "width", "height"],
            ["x", "y", "w", "h"],
        ):
            raise UnusableLabels(
                "a box with named numbers must have x, y, width and height, and no others"
            )
        return list(map(float, named.values()))
    values = [documents.number(word) for word in re.split(r"[\s,;]+", text.strip()) if word]
    if len(values) != 4:
        raise UnusableLabels(f"a box has {len(values)} numbers, and not 4")
    return values
