"""A text file for each image, with a box on each row in the cells that --box-columns names."""

import re
from dataclasses import replace

from resnetkit.data.formats import box_tables, coordinates, yolo, yolo_rows
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.formats.tables import Table
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing.sheets import Row, Sheet
from resnetkit.data.pipeline.records import Inventory, Request
from resnetkit.data.tree import Tree

LAYOUT = "rows of boxes"
LABEL_FOLDERS = (*yolo.LABEL_FOLDERS, "gt")


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    if tree.file or not request.options.box_columns:
        return None
    return yolo.match_text_files(tree, LABEL_FOLDERS, request)


def read(match: FormatMatch, request: Request) -> Inventory:
    """Join the files into one table of boxes, and read that."""
    inventory = Inventory(match.tree, LAYOUT, has_objects=True, are_images_found=True)
    header = ["image", *coordinates.stated_roles(request.options.box_columns)]
    request.used_flags.add("--box-columns")
    yolo.add_items(inventory, yolo.usual_images(match.tree), LABEL_FOLDERS)
    items = {item.image: item for item in inventory.items}

    rows: list[Row] = []
    for item in items.values():
        if item.has_label_file:
            with item.parsing():
                lines = yolo_rows.read_rows(inventory, item.origin)
                rows += enumerate(
                    [[item.image, *_cells(line, len(header) - 1)] for line in lines], 1
                )
    inventory.items = []
    table = Table(inventory.root, match.files[0], Sheet(header, rows), image_column=0)
    box_tables.parse(inventory, [(table, None)], request)

    class_names = yolo.configured_class_names(inventory) or {}
    inventory.class_names = {str(number): name for number, name in class_names.items()} or None

    for parsed in inventory.items:
        listed = items[parsed.image]
        items[parsed.image] = replace(parsed, origin=listed.origin, split=listed.split)
    inventory.items = list(items.values())
    return inventory


NEEDS = "a text file for each image, and --box-columns"
FORMAT = Format("box-rows", LAYOUT, NEEDS, detect, read, has_columns=True)


def _cells(line: str, count: int) -> list[str]:
    """Cut a row at its separators or else at its spaces, of which the last cell may have some."""
    separated = [cell.strip() for cell in re.split("[,;\t]", line.rstrip(",;"))]
    spaced = line.split(maxsplit=count - 1)
    if len(separated) == count:
        return separated
    if len(spaced) != count or re.search(r"\s[-\d.]+$", spaced[-1]):
        cell_count = max(len(separated), len(line.split()))
        raise UnusableLabels(f"a row has {cell_count} cells, and --box-columns names {count}")
    return spaced
