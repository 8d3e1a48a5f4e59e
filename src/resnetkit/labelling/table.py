"""The table of labels: a CSV file with the columns image and label, as `train` reads it."""

import contextlib
import csv
import io
import os
import posixpath
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import LEFT_OUT, loose, tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.readers import sheets
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.tables import cells, headings
from resnetkit.data.readers.tables.locating import normalised
from resnetkit.tasks.outputs import FORMULA_STARTS, as_cell

HEADER = ["image", "label"]
LONGEST_CLASS_NAME = 100


class Table:
    """In the file, paths start at the table's folder. Here they start at `root`, as the photos' names do.

    Rows of images outside `root` are kept, so one table can hold the labels of several folders.
    """

    def __init__(self, path: Path, root: Path) -> None:
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise ResnetkitError(
                f"--out must name a .csv file, such as labels.csv, and not {path}."
            )
        self.path, self.root = path.resolve(), root
        try:
            self._prefix = Path(os.path.relpath(root, self.path.parent)).as_posix() + "/"
        except ValueError:  # they are on different drives
            self._prefix = root.as_posix() + "/"
        self._prefix = self._prefix.removeprefix("./")
        self._cells: dict[str, str] = {}  # for each name, what the file calls it
        self._state: tuple[int, int, int] | None = None

    @property
    def changed(self) -> bool:
        """Whether another program has changed the file since it was last read or written."""
        return self._state != self._current_state()

    def read(self, reporter: Reporter) -> dict[str, str]:
        """Each image's label, which may be empty."""
        state, labels = self._current_state(), dict[str, str]()
        rows = self._rows(reporter) if state and state[1] else []
        texts = _as_train_reads([label for _, (_, label) in rows], self.path)
        for (line, (cell, _)), text in zip(rows, texts, strict=True):
            if (
                not cell
                or len(text) > 1
                or labels.get(name := self._name(cell)) not in (None, "", "".join(text))
            ):
                raise self._unusable(
                    f"line {line} must name an image and give it one label, the same each time"
                )
            labels[name], self._cells[name] = "".join(text), cell
        if (
            labels
            and self._state is None
            and not any(os.path.isfile(self.root / name) for name in labels)
        ):  # noqa: PTH113
            raise self._unusable(
                f"none of its paths, such as '{rows[0][1][0]}', leads from its folder to an image"
            )
        self._state = state
        return labels

    def write(self, labels: dict[str, str]) -> None:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(HEADER)
        writer.writerows(
            (self._cells.get(name) or self._cell(name), as_cell(own))
            for name, own in labels.items()
        )
        write_atomically(self.path, text.getvalue().encode("utf-8-sig"))
        self._state = self._current_state()

    def _rows(self, reporter: Reporter) -> list[sheets.Row]:
        sheet = sheets.read(self.path, headings.is_header, reporter)
        if sheet is None or sorted(map(headings.key, sheet.header)) != HEADER:
            found = f", and has {listing(sheet.header)}" if sheet else ""
            raise self._unusable(f"it must have just the columns image and label{found}")
        swapped = headings.key(sheet.header[0]) != HEADER[0]
        return [(line, row[::-1]) for line, row in sheet.rows] if swapped else sheet.rows

    def _unusable(self, reason: str) -> ResnetkitError:
        return ResnetkitError(
            f"Labels cannot be added to {self.path}: {reason}. Correct it, or give another --out: "
            "`resnet train` takes several tables."
        )

    def _name(self, cell: str) -> str:
        path = posixpath.normpath(posixpath.join(self.path.parent.as_posix(), normalised(cell)))
        return path.removeprefix(self.root.as_posix().rstrip("/") + "/")

    def _cell(self, name: str) -> str:
        """With ./ in front, a spreadsheet does not run the path as a formula, and a leading space is kept."""
        path = posixpath.normpath(self._prefix + name)
        self._cells[name] = (
            "./" + path if path.startswith(FORMULA_STARTS) or path[0].isspace() else path
        )
        return self._cells[name]

    def _current_state(self) -> tuple[int, int, int] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


def class_name(text: str, others: list[str]) -> str:
    """The tidy form of `text`, provided that `train` would read it back as one class, beside the `others`."""
    name = _tidied(text)
    if not 0 < len(name) <= LONGEST_CLASS_NAME or any(character < " " for character in name):
        raise ResnetkitError(
            f"A class needs a name of 1 to {LONGEST_CLASS_NAME} printable characters."
        )
    if same_class(name, [LEFT_OUT]):
        raise ResnetkitError(
            f"In a table, '{name}' would mark a photo that is left out. Choose another name."
        )
    taken = same_class(name, others)
    if taken:
        raise ResnetkitError(f"There is already a class named '{taken}'.")
    with contextlib.suppress(ResnetkitError):
        tables = ([name], [*others, name])
        if all(_as_train_reads(list(map(as_cell, own)), Path())[-1] == [name] for own in tables):
            return name
    raise ResnetkitError(
        f"In a table, '{name}' would be taken for a list, a number or an error. Choose another name."
    )


def same_class(text: str, classes: list[str]) -> str | None:
    """The one of `classes` that `train` would take `text` for, if any."""
    name = _tidied(text)
    if name in classes:
        return name
    return next((other for other in classes if loose(other) == loose(name)), None)


def _tidied(text: str) -> str:
    return tidy(" ".join(text.split()))


def _as_train_reads(texts: list[str], path: Path) -> list[list[str]]:
    return cells.labels(path, HEADER[1], texts, Request(LabelKind.ONE_CLASS, None, Reporter()), [])
