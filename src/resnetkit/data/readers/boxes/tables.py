"""Tables with a row for each box: TensorFlow's and RetinaNet's CSV files, Open Images, and `predict`'s own."""

import os
import re
from collections import defaultdict
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.readers import predictions, sheets
from resnetkit.data.readers.boxes import class_lists, columns, headerless, paths
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.boxes.table_roles import Table
from resnetkit.data.readers.boxes.table_rows import ImageRows, add_images
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.sheets import Sheet

LIST_NAMES = (
    "gt.txt",
    "annotations.txt",
)  # the only text files in a folder that are tried as tables
FORMULA_GUARD = re.compile(
    r"^'(?=[-=+@])"
)  # `predict` writes this apostrophe so that a spreadsheet runs no formula
NAMES_TRIED = 20  # rows, in search of the column that names the images


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(
        path, *sheets.SUFFIXES, *(LIST_NAMES if path.is_dir() else [".txt"])
    )
    names = [name for name in names if "submission" not in name.lower() or not path.is_dir()]
    found_sheets = {
        name: sheet for name in names if (sheet := _sheet(root / name, request.reporter))
    }
    if not found_sheets:
        return None
    found = from_sheets(root, found_sheets, request, whole_folder=path.is_dir())
    if path.is_dir():
        paths.report_empty_splits(found, names)
    return found


def from_sheets(
    root: Path, found_sheets: dict[str, Sheet], request: Request, whole_folder: bool = False
) -> Listing:
    """The tables need not be files. With `whole_folder`, the images that none of them lists are reported."""
    found = Listing(root, "table of boxes", list(found_sheets))
    finder, tables = ImageFinder(found), []
    for name, split in paths.splits_of_files(found, list(found_sheets)).items():
        sheet = found_sheets[name]
        table = Table.of(root / name, name, sheet, _image_column(root / name, name, sheet, finder))
        tables.append((table, images := _by_image(found, finder, table, split)))
        if predictions.has_their_columns(sheet.header):
            found.predicted += [one.image for one in images]
        if (column := table.group) is not None:
            found.groups |= {
                one.image: tidy(row[column]) for one in images for _, row in one.rows if row[column]
            }
    add_images(found, tables, _class_names(found, request.reporter), request.reporter)
    if whole_folder:
        finder.report_unlisted()
    return found


def _sheet(path: Path, reporter: Reporter) -> Sheet | None:
    """The file's table of boxes, if it has one. A table with no header is given its tool's."""
    above: list[list[str]] = []

    def starts_table(cells: list[str]) -> bool:
        is_first = not any(
            len(row) == len(cells) and any(row[1:]) for row in above
        )  # else it has unknown headings
        if columns.is_header(cells) or (is_first and headerless.is_row(cells)):
            return True
        above.append(cells)
        return False

    sheet = sheets.read(path, starts_table, reporter)
    if sheet is None or columns.is_header(sheet.header):
        return sheet if sheet and columns.lists_boxes(sheet) else None
    header = headerless.header(path, sheet.header)
    listed = [
        row for row in above if len(row) >= len(header) and is_image(row[0]) and not any(row[1:])
    ]
    backgrounds = [row[: len(header)] for row in listed]
    return Sheet(header, [*enumerate([*backgrounds, sheet.header], 1), *sheet.rows])


def _image_column(path: Path, name: str, sheet: Sheet, finder: ImageFinder) -> int:
    """The column with a usual heading, or else the first whose values name images."""
    if (known := columns.position(sheet.header, columns.IMAGE)) is not None:
        return known
    box, rows = columns.box_columns(sheet.header), [cells for _, cells in sheet.rows[:NAMES_TRIED]]
    others = [at for at in range(len(sheet.header)) if not box or at not in box.positions]
    for at in sorted(others, key=lambda at: not any(is_image(cells[at]) for cells in rows)):
        if 2 * sum(bool(cells[at] and finder.find(cells[at], name, None)) for cells in rows) > len(
            rows
        ):
            return at
    raise ResnetkitError(
        f"{path} is a table of boxes, and no column of it names the images. Call that column 'image'."
    )


def _by_image(
    found: Listing, finder: ImageFinder, table: Table, file_split: str | None
) -> list[ImageRows]:
    grouped = defaultdict(list)
    for line, cells in table.sheet.rows:
        cells = [FORMULA_GUARD.sub("", cell) for cell in cells]
        split = file_split
        if (
            table.split is not None
            and (split := SPLIT_NAMES.get(cells[table.split].lower())) is None
        ):
            raise ResnetkitError(
                f"{table.path}, line {line}: '{table.sheet.header[table.split]}' is '{cells[table.split]}'. "
                "It must be train, val or test."
            )
        if not cells[table.image]:
            raise ResnetkitError(
                f"{table.path}, line {line}: the row names no image. Fill in its name on every row."
            )
        grouped[paths.posix(cells[table.image]).as_posix(), split].append((line, cells))
    images = []
    for (written, split), rows in grouped.items():
        if image := _from_above(found.root, written) or finder.require(written, table.name, split):
            images.append(ImageRows(image, split, rows))
    folder_splits = [paths.split_of_folders(one.image) for one in images]
    if not any(one.split for one in images) and all(folder_splits) and len(set(folder_splits)) > 1:
        return [
            ImageRows(one.image, split, one.rows)
            for one, split in zip(images, folder_splits, strict=True)
        ]
    return images


def _from_above(root: Path, written: str) -> str | None:
    """A path that is relative to where a program ran, as `out/boxes.csv` may list `photos/1.jpg`."""
    if "/" not in written or paths.is_file(root / written):
        return None
    candidates = (folder / written for folder in [*root.absolute().parents[:3], Path()])
    return next(
        (
            Path(os.path.relpath(file, root)).as_posix()
            for file in candidates
            if paths.is_file(file)
        ),
        None,
    )


def _class_names(found: Listing, reporter: Reporter) -> dict[str, str]:
    """The names of class ids, from a list of classes or from Open Images' class descriptions."""
    names = {
        str(key): name
        for key, name in (class_lists.near(found.root, found.label_files, reporter) or {}).items()
    }
    folders = [
        "",
        *(
            f"{place}{name}/"
            for place in paths.places(found.root)
            for name in ("annotations", "metadata")
        ),
    ]
    for folder in filter(lambda folder: (found.root / folder).is_dir(), folders):
        for name in paths.files(found.root / folder, ".csv"):
            if "class" in name.lower() and folder + name not in found.label_files:
                sheet = sheets.read(
                    found.root / folder / name, lambda cells: len(cells) == 2 and "/m/" in cells[0]
                )
                names |= (
                    {row[0]: row[-1] for row in [sheet.header, *(r for _, r in sheet.rows)]}
                    if sheet
                    else {}
                )
    return names
