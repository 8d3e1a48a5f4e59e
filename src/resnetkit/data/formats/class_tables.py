"""Tables of whole images' labels: CSV, xlsx, text lists and JSON records; one, or one a split."""

import itertools
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes as class_names
from resnetkit.data import predicted, vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.formats import coordinates, label_files, tables
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.formats.tables import Table, TableOpener
from resnetkit.data.parsing import documents, headings, sheets
from resnetkit.data.parsing.sheets import Sheet
from resnetkit.data.pipeline import class_files, splits
from resnetkit.data.pipeline.records import Inventory, Item, Label, Request
from resnetkit.data.tree import Tree, file_name, folder_of, normalised

LAYOUT = "table"
SUFFIXES = (*sheets.SUFFIXES, *tables.RECORD_SUFFIXES, ".txt")
ROBOFLOW_TABLE = "_classes.csv"
HUGGING_FACE_TABLES = ("metadata.csv", "metadata.jsonl")
PREDICT_HEADER = ["path", "label", "score", "error"]
TICKS = documents.YES | {"x", "✓", "✔"}
FLAGS = TICKS | documents.NO
SCORE = re.compile(r"-?[01](\.0*)?|0?\.\d+")  # in place of a flag: uncertain, or a probability


@dataclass(frozen=True)
class LabelColumns:
    positions: list[int]
    are_flags: bool = False  # whether each is a 0/1 column for the class that heads it
    unused: Sequence[int] = ()


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    if request.wants_objects:
        return None
    names = label_files.for_many_images(tree, *SUFFIXES)
    if tree.file and names and vocabulary.SUBMISSION.search(tree.file):
        raise ResnetkitError(
            f"{tree.path} is an example submission, whose labels are made up. "
            "Give the training table."
        )
    if not tree.file and vocabulary.is_wrapper(tree):
        names = [name for name in names if "/" not in name]

    opener = TableOpener(tree, request, most_rows=tables.SAMPLED_ROWS)
    opened: list[Table] = []
    failures = {}
    for name in names:
        try:
            opened += filter(None, [_open(opener, name)])
        except ResnetkitError as error:
            failures[name] = error
    chosen = opened if tree.file else _with_labels(opener, opened)
    for name, failure in failures.items():
        if not chosen or _could_be_one_of(chosen, name):  # its split must not vanish unnoticed
            raise failure
    if not chosen:
        return None
    has_images = any(map(opener.lists_images, chosen))
    confidence = Confidence.LABEL_FILES if has_images else Confidence.HINT
    return FormatMatch(tree, [table.name for table in chosen], False, confidence)


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT)
    files = splits.one_file_for_each(inventory, splits.of_label_files(inventory, match.files))
    opener = TableOpener(match.tree, request, inventory.notes)
    opened = {name: _open(opener, name) for name in files}
    parse(inventory, [(table, files[name]) for name, table in opened.items() if table], request)

    first = next(iter(files))
    inventory.used_files.update(files)
    inventory.path = match.tree.root / first if len(files) == 1 else match.tree.path
    if file_name(first) == ROBOFLOW_TABLE:
        inventory.layout = "Roboflow classes"
    elif file_name(first).lower() in HUGGING_FACE_TABLES:
        inventory.layout = "Hugging Face imagefolder"
    elif inventory.predicted_files:
        inventory.layout = "table of predictions"
    elif len({item.origin for item in inventory.items}) > 1:
        inventory.layout = "a table for each split"
    if first.lower().endswith(".txt"):
        inventory.class_names = _names_of_folders(inventory.items)
    return inventory


FORMAT = Format(
    "table", LAYOUT, "a table with columns of images and labels", detect, read, has_columns=True
)


def _open(opener: TableOpener, name: str) -> Table | None:
    sheet = opener.sheet(name)
    if sheet is None or is_for_boxes(sheet, opener.request):
        return None
    if headings.first(sheet.header, ["encodedpixels"]):
        raise ResnetkitError(
            f"{opener.tree.root / name} holds Kaggle's run-length masks, which are not read. "
            "Convert them to COCO."
        )
    return opener.table(name, sheet)


def is_for_boxes(sheet: Sheet, request: Request) -> bool:
    """Return whether a table has boxes, and is not asked for the plain labels in one column."""
    if not coordinates.has_boxes(sheet):
        return False
    stated = [headings.key(name) for name in request.options.label_columns]
    positions = headings.positions(sheet.header, stated or headings.LABEL)
    labels = [row[at] for _, row in sheet.rows[: tables.SAMPLED_ROWS] for at in positions]
    is_asked = request.wanted is not None or request.options.layout == LAYOUT
    is_asked = is_asked or bool(stated and not coordinates.lists_boxes(sheet))
    return not (is_asked and positions) or any(map(coordinates.is_shape, labels))


def _with_labels(opener: TableOpener, opened: list[Table]) -> list[Table]:
    """Return those of a folder's tables that label its images, in their most usual format."""
    candidates = []
    for table in opened:
        is_class_list = headings.first(table.header, ["name"]) and _names_classes(table)
        if not is_class_list and not _has_only_splits(table):
            candidates.append(table)
    # Other tables in a download describe its classes, or images that are not here.
    with_images = list(filter(opener.lists_images, candidates))
    with_images = [table for table in with_images if not _names_classes(table)] or with_images
    # If no table's images are here, one with a label column is read, to report them as missing.
    headed = [table for table in candidates if headings.first(table.header, headings.LABEL)]
    spreadsheets = [t for t in with_images or headed if t.path.suffix.lower() in sheets.SUFFIXES]
    return spreadsheets or with_images


def _names_classes(table: Table) -> bool:
    return bool(class_files.read_map(table.path, set()))


