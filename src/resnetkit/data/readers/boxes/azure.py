"""Azure Machine Learning's JSON Lines: a line for each image, with boxes or polygons in shares of its sides."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths, shapes
from resnetkit.data.readers.boxes.conventions import MAX_SHARE
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Request

SHAPE = re.compile(rb'"(topX|polygon)"\s*:')


@dataclass(frozen=True)
class _Line:
    image_url: str
    label: Any = None


@dataclass(frozen=True)
class _Object:
    label: str | int
    topX: float | None = None
    topY: float | None = None
    bottomX: float | None = None
    bottomY: float | None = None
    polygon: list[list[float]] | None = None  # the outer boundary, and then any holes
    isCrowd: bool | None = None


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".jsonl")
    names = [
        name
        for name in names
        if b'"image_url"' in (start := documents.head(root / name)) and SHAPE.search(start)
    ]
    if not names:
        return None
    found = Listing(root, "Azure ML", names)
    finder = ImageFinder(found)
    for name, split in paths.splits_of_files(found, names).items():
        for line in documents.json_lines(root / name, _Line, request.reporter):
            if image := finder.require(line.image_url, name, split):
                with found.reading(name, image):
                    boxes = [
                        _box(found, name, one)
                        for one in documents.validated(line.label or [], list[_Object])
                    ]
                    found.entries.append(LabelledImage(image, name, split, boxes, normalised=True))
    if path.is_dir():
        finder.report_unlisted()
    return found


def _box(found: Listing, label_file: str, one: _Object) -> Box:
    if one.polygon:
        box = shapes.polygon(str(one.label), one.polygon[0])
        if len(one.polygon) > 1:
            found.unused(label_file, "the holes in polygons")
    elif one.topX is None or one.topY is None or one.bottomX is None or one.bottomY is None:
        raise UnusableLabels("an object has neither a polygon nor topX, topY, bottomX and bottomY")
    else:
        box = Box(str(one.label), (one.topX, one.topY, one.bottomX, one.bottomY))
    if max(box.corners) > MAX_SHARE:
        raise UnusableLabels(
            "its coordinates look like pixels, and Azure ML's are shares from 0 to 1"
        )
    return replace(box, crowd=bool(one.isCrowd))
