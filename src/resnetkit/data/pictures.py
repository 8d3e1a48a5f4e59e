"""Pictures as a page embeds them."""

import base64
import io
from pathlib import Path

from PIL import Image, ImageOps

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.decode import decode

SIDE = 160  # pixels


def base64_jpeg(picture: Image.Image) -> str:
    """JPEG, in base64."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def thumbnail(path: Path) -> str | None:
    try:
        return base64_jpeg(ImageOps.pad(decode(path, SIDE), (SIDE, SIDE), color="white"))
    except UnreadableImage:
        return None
