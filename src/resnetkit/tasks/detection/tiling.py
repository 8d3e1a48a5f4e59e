"""Whether an image is seen whole or in tiles, and running it so. This imports no torch.

A model that was trained on crops always takes tiles. For any other, a large image may be a photo
like its training images with more pixels, or a sheet of many such scenes. Its size does not tell
which, so the detections do: a few tiles are *probed*, and the rest are run only if those show
objects that the whole view has missed.

All boxes are in the original's pixels.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from resnetkit.config.card import MIN_TILE, Card
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import UnreadableImage
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.tasks.detection import tiles
from resnetkit.tasks.detection.boxes import (
    ScoredBoxes,
    Size,
    at_both_corners,
    centres,
    fractions_inside,
    ious,
    scale_between,
    sides,
)
from resnetkit.tasks.detection.resizing import Picture, seen_side, size_of

MAX_TILES = 5000  # in an image

# Tiles are tried on an image whose side is this many times that of the training images.
TIMES_TYPICAL_IMAGE = 3
TIMES_LARGE_IMAGE = 1.5
# For a card that does not record their sides:
ASSUMED_IMAGE_SIDE = 1.5  # times the network's side
MAX_PHOTO_PIXELS = 13_000_000  # tiles are tried only on more than this

PROBES = 6  # the tiles that are tried before the rest
PROBES_IF_EMPTY = 8  # at a time, if the whole view finds nothing
MAX_PROBES_IF_EMPTY = 32

CONVINCING_EVIDENCE = 2.3  # that of one object with a score of 0.95, or of three with 0.77
PART_WEIGHT = 0.25  # for the evidence of a detection that may be a part of a larger object
OVERSIZED = 1.5  # times a tile's side: a larger object is taken from the whole view

# Tiles are ranked on shrunken copies of the image, which have this many pixels across a tile.
EDGES_TILE_SIDE = 64
SPOTS_TILE_SIDE = 96
SPOT_RADII = (1, 3)  # in those pixels
SURROUNDINGS = 3  # times a spot's radius
NOISE_VARIANCE = 1.0  # of a colour's contrast, in levels of 255, that counts as nothing

SinglePass = Callable[[Picture], ScoredBoxes]  # runs the network once, over all of a picture


class Tiler:
    """Decides which pictures a network gets for an image, and puts its answers together."""

    def __init__(self, card: Card, option: int | str, single_pass: SinglePass) -> None:
        assert card.detection
        self.settings = card.detection
        self.network_side = card.preprocessing.size
        self.option = option
        self.single_pass = single_pass

    def check(self, size: Size) -> None:
        """Refuse an image that would have to be cut into too many tiles."""
        side = self._required_side(size)
        count = tiles.count(size, side) if side else 0
        if count > MAX_TILES:
            raise UnreadableImage(
                "the image",
                f"it makes {count:,} tiles of {side} px, and the limit is {MAX_TILES:,}. "
                "Cut it up, or raise --tiles",
            )

    def detect(self, picture: Picture, min_score: float) -> tuple[ScoredBoxes, int | None]:
        """Return the image's objects, and the number of tiles: None if it was seen whole."""
        required_side = self._required_side(picture.size)
        side = required_side or self._trial_side(picture.size)
        if side is None:
            return self.single_pass(picture), None

        tiled = _TiledImage(picture, side, self.network_side, self.single_pass, self.settings.nms)
        if self.settings.tile:  # the model never saw a whole image
            return tiled.merged(), len(tiled.boxes)

        whole = self.single_pass(picture)
        if required_side or _tiles_see_more(tiled, whole, min_score):
            return tiled.merged_with_oversized(whole, min_score), len(tiled.boxes)
        return whole, None

    def _required_side(self, size: Size) -> int | None:
        """Return the side of the tiles that `--tiles` or the model's training calls for, if any."""
        if isinstance(self.option, int):
            is_needed = self.settings.tile or max(size) > self.option
            return self.option if is_needed else None
        return self.settings.tile if self.option == AUTO else None

    def _trial_side(self, size: Size) -> int | None:
        """Return the side of the tiles to probe, if the image is large enough to be a sheet.

        It is a typical training image's side, so that objects are as large as in training.
        """
        if self.option != AUTO:
            return None
        if self.settings.image_sides:
            typical, large = self.settings.image_sides
        elif math.prod(size) > MAX_PHOTO_PIXELS:
            typical = large = ASSUMED_IMAGE_SIDE * self.network_side
        else:
            return None
        image_side = seen_side(size, self.network_side, self.settings.long_side)
        if image_side < max(TIMES_TYPICAL_IMAGE * typical, TIMES_LARGE_IMAGE * large):
            return None
        side = max(MIN_TILE, round(typical))
        return side if tiles.count(size, side) <= MAX_TILES else None


