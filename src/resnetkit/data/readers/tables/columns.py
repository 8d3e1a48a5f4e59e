"""Which of a table's columns holds the images, the split and the labels."""

from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import groups
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import SPLIT_NAMES, LabelKind
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.tables import headings
from resnetkit.data.readers.tables.headings import key
from resnetkit.data.readers.tables.locating import Locator

YES, NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}


@dataclass(frozen=True)
class LabelColumns:
    """Either one column of labels, or a 0/1 column for each class."""

    column: int | None
    flags: list[int]
    unused: list[int]


def values(sheet: Sheet, column: int) -> list[str]:
    return [cells[column] for _, cells in sheet.rows]


def _headed(sheet: Sheet, group: set[str]) -> list[int]:
    return [index for index, heading in enumerate(sheet.header) if key(heading) in group]


def _only(path: Path, sheet: Sheet, found: list[int], role: str) -> int | None:
    if len(found) > 1:
        names = listing(sheet.header[index] for index in found)
        raise ResnetkitError(
            f"{path} has more than one {role} column: {names}. Rename all but one."
        )
    return found[0] if found else None


def image_column(path: Path, sheet: Sheet, locator: Locator | None) -> int | None:
    """By its heading, if that column names files; else the column whose values do. With no locator, by heading."""
    likely = [found for group in headings.IMAGE if (found := _headed(sheet, group))]
    if locator is None:
        return _only(path, sheet, likely[0], "image") if likely else None
    if likely and len(likely[0]) == 1 and locator.has_paths(path, values(sheet, likely[0][0])):
        return likely[0][0]
    named = [
        set(filter(locator.could_name, set(values(sheet, index))))
        for index in range(len(sheet.header))
    ]
    # Numbers name files by chance, as a row number or a class number does where the images are numbered.
    by_name = [index for index, own in enumerate(named) if not all(map(str.isdecimal, own))]
    by_name = [index for index in by_name if 2 * len(named[index]) > max(map(len, named))]
    for group in likely:
        if found := [index for index in group if (index in by_name if by_name else named[index])]:
            return _only(path, sheet, found, "image")
    numbered = [index for index, own in enumerate(named) if 2 * len(own) > len(sheet.rows)]
    found = by_name or [
        index for index in numbered if not headings.is_row_number(sheet.header[index])
    ]
    if found:
        most = max(len(named[index]) for index in found)
        return _only(path, sheet, [index for index in found if len(named[index]) == most], "image")
    return likely[0][0] if likely else None


def split_column(path: Path, sheet: Sheet) -> int | None:
    likely = _headed(sheet, headings.LIKELY_SPLIT)
    likely = [
        index
        for index in likely
        if any(cell.lower() in SPLIT_NAMES for cell in values(sheet, index))
    ]
    return _only(path, sheet, _headed(sheet, headings.SPLIT) or likely, "split")


def group_column(path: Path, sheet: Sheet, taken: tuple[int | None, ...]) -> int | None:
    """Not a column headed `group` that holds the labels: the only candidate, or one 0/1 column among others."""
    if (column := _only(path, sheet, _headed(sheet, set(groups.HEADINGS)), "group")) is None:
        return None
    others = [
        heading
        for index, heading in enumerate(sheet.header)
        if index not in (*taken, column)
        and not headings.is_row_number(heading)
        and not headings.names_an_image(heading)
    ]
    is_class = is_flag(values(sheet, column)) and headings.LABEL.isdisjoint(map(key, others))
    return column if others and not is_class else None


def split_in(path: Path, line: int, heading: str, cell: str) -> str:
    value = cell.lower()
    if key(heading) == "isvalid" and value in YES | NO:
        return "val" if value in YES else "train"
    if value not in SPLIT_NAMES:
        raise ResnetkitError(
            f"{path}, line {line}: '{heading}' is '{cell}'. It must be train, val or test."
        )
    return SPLIT_NAMES[value]


def is_flag(cells: list[str]) -> bool:
    distinct = {cell.lower() for cell in set(cells)}
    return distinct <= YES | NO or distinct <= {"1", "-1"}  # CelebA writes -1 for no


def label_columns(
    path: Path, sheet: Sheet, taken: tuple[int | None, ...], wanted: LabelKind | None
) -> LabelColumns:
    free = [
        index
        for index, name in enumerate(sheet.header)
        if index not in taken and not headings.is_row_number(name)
    ]
    # A second column with a heading such as `id` is no label, unless there is nothing else.
    others = [index for index in free if not headings.names_an_image(sheet.header[index])]
    if not others:  # in `Image,Id`, ids that repeat are the classes
        repeating = [index for index in free if len(set(values(sheet, index))) < len(sheet.rows)]
        others = [
            index for index in free if key(sheet.header[index]) == "name" or index in repeating
        ]
    flags = [index for index in others if is_flag(values(sheet, index))]
    named = [index for index in _headed(sheet, headings.LABEL) if index in free]
    column = _only(path, sheet, _prefer_names(sheet, named), "label")
    ticked = [index for index in flags if any(values(sheet, index))]
    if column in ticked and len(ticked) > 1 and wanted != LabelKind.ONE_CLASS:
        if wanted is None:
            raise ResnetkitError(
                f"{path} has the 0/1 columns {listing(sheet.header[index] for index in ticked)}. If each is a class, "
                f"pass --task multilabel; if '{sheet.header[column]}' alone is the label, pass --task classify."
            )
        column = None
    if column is None and len(others) == 1:
        column = others[0]
    for group in headings.LIKELY_LABEL if flags != others else ():
        if column is None:
            column = _only(
                path, sheet, [index for index in _headed(sheet, group) if index in others], "label"
            )
    if column is not None:
        return LabelColumns(column, [], [index for index in others if index != column])
    for index in others:
        if index not in flags:
            line, cells = next(row for row in sheet.rows if row[1][index].lower() not in YES | NO)
            if headings.has_coordinates(cells[index]):
                raise ResnetkitError(
                    f"{path} has no column named 'label', and '{sheet.header[index]}' seems to hold coordinates "
                    f"(line {line} has '{cells[index][:60]}'). Give boxes a row each, with the columns image, label, "
                    "xmin, ymin, xmax and ymax. For labels of whole images, put them in a column named 'label'."
                )
            raise ResnetkitError(
                f"{path} has no column named 'label', and '{sheet.header[index]}' is not a column of 0 and 1 "
                f"(line {line} has '{cells[index][:60]}'). Name the label column 'label', or keep only 0/1 columns."
            )
    if not flags or len({tidy(sheet.header[index]) for index in flags}) < len(flags):
        raise ResnetkitError(
            f"{path} needs a column named 'label', or one 0/1 column for each class."
        )
    return LabelColumns(
        None,
        flags,
        [index for index in free if index not in flags and is_flag(values(sheet, index))],
    )


def _prefer_names(sheet: Sheet, found: list[int]) -> list[int]:
    """Of two label columns that agree, where one has numbers and the other their names, the names."""
    if len(found) == 2:
        first, second = (values(sheet, index) for index in found)
        worded = [index for index in found if not all(map(str.isdecimal, values(sheet, index)))]
        if len(worded) == 1 and len(set(zip(first, second, strict=True))) == len(set(first)) == len(
            set(second)
        ):
            return worded
    return found
