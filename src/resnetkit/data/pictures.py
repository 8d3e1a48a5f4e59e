"""Pictures for people to look at, in reports and on the server's page."""

import base64
import colorsys
import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageOps

from resnetkit.data.dataset import Split
from resnetkit.data.regions import BACKGROUND_NAME

SIDE = 160  # of a picture in a gallery, in pixels
JPEG_QUALITY = 80
GOLDEN_ANGLE = 0.382  # of the circle of hues, so that neighbouring classes get distinct colours

Colour = tuple[int, ...]
BLACK = (0, 0, 0)


class Overlay(NamedTuple):
    """A picture with an answer drawn on it."""

    picture: Image.Image
    colours: dict[str, str]  # of each class that it may show, as #rrggbb


def css(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"


def class_colour(label: int, brightness: float) -> Colour:
    channels = colorsys.hsv_to_rgb(label * GOLDEN_ANGLE % 1, 1, brightness)
    return tuple(round(255 * channel) for channel in channels)


def mask_colours(classes: Sequence[str]) -> list[Colour]:
    """Return each class's colour in a class map. A background's is black, which is no tint.

    The masks that `predict` wrote are read by these colours, so they must not change.
    """
    colours = [class_colour(label, brightness=1 - label % 3 / 5) for label in range(len(classes))]
    if BACKGROUND_NAME.fullmatch(classes[0]):
        colours[0] = BLACK
    return colours


def base64_jpeg(picture: Image.Image) -> str:
    """Return the picture as a JPEG file in base64, for a data URL."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()


class InputPreview:
    """Draws labelled images as a network gets them. Each task has a subclass.

    This one shows the whole image, for a task that does not say what it does with it.
    """

    description = "Each image is shown whole."  # what is done to an image, in a sentence or two
    side = SIDE  # no picture is wider or taller

    def picture(self, split: Split, index: int, label: int | None) -> Image.Image:
        """Return one image of `split`, which was chosen as an example of the class `label`."""
        return ImageOps.contain(split.image(index, self.side), (self.side, self.side))
