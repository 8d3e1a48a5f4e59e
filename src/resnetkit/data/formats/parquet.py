"""Parquet files with the images inside, as the Hugging Face hub has them; or with their paths."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.formats import coordinates, hugging_face, shards, value_tables
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import headings, hub_cards, sheets
from resnetkit.data.parsing.hub_cards import ClassNames
from resnetkit.data.parsing.parquet_files import ParquetFile
from resnetkit.data.pipeline import records
from resnetkit.data.pipeline.records import Inventory, Item, Labels, Order, Request
from resnetkit.data.sources.packed import Packed, Spooled
from resnetkit.data.sources.scratch import Scratch
from resnetkit.data.tree import Tree, file_name, is_image

LAYOUT = "Parquet"
SUFFIXES = (".parquet", ".parq", ".pq")
HUB_FILES = ("dataset_info.json", "dataset_infos.json")  # they repeat what the Parquet files say
MAX_ROWS = 20_000_000
BOX_HEADINGS = (*headings.OBJECTS, *headings.BOX, "xmin", "x1")
IMAGE_TIERS = (*headings.IMAGE, ("jpg", "png"))
NAME_TIERS = (*headings.IMAGE[:2], ("name",))


@dataclass
class _Roles:
    """What each column of a file with images inside is for. None where there is no such column."""

    image: str
    name: str | None
    split: str | None
    group: str | None = None
    label: str | None = None
    objects: str | None = None  # each row's boxes with their classes; never together with `label`
    undecided: Sequence[str] = ()  # with no obvious label, those left to the rules for tables
    unused: Sequence[str] = ()

    def class_names(self, by_column: ClassNames) -> list[str]:
        if not self.objects:
            return by_column.get(self.label or "", [])
        start = f"{self.objects}."
        fields = [column.removeprefix(start) for column in by_column if column.startswith(start)]
        return by_column.get(f"{start}{headings.first(fields, *hugging_face.CLASS_TIERS)}", [])


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    names, has_loose_images = shards.find(tree, SUFFIXES)
    if has_loose_images and not names:
        names = tree.files("", *SUFFIXES)
    if not names:
        return None
    first = shards.most_telling(names)
    file = ParquetFile(tree.root / first)
    roles = _roles(file, {}, request) if file.row_count else None
    if roles is None:
        has_boxes = coordinates.is_header(list(file.types))
        is_for_boxes = has_boxes and (request.wanted is None or request.wants_objects)
        return FormatMatch(tree, names, is_for_boxes or bool(request.options.box_columns))
    confidence = Confidence.LABEL_FILES if has_loose_images else Confidence.SIGNATURE
    description = f"{first} has images in its column '{roles.image}'"
    return FormatMatch(tree, names, roles.objects is not None, confidence, description)


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    inventory = Inventory(tree, LAYOUT, path=tree.path, used_files=set(HUB_FILES))
    card = hub_cards.read(tree.root, match.files)
    splits_by_name = shards.splits_of_files(inventory, match.files, card.splits)
    files = {name: ParquetFile(tree.root / name) for name in splits_by_name}
    files = {name: file for name, file in files.items() if file.row_count}
    row_count = sum(file.row_count for file in files.values())
    if not 0 < row_count <= MAX_ROWS:
        raise ResnetkitError(
            f"{tree.path} has {row_count:,} rows. "
            f"A Parquet data set may have from 1 to {MAX_ROWS:,}."
        )
    first = min(files, key=lambda name: splits_by_name[name] != "train")
    names_by_column = card.class_names | files[first].class_names
    roles = _roles(files[first], card.class_names, request)
    if roles is None:
        inventory.layout = "Parquet table"
        _add_paths(inventory, first, files, splits_by_name, names_by_column, request)
        return inventory

    inventory.declare_classes(roles.class_names(names_by_column))
    for file in files.values():
        _refuse_unless_alike(file, roles, roles.class_names(names_by_column))
    values = _add_images(inventory, files, splits_by_name, roles, request)
    if roles.objects:
        inventory.has_objects = True
        hugging_face.add_objects(inventory, values[roles.objects])
    elif roles.label:
        inventory.label_heading = roles.label
        if roles.unused:
            detail = f"labels come from '{roles.label}', and not from {listing(roles.unused)}"
            inventory.report("ignored", file_name(first), detail)
    else:
        _label_as_table(inventory, first, values, request)
    return inventory


FORMAT = Format("parquet", LAYOUT, "Parquet files", detect, read, has_columns=True)


def _roles(file: ParquetFile, names_in_card: ClassNames, request: Request) -> _Roles | None:
    """Return the columns' roles, or None if no column holds images."""
    images = list(filter(file.holds_images, file.bytes_columns()))
    if not images:
        return None
    with_names = (names_in_card | file.class_names).keys()  # the hub's ClassLabel columns
    visible = [column for column in file.types if not column.startswith("__")]  # pandas' index
    plain = [column for column in visible if column not in file.bytes_columns()]
    name = headings.first([column for column in plain if column not in with_names], *NAME_TIERS)
    roles = _Roles(_image_column(file, images), name, split=headings.first(plain, ["split"]))

    boxes, others = [], []
    for column in plain:
        if headings.first([column, *file.fields(column)], BOX_HEADINGS):
            boxes.append(column)
        elif column not in (name, roles.split) and not file.fields(column):
            others.append(column)
    label = _label_column(others, with_names, request)
    roles.group = headings.first([column for column in others if column != label], headings.GROUP)
    roles.objects = _objects_column(file, boxes, label, request)
    if roles.objects:
        return roles
    if label:
        used = (roles.image, name, roles.split, label, roles.group)
        roles.label, roles.unused = label, [column for column in visible if column not in used]
        return roles
    if len(images) > 1:
        raise ResnetkitError(
            f"{file.path} pairs each image with another, "
            f"in {listing(set(images) - {roles.image})}, "
            "as for semantic segmentation. Parquet needs a column of classes. "
            "Save masks as files in masks/, beside images/."
        )
    if not others:
        raise ResnetkitError(
            f"{file.path} holds images, but no labels. Add a column named 'label'."
        )
    roles.undecided = others
    return roles


