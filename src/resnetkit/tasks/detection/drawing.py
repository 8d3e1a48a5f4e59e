"""Boxes and masks drawn on images."""

import colorsys
from collections.abc import Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from resnetkit.core import extras
from resnetkit.data import masks
from resnetkit.data.objects import Objects
from resnetkit.results import Object

SIDE = 160
MISSED, WRONG, LABELLED = "#ffd000", "#ff2020", "#00c060"
GOLDEN_ANGLE = 0.382  # of the circle of hues, so that neighbouring classes get distinct colours


def drawn(image: Image.Image, objects: Sequence[Object], classes: Sequence[str]) -> Image.Image:
    typical = np.median([max(np.subtract(one.box[2:], one.box[:2])) for one in objects] or [0])
    picture, line = image.copy(), max(1, round(min(max(image.size) / 400, typical / 15)))  # so as not to hide them
    pen, font = ImageDraw.Draw(picture), _font(max(9, 6 * line))
    hues = [classes.index(one.label) * GOLDEN_ANGLE % 1 for one in objects]
    colours = [tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 1, 0.7)) for hue in hues]
    best_last = list(zip(objects, colours, strict=True))[::-1]
    for one, colour in best_last:
        if one.mask:
            left, top, right, bottom = map(round, one.box)
            inside = masks.sampled(one.mask, np.arange(left, right), np.arange(top, bottom)[:, None])
            picture.paste(colour, (left, top, right, bottom), Image.fromarray(inside.astype(np.uint8) * 110))
        pen.rectangle(one.box, outline=colour, width=line)
    for one, colour in best_last:
        text, corner = (
            f"{' '.join(one.label.split())} {one.score:.0%}",
            (one.box[0], max(one.box[1] - 1.2 * font.size, 0)),
        )
        pen.rectangle(pen.textbbox(corner, text, font), fill=colour)
        pen.text(corner, text, "white", font)
    return picture


def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's has many alphabets. The small install has only Pillow's, which has ASCII."""
    if not extras.is_full_install():
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    from matplotlib import font_manager  # the import is slow

    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def close_up(image: Image.Image, objects: Objects, box: Sequence[float], colour: str) -> Image.Image:
    """A square around `box`, with the labelled boxes thin. `image` may be a shrunken copy."""
    corners = np.reshape(box, (2, 2))
    side = max(32, 2 * float(np.ptp(corners, axis=0).max()))
    start = np.tile(corners.mean(0) - side / 2, 2)
    extent = (start + np.array([0, 0, side, side])) * np.tile(np.divide(image.size, objects.size), 2)
    picture = image.transform(
        (2 * SIDE,) * 2, Image.Transform.EXTENT, extent.tolist(), Image.Resampling.BILINEAR, fillcolor="white"
    ).reduce(2)
    pen = ImageDraw.Draw(picture)
    for labelled in objects.boxes:
        pen.rectangle(((labelled - start) * SIDE / side).tolist(), outline=LABELLED)
    pen.rectangle(((corners.ravel() - start) * SIDE / side).tolist(), outline=colour, width=2)
    return picture
