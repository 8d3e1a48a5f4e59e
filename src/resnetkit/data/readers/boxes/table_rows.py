"""From the rows of a table to boxes."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import columns, conventions, documents, shapes, table_cells
from resnetkit.data.readers.boxes.conventions import Convention, Numbers
from resnetkit.data.readers.boxes.listing import UNNAMED_CLASS, Box, LabelledImage, Listing
from resnetkit.data.readers.boxes.table_roles import Table
from resnetkit.data.readers.sheets import Row


@dataclass(frozen=True)
class ImageRows:
    image: str
    split: str | None
    rows: list[Row]


@dataclass(frozen=True)
class _Written:
    label: str
    numbers: Numbers
    crowd: bool
    difficult: bool


def add_images(
    found: Listing,
    tables: list[tuple[Table, list[ImageRows]]],
    names: dict[str, str],
    reporter: Reporter,
) -> None:
    parsed = [
        (table, one, boxes)
        for table, images in tables
        for one, boxes in _parsed(found, table, images)
    ]
    labels = {box.label for _, _, boxes in parsed for box in boxes}
    names = (
        names if labels <= names.keys() else {}
    )  # so that a list of names is not applied to labels that are names
    for table, _ in tables:
        own = [(one, boxes) for other, one, boxes in parsed if other is table]
        numbers = [box.numbers for _, boxes in own for box in boxes]
        # A small split may not show its convention, so it is judged with the tables that have the same header.
        alike = [
            box.numbers
            for other, _, boxes in parsed
            if other.sheet.header == table.sheet.header
            for box in boxes
        ]
        convention, shares = (
            _convention(found, table, alike, reporter),
            conventions.are_shares(numbers),
        )
        _note_percent(found, table, numbers, reporter)
        unit = _degrees_per_unit(table, convention, [box.degrees for box in alike])
        for one, written in own:
            with found.reading(table.name, one.image):
                stated = written[0].numbers.stated_size if written else (None, None)
                # A rotation needs pixels, since the two sides of an image differ.
                scale = found.size(one.image, stated) * 4 if shares and unit else (1,) * 8
                if shares and any(
                    max(box.numbers.values) > conventions.MAX_SHARE for box in written
                ):
                    raise UnusableLabels(
                        "its boxes are in pixels, and those of the other images are shares"
                    )
                boxes = [_box(box, names, convention, unit, scale) for box in written]
                size = (stated[0] or 0, stated[1] or 0)
                found.entries.append(
                    LabelledImage(
                        one.image, table.name, one.split, boxes, size, shares and not unit
                    )
                )
        if unread := table.unread_headings():
            found.unused(table.name, f"the columns {listing(unread, 12)}")
        if table.label is None:
            found.unnamed(
                table.name,
                f"it has no column named 'label', so every box is of the class '{UNNAMED_CLASS}'",
            )


def _parsed(
    found: Listing, table: Table, images: list[ImageRows]
) -> Iterable[tuple[ImageRows, list[_Written]]]:
    filled = (
        cells
        for one in images
        for _, cells in one.rows
        if not table_cells.is_blank(cells, table.box)
    )
    with_boxes = {cells[table.label] for cells in filled if table.label is not None}
    for one in images:
        if table.error is not None and (error := one.rows[0][1][table.error]):
            found.report(
                "unlabelled", one.image, f"{table.name} has an error in place of its boxes: {error}"
            )
            continue
        with found.reading(table.name, one.image):
            boxes = []
            for line, cells in one.rows:
                try:
                    boxes += _row(found, table, one.image, cells, with_boxes)
                except UnusableLabels as fault:
                    raise UnusableLabels(f"line {line}: {fault}") from None
            yield one, boxes


def _row(
    found: Listing, table: Table, image: str, cells: list[str], with_boxes: set[str]
) -> list[_Written]:
    def cell(at: int | None) -> str:
        return "" if at is None else cells[at]

    label = UNNAMED_CLASS if table.label is None else cells[table.label]
    if table_cells.is_blank(cells, table.box):  # the usual way to list an image with no objects
        if label not in ("", "[]") and label in with_boxes:
            raise UnusableLabels(f"a '{label}' has no coordinates")
        if label not in ("", "[]") and table.label is not None:
            found.unused(table.name, f"the label '{label}', whose rows have no box")
        return []
    boxes = table_cells.boxes(cells, table.box)
    width, height = [documents.number(cells[at] or "0") for at in table.image_size] or (0, 0)
    if (
        len(boxes[0]) == 4
        and math.dist((width, height), (boxes[0][2] - boxes[0][0], boxes[0][3] - boxes[0][1])) < 1.5
    ):
        width = height = 0  # these columns repeat the size of the box, and do not give the image's
    elif (width, height) == tuple(boxes[0][2:]):
        width = height = 0
    boxes = [[value / 100 for value in box] for box in boxes] if table.in_percent else boxes
    angle = documents.number(cell(table.angle) or "0")
    area = float(cell(table.area)) if re.fullmatch(columns.NUMBER, cell(table.area)) else None
    crowd = documents.truth(
        re.sub("^-1$", "", cell(table.crowd)), "the crowd flag"
    )  # Open Images has -1 for unknown
    difficult = documents.truth(cell(table.difficult), "the difficult flag")
    return [
        _Written(own, Numbers(image, values, (width, height), angle, area), crowd, difficult)
        for own, values in zip(table_cells.labels(label, len(boxes)), boxes, strict=True)
    ]


def _convention(
    found: Listing, table: Table, numbers: list[Numbers], reporter: Reporter
) -> Convention:
    allowed, headings = (
        table.box.conventions,
        listing(table.sheet.header[at] for at in table.box.positions),
    )
    if len(allowed) == 1 or not numbers:
        return allowed[0]
    fitting = conventions.plausible(found, [replace(box, degrees=0) for box in numbers], allowed)
    if all(
        "width" in cells[at]
        for _, cells in table.sheet.rows
        for at in table.box.positions
        if len(cells[at]) > 2
    ):
        fitting = [one for one in fitting if one is not Convention.XYXY]
    if len(fitting) > 1 and not conventions.are_shares(
        numbers
    ):  # tools write centres as shares, hardly ever as pixels
        fitting = [one for one in fitting if one is not Convention.CXCYWH]
    if len(fitting) != 1:
        remedy = (
            "Rename the column bbox_xywh, bbox_xyxy or bbox_cxcywh."
            if len(table.box.positions) == 1
            else "Rename the first two xmin and ymin, or x_center and y_center."
        )
        raise conventions.undecided(f"In {table.path}, the boxes under {headings}", fitting, remedy)
    reporter.note(f"The boxes under {headings} are read as {fitting[0].value}.")
    return fitting[0]


def _note_percent(found: Listing, table: Table, numbers: list[Numbers], reporter: Reporter) -> None:
    headings = listing(table.sheet.header[at] for at in table.box.positions)
    if table.in_percent:
        reporter.note(f"The numbers under {headings} are read as percentages of the image's sides.")
    elif conventions.could_be_percent(found, numbers):
        reporter.note(
            f"The numbers under {headings} are read as pixels, though none is over 100 and the images are much "
            "larger. If they are percentages, end each of those headings with _pct."
        )


def _degrees_per_unit(table: Table, convention: Convention, angles: list[float]) -> float:
    """Zero if no box is rotated."""
    if (
        table.angle is None
        or not any(angles)
        or len(table.box.positions) == len(columns.QUADRILATERAL)
    ):
        return 0
    heading = table.sheet.header[table.angle]
    if convention is Convention.XYWH:
        raise ResnetkitError(
            f"{table.path} has the column '{heading}', and its boxes could turn about their centres or their corners. "
            "Give each by x_center, y_center, width and height."
        )
    if "rad" in heading.lower():
        return math.degrees(1)
    if "deg" not in heading.lower() and conventions.degrees_per_unit(angles) != 1:
        raise ResnetkitError(
            f"In {table.path}, '{heading}' could be degrees or radians. Rename it angle_deg or angle_rad."
        )
    return 1


def _box(
    written: _Written,
    names: dict[str, str],
    convention: Convention,
    unit: float,
    scale: tuple[int, ...],
) -> Box:
    label = names.get(written.label, written.label)
    values = [value * side for value, side in zip(written.numbers.values, scale, strict=False)]
    if len(values) == len(columns.QUADRILATERAL):
        box = shapes.quadrilateral(label, values)
    else:
        box = shapes.rectangle(label, convention.corners(values), written.numbers.degrees * unit)
    return replace(box, crowd=written.crowd, difficult=written.difficult)