def _image_column(file: ParquetFile, images: list[str]) -> str:
    column = images[0] if len(images) == 1 else headings.first(images, *IMAGE_TIERS)
    if column is None:
        raise ResnetkitError(
            f"{file.path} has several columns of images, {listing(images)}. Name one 'image'."
        )
    return column


def _label_column(columns: list[str], with_names: Collection[str], request: Request) -> str | None:
    """Return the one column of labels, or None to leave the choice to the rules for tables."""
    stated = [headings.key(name) for name in request.options.label_columns]
    column = headings.first(columns, stated)
    if column and len(stated) == 1:
        request.used_flags.add("--label-column")
        return column
    if column or (stated and request.is_only_source):
        return None
    named = [column for column in columns if column in with_names]
    column = headings.first(named, headings.LABEL) or headings.first(columns, headings.LABEL)
    return column or (named[0] if len(named) == 1 else None)


def _objects_column(
    file: ParquetFile, boxes: list[str], label: str | None, request: Request
) -> str | None:
    """Return the column of objects if the boxes are to be read, or refuse boxes in another form."""
    objects = [column for column in boxes if headings.first(file.fields(column), headings.BOX)]
    if objects and (request.wants_objects or (request.wanted is None and not label)):
        return objects[0]
    labels_each_box = request.wanted is None and "list" in str(file.types.get(label or ""))
    if boxes and (not label or request.wants_objects or labels_each_box):
        raise ResnetkitError(
            f"{file.path} has boxes in its column '{boxes[0]}'. Boxes in Parquet are read for a "
            "detector only, from a column `objects` with `bbox` and `category` inside."
        )
    return None


def _refuse_unless_alike(file: ParquetFile, roles: _Roles, names: list[str]) -> None:
    if roles.image not in file.bytes_columns():
        raise ResnetkitError(
            f"{file.path} lacks the column of images, '{roles.image}', that the other files have."
        )
    if roles.class_names(file.class_names) not in ([], names):
        raise ResnetkitError(
            f"{file.path} numbers its classes differently from the other files. "
            "Give the files of one data set."
        )


