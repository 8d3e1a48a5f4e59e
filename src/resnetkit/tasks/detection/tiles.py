"""A grid of overlapping tiles, and merging their detections. This imports no torch.

All boxes are in the original's pixels. A detection is *cut* if it reaches an edge of its tile
beyond which the image goes on, so that it may be only a piece of its object.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from resnetkit.tasks.detection.boxes import (
    TINY,
    ScoredBoxes,
    Size,
    at_both_corners,
    intersections,
    ious,
    sides,
    touching,
)
from resnetkit.tasks.detection.resizing import size_of

MIN_OVERLAP = 0.25  # the fraction of a tile's side that its neighbour also covers
EDGE_MARGIN = 0.015  # of a tile's side: a box that comes this near to an edge reaches it
SAME_OBJECT_IOU = 0.5  # of two views' boxes, within the part of the image that both see
MIN_PIECE_SCORE = 0.2  # of the score of an object's best piece: a weaker one does not enlarge it
MAX_OBJECTS = 50_000  # in an image


class _Link(NamedTuple):
    """Two detections from different tiles that may be one object, by their rows among all."""

    strength: float
    row: int
    other_row: int


def grid(size: Size, side: int) -> np.ndarray:
    """Return the tiles' boxes (tiles, 4), evenly spaced. They are square, if the image has room."""
    xs, ys = np.meshgrid(_starts(size[0], side), _starts(size[1], side))
    top_left = np.column_stack([xs.ravel(), ys.ravel()])
    return np.hstack([top_left, np.minimum(top_left + side, size)])


def count(size: Size, side: int) -> int:
    """Return how many tiles `grid` would give."""
    return len(_starts(size[0], side)) * len(_starts(size[1], side))


def _starts(length: int, side: int) -> np.ndarray:
    last_start = max(0, length - side)
    steps = math.ceil(last_start / (side * (1 - MIN_OVERLAP)))
    return np.linspace(0, last_start, steps + 1).round().astype(int)


def merge(
    by_tile: Sequence[ScoredBoxes], tiles: np.ndarray, size: Size, nms_iou: float
) -> ScoredBoxes:
    """Return one detection for each object, from the detections of each of `tiles`."""
    neighbours = [touching(tiles, tile) for tile in tiles]  # each tile is among its own
    useful = []
    cut_flags = []
    tile_of_row: list[int] = []
    for index, detections in enumerate(by_tile):
        cut = _is_cut(detections.boxes, tiles[index], size)
        cut_in_each = [_is_cut(detections.boxes, tile, size) for tile in tiles[neighbours[index]]]
        # A piece is of no use if another tile sees it with all that surrounds it.
        is_useful = ~cut | np.all(cut_in_each, 0)
        useful.append(detections[is_useful])
        cut_flags.append(cut[is_useful])
        tile_of_row += [index] * is_useful.sum()
    pieces = ScoredBoxes.concatenate(useful)
    is_cut = np.concatenate(cut_flags)

    objects = [pieces[:0]]  # so that there is something to concatenate
    for rows in _group_by_object(_links(useful, tiles, neighbours), tile_of_row):
        best = rows[pieces.scores[rows].argmax()]
        if is_cut[best]:
            strong = pieces[rows].scoring_at_least(MIN_PIECE_SCORE * pieces.scores[best])
            objects.append(_stitch(strong))
        else:
            objects.append(pieces[[best]])
    return nms(ScoredBoxes.concatenate(objects), tiles, nms_iou)


def _is_cut(boxes: np.ndarray, tile: np.ndarray, size: Size) -> np.ndarray:
    """Return whether each box is cut in `tile`. So is one that lies outside it."""
    margin = EDGE_MARGIN * sides(tile).max()
    at_top_or_left = (boxes[:, :2] < tile[:2] + margin) & (tile[:2] > 0)
    at_bottom_or_right = (boxes[:, 2:] > tile[2:] - margin) & (tile[2:] < size)
    return (at_top_or_left | at_bottom_or_right).any(1)


def _links(
    by_tile: Sequence[ScoredBoxes], tiles: np.ndarray, neighbours: Sequence[np.ndarray]
) -> list[_Link]:
    """Return the pairs of detections that agree where their two tiles overlap."""
    first_rows = np.cumsum([0, *map(len, by_tile)]).tolist()
    links = []
    for tile, nearby in enumerate(neighbours):
        for other_tile in nearby[nearby > tile].tolist():
            first, second = by_tile[tile], by_tile[other_tile]
            common = intersections(tiles[tile], tiles[other_tile])
            overlaps = ious(intersections(first.boxes, common), intersections(second.boxes, common))
            agree = (overlaps >= SAME_OBJECT_IOU) & first.same_class(second)
            for i, j in np.argwhere(agree).tolist():
                strength = overlaps[i, j] * first.scores[i] * second.scores[j]
                links.append(_Link(strength, first_rows[tile] + i, first_rows[other_tile] + j))
    return links


def _group_by_object(links: Sequence[_Link], tile_of_row: Sequence[int]) -> list[list[int]]:
    """Return the rows of each object, joined by the strongest links first.

    Two detections that one tile has told apart are never joined.
    """
    # Each row's group, as a dict from a tile to its row. The rows of a group share one dict.
    group_of = [{tile: row} for row, tile in enumerate(tile_of_row)]
    for link in sorted(links, reverse=True):
        group, other_group = group_of[link.row], group_of[link.other_row]
        if group.keys().isdisjoint(other_group):
            group.update(other_group)
            for row in other_group.values():
                group_of[row] = group
    groups = []
    for row, group in enumerate(group_of):
        if row == min(group.values()):
            groups.append(list(group.values()))
    return groups


def _stitch(pieces: ScoredBoxes) -> ScoredBoxes:
    """Return one detection: the box around an object's pieces, with the union of their masks."""
    box = np.concatenate([pieces.boxes[:, :2].min(0), pieces.boxes[:, 2:].max(0)])
    best = pieces.best_first()[:1]
    if pieces.masks is None:
        return ScoredBoxes(box[None], best.scores, best.labels)

    union = np.zeros_like(pieces.masks[0])
    within_box = pieces.boxes - at_both_corners(box[:2])
    places = len(union) * within_box / at_both_corners(sides(box)).clip(TINY)
    for mask, place in zip(pieces.masks, places.round().astype(int).tolist(), strict=True):
        left, top, right, bottom = place
        part = union[top:bottom, left:right]
        if part.size:
            resized = Image.fromarray(mask).resize(size_of(part), Image.Resampling.BILINEAR)
            part[:] = np.maximum(part, np.asarray(resized))
    return ScoredBoxes(box[None], best.scores, best.labels, union[None])


def nms(detections: ScoredBoxes, tiles: np.ndarray, iou: float) -> ScoredBoxes:
    """Return what non-maximum suppression within each class leaves, best first.

    It compares boxes tile by tile, so that its cost is not quadratic in a large image's objects.
    """
    detections = detections.best_first()[:MAX_OBJECTS]
    conflicts: set[tuple[int, int]] = set()
    for tile in tiles:
        rows = touching(detections.boxes, tile)
        boxes, labels = detections.boxes[rows], detections.labels[rows]
        overlapping = (ious(boxes, boxes) > iou) & (labels[:, None] == labels)
        for stronger, weaker in rows[np.argwhere(np.triu(overlapping, 1))].tolist():
            conflicts.add((stronger, weaker))
    survives = np.ones(len(detections), bool)
    for stronger, weaker in sorted(conflicts):
        if survives[stronger]:
            survives[weaker] = False
    return detections[survives]
