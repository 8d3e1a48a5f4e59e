"""Tells YOLO's poses from its polygons where no kpt_shape says which they are. Both are rows of many numbers."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError

NEARLY_ALL = 0.9
SLACK = 0.15  # the share of a box's side by which a keypoint may lie outside the box
MAX_KEYPOINTS = 200
ROWS_SAMPLED = 300


def infer(root: Path, rows: list[list[float]], has_config: bool) -> tuple[int, int] | None:
    """The kpt_shape of these rows, which are without their class number; or None if they are polygons."""
    rows = [
        row
        for row in rows[:: len(rows) // ROWS_SAMPLED + 1]
        if all(abs(value) < 1e6 for value in row)
    ]
    if not rows:
        return None
    length, count = Counter(map(len, rows)).most_common(1)[0]
    if (
        count < NEARLY_ALL * len(rows) or length > 4 + 3 * MAX_KEYPOINTS
    ):  # every pose has the same length
        return None
    rows = [row for row in rows if len(row) == length]

    def nearly_all(test: Callable[[list[float]], bool]) -> bool:
        return sum(map(test, rows)) >= NEARLY_ALL * len(rows)

    has_flags = length % 3 == 1 and nearly_all(lambda row: set(row[6::3]) <= {0, 1, 2})
    if has_flags and (
        any(2 in row[6::3] for row in rows) or nearly_all(partial(_is_pose, depth=3))
    ):
        return (length - 4) // 3, 3
    for depth in (
        2,
        3,
    ):  # with a depth of 3, a prediction has a confidence in place of each visibility flag
        keypoints = (length - 4) // depth
        if keypoints and (length - 4) % depth <= 1 and nearly_all(partial(_is_pose, depth=depth)):
            if nearly_all(is_parallelogram) or (length >= 10 and nearly_all(_is_convex)):
                return None
            if not nearly_all(_is_simple):
                return keypoints, depth
            if not has_config:
                raise ResnetkitError(
                    f"The YOLO rows in {root} could be polygons, or boxes with keypoints. Add a data.yaml with the "
                    f"class names, and for keypoints also with kpt_shape: [{keypoints}, {depth}]."
                )
    return None


def is_parallelogram(row: list[float]) -> bool:
    """As an oriented box is, once its x and y are divided by different sides."""
    if len(row) // 2 != 4:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = row[:8]
    return math.hypot(x1 + x3 - x2 - x4, y1 + y3 - y2 - y4) <= 0.05 * math.hypot(x1 - x3, y1 - y3)


def _is_pose(row: list[float], depth: int) -> bool:
    """Whether the first four numbers are a box inside the image that holds the points after them."""
    x, y, width, height = row[:4]
    if (
        min(width, height) <= 0
        or max(width / 2 - x, height / 2 - y, x + width / 2 - 1, y + height / 2 - 1) > 0.02
    ):
        return False
    points = [
        point for point in zip(row[4::depth], row[5::depth], strict=False) if max(point) > 0
    ]  # 0, 0 is absent
    inside = [max(abs(px - x) / width, abs(py - y) / height) <= 0.5 + SLACK for px, py in points]
    return sum(inside) >= NEARLY_ALL * len(inside)


def _edges(row: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The start of each edge of a polygon, and its direction. Repeated vertices are dropped."""
    points = np.reshape(row[: len(row) // 2 * 2], (-1, 2))
    steps = np.roll(points, -1, axis=0) - points
    return points[steps.any(1)], steps[steps.any(1)]


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]).round(9)


def _is_convex(row: list[float]) -> bool:
    starts, steps = _edges(row)
    sides = _cross(steps[:, None], starts[None] - starts[:, None])  # of each vertex, from each edge
    return bool((sides >= -1e-6).all() or (sides <= 1e-6).all())


def _is_simple(row: list[float]) -> bool:
    """Whether no two edges cross or touch, as in an outline. A path through keypoints nearly always crosses itself."""
    starts, steps = _edges(row)
    to_start = _cross(steps[:, None], starts[None] - starts[:, None])
    to_end = np.roll(to_start, -1, axis=1)
    straddles = (to_start * to_end <= 0) & ((to_start != 0) | (to_end != 0))
    apart = np.abs(np.subtract.outer(*[np.arange(len(starts))] * 2))
    return not (straddles & straddles.T & (apart > 1) & (apart < len(starts) - 1)).any()
