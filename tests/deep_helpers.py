"""Deep images, as cameras of several kinds would store one scene."""

from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from helpers import blotches


def texture(seed, side=32, colour=False):
    """Return floats that span 0 to 1, and have nothing in common with another seed's."""
    levels = np.asarray(blotches(seed, side), np.float64)
    levels = levels if colour else levels[..., 0]
    return (levels - levels.min()) / np.ptp(levels)


def scaled(fractions, black, white, dtype=np.uint16):
    values = black + fractions * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def write(path, values, **options):
    """Write a PNG or a TIFF that holds exactly these values, and return its path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    else:
        photometric = "rgb" if values.ndim == 3 else "minisblack"
        tifffile.imwrite(path, values, **{"photometric": photometric} | options)
    return path


def frame(is_warm, seed):
    """Return a thermal frame. Only the level of its values tells its class."""
    black = 30_900 if is_warm else 30_000
    return scaled(texture(2 * seed + is_warm), black, black + 600)


def thermal_folders(root, count=20, first_seed=0):
    """Write frames of the classes cool and warm, from 30,000 to 31,500, and return `root`."""
    for seed in range(first_seed, first_seed + count):
        write(Path(root, f"cool/{seed}.png"), frame(False, seed))
        write(Path(root, f"warm/{seed}.png"), frame(True, seed))
    return Path(root)


def in_8_bits(values, window):
    """Return the levels that the manual says a window gives."""
    return np.nan_to_num(np.interp(values, window, (0, 255))).round().astype(np.uint8)
