"""Converting an image with an embedded ICC profile to sRGB, as a viewer does."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by the colour space that a profile describes
# The many editions of the sRGB profile differ from each other by up to this many levels, through rounding alone.
SRGB_TOLERANCE = 2


def to_srgb(image: Image.Image, profile: object, stored_mode: str) -> Image.Image:
    """The image as RGB. A profile is ignored if it is broken, or is for another colour space than the file's."""
    transform = _transform(profile) if profile and isinstance(profile, bytes) else None
    if transform is not None and transform.input_mode == _colour_space(stored_mode):
        return transform.apply(
            image if image.mode == transform.input_mode else image.convert(transform.input_mode)
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def _colour_space(mode: str) -> str:
    if mode in ("CMYK", "LAB"):
        return mode
    return "RGB" if mode.startswith("P") else Image.getmodebase(mode)


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes) -> "ImageCmsTransform | None":
    """None for a profile that cannot be used, and for one that is sRGB already."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODES[source.profile.xcolor_space.strip()]
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (ImageCms.PyCMSError, OSError, ValueError, KeyError, ImportError):
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(len(levels), -1, 3)
    samples = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(samples), np.int16) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None
