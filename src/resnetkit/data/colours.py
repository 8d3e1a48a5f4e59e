"""An 8-bit image's colours as a viewer shows them: laid over white, and in sRGB."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
SRGB_TOLERANCE = 2  # editions of the sRGB profile differ by up to this many levels, by rounding


def as_srgb(image: Image.Image, profile: object, stored_mode: str) -> Image.Image:
    """Return the image as RGB over white. A profile is ignored if broken, or for other colours."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    transform = _srgb_transform(profile) if profile and isinstance(profile, bytes) else None
    if transform is None or transform.input_mode != _colour_space(stored_mode):
        return _in_mode(image, "RGB")
    return transform.apply(_in_mode(image, transform.input_mode))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert the image, without the copy that Pillow makes if it has that mode already."""
    return image if image.mode == mode else image.convert(mode)


def _colour_space(mode: str) -> str:
    if mode in ("CMYK", "LAB"):
        return mode
    return "RGB" if mode.startswith("P") else Image.getmodebase(mode)


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes) -> "ImageCmsTransform | None":
    """Return the transform from an ICC profile to sRGB, or None if it is unusable or is sRGB."""
    from PIL import ImageCms  # which loads LittleCMS

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space.strip()]
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (ImageCms.PyCMSError, OSError, ValueError, KeyError, ImportError):
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colour_cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(len(levels), -1, 3)
    samples = Image.fromarray(colour_cube).convert(mode)
    change = np.asarray(transform.apply(samples), np.int16) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None
