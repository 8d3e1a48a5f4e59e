"""The one place where stored values become a network's 8 bits, as the card's `Windowing` says.

An image that the model cannot be given is refused. One that it can, but whose values are unlike
those that it was trained on, carries a warning. This imports no torch.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnetkit.config.card import Depth, Window, Windowing
from resnetkit.core.errors import UnreadableImage
from resnetkit.data import colours
from resnetkit.data.deep import MAX_16_BITS, Decoded, RawImage, with_white_at_16_bits

# Keys in a picture's `info`, for what is reported about its file.
SEVERAL_FRAMES_KEY = "resnetkit_several_frames"
EXTRA_BAND_KEY = "resnetkit_extra_band"
WARNING_KEY = "resnetkit\0warning"  # no file's own text can have this key
EXTENT_KEY = "resnetkit\0extent"

DEPTH_NAMES = {"8-bit": "8-bit values", "integer": "integers of over 8 bits", "float": "floats"}
SAMPLED_VALUES = 1 << 16  # of an image, by which its range is judged
TAIL = 0.005  # the fraction of an image's values, at each end, that does not count in its range
DARK_LEVEL = 16  # of 255. An image with nothing brighter has lost four of its eight bits.
BEYOND_WHITE = 1.1  # times the window: a level that noise on a white background does not reach
FEWEST_LEVELS = 64  # that a deep image must span without a window, to pass for an ordinary picture
CAMERA_MAXIMA = (255, 1023, 4095, 16383, 65535)  # of 8 to 16 bits
NEAR_MAXIMUM = 0.9
NEXT_CAMERA = 3  # times a camera's maximum: a value that is high for one of two more bits


def to_picture(image: Decoded, windowing: Windowing, name: str) -> Image.Image:
    """Return the image in 8-bit RGB for a model, or raise `UnreadableImage` for `name`."""
    if isinstance(image, Image.Image):
        _require_8_bits_known(windowing, name)
        return image
    warning = extent = None
    if image.depth == "8-bit" or (image.scale and windowing.takes_8_bits):
        _require_8_bits_known(windowing, name)
        levels = _rounded(image.values.astype(np.float32) * (image.scale or 1))
    elif windowing.window:
        levels = _rounded(_stretched(image.brightness, windowing.window))
        values = value_range(image.brightness)
        if values is None:
            raise UnreadableImage(name, "none of its values is a finite number")
        extent = up_to_peak(image.brightness, values)
        warning = _check_against_window(image, values, windowing, name)
        warning = warning or _check_bits(extent, windowing.window)
    else:
        image = with_white_at_16_bits(image)
        # Before depths were recorded, zero was black in every file.
        levels = _over_full_range(image.brightness if windowing.depths else image.values)
        warning = _check_without_window(image, levels, windowing, name)

    picture = Image.fromarray(levels)
    stored_mode = picture.mode
    # Before depths were recorded, any band that was marked as alpha was taken for that.
    if image.alpha is not None and not (image.has_extra_band and windowing.depths):
        picture = _with_alpha(levels, image.alpha, image.is_premultiplied)
    picture = colours.as_srgb(picture, image.profile, stored_mode)
    picture.info[SEVERAL_FRAMES_KEY] = image.has_several_frames
    picture.info[EXTRA_BAND_KEY] = image.has_extra_band
    picture.info[WARNING_KEY] = warning
    picture.info[EXTENT_KEY] = extent
    return picture


def has_several_frames(picture: Image.Image) -> bool:
    """Return whether the picture is from an animation or a file of several pages."""
    return picture.info.get(SEVERAL_FRAMES_KEY) is True


def has_extra_band(picture: Image.Image) -> bool:
    """Return whether the picture's file has a band that is neither a colour nor transparency."""
    return picture.info.get(EXTRA_BAND_KEY) is True


def warning_of(picture: Image.Image) -> str | None:
    """Return how the picture's stored values differ from what its model expects, if they do."""
    return picture.info.get(WARNING_KEY)


def extent_of(picture: Image.Image) -> Window | None:
    """Return the range of the stored values, `up_to_peak`, if a window made the picture."""
    return picture.info.get(EXTENT_KEY)


def spanning(images: Sequence[Decoded]) -> Windowing | None:
    """Return the windowing that just holds these images' values, if all of them are deep."""
    ranges = []
    for image in images:
        if not isinstance(image, RawImage) or not image.needs_window:
            return None
        ranges.append(value_range(image.brightness) or (0, 0))
    low, high = float(np.min(ranges)), float(np.max(ranges))
    margin = 0 if high > low else max(1, abs(low) / 1000)  # so that spots on a blank frame show
    return Windowing(depths=("integer", "float"), window=(low - margin, high + margin))


def describe(window: Window) -> str:
    return f"{window[0]:.7g} to {window[1]:.7g}"


def _with_alpha(levels: np.ndarray, alpha: np.ndarray, is_premultiplied: bool) -> Image.Image:
    picture = Image.fromarray(np.dstack([levels, alpha]))
    if not is_premultiplied:
        return picture
    stored_mode = picture.mode.replace("A", "a")  # Pillow's name for the premultiplied form
    return Image.frombytes(stored_mode, picture.size, picture.tobytes()).convert(picture.mode)


# The rules


