"""Which of a folder's files are its tables of labels, and which split each one describes."""

from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT
from resnetkit.data.readers import names, sheets
from resnetkit.data.readers.claims import Claim, Request
from resnetkit.data.readers.directories import entries
from resnetkit.data.readers.tables import columns, headings, label_maps
from resnetkit.data.readers.tables.locating import Locator
from resnetkit.data.readers.tables.opening import SUFFIXES, open_table
from resnetkit.data.readers.tables.rows import Table, from_tables

MAX_FILES_OF_A_KIND = 30  # in one folder; past it, they are taken for a file beside each image


def claim(path: Path, request: Request) -> Claim | None:
    if request.wanted and request.wanted.has_objects:
        return None
    root = path if path.is_dir() else path.parent
    locator, problems = Locator(root), list[Problem]()
    tables = (
        _in_folder(root, locator, request, problems)
        if path.is_dir()
        else _in_file(path, locator, request)
    )
    if not tables:
        return None
    dataset = from_tables(tables[0].path if len(tables) == 1 else path, tables, request, locator)
    dataset = replace(dataset, problems=problems + dataset.problems)
    request.used_files.update(table.path for table in tables)
    files = [_name(table.path, root) for table in tables]
    layout = "a table for each split" if len(dataset.splits) > 1 < len(tables) else "table"
    layout = layout if tables[0].layout == "table" else tables[0].layout
    return Claim(layout, ", ".join(files), lambda: dataset, files[0])


def _name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()


def _in_file(path: Path, locator: Locator, request: Request) -> list[Table]:
    if path.suffix.lower() not in SUFFIXES:
        return []
    if names.SUBMISSION.search(path.name):
        raise ResnetkitError(
            f"{path} is an example submission, whose labels are made up. Give the training table."
        )
    table = open_table(path, locator, request)
    return [table] if table else []


def _in_folder(
    root: Path, locator: Locator, request: Request, problems: list[Problem]
) -> list[Table]:
    tables, failures = [], []
    for path, split in _candidates(root):
        try:
            table = open_table(path, locator, request)
        except ResnetkitError as error:
            failures.append((path, split, error))
            continue
        if table and "name" in map(headings.key, table.sheet.header) and _names_classes(path):
            continue
        if table and _has_only_splits(table):  # it is read once the labels are known
            continue
        if table:
            tables.append(replace(table, split=split))
        elif split != UNSPLIT and (
            path.suffix.lower() in sheets.SUFFIXES or path.stem.lower() in SPLIT_NAMES
        ):
            problems.append(
                Problem("ignored", _name(path, root), "it does not list images with their labels")
            )
    # Other tables in a download describe its classes, or images that are not here.
    located = [table for table in tables if _lists_images(table, locator)]
    located = [table for table in located if not _names_classes(table.path)] or located
    # If no table's images are here, one that has a label column is read all the same, to report them as missing.
    with_labels = [
        table
        for table in tables
        if headings.LABEL.intersection(map(headings.key, table.sheet.header))
    ]
    spreadsheets = [
        table for table in located or with_labels if table.path.suffix.lower() in sheets.SUFFIXES
    ]
    chosen = _one_for_each_split(
        root, spreadsheets or located
    )  # the same labels may come in several formats
    for path, split, failure in failures:
        could_be_part = path.parent == root or split != UNSPLIT
        if not chosen or (could_be_part and path.suffix.lower() == chosen[0].path.suffix.lower()):
            raise failure
        problems.append(Problem("ignored", _name(path, root), str(failure).rstrip(".")))
    for table in tables:
        if all(table.path != other.path for other in chosen) and not _names_classes(table.path):
            detail = f"labels come from {listing(_name(other.path, root) for other in chosen)}"
            problems.append(Problem("ignored", _name(table.path, root), detail))
    return chosen


def _has_only_splits(table: Table) -> bool:
    header = table.sheet.header
    others = [
        at
        for at, name in enumerate(header)
        if at != table.image_column and not headings.is_row_number(name)
    ]
    if len(others) != 1:
        return False
    splits = {SPLIT_NAMES.get(cell.lower()) for cell in columns.values(table.sheet, others[0])}
    return headings.key(header[others[0]]) in headings.SPLIT or {"train"} < splits <= {
        "train",
        "val",
        "test",
    }


def _lists_images(table: Table, locator: Locator) -> bool:
    listed = columns.values(table.sheet, table.image_column)
    return locator.has_paths(table.path, listed) or any(map(locator.could_name, listed))


def _names_classes(path: Path) -> bool:
    return bool(label_maps.NAME.fullmatch(path.name) and label_maps.read(path, set()))


def _candidates(root: Path) -> list[tuple[Path, str]]:
    """The files that could be tables, each with the split that its folder or its name mentions."""
    places: dict[str, str | None] = {"": None}
    for folder in () if names.is_wrapper(root) else entries(root)[0]:
        split = names.split_of(folder)
        if split or names.is_annotation_folder(folder) or names.is_image_folder(folder):
            places |= dict.fromkeys((f"{folder}/", names.undoubled(root, f"{folder}/")), split)
    found = []
    for prefix, split in places.items():
        files = list(filter(names.may_hold_labels, entries(root / prefix)[1]))
        for suffix in SUFFIXES:
            own = [name for name in files if name.lower().endswith(suffix)]
            if len(own) <= MAX_FILES_OF_A_KIND:
                found += [(root / prefix / name, split or _split_of_file(name)) for name in own]
    return [(path, split) for path, split in found if path.is_file()]


def _split_of_file(name: str) -> str:
    return "val" if Path(name).stem.lower() == "dev" else names.split_of(name) or UNSPLIT


def _one_for_each_split(root: Path, tables: list[Table]) -> list[Table]:
    if all(
        table.split != "train" for table in tables
    ):  # then labels.csv, beside test.csv, is the training table
        tables = [
            replace(table, split="train") if table.split == UNSPLIT else table for table in tables
        ]
    chosen = []
    for split in ("train", "val", "test"):
        own = [table for table in tables if table.split == split]
        # Beside train.csv, a download may have train_metadata.csv and the like.
        own = [table for table in own if table.path.stem.lower() in SPLIT_NAMES] or own
        if len(own) > 1:
            files = listing(_name(table.path, root) for table in own)
            raise ResnetkitError(
                f"{root} has more than one source of labels: {files}. Give the path of one of them."
            )
        chosen += own
    return [replace(chosen[0], split=UNSPLIT)] if len(chosen) == 1 else chosen
