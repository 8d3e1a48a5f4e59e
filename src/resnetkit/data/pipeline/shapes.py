"""The shapes that label files hold, as they are written, and the upright box that each becomes.

x points right and y down. Angles are in degrees, clockwise on the screen. A shape's coordinates
are pixels, or fractions of the image's sides; `scale` takes them to pixels.
"""

import abc
import enum
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from resnetkit.data import masks
from resnetkit.data.masks import Size
from resnetkit.data.objects import Outline, Polygons, UnusableLabels

Corners = tuple[float, float, float, float]  # left, top, right, bottom

MAX_FRACTION = 1.5  # a coordinate above this is in pixels
MAX_COORDINATE = 1e9
ELLIPSE_VERTICES = 64


class Convention(enum.Enum):
    """What the four numbers of a rectangle are."""

    XYXY = "two corners"
    XYWH = "the top left corner, width and height"
    CXCYWH = "the centre, width and height"

    def corners(self, numbers: Sequence[float]) -> Corners:
        if self is Convention.XYXY:
            left, top, right, bottom = numbers
            return left, top, right, bottom
        x, y, width, height = numbers
        if self is Convention.XYWH:
            return x, y, x + width, y + height
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2


@dataclass(slots=True)
class Extent:
    """Where a shape lies, in pixels."""

    corners: Corners
    outline: Outline | None = None  # if the shape is also a mask
    is_rotated: bool = False  # whether `corners` is the upright box around a rotated one

    def stretch(self, canvas: Size, frame: Size) -> None:
        """Move the corners and any polygons from a picture of one size to one of another."""
        scale = (frame[0] / canvas[0], frame[1] / canvas[1])
        self.corners = around(_scaled(self.corners, scale))
        if isinstance(self.outline, list):
            self.outline = [_scaled(part, scale) for part in self.outline]


@dataclass(slots=True)
class Shape(abc.ABC):
    label: str | int | None  # a class's name or number; None if the file gives none
    _: KW_ONLY
    difficult: bool = False
    crowd: bool = False
    group: Hashable = None  # shapes with one label and one group are the parts of one object
    mask: Outline | None = None  # one that the file gives beside the shape, in pixels
    canvas: Size | None = None  # the size that its coordinates span, if not its image's frame

    @abc.abstractmethod
    def extent(self, frame: Size, scale: Size) -> Extent:
        """Return where the shape lies in a picture whose size is `frame`."""


@dataclass(slots=True)
class Rectangle(Shape):
    numbers: Sequence[float]
    convention: Convention = Convention.XYXY
    degrees: float = 0
    turns_about_first_corner: bool = False  # and not about its centre
    area: object = None  # as the file states it, which may show the convention

    def extent(self, frame: Size, scale: Size) -> Extent:
        left, top, right, bottom = self.convention.corners(self.numbers)
        corners = (left * scale[0], top * scale[1], right * scale[0], bottom * scale[1])
        if not self.degrees:
            return Extent(corners)
        _require_numbers(self.degrees, *corners)
        left, top, right, bottom = corners
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)
        centre = ((left + right) / 2, (top + bottom) / 2)
        pivot = (left, top) if self.turns_about_first_corner else centre
        rotated = _rotated(points, self.degrees, pivot)
        return Extent(around(rotated), is_rotated=self.degrees % 90 != 0)


@dataclass(slots=True)
class Quadrilateral(Shape):
    """A rotated box that is given by its four corners."""

    points: Sequence[float]  # x, y, x, y, ...

    def extent(self, frame: Size, scale: Size) -> Extent:
        is_upright = set(self.points) <= set(around(self.points))
        return Extent(around(_scaled(self.points, scale)), is_rotated=not is_upright)


@dataclass(slots=True)
class Polygon(Shape):
    parts: Polygons
    is_rotated: bool = False  # whether it stands for a rotated box

    def extent(self, frame: Size, scale: Size) -> Extent:
        parts = [_scaled(part, scale) for part in self.parts]
        return Extent(around(list(itertools.chain(*parts))), parts, self.is_rotated)


@dataclass(slots=True)
class Ellipse(Shape):
    centre: tuple[float, float]
    radii: tuple[float, float]
    degrees: float = 0

    def extent(self, frame: Size, scale: Size) -> Extent:
        x, y, radius_x, radius_y = _scaled([*self.centre, *self.radii], scale)
        _require_numbers(x, y, radius_x, radius_y, self.degrees)
        angles = np.linspace(0, 2 * math.pi, ELLIPSE_VERTICES, endpoint=False)
        points = np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)])
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        width = 2 * math.hypot(radius_x * cos, radius_y * sin)
        height = 2 * math.hypot(radius_x * sin, radius_y * cos)
        corners = Convention.CXCYWH.corners((x, y, width, height))
        return Extent(corners, [_rotated(points, self.degrees, (x, y))])


@dataclass(slots=True)
class RunLengths(Shape):
    """A mask in COCO's run-length encoding."""

    encoded: dict[str, Any]

    def extent(self, frame: Size, scale: Size) -> Extent:
        return Extent(masks.bounds(self.encoded), self.encoded)


@dataclass(slots=True)
class Painting(Shape):
    """A painted patch. It is decoded only when the image's size is known to bound it."""

    decode: Callable[[Size], np.ndarray]  # from the image's size to bool (height, width)
    left: int = 0
    top: int = 0

    def extent(self, frame: Size, scale: Size) -> Extent:
        left, top = self.left, self.top
        _require_numbers(left, top)
        rows = slice(max(0, -top), max(0, frame[1] - top))
        columns = slice(max(0, -left), max(0, frame[0] - left))
        pixels = self.decode(frame)[rows, columns]
        if not pixels.any():
            return Extent((left, top, left, top))
        encoded = masks.placed(pixels, max(0, left), max(0, top), frame)
        return Extent(masks.bounds(encoded), encoded)


def around(points: Sequence[float]) -> Corners:
    """Return the upright box around the points x, y, x, y, ..."""
    _require_numbers(*points)
    if not points or len(points) % 2:
        raise UnusableLabels("a shape has no points, or a point with one coordinate")
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def are_fractions(rows: Sequence[Sequence[float]]) -> bool:
    """Return whether most rows of coordinates are fractions. One mistyped row changes nothing."""
    return 2 * sum(max(map(abs, row)) <= MAX_FRACTION for row in rows) > len(rows)


def degrees_per_unit(angles: Iterable[float]) -> float:
    """Return the unit of angles that state none: degrees if any is past a full turn in radians."""
    are_degrees = any(abs(angle) > 2 * math.pi + 0.01 for angle in angles)
    return 1 if are_degrees else math.degrees(1)


def _scaled(points: Sequence[float], scale: tuple[float, float]) -> list[float]:
    return [value * side for value, side in zip(points, itertools.cycle(scale))]


def _rotated(points: np.ndarray, degrees: float, pivot: tuple[float, float]) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot).ravel().tolist()


def _require_numbers(*values: float) -> None:
    if not all(abs(value) < MAX_COORDINATE for value in values):  # NaN fails this too
        raise UnusableLabels("a shape has a coordinate that is not a number, or is far too large")
