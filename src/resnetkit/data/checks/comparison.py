"""Whether two images that look alike as thumbnails show the same picture in detail."""

import numpy as np
from PIL import Image, ImageFilter

DETAIL = 1024  # the short side, in pixels, beyond which images are shrunk before they are compared
# For brightness and the two colour channels: the radius of the blur that removes JPEG's noise, which is coarser in
# colour, and by how many levels a copy may differ after it.
BLUR_RADII = (1.0, 2.0, 2.0)
TOLERANCE = 20


def same_picture(one: Image.Image, other: Image.Image) -> bool:
    """True if nothing differs beyond what resizing and recompressing do, at the size of the smaller image."""
    if one.size == other.size and one.tobytes() == other.tobytes():
        return True
    width, height = min(one.width, other.width), min(one.height, other.height)
    scale = min(1, DETAIL / min(width, height))
    size = round(width * scale), round(height * scale)
    channels = [
        image.resize(size, Image.Resampling.BICUBIC).convert("YCbCr").split()
        for image in (one, other)
    ]
    for *pair, radius in zip(*channels, BLUR_RADII, strict=True):
        a, b = (
            np.asarray(channel.filter(ImageFilter.GaussianBlur(radius)), np.int16)
            for channel in pair
        )
        if max(_excess(a, b), _excess(b, a)) > TOLERANCE:
            return False
    return True


def _excess(values: np.ndarray, reference: np.ndarray) -> int:
    """How far any value lies outside the range of the 3x3 pixels around its place in `reference`.

    The range is widened by half, since resizing moves edges and alters fine textures. It adds nothing to a plain area.
    """
    low = high = np.pad(reference, 1, mode="edge")
    for _ in range(2):  # along each axis in turn
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).T
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).T
    slack = (high - low) // 2
    return int(max((low - slack - values).max(), (values - high - slack).max()))
