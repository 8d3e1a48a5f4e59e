"""PASCAL VOC: an XML file for each image, in `Annotations/` or beside the images.

Labelling tools have added rotation and polygons to the format, each in its own way. CVAT writes
only boxes to the XML files. Its masks are further objects, which are only in the PNGs.
"""

import functools
import itertools
import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import masks, vocabulary
from resnetkit.data.formats import mask_pngs
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.masks import Size
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import placing, shapes
from resnetkit.data.pipeline.finding import Namesakes
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import (
    Convention,
    Painting,
    Polygon,
    Quadrilateral,
    Rectangle,
    Shape,
)
from resnetkit.data.tree import Tree, file_name, folder_of, normalised, without_suffix

LAYOUT = "VOC"
LABEL_FOLDERS = ("annotations", "annotation", "xml", "xmls", *vocabulary.LABEL_FOLDERS)
MASK_FOLDERS = ("segmentationobject", "masks", "instances")
CVAT_CLASSES, CVAT_TAGS = "labelmap.txt", "ImageSets/Main/"
SIDES = ("xmin", "ymin", "xmax", "ymax")
UNUSED_TAGS = ("angle", "bndbox/angle", "keypoints", "segment_polygons")
TOP_TAG = re.compile(rb"<(\w+:)?annotation[\s>]", re.IGNORECASE)
ROTATION_IN_TEXT = re.compile(r"(?:^|, )rotation=([^,]+)")  # as CVAT writes it for MIT's LabelMe
FILES_PROBED = 50


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    if tree.file:
        if tree.file.lower().endswith(".xml") and TOP_TAG.search(documents.head(tree.path)):
            raise ResnetkitError(
                f"{tree.path} is PASCAL VOC's file for one image. Give the folder of all of them."
            )
        return None
    if tree.root.absolute().name.lower() in LABEL_FOLDERS and not tree.has_images():
        tree = tree.above()
    files: list[str] = []
    mask_count = 0
    for place in vocabulary.split_prefixes(tree):
        files += _label_files(tree, place)[1]
        mask_prefix = tree.child(place, MASK_FOLDERS)
        mask_count += len(list(tree.walk(mask_prefix))) if mask_prefix else 0
    if not any(TOP_TAG.search(documents.head(tree.root / name)) for name in files[:FILES_PROBED]):
        return None
    # If the XML files list no objects, the PNGs are left to `instance_masks`. CVAT's exports are
    # still read here, since their empty XML files tell backgrounds from unlabelled images.
    is_from_cvat = tree.has_file(CVAT_CLASSES) and tree.child("", mask_pngs.CLASS_FOLDERS)
    is_whole_export = is_from_cvat and len(files) >= mask_count
    if mask_count and not is_whole_export:
        has_objects = any(documents.mentions(tree.root / name, b"<object") for name in files)
        if not has_objects:
            return None
    return FormatMatch(tree, files, True)


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True, are_images_found=True)
    for place in vocabulary.split_prefixes(match.tree):
        _read_place(inventory, place)
        use_image_sets(inventory, place, "main")
    if match.tree.has_file(CVAT_CLASSES) and match.tree.has_folder(CVAT_TAGS):
        _report_tags(inventory)
    return inventory


FORMAT = Format("voc", LAYOUT, "an XML file for each image", detect, read)


def use_image_sets(inventory: Inventory, place: str, kind: str) -> None:
    """Take the splits from the lists in `ImageSets/kind`. Those for other tasks are passed over."""
    image_sets = inventory.tree.child(place, ["imagesets"])
    if image_sets is None:
        return
    inventory.used_files.update(inventory.tree.walk(image_sets))
    prefix = inventory.tree.child(image_sets, [kind]) or image_sets
    names = inventory.tree.files(prefix, ".txt")
    lists = [prefix + name for name in names if vocabulary.split_named(without_suffix(name))]
    inventory.split_lists = [*inventory.split_lists, *lists]


def _label_files(tree: Tree, place: str) -> tuple[str, list[str]]:
    """Return the prefix of one split's XML files, and their names."""
    labels = tree.child(place, LABEL_FOLDERS)
    for prefix in filter(None, [labels, tree.child(place, vocabulary.IMAGE_FOLDERS)]):
        files = [name for name in tree.walk(prefix) if name.lower().endswith(".xml")]
        if files:
            return prefix, files
    files = [place + name for name in tree.files(place, ".xml")]
    if files or labels is None:
        return place, files
    return labels, [name for name in tree.walk(labels) if name == without_suffix(name)]


