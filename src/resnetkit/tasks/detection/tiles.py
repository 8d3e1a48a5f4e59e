"""A grid of overlapping tiles, and merging their detections into those of the image. This imports no torch.

A box is *cut* if it reaches an edge of its tile beyond which the image goes on. It may be only a piece of its object.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from resnetkit.tasks.detection.found import Found, areas, intersections, ious
from resnetkit.tasks.detection.resizing import Size

OVERLAP = 0.25  # the least share of a tile's side that its neighbour also covers
MARGIN = 0.015  # of a tile's side. A box that comes this near to an edge reaches it.
SAME_OBJECT = 0.5  # the IoU of two tiles' boxes, within the part of the image that both tiles see
LEAST_PIECE = (
    0.2  # of the score of an object's best piece. A weaker piece does not enlarge its box.
)
MOST_OBJECTS = 50_000  # in an image


def _starts(length: int, side: int) -> np.ndarray:
    steps = math.ceil(max(0, length - side) / (side * (1 - OVERLAP)))
    return np.linspace(0, max(0, length - side), steps + 1).round().astype(int)


def count(size: Size, side: int) -> int:
    return math.prod(len(_starts(length, side)) for length in size)


def grid(size: Size, side: int) -> np.ndarray:
    """(tiles, 4), evenly spaced. A tile is square, unless the image is narrower."""
    corners = np.array([(x, y) for y in _starts(size[1], side) for x in _starts(size[0], side)])
    return np.hstack([corners, np.minimum(corners + side, size)])


def is_cut(boxes: np.ndarray, tile: np.ndarray, size: Size) -> np.ndarray:
    """Also true of a box that lies outside the tile."""
    margin = MARGIN * (tile[2:] - tile[:2]).max()
    before, after = boxes[:, :2] < tile[:2] + margin, boxes[:, 2:] > tile[2:] - margin
    return ((before & (tile[:2] > 0)) | (after & (tile[2:] < size))).any(1)


def merged(parts: Sequence[Found], tiles: np.ndarray, size: Size, nms: float) -> Found:
    """One detection for each object, from each tile's, all in the image's pixels."""
    neighbours = [np.flatnonzero(areas(intersections(tile, tiles))) for tile in tiles]
    # A piece is of no use if another tile sees it with all that surrounds it.
    parts = [
        part[
            ~is_cut(part.boxes, tile, size)
            | np.all([is_cut(part.boxes, other, size) for other in tiles[near]], 0)
        ]
        for part, tile, near in zip(parts, tiles, neighbours, strict=True)
    ]
    found, owners = Found.joined(parts), np.repeat(np.arange(len(tiles)), list(map(len, parts)))
    cut = np.concatenate(
        [is_cut(part.boxes, tile, size) for part, tile in zip(parts, tiles, strict=True)]
    )
    groups = _grouped(sorted(_matches(parts, tiles, neighbours), reverse=True), owners.tolist())
    objects = [found[:0]]
    for rows in groups:
        best = rows[found.scores[rows].argmax()]
        strong = [row for row in rows if found.scores[row] >= LEAST_PIECE * found.scores[best]]
        objects.append(_stitched(found[strong]) if cut[best] else found[[best]])
    return suppressed(Found.joined(objects), tiles, nms)


def _matches(
    parts: Sequence[Found], tiles: np.ndarray, neighbours: Sequence[np.ndarray]
) -> Iterator[tuple[float, int, int]]:
    """Pairs of detections from two tiles that may be one object: how well they match, and their rows among all."""
    first_rows = np.cumsum([0, *map(len, parts)]).tolist()
    for a, near in enumerate(neighbours):
        for b in near[near > a].tolist():
            shared = intersections(tiles[a], tiles[b])
            overlaps = ious(*(intersections(parts[own].boxes, shared) for own in (a, b)))
            same = (overlaps >= SAME_OBJECT) & (parts[a].labels[:, None] == parts[b].labels)
            for i, j in np.argwhere(same).tolist():
                yield (
                    overlaps[i, j] * parts[a].scores[i] * parts[b].scores[j],
                    first_rows[a] + i,
                    first_rows[b] + j,
                )


def _grouped(matches: Sequence[tuple[float, int, int]], owners: Sequence[int]) -> list[list[int]]:
    """The rows of each object. Two detections that one tile has told apart are never joined."""
    groups = [{owner: row} for row, owner in enumerate(owners)]
    for _, a, b in matches:
        if groups[a].keys().isdisjoint(groups[b]):
            groups[a] |= groups[b]
            for row in groups[b].values():
                groups[row] = groups[a]
    return [list(group.values()) for row, group in enumerate(groups) if row == min(group.values())]


def _stitched(pieces: Found) -> Found:
    """The box around an object's pieces, with the union of their masks."""
    box, best = (
        np.r_[pieces.boxes[:, :2].min(0), pieces.boxes[:, 2:].max(0)],
        pieces.best_first()[:1],
    )
    if pieces.masks is None:
        return Found(box[None], best.scores, best.labels)
    side, union = pieces.masks.shape[1], np.zeros_like(pieces.masks[0])
    places = side * (pieces.boxes - np.tile(box[:2], 2)) / np.tile(box[2:] - box[:2], 2).clip(1e-9)
    for mask, (left, top, right, bottom) in zip(
        pieces.masks, places.round().astype(int).tolist(), strict=True
    ):
        if (part := union[top:bottom, left:right]).size:
            resized = Image.fromarray(mask).resize(part.shape[::-1], Image.Resampling.BILINEAR)
            part[:] = np.maximum(part, np.asarray(resized))
    return Found(box[None], best.scores, best.labels, union[None])


def suppressed(found: Found, tiles: np.ndarray, nms: float) -> Found:
    """Non-maximum suppression within each class. It compares tile by tile, so that its cost is not quadratic."""
    found = found.best_first()[:MOST_OBJECTS]
    pairs = set[
        tuple[int, int]
    ]()  # of the rows of a detection and of a weaker one that overlaps it
    for tile in tiles:
        rows = np.flatnonzero(areas(intersections(found.boxes, tile)))
        boxes, labels = found.boxes[rows], found.labels[rows]
        overlapping = np.triu((ious(boxes, boxes) > nms) & (labels[:, None] == labels), 1)
        pairs.update(map(tuple, rows[np.argwhere(overlapping)].tolist()))
    kept = np.ones(len(found), bool)
    for stronger, weaker in sorted(pairs):
        kept[weaker] &= ~kept[stronger]
    return found[kept]
