"""Boxes and masks drawn on images."""

import colorsys
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from resnetkit.core import extras
from resnetkit.data import masks
from resnetkit.data.objects import Objects
from resnetkit.results import Object
from resnetkit.tasks.detection.resizing import Size
from resnetkit.tasks.detection.tags import Corner, TagPlaces

SIDE = 160
MOST_TAGS = 300
MISSED, WRONG, LABELLED = "#ffd000", "#ff2020", "#00c060"
GOLDEN_ANGLE = 0.382  # of the circle of hues, so that neighbouring classes get distinct colours


def drawn(
    image: Image.Image, objects: Sequence[Object], classes: Sequence[str], scores: bool = True
) -> Image.Image:
    """A copy of `image` with the masks, frames and tags of `objects`, which come best first."""
    picture = image.copy()
    if not objects:
        return picture
    boxes = np.array([detection.box for detection in objects], float)
    typical_side = np.median((boxes[:, 2:] - boxes[:, :2]).max(1))
    line = max(1, round(min(max(image.size) / 400, typical_side / 15)))
    pen = ImageDraw.Draw(picture)
    for detection in reversed(objects):
        colour = _colour(detection.label, classes)
        if detection.mask:
            left, top, right, bottom = map(round, detection.box)
            inside = masks.sampled(
                detection.mask, np.arange(left, right), np.arange(top, bottom)[:, None]
            )
            picture.paste(
                colour, (left, top, right, bottom), Image.fromarray(inside.astype(np.uint8) * 110)
            )
        pen.rectangle(_frame(detection.box, line, image.size), outline=colour, width=line)
    _draw_tags(pen, objects, classes, TagPlaces(image.size, boxes, line), scores)
    return picture


def _colour(label: str, classes: Sequence[str]) -> tuple[int, ...]:
    hue = classes.index(label) * GOLDEN_ANGLE % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 1, 0.7))


def _frame(box: Sequence[float], line: int, size: Size) -> list[float]:
    """The rectangle whose line lies just outside `box`, as far as the picture reaches."""
    outside = np.add(box, [-line, -line, line - 1, line - 1])
    return outside.clip(0, np.tile(size, 2) - 1).tolist()


def _draw_tags(
    pen: ImageDraw.ImageDraw,
    objects: Sequence[Object],
    classes: Sequence[str],
    places: TagPlaces,
    scores: bool,
) -> None:
    """Tag each object that has room for it. A class with no tag at all is named and counted in the margin."""
    font = _font(max(9, 6 * places.line))
    untagged = Counter(detection.label for detection in objects)

    def draw(text: str, label: str, find_place: Callable[[Size], Corner | None]) -> bool:
        text = " ".join(text.split())
        width, height = math.ceil(font.getlength(text)) + 2, sum(font.getmetrics())
        corner = find_place((width, height))
        if corner is None:
            return False
        left, top = corner
        pen.rectangle((left, top, left + width - 1, top + height - 1), fill=_colour(label, classes))
        pen.text((left + 1, top), text, "white", font)
        return True

    for index, detection in enumerate(objects[:MOST_TAGS]):
        if draw(
            f"{detection.label} {detection.score:.0%}" if scores else detection.label,
            detection.label,
            functools.partial(places.beside, index),
        ):
            del untagged[detection.label]
    for label, count in untagged.items():
        draw(f"{label}: {count:,}", label, places.in_margin)


def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's has many alphabets. The small install has only Pillow's, which has ASCII."""
    if not extras.is_full_install():
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    from matplotlib import font_manager  # the import is slow

    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def close_up(
    image: Image.Image, objects: Objects, box: Sequence[float], colour: str
) -> Image.Image:
    """A square around `box`, with the labelled boxes thin. `image` may be a shrunken copy."""
    corners = np.reshape(box, (2, 2))
    side = max(32, 2 * float(np.ptp(corners, axis=0).max()))
    start = np.tile(corners.mean(0) - side / 2, 2)
    extent = (start + np.array([0, 0, side, side])) * np.tile(
        np.divide(image.size, objects.size), 2
    )
    picture = image.transform(
        (2 * SIDE,) * 2,
        Image.Transform.EXTENT,
        extent.tolist(),
        Image.Resampling.BILINEAR,
        fillcolor="white",
    ).reduce(2)
    pen = ImageDraw.Draw(picture)
    for labelled in objects.boxes:
        pen.rectangle(((labelled - start) * SIDE / side).tolist(), outline=LABELLED)
    pen.rectangle(((corners.ravel() - start) * SIDE / side).tolist(), outline=colour, width=2)
    return picture
