"""Tables of boxes that have no header. The kinds of cell in the first row show which tool wrote them."""

import re
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.boxes.columns import NUMBER
from resnetkit.data.readers.directories import is_image

# A row is spelt with `i` for an image, `n` for a number, `t` for other text and `-` for an empty cell.
HEADERS = {
    "innnn[tn]": "path,x1,y1,x2,y2,class",  # RetinaNet, and GTSDB
    "innnntnn": "path,x1,y1,x2,y2,class,image_width,image_height",  # SKU-110K
    "[tn]nnnninn": "class,xmin,ymin,width,height,path,image_width,image_height",  # makesense.ai
    "ti[tn]nn(--nn|n{6})": "split,path,class,xmin,ymin,,,xmax,ymax,,",  # Google's AutoML, with two corners or all four
    "-i[tn]nn(--nn|n{6})": ",path,class,xmin,ymin,,,xmax,ymax,,",
    "i[tn]nn--nn": "path,class,xmin,ymin,,,xmax,ymax,,",
}


def is_row(cells: list[str]) -> bool:
    """Whether the cells could be an image and a box. Numbers that are all 0 or 1 would be a table of classes."""
    kinds = _kinds(cells)
    numbers = {cell for cell, kind in zip(cells, kinds, strict=False) if kind == "n"}
    has_box = "nnnn" in kinds.replace("-", "") and len(kinds) <= 12
    return kinds.count("i") == 1 and has_box and not numbers <= {"0", "1", "-1", "0.0", "1.0"}


def header(path: Path, first_row: list[str]) -> list[str]:
    for pattern, headings in HEADERS.items():
        if re.fullmatch(pattern, _kinds(first_row)):
            return headings.split(",")[: len(first_row)]
    raise ResnetkitError(
        f"{path} looks like a table of boxes with no header. Add a first row that names its columns, in their order: "
        "image, label, and either xmin, ymin, xmax and ymax, or xmin, ymin, width and height."
    )


def _kinds(cells: list[str]) -> str:
    def kind(cell: str) -> str:
        return (
            "i"
            if is_image(cell)
            else "n"
            if re.fullmatch(NUMBER, cell.replace(",", "."))
            else "t"
            if cell
            else "-"
        )

    return "".join(map(kind, cells)).rstrip("-")
