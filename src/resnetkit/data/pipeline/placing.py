"""Step 4, for shapes: placing them on their images, by each image's size and EXIF orientation.

The *frame* is the size of the picture on which an image's shapes were drawn. It may be a scaled
copy of the image, or the image as it is stored, before its EXIF orientation turns it upright.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from pycocotools import mask as rle

from resnetkit.core.errors import MAX_PIXELS, NoMasks, ResnetkitError, UnreadableImage, counted
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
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
MOST_UNCOUNTED = 0.9  # of all objects, as crowds or difficult ones
FEW = 4  # so many boxes or images are never a reason to stop
ASPECT_TOLERANCE = 0.02
FIT_TOLERANCE = 0.05  # of a side: the overhang at which shapes no longer fit a frame
SAME_INSTANCE = 0.5  # IoU between an object's box and the box around its mask
LEAST_ENCLOSED = 0.8  # of the box around a mask, inside a box that was drawn for the same object
IN_PIXELS = (1, 1)  # the scale of coordinates that are pixels already
WITH_MASKS = (LabelKind.MASKS, LabelKind.PIXELS)

T = TypeVar("T")
R = TypeVar("R")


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
    paired_count: int = 0  # of the objects that were drawn both as a box and as a mask
    unpaired_count: int = 0  # of the masks that have no such box
    has_masks: bool = False
    # Of an image whose labels may predate its EXIF turn: which of its two frames the shapes or the
    # class mask fit. Both are false for any other image.
    fits_stored: bool = False
    fits_upright: bool = False

    def report(self, kind: str, box: _Box, detail: str) -> None:
        left, top, _, _ = box.extent.corners
        subject = f"a box of '{box.shape.label}' at {left:.0f}, {top:.0f} in {self.item.image}"
        self.problems.append(Problem(kind, self.item.origin, f"{subject} {detail}"))

    @contextlib.contextmanager
    def placing(self) -> Iterator[None]:
        """Turn a fault in the image or its labels into the one problem that leaves it out."""
        item = self.item
        try:
            yield
        except UnreadableImage as error:
            self.problems = [Problem("unreadable", item.image, error.reason)]
        except UnusableLabels as fault:
            detail = f"{fault}, so {item.image} is left out"
            self.problems = [Problem("bad-labels", item.origin, detail)]


def place_all(inventory: Inventory, request: Request) -> list[PlacedImage]:
    """Return the usable images with their boxes in upright pixels, and report on the rest."""
    with_masks = request.wanted in WITH_MASKS
    place = functools.partial(_place, source=inventory.images, with_masks=with_masks)
    images = on_threads(place, inventory.items, request.reporter)
    _settle_sideways_frames(inventory, images, place)
    _pair_small_masks(images, place)

    _check_masks(inventory, request, has_masks=any(image.has_masks for image in images))
    _refuse_boxes_outside(inventory, images)
    _refuse_mostly_lines(inventory)
    if request.wanted is not LabelKind.PIXELS:  # a crowd's pixels have its class like any others
        _refuse_mostly_uncounted(inventory, images)
    _note_readings(inventory, images)
    return usable(inventory, images)


def on_threads(
    work: Callable[[T], R], items: Sequence[T], reporter: Reporter, stage: str = "reading labels"
) -> list[R]:
    """Return the result of `work` for each item, and show the progress."""
    batches = (items[rows.start : rows.stop] for rows in chunks(len(items), IMAGES_AT_ONCE))
    results: list[R] = []
    for batch in map_batches(work, batches, THREADS, ahead=1):
        results += batch
        reporter.advance(stage, len(results), len(items))
    return results


def usable(inventory: Inventory, images: list[PlacedImage]) -> list[PlacedImage]:
    """Report the images' problems, and return those that are not left out."""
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


def _settle_sideways_frames(
    inventory: Inventory, images: list[PlacedImage], place: Callable[..., PlacedImage]
) -> None:
    """Place photos that are stored on their side again, if more fit upright than as stored."""
    only_upright = sum(image.fits_upright and not image.fits_stored for image in images)
    only_stored = sum(image.fits_stored and not image.fits_upright for image in images)
    if only_upright > only_stored:
        inventory.notes.note(
            "Some images are listed at their size before their EXIF turn, but the boxes fit only "
            "the upright pictures, so they are not turned."
        )
        for position, image in enumerate(images):
            if image.fits_stored or image.fits_upright:
                image.item.is_drawn_upright = True
                images[position] = place(image.item)


def _pair_small_masks(images: list[PlacedImage], place: Callable[..., PlacedImage]) -> None:
    """If most masks have a box, place the others again, to join any box that encloses them."""
    paired_count = sum(image.paired_count for image in images)
    if paired_count > sum(image.unpaired_count for image in images):
        for position, image in enumerate(images):
            if image.unpaired_count:
                images[position] = place(image.item, least_overlap=0)


