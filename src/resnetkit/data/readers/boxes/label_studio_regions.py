"""Label Studio's regions. Their coordinates are percentages of the image's sides."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, shapes
from resnetkit.data.readers.boxes.listing import UNNAMED_CLASS, Box, Listing, Size

GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle")

Labels = list[str | int | list[str]]  # a taxonomy gives each label as a path


@dataclass(frozen=True)
class Result:
    """What one control says of one region. A shape and the labels given to it can be two results with one id."""

    value: dict[str, Any] = field(default_factory=dict)
    id: str | int | None = None
    type: str | None = None
    original_width: float | None = None
    original_height: float | None = None


@dataclass(frozen=True)
class _Geometry:
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rle: list[int] | None = None


def has_geometry(value: object) -> bool:
    return isinstance(value, dict) and (
        "points" in value or "rle" in value or {"x", "y"} <= value.keys()
    )


def boxes(results: list[Result], size: Size, found: Listing, label_file: str) -> list[Box]:
    """A box for each label of one region."""
    values = {key: value for result in results for key, value in result.value.items()}
    box = _shape(documents.validated(values, _Geometry), size)
    if box is None:
        found.unused(label_file, "keypoints")
        return []
    keys = [key for key in values if key.endswith("labels")]
    if keys and ("choices" in values or "taxonomy" in values):
        found.unused(label_file, "choices on regions that also have labels")
    keys = keys or [key for key in ("choices", "taxonomy") if key in values]
    if not keys:
        found.unnamed(label_file)
        return [box]
    given = [
        documents.validated(result.value.get(key, []), Labels) for result in results for key in keys
    ]
    labels = dict.fromkeys(
        "/".join(one) if isinstance(one, list) else str(one) for own in given for one in own
    )
    if not labels:
        raise UnusableLabels("a region has no label")
    return [replace(box, label=label) for label in labels]


def _shape(region: _Geometry, size: Size) -> Box | None:
    across, down, degrees = size[0] / 100, size[1] / 100, region.rotation or 0
    if region.rle is not None:
        return shapes.bitmap(UNNAMED_CLASS, _brush(region.rle, size), 0, 0, size)
    if region.points is not None:
        return shapes.polygon(
            UNNAMED_CLASS, [value for x, y in region.points for value in (x * across, y * down)]
        )
    if region.x is None or region.y is None:
        raise UnusableLabels("a region has no position")
    x, y = region.x * across, region.y * down
    if region.radiusX is not None and region.radiusY is not None:
        return shapes.ellipse(
            UNNAMED_CLASS, x, y, region.radiusX * across, region.radiusY * down, degrees
        )
    if region.width is None or region.height is None:
        return None
    # A rectangle turns about its first corner, and not about its centre.
    return shapes.rectangle(
        UNNAMED_CLASS, (x, y, x + region.width * across, y + region.height * down), degrees, (x, y)
    )


def _brush(packed: list[int], size: Size) -> np.ndarray:
    """The painted pixels. `packed` holds the bytes of a bit stream that encodes the whole image as RGBA.

    Its header has the number of values (32 bits), their width (5 bits) and four widths for run lengths (4 bits each).
    Each run has a flag for whether one value repeats, the choice of width (2 bits), the length, and then its values.
    Widths and lengths are stored less one.
    """
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)  # a ValueError once the stream has run out

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(packed))
        total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
        if total != 4 * size[0] * size[1]:
            raise UnusableLabels("a brush mask is not of the image's size")
        channels, filled = np.zeros(total, np.uint8), 0
        while filled < total:
            repeats, length = take(1), take(length_bits[take(2)]) + 1
            channels[filled : filled + length] = (
                take(value_bits) if repeats else [take(value_bits) for _ in range(length)]
            )
            filled += length
    except (ValueError, OverflowError):
        raise UnusableLabels("a brush mask is damaged") from None
    alpha = channels[3::4].reshape(size[1], size[0])
    return alpha > alpha.max() // 2
