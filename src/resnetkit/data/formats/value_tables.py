"""Tables that are values in memory, as a DataFrame or a Parquet file gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.formats import box_tables, class_tables, coordinates
from resnetkit.data.formats.tables import Table, TableOpener
from resnetkit.data.parsing import sheets
from resnetkit.data.pipeline.records import Inventory, Request


def parse(
    inventory: Inventory, name: str, columns: Mapping[str, Sequence[Any]], request: Request
) -> None:
    """Add the rows as a CSV file's would be. The column `path` names an image source's images."""
    sheet = sheets.of_columns(columns)
    path = inventory.path or inventory.root / name
    if request.options.box_columns:
        stated = coordinates.with_stated_columns(sheet, request.options.box_columns)
        if stated:
            sheet = stated
            request.used_flags.add("--box-columns")

    opener = TableOpener(inventory.tree, request)
    inventory.has_objects = coordinates.lists_boxes(sheet) and (
        request.wants_objects or class_tables.is_for_boxes(sheet, request)
    )
    table: Table | None
    if inventory.source:
        table = Table(path, name, sheet, sheet.header.index("path"))
    elif inventory.has_objects:
        table = box_tables.open_table(opener, name, sheet)
    else:
        table = opener.table(name, sheet)
    if table is None:
        raise ResnetkitError(
            f"{path} has no column of images among {listing(sheet.header)}. Name one 'image'."
        )

    if inventory.has_objects:
        box_tables.parse(inventory, [(table, None)], request)
    elif class_tables.is_for_boxes(sheet, request):
        raise ResnetkitError(
            f"{path} has columns of boxes, so it does not give labels of whole images."
        )
    else:
        class_tables.parse(inventory, [(table, None)], request)
