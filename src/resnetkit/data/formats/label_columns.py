"""Which columns of a table hold whole images' labels, and which their groups."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError, as_typed, listing
from resnetkit.data import vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.formats import coordinates, tables
from resnetkit.data.formats.tables import Table
from resnetkit.data.parsing import documents, headings
from resnetkit.data.pipeline.records import Inventory, Request

ROBOFLOW_TABLE = "_classes.csv"
PREDICT_HEADER = ["path", "label", "score", "error"]
TICKS = documents.YES | {"x", "✓", "✔"}
FLAGS = TICKS | documents.NO
SCORE = re.compile(r"-?[01](\.0*)?|0?\.\d+")  # in place of a flag: uncertain, or a probability


@dataclass(frozen=True)
class LabelColumns:
    positions: list[int]
    are_flags: bool = False  # whether each is a 0/1 column for the class that heads it
    unused: Sequence[int] = ()


def of(table: Table, request: Request) -> LabelColumns:
    """Return the columns that --label-column names, or else those that the headings show."""
    stated = table.stated_columns(request)
    if stated:
        others = [position for position in stated if not _is_flag(table, position)]
        if len(stated) > 1 and others and all(_is_nearly_flag(table, at) for at in others):
            raise _stray_cell(table, others[0])
        return LabelColumns(stated, are_flags=len(stated) > 1 and not others)
    if table.header[: len(PREDICT_HEADER)] == PREDICT_HEADER:
        return LabelColumns([PREDICT_HEADER.index("label")])
    every_other = other_columns(table, ())
    if table.path.name == ROBOFLOW_TABLE and all(_is_flag(table, at) for at in every_other):
        # Each column is a class, whatever it is called, but for Roboflow's own for no class.
        classes = [
            at for at in every_other if table.header[at].lower() not in vocabulary.UNLABELLED
        ]
        return LabelColumns(classes, are_flags=True)

    free = other_columns(table, (table.split_column, group_column(table)))
    candidates = [at for at in free if not headings.names_an_image(table.header[at])]
    candidates = candidates or [position for position in free if _could_be_classes(table, position)]
    flags = [position for position in candidates if _is_flag(table, position)]
    position = _one_label_column(table, candidates, flags, request.wanted)
    if position is not None:
        return LabelColumns([position], unused=[at for at in candidates if at != position])

    unused = [at for at in candidates if at not in flags]
    is_group = headings.LIKELY_GROUP.fullmatch
    unknown = [at for at in unused if not is_group(headings.key(table.header[at]))]
    if flags and unknown and all(_is_nearly_flag(table, position) for position in unknown):
        raise _stray_cell(table, unknown[0])
    if unknown:
        raise _no_label_column(table, unknown, flags)
    if not flags or len({tidy(table.header[position]) for position in flags}) < len(flags):
        raise ResnetkitError(
            f"{table.path} needs a column named 'label', or one 0/1 column for each class."
        )
    unused += [at for at in free if at not in candidates and _is_flag(table, at)]
    return LabelColumns(flags, are_flags=True, unused=unused)


def matching(
    table: Table, first: Table, columns: LabelColumns, request: Request
) -> LabelColumns | None:
    """Return a later table's columns of labels, or None if its split has none."""
    keys = [headings.key(first.header[position]) for position in columns.positions]
    positions = headings.positions(table.header, keys)
    if columns.are_flags and positions and not request.options.label_columns:
        positions = of(table, request).positions  # it may have other classes too
    elif not positions and not columns.are_flags:
        positions = headings.positions(table.header, headings.LABEL)[:1]
    return LabelColumns(positions, columns.are_flags) if positions else None


def report_unused(inventory: Inventory, table: Table, columns: LabelColumns) -> None:
    unused = [table.header[position] for position in columns.unused]
    if not unused:
        return
    used = "the 0/1 columns" if columns.are_flags else f"'{table.header[columns.positions[0]]}'"
    detail = f"labels come from {used}, and not from {listing(unused)}"
    for heading in unused:
        if headings.LIKELY_GROUP.fullmatch(headings.key(heading)):
            detail += (
                f". To keep the images of each '{heading}' on one side of a split, "
                "name that column 'group'"
            )
            break
    inventory.report("ignored", table.name, detail)


def group_column(table: Table) -> int | None:
    """Return the column headed `group`, unless it holds the labels or is one class's flags."""
    position = table.only(headings.positions(table.header, headings.GROUP), "group")
    if position is None:
        return None
    others = other_columns(table, (table.split_column, position))
    others = [at for at in others if not headings.names_an_image(table.header[at])]
    has_label_column = headings.first((table.header[at] for at in others), headings.LABEL)
    is_beside_flags = any(_is_flag(table, at) for at in others) and not has_label_column
    is_a_class = is_beside_flags and _is_flag(table, position)
    return position if others and not is_a_class else None


