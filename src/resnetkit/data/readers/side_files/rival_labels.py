"""Files that label the images otherwise than their folders do, and that no reader could use."""

import functools
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.classes import tidy
from resnetkit.data.readers import names
from resnetkit.data.readers.side_files import matching
from resnetkit.data.readers.side_files.matching import Index, Listed
from resnetkit.data.readers.tables import columns, headings

# Words in the names of files and of columns.
LABEL_WORDS = {
    "label",
    "labels",
    "labeled",
    "labelled",
    "annotation",
    "annotations",
    "truth",
    "groundtruth",
    "gt",
}
CLASS_WORDS = {"class", "classes", "categories", "names", "map", "mapping", "taxonomy", "synsets"}
NOT_LABEL_WORDS = {
    *(
        "width",
        "height",
        "size",
        "bytes",
        "channels",
        "format",
        "mode",
        "date",
        "time",
        "year",
        "fold",
        "kfold",
    ),
    *("url", "source", "license", "licence", "author", "photographer", "camera", "split", "valid"),
    *("patient", "study", "site", "hospital", "experiment", "batch", "session", "video"),
}


def refuse(root: Path, name: str, index: Index) -> None:
    """Raises if the file looks like the labels of data that was read from class folders."""
    path, classes = root / name, index.dataset.classes
    folder = name.removesuffix(path.name)
    if table := matching.listed(path, functools.partial(index.image, folder)):
        rivals = _rival_columns(path, table, [index.labels[at] for at in table.found], classes)
        if len(classes) == 1 and _is_named_as_labels(path):
            rivals = rivals or [
                column for column in range(len(table.sheet.header)) if column != table.column
            ]
    elif table := matching.listed(path, functools.partial(index.class_of_folder, folder)):
        # A table whose rows are the classes themselves describes them.
        of_classes = _is_label(table, table.column) or not CLASS_WORDS.isdisjoint(
            names.words(path.stem)
        )
        rivals = [] if of_classes else _rival_columns(path, table, table.found, classes)
    if not table or not rivals or headings.has_boxes(table.sheet):
        return
    shown = [table.sheet.header[column].strip() or f"column {column + 1}" for column in rivals]
    join = " If each folder has such a file, join them into one, with paths from the top." * bool(
        folder
    )
    raise ResnetkitError(
        f"{path} seems to label the images (in {listing(shown)}), but not as their folders do "
        f"({listing(classes, 3)}). To use it, make it a table with a row for each image and the columns image and "
        f"label, or a 0/1 column for each class, and give that as DATA.{join} "
        f"If the folders are the classes, move it out of {root}."
    )


def _is_named_as_labels(path: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(names.words(path.stem))


def _is_label(table: Listed, column: int) -> bool:
    heading = table.sheet.header[column]
    if (key := headings.key(heading)) == "y":  # beside x, it is a coordinate
        return "x" not in map(headings.key, table.sheet.header)
    known = any(key in group for group in (headings.LABEL, *headings.LIKELY_LABEL))
    return known or not LABEL_WORDS.isdisjoint(names.words(heading))


def _rival_columns(
    path: Path, table: Listed, by_folder: list[int], classes: tuple[str, ...]
) -> list[int]:
    """The columns that could be the labels. There are none if one of them only repeats what the folders say."""
    others = [column for column in range(len(table.sheet.header)) if column != table.column]
    likely = [column for column in others if _is_label(table, column)]
    if not likely and (_is_named_as_labels(path) or names.split_of(path.stem)):
        likely = [
            column
            for column in others
            if NOT_LABEL_WORDS.isdisjoint(names.words(table.sheet.header[column]))
        ]
    rivals = []
    for column in others:
        cells = columns.values(table.sheet, column)
        distinct = set(cells)
        one_to_one = (
            len(set(zip(cells, by_folder, strict=True))) == len(distinct) == len(set(by_folder))
        )
        # Class folders named 0 and 1 share their names with any column of flags.
        same_names = set(map(tidy, distinct)) <= set(classes) and not all(
            map(str.isdecimal, distinct)
        )
        repeats = 4 * len(distinct) <= 3 * len(cells)
        if column in likely and (same_names or (one_to_one and repeats and len(distinct) > 1)):
            return []
        if (
            column in likely
            and len(distinct) > 1
            and repeats
            and not all(map(names.is_split_folder, distinct))
        ):
            rivals.append(column)
    return rivals
