"""The arithmetic of boxes in NumPy, and a detector's answers as arrays. This imports no torch.

Boxes are arrays (..., 4) of x1, y1, x2, y2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

Size = tuple[int, int]  # width and height
TINY = 1e-9  # in place of a zero that would be divided by


def sides(boxes: np.ndarray) -> np.ndarray:
    """Return (..., 2): each box's width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def areas(boxes: np.ndarray) -> np.ndarray:
    return sides(boxes).clip(0).prod(-1)


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return what two arrays of boxes have in common, with broadcasting. Its area may be 0."""
    top_left = np.maximum(boxes[..., :2], others[..., :2])
    bottom_right = np.minimum(boxes[..., 2:], others[..., 2:])
    return np.concatenate([top_left, bottom_right], -1)


def touching(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the indices of the `boxes` that have some area in common with `box`."""
    return np.flatnonzero(areas(intersections(boxes, box)))


def ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return (boxes, others): the intersection over union of each pair."""
    common = areas(intersections(boxes[:, None], others))
    return common / (areas(boxes)[:, None] + areas(others) - common).clip(TINY)


def fractions_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return (boxes, others): how much of each box lies in each other one."""
    return areas(intersections(boxes[:, None], others)) / areas(boxes)[:, None].clip(TINY)


def at_both_corners(pair: ArrayLike) -> np.ndarray:
    """Return x, y as x, y, x, y, by which boxes can be shifted, scaled or clipped."""
    return np.tile(pair, 2)


def scale_between(size: ArrayLike, new_size: ArrayLike) -> np.ndarray:
    """Return the factors (4,) that take a box in an image of `size` to a copy of `new_size`."""
    return at_both_corners(np.divide(new_size, size))


def mirrored_boxes(boxes: np.ndarray, width: float) -> np.ndarray:
    """Return where `boxes` (n, 4) lie once an image of this width is flipped left to right."""
    flipped = boxes.copy()
    flipped[:, 0] = width - boxes[:, 2]
    flipped[:, 2] = width - boxes[:, 0]
    return flipped


def as_coco(box: Sequence[float]) -> list[float]:
    """Return a box as COCO writes it: x, y, width and height."""
    x1, y1, x2, y2 = box
    return [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]


@dataclass(frozen=True)
class ScoredBoxes:
    """A detector's answers for one picture, before they get their class names."""

    boxes: np.ndarray  # (n, 4)
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,)
    masks: np.ndarray | None = None  # (n, side, side): probabilities, each spanning its box

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        masks = [part.masks for part in parts if part.masks is not None]
        return cls(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(masks) if masks else None,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice | list[int]) -> Self:
        masks = None if self.masks is None else self.masks[rows]
        return type(self)(self.boxes[rows], self.scores[rows], self.labels[rows], masks)

    def best_first(self) -> Self:
        return self[np.argsort(-self.scores, kind="stable")]

    def scoring_at_least(self, min_score: float) -> Self:
        return self[self.scores >= min_score]

    def centred_in(self, box: np.ndarray) -> Self:
        """Return those whose centres lie in `box`."""
        points = centres(self.boxes)
        is_inside = np.all((points >= box[:2]) & (points <= box[2:]), axis=1)
        return self[np.flatnonzero(is_inside)]

    def moved(self, scale: np.ndarray, shift: np.ndarray) -> Self:
        return replace(self, boxes=self.boxes * scale + shift)

    def same_class(self, others: Self) -> np.ndarray:
        """Return (self, others): whether the two of each pair have the same label."""
        return self.labels[:, None] == others.labels
