"""From the header and rows of one or more tables to a Dataset."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data import groups
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import UNSPLIT, Dataset
from resnetkit.data.readers import labelled, predictions, split_folders
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.labelled import Labelled
from resnetkit.data.readers.names import UNLABELLED, split_of
from resnetkit.data.readers.sheets import Sheet
from resnetkit.data.readers.tables import cells, columns, headings, label_maps, not_classes
from resnetkit.data.readers.tables.columns import LabelColumns
from resnetkit.data.readers.tables.locating import Locator, normalised
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource

ROBOFLOW_TABLE = "_classes.csv"


@dataclass(frozen=True)
class Table:
    path: Path
    sheet: Sheet
    image_column: int
    split: str = UNSPLIT  # of every row, unless there is a split column
    layout: str = "table"
    is_predicted: bool = False


def from_rows(
    origin: Path, sheet: Sheet, request: Request, source: ImageSource | None = None
) -> Dataset:
    """The data set that one table describes. `origin` names it in messages, and need not exist.

    With a `source`, the image column holds that source's names. Without one, it holds paths from `origin`'s folder.
    """
    locator = None if source else Locator(origin.parent)
    if headings.is_for_boxes(sheet, request.wanted):
        raise ResnetkitError(
            f"{origin} has columns of boxes, so it does not give labels of whole images."
        )
    if (column := columns.image_column(origin, sheet, locator)) is None:
        raise ResnetkitError(
            f"{origin} has no column of images among {listing(sheet.header)}. Name one 'image'."
        )
    table = Table(origin, sheet, column, is_predicted=predictions.has_their_columns(sheet.header))
    return from_tables(origin, [table], request, source or Locator(origin.parent))


def from_tables(
    origin: Path, tables: Sequence[Table], request: Request, images: ImageSource | Locator
) -> Dataset:
    """The first table decides which columns hold labels. A later one without them is a split with no labels."""
    problems: list[Problem] = []
    chosen = [(tables[0], _label_columns(tables[0], request))]
    for table in tables[1:]:
        if own := _matching_columns(table, *chosen[0], request):
            chosen.append((table, own))
        else:
            problems.append(labelled.unlabelled_split(table.path.name, len(table.sheet.rows)))
    if len(chosen) == 1 and tables[0].split == "train":
        chosen = [(replace(tables[0], split=UNSPLIT), chosen[0][1])]
    labels = _labels(chosen, request, problems)
    locator = images if isinstance(images, Locator) else None
    names: dict[str, str] = {}
    if locator and origin.exists():
        places = dict.fromkeys([locator.root, *(table.path.parent for table in tables)])
        used = {label for row in labels for label in row} - labelled.PLACEHOLDERS
        names = label_maps.find(places, {table.path for table in tables}, used, request, problems)
        labels = [[names.get(label, label) for label in row] for row in labels]
    remaining = iter(labels)
    rows, predicted = list[Labelled](), list[str]()
    for table, _ in chosen:
        table_rows = _rows(table, remaining, locator, problems)
        rows += table_rows
        if table.is_predicted:
            predicted += [row.name for row in table_rows]
    if len({row.split == UNSPLIT for row in rows}) > 1:
        rows = [replace(row, split="train") if row.split == UNSPLIT else row for row in rows]
    elif locator and rows and rows[0].split == UNSPLIT:
        rows = split_folders.of_listed(tables[0].path, rows, problems)
    if tables[0].path.suffix.lower() == ".txt":
        rows = label_maps.named_by_folders(rows)
    source = Files(images.root) if isinstance(images, Locator) else images
    dataset = labelled.assemble(origin, rows, source, request.wanted, problems)
    dataset = groups.assigned(dataset, {row.name: row.group for row in rows if row.group})
    return replace(
        predictions.marked(dataset, predicted),
        class_numbers={name: number for number, name in names.items()},
    )


def _label_columns(table: Table, request: Request) -> LabelColumns:
    header = table.sheet.header
    others = [index for index in range(len(header)) if index != table.image_column]
    if table.path.name == ROBOFLOW_TABLE and all(
        columns.is_flag(columns.values(table.sheet, at)) for at in others
    ):
        # Every other column is a class, whatever it is called, except Roboflow's own for images that have none.
        return LabelColumns(
            None, [index for index in others if header[index].lower() not in UNLABELLED], []
        )
    taken = (table.image_column, columns.split_column(table.path, table.sheet))
    group = columns.group_column(table.path, table.sheet, taken)
    return columns.label_columns(table.path, table.sheet, (*taken, group), request.wanted)


def _matching_columns(
    table: Table, first: Table, like: LabelColumns, request: Request
) -> LabelColumns | None:
    keys = [headings.key(heading) for heading in table.sheet.header]
    if like.column is None:
        shared = {headings.key(first.sheet.header[index]) for index in like.flags}.intersection(
            keys
        )
        own = _label_columns(table, request) if shared else None
        return (
            own
            if own is None or own.column is None
            else LabelColumns(None, [own.column], own.unused)
        )
    if (heading := headings.key(first.sheet.header[like.column])) in keys:
        return LabelColumns(keys.index(heading), [], [])
    named = [index for index, key in enumerate(keys) if key in headings.LABEL]
    return LabelColumns(named[0], [], []) if len(named) == 1 else None


def _labels(
    chosen: list[tuple[Table, LabelColumns]], request: Request, problems: list[Problem]
) -> list[list[str]]:
    """The labels of every row of every table, in order. All the tables' cells are interpreted in the same way."""
    first, own = chosen[0]
    header = first.sheet.header
    if own.unused:
        used = "the other 0/1 columns" if own.column is None else f"'{header[own.column]}'"
        detail = f"labels come from {used}, and not from {listing(header[index] for index in own.unused)}"
        for heading in (header[index] for index in own.unused):
            if groups.LIKELY_HEADING.fullmatch(headings.key(heading)):
                detail += f". To keep the images of each '{heading}' on one side of a split, name that column 'group'"
                break
        problems.append(Problem("ignored", first.path.name, detail))
    if own.column is None:
        return [
            [
                tidy(table.sheet.header[index])
                for index in at.flags
                if row[index].lower() in columns.YES
            ]
            for table, at in chosen
            for _, row in table.sheet.rows
        ]
    texts = [
        cell
        for table, at in chosen
        if at.column is not None
        for cell in columns.values(table.sheet, at.column)
    ]
    labels = cells.labels(first.path, header[own.column], texts, request, problems)
    if all(len(row) < 2 for row in labels):
        not_classes.refuse(
            first.path,
            header[own.column],
            ["".join(row) for row in labels],
            request.wanted,
            problems,
        )
    return labels