def _add_images(
    inventory: Inventory,
    files: dict[str, ParquetFile],
    splits_by_name: dict[str, str | None],
    roles: _Roles,
    request: Request,
) -> dict[str, list[Any]]:
    """Add an item for each row, and return the values of the columns that are still to be read."""
    values: dict[str, list[Any]] = {
        column: [] for column in (*roles.undecided, roles.objects, roles.split) if column
    }
    shared: dict[Labels, Labels] = {}  # so that a million images hold few tuples
    inventory.order, inventory.are_images_found = Order.BY_CLASS, True
    for done, (name, file) in enumerate(files.items(), 1):
        # A test split may lack the labels.
        wanted = dict.fromkeys([roles.name, roles.label, roles.group, *values])
        columns = [column for column in wanted if column and column in file.types]
        if "path" in file.fields(roles.image):
            columns.append(f"{roles.image}.path")
        for number, row in enumerate(file.rows(columns)):
            image = _stored_name(row, roles)
            if image is None:
                image, inventory.order = f"{name}#{number}", Order.AS_LISTED
            labels = records.as_labels(row.get(roles.label or ""), f"In {file.path}, row {number}")
            item = Item(image, name, shared.setdefault(labels, labels), split=splits_by_name[name])
            item.group = sheets.as_text(row.get(roles.group)) if roles.group else None
            inventory.add(item)
            for column, cells_so_far in values.items():
                cells_so_far.append(row.get(column))
        request.reporter.advance("listing shards", done, len(files))

    if roles.split:
        shards.use_stated_splits(inventory, values.pop(roles.split))
    shards.make_names_unique(inventory.items)
    scratch, containers = Scratch([file.path for file in files.values()]), []
    for slot, file in enumerate(files.values()):
        contents = functools.partial(file.images, roles.image)
        containers.append(Spooled(file.path, file.row_count, contents, scratch, slot))
    names = [item.image for item in inventory.items]
    inventory.source = Packed(inventory.location, containers, names)
    return values


def _stored_name(row: dict[str, Any], roles: _Roles) -> str | None:
    """Return the name of the file that a row's image came from, if the row has it."""
    cell = row.get(roles.image)
    for name in (cell.get("path") if isinstance(cell, dict) else None, row.get(roles.name or "")):
        if isinstance(name, str) and is_image(name):
            return re.sub(r"^\w+://|^[./]+/", "", name.partition("::")[0].replace("\\", "/"))
    return None


def _label_as_table(
    inventory: Inventory, name: str, values: dict[str, list[Any]], request: Request
) -> None:
    """Replace the items by those of a table of their images and the undecided columns."""
    columns = {"path": [item.image for item in inventory.items], **values}
    if inventory.items[0].split:
        columns["split"] = [item.split for item in inventory.items]
    inventory.items, inventory.order = [], Order.BY_NAME
    value_tables.parse(inventory, name, columns, request)
    if not request.options.label_columns:
        note = f"No column is named 'label', so labels were looked for in {listing(values)}."
        inventory.notes.note(note)


def _add_paths(
    inventory: Inventory,
    first: str,
    files: dict[str, ParquetFile],
    splits_by_name: dict[str, str | None],
    names_by_column: ClassNames,
    request: Request,
) -> None:
    """Add the rows of files that have no images inside, and so are a table like a CSV file."""
    header = dict.fromkeys(itertools.chain.from_iterable(file.types for file in files.values()))
    columns: dict[str, list[Any]] = {heading: [] for heading in header}
    row_splits = []
    for name, file in files.items():
        row_splits += [splits_by_name[name]] * file.row_count
        for row in file.rows(list(file.types)):
            for heading, column in columns.items():
                column.append(_shown(row.get(heading), names_by_column.get(heading, [])))
    if not any(isinstance(cell, str) for column in columns.values() for cell in column[:100]):
        raise ResnetkitError(
            f"No column of {inventory.root / first} holds image files or their paths: "
            f"it has {listing(header)}."
        )
    if len(set(row_splits)) > 1:
        columns["split"] = row_splits
    value_tables.parse(inventory, first, columns, request)


def _shown(cell: Any, names: list[str]) -> Any:
    """Return a cell with class numbers as names, and a stored file as its path."""
    if isinstance(cell, list):
        return [_shown(entry, names) for entry in cell]
    if names and isinstance(cell, int) and cell < len(names):
        return names[cell] if cell >= 0 else None
    if isinstance(cell, dict) and "path" in cell:
        return cell["path"]
    return None if isinstance(cell, bytes) else cell
