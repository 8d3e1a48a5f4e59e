"""The objects of a VOC file, with what labelling tools have added to the format: rotation and polygons."""

import math
from dataclasses import replace
from xml.etree.ElementTree import Element

from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, shapes
from resnetkit.data.readers.boxes.listing import Box, Listing

SIDES = ("xmin", "ymin", "xmax", "ymax")


def text(parent: Element, tag: str) -> str:
    return (parent.findtext(tag) or "").strip()


def size(top: Element) -> tuple[float, float]:
    width = text(top, "size/width") or text(
        top, "imagesize/ncols"
    )  # the second is from MIT's LabelMe
    height = text(top, "size/height") or text(top, "imagesize/nrows")
    return documents.number(width or "0"), documents.number(height or "0")


def boxes(top: Element, found: Listing, label_file: str) -> list[Box]:
    """Only each object's own tags are read: its parts, such as a person's head, are not objects."""
    objects = top.findall("object") + top.findall("objects/object")
    return [
        _box(element, found, label_file) for element in objects if text(element, "deleted") != "1"
    ]


def _box(element: Element, found: Listing, label_file: str) -> Box:
    name = text(element, "name") or text(element, "possibleresult/name")
    attributes = {
        text(one, "name"): text(one, "value") for one in element.iterfind("attributes/attribute")
    }
    degrees = documents.number(attributes.get("rotation") or text(element, "rotation") or "0")
    polygon = _polygon(element)
    if not name:
        raise UnusableLabels("an object lacks its name")
    if (rotated := element.find("robndbox")) is not None:
        box = _rotated(name, rotated)
    elif (upright := element.find("bndbox")) is not None and upright.find("x1") is not None:
        box = shapes.quadrilateral(name, _numbered_points(upright))
    elif upright is not None or not polygon:
        if not all(sides := [text(element, f"bndbox/{side}") for side in SIDES]):
            raise UnusableLabels("an object lacks a side of its box")
        left, top, right, bottom = map(documents.number, sides)
        box = shapes.rectangle(name, (left, top, right, bottom), degrees)
    else:
        box = shapes.polygon(name, polygon)
    for tag in ("angle", "bndbox/angle", "keypoints", "segment_polygons"):
        if (extra := element.find(tag)) is not None and "".join(extra.itertext()).strip(" \n\t0."):
            found.unused(label_file, f"the objects' <{tag}>")
    difficult = documents.truth(text(element, "difficult"), "<difficult>")
    return replace(box, difficult=difficult, outline=[polygon] if polygon else None)


def _rotated(name: str, element: Element) -> Box:
    """roLabelImg gives the centre, the size and an angle in radians. Other tools give the four corners."""
    if element.find("cx") is None:
        return shapes.quadrilateral(
            name, [documents.number(one.text or "") for one in element if one.tag[:1] in "xy"]
        )
    x, y, width, height, angle = (
        documents.number(text(element, tag)) for tag in ("cx", "cy", "w", "h", "angle")
    )
    return shapes.rectangle(name, shapes.centred(x, y, width, height), math.degrees(angle))


def _polygon(element: Element) -> list[float]:
    """Roboflow numbers the tags (x1, y1, x2, ...), MIT's LabelMe has a <pt> for each point, and others a <point>."""
    if (polygon := element.find("polygon")) is None:
        cells = (
            cell
            for point in element.iterfind("points/point")
            for cell in (point.text or "").split(",")
        )
        return [documents.number(cell) for cell in cells if cell.strip()]
    points = polygon.findall("pt") or polygon.findall("point")
    return [
        documents.number(text(point, axis)) for point in points for axis in "xy"
    ] or _numbered_points(polygon)


def _numbered_points(element: Element) -> list[float]:
    cells = {one.tag: one.text or "" for one in element}
    numbers = [number for number in range(len(cells) + 1) if f"x{number}" in cells]
    return [
        documents.number(cells.get(f"{axis}{number}", "")) for number in numbers for axis in "xy"
    ]
