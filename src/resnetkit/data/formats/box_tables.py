"""Tables with a row for each box, as TensorFlow, RetinaNet, Open Images and `predict` have."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from resnetkit.core.errors import ResnetkitError, as_typed, listing
from resnetkit.data import predicted
from resnetkit.data.formats import coordinates, label_files, tables
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.formats.tables import Table, TableOpener
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents, headings, sheets
from resnetkit.data.parsing.sheets import Row, Sheet
from resnetkit.data.pipeline import cells, shapes, splits
from resnetkit.data.pipeline.records import (
    UNNAMED_CLASS,
    Inventory,
    Item,
    Label,
    OpenConvention,
    Request,
)
from resnetkit.data.pipeline.shapes import Convention, Quadrilateral, Rectangle, Shape
from resnetkit.data.tree import Tree, file_name, normalised

LAYOUT = "table of boxes"
SUFFIXES = (*sheets.SUFFIXES, ".txt")

LABEL_ENDINGS = ("label", "labels", "class", "classname", "category")  # as in `Object Label`
IMAGE_SIZES = [
    *((f"{start}width", f"{start}height") for start in ("image", "img", "im", "original", "")),
    *(("imgw", "imgh"), ("imagew", "imageh")),
]
ANGLE = [
    name + unit
    for name in ("angle", "rotation", "theta")
    for unit in ("degrees", "deg", "radians", "rad", "")
]
IS_COUNTED = ("counts", "counted", "scored")  # 0 marks a region to ignore, as in VisDrone
PERCENT = re.compile(r"(%|pct|percent)\W*$", re.IGNORECASE)
STUDIO_REGION = {"x", "y", "width", "height", "originalwidth", "originalheight"}  # in percent

BLANKS = ("", "[]", "nan", "na", "n/a", "none", "null", "no_box")
INNERMOST_BRACKETS = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
NAMED_NUMBER = re.compile(rf"""["'](\w+)["']\s*:\s*({documents.NUMBER})""")
NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # NumPy 2 prints np.float64(1.5)


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    opener = TableOpener(tree, request, most_rows=tables.SAMPLED_ROWS)
    candidates = label_files.for_many_images(tree, *SUFFIXES)
    if request.options.box_columns and not tree.file:  # a file for each image is for `box_rows`
        candidates = label_files.not_named_after_images(tree, candidates)
    names = []
    for name in candidates:
        try:
            sheet = opener.sheet(name)
        except ResnetkitError:
            if name.lower().endswith(".txt") and not tree.file:  # most text files are no table
                continue
            raise
        if sheet and coordinates.lists_boxes(sheet):
            names.append(name)
    return FormatMatch(tree, names, True) if names else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True)
    opener = TableOpener(match.tree, request, inventory.notes)
    tables_with_splits = []
    for name, split in splits.of_label_files(inventory, match.files).items():
        sheet = opener.sheet(name) or Sheet([], [])
        tables_with_splits.append((open_table(opener, name, sheet), split))
        inventory.used_files.add(name)
    parse(inventory, tables_with_splits, request)
    inventory.class_names = _open_images_names(inventory)
    return inventory


FORMAT = Format(
    "box-table", LAYOUT, "a table with a row for each box", detect, read, has_columns=True
)


def open_table(opener: TableOpener, name: str, sheet: Sheet) -> Table:
    path, box = opener.tree.root / name, coordinates.box_columns(sheet.header)
    table = opener.table(name, sheet, skipped=box.positions if box else ())
    if table is None:
        raise ResnetkitError(
            f"{path} is a table of boxes, and no column of it names the images. "
            "Call that column 'image'."
        )
    return table


def parse(
    inventory: Inventory, tables_with_splits: list[tuple[Table, str | None]], request: Request
) -> None:
    """Add an item for each image. Tables with one header are judged together, since a small split
    may not show what its numbers mean.
    """
    inventory.paths_may_start_outside = True
    parsers: dict[tuple[str, ...], _RowParser] = {}
    for table, split in tables_with_splits:
        if tuple(table.header) not in parsers:
            parsers[tuple(table.header)] = _RowParser(inventory, table, request)
        parsers[tuple(table.header)].add(table, split)
    for parser in parsers.values():
        parser.settle_units()
        parser.share_ignored_regions()


