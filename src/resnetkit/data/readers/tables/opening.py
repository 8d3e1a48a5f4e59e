"""From one file to a table of whole-image labels, if it is one."""

import re
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.decode import SUFFIXES as IMAGE_SUFFIXES
from resnetkit.data.readers import predictions, sheets
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.tables import columns, exports, headings, records
from resnetkit.data.readers.tables.locating import Locator
from resnetkit.data.readers.tables.rows import ROBOFLOW_TABLE, Table
from resnetkit.data.readers.text import read_text

SUFFIXES = (*sheets.SUFFIXES, *records.SUFFIXES, ".txt", ".xml")
LAYOUTS = {ROBOFLOW_TABLE: "Roboflow classes"} | dict.fromkeys(
    ("metadata.csv", "metadata.jsonl"), "Hugging Face imagefolder"
)
# A line of a list, as Caffe and MMPreTrain use: a path, which may have spaces, or an id; then a label.
LISTED = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+) +(\S.*)", re.IGNORECASE
)


def open_table(path: Path, locator: Locator, request: Request) -> Table | None:
    """None if the file has no column of images, or describes boxes."""
    suffix, layout = path.suffix.lower(), LAYOUTS.get(path.name.lower(), "table")
    reporter, from_studio = request.reporter, False
    if suffix == ".xml":
        sheet, layout = exports.cvat(path), "CVAT tags"
    elif suffix in records.SUFFIXES:
        listed = records.load(path, reporter)
        from_studio = exports.is_studio_json(listed)
        sheet = exports.studio_json(path, listed) if from_studio else records.as_sheet(path, listed)
    else:
        sheet = sheets.read(path, headings.is_header, reporter) or _by_its_values(
            path, locator, reporter
        )
    if sheet is None or not sheet.header or headings.is_for_boxes(sheet, request.wanted):
        return None
    if "encodedpixels" in map(headings.key, sheet.header):
        raise ResnetkitError(
            f"{path} holds Kaggle's run-length masks, which are not read. Convert them to COCO."
        )
    is_predicted = predictions.has_their_columns(sheet.header)
    if from_studio or exports.is_studio_table(sheet):
        sheet, layout = exports.studio_table(sheet, locator, reporter), "Label Studio choices"
    elif exports.is_predictions(sheet):
        sheet, layout = exports.predictions(sheet), "table of predictions"
    column = columns.image_column(path, sheet, locator)
    return (
        None
        if column is None
        else Table(path, sheet, column, layout=layout, is_predicted=is_predicted)
    )


def _by_its_values(path: Path, locator: Locator, reporter: Reporter) -> Sheet | None:
    """A table whose headings are unknown, or that has none. Its rows are known by a cell that names an image."""

    def is_row(cells: list[str]) -> bool:
        return len(cells) > 1 and any(
            locator.could_name(cell) and " " not in cell.rpartition(".")[2] for cell in cells
        )

    sheet = _listed(path, reporter) if path.suffix.lower() == ".txt" else None
    sheet = sheet or sheets.read_without_header(path, is_row, reporter)
    if sheet is None or not any(is_row(cells) for _, cells in sheet.rows):
        return None
    if not any(sheet.header):
        sheet = _with_header(sheet, locator)
    if sheet and (column := columns.image_column(path, sheet, locator)) is not None:
        names = columns.values(sheet, column)
        rest = {(*cells[:column], *cells[column + 1 :]) for _, cells in sheet.rows}
        # Numbers with a different name each are a list of classes, even where some images are numbered too.
        return None if all(map(str.isdecimal, names)) and len(rest) == len(names) else sheet
    return None


def _listed(path: Path, reporter: Reporter) -> Sheet | None:
    rows = []
    for line, text in enumerate(read_text(path, reporter).splitlines(), 1):
        if (text := text.strip()) and not text.startswith("#"):
            if (
                is_image(text)
                or not (match := LISTED.fullmatch(text))
                or re.search("[,;\t]", match[1])
            ):
                return None
            rows.append((line, [match[1], match[2]]))
    if rows and headings.is_header(rows[0][1]):
        return Sheet(rows[0][1], rows[1:])
    return Sheet(["", ""], rows) if rows else None


def _with_header(sheet: Sheet, locator: Locator) -> Sheet | None:
    """With no header, only an image, a label and perhaps a split can be told apart."""
    cells = [columns.values(sheet, index) for index in range(len(sheet.header))]
    named = [len(set(filter(locator.could_name, set(own)))) for own in cells]
    header = [
        "split" if all(cell.lower() in SPLIT_NAMES for cell in own) else "label" for own in cells
    ]
    files = [index for index, own in enumerate(cells) if named[index] and all(map(is_image, own))]
    header[files[0] if files else named.index(max(named))] = "image"
    if sorted(header) not in (["image", "label"], ["image", "label", "split"]):
        return None
    labels = cells[header.index("label")]
    # Rows of coordinates, and a file that only numbers its images, have no labels.
    numbers_them = (
        len(labels) > 10 and len(set(labels)) == len(labels) and all(map(str.isdecimal, labels))
    )
    return (
        None
        if numbers_them or any(map(headings.has_coordinates, labels))
        else Sheet(header, sheet.rows)
    )