class _TiledImage:
    """An image's tiles, each of which goes through the network at most once."""

    def __init__(
        self,
        picture: Picture,
        side: int,
        network_side: int,
        single_pass: SinglePass,
        nms_iou: float,
    ) -> None:
        self.size = picture.size
        self.side = side
        self.boxes = tiles.grid(picture.size, side)
        self.image = picture.image_for(math.ceil(min(picture.size) * network_side / side))
        self._single_pass = single_pass
        self._nms_iou = nms_iou
        self._detections: dict[int, ScoredBoxes] = {}
        self._merged: ScoredBoxes | None = None

    def probe(self, indices: Iterable[int]) -> ScoredBoxes:
        """Return the detections of some tiles, without merging them."""
        return ScoredBoxes.concatenate([self._detect(index) for index in indices])

    def merged(self) -> ScoredBoxes:
        """Return one detection for each object, from all the tiles."""
        if self._merged is None:
            by_tile = [self._detect(index) for index in range(len(self.boxes))]
            self._merged = tiles.merge(by_tile, self.boxes, self.size, self._nms_iou)
        return self._merged

    def merged_with_oversized(self, whole: ScoredBoxes, min_score: float) -> ScoredBoxes:
        """Return `merged`, with the whole view's oversized objects in place of their parts."""
        from_tiles = self.merged()
        oversized = whole[self.is_oversized(whole)]
        confident = oversized.scoring_at_least(min_score)
        is_part = (_mostly_inside(from_tiles, confident) & from_tiles.same_class(confident)).any(1)
        together = ScoredBoxes.concatenate([from_tiles[~is_part], oversized])
        return tiles.nms(together, self.boxes, self._nms_iou)

    def is_oversized(self, detections: ScoredBoxes) -> np.ndarray:
        """Return whether each is too large to be pieced together from tiles."""
        return sides(detections.boxes).max(1) > OVERSIZED * self.side

    def nearest_tile(self, point: np.ndarray) -> int:
        """Return the index of the tile whose centre is nearest."""
        return int(np.square(centres(self.boxes) - point).sum(1).argmin())

    def shrunken(self, tile_side: int) -> tuple[Image.Image, list[list[int]]]:
        """Return a copy with about `tile_side` pixels across a tile, and the tiles' boxes on it."""
        factor = max(1, round(self.side * self.image.width / self.size[0] / tile_side))
        image = self.image.reduce(factor)
        return image, (self.boxes * scale_between(self.size, image.size)).astype(int).tolist()

    def _detect(self, index: int) -> ScoredBoxes:
        if index not in self._detections:
            scale = scale_between(self.size, self.image.size)
            crop = (self.boxes[index] * scale).round().astype(int)
            # A narrow tile is padded to a square, so that it keeps the scale of the others.
            side = max(round(self.side * scale[0]), *sides(crop))
            square = Image.new("RGB", (side, side), (GREY,) * 3)
            square.paste(self.image.crop(tuple(crop.tolist())))
            in_square = self._single_pass(Picture(square, square.size))
            in_original = in_square.moved(1 / scale, at_both_corners(crop[:2]) / scale)
            self._detections[index] = in_original.centred_in(self.boxes[index])
        return self._detections[index]


# Weighing the tiles against the whole view


class _Evidence(NamedTuple):
    for_tiles: float  # from the objects that only the tiles find
    for_whole: float  # from those that only the whole view finds


def _tiles_see_more(tiled: _TiledImage, whole: ScoredBoxes, min_score: float) -> bool:
    """Return whether the tiles' answer is the better. All run only if a few promise that."""
    if len(whole.scoring_at_least(min_score)):
        probed = tiled.probe(_most_detailed_tiles(tiled, PROBES))
        evidence = _weigh(tiled, probed, whole, min_score)
        is_promising = evidence.for_tiles > evidence.for_whole / 2
    else:
        is_promising = _probes_find_objects(tiled, whole, min_score)
    if not is_promising:
        return False
    evidence = _weigh(tiled, tiled.merged(), whole, min_score)
    # The bar is high, since so many tiles always give some false alarms.
    return evidence.for_tiles >= 2 * evidence.for_whole + CONVINCING_EVIDENCE


def _probes_find_objects(tiled: _TiledImage, whole: ScoredBoxes, min_score: float) -> bool:
    """Probe the likeliest tiles of an image that looks empty, for as long as they find anything."""
    faint = whole[~tiled.is_oversized(whole)]
    likeliest = _likeliest_tiles(tiled, faint, MAX_PROBES_IF_EMPTY)
    total = 0.0
    for start in range(0, len(likeliest), PROBES_IF_EMPTY):
        probed = tiled.probe(likeliest[start : start + PROBES_IF_EMPTY])
        gained = _weigh(tiled, probed, whole, min_score).for_tiles
        total += gained
        if total >= CONVINCING_EVIDENCE or not gained:
            break
    return total >= CONVINCING_EVIDENCE


