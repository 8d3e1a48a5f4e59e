"""The text format of keras-yolo3, which Roboflow calls YOLO Keras and YOLOv4 PyTorch.

Each line has an image's path, and then `left,top,right,bottom,class` in pixels for each box.
"""

import re

from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import splits
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Rectangle
from resnetkit.data.tree import Tree, is_image

LAYOUT = "YOLO Keras"
FIRST_BOX = re.compile(rb"\.[A-Za-z]{3,4}[ \t]+(-?[\d.]+,){4}\d+(\s|$)")


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.for_many_images(tree, ".txt")
    names = [name for name in names if FIRST_BOX.search(documents.head(tree.root / name))]
    return FormatMatch(tree, names, True) if names else None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True)
    for name, split in splits.of_label_files(inventory, match.files).items():
        for line in inventory.lines(name):
            # A path may have spaces, so it ends at the first word with the suffix of an image.
            ends = (word.end() for word in re.finditer(r"\S+", line) if is_image(word[0]))
            end = next(ends, len(line))
            item = inventory.add(Item(line[:end], name, split=split))
            with item.parsing():
                item.shapes = [_rectangle(word) for word in line[end:].split()]
    return inventory


FORMAT = Format(
    "yolo-keras", LAYOUT, "a text file with an image's boxes on each line", detect, read
)


def _rectangle(word: str) -> Rectangle:
    *corners, class_number = map(documents.number, word.split(","))
    if len(corners) != 4 or not class_number.is_integer():
        raise UnusableLabels(f"'{word[:40]}' is not four corner coordinates and a class")
    return Rectangle(int(class_number), corners)