def _refuse_boxes_outside(inventory: Inventory, images: list[PlacedImage]) -> None:
    outside_count = sum(image.outside_count for image in images)
    shape_count = sum(len(item.shapes) for item in inventory.items)
    if outside_count > max(FEW, MOST_OUTSIDE * shape_count):
        raise ResnetkitError(
            f"In {inventory.root}, {outside_count:,} of {shape_count:,} boxes lie mostly outside "
            "their images, so the others cannot be trusted. VOC's numbers are two corners, COCO's "
            "x, y, width and height, and YOLO's the centre and size."
        )


def _refuse_mostly_lines(inventory: Inventory) -> None:
    items = inventory.items
    usable_count = sum(bool(item.shapes) for item in items)
    emptied = [item.image for item in items if item.unused_shape_count and not item.shapes]
    if len(emptied) > max(FEW, usable_count):
        raise ResnetkitError(
            f"In {inventory.root}, {len(emptied):,} of {len(emptied) + usable_count:,} labelled "
            f"images, such as {emptied[0]}, have only lines, points, skeletons or cuboids, and "
            "would be taught as background. Draw their objects as boxes, polygons or masks, or "
            "leave them out of the export."
        )


def _refuse_mostly_uncounted(inventory: Inventory, images: list[PlacedImage]) -> None:
    counted_flags = [image.objects.counted for image in images if image.objects is not None]
    object_count = sum(map(len, counted_flags))
    uncounted = object_count - sum(map(np.count_nonzero, counted_flags))
    if uncounted > max(FEW, MOST_UNCOUNTED * object_count):
        raise ResnetkitError(
            f"In {inventory.root}, {uncounted:,} of {object_count:,} objects are marked as crowds "
            "or as difficult, and those are neither trained on nor scored. Clear the mark of "
            "those that should be found."
        )


def _note_readings(inventory: Inventory, images: list[PlacedImage]) -> None:
    rotated_count = sum(image.rotated_count for image in images)
    if rotated_count:
        rotated = counted(rotated_count, "rotated box")
        inventory.notes.note(f"{rotated}: each is read as the upright box around it.")
    paired_count = sum(image.paired_count for image in images)
    if paired_count:
        paired = counted(paired_count, "box")
        inventory.notes.note(f"{paired} around a mask of the same class: each pair is one object.")


def _check_masks(inventory: Inventory, request: Request, has_masks: bool) -> None:
    if request.wanted in WITH_MASKS and inventory.items and not has_masks:
        raise NoMasks(
            f"{inventory.root} has boxes but no masks. Masks are polygons, ellipses, painted "
            "regions, or instance PNGs in SegmentationObject/ or masks/. "
            "Leave out --task to train a detector."
        )
    if has_masks and request.wanted is None:
        inventory.notes.note("This data also has masks. --task segment uses them.")


def _place(
    item: Item, source: ImageSource, with_masks: bool, least_overlap: float = SAME_INSTANCE
) -> PlacedImage:
    image = PlacedImage(item, has_masks=item.instances is not None)
    with image.placing():
        stored_size, orientation = measure(source, item.image)
        _place_shapes(image, stored_size, orientation, with_masks, least_overlap)
    return image


def _place_shapes(
    image: PlacedImage, stored: Size, orientation: int, with_masks: bool, least_overlap: float
) -> None:
    item = image.item
    if len(item.shapes) > MAX_OBJECTS:
        raise UnusableLabels(f"it has {len(item.shapes):,} objects; the limit is {MAX_OBJECTS:,}")
    frame, frame_orientation = _frame(image, stored, orientation)
    boxes = _boxes(item, frame)
    if frame_orientation in decode.SIDEWAYS and not item.in_fractions:
        image.fits_stored = _all_fit(boxes, frame)
        image.fits_upright = _all_fit(boxes, frame[::-1])
    image.has_masks |= any(box.extent.outline for box in boxes)
    image.rotated_count = sum(box.extent.is_rotated for box in boxes)
    boxes = [box for box in boxes if _cut_to_frame(box, frame, image)]
    boxes = _without_repeats(_with_pairs_joined(boxes, image, least_overlap), image)
    outlines = _outlines(boxes, image, frame) if with_masks else [None] * len(boxes)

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
    if image.item.is_drawn_upright and _has_same_aspect(frame, stored):
        frame = decode.upright_size(frame, orientation)
        if frame == upright:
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
    if frame[0] * frame[1] > MAX_PIXELS:
        return False
    return abs(frame[0] * size[1] / (frame[1] * size[0]) - 1) <= ASPECT_TOLERANCE


def _all_fit(boxes: list[_Box], frame: Size) -> bool:
    right = max((box.extent.corners[2] for box in boxes), default=0)
    bottom = max((box.extent.corners[3] for box in boxes), default=0)
    return max(right / frame[0], bottom / frame[1]) <= 1 + FIT_TOLERANCE