def _weigh(
    tiled: _TiledImage, from_tiles: ScoredBoxes, whole: ScoredBoxes, min_score: float
) -> _Evidence:
    """Add up the evidence of the detections on which the tiles and the whole view disagree.

    An oversized object speaks for the whole view, and nothing that touches it speaks for the tiles.
    """
    from_tiles = from_tiles.scoring_at_least(min_score)
    whole = whole.scoring_at_least(min_score)
    overlaps = ious(from_tiles.boxes, whole.boxes)
    same_object = (overlaps >= tiles.SAME_OBJECT_IOU) & from_tiles.same_class(whole)
    is_oversized = tiled.is_oversized(whole)
    only_in_tiles = ~same_object.any(1) & ~overlaps[:, is_oversized].any(1)
    only_in_whole = ~same_object.any(0) | is_oversized

    may_be_part = _mostly_inside(from_tiles, whole).any(1)
    tile_evidence = _surprise(from_tiles, min_score) * np.where(may_be_part, PART_WEIGHT, 1)
    return _Evidence(
        for_tiles=float(tile_evidence[only_in_tiles].sum()),
        for_whole=float(_surprise(whole, min_score)[only_in_whole].sum()),
    )


def _surprise(detections: ScoredBoxes, min_score: float) -> np.ndarray:
    """Return how surprising each would be as a false alarm: little, if it barely counts."""
    return np.log((1 - min(min_score, 0.5)) / (1 - detections.scores.clip(max=0.99)))


def _mostly_inside(detections: ScoredBoxes, others: ScoredBoxes) -> np.ndarray:
    return fractions_inside(detections.boxes, others.boxes) > 0.5


# Choosing the tiles to probe, without the network


def _likeliest_tiles(tiled: _TiledImage, faint: ScoredBoxes, count: int) -> list[int]:
    """Return the tiles where small objects are likeliest, the best first.

    `faint` is what the whole view scored too low. Odd spots, faint detections and detail take
    turns, since each finds what the others overlook. Spots get two turns in four.
    """
    with_spots = _tiles_with_odd_spots(tiled, count)
    with_faint = dict.fromkeys(tiled.nearest_tile(centre) for centre in centres(faint.boxes))
    detailed = _most_detailed_tiles(tiled, count)
    chosen: list[int] = []
    for turn in itertools.zip_longest(with_spots[0::2], with_faint, with_spots[1::2], detailed):
        for index in turn:
            if index is not None and index not in chosen:
                chosen.append(index)
    return chosen[:count]


def _most_detailed_tiles(tiled: _TiledImage, count: int) -> list[int]:
    """Return tiles that do not overlap, those with the strongest edges first."""
    image, boxes = tiled.shrunken(EDGES_TILE_SIDE)
    edges = np.asarray(image.convert("L").filter(ImageFilter.FIND_EDGES))
    detail = []
    for left, top, right, bottom in boxes:
        detail.append(edges[top + 1 : bottom - 1, left + 1 : right - 1].sum())
    chosen: list[int] = []
    for index in np.argsort(detail, kind="stable")[::-1].tolist():
        if len(chosen) < count and not ious(tiled.boxes[[index]], tiled.boxes[chosen]).any():
            chosen.append(index)
    return chosen


def _tiles_with_odd_spots(tiled: _TiledImage, count: int) -> list[int]:
    """Return the tiles around the oddest spots, of which none lies in an earlier one's tile."""
    image, boxes = tiled.shrunken(SPOTS_TILE_SIDE)
    oddness = _oddness(image)
    to_original = np.divide(tiled.size, size_of(oddness))
    chosen: list[int] = []
    while len(chosen) < count and oddness.any():
        row, column = np.unravel_index(oddness.argmax(), oddness.shape)
        index = tiled.nearest_tile(np.array([column, row]) * to_original)
        chosen.append(index)
        left, top, right, bottom = boxes[index]
        oddness[top:bottom, left:right] = 0
        oddness[row, column] = 0  # rounding may leave the spot just outside its tile
    return chosen


def _oddness(image: Image.Image) -> np.ndarray:
    """Return (H, W): how unusual each pixel's contrast with its surroundings is, in this image.

    It is the squared Mahalanobis distance, so that a texture that is everywhere counts for little.
    """

    def blurred(radius: int) -> np.ndarray:
        return np.asarray(image.filter(ImageFilter.BoxBlur(radius)), np.float32)

    oddness = np.zeros((image.height, image.width), np.float32)
    noise = NOISE_VARIANCE * np.eye(3, dtype=np.float32)
    for radius in SPOT_RADII:
        contrasts = (blurred(radius) - blurred(SURROUNDINGS * radius)).reshape(-1, 3)
        covariance = contrasts.T @ contrasts / len(contrasts) + noise
        distances = np.einsum("ij,ij->i", contrasts @ np.linalg.inv(covariance), contrasts)
        oddness = np.maximum(oddness, distances.reshape(oddness.shape))
    return oddness
