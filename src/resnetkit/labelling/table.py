"""The table of labels: a CSV file with the columns image and label, as `train` reads it.

The rules for class names are here too, since a name must read back from the table unchanged.
"""

import csv
import io
import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import LEFT_OUT, loose, tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.parsing import headings, sheets
from resnetkit.data.pipeline.cells import LabelColumn
from resnetkit.data.tree import normalised
from resnetkit.labelling.photos import name_under
from resnetkit.tasks.outputs import FORMULA_STARTS, as_cell

HEADER = ["image", "label"]
MAX_CLASS_NAME_LENGTH = 100


class _FileVersion(NamedTuple):
    inode: int
    size: int
    mtime_ns: int


class _CsvRow(NamedTuple):
    line: int
    image: str
    label: str


class LabelsCsv:
    """Reads and writes the table, as labels by the photos' names.

    In the file, paths start at the table's folder. A photo's name starts at `root`. Rows of images
    outside `root` are kept, so one table can hold the labels of several folders.
    """

    def __init__(self, path: Path, root: Path) -> None:
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise ResnetkitError(
                f"--out must name a .csv file, such as labels.csv, and not {path}."
            )
        self.path = path.resolve()
        self.root = root
        try:
            self._way_to_root = Path(os.path.relpath(root, self.path.parent)).as_posix()
        except ValueError:  # they are on different drives
            self._way_to_root = root.as_posix()
        self._image_cells: dict[str, str] = {}  # how the file spells each name
        self._known_version: _FileVersion | None = None

    @property
    def changed(self) -> bool:
        """Whether another program has changed the file since it was last read or written."""
        return self._known_version != self._version()

    def read(self, reporter: Reporter) -> dict[str, str]:
        """Return each image's label, which may be empty. Refuse a table that cannot be added to."""
        version = self._version()
        rows = self._read_rows(reporter) if version and version.size else []
        classes_by_row = _as_train_reads([row.label for row in rows], self.path)
        labels: dict[str, str] = {}
        for row, classes in zip(rows, classes_by_row, strict=True):
            name = self._name_of(row.image)
            label = classes[0] if classes else ""
            contradicts_earlier_row = labels.get(name, "") not in ("", label)
            if not row.image or len(classes) > 1 or contradicts_earlier_row:
                raise self._unusable(
                    f"line {row.line} must name an image and give it one label, the same each time"
                )
            labels[name] = label
            self._image_cells[name] = row.image
        if rows and self._known_version is None and not any(map(self._is_file, labels)):
            raise self._unusable(
                f"none of its paths, such as '{rows[0].image}', leads from its folder to an image"
            )
        self._known_version = version
        return labels

    def write(self, labels: Mapping[str, str]) -> None:
        """Replace the file with these rows. Paths that it had already keep their spelling."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(HEADER)
        writer.writerows((self._image_cell(name), as_cell(label)) for name, label in labels.items())
        write_atomically(self.path, text.getvalue().encode("utf-8-sig"))
        self._known_version = self._version()

    def _read_rows(self, reporter: Reporter) -> list[_CsvRow]:
        sheet = sheets.read(self.path, headings.is_header, reporter)
        if sheet is None:
            raise self._unusable("it must have just the columns image and label")
        columns = [headings.key(heading) for heading in sheet.header]
        if sorted(columns) != HEADER:
            raise self._unusable(
                f"it must have just the columns image and label, and has {listing(sheet.header)}"
            )
        image_column = columns.index("image")
        label_column = columns.index("label")
        return [_CsvRow(line, row[image_column], row[label_column]) for line, row in sheet.rows]

    def _name_of(self, image_cell: str) -> str:
        path = posixpath.join(self.path.parent.as_posix(), normalised(image_cell))
        return name_under(self.root, posixpath.normpath(path))

    def _image_cell(self, name: str) -> str:
        if name not in self._image_cells:
            cell = posixpath.normpath(posixpath.join(self._way_to_root, name))
            # A spreadsheet would run it as a formula, or a reader would strip the space.
            if cell.startswith(FORMULA_STARTS) or cell[0].isspace():
                cell = "./" + cell
            self._image_cells[name] = cell
        return self._image_cells[name]

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # noqa: PTH113  # Path's raises if it is too long

    def _version(self) -> _FileVersion | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)

    def _unusable(self, reason: str) -> ResnetkitError:
        return ResnetkitError(
            f"Labels cannot be added to {self.path}: {reason}. Correct it, or give another --out: "
            "`resnet train` takes several tables."
        )


# Class names


def new_class_name(text: str, other_classes: Sequence[str]) -> str:
    """Return `text` tidied. Refuse it unless `train` would read it back as a class of its own."""
    name = _tidied(text)
    has_control_character = any(character < " " for character in name)
    if not 0 < len(name) <= MAX_CLASS_NAME_LENGTH or has_control_character:
        raise ResnetkitError(
            f"A class needs a name of 1 to {MAX_CLASS_NAME_LENGTH} printable characters."
        )
    if matching_class(name, [LEFT_OUT]):
        raise ResnetkitError(
            f"In a table, '{name}' would mark a photo that is left out. Choose another name."
        )
    existing = matching_class(name, other_classes)
    if existing:
        raise ResnetkitError(f"There is already a class named '{existing}'.")
    # How a cell is read depends on the rest of its column, which may or may not have the others.
    if not (_reads_back(name, []) and _reads_back(name, other_classes)):
        raise ResnetkitError(
            f"In a table, '{name}' would be taken for a list, a number or an error. "
            "Choose another name."
        )
    return name


def matching_class(text: str, classes: Sequence[str]) -> str | None:
    """Return the one of `classes` that `train` would take `text` for, if any."""
    name = _tidied(text)
    if name in classes:
        return name
    for candidate in classes:
        if loose(candidate) == loose(name):
            return candidate
    return None


def _tidied(text: str) -> str:
    return tidy(" ".join(text.split()))


def _reads_back(name: str, other_classes: Sequence[str]) -> bool:
    column = [as_cell(label) for label in (*other_classes, name)]
    try:
        return _as_train_reads(column, Path())[-1] == [name]
    except ResnetkitError:
        return False


def _as_train_reads(column: list[str], path: Path) -> list[list[str]]:
    """Return the classes that `train` reads in each cell of a column of labels."""
    labels = LabelColumn(path, "label", LabelKind.ONE_CLASS).labels(column)
    return [list(labels[cell]) for cell in column]
