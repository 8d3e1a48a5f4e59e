"""VOC's PNGs: `SegmentationObject/`, with a value for each object, and `SegmentationClass/`."""

import re
from dataclasses import dataclass, field

import numpy as np

from resnetkit.data import decode, masks
from resnetkit.data.objects import Instance, UnusableLabels
from resnetkit.data.pipeline.finding import Namesakes
from resnetkit.data.pipeline.records import Inventory
from resnetkit.data.pipeline.shapes import Rectangle
from resnetkit.data.tree import Tree

# Older versions of labelme keep arrays in the plainly named folder, and PNGs in the first here.
CLASS_FOLDERS = ("segmentationclasspng", "segmentationclass")
CLASS_LISTS = ("class_names.txt", "labelmap.txt", "classes.txt")
CVAT_CLASS = re.compile(r"(?P<name>.*?):(?P<colour>\d+,\d+,\d+)?:[^:]*:[^:]*")
VOID_COLOUR = "224,224,192"  # of VOC's band around each object


@dataclass
class ClassList:
    """What the values of the class PNGs stand for."""

    names: dict[int | str, str] = field(default_factory=dict)  # by index, and by colour as "r,g,b"
    is_from_cvat: bool = False


def by_image(tree: Tree, prefix: str | None, namesakes: Namesakes) -> dict[str, str]:
    """Return the PNG under `prefix` that is named after each image, perhaps with `_mask` added."""
    if prefix is None:
        return {}
    pngs: dict[str, str] = {}
    for name in tree.walk(prefix):
        if name.lower().endswith(".png"):
            pngs |= dict.fromkeys(namesakes.of(name.removeprefix(prefix), "_mask"), name)
    return pngs


def class_list(inventory: Inventory, place: str) -> ClassList:
    """Read labelme's list of names, or CVAT's lines of `name:r,g,b::`, from a split or the root."""
    tree = inventory.tree
    files = [place + name for name in tree.files(place, *CLASS_LISTS)]
    files = files or list(tree.files("", *CLASS_LISTS))
    lines = inventory.lines(files[0]) if files else []
    return parse_class_list([line for line in lines if not line.startswith("#")])


def parse_class_list(lines: list[str]) -> ClassList:
    classes = ClassList()
    for index, line in enumerate(lines):
        match = CVAT_CLASS.fullmatch(line)
        classes.names[index] = match["name"] if match else line
        if match:
            classes.names[match["colour"] or _voc_colour(index)] = match["name"]
            classes.is_from_cvat = True
    return classes


def objects(
    inventory: Inventory, instance_file: str, class_file: str | None, classes: ClassList
) -> list[Rectangle]:
    """Return an instance PNG's objects, each of the class that most of its pixels have."""
    if class_file is None:
        raise UnusableLabels("it has no PNG in SegmentationClass")
    inventory.used_files.update((instance_file, class_file))
    path = inventory.root / instance_file
    instance_pixels, class_pixels = masks.values(path), masks.values(inventory.root / class_file)
    if instance_pixels.shape != class_pixels.shape:
        raise UnusableLabels(f"its size differs from that of {class_file}")
    if not classes.names:
        detail = "no class_names.txt or labelmap.txt, so the classes are numbers"
        inventory.report_unnamed(class_file, detail)
    is_in_colour = decode.raw(inventory.root / class_file).mode in ("RGB", "RGBA")

    rectangles = []
    _, corners_by_value = masks.instances(path)
    for value, corners in corners_by_value.items():
        present, counts = np.unique(class_pixels[instance_pixels == value], return_counts=True)
        number = int(present[counts.argmax()])
        key = ",".join(map(str, number.to_bytes(3, "big"))) if is_in_colour else number
        if key == VOID_COLOUR:
            continue
        if number == 0 or (classes.names and key not in classes.names):
            raise UnusableLabels(f"an object has no listed class in {class_file}")
        label = classes.names.get(key, str(number))
        rectangles.append(Rectangle(label, corners, mask=Instance(path, value)))
    return rectangles


def _voc_colour(index: int) -> str:
    """Return a colour of VOC's palette, which deals the index's bits to red, green and blue."""
    channels = [0, 0, 0]
    for bit in range(index.bit_length()):
        place, channel = divmod(bit, 3)
        if index >> bit & 1:
            channels[channel] |= 128 >> place
    return ",".join(map(str, channels))
