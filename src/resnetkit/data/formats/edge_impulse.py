"""Edge Impulse's `bounding_boxes.labels` and `info.labels`: JSON files beside the images."""

from dataclasses import dataclass

from resnetkit.data import vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Convention, Rectangle
from resnetkit.data.tree import Tree, folder_of, normalised

LAYOUT = "Edge Impulse"


@dataclass(frozen=True)
class _ImpulseBox:
    label: str | int
    x: float
    y: float
    width: float
    height: float

    def rectangle(self) -> Rectangle:
        numbers = (self.x, self.y, self.width, self.height)
        return Rectangle(str(self.label), numbers, Convention.XYWH)


@dataclass(frozen=True)
class _ImpulseImage:
    path: str
    category: str = ""  # training or testing
    boundingBoxes: list[_ImpulseBox] | None = None


@dataclass(frozen=True)
class _ImpulseFile:
    boundingBoxes: dict[str, list[_ImpulseBox]] | None = None
    files: list[_ImpulseImage] | None = None  # the newer form, in info.labels

    def images(self) -> list[_ImpulseImage]:
        by_name = (self.boundingBoxes or {}).items()
        return [_ImpulseImage(path, "", boxes) for path, boxes in by_name] + (self.files or [])


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.starting_like(tree, ".labels", lambda start: b'"boundingBoxes"' in start)
    return FormatMatch(tree, names, True) if names else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True)
    items: dict[str, Item] = {}
    for name in match.files:
        with documents.whole_file(inventory.root / name, LAYOUT):
            content = documents.validated(inventory.json(name), _ImpulseFile)
        for image in content.images():
            split = vocabulary.split_named(image.category) or vocabulary.split_of_folders(name)
            rectangles = [box.rectangle() for box in image.boundingBoxes or []]
            # An export lists each image in its split's folder, and again at the top.
            path = normalised(folder_of(name) + image.path)
            first = items.setdefault(path, Item(image.path, name, shapes=rectangles, split=split))
            if first.shapes != rectangles:
                detail = f"its boxes for {path} differ from those in {first.origin}"
                inventory.report("ignored", name, detail)
    inventory.items = list(items.values())
    return inventory


FORMAT = Format("edge-impulse", LAYOUT, "bounding_boxes.labels or info.labels", detect, read)