def _stretched(values: np.ndarray, window: Window) -> np.ndarray:
    """Return floats in which the window's ends are 0 and 255."""
    low, high = window
    with np.errstate(over="ignore", invalid="ignore"):  # fill values may be near the type's limit
        return (values.astype(np.result_type(values, np.float32)) - low) * (255 / (high - low))


def _rounded(levels: np.ndarray) -> np.ndarray:
    """Return uint8, in which NaN is black."""
    return np.fmin(np.fmax(levels, 0), 255).round().astype(np.uint8)


def _over_full_range(values: np.ndarray) -> np.ndarray:
    """Return uint8 as a viewer would: white is 65,535, or 1 for floats, or else the highest value.

    Models of formats 1 to 5 were trained with this rule, so it must never change.
    """
    if values.ndim == 3 and values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    floats = np.nan_to_num(values.astype(np.float32))
    white = max(1.0 if values.dtype.kind == "f" else MAX_16_BITS, float(floats.max()))
    return (floats.clip(0) * (255 / white)).round().astype(np.uint8)


# Whether an image suits a model


def value_range(values: np.ndarray) -> Window | None:
    """Return the range of an image's values without outliers, or None if it has no finite ones.

    Besides the tails, it leaves out a lowest or highest value that lies far from all the others,
    however common: that is a border, a dead column, or a stand-in for no data such as -9999.
    """
    step = max(1, int((values.size / SAMPLED_VALUES) ** 0.5))
    sample = values[::step, ::step].astype(np.float64).ravel()
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return None
    inner = sample[(sample > sample.min()) & (sample < sample.max())]
    if inner.size:
        low, high = np.quantile(inner, [TAIL, 1 - TAIL])
        if high > low:
            span = high - low
            sample = sample[(sample >= low - span) & (sample <= high + span)]
    low, high = np.quantile(sample, [TAIL, 1 - TAIL]).tolist()
    return low, high


def up_to_peak(values: np.ndarray, bulk: Window) -> Window:
    """Return an image's *extent*: its `value_range`, raised to the highest value but outliers."""
    low, high = bulk
    is_near = values <= np.float64(high + (high - low))
    return low, float(values[is_near].max())


def misses(values: Window, window: Window) -> bool:
    """Return whether an image with this range of `values` is lost in `window`, or far beyond it."""
    width = window[1] - window[0]
    low, high = ((value - window[0]) / width for value in values)
    return high * 255 <= DARK_LEVEL or (low + high) / 2 > BEYOND_WHITE


def filled_maximum(extent: Window) -> int | None:
    """Return a camera's maximum, if an image's `extent` runs from near zero to just under it."""
    low, peak = extent
    for maximum in CAMERA_MAXIMA:
        if low < maximum / 4 and NEAR_MAXIMUM * maximum <= peak <= maximum:
            return maximum
    return None


def _require_8_bits_known(windowing: Windowing, name: str) -> None:
    if windowing.window and not windowing.takes_8_bits:
        raise UnreadableImage(
            name,
            f"it has 8 bits, and the model is for {_in_words(windowing.depths)} from "
            f"{describe(windowing.window)}. Give the image as the camera stored it",
        )


def _check_against_window(
    image: RawImage, values: Window, windowing: Windowing, name: str
) -> str | None:
    """Return any warning about a deep image for a model with a window, or refuse the image."""
    assert windowing.window
    is_known_depth = image.depth in windowing.depths
    is_lost = misses(values, windowing.window)
    if is_known_depth and not is_lost:
        return None
    difference = (
        f"it has {DEPTH_NAMES[image.depth]} from {describe(values)}, and the model is for "
        f"{_in_words(windowing.depths)} from {describe(windowing.window)}"
    )
    if is_known_depth:  # it may truly be that cold or that bright
        return f"{difference}, so much of it is black or white"
    if is_lost:
        raise UnreadableImage(name, f"{difference}. Give it in the units of the training images")
    return f"{difference}. It is taken to be in the same units"


def _check_bits(extent: Window, window: Window) -> str | None:
    """Return a warning if an image seems to be from a camera of fewer bits than `window` is for."""
    maximum = filled_maximum(extent)
    if maximum is None or window[1] <= NEXT_CAMERA * maximum:
        return None
    return (
        f"its values, from {describe(extent)}, just fill {maximum.bit_length()} bits, and the "
        f"model is for {describe(window)}. If its camera has no more bits, convert it to that scale"
    )


def _check_without_window(
    image: RawImage, levels: np.ndarray, windowing: Windowing, name: str
) -> str:
    """Return the warning about a deep image for a model with no window, or refuse the image."""
    values = value_range(image.values) or (0, 0)
    stored = f"it has {DEPTH_NAMES[image.depth]} from {describe(values)}"
    if not windowing.depths:
        return (
            f"{stored}, and the model is from before windows were kept, so it is read over its "
            "type's full range. A model that is trained again gets a window"
        )
    white = 1 if image.depth == "float" else MAX_16_BITS
    is_in_range = values[0] >= -TAIL * white and values[1] <= BEYOND_WHITE * white
    if not is_in_range or np.ptp(levels) < FEWEST_LEVELS:
        raise UnreadableImage(
            name,
            f"{stored}, and the model is for 8-bit images. Train on images like this one, or "
            "convert it as the training images were",
        )
    return f"{stored}, and the model is for 8-bit images, so {white:,} is taken for white"


def _in_words(depths: tuple[Depth, ...]) -> str:
    return " and ".join(DEPTH_NAMES[depth] for depth in depths if depth != "8-bit")
