"""labelme: a JSON file of shapes for each image. The file may also hold the image itself."""

import base64
import io
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resnetkit.core.errors import UnreadableImage
from resnetkit.data import classes, decode
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths, shapes
from resnetkit.data.readers.boxes.embedded import EmbeddedImages
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing, Size
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import is_image, walk
from resnetkit.data.readers.text import read_text

KEYS = re.compile(rb'"(shapes"\s*:\s*\[|image(Path|Data)"\s*:)')
WITHOUT_AREA = ("point", "points", "line", "linestrip")
RESERVED_LABELS = ("__ignore__", "_background_")


@dataclass(frozen=True)
class _Shape:
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # old files have none, and mean a polygon
    group_id: int | str | None = None
    mask: str | None = None  # a PNG in base64 that spans the two points
    flags: dict[str, Any] | None = None
    difficult: bool | None = None  # written by AnyLabeling


@dataclass(frozen=True)
class _File:
    shapes: list[_Shape]
    imagePath: str | None = None
    imageData: str | None = None
    imageWidth: float | None = None
    imageHeight: float | None = None
    flags: dict[str, Any] | None = None


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".json")
    in_usual_places = any(_is_labelme(root / name) for name in names)
    if path.is_dir():
        if not (
            in_usual_places
            or any(_is_labelme(root / name) for name in paths.first_in_subfolders(root, ".json"))
        ):
            return None
        names = [name for name in walk(root) if name.lower().endswith(".json")]
    elif not in_usual_places:
        return None
    found = Listing(root, "labelme", [name for name in names if _is_labelme(root / name)])
    finder, embedded = ImageFinder(found), dict[str, str]()
    found.source = EmbeddedImages(root, embedded)
    beside = paths.by_stem(finder.images if path.is_dir() else ())
    for name in found.label_files:
        # Renaming files leaves imagePath behind, so the image with the JSON file's own name comes first.
        twins = beside.get(paths.stem(name).lower(), [])
        image = finder.find(twins[0].rpartition("/")[2], name, None) if len(twins) == 1 else None
        with found.reading(name):
            content = documents.validated(
                documents.parse_json(read_text(root / name, request.reporter), root / name), _File
            )
            if image := image or _image(found, finder, name, content, embedded):
                _add(found, name, image, content)
    if path.is_dir():
        finder.report_unlisted("it has no labelme file")
    if not embedded:
        found.source = None
    if not in_usual_places:
        labels = {classes.loose(box.label) for entry in found.entries for box in entry.boxes}
        folders = {
            classes.loose(folder) for name in found.label_files for folder in name.split("/")[:-1]
        }
        found.rules_out_folders = bool(labels) and labels.isdisjoint(folders)
    return found


def _is_labelme(path: Path) -> bool:
    start = documents.head(path)
    return start.startswith(b"{") and bool(KEYS.search(start)) and b'"annotations"' not in start


def _image(
    found: Listing, finder: ImageFinder, name: str, content: _File, embedded: dict[str, str]
) -> str | None:
    """The image of a JSON file that has none of its own name beside it."""
    written, own_name = content.imagePath or "", paths.stem(name.rpartition("/")[2])
    split = paths.split_of_folders(name)
    # With the image inside the file, another one that merely has the stale imagePath must not be taken.
    spellings = [written] if paths.stem(paths.posix(written).name) == own_name else []
    spellings += [own_name] if content.imageData else [own_name, written]
    if image := next(
        filter(None, (finder.find(one, name, split) for one in spellings if one)), None
    ):
        return image
    if not content.imageData:
        found.report("missing", name, f"its image '{written}' is not found")
        return None
    image = paths.stem(name) + (paths.posix(written).suffix if is_image(written) else ".png")
    embedded[image] = name
    return image


def _add(found: Listing, name: str, image: str, content: _File) -> None:
    size, grouped = found.size(image, (content.imageWidth, content.imageHeight)), []
    for shape in content.shapes:
        if shape.shape_type in WITHOUT_AREA:
            found.unused(name, f"shapes of the type '{shape.shape_type}', which have no area")
        elif shape.label in RESERVED_LABELS:
            found.unused(name, f"shapes labelled '{shape.label}'")
        else:
            difficult = bool(shape.difficult or (shape.flags or {}).get("difficult"))
            grouped.append((replace(_box(shape, size), difficult=difficult), shape.group_id))
    flags = tuple(
        flag
        for flag, is_set in (content.flags or {}).items()
        if is_set and flag not in RESERVED_LABELS
    )
    split = paths.split_of_folders(name) or paths.split_of_folders(image)
    found.entries.append(
        LabelledImage(image, name, split, shapes.join_groups(grouped, size), size, labels=flags)
    )


def _box(shape: _Shape, size: Size) -> Box:
    label, kind, points = str(shape.label), shape.shape_type or "polygon", shape.points
    coordinates = [value for point in points for value in point]
    if kind == "polygon":
        return shapes.polygon(label, coordinates)
    if kind == "rectangle" and len(points) == 2:  # drawn from any corner to the opposite one
        return Box(label, shapes.around(coordinates))
    if (
        kind in ("rectangle", "oriented_rectangle", "rotation", "quadrilateral")
        and len(points) == 4
    ):
        return shapes.quadrilateral(label, coordinates)
    if kind == "circle" and len(points) == 2:  # the centre, and a point on the rim
        return shapes.ellipse(label, *points[0], math.dist(*points), math.dist(*points))
    if kind == "mask" and len(points) == 2 and shape.mask:
        left, top, _, _ = shapes.around(coordinates)
        return shapes.bitmap(label, _pixels(shape.mask), int(left), int(top), size)
    raise UnusableLabels(
        f"a shape of the type '{kind[:40]}' with {len(points)} points cannot be read"
    )


def _pixels(encoded: str) -> np.ndarray:
    try:
        image = decode.identify(io.BytesIO(base64.b64decode(encoded)), "mask", decode.MAX_PIXELS)
        return np.asarray(image.convert("L")) > 0
    except (ValueError, OSError, SyntaxError, UnreadableImage):
        raise UnusableLabels("the mask of a shape is damaged") from None
