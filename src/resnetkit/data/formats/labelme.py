"""labelme: a JSON file of shapes for each image. The file may also hold the image itself."""

import base64
import contextlib
import errno
import functools
import io
import itertools
import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from resnetkit.core.errors import MAX_PIXELS, ResnetkitError, UnreadableImage
from resnetkit.data import decode, vocabulary
from resnetkit.data.classes import loose
from resnetkit.data.deep import Decoded
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.masks import Size
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import shapes
from resnetkit.data.pipeline.finding import ImageFinder, Namesakes
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, Request
from resnetkit.data.pipeline.shapes import (
    Ellipse,
    Painting,
    Polygon,
    Quadrilateral,
    Rectangle,
    Shape,
)
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.tree import Tree, file_name, folder_of, is_image, normalised, without_suffix

LAYOUT = "labelme"
KEYS = re.compile(rb'"(shapes"\s*:\s*\[|image(Path|Data)"\s*:)')
ANY_SHAPE, ANY_FLAG = rb'"points"\s*:', rb'"flags"\s*:\s*\{[^{}]*:\s*true'
WITHOUT_AREA = ("point", "points", "line", "linestrip")
FOUR_CORNERED = ("rectangle", "oriented_rectangle", "rotation", "quadrilateral")
RESERVED_LABELS = ("__ignore__", "_background_")


@dataclass(frozen=True)
class _LabelmeShape:
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # old files have none, and mean a polygon
    group_id: int | str | None = None
    mask: str | None = None  # a PNG in base64 that spans the two points
    flags: dict[str, Any] | None = None
    difficult: bool | None = None  # written by AnyLabeling


@dataclass(frozen=True)
class _LabelmeFile:
    shapes: list[_LabelmeShape]
    imagePath: str | None = None
    imageData: str | None = None
    imageWidth: float | None = None
    imageHeight: float | None = None
    flags: dict[str, Any] | None = None


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.starting_like(tree, ".json", _looks_right)
    are_in_subfolders = not names and not tree.file
    if are_in_subfolders:
        names = _labelme_files(tree, label_files.first_in_subfolders(tree, ".json"))
    if not names:
        return None
    paths = [tree.root / name for name in names]
    has_shapes = any(documents.mentions(path, ANY_SHAPE) for path in paths)
    if not has_shapes and any(re.search(ANY_FLAG, documents.head(path)) for path in paths):
        return FormatMatch(tree, names, False, rules_out_folders=True)
    rules_out_folders = are_in_subfolders and _labels_differ_from_folders(tree, names)
    return FormatMatch(tree, names, True, rules_out_folders=rules_out_folders)


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    layout = LAYOUT if match.has_objects else f"{LAYOUT}, with labels of whole images"
    inventory = Inventory(tree, layout, bool(match.has_objects), are_images_found=True)
    inventory.folder_splits = FolderSplits.ALWAYS
    names = match.files if tree.file else _labelme_files(tree, tree.walk())
    namesakes, finder = Namesakes(tree.searchable_images), ImageFinder(tree)
    holders = {}  # of each image that has no file of its own
    for name in names:
        item = Item(without_suffix(name), name, split=vocabulary.split_of_folders(name))
        content = _LabelmeFile([])
        with item.parsing():
            content = documents.validated(inventory.json(name), _LabelmeFile)
            _fill(inventory, item, content)
        # Renaming files leaves imagePath behind, so the JSON file's own name comes first.
        beside = namesakes.of(name)
        image = beside[0] if len(beside) == 1 else _image_elsewhere(finder, item, content)
        written = content.imagePath or ""
        if image is None and content.imageData:
            image = item.image + (posixpath.splitext(written)[1] if is_image(written) else ".png")
            holders[image] = name
        if image is None and not item.damage:
            inventory.report("missing", name, f"its image '{written}' is not found")
        else:
            item.image = tree.relative(image or item.image)
            inventory.add(item)
    if holders:
        inventory.source = _EmbeddedImages(tree.root, holders)
    return inventory


FORMAT = Format("labelme", LAYOUT, "a JSON file of shapes for each image", detect, read)


def _looks_right(start: bytes) -> bool:
    return start.startswith(b"{") and bool(KEYS.search(start)) and b'"annotations"' not in start


def _labelme_files(tree: Tree, names: Iterable[str]) -> list[str]:
    json_files = (name for name in names if name.lower().endswith(".json"))
    return [name for name in json_files if _looks_right(documents.head(tree.root / name))]


