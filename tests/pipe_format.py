"""A made-up format of boxes, with lines such as `a.png|0 10 20 60 70|1 5 5 30 30`."""

from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.pipeline.records import Inventory, Item
from resnetkit.data.pipeline.shapes import Rectangle


def detect(tree, request):
    names = label_files.for_many_images(tree, ".pipe")
    return FormatMatch(tree, names, has_objects=True) if names else None


def read(match, request):
    inventory = Inventory(match.tree, "pipes", has_objects=True)
    for name in match.files:
        for line in inventory.lines(name):
            image, *boxes = line.split("|")
            rows = [list(map(int, box.split())) for box in boxes]
            inventory.add(Item(image, name, shapes=[Rectangle(row[0], row[1:]) for row in rows]))
    return inventory


FORMAT = Format("pipe", "pipes", "a .pipe file", detect, read)
