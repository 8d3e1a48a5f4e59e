"""A detector's answers as arrays, before they get their class names. This imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Found:
    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,)
    masks: np.ndarray | None = None  # (n, side, side): probabilities, each spanning its box

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(column) for column in columns if column[0] is not None))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice | list[int]) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values() if column is not None))

    def moved(self, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> Self:
        return replace(self, boxes=self.boxes * scale + shift)

    def inside(self, box: np.ndarray) -> Self:
        """Without those whose centres lie outside `box`."""
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        return self[((centres >= box[:2]) & (centres <= box[2:])).all(1)]

    def best_first(self) -> Self:
        return self[np.argsort(-self.scores, kind="stable")]


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The boxes that two arrays of boxes share, with broadcasting. Where there is none, its area is 0."""
    corners = (
        np.maximum(boxes[..., :2], others[..., :2]),
        np.minimum(boxes[..., 2:], others[..., 2:]),
    )
    return np.concatenate(corners, -1)


def ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(boxes, others)."""
    shared = areas(intersections(boxes[:, None], others))
    return shared / (areas(boxes)[:, None] + areas(others) - shared).clip(1e-9)


def shares_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(boxes, others): how much of each box lies in each other one."""
    return areas(intersections(boxes[:, None], others)) / areas(boxes)[:, None].clip(1e-9)
