"""Apple's Create ML, as Roboflow and labelImg also write it: a JSON list of images with boxes."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from resnetkit.data import vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import shapes, splits
from resnetkit.data.pipeline.records import Inventory, Item, OpenConvention, Request
from resnetkit.data.pipeline.shapes import Convention, Rectangle
from resnetkit.data.tree import Tree, file_name, normalised, without_suffix

LAYOUT = "CreateML"


@dataclass(frozen=True)
class _Coordinates:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class _CreateMlObject:
    label: str | int
    coordinates: _Coordinates


@dataclass(frozen=True)
class _CreateMlImage:
    image: Annotated[
        str, Field(validation_alias=AliasChoices("image", "imagefilename", "imageFilename", "path"))
    ]
    annotations: Any = None
    annotation: Any = None  # Apple's own spelling


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.starting_like(tree, ".json", _looks_right)
    has_boxes = any(b'"coordinates"' in documents.head(tree.root / name) for name in names)
    return FormatMatch(tree, names, True) if has_boxes else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True)
    contents = {}
    for name in match.files:
        with documents.whole_file(inventory.root / name, LAYOUT):
            contents[name] = documents.validated(inventory.json(name), list[_CreateMlImage])
    if len(contents) > 1 and all(map(_is_for_one_image, contents, contents.values())):
        files = {name: vocabulary.split_of_folders(name) for name in contents}
    else:
        files = splits.of_label_files(inventory, match.files)

    rectangles = []
    for name, split in files.items():
        for record in contents[name]:
            item = inventory.add(Item(record.image, name, split=split))
            with item.parsing():
                item.shapes = boxes = _rectangles(record)
                rectangles += [(item, rectangle) for rectangle in boxes]
    in_fractions = shapes.are_fractions([rectangle.numbers for _, rectangle in rectangles])
    for item in inventory.items:
        item.in_fractions = in_fractions
    # Create ML can be told that x and y are a corner, and the file does not record that.
    candidates = [Convention.CXCYWH, Convention.XYWH]
    remedy = "Give each box by its centre, width and height in pixels."
    doubt = OpenConvention(rectangles, candidates, "boxes", remedy, preferred=candidates)
    inventory.open_conventions.append(doubt)
    return inventory


FORMAT = Format("createml", LAYOUT, "a JSON list of images with annotations", detect, read)


def _looks_right(start: bytes) -> bool:
    return start.startswith(b"[") and b'"annotation' in start and b'"result"' not in start


def _is_for_one_image(name: str, records: list[_CreateMlImage]) -> bool:
    """labelImg writes a file for each image, named after it."""
    stems = [without_suffix(file_name(normalised(record.image))) for record in records]
    return stems == [without_suffix(file_name(name))]


def _rectangles(record: _CreateMlImage) -> list[Rectangle]:
    written = record.annotation if record.annotations is None else record.annotations
    rectangles = []
    for entry in documents.validated(written, list[_CreateMlObject]):
        box = entry.coordinates
        rectangles.append(Rectangle(str(entry.label), (box.x, box.y, box.width, box.height)))
    return rectangles
