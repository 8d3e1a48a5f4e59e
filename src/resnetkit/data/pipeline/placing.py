"""Step 4, for shapes: placing them on their images, by each image's size and EXIF orientation.

The *frame* is the size of the picture on which an image's shapes were drawn. It may be a scaled
copy of the image, or the image as it is stored, before its EXIF orientation turns it upright.
"""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from pycocotools import mask as rle

from resnetkit.core.errors import NoMasks, ResnetkitError, UnreadableImage, counted
from resnetkit.core.problems import Problem
from resnetkit.data import decode, masks
from resnetkit.data.dataset import LabelKind
from resnetkit.data.masks import Size
from resnetkit.data.objects import Instance, Objects, Outline, UnusableLabels
from resnetkit.data.pipeline import shapes
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Corners, Extent, Shape
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.workers import chunks, map_batches

MAX_OBJECTS = 5000  # in one image
THREADS, IMAGES_AT_ONCE = 4, 256  # for reading the images' headers
QUIET_OVERHANG = 1.0  # pixels; tools differ by this much in where they count from
LEAST_SIDE = 0.01  # pixels
LEAST_INSIDE = 0.25  # of a box's area. Less is a wrong coordinate, and not an object at the edge.
MOST_OUTSIDE = 0.1  # of all boxes. If more lie outside their images, the numbers were misread.
ASPECT_TOLERANCE = 0.02
SAME_INSTANCE = 0.5  # IoU between a box and the box around a value of its instance PNG
# The EXIF orientations that swap the axes, and those that then reverse x or y.
SWAPS_AXES, REVERSES_X, REVERSES_Y = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
IN_PIXELS = (1, 1)  # the scale of coordinates that are pixels already


@dataclass(slots=True)
class _Box:
    shape: Shape
    extent: Extent


@dataclass
class PlacedImage:
    item: Item
    objects: Objects | None = None  # None if the image is left out. Its labels are set later.
    classes: list[str] = field(default_factory=list)  # of each object
    problems: list[Problem] = field(default_factory=list)
    rotated_count: int = 0
    outside_count: int = 0  # of the boxes that were dropped for lying mostly outside the image
    has_masks: bool = False

    def report(self, kind: str, box: _Box, detail: str) -> None:
        left, top, _, _ = box.extent.corners
        subject = f"a box of '{box.shape.label}' at {left:.0f}, {top:.0f} in {self.item.image}"
        self.problems.append(Problem(kind, self.item.origin, f"{subject} {detail}"))


def place_all(inventory: Inventory, request: Request) -> list[PlacedImage]:
    """Return the usable images with their boxes in upright pixels, and report on the rest."""
    items = inventory.items
    with_masks = request.wanted is LabelKind.MASKS
    place = functools.partial(_place, source=inventory.images, with_masks=with_masks)
    batches = (items[rows.start : rows.stop] for rows in chunks(len(items), IMAGES_AT_ONCE))
    images: list[PlacedImage] = []
    for batch in map_batches(place, batches, THREADS, ahead=1):
        images += batch
        request.reporter.advance("reading labels", len(images), len(items))

    _check_masks(inventory, request, has_masks=any(image.has_masks for image in images))
    outside_count = sum(image.outside_count for image in images)
    shape_count = sum(len(item.shapes) for item in items)
    if outside_count > max(4, MOST_OUTSIDE * shape_count):
        raise ResnetkitError(
            f"In {inventory.root}, {outside_count:,} of {shape_count:,} boxes lie mostly outside "
            "their images, so the others cannot be trusted. VOC's numbers are two corners, COCO's "
            "x, y, width and height, and YOLO's the centre and size."
        )
    rotated_count = sum(image.rotated_count for image in images)
    if rotated_count:
        rotated = counted(rotated_count, "rotated box")
        inventory.notes.note(f"{rotated}: each is read as the upright box around it.")
    for image in images:
        inventory.problems += image.problems
    return [image for image in images if image.objects is not None]


def measure(source: ImageSource, image: str) -> tuple[Size, int]:
    """Return the size at which an image is stored, and its EXIF orientation."""
    if source.in_memory:
        return source.image(image).size, 1
    try:
        with source.open(image) as file:
            return decode.measure(decode.Upload(image, file))
    except OSError as error:
        raise UnreadableImage(image, error.strerror or str(error)) from error