class _RowParser:
    """Turns the rows of tables that share a header into items."""

    def __init__(self, inventory: Inventory, table: Table, request: Request) -> None:
        box = coordinates.box_columns(table.header)
        if box is None:
            raise ResnetkitError(
                f"{table.path} has only three of a box's four coordinates among "
                f"{listing(table.header, 12)}. Name all four, as in {coordinates.EXAMPLE_FLAG}."
            )
        self._inventory, self._table, self._box = inventory, table, box
        self._items: list[Item] = []
        self._taken = {table.image_column, table.split_column, *box.positions}
        self._label = self._label_column(request)
        self._refuse_repeated_headings()
        self._group = self._claim(headings.GROUP)
        self._angle = self._claim(ANGLE) if len(box.positions) <= 4 else None
        self._crowd = self._claim(headings.CROWD)
        self._is_counted = self._claim(IS_COUNTED)
        self._difficult = self._claim(headings.DIFFICULT)
        self._error = self._claim(["error"])  # `predict` fills it for an image it could not read
        self._area = self._claim(["area"])
        self._image_size = self._image_size_columns()

        self._in_percent = all(PERCENT.search(table.header[at]) for at in box.positions)
        if set(map(headings.key, table.header)) >= STUDIO_REGION and self._are_within_100():
            self._in_percent = True
            self._box = replace(box, conventions=(Convention.XYWH,))
        inventory.label_heading = "label" if self._label is None else table.header[self._label]

    def add(self, table: Table, split: str | None) -> None:
        by_image: dict[tuple[str, str | None], tuple[Item, list[Row]]] = {}
        for line, row in table.sheet.rows:
            if not row[table.image_column]:
                raise ResnetkitError(
                    f"{table.path}, line {line}: the row names no image. "
                    "Fill in its name on every row."
                )
            label = self._cell(row, self._label)
            if "\n" in label and not label.startswith("["):
                raise tables.stray_quote(table.path, line)
            item = table.item((line, row), split, self._group)
            item, rows = by_image.setdefault((normalised(item.image), item.split), (item, []))
            rows.append((line, row))

        rows_with_boxes = (row for _, row in table.sheet.rows if not self._is_blank(row))
        labels_with_boxes = {self._cell(row, self._label) for row in rows_with_boxes}
        for item, rows in by_image.values():
            self._items.append(self._inventory.add(item))
            error = self._cell(rows[0][1], self._error)
            if error:
                item.lack_of_labels = f"{table.name} has an error in place of its boxes: {error}"
                continue
            with item.parsing():
                item.shapes = list(self._shapes(item, rows, labels_with_boxes))

        if predicted.has_their_columns(table.header):
            self._inventory.predicted_files.add(table.name)
        unread = [name for at, name in enumerate(table.header) if name and at not in self._taken]
        if unread and self._label is None:
            detail = (
                f"it has no column named 'label', so every box is an '{UNNAMED_CLASS}'. "
                "If another has the classes, name it with --label-column"
            )
            self._inventory.report_unnamed(table.name, detail)
        if unread:
            self._inventory.report_unused(table.name, f"the columns {listing(unread, 12)}")

    def settle_units(self) -> None:
        """Decide from all the rows whether they are fractions, and what the angles' unit is."""
        placed = [(item, shape) for item in self._items for shape in item.shapes]
        in_fractions = shapes.are_fractions([_numbers_of(shape) for _, shape in placed])
        for item in self._items:
            item.in_fractions = in_fractions
        for item, shape in placed:
            if in_fractions and max(_numbers_of(shape)) > shapes.MAX_FRACTION:
                item.damage = "its boxes are in pixels, and those of the other images are fractions"

        subject = listing(self._table.header[position] for position in self._box.positions)
        if self._in_percent:
            self._inventory.notes.note(
                f"The numbers under {subject} are read as percentages of the image's sides."
            )
        rectangles = [(item, shape) for item, shape in placed if isinstance(shape, Rectangle)]
        if any(rectangle.degrees for _, rectangle in rectangles):
            unit = self._degrees_per_unit([rectangle.degrees for _, rectangle in rectangles])
            for _, rectangle in rectangles:
                rectangle.degrees *= unit
        if len(self._box.conventions) > 1:
            doubt = self._open_convention(rectangles, f"boxes under {subject}", in_fractions)
            self._inventory.open_conventions.append(doubt)

    def share_ignored_regions(self) -> None:
        """Give every class each region that is not counted, if its own class never is."""
        if self._is_counted is None:
            return
        every_shape = itertools.chain.from_iterable(item.shapes for item in self._items)
        classes = dict.fromkeys(shape.label for shape in every_shape if not shape.crowd)
        if not classes:
            return
        for item in self._items:
            regions = [shape for shape in item.shapes if shape.label not in classes]
            item.shapes = [shape for shape in item.shapes if shape.label in classes]
            for region, label in itertools.product(regions, classes):
                item.shapes.append(replace(region, label=label))

    def _claim(self, keys: Sequence[str]) -> int | None:
        """Return the first free column with one of these headings, which is then taken."""
        free = [name if at not in self._taken else "" for at, name in enumerate(self._table.header)]
        heading = headings.first(free, keys)
        if heading is None:
            return None
        self._taken.add(free.index(heading))
        return free.index(heading)

    def _label_column(self, request: Request) -> int | None:
        table = self._table
        keys = [headings.key(heading) for heading in table.header]
        tiers = [
            headings.CLASS_NAME,
            *(headings.LABEL, headings.LIKELY_LABEL, headings.OBJECT_LABEL, headings.CLASS_NUMBER),
            [key for key in keys if key.endswith(LABEL_ENDINGS)],
        ]
        stated = table.stated_columns(request)
        for positions in [stated, *(headings.positions(table.header, tier) for tier in tiers)]:
            position = tables.label_column(table, [at for at in positions if at not in self._taken])
            if position is not None:
                self._taken.add(position)
                return position
        return None

    def _refuse_repeated_headings(self) -> None:
        keys = [headings.key(heading) for heading in self._table.header]
        for position in self._box.positions:
            if keys.count(keys[position]) > 1:
                raise ResnetkitError(
                    f"{self._table.path} has more than one column named '{keys[position]}'. "
                    "Rename all but one."
                )

    def _image_size_columns(self) -> tuple[int | None, int | None]:
        free = {headings.key(h) for at, h in enumerate(self._table.header) if at not in self._taken}
        for width, height in IMAGE_SIZES:
            if {width, height} <= free:
                return self._claim([width]), self._claim([height])
        return None, None

    def _are_within_100(self) -> bool:
        """Return whether the coordinates could be percentages: not fractions, and none far over."""
        largest = 0.0
        for position in self._box.positions:
            for cell in self._table.sheet.column(position):
                with contextlib.suppress(UnusableLabels):
                    largest = max(largest, documents.number(cell))
        return shapes.MAX_FRACTION < largest <= 101

    @staticmethod
    def _cell(row: list[str], position: int | None) -> str:
        return "" if position is None else row[position]

    def _is_blank(self, row: list[str]) -> bool:
        return all(row[position].lower() in BLANKS for position in self._box.positions)

    def _shapes(self, item: Item, rows: list[Row], labels_with_boxes: set[str]) -> Iterator[Shape]:
        for line, row in rows:
            label = self._cell(row, self._label)
            try:
                if not self._is_blank(row):
                    yield from self._shapes_in_row(item, row)
                elif label not in ("", "[]"):  # with no label either, the image has no objects
                    if label in labels_with_boxes:
                        raise UnusableLabels(f"a '{label}' has no coordinates")
                    what = f"the label '{label}', whose rows have no box"
                    self._inventory.report_unused(item.origin, what)
            except UnusableLabels as fault:
                raise UnusableLabels(f"line {line}: {fault}") from None

    def _shapes_in_row(self, item: Item, row: list[str]) -> Iterator[Shape]:
        if len(self._box.positions) > 1:
            boxes = [[documents.number(row[position]) for position in self._box.positions]]
        else:
            boxes = _boxes_in_cell(row[self._box.positions[0]])
        size = [documents.number(self._cell(row, at) or "0") for at in self._image_size]
        if any(size) and not any(item.stated_size) and not _is_size_of_box(size, boxes[0]):
            item.stated_size = (size[0], size[1])

        is_crowd = documents.flag(self._cell(row, self._crowd), "the crowd flag")
        if self._is_counted is not None:
            is_crowd |= not documents.flag(row[self._is_counted], "the flag for counting")
        is_difficult = documents.flag(self._cell(row, self._difficult), "the difficult flag")
        area = self._cell(row, self._area)
        for label, numbers in zip(self._labels(row, len(boxes)), boxes, strict=True):
            if self._in_percent:
                numbers = [number / 100 for number in numbers]
            shape: Shape = Quadrilateral(label, numbers)
            if len(numbers) == 4:
                shape = Rectangle(label, numbers, self._box.conventions[0])
                shape.degrees = documents.number(self._cell(row, self._angle) or "0")
                shape.area = float(area) if area and re.fullmatch(documents.NUMBER, area) else None
            shape.crowd, shape.difficult = is_crowd, is_difficult
            yield shape

    def _labels(self, row: list[str], box_count: int) -> Sequence[str | None]:
        if self._label is None:
            return [None] * box_count
        cell = row[self._label]
        if not (cell.startswith("[") and cell.endswith("]")):
            return [cell] * box_count
        labels = cells.list_items(cell) or re.findall(r"[^\s,\[\]]+", cell)
        if len(labels) != box_count:
            raise UnusableLabels(f"the row has {box_count} boxes and {len(labels)} labels")
        return labels

    def _degrees_per_unit(self, angles: list[float]) -> float:
        path, heading = self._table.path, self._cell(self._table.header, self._angle)
        if Convention.XYWH in self._box.conventions:
            raise ResnetkitError(
                f"{path} has the column '{heading}', and its boxes could turn about their centres "
                "or their corners. Give each by its centre, as in --box-columns "
                "image,cx,cy,w,h,angle_deg,label."
            )
        if "rad" in heading.lower():
            return math.degrees(1)
        if "deg" not in heading.lower() and shapes.degrees_per_unit(angles) != 1:
            raise ResnetkitError(
                f"In {path}, '{heading}' could be degrees or radians. "
                "Rename it angle_deg or angle_rad."
            )
        return 1

    def _open_convention(
        self, rectangles: list[tuple[Item, Rectangle]], subject: str, in_fractions: bool
    ) -> OpenConvention:
        candidates, header = list(self._box.conventions), list(self._table.header)
        if len(self._box.positions) == 1:
            remedy = "Rename the column bbox_xywh, bbox_xyxy or bbox_cxcywh."
            written = self._table.sheet.column(self._box.positions[0])
            if all("width" in cell for cell in written if cell.lower() not in BLANKS):
                candidates.remove(Convention.XYXY)
        else:
            for position, role in zip(self._box.positions, ("cx", "cy", "w", "h"), strict=True):
                header[position] = role
            remedy = (
                f"For centres, pass --box-columns {as_typed(','.join(header))}; for top left "
                "corners, put left and top in place of cx and cy."
            )
        # Tools write centres as fractions, and hardly ever in pixels.
        unlikely = () if in_fractions else (Convention.CXCYWH,)
        return OpenConvention(rectangles, candidates, subject, remedy, unlikely=unlikely)


