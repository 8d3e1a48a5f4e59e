"""From the shapes that labelling tools draw to upright boxes, with an outline where the shape is also a mask.

Coordinates are pixels, with y pointing down. Angles are in degrees, clockwise on the screen.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from resnetkit.data import masks
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes.listing import Box, Corners, Size

ELLIPSE_VERTICES = 64
MAX_COORDINATE = 1e9


def around(coordinates: Sequence[float]) -> Corners:
    """The upright box around the points x, y, x, y, ..."""
    _require_numbers(*coordinates)
    if not coordinates or len(coordinates) % 2:
        raise UnusableLabels("a shape has no points, or a point with one coordinate")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def centred(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rectangle(
    label: str, corners: Corners, degrees: float = 0, pivot: tuple[float, float] | None = None
) -> Box:
    """A rectangle that is turned about `pivot`, or else about its centre."""
    if degrees == 0:
        return Box(label, corners)
    _require_numbers(degrees, *corners)
    left, top, right, bottom = corners
    points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)
    turned = _turned(points, degrees, pivot or ((left + right) / 2, (top + bottom) / 2))
    return Box(label, around(turned), rotated=degrees % 90 != 0)


def ellipse(
    label: str, x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0
) -> Box:
    _require_numbers(x, y, radius_x, radius_y, degrees)
    angles = np.linspace(0, 2 * math.pi, ELLIPSE_VERTICES, endpoint=False)
    points = np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = (
        2 * math.hypot(radius_x * cos, radius_y * sin),
        2 * math.hypot(radius_x * sin, radius_y * cos),
    )
    return Box(label, centred(x, y, width, height), outline=[_turned(points, degrees, (x, y))])


def polygon(label: str, coordinates: Sequence[float]) -> Box:
    return Box(label, around(coordinates), outline=[list(coordinates)])


def quadrilateral(label: str, coordinates: Sequence[float]) -> Box:
    """A rotated box that is given by its four corners."""
    corners = around(coordinates)
    return Box(label, corners, rotated=not set(coordinates) <= set(corners))


def bitmap(label: str, pixels: np.ndarray, left: int, top: int, size: Size) -> Box:
    """A painted mask whose first pixel lies at `left`, `top` in an image of `size`. An empty one has no area."""
    _require_numbers(left, top)
    pixels = pixels[max(0, -top) : max(0, size[1] - top), max(0, -left) : max(0, size[0] - left)]
    if not pixels.any():
        return Box(label, (left, top, left, top))
    outline = masks.placed(pixels, max(0, left), max(0, top), size)
    return Box(label, masks.bounds(outline), outline=outline)


def join_groups(shapes: Iterable[tuple[Box, Hashable]], size: Size) -> list[Box]:
    """Shapes with one label and one group are the parts of one object. A shape whose group is None stands alone."""
    groups: dict[Hashable, list[Box]] = {}
    for index, (box, group) in enumerate(shapes):
        groups.setdefault(index if group is None else (box.label, group), []).append(box)
    return [parts[0] if len(parts) == 1 else _joined(parts, size) for parts in groups.values()]


def _joined(parts: list[Box], size: Size) -> Box:
    corners = around([value for part in parts for value in part.corners])
    outline = masks.union([part.outline for part in parts if part.outline], size)
    return replace(
        parts[0], corners=corners, outline=outline, rotated=any(part.rotated for part in parts)
    )


def _turned(points: np.ndarray, degrees: float, pivot: tuple[float, float]) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot).ravel().tolist()


def _require_numbers(*values: float) -> None:
    if not all(abs(value) < MAX_COORDINATE for value in values):  # also false for NaN
        raise UnusableLabels("a shape has a coordinate that is not a number, or is far too large")
