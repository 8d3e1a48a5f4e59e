"""Where the tags of a picture's objects go, so that they hide neither an object nor each other."""

from collections.abc import Iterable

import numpy as np

from resnetkit.tasks.detection.found import areas, intersections
from resnetkit.tasks.detection.resizing import Size

MOST_COVERED = 0.1  # the share of an object that all tags together may hide
Corner = tuple[float, float]  # a tag's left and top


class TagPlaces:
    """Hands out the free places of one picture. `line` is the width of the frames around the boxes."""

    def __init__(self, picture_size: Size, boxes: np.ndarray, line: int) -> None:
        self.picture_size, self.boxes, self.line = picture_size, boxes, line
        self.coverable = MOST_COVERED * areas(boxes)
        self.taken = np.zeros((0, 4))

    def beside(self, index: int, tag_size: Size) -> Corner | None:
        """Take a place above a box, below it, or inside its top edge. None if none of those is free."""
        left, top, _, bottom = self.boxes[index].tolist()
        width, height = tag_size
        left = max(0, min(left - self.line, self.picture_size[0] - width))
        corners = [(left, top - self.line - height), (left, bottom + self.line), (left, top)]
        return self._take_first_free(corners, tag_size)

    def in_margin(self, tag_size: Size) -> Corner | None:
        """Take the first free place down the picture's left edge, or else down its right edge."""
        width, height = tag_size
        corners: list[Corner] = []
        for left in (0, self.picture_size[0] - width):
            corners += [(left, top) for top in range(0, self.picture_size[1], height)]
        return self._take_first_free(corners, tag_size)

    def _take_first_free(self, corners: Iterable[Corner], tag_size: Size) -> Corner | None:
        width, height = tag_size
        for left, top in corners:
            tag = np.array([left, top, left + width, top + height])
            covered = areas(intersections(tag, self.boxes))
            is_in_picture = top >= 0 and top + height <= self.picture_size[1]
            hides_a_tag = areas(intersections(tag, self.taken)).any()
            if is_in_picture and not hides_a_tag and (covered <= self.coverable).all():
                self.coverable -= covered
                self.taken = np.vstack([self.taken, tag])
                return left, top
        return None