def _numbers_of(shape: Shape) -> Sequence[float]:
    assert isinstance(shape, Rectangle | Quadrilateral)
    return shape.numbers if isinstance(shape, Rectangle) else shape.points


def _is_size_of_box(size: list[float], box: list[float]) -> bool:
    """Return whether columns such as `width` and `height` repeat the box's, and not the image's."""
    between_corners = (box[2] - box[0], box[3] - box[1])
    return len(box) == 4 and (size == box[2:] or math.dist(size, between_corners) < 1.5)


def _boxes_in_cell(cell: str) -> list[list[float]]:
    """Return the numbers of each box in a cell that holds one, or a list of them."""
    cell = NUMPY_SCALAR.sub(r"\1", cell)
    boxes = []
    for text in INNERMOST_BRACKETS.findall(cell) or [cell]:
        named = dict(NAMED_NUMBER.findall(text))
        keys = list(map(headings.key, named))
        if named and keys not in (["x", "y", "width", "height"], ["x", "y", "w", "h"]):
            raise UnusableLabels(
                "a box with named numbers must have x, y, width and height, and no others"
            )
        words = list(named.values()) or re.findall(r"[^\s,;]+", text)
        if len(words) != 4:
            raise UnusableLabels(f"a box has {len(words)} numbers, and not 4")
        boxes.append([documents.number(word) for word in words])
    return boxes


def _open_images_names(inventory: Inventory) -> dict[Label, str] | None:
    """Return the names of ids such as /m/01g317, from Open Images' class descriptions."""
    names: dict[Label, str] = {}
    for name in label_files.for_many_images(inventory.tree.inside(""), ".csv"):
        if "class" in file_name(name).lower() and name not in inventory.used_files:
            sheet = sheets.read(
                inventory.root / name, lambda row: len(row) == 2 and "/m/" in row[0]
            )
            if sheet:
                inventory.used_files.add(name)
                names |= {row[0]: row[-1] for _, row in [(0, sheet.header), *sheet.rows]}
    return names or None
