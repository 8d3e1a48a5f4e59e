"""What tables of classes and of boxes share: opening one, and its columns of images and splits."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import decode, vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import UNSPLIT
from resnetkit.data.formats import coordinates
from resnetkit.data.parsing import documents, headings, sheets
from resnetkit.data.parsing.sheets import Row, Sheet
from resnetkit.data.pipeline import cells
from resnetkit.data.pipeline.finding import ImageFinder
from resnetkit.data.pipeline.records import Item, Request
from resnetkit.data.tree import Tree, is_image

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson")
SAMPLED_ROWS = 1000  # which detecting a table looks at
# The start of a list of records, or of a mapping from file names. Other JSON is never parsed here.
RECORDS_START = re.compile(rb'\[\s*\{|\{\s*"[^"]*\.\w{3,4}"\s*:')
# A line of a list, as Caffe has: a path, which may have spaces, or an id; and then a label.
LISTED = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, decode.SUFFIXES))})|\S+) +(\S.*)", re.IGNORECASE
)
STUDIO_HEADINGS = ({"annotation_id", "annotator"}, {"data", "annotations"})
MOST_IDS_AS_CLASSES = 10  # a longer column of different numbers only numbers its images


@dataclass(frozen=True)
class Table:
    path: Path  # for messages; a DataFrame's is no file
    name: str  # in the data's tree
    sheet: Sheet
    image_column: int

    @property
    def header(self) -> list[str]:
        return self.sheet.header

    def only(self, positions: Sequence[int], role: str) -> int | None:
        return _only(self.path, self.sheet, positions, role)

    @functools.cached_property
    def split_column(self) -> int | None:
        positions = headings.positions(self.header, headings.SPLIT)
        if not positions:
            for position in headings.positions(self.header, headings.LIKELY_SPLIT):
                if any(map(vocabulary.split_named, set(self.sheet.column(position)))):
                    positions.append(position)
        return self.only(positions, "split")

    def stated_columns(self, request: Request) -> list[int]:
        """Return the columns that --label-column names, or none if it is not given or not meant."""
        stated = request.options.label_columns
        keys = [headings.key(heading) for heading in self.header]
        if len(stated) > 1 and headings.key(",".join(stated)) in keys:  # a heading with a comma
            stated = (",".join(stated),)
        absent = [name for name in stated if headings.key(name) not in keys]
        if not stated or (len(absent) == len(stated) and not request.is_only_source):
            return []
        if absent:
            raise ResnetkitError(
                f"{self.path} has no column '{absent[0]}', which --label-column names. "
                f"Its columns are {listing(self.header, 20)}."
            )
        request.used_flags.add("--label-column")
        return [keys.index(headings.key(name)) for name in stated]

    def item(self, row: Row, split: str | None, group_column: int | None) -> Item:
        """Return a row's image with its split and group. `split` is that of the whole table."""
        line, row_cells = row
        image = cells.unescaped(row_cells[self.image_column])
        if "\n" in image:
            raise stray_quote(self.path, line)
        if self.split_column is not None:
            split = self._split_in(line, row_cells[self.split_column]) or split
        group = None if group_column is None else tidy(row_cells[group_column])
        return Item(image, self.name, split=split, group=group)

    @property
    def _split_heading(self) -> str:
        assert self.split_column is not None
        return self.header[self.split_column]

    @functools.cached_property
    def _splits_by_cell(self) -> Mapping[str, str | None]:
        assert self.split_column is not None
        column = self.sheet.column(self.split_column)
        if set(column) == {UNSPLIT}:  # as `check --items` writes for data with no splits
            return {UNSPLIT: None}
        return headings.splits_by_value(column, self._split_heading)

    def _split_in(self, line: int, cell: str) -> str | None:
        if cell not in self._splits_by_cell:
            raise ResnetkitError(
                f"{self.path}, line {line}: '{self._split_heading}' is '{cell}'. "
                "It must be train, val or test."
            )
        return self._splits_by_cell[cell]


def stray_quote(path: Path, line: int) -> ResnetkitError:
    return ResnetkitError(
        f"{path}, line {line}: a name runs over several lines. Look for a stray quote."
    )


def label_column(table: Table, positions: list[int]) -> int | None:
    """Return the only one of these columns; or of two that agree, the one with names."""
    if len(positions) == 2:
        first, second = map(table.sheet.column, positions)
        worded = [at for at in positions if not all(map(str.isdecimal, table.sheet.column(at)))]
        if len(worded) == 1 and class_names.is_one_to_one(first, second):
            return worded[0]
    return table.only(positions, "label")