def _boxes(item: Item, frame: Size) -> list[_Box]:
    """Return a box in the frame's pixels for each object, whose parts may be several shapes."""
    scale = frame if item.in_fractions else IN_PIXELS
    objects: dict[Hashable, list[_Box]] = {}
    for position, shape in enumerate(item.shapes):
        extent = shape.extent(frame, scale)
        extent.outline = shape.mask or extent.outline
        if not all(map(math.isfinite, extent.corners)):
            raise UnusableLabels("an object has a coordinate that is not a number")
        if shape.canvas and shape.canvas != frame:
            extent.stretch(shape.canvas, frame)
        key = position if shape.group is None else (shape.label, shape.group)
        objects.setdefault(key, []).append(_Box(shape, extent))
    boxes = [_joined(parts, frame) for parts in objects.values()]

    largest = max((max(box.extent.corners) for box in boxes), default=0)
    if not item.in_fractions and 0 < largest <= 2 < min(frame):
        raise UnusableLabels("its boxes look like fractions from 0 to 1, where pixels are expected")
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


def _with_pairs_joined(boxes: list[_Box], image: PlacedImage, least_overlap: float) -> list[_Box]:
    """Make one object of a mask and the box around it. Some tools keep them as two shapes."""
    singles = [position for position, box in enumerate(boxes) if not box.shape.crowd]
    masked = [position for position in singles if boxes[position].extent.outline]
    bare = [position for position in singles if not boxes[position].extent.outline]
    image.unpaired_count = len(masked)
    if not masked or not bare:
        return boxes
    xywh = _as_xywh([box.extent.corners for box in boxes])
    labels = np.array([str(box.shape.label) for box in boxes])
    overlaps = rle.iou(xywh[masked], xywh[bare], [0] * len(bare))
    # Against a crowd, pycocotools divides by the first box's area and not by the union.
    enclosed = rle.iou(xywh[masked], xywh[bare], [1] * len(bare))
    is_other_class = labels[masked, None] != labels[bare]  # (masked, bare), as the overlaps are
    overlaps[is_other_class | (enclosed < LEAST_ENCLOSED)] = -1  # under any `least_overlap`

    objects = dict(enumerate(boxes))
    for row, column in _best_pairs(overlaps, least_overlap):
        box, mask = boxes[bare[column]], boxes[masked[row]]
        box.extent.outline = mask.extent.outline
        box.shape = replace(box.shape, difficult=box.shape.difficult or mask.shape.difficult)
        first, second = sorted((masked[row], bare[column]))
        objects[first] = box
        del objects[second]
        image.paired_count += 1
        image.unpaired_count -= 1
    return list(objects.values())


def _best_pairs(overlaps: np.ndarray, least_overlap: float) -> Iterator[tuple[int, int]]:
    """Yield the rows and columns that are one object, by falling IoU and each at most once."""
    candidates = np.argwhere(overlaps >= least_overlap)
    order = np.argsort(-overlaps[overlaps >= least_overlap], kind="stable")
    used_rows, used_columns = set(), set()
    for row, column in candidates[order].tolist():
        if row not in used_rows and column not in used_columns:
            used_rows.add(row)
            used_columns.add(column)
            yield row, column


def _without_repeats(boxes: list[_Box], image: PlacedImage) -> list[_Box]:
    rounded = np.round([box.extent.corners for box in boxes], 2).tolist()
    first: dict[Hashable, _Box] = {}
    for box, corners in zip(boxes, rounded, strict=True):
        if first.setdefault((box.shape.label, *corners), box) is not box:
            image.report("dropped-box", box, "is listed twice")
    return list(first.values())


def _outlines(boxes: list[_Box], image: PlacedImage, frame: Size) -> list[Outline | None]:
    """Return each box's mask: from the item's instance PNG, or else its own."""
    item = image.item
    outlines = [masks.checked(box.extent.outline, frame) for box in boxes]
    if item.instances and boxes:
        size, corners_by_value = masks.instances(item.instances)
        if size != frame:
            raise UnusableLabels(f"{item.instances.name} is {size[0]}x{size[1]}, unlike the image")
        # Values are matched to boxes by where they lie, since tools number them in different ways.
        values = list(corners_by_value)
        listed = _as_xywh([box.extent.corners for box in boxes])
        overlaps = rle.iou(listed, _as_xywh(list(corners_by_value.values())), [0] * len(values))
        pairs = list(_best_pairs(overlaps, SAME_INSTANCE)) if values else []
        for row, column in pairs:
            outlines[row] = Instance(item.instances, values[column])
        if len(pairs) < len(values):
            spare = counted(len(values) - len(pairs), "mask")
            detail = f"not used: {spare} in {item.instances.name} with no box here"
            image.problems.append(Problem("ignored", item.origin, detail))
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
    if orientation in decode.SIDEWAYS:
        left, top, right, bottom = top, left, bottom, right
    if orientation in decode.MIRRORED_ACROSS:
        left, right = 1 - right, 1 - left
    if orientation in decode.MIRRORED_DOWN:
        top, bottom = 1 - bottom, 1 - top
    return np.column_stack([left, top, right, bottom])
