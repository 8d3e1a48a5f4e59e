"""Pictures for people to look at, in reports and on the server's page."""

import base64
import io

from PIL import Image, ImageOps

from resnetkit.data.dataset import Split

SIDE = 160  # of a picture in a gallery, in pixels
JPEG_QUALITY = 80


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