def other_columns(table: Table, taken: Collection[int | None]) -> list[int]:
    """Return the columns besides the images, the rows' numbers and those that are `taken`."""
    excluded = (table.image_column, *taken)
    positions = [position for position in range(len(table.header)) if position not in excluded]
    return [position for position in positions if not _numbers_the_rows(table, position)]


def _numbers_the_rows(table: Table, position: int) -> bool:
    if not headings.is_row_number(table.header[position]):
        return False
    return all(map(str.isdecimal, filter(None, table.sheet.column(position))))


def _is_flag(table: Table, position: int) -> bool:
    values = {cell.lower() for cell in set(table.sheet.column(position))}
    return values <= FLAGS or values <= {"1", "-1"}  # CelebA's no is -1


def _is_nearly_flag(table: Table, position: int) -> bool:
    filled = [cell.lower() for cell in table.sheet.column(position) if cell]
    return 2 * sum(cell in FLAGS or bool(SCORE.fullmatch(cell)) for cell in filled) > len(filled)


def _could_be_classes(table: Table, position: int) -> bool:
    """Judge a second column headed like an image's. In `Image,Id`, repeated ids are classes."""
    repeats = len(set(table.sheet.column(position))) < len(table.sheet.rows)
    return repeats or headings.key(table.header[position]) == "name"


def _one_label_column(
    table: Table, candidates: list[int], flags: list[int], wanted: LabelKind | None
) -> int | None:
    """Return the one column of labels, or None if there is rather a 0/1 column for each class."""

    def headed(tier: Collection[str]) -> int | None:
        positions = [at for at in headings.positions(table.header, tier) if at in candidates]
        return tables.label_column(table, positions)

    position = headed(headings.LABEL)
    filled_flags = [at for at in flags if any(table.sheet.column(at))]
    if position in filled_flags and len(filled_flags) > 1 and wanted is not LabelKind.ONE_CLASS:
        if wanted is not None:
            return None
        raise ResnetkitError(
            f"{table.path} has the 0/1 columns {listing(table.header[at] for at in filled_flags)}. "
            "If each is a class, pass --task multilabel; otherwise name the labels with "
            "--label-column."
        )
    if position is None and len(candidates) == 1:
        return candidates[0]
    for tier in (headings.LIKELY_LABEL, headings.CLASS_NUMBER):
        if position is None and flags != candidates:
            position = headed(tier)
    return position


def _first_other_cell(table: Table, position: int) -> tuple[int, str]:
    """Return the line and the start of a column's first cell that is no flag."""
    line, row = next(row for row in table.sheet.rows if row[1][position].lower() not in FLAGS)
    return line, row[position][:60]


def _stray_cell(table: Table, position: int) -> ResnetkitError:
    line, cell = _first_other_cell(table, position)
    return ResnetkitError(
        f"{table.path}: '{table.header[position]}' is not a column of 0 and 1 (line {line} has "
        f"'{cell}'). Write 0 or 1 in each such cell, or take out those rows."
    )


def _no_label_column(table: Table, unknown: list[int], flags: list[int]) -> ResnetkitError:
    """Refuse a table with `unknown` columns, and suggest the one that looks most like classes."""

    def unlikeness(position: int) -> tuple[bool, bool, int]:
        values = set(table.sheet.column(position))
        return len(values) < 2, all(map(str.isdecimal, values)), len(values)

    position = min(unknown, key=unlikeness)
    line, cell = _first_other_cell(table, position)
    heading, example = table.header[position], f"line {line} has '{cell}'"
    if coordinates.is_shape(cell):
        return ResnetkitError(
            f"{table.path} has no column named 'label', and '{heading}' seems to hold coordinates "
            f"({example}). Give boxes a row each, with the columns image, label, xmin, ymin, xmax "
            "and ymax. For labels of whole images, name their column with --label-column."
        )
    if not heading:
        return ResnetkitError(
            f"{table.path} has no column named 'label', and column {position + 1} has no heading "
            f"({example}). Give it one."
        )
    suggested = ",".join(table.header[at] for at in flags) if len(flags) > 1 else heading
    message = (
        f"{table.path} has no column named 'label', and '{heading}' is not a column of 0 and 1 "
        f"({example}). Name the column of labels, or the 0/1 columns, as in "
        f"--label-column {as_typed(suggested)}. Its columns are {listing(table.header, 20)}."
    )
    if len(unknown) >= 4:
        message += (
            " For boxes, name those of left, top, right, bottom and label with --box-columns."
        )
    return ResnetkitError(message)