def stated_frame(item: Item) -> Size | None:
    width, height = item.stated_size
    if width and height and 1 <= width < math.inf and 1 <= height < math.inf:
        return round(width), round(height)
    return None


def _check_masks(inventory: Inventory, request: Request, has_masks: bool) -> None:
    if request.wanted is LabelKind.MASKS and inventory.items and not has_masks:
        raise NoMasks(
            f"{inventory.root} has boxes but no masks. Masks are polygons, ellipses, painted "
            "regions, or instance PNGs in SegmentationObject/ or masks/. "
            "Leave out --task to train a detector."
        )
    if has_masks and request.wanted is None:
        inventory.notes.note("This data also has masks. --task segment uses them.")


def _place(item: Item, source: ImageSource, with_masks: bool) -> PlacedImage:
    image = PlacedImage(item, has_masks=item.instances is not None)
    try:
        stored_size, orientation = measure(source, item.image)
        _place_shapes(image, stored_size, orientation, with_masks)
    except UnreadableImage as error:
        image.problems = [Problem("unreadable", item.image, error.reason)]
    except UnusableLabels as fault:
        detail = f"{fault}, so {item.image} is left out"
        image.problems = [Problem("bad-labels", item.origin, detail)]
    return image


def _place_shapes(image: PlacedImage, stored: Size, orientation: int, with_masks: bool) -> None:
    item = image.item
    if len(item.shapes) > MAX_OBJECTS:
        raise UnusableLabels(f"it has {len(item.shapes):,} objects; the limit is {MAX_OBJECTS:,}")
    frame, frame_orientation = _frame(image, stored, orientation)
    boxes = _boxes(item, frame)
    image.has_masks |= any(box.extent.outline for box in boxes)
    image.rotated_count = sum(box.extent.is_rotated for box in boxes)
    boxes = _without_repeats([box for box in boxes if _cut_to_frame(box, frame, image)], image)
    outlines = _outlines(boxes, item, frame) if with_masks else [None] * len(boxes)

    size = decode.upright_size(stored, orientation)
    fractions = np.array([box.extent.corners for box in boxes]).reshape(-1, 4) / (*frame, *frame)
    corners = _upright(fractions, frame_orientation) * (*size, *size)
    image.classes = [str(box.shape.label) for box in boxes]
    image.objects = Objects(
        size,
        corners.round(2).astype(np.float32),  # rounded, so that all formats agree
        labels=np.empty(0),
        difficult=np.array([box.shape.difficult for box in boxes], bool),
        crowd=np.array([box.shape.crowd for box in boxes], bool),
        outlines=tuple(outlines),
        frame=frame,
        orientation=frame_orientation,
        id=item.id,
    )


def _frame(image: PlacedImage, stored: Size, orientation: int) -> tuple[Size, int]:
    """Return the frame, and the EXIF orientation that takes it upright."""
    upright = decode.upright_size(stored, orientation)
    frame = stated_frame(image.item)
    if frame is None or frame == upright:
        return upright, 1
    stated = f"it gives {image.item.image} as {frame[0]}x{frame[1]}"
    if _has_same_aspect(frame, upright):
        change, orientation = f"scaled to its {upright[0]}x{upright[1]}", 1
    elif _has_same_aspect(frame, stored):
        change = "turned upright with the image"
    else:
        raise UnusableLabels(f"{stated}, which is not the shape of its {upright[0]}x{upright[1]}")
    detail = f"{stated}, so the boxes were {change}"
    image.problems.append(Problem("repaired-box", image.item.origin, detail))
    return frame, orientation


def _has_same_aspect(frame: Size, size: Size) -> bool:
    if frame[0] * frame[1] > decode.MAX_PIXELS:
        return False
    return abs(frame[0] * size[1] / (frame[1] * size[0]) - 1) <= ASPECT_TOLERANCE


