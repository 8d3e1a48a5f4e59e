"""Checks one image's listed boxes against the image: its size, its EXIF orientation and its masks."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from pycocotools import mask as rle

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.problems import Problem
from resnetkit.data import classes as class_names
from resnetkit.data import decode, masks
from resnetkit.data.dataset import LabelKind
from resnetkit.data.objects import Instance, Objects, UnusableLabels
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing, Size

MAX_OBJECTS = 5000  # in one image
QUIET_OVERHANG = 1.0  # pixels; tools differ by this much in where they count from
ASPECT_TOLERANCE = 0.02
LEAST_INSIDE = (
    0.25  # of a box's area. Less than this is a wrong coordinate, and not an object at the edge.
)
SAME_INSTANCE = 0.5  # IoU between a box and the box around a value of its instance PNG


@dataclass
class CheckedImage:
    entry: LabelledImage
    objects: Objects | None = (
        None  # None if the image is left out; its `labels` are numbered once all are known
    )
    labels: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    boxes_outside: int = 0  # how many were dropped for lying mostly outside the image

    def report(self, kind: str, box: Box, detail: str) -> None:
        where = f"at {box.corners[0]:.0f}, {box.corners[1]:.0f} in {self.entry.image}"
        self.problems.append(
            Problem(kind, self.entry.label_file, f"a box of '{box.label}' {where} {detail}")
        )


def check(entry: LabelledImage, found: Listing, wanted: LabelKind) -> CheckedImage:
    checked = CheckedImage(entry)
    try:
        stored, orientation = found.measure(entry.image)
        if len(entry.boxes) > MAX_OBJECTS:
            raise UnusableLabels(
                f"{entry.image} has {len(entry.boxes):,} objects, and the limit is {MAX_OBJECTS:,}"
            )
        frame, turn = _frame(checked, stored, orientation)
        if (
            not entry.normalised
            and entry.boxes
            and max(max(box.corners) for box in entry.boxes) <= 2 < min(frame)
        ):
            raise UnusableLabels(
                f"the boxes of {entry.image} look like shares from 0 to 1, where pixels are expected"
            )
        boxes = [_in_pixels(box, frame) if entry.normalised else box for box in entry.boxes]
        boxes = _without_repeats(
            [box for box in (_repaired(box, frame, checked) for box in boxes) if box], checked
        )
        if wanted == LabelKind.MASKS:
            boxes = _with_outlines(boxes, entry, frame)
    except UnreadableImage as error:
        return CheckedImage(entry, problems=[Problem("unreadable", entry.image, error.reason)])
    except UnusableLabels as fault:
        detail = f"{fault}, so the image is left out"
        return CheckedImage(entry, problems=[Problem("bad-labels", entry.label_file, detail)])
    size = decode.upright_size(stored, orientation)
    shares = np.array([box.corners for box in boxes]).reshape(-1, 4) / (frame * 2)
    corners = (
        (_upright(shares, turn) * (size * 2)).round(2).astype(np.float32)
    )  # rounded, so that all formats agree
    difficult, crowd = (
        np.array([getattr(box, flag) for box in boxes], bool) for flag in ("difficult", "crowd")
    )
    outlines = tuple(box.outline if wanted == LabelKind.MASKS else None for box in boxes)
    checked.objects = Objects(
        size, corners, np.empty(0), difficult, crowd, outlines, frame, turn, entry.id
    )
    checked.labels = [class_names.tidy(box.label) for box in boxes]
    return checked


def _frame(checked: CheckedImage, stored: Size, orientation: int) -> tuple[Size, int]:
    """The size of the picture that the boxes were drawn on, and the EXIF orientation that takes it upright."""
    entry, size = checked.entry, decode.upright_size(stored, orientation)
    if not entry.stated_size or not all(1 <= side < math.inf for side in entry.stated_size):
        return size, 1
    frame = round(entry.stated_size[0]), round(entry.stated_size[1])
    said = f"it gives {entry.image} as {frame[0]}x{frame[1]}"
    for shape, turn in ((size, 1), (stored, orientation)):
        fits = frame[0] * frame[1] <= decode.MAX_PIXELS
        if fits and abs(frame[0] * shape[1] / (frame[1] * shape[0]) - 1) <= ASPECT_TOLERANCE:
            if frame != size:
                change = (
                    "turned upright with the image"
                    if turn != 1
                    else f"scaled to its {size[0]}x{size[1]}"
                )
                checked.problems.append(
                    Problem("repaired-box", entry.label_file, f"{said}, so the boxes were {change}")
                )
            return frame, turn
    raise UnusableLabels(f"{said}, which is not the shape of its {size[0]}x{size[1]}")


def _in_pixels(box: Box, frame: Size) -> Box:
    left, top, right, bottom = (
        share * side for share, side in zip(box.corners, frame * 2, strict=True)
    )
    polygons = box.outline if isinstance(box.outline, list) else []
    outline = [(np.reshape(polygon, (-1, 2)) * frame).ravel().tolist() for polygon in polygons]
    return replace(box, corners=(left, top, right, bottom), outline=outline or None)


def _repaired(box: Box, frame: Size, checked: CheckedImage) -> Box | None:
    """The part of the box that is inside the image, or None if it is dropped."""
    if not all(map(math.isfinite, box.corners)) or not class_names.tidy(box.label):
        raise UnusableLabels(
            f"an object of {checked.entry.image} has no name, or a coordinate that is not a number"
        )
    (left, right), (top, bottom) = sorted(box.corners[::2]), sorted(box.corners[1::2])
    inside = (max(left, 0), max(top, 0), min(right, frame[0]), min(bottom, frame[1]))
    width, height = inside[2] - inside[0], inside[3] - inside[1]
    if min(right - left, bottom - top) < 0.01:
        checked.report("dropped-box", box, "has no area")
        return None
    if min(width, height) < 0.01 or width * height < LEAST_INSIDE * (right - left) * (bottom - top):
        checked.report("dropped-box", box, "lies mostly outside the image")
        checked.boxes_outside += 1
        return None
    if (left, top, right, bottom) != box.corners:
        checked.report("repaired-box", box, "had its corners reversed")
    if max(-left, -top, right - frame[0], bottom - frame[1]) > QUIET_OVERHANG:
        checked.report("repaired-box", box, "was cut at the image's edge")
    return replace(box, corners=inside)


def _without_repeats(boxes: list[Box], checked: CheckedImage) -> list[Box]:
    first: dict[object, Box] = {}
    for box in boxes:
        if first.setdefault((box.label, *np.round(box.corners, 2)), box) is not box:
            checked.report("dropped-box", box, "is listed twice")
    return list(first.values())


def _with_outlines(boxes: list[Box], entry: LabelledImage, frame: Size) -> list[Box]:
    boxes = [replace(box, outline=masks.checked(box.outline, frame)) for box in boxes]
    if entry.instances and boxes:
        size, around = masks.instances(entry.instances)
        if size != frame:
            raise UnusableLabels(
                f"{entry.instances.name} is {size[0]}x{size[1]}, unlike {entry.image}"
            )
        # Values are matched to boxes by where they are, since tools number them in different ways.
        sides = (
            np.array(own, float).reshape(-1, 4)
            for own in ([box.corners for box in boxes], [*around.values()])
        )
        overlaps = rle.iou(
            *(np.hstack([c[:, :2], c[:, 2:] - c[:, :2]]) for c in sides), [0] * len(around)
        )
        while len(overlaps) and overlaps.max() >= SAME_INSTANCE:
            row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
            boxes[row] = replace(
                boxes[row], outline=Instance(entry.instances, list(around)[column])
            )
            overlaps[row], overlaps[:, column] = 0, 0
    if bare := [box.label for box in boxes if box.outline is None]:
        raise UnusableLabels(f"in {entry.image}, a '{bare[0]}' has no usable mask")
    return boxes


def _upright(shares: np.ndarray, orientation: int) -> np.ndarray:
    """Boxes, as shares of the stored picture's sides, after its EXIF orientation is applied."""
    if orientation >= 5:
        shares = shares[:, [1, 0, 3, 2]]
    if orientation in (2, 3, 6, 7):
        shares = np.where([True, False] * 2, 1 - shares[:, [2, 1, 0, 3]], shares)
    if orientation in (3, 4, 7, 8):
        shares = np.where([False, True] * 2, 1 - shares[:, [0, 3, 2, 1]], shares)
    return shares