def _only(path: Path, sheet: Sheet, positions: Sequence[int], role: str) -> int | None:
    if len(positions) > 1:
        names = listing(sheet.header[position] for position in positions)
        remedy = "Name one with --label-column." if role == "label" else "Rename all but one."
        raise ResnetkitError(f"{path} has more than one {role} column: {names}. {remedy}")
    return positions[0] if positions else None


@dataclass
class TableOpener:
    """Opens the tables of one tree. With `most_rows`, only their first rows are read."""

    tree: Tree
    request: Request
    notes: Reporter = field(default_factory=Reporter)
    most_rows: int | None = None

    @functools.cached_property
    def finder(self) -> ImageFinder:
        return ImageFinder(self.tree)

    def sheet(self, name: str) -> Sheet | None:
        """Return a file's table, if it has one. A table with no header is given one."""
        path = self.tree.root / name
        if path.suffix.lower() in RECORD_SUFFIXES:
            sheet: Sheet | None = sheets.of_records(path, self._records(path))
        else:
            sheet = self._with_stated_box_columns(path) or self._by_first_row(path)
            sheet = sheet or self._by_values(path, name)
        if sheet is None or not sheet.header:
            return None
        is_label_studio = any(signs <= set(sheet.header) for signs in STUDIO_HEADINGS)
        return None if is_label_studio else sheet

    def table(self, name: str, sheet: Sheet, skipped: Collection[int] = ()) -> Table | None:
        """Return the table, if a column other than the `skipped` ones names images."""
        path = self.tree.root / name
        position = self._image_column(path, name, sheet, skipped)
        return None if position is None else Table(path, name, sheet, position)

    def lists_images(self, table: Table) -> bool:
        names = table.sheet.column(table.image_column)
        return self.finder.are_paths(names, table.name) or any(map(self._could_name, names))

    def _could_name(self, cell: str) -> bool:
        return self.finder.index.could_name(cell)

    def _image_column(
        self, path: Path, name: str, sheet: Sheet, skipped: Collection[int]
    ) -> int | None:
        """Return the column with a usual heading if that names files, else one whose values do."""
        tiers = [headings.positions(sheet.header, tier) for tier in headings.IMAGE]
        headed = [positions for positions in tiers if positions]
        likeliest = headed[0][0] if headed else None
        if (
            headed
            and len(headed[0]) == 1
            and self.finder.are_paths(sheet.column(headed[0][0]), name)
        ):
            return likeliest

        named = {}  # each column's values that could name an image
        for position in set(range(len(sheet.header))).difference(skipped):
            named[position] = set(filter(self._could_name, set(sheet.column(position))))
        most = max(map(len, named.values()), default=0)
        # Numbers name files by chance, as row and class numbers do where images are numbered.
        by_name = []
        for position, values in named.items():
            if 2 * len(values) > most and not all(map(str.isdecimal, values)):
                by_name.append(position)
        candidates = by_name or [position for position in named if named[position]]
        for positions in headed:
            if set(positions).intersection(candidates):
                return _only(path, sheet, [at for at in positions if at in candidates], "image")

        if not by_name:
            candidates = [at for at in candidates if not headings.is_row_number(sheet.header[at])]
            candidates = [at for at in candidates if 2 * len(named[at]) > len(sheet.rows)]
        if not candidates:
            return likeliest
        most = max(len(named[position]) for position in candidates)
        return _only(path, sheet, [at for at in candidates if len(named[at]) == most], "image")

    def _with_stated_box_columns(self, path: Path) -> Sheet | None:
        stated = self.request.options.box_columns
        if not stated:
            return None

        def is_row(row: list[str]) -> bool:
            has_box = len(re.findall(documents.NUMBER, " ".join(row))) >= 4
            return has_box and sum(map(bool, row)) > 1 and any(map(self._could_name, row))

        sheet = sheets.read_by_rows(path, is_row, self.notes, self.most_rows)
        if sheet is None:
            return None
        renamed = coordinates.with_stated_columns(sheet, stated)
        if renamed:
            self.request.used_flags.add("--box-columns")
        elif self.request.is_only_source and (self.tree.file or path.suffix.lower() != ".txt"):
            raise ResnetkitError(
                f"{path} has {len(sheet.header)} cells in a row, and --box-columns names "
                f"{len(stated)}. Name each cell in order, with any word for one that is not used; "
                "or pick the table's own headings."
            )
        return renamed

    def _by_first_row(self, path: Path) -> Sheet | None:
        """Return the table under a known header, or that of a tool which writes boxes with none."""
        above: list[list[str]] = []

        def starts_table(row: list[str]) -> bool:
            has_other_header = any(len(other) == len(row) and any(other[1:]) for other in above)
            is_box = not has_other_header and coordinates.is_row_without_header(row)
            above.append(row)
            return is_box or headings.is_header(row) or coordinates.is_header(row)

        sheet = sheets.read(path, starts_table, self.notes, self.most_rows)
        if sheet is None or not coordinates.is_row_without_header(sheet.header):
            return sheet
        header = coordinates.header_of_dialect(path, sheet.header)[: len(sheet.header)]
        backgrounds = [row for row in above if len(row) >= len(header) and not any(row[1:])]
        first_rows = [row[: len(header)] for row in backgrounds if is_image(row[0])]
        return Sheet(header, [*enumerate([*first_rows, sheet.header], 1), *sheet.rows])

    def _by_values(self, path: Path, name: str) -> Sheet | None:
        """Return a table whose headings are unknown or absent, by its cells that name images."""

        def is_row(row: list[str]) -> bool:
            names = (cell for cell in row if " " not in cell.rpartition(".")[2])
            return len(row) > 1 and any(map(self._could_name, names))

        sheet = self._list(path) if path.suffix.lower() == ".txt" else None
        sheet = sheet or sheets.read_by_rows(path, is_row, self.notes, self.most_rows)
        if sheet is None or not any(is_row(row) for _, row in sheet.rows):
            return None
        if not any(sheet.header):
            sheet = self._with_header(sheet)
        if sheet is None or coordinates.is_header(sheet.header):
            return sheet
        position = self._image_column(path, name, sheet, ())
        if position is None:
            return None
        # Numbers with a different name each are a list of classes, even beside numbered images.
        names = sheet.column(position)
        others = {(*row[:position], *row[position + 1 :]) for _, row in sheet.rows}
        return None if all(map(str.isdecimal, names)) and len(others) == len(names) else sheet

    def _list(self, path: Path) -> Sheet | None:
        """Return a text file with an image and a label on each line, parted by spaces."""
        rows = []
        lines = documents.read_text(path, self.notes).splitlines()[: self.most_rows]
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith("#"):
                match = LISTED.fullmatch(line)
                if is_image(line) or not match or re.search("[,;\t]", match[1]):
                    return None
                rows.append((number, [match[1], match[2]]))
        if rows and headings.is_header(rows[0][1]):
            return Sheet(rows[0][1], rows[1:])
        return Sheet(["", ""], rows) if rows else None

    def _with_header(self, sheet: Sheet) -> Sheet | None:
        """With no header, only an image, a label and perhaps a split can be told apart."""
        columns = [sheet.column(position) for position in range(len(sheet.header))]
        header = ["split" if all(map(vocabulary.split_named, c)) else "label" for c in columns]

        def likeness_to_images(position: int) -> tuple[bool, int]:
            named_count = len(set(filter(self._could_name, set(columns[position]))))
            return bool(named_count) and all(map(is_image, columns[position])), named_count

        header[max(range(len(header)), key=likeness_to_images)] = "image"
        if sorted(header) not in (["image", "label"], ["image", "label", "split"]):
            return None
        labels = columns[header.index("label")]
        are_ids = MOST_IDS_AS_CLASSES < len(labels) == len(set(filter(str.isdecimal, labels)))
        if are_ids or any(map(coordinates.is_shape, labels)):
            return None
        return Sheet(header, sheet.rows)

    def _records(self, path: Path) -> sheets.Records:
        """Return a JSON or JSON Lines file's objects, or none if it has another shape."""
        records: list[tuple[int, Any]] = []
        if path.suffix.lower() != ".json":
            lines = documents.json_lines(path, object, self.notes, parse_float=str)
            records = list(itertools.islice(lines, self.most_rows))
        elif RECORDS_START.match(documents.head(path)):
            with documents.whole_file(path, "JSON"):
                text = documents.read_text(path, self.notes)
                content = documents.parse_json(text, path, parse_float=str)
            if isinstance(content, dict):
                content = _records_of_mapping(content)
            records = list(enumerate(content[: self.most_rows], 1))
        return records if all(isinstance(record, dict) for _, record in records) else []


def _records_of_mapping(content: dict[str, Any]) -> list[dict[str, Any]]:
    """File names map to labels, or to objects. Objects without a label describe something else."""
    records = []
    for name, value in content.items():
        if is_image(name):
            fields = value if isinstance(value, dict) else {"label": value}
            records.append(fields | {"image": name})
    keys = set(itertools.chain(*records))
    return records if headings.first(keys, headings.LABEL) else []