def _read_place(inventory: Inventory, place: str) -> None:
    tree = inventory.tree
    label_prefix, files = _label_files(tree, place)
    if not files:
        return
    image_prefix = tree.child(place, vocabulary.IMAGE_FOLDERS) or place
    images = [place + name for name in tree.images_in(place)]
    if image_prefix != place:
        images = tree.images_under(image_prefix)
    namesakes = Namesakes(images, image_prefix)
    images_of = {name: namesakes.of(name.removeprefix(label_prefix)) for name in files}
    unclaimed = set(images).difference(
        *(paired for paired in images_of.values() if len(paired) == 1)
    )

    items = []
    for name, candidates in images_of.items():
        inventory.used_files.add(name)
        item = _parse(inventory, name)
        if item is None:
            continue
        # Renaming files leaves <filename> behind, so it counts only where the name finds no image.
        stated = image_prefix + file_name(normalised(item.image))
        if len(candidates) != 1 and stated in unclaimed:
            candidates = [stated]
        if len(candidates) != 1:
            inventory.report("missing", name, "no one image has its name")
            continue
        item.image, item.split = candidates[0], vocabulary.split_of_folders(name)
        items.append(inventory.add(item))
        unclaimed.discard(item.image)
    for image in sorted(unclaimed):
        inventory.report("unlabelled", image, "it has no XML file")
    _add_masks(inventory, place, items, namesakes)


def _add_masks(inventory: Inventory, place: str, items: list[Item], namesakes: Namesakes) -> None:
    """Give items their instance PNGs: as objects if CVAT wrote them, else as their boxes' masks."""
    tree = inventory.tree
    instance_files = mask_pngs.by_image(tree, tree.child(place, MASK_FOLDERS), namesakes)
    class_files = mask_pngs.by_image(tree, tree.child(place, mask_pngs.CLASS_FOLDERS), namesakes)
    classes = mask_pngs.class_list(inventory, place) if class_files else mask_pngs.ClassList()
    for item in items:
        name = instance_files.get(item.image)
        if name is None or item.damage:
            continue
        with item.parsing():
            if classes.is_from_cvat and item.image in class_files:
                height, width = masks.values(tree.root / name).shape
                if placing.stated_frame(item) not in (None, (width, height)):
                    raise UnusableLabels(f"{name} is {width}x{height}, unlike the image")
                item.stated_size = (width, height)  # which the XML file may lack
                painted = mask_pngs.objects(inventory, name, class_files[item.image], classes)
                item.shapes = [*item.shapes, *painted]
            elif not item.shapes and masks.values(tree.root / name).any():
                raise UnusableLabels(f"it lists none of the objects in {name}")
            else:
                item.instances = tree.root / name


def _report_tags(inventory: Inventory) -> None:
    """Count CVAT's tags. It lists those of each class in a file such as `cat_train.txt`."""
    for name in inventory.tree.files(CVAT_TAGS, ".txt"):
        for line in inventory.lines(CVAT_TAGS + name):
            if line.endswith("  1"):  # an image without the tag has " -1"
                what = "tags of whole images, which are read from 'CVAT for images'"
                inventory.report_unused(CVAT_TAGS + name, what)


def _parse(inventory: Inventory, name: str) -> Item | None:
    """Return a file's item under the image that it states, or None for XML of another kind."""
    item = Item("", name)
    with item.parsing():
        top = documents.read_xml(inventory.root / name)
        if top.tag != "annotation":
            inventory.report("ignored", name, "not a VOC annotation")
            return None
        item.image = _text(top, "filename")
        width = _text(top, "size/width") or _text(top, "imagesize/ncols")  # as MIT's LabelMe has
        height = _text(top, "size/height") or _text(top, "imagesize/nrows")
        item.stated_size = (documents.number(width or "0"), documents.number(height or "0"))
        objects = top.findall("object") + top.findall("objects/object")
        objects = [element for element in objects if _text(element, "deleted") != "1"]
        item.shapes = [_shape(element, _own_mask(inventory, name, element)) for element in objects]
        for _ in top.iterfind(".//object/part"):
            inventory.report_unused(name, "<part> elements, which are parts of another object")
        for element, tag in itertools.product(objects, UNUSED_TAGS):
            extra = element.find(tag)
            if extra is not None and "".join(extra.itertext()).strip(" \n\t0."):
                inventory.report_unused(name, f"the objects' <{tag}>")
    return item


