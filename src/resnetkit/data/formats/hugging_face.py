"""Hugging Face's `objects` column: in an image folder's metadata.jsonl, or in Parquet."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from resnetkit.data import vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.objects import Polygons, UnusableLabels
from resnetkit.data.parsing import documents, headings
from resnetkit.data.pipeline import shapes, splits
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, OpenConvention, Request
from resnetkit.data.pipeline.shapes import Convention, Rectangle
from resnetkit.data.tree import Tree

LAYOUT = "Hugging Face objects"
CLASS_TIERS = (headings.CLASS_NAME, ("category",), headings.LABEL, headings.CLASS_NUMBER)
OTHER_KEYS = ("id", "bbox_id", "area", "segmentation")


@dataclass(frozen=True)
class _HubLine:
    file_name: str
    objects: Any = None  # a dict of lists, or a list of dicts
    width: float | None = None
    height: float | None = None
    split: str | None = None


@dataclass(frozen=True)
class _HubObject:
    bbox: tuple[float, float, float, float]
    category: int | str | None
    crowd: bool | None
    difficult: bool | None
    segmentation: Polygons | dict[str, Any] | None
    area: Any


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.starting_like(tree, ".jsonl", _looks_right)
    prefix = None if tree.file else tree.child("", ["data"])  # where the hub keeps the splits
    if prefix:
        inner = label_files.starting_like(tree.inside(prefix), ".jsonl", _looks_right)
        names += [prefix + name for name in inner]
    return FormatMatch(tree, names, True) if names else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True, folder_splits=FolderSplits.ALWAYS)
    columns = []
    for name, file_split in splits.of_label_files(inventory, match.files).items():
        inventory.used_files.add(name)
        for _, line in documents.json_lines(inventory.root / name, _HubLine, inventory.notes):
            split = vocabulary.split_mentioned(line.split or "") or file_split
            size = (line.width, line.height)
            inventory.add(Item(line.file_name, name, split=split, stated_size=size))
            columns.append(line.objects)
    add_objects(inventory, columns)
    return inventory


FORMAT = Format("hugging-face", LAYOUT, "a metadata.jsonl with an objects column", detect, read)


def add_objects(inventory: Inventory, column: Sequence[Any]) -> None:
    """Give each item the shapes in its cell of the `objects` column."""
    rectangles = []
    for item, cell in zip(inventory.items, column, strict=True):
        if cell is None:
            item.lack_of_labels = f"it has no objects column in {item.origin}"
            continue
        with item.parsing():
            item.shapes = boxes = [_rectangle(inventory, item, record) for record in _records(cell)]
            rectangles += [(item, rectangle) for rectangle in boxes]

    in_fractions = shapes.are_fractions([rectangle.numbers for _, rectangle in rectangles])
    if in_fractions:
        for item, rectangle in rectangles:
            item.in_fractions, rectangle.mask = True, None
    # The hub's guide has COCO's convention, but nothing enforces it, and many sets hold corners.
    preferred = () if in_fractions else (Convention.XYWH, Convention.XYXY)
    remedy = "Write each bbox as x, y, width and height in pixels."
    doubt = OpenConvention(rectangles, list(Convention), "numbers of each bbox", remedy, preferred)
    inventory.open_conventions.append(doubt)


def _looks_right(start: bytes) -> bool:
    return b'"objects"' in start and b'"file_name"' in start


def _records(cell: Any) -> list[dict[str, Any]]:
    if not isinstance(cell, dict):
        return documents.validated(cell, list[dict[str, Any]])
    columns = {key: values for key, values in cell.items() if isinstance(values, list)}
    box_key = headings.first(columns, headings.BOX)
    essential = (box_key, headings.first(columns, *CLASS_TIERS))
    columns = {key: values for key, values in columns.items() if values or key in essential}
    if len(set(map(len, columns.values()))) > 1 or (cell and box_key is None):
        raise UnusableLabels("its objects have no list named bbox, or lists of different lengths")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@functools.lru_cache(maxsize=16)
def _keys_by_field(keys: tuple[str, ...]) -> dict[str, str | None]:
    """Return which of a record's keys gives each field of `_HubObject`."""
    return {
        "bbox": headings.first(keys, headings.BOX),
        "category": headings.first(keys, *CLASS_TIERS),
        "crowd": headings.first(keys, headings.CROWD),
        "difficult": headings.first(keys, headings.DIFFICULT),
        "segmentation": "segmentation",
        "area": "area",
    }


def _rectangle(inventory: Inventory, item: Item, record: dict[str, Any]) -> Rectangle:
    keys = _keys_by_field(tuple(record))
    for key in record:
        if key not in keys.values() and key not in OTHER_KEYS:
            inventory.report_unused(item.origin, f"the objects' field '{key}'")
    fields = {name: record.get(key or "") for name, key in keys.items()}
    entry = documents.validated(fields, _HubObject)
    return Rectangle(
        entry.category,
        entry.bbox,
        area=entry.area,
        difficult=bool(entry.difficult),
        crowd=bool(entry.crowd),
        mask=entry.segmentation or None,
    )