def _labels_differ_from_folders(tree: Tree, names: list[str]) -> bool:
    labels, folders = set[str](), set[str]()
    for name in names:
        folders.update(map(loose, name.split("/")[:-1]))
        with contextlib.suppress(UnusableLabels):
            content = documents.validated(documents.load_json(tree.root / name), _LabelmeFile)
            labels.update(loose(str(shape.label)) for shape in content.shapes)
    return bool(labels) and labels.isdisjoint(folders)


def _image_elsewhere(finder: ImageFinder, item: Item, content: _LabelmeFile) -> str | None:
    """Return the image of a JSON file that has none of its own name beside it."""
    written, own_name = content.imagePath or "", file_name(item.image)
    spellings = [own_name]
    if without_suffix(file_name(normalised(written))) == own_name:
        spellings.insert(0, written)
    elif written and not content.imageData:  # a stale path must not replace the image inside
        spellings.append(written)
    for spelling in spellings:
        files = finder.find([spelling], item.origin, item.split)
        if files and not _is_mask_elsewhere(files[spelling], item.origin):
            return files[spelling]
    return None


def _is_mask_elsewhere(image: str, json_file: str) -> bool:
    return vocabulary.is_among_annotations(image) and folder_of(image) != folder_of(json_file)


def _fill(inventory: Inventory, item: Item, content: _LabelmeFile) -> None:
    flags = content.flags or {}
    item.labels = tuple(name for name in flags if flags[name] and name not in RESERVED_LABELS)
    item.stated_size = (content.imageWidth, content.imageHeight)
    parsed = []
    for written in content.shapes:
        if written.shape_type in WITHOUT_AREA:
            what = f"shapes of the type '{written.shape_type}', which have no area"
            inventory.report_unused(item.origin, what)
        elif written.label in RESERVED_LABELS:
            inventory.report_unused(item.origin, f"shapes labelled '{written.label}'")
        else:
            shape = _shape(written)
            shape.difficult = bool(written.difficult or (written.flags or {}).get("difficult"))
            shape.group = written.group_id
            parsed.append(shape)
    item.shapes = parsed


def _shape(written: _LabelmeShape) -> Shape:
    label, kind, points = str(written.label), written.shape_type or "polygon", written.points
    flat = list(itertools.chain(*points))
    if kind == "polygon":
        return Polygon(label, [flat])
    if kind == "rectangle" and len(points) == 2:  # drawn from any corner to the opposite one
        return Rectangle(label, shapes.around(flat))
    if kind in FOUR_CORNERED and len(points) == 4:
        return Quadrilateral(label, flat)
    if kind == "circle" and len(points) == 2:  # the centre, and a point on the rim
        radius = math.dist(*points)
        return Ellipse(label, points[0], (radius, radius))
    if kind == "mask" and len(points) == 2 and written.mask:
        left, top, _, _ = shapes.around(flat)
        return Painting(label, functools.partial(_mask_pixels, written.mask), int(left), int(top))
    raise UnusableLabels(
        f"a shape of the type '{kind[:40]}' with {len(points)} points cannot be read"
    )


def _mask_pixels(encoded: str, image_size: Size) -> np.ndarray:
    try:
        image = decode.identify(io.BytesIO(base64.b64decode(encoded)), "mask", MAX_PIXELS)
        return np.asarray(image.convert("L")) > 0
    except (ValueError, OSError, SyntaxError, UnreadableImage):
        raise UnusableLabels("the mask of a shape is damaged") from None


class _EmbeddedImages(ImageSource):
    """The images of a labelme folder, some of which exist only inside their JSON files."""

    def __init__(self, root: Path, holders: Mapping[str, str]) -> None:
        self._files = Files(root)
        self._holders = holders

    def read(self, name: str, short_side: int | None = None) -> Decoded:
        if name not in self._holders:
            return self._files.read(name, short_side)
        try:
            return decode.read(decode.Upload(name, self.open(name)), short_side)
        except OSError as error:
            raise UnreadableImage(name, str(error.strerror)) from error

    def open(self, name: str) -> BinaryIO:
        if name not in self._holders:
            return self._files.open(name)
        try:
            content = documents.load_json(self._files.root / self._holders[name])
            return io.BytesIO(base64.b64decode(content["imageData"]))
        except (ResnetkitError, UnusableLabels, ValueError, LookupError, TypeError) as error:
            reason = f"the imageData in {self._holders[name]} is damaged"
            raise OSError(errno.EINVAL, reason) from error

    def length(self, name: str) -> int:
        if name not in self._holders:
            return self._files.length(name)
        return self.open(name).seek(0, io.SEEK_END)
