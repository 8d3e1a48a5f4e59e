"""Objects drawn on an image: their masks, a frame around each, and tags that name them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from resnetkit.core import extras
from resnetkit.data import masks
from resnetkit.data.objects import Rle
from resnetkit.data.pictures import Colour, Overlay, class_colour, css
from resnetkit.results import Object
from resnetkit.tasks.detection.boxes import (
    Size,
    areas,
    at_both_corners,
    intersections,
    scale_between,
    sides,
)

MAX_TAGS = 300
MAX_COVERED = 0.1  # the fraction of an object that all tags together may hide
MASK_OPACITY = 110  # of 255

Point = tuple[float, float]


def drawn(
    image: Image.Image, objects: Sequence[Object], classes: Sequence[str], scores: bool = True
) -> Image.Image:
    """Return a copy of `image` with the masks, frames and tags of `objects`, given best first.

    An object gets a tag if there is room, with its score unless `scores` is false. A class with no
    tag at all is counted in the margin.
    """
    picture = image.copy()
    if not objects:
        return picture
    boxes = np.array([detection.box for detection in objects], float)
    typical_side = np.median(sides(boxes).max(1))
    line_width = max(1, round(min(max(image.size) / 400, typical_side / 15)))
    for detection in reversed(objects):
        _draw_object(picture, detection, _colour(detection.label, classes), line_width)

    tagger = _Tagger(picture, boxes, line_width)
    untagged = Counter(detection.label for detection in objects)
    for detection in objects[:MAX_TAGS]:
        text = f"{detection.label} {detection.score:.0%}" if scores else detection.label
        if tagger.tag_box(detection.box, text, _colour(detection.label, classes)):
            del untagged[detection.label]
    for label, count in untagged.items():
        tagger.tag_margin(f"{label}: {count:,}", _colour(label, classes))
    return picture


def tinted(image: Image.Image, objects: Sequence[Object], classes: Sequence[str]) -> Overlay:
    """Return a copy of `image` with only the masks of `objects`. It may be a shrunken original."""
    picture = image.copy()
    colours = {}
    for detection in reversed(objects):
        if detection.mask:
            colour = _colour(detection.label, classes)
            _tint(picture, detection.box, detection.mask, colour)
            colours[detection.label] = css(colour)
    return Overlay(picture, colours)


def _tint(picture: Image.Image, box: Sequence[float], mask: Rle, colour: Colour) -> None:
    to_original = scale_between(picture.size, mask["size"][::-1])
    left, top, right, bottom = np.round(box / to_original).astype(int).tolist()
    columns = ((np.arange(left, right) + 0.5) * to_original[0]).astype(int)
    rows = ((np.arange(top, bottom) + 0.5) * to_original[1]).astype(int)
    opacity = masks.sampled(mask, columns, rows[:, None]).astype(np.uint8) * MASK_OPACITY
    picture.paste(colour, (left, top, right, bottom), Image.fromarray(opacity))


def _colour(label: str, classes: Sequence[str]) -> Colour:
    return class_colour(classes.index(label), brightness=0.7)


def _draw_object(picture: Image.Image, detection: Object, colour: Colour, line_width: int) -> None:
    """Tint the object's mask, and draw a frame just outside its box, within the picture."""
    if detection.mask:
        _tint(picture, detection.box, detection.mask, colour)
    frame = np.add(detection.box, [-line_width, -line_width, line_width - 1, line_width - 1])
    frame = frame.clip(0, at_both_corners(picture.size) - 1)
    ImageDraw.Draw(picture).rectangle(frame.tolist(), outline=colour, width=line_width)


class _Tagger:
    """Draws the tags of one picture where they hide neither an object nor each other."""

    def __init__(self, picture: Image.Image, boxes: np.ndarray, line_width: int) -> None:
        self.pen = ImageDraw.Draw(picture)
        self.picture_width, self.picture_height = picture.size
        self.boxes = boxes
        self.line_width = line_width
        self.font = _font(max(9, 6 * line_width))
        self.coverable_areas = MAX_COVERED * areas(boxes)  # what is left of each box's allowance
        self.tags = np.zeros((0, 4))

    def tag_box(self, box: Sequence[float], text: str, colour: Colour) -> bool:
        """Draw a tag above a box, below it, or inside its top edge. Return whether one was free."""
        width, height = self._tag_size(text)
        left, top, _, bottom = box
        left = max(0, min(left - self.line_width, self.picture_width - width))
        above = (left, top - self.line_width - height)
        below = (left, bottom + self.line_width)
        return self._draw_at_first_free([above, below, (left, top)], text, colour)

    def tag_margin(self, text: str, colour: Colour) -> None:
        """Draw a tag at the first free place down the picture's left edge, or else its right."""
        width, height = self._tag_size(text)
        corners: list[Point] = []
        for left in (0, self.picture_width - width):
            corners += [(left, top) for top in range(0, self.picture_height, height)]
        self._draw_at_first_free(corners, text, colour)

    def _draw_at_first_free(self, corners: Iterable[Point], text: str, colour: Colour) -> bool:
        width, height = self._tag_size(text)
        for left, top in corners:
            tag = np.array([left, top, left + width, top + height])
            covered = areas(intersections(tag, self.boxes))
            is_in_picture = top >= 0 and top + height <= self.picture_height
            hides_a_tag = areas(intersections(tag, self.tags)).any()
            if is_in_picture and not hides_a_tag and (covered <= self.coverable_areas).all():
                self.coverable_areas -= covered
                self.tags = np.vstack([self.tags, tag])
                self.pen.rectangle((left, top, left + width - 1, top + height - 1), fill=colour)
                self.pen.text((left + 1, top), _on_one_line(text), "white", self.font)
                return True
        return False

    def _tag_size(self, text: str) -> Size:
        width = math.ceil(self.font.getlength(_on_one_line(text))) + 2
        return width, sum(self.font.getmetrics())


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _font(size: int) -> ImageFont.FreeTypeFont:
    """Return Matplotlib's font, which has many alphabets, or in the small install Pillow's."""
    if not extras.is_full_install():
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    from matplotlib import font_manager  # the import is slow

    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)
