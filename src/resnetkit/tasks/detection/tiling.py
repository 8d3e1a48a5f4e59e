"""Whether an image is seen whole or in tiles, and running it so. This imports no torch.

A model that was trained on crops always takes tiles. For any other, a large image may be a photo like its training
images with more pixels, or a sheet of many such scenes. Its size does not tell which, so the detections do.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from resnetkit.config.card import MIN_TILE, Card
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.tasks.detection import tiles
from resnetkit.tasks.detection.found import Found, ious, shares_inside
from resnetkit.tasks.detection.probes import Probes
from resnetkit.tasks.detection.resizing import Picture, Size, seen_side

OFF = "off"
MAX_TILES = 5000  # in an image
# Tiles are tried on an image whose side is this many times that of a typical training image, and of a large one.
LARGE = (3, 1.5)
# For a card with no `image_sides`: the typical side, as a multiple of the network's, and the most pixels of a photo.
ASSUMED_SIDE, ORDINARY_PIXELS = 1.5, 13_000_000
PROBES = 6  # the tiles that are tried before the rest
PROBES_IF_EMPTY, MOST_PROBES = (
    8,
    32,
)  # the same if the whole view finds nothing: at a time, and in all
CONVINCING = 2.3  # evidence: that of one object with a score of 0.95, or of three with 0.77
PART_WEIGHT = 0.25  # of the evidence of a detection inside an object of the whole view, of which it may be a part
BEYOND_TILES = 1.5  # times a tile's side. Objects over this are taken from the whole view.
Find = Callable[
    [Picture], Found
]  # one pass of the network, with boxes in the picture's original pixels


def parse(given: int | str) -> int | str:
    text = str(given).strip().lower()
    if text in (AUTO, OFF):
        return text
    if not (text.isdecimal() and len(text) < 7 and int(text) >= MIN_TILE):
        raise ResnetkitError(
            f"--tiles is auto, off, or a tile's side of {MIN_TILE} pixels or more, not '{given}'."
        )
    return int(text)


class _Tiles:
    """An image's tiles, each run at most once. Boxes are in the original's pixels."""

    def __init__(self, picture: Picture, side: int, network_side: int, find: Find) -> None:
        self.size, self.side, self.find = picture.size, side, find
        self.boxes = tiles.grid(picture.size, side)
        self.image = picture.at_least(math.ceil(min(picture.size) * network_side / side))
        self.factors = np.tile(np.divide(self.image.size, picture.size), 2)
        self.probes = Probes(self.image, picture.size, self.boxes, side)
        self._found: dict[int, Found] = {}

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, at: int) -> Found:
        if at not in self._found:
            box = (self.boxes[at] * self.factors).round().astype(int)
            side = max(round(self.side * self.factors[0]), *(box[2:] - box[:2]))
            square = Image.new(
                "RGB", (side, side), (GREY,) * 3
            )  # padded, so that a narrow tile keeps the scale
            square.paste(self.image.crop(tuple(box.tolist())))
            found = self.find(Picture(square, square.size)).moved(
                1 / self.factors, np.tile(box[:2], 2) / self.factors
            )
            self._found[at] = found.inside(self.boxes[at])
        return self._found[at]


class Tiler:
    def __init__(self, card: Card, option: int | str, find: Find) -> None:
        assert card.detection
        self.settings, self.network_side = card.detection, card.preprocessing.size
        self.option, self.find = option, find

    def _is_large(self, size: Size) -> bool:
        """Whether it is so much larger than the training images that their objects would be lost in it."""
        sides = self.settings.image_sides or (ASSUMED_SIDE * self.network_side,) * 2
        return seen_side(size, self.network_side, self.settings.long_side) >= max(
            np.multiply(sides, LARGE)
        )

    def check(self, size: Size) -> None:
        if (side := self._certain_side(size)) and (count := tiles.count(size, side)) > MAX_TILES:
            reason = f"it makes {count:,} tiles of {side} px, and the limit is {MAX_TILES:,}. Cut it up, or raise --tiles"
            raise UnreadableImage("the image", reason)

    def __call__(self, picture: Picture, min_score: float) -> tuple[Found, int | None]:
        """The image's objects, and how many tiles they are from, if any."""
        certain = self._certain_side(picture.size)
        whole = (
            None if certain and self.settings.tile else self.find(picture)
        )  # a model of crops never saw one
        if not (side := certain or self._likely_side(picture.size)):
            assert whole is not None
            return whole, None
        own, nms = _Tiles(picture, side, self.network_side, self.find), self.settings.nms
        if whole is not None and not certain and not _worth_tiling(whole, own, min_score):
            return whole, None
        found = tiles.merged([own[at] for at in range(len(own))], own.boxes, picture.size, nms)
        if whole is None:
            return found, len(own)
        gained, lost = _evidence(found, whole, side, min_score)
        if (
            not certain and gained < 2 * lost + CONVINCING
        ):  # so many tiles always give some false alarms
            return whole, None
        largest = whole[_beyond_tiles(whole, side)]
        sure = largest[largest.scores >= min_score]
        parts = (_inside(found, sure) & (found.labels[:, None] == sure.labels)).any(1)
        return tiles.suppressed(Found.joined([found[~parts], largest]), own.boxes, nms), len(own)

    def _certain_side(self, size: Size) -> int | None:
        if isinstance(self.option, int):
            return self.option if self.settings.tile or max(size) > self.option else None
        return self.settings.tile if self.option == AUTO else None

    def _likely_side(self, size: Size) -> int | None:
        """The side of the tiles in which objects would be as large as in training, if the image is a sheet."""
        known = self.settings.image_sides
        if (
            self.option != AUTO
            or not self._is_large(size)
            or not (known or math.prod(size) > ORDINARY_PIXELS)
        ):
            return None
        side = max(MIN_TILE, round(known[0] if known else ASSUMED_SIDE * self.network_side))
        return side if tiles.count(size, side) <= MAX_TILES else None