def _rows(
    table: Table, labels: Iterator[list[str]], locator: Locator | None, problems: list[Problem]
) -> list[Labelled]:
    path, sheet = table.path, table.sheet
    split_column = None if path.name == ROBOFLOW_TABLE else columns.split_column(path, sheet)
    group_column = columns.group_column(path, sheet, (table.image_column, split_column))
    rows = []
    for (line, row), listed in zip(sheet.rows, labels, strict=False):
        if not (name := row[table.image_column]):
            problems.append(Problem("missing", f"{path.name}:{line}", "the row names no image"))
            continue
        if "\n" in name + "".join(listed):
            raise ResnetkitError(
                f"{path}, line {line}: a name runs over several lines. Look for a stray quote."
            )
        split = table.split
        if split_column is not None:
            split = columns.split_in(path, line, sheet.header[split_column], row[split_column])
        group = "" if group_column is None else tidy(row[group_column])
        rows.append(Labelled(normalised(name) if locator else name, listed, split, group=group))
    if locator is None:
        return rows
    by_split = defaultdict(list)
    for one in rows:
        by_split[one.split].append(one.name)
    files = {
        split: locator.locate(
            path, dict.fromkeys(names), split_of(path.stem) if split == UNSPLIT else split
        )
        for split, names in by_split.items()
    }
    return [
        replace(
            one, name=files[one.split].get(one.name, one.name), found=one.name in files[one.split]
        )
        for one in rows
    ]