def _text(parent: Element, path: str) -> str:
    return (parent.findtext(path) or "").strip()


def _own_mask(inventory: Inventory, label_file: str, element: Element) -> Path | None:
    """Return an object's own PNG, which MIT's LabelMe keeps in a folder `Masks`."""
    stated, folder = _text(element, "segm/mask"), folder_of(label_file)
    if not stated:
        return None
    for prefix in (f"{folder}Masks/", folder.replace("Annotations/", "Masks/")):
        name = prefix + file_name(normalised(stated))
        if inventory.tree.has_file(name):
            inventory.used_files.add(name)
            return inventory.root / name
    return None


def _mask_pixels(path: Path, size: Size) -> np.ndarray:
    pixels = masks.values(path)
    if pixels.shape != size[::-1]:
        raise UnusableLabels(f"{path.name} is not of the image's size")
    return pixels > 0


def _shape(element: Element, own_mask: Path | None) -> Shape:
    label = _text(element, "name") or _text(element, "possibleresult/name")
    polygon, rotated, upright = _polygon(element), element.find("robndbox"), element.find("bndbox")
    if upright is None:
        upright = element.find("segm/box")
    shape: Shape
    if own_mask:
        shape = Painting(label, functools.partial(_mask_pixels, own_mask))
    elif rotated is not None:
        shape = _rotated_box(label, rotated)
    elif upright is not None and upright.find("x1") is not None:
        shape = Quadrilateral(label, _numbered_points(upright))
    elif upright is not None:
        sides = [_text(upright, side) for side in SIDES]
        if not all(sides):
            raise UnusableLabels("an object lacks a side of its box")
        shape = Rectangle(label, list(map(documents.number, sides)), degrees=_degrees(element))
    elif polygon and _text(element, "type") == "bounding_box" and _degrees(element):
        shape, polygon = Rectangle(label, shapes.around(polygon), degrees=_degrees(element)), []
    elif polygon:
        shape = Polygon(label, [polygon])
    else:
        raise UnusableLabels("an object lacks its box")
    shape.difficult = documents.flag(element.findtext("difficult"), "<difficult>")
    shape.mask = [polygon] if polygon else None
    return shape


def _degrees(element: Element) -> float:
    for attribute in element.iterfind("attributes/attribute"):  # CVAT's
        if _text(attribute, "name") == "rotation" and _text(attribute, "value"):
            return documents.number(_text(attribute, "value"))
    in_text = ROTATION_IN_TEXT.search(_text(element, "attributes"))
    return documents.number(in_text[1] if in_text else _text(element, "rotation") or "0")


def _rotated_box(label: str, element: Element) -> Shape:
    """roLabelImg gives the centre, the size and an angle in radians. Others give four corners."""
    if element.find("cx") is None:
        texts = [child.text or "" for child in element if child.tag[:1] in "xy"]
        return Quadrilateral(label, list(map(documents.number, texts)))
    tags = ("cx", "cy", "w", "h", "angle")
    *numbers, radians = (documents.number(_text(element, tag)) for tag in tags)
    return Rectangle(label, numbers, Convention.CXCYWH, math.degrees(radians))


def _polygon(element: Element) -> list[float]:
    """Roboflow numbers the tags, MIT's LabelMe has a <pt> for each point, and others a <point>."""
    polygon = element.find("polygon")
    texts: list[str] = []
    if polygon is None:
        for point in element.iterfind("points/point"):
            texts += filter(str.strip, (point.text or "").split(","))
    else:
        for point in polygon.findall("pt") or polygon.findall("point"):
            texts += [_text(point, "x"), _text(point, "y")]
        if not texts:
            return _numbered_points(polygon)
    return list(map(documents.number, texts))


def _numbered_points(element: Element) -> list[float]:
    """Return the points in <x1>, <y1>, <x2> and so on."""
    texts = {child.tag: child.text or "" for child in element}
    points = []
    for number in range(len(texts) + 1):
        if f"x{number}" in texts:
            points += [texts[f"x{number}"], texts.get(f"y{number}", "")]
    return list(map(documents.number, points))
