"""What the headings of a table's columns mean."""

import re

from resnetkit.data.dataset import LabelKind
from resnetkit.data.readers.boxes.columns import lists_boxes
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet

# Headings are compared without case, spaces or punctuation. A later group counts only if no earlier one is present.
IMAGE = (
    {"path", "filepath", "filepaths", "imagepath", "imgpath"},
    {
        "image",
        "images",
        "img",
        "file",
        "filename",
        "fname",
        "imagefile",
        "imagename",
        "photo",
        "picture",
    },
    {"imageid", "name"},
    {"id"},
)
PLURAL_LABEL = {"labels", "classes", "categories", "tags"}
LABEL = {"label", "labelname", "class", "classname", "category", "tag", "target", *PLURAL_LABEL}
# These name the label only where nothing else does.
LIKELY_LABEL = (
    {
        "species",
        "breed",
        "diagnosis",
        "dx",
        "disease",
        "choice",
        "groundtruth",
        "categoryname",
        "findinglabels",
    },
    {"classid", "labelid", "categoryid", "classidx", "classindex", "labelidx", "labelindex"},
)
SPLIT, LIKELY_SPLIT = {"split", "subset", "partition", "isvalid"}, {"set", "dataset"}
CAPTION = {"text", "caption", "captions", "prompt", "description", "additionalfeature"}
# Columns of boxes in forms that the readers of boxes may not know.
OTHER_BOXES = (
    {"xmin", "ymin"},
    {"xcenter", "ycenter"},
    {"predictionstring"},
    {"regionshapeattributes"},
)
# A cell that describes a shape, as JSON or as Python prints a dict.
SHAPE = re.compile(r"""["'](?:x|xmin|x1|bbox|points|coordinates|rle|box2d)["']\s*:""")
FOUR_NUMBERS = re.compile(r"[\[( ]*(?:-?[\d.]+[\])]*[\s,;]+[\[(]*){3}-?[\d.]+")
SAMPLED_ROWS = 1000


def key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def names_an_image(heading: str) -> bool:
    return any(key(heading) in group for group in IMAGE)


def is_header(cells: list[str]) -> bool:
    return (
        sum(map(bool, cells)) > 1
        and any(map(names_an_image, cells))
        and not any(map(is_image, cells))
    )


def is_row_number(heading: str) -> bool:
    """pandas writes its index with no heading, and calls that `Unnamed: 0` if the file is saved again."""
    return re.fullmatch(r"(unnamed\d+)?", key(heading)) is not None and not re.search(
        r"[^\w\s:]", heading
    )


def has_coordinates(cell: str) -> bool:
    return FOUR_NUMBERS.search(cell[:200]) is not None


def has_boxes(sheet: Sheet) -> bool:
    keys = {key(heading) for heading in sheet.header}
    if {
        "roix1",
        "classid",
    } <= keys:  # GTSRB has a row for each image, which also gives the margin around its sign
        return False
    if lists_boxes(sheet) or any(columns <= keys for columns in OTHER_BOXES):
        return True
    rows = [cells for _, cells in sheet.rows[:SAMPLED_ROWS]]
    named = [index for index, heading in enumerate(sheet.header) if "box" in key(heading)]
    return any(
        any(map(SHAPE.search, cells)) or any(has_coordinates(cells[at]) for at in named)
        for cells in rows
    )


def is_for_boxes(sheet: Sheet, wanted: LabelKind | None) -> bool:
    """A table with boxes gives labels of whole images only if those are asked for, and a column plainly holds them."""
    if not has_boxes(sheet):
        return False
    columns = [index for index, heading in enumerate(sheet.header) if key(heading) in LABEL]
    cells = [row[index] for _, row in sheet.rows[:SAMPLED_ROWS] for index in columns]
    return (
        wanted is None
        or not columns
        or any(SHAPE.search(cell) or has_coordinates(cell) for cell in cells)
    )
