"""Which of a large image's tiles to try first, judged without the network. This imports no torch."""

import numpy as np
from PIL import Image, ImageFilter

from resnetkit.tasks.detection.found import Found, ious
from resnetkit.tasks.detection.rankings import taking_turns
from resnetkit.tasks.detection.resizing import Size

DETAIL_SIDE, SPOT_SIDE = (
    64,
    96,
)  # pixels across a tile, in the shrunken copies that edges and spots are sought in
SPOT_RADII = (1, 3)  # in those pixels
SURROUNDINGS = 3  # times a spot's radius
NOISE = 1.0  # the variance of a colour's contrast that counts as nothing, in levels of 255


class Probes:
    """`tiles` are boxes in an original of `size`, of which `image` may be a shrunken copy."""

    def __init__(self, image: Image.Image, size: Size, tiles: np.ndarray, side: int) -> None:
        self.image, self.size, self.tiles, self.side = image, size, tiles, side

    def most_detailed(self, count: int) -> list[int]:
        """Tiles that do not overlap, by the strength of their edges."""
        edges = np.asarray(self._shrunken(DETAIL_SIDE).convert("L").filter(ImageFilter.FIND_EDGES))
        detail = []
        for left, top, right, bottom in self._tiles_on(edges):
            detail.append(edges[top + 1 : bottom - 1, left + 1 : right - 1].sum())
        chosen: list[int] = []
        for tile in np.argsort(detail, kind="stable")[::-1].tolist():
            if len(chosen) < count and not ious(self.tiles[[tile]], self.tiles[chosen]).any():
                chosen.append(tile)
        return chosen

    def most_promising(self, faint: Found, count: int) -> list[int]:
        """Tiles where small objects are likeliest, the best first. `faint` is what the whole view scored too low.

        Spots that stand out, faint detections and detail take turns, since each finds what the others overlook.
        """
        centres = (faint.boxes[:, :2] + faint.boxes[:, 2:]) / 2
        with_faint = list(dict.fromkeys(map(self._centred_on, centres)))
        with_spots = self._with_odd_spots(count)
        rankings = (with_spots[0::2], with_faint, with_spots[1::2], self.most_detailed(count))
        return taking_turns(rankings)[:count]

    def _with_odd_spots(self, count: int) -> list[int]:
        """Tiles around the spots that differ most from their surroundings. No spot is in an earlier one's tile."""
        oddness = _oddness(self._shrunken(SPOT_SIDE))
        places, scale = self._tiles_on(oddness), np.divide(self.size, oddness.shape[::-1])
        chosen: list[int] = []
        while len(chosen) < count and oddness.any():
            row, column = np.unravel_index(oddness.argmax(), oddness.shape)
            chosen.append(self._centred_on(np.array([column, row]) * scale))
            left, top, right, bottom = places[chosen[-1]]
            oddness[top:bottom, left:right] = oddness[row, column] = 0
        return chosen

    def _centred_on(self, point: np.ndarray) -> int:
        """The tile whose centre is nearest."""
        centres = (self.tiles[:, :2] + self.tiles[:, 2:]) / 2
        return int(np.square(centres - point).sum(1).argmin())

    def _shrunken(self, tile_side: int) -> Image.Image:
        return self.image.reduce(
            max(1, round(self.side * self.image.width / self.size[0] / tile_side))
        )

    def _tiles_on(self, pixels: np.ndarray) -> list[list[int]]:
        """The tiles' boxes on a shrunken copy."""
        scale = np.divide(pixels.shape[::-1], self.size)
        return (self.tiles * np.tile(scale, 2)).astype(int).tolist()


def _oddness(image: Image.Image) -> np.ndarray:
    """(height, width): how unusual each pixel's contrast with its surroundings is, in this image.

    It is the squared Mahalanobis distance, so that a texture that is everywhere counts for little.
    """
    oddness = np.zeros(image.size[::-1], np.float32)
    for radius in SPOT_RADII:
        spots = np.asarray(image.filter(ImageFilter.BoxBlur(radius)), np.float32)
        surroundings = np.asarray(
            image.filter(ImageFilter.BoxBlur(SURROUNDINGS * radius)), np.float32
        )
        contrasts = (spots - surroundings).reshape(-1, 3)
        covariance = contrasts.T @ contrasts / len(contrasts) + NOISE * np.eye(3, dtype=np.float32)
        distances = np.einsum("ij,ij->i", contrasts @ np.linalg.inv(covariance), contrasts)
        oddness = np.maximum(oddness, distances.reshape(oddness.shape))
    return oddness