def _worth_tiling(whole: Found, tiled: _Tiles, min_score: float) -> bool:
    """Whether a few tiles show objects that the whole view has missed."""
    if not (whole.scores >= min_score).any():
        return _tiles_show_objects(whole, tiled, min_score)
    probed = Found.joined([tiled[at] for at in tiled.probes.most_detailed(PROBES)])
    gained, lost = _evidence(probed, whole, tiled.side, min_score)
    return gained > lost / 2


def _tiles_show_objects(whole: Found, tiled: _Tiles, min_score: float) -> bool:
    """Try the most promising tiles of an image that looks empty. While they find something, try some more."""
    promising = tiled.probes.most_promising(whole[~_beyond_tiles(whole, tiled.side)], MOST_PROBES)
    evidence = 0.0
    for start in range(0, len(promising), PROBES_IF_EMPTY):
        probed = Found.joined([tiled[at] for at in promising[start : start + PROBES_IF_EMPTY]])
        gained, _ = _evidence(probed, whole, tiled.side, min_score)
        evidence += gained
        if evidence >= CONVINCING or not gained:
            break
    return evidence >= CONVINCING


def _beyond_tiles(found: Found, side: int) -> np.ndarray:
    return (found.boxes[:, 2:] - found.boxes[:, :2]).max(1) > BEYOND_TILES * side


def _inside(found: Found, others: Found) -> np.ndarray:
    return shares_inside(found.boxes, others.boxes) > 0.5


def _weights(found: Found, min_score: float) -> np.ndarray:
    """Each detection's evidence: how surprising it would be as a false alarm. One that barely counts gives little."""
    return np.log((1 - min(min_score, 0.5)) / (1 - found.scores.clip(max=0.99)))


def _evidence(tiled: Found, whole: Found, side: int, min_score: float) -> tuple[float, float]:
    """That of the objects which only the tiles find, and that of those which only the whole view finds.

    An object that is too large for a tile speaks for the whole view, and nothing that touches it speaks for the tiles.
    """
    tiled, whole = tiled[tiled.scores >= min_score], whole[whole.scores >= min_score]
    same = (ious(tiled.boxes, whole.boxes) >= tiles.SAME_OBJECT) & (
        tiled.labels[:, None] == whole.labels
    )
    inside, large = _inside(tiled, whole), _beyond_tiles(whole, side)
    gained = _weights(tiled, min_score) * np.where(inside.any(1), PART_WEIGHT, 1)
    explained = same.any(1) | ious(tiled.boxes, whole.boxes[large]).any(1)
    return float(gained[~explained].sum()), float(
        _weights(whole, min_score)[~same.any(0) | large].sum()
    )