def _has_only_splits(table: Table) -> bool:
    others = _other_columns(table, ())
    if len(others) != 1:
        return False
    named = set(map(vocabulary.split_named, set(table.sheet.column(others[0]))))
    are_splits = None not in named and vocabulary.has_training_and_held_out(named)
    is_headed = headings.key(table.header[others[0]]) in headings.SPLIT
    are_numbers = all(map(str.isdecimal, table.sheet.column(others[0])))
    return are_splits or is_headed or (are_numbers and splits.is_named_as_splits(table.name))


def _could_be_one_of(chosen: list[Table], name: str) -> bool:
    has_same_suffix = name.lower().endswith(chosen[0].path.suffix.lower())
    return has_same_suffix and ("/" not in name or vocabulary.split_of_file(name) is not None)


def parse(
    inventory: Inventory, tables_with_splits: list[tuple[Table, str | None]], request: Request
) -> None:
    """Add the tables' rows. The first table decides which columns hold the labels."""
    (first, first_split), *later = tables_with_splits
    inventory.paths_may_start_outside = True
    columns = _label_columns(first, request)
    _report_unused_columns(inventory, first, columns)
    if len(columns.positions) == 1 and not columns.are_flags:
        inventory.label_heading = first.header[columns.positions[0]]

    labelled = []
    for table, split in later:
        matching = _matching_columns(table, first, columns, request)
        if matching:
            labelled.append((table, matching, split))
        else:
            inventory.report_unlabelled_split(table.name, len(table.sheet.rows))
    _add_rows(inventory, first, columns, first_split if labelled else None)
    for table, matching, split in labelled:
        _add_rows(inventory, table, matching, split)
    splits.train_on_the_rest(inventory)


def _add_rows(inventory: Inventory, table: Table, columns: LabelColumns, split: str | None) -> None:
    if predicted.has_their_columns(table.header):
        inventory.predicted_files.add(table.name)
    group_column = _group_column(table)
    for line, row in table.sheet.rows:
        if not row[table.image_column]:
            inventory.report("missing", f"{table.name}:{line}", "the row names no image")
            continue
        item = inventory.add(table.item((line, row), split, group_column))
        if columns.are_flags:
            ticked = (at for at in columns.positions if row[at].lower() in TICKS)
            item.labels = tuple(table.header[position] for position in ticked)
        else:
            texts = [row[position] for position in columns.positions if row[position]]
            if any("\n" in text for text in texts):
                raise tables.stray_quote(table.path, line)
            item.labels = tuple(texts)


def _other_columns(table: Table, taken: Collection[int | None]) -> list[int]:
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


def _group_column(table: Table) -> int | None:
    """Return the column headed `group`, unless it holds the labels or is one class's flags."""
    position = table.only(headings.positions(table.header, headings.GROUP), "group")
    if position is None:
        return None
    others = [table.header[at] for at in _other_columns(table, (table.split_column, position))]
    others = list(itertools.filterfalse(headings.names_an_image, others))
    is_a_class = _is_flag(table, position) and not headings.first(others, headings.LABEL)
    return position if others and not is_a_class else None


def _label_columns(table: Table, request: Request) -> LabelColumns:
    stated = table.stated_columns(request)
    if stated:
        others = [position for position in stated if not _is_flag(table, position)]
        if len(stated) > 1 and others and all(_is_nearly_flag(table, at) for at in others):
            raise _stray_cell(table, others[0])
        return LabelColumns(stated, are_flags=len(stated) > 1 and not others)
    if table.header[: len(PREDICT_HEADER)] == PREDICT_HEADER:
        return LabelColumns([PREDICT_HEADER.index("label")])
    every_other = _other_columns(table, ())
    if table.path.name == ROBOFLOW_TABLE and all(_is_flag(table, at) for at in every_other):
        # Each column is a class, whatever it is called, but for Roboflow's own for no class.
        classes = [
            at for at in every_other if table.header[at].lower() not in vocabulary.UNLABELLED
        ]
        return LabelColumns(classes, are_flags=True)

    free = _other_columns(table, (table.split_column, _group_column(table)))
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
        f"--label-column {shlex.quote(suggested)}. Its columns are {listing(table.header, 20)}."
    )
    if len(unknown) >= 4:
        message += (
            " For boxes, name those of left, top, right, bottom and label with --box-columns."
        )
    return ResnetkitError(message)


def _matching_columns(
    table: Table, first: Table, columns: LabelColumns, request: Request
) -> LabelColumns | None:
    """Return a later table's columns of labels, or None if its split has none."""
    keys = [headings.key(first.header[position]) for position in columns.positions]
    positions = headings.positions(table.header, keys)
    if columns.are_flags and positions and not request.options.label_columns:
        positions = _label_columns(table, request).positions  # it may have other classes too
    elif not positions and not columns.are_flags:
        positions = headings.positions(table.header, headings.LABEL)[:1]
    return LabelColumns(positions, columns.are_flags) if positions else None


def _report_unused_columns(inventory: Inventory, table: Table, columns: LabelColumns) -> None:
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


def _names_of_folders(items: list[Item]) -> dict[Label, str] | None:
    """In lists such as `cat/1.jpg 0`, return the folder that each class number belongs to."""
    labelled = [item for item in items if len(item.labels) == 1]
    numbers = [str(item.labels[0]) for item in labelled]
    names = [tidy(file_name(folder_of(normalised(item.image)))) for item in labelled]
    are_classes = len(set(names)) > 1 and all(names) and not vocabulary.layout_parts(set(names))
    if (
        are_classes
        and all(map(str.isdecimal, numbers))
        and class_names.is_one_to_one(numbers, names)
    ):
        return dict(zip(numbers, names, strict=True))
    return None