def _boxes(item: Item, frame: Size) -> list[_Box]:
    """Return a box in the frame's pixels for each object, whose parts may be several shapes."""
    scale = frame if item.in_fractions else IN_PIXELS
    objects: dict[Hashable, list[_Box]] = {}
    for position, shape in enumerate(item.shapes):
        extent = shape.extent(frame, scale)
        extent.outline = shape.mask or extent.outline
        if not all(map(math.isfinite, extent.corners)):
            raise UnusableLabels("an object has a coordinate that is not a number")
        key = position if shape.group is None else (shape.label, shape.group)
        objects.setdefault(key, []).append(_Box(shape, extent))
    boxes = [_joined(parts, frame) for parts in objects.values()]

    largest = max((max(box.extent.corners) for box in boxes), default=0)
    if not item.in_fractions and 0 < largest <= 2 < min(frame):
        raise UnusableLabels("its boxes look like shares from 0 to 1, where pixels are expected")
    return boxes


def _joined(parts: list[_Box], frame: Size) -> _Box:
    if len(parts) == 1:
        return parts[0]
    extents = [part.extent for part in parts]
    corners = shapes.around([value for extent in extents for value in extent.corners])
    outline = masks.union([extent.outline for extent in extents if extent.outline], frame)
    is_rotated = any(extent.is_rotated for extent in extents)
    return _Box(parts[0].shape, Extent(corners, outline, is_rotated))


def _cut_to_frame(box: _Box, frame: Size, image: PlacedImage) -> bool:
    """Cut a box to its part inside the frame, and return whether it is kept."""
    x1, y1, x2, y2 = box.extent.corners
    left, top, right, bottom = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    inside = (max(left, 0), max(top, 0), min(right, frame[0]), min(bottom, frame[1]))
    width, height = inside[2] - inside[0], inside[3] - inside[1]
    if min(right - left, bottom - top) < LEAST_SIDE:
        image.report("dropped-box", box, "has no area")
        return False
    whole_area = (right - left) * (bottom - top)
    if min(width, height) < LEAST_SIDE or width * height < LEAST_INSIDE * whole_area:
        image.report("dropped-box", box, "lies mostly outside the image")
        image.outside_count += 1
        return False
    if x1 > x2 or y1 > y2:
        image.report("repaired-box", box, "had its corners reversed")
    if max(-left, -top, right - frame[0], bottom - frame[1]) > QUIET_OVERHANG:
        image.report("repaired-box", box, "was cut at the image's edge")
    box.extent.corners = inside
    return True


def _without_repeats(boxes: list[_Box], image: PlacedImage) -> list[_Box]:
    rounded = np.round([box.extent.corners for box in boxes], 2).tolist()
    first: dict[Hashable, _Box] = {}
    for box, corners in zip(boxes, rounded, strict=True):
        if first.setdefault((box.shape.label, *corners), box) is not box:
            image.report("dropped-box", box, "is listed twice")
    return list(first.values())


def _outlines(boxes: list[_Box], item: Item, frame: Size) -> list[Outline | None]:
    """Return each box's mask: from the item's instance PNG, or else its own."""
    outlines = [masks.checked(box.extent.outline, frame) for box in boxes]
    if item.instances and boxes:
        size, corners_by_value = masks.instances(item.instances)
        if size != frame:
            raise UnusableLabels(f"{item.instances.name} is {size[0]}x{size[1]}, unlike the image")
        # Values are matched to boxes by where they lie, since tools number them in different ways.
        values = list(corners_by_value)
        listed = _as_xywh([box.extent.corners for box in boxes])
        overlaps = rle.iou(listed, _as_xywh(list(corners_by_value.values())), [0] * len(values))
        while len(overlaps) and overlaps.max() >= SAME_INSTANCE:
            row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
            outlines[row] = Instance(item.instances, values[column])
            overlaps[row], overlaps[:, column] = 0, 0
    for box, outline in zip(boxes, outlines, strict=True):
        if outline is None:
            raise UnusableLabels(f"a '{box.shape.label}' has no usable mask")
    return outlines


def _as_xywh(boxes: list[Corners]) -> np.ndarray:
    corners = np.array(boxes, float).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _upright(fractions: np.ndarray, orientation: int) -> np.ndarray:
    """Return boxes (n, 4), in fractions of the stored picture, once its orientation is applied."""
    if orientation == 1:
        return fractions
    left, top, right, bottom = fractions.T
    if orientation in SWAPS_AXES:
        left, top, right, bottom = top, left, bottom, right
    if orientation in REVERSES_X:
        left, right = 1 - right, 1 - left
    if orientation in REVERSES_Y:
        top, bottom = 1 - bottom, 1 - top
    return np.column_stack([left, top, right, bottom])
