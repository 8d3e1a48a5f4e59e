"""Azure Machine Learning's JSON Lines: a line for each image, with shapes in fractions."""

import re
from dataclasses import dataclass
from typing import Any

from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import shapes, splits
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Polygon, Rectangle, Shape
from resnetkit.data.tree import Tree

LAYOUT = "Azure ML"
ANY_SHAPE = re.compile(rb'"(topX|polygon)"\s*:')


@dataclass(frozen=True)
class _AzureLine:
    image_url: str
    label: Any = None


@dataclass(frozen=True)
class _AzureObject:
    label: str | int
    topX: float | None = None
    topY: float | None = None
    bottomX: float | None = None
    bottomY: float | None = None
    polygon: list[list[float]] | None = None  # the outer boundary, and then any holes
    isCrowd: bool | None = None


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.starting_like(tree, ".jsonl", _looks_right)
    return FormatMatch(tree, names, True) if names else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True)
    for name, split in splits.of_label_files(inventory, match.files).items():
        inventory.used_files.add(name)
        for _, line in documents.json_lines(inventory.root / name, _AzureLine, inventory.notes):
            item = inventory.add(Item(line.image_url, name, split=split, in_fractions=True))
            with item.parsing():
                objects = documents.validated(line.label or [], list[_AzureObject])
                item.shapes = [_shape(inventory, name, entry) for entry in objects]
    return inventory


FORMAT = Format("azure", LAYOUT, "JSON Lines with image_url and label", detect, read)


def _looks_right(start: bytes) -> bool:
    return b'"image_url"' in start and bool(ANY_SHAPE.search(start))


def _shape(inventory: Inventory, label_file: str, entry: _AzureObject) -> Shape:
    sides = (entry.topX, entry.topY, entry.bottomX, entry.bottomY)
    numbers = entry.polygon[0] if entry.polygon else [side for side in sides if side is not None]
    if len(numbers) < 4:
        raise UnusableLabels("an object has neither a polygon nor topX, topY, bottomX and bottomY")
    if max(numbers) > shapes.MAX_FRACTION:
        raise UnusableLabels("its coordinates look like pixels, and Azure ML's run from 0 to 1")
    if not entry.polygon:
        return Rectangle(str(entry.label), numbers, crowd=bool(entry.isCrowd))
    if len(entry.polygon) > 1:
        inventory.report_unused(label_file, "the holes in polygons")
    return Polygon(str(entry.label), [numbers], crowd=bool(entry.isCrowd))
