"""Tables of whole images' labels: CSV, xlsx, text lists and JSON records; one, or one a split."""

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import classes as class_names
from resnetkit.data import predicted, vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.formats import coordinates, label_columns, label_files, tables
from resnetkit.data.formats.label_columns import LabelColumns
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.formats.tables import Table, TableOpener
from resnetkit.data.parsing import headings, sheets
from resnetkit.data.parsing.sheets import Sheet
from resnetkit.data.pipeline import class_files, splits
from resnetkit.data.pipeline.records import Inventory, Item, Label, Request
from resnetkit.data.tree import Tree, file_name, folder_of, normalised

LAYOUT = "table"
SUFFIXES = (*sheets.SUFFIXES, *tables.RECORD_SUFFIXES, ".txt")
HUGGING_FACE_TABLES = ("metadata.csv", "metadata.jsonl")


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
    if file_name(first) == label_columns.ROBOFLOW_TABLE:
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
    others = label_columns.other_columns(table, ())
    if table.split_column is not None and splits.is_named_as_splits(table.name):
        return headings.first(table.header, *headings.LABEL_TIERS) is None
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
    columns = label_columns.of(first, request)
    label_columns.report_unused(inventory, first, columns)
    if len(columns.positions) == 1 and not columns.are_flags:
        inventory.label_heading = first.header[columns.positions[0]]

    labelled = []
    for table, split in later:
        matching = label_columns.matching(table, first, columns, request)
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
    group_column = label_columns.group_column(table)
    for line, row in table.sheet.rows:
        if not row[table.image_column]:
            inventory.report("missing", f"{table.name}:{line}", "the row names no image")
            continue
        item = inventory.add(table.item((line, row), split, group_column))
        if columns.are_flags:
            ticked = (at for at in columns.positions if row[at].lower() in label_columns.TICKS)
            item.labels = tuple(table.header[position] for position in ticked)
        else:
            texts = [row[position] for position in columns.positions if row[position]]
            if any("\n" in text for text in texts):
                raise tables.stray_quote(table.path, line)
            item.labels = tuple(texts)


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
