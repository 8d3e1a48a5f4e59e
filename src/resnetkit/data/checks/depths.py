"""Finding out whether images are deep, and fitting one window to those that are.

It works on a fixed sample. Of ordinary 8-bit data it reads only the sample's headers.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import EIGHT_BITS, Depth, Window, Windowing
from resnetkit.core.errors import ResnetkitError, UnreadableImage, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, Split, training_images
from resnetkit.data.decode import JPEG_SUFFIXES
from resnetkit.data.deep import RawImage
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.transforms import window as windows
from resnetkit.data.transforms.window import CAMERA_MAXIMA, NEXT_CAMERA
from resnetkit.data.workers import chunks, map_batches

SAMPLE_SIZE = 256
MOST_HEADERS = 50_000  # that are read in deep data, to find any 8-bit images
IMAGES_OF_EACH_CLASS = 5  # are added to the sample, so that no rare class is taken for outliers
MOST_CLASSES = 100  # the rarest, for which that is done
FEWEST_OF_A_CLASS = 3  # whose median says something
IMAGES_AT_ONCE = 16
# The core of the window leaves out this fraction of the images at each end. Those that lie within
# REACH times its width beyond it are then taken in again, and the others are outliers.
TRIMMED = 0.1
REACH = 0.5
BLOCK_SIDE = 4  # pixels. Any spot of twice this side fills a block.
# These two are multiples of the width of the other values.
MOST_ROOM_FOR_SPOTS = 3
FAR = 20
FLOAT_MAXIMA = (1, 255)
JUST_OVER = 1.5  # times a camera's maximum. A spread of exposures has images between the two.
CLIPPED_BY_CHANCE = 0.05  # at most so many end at that very maximum, for each that is just over
MIXED_FRACTION = 0.05  # of the images on another scale, from which they are not mere outliers


@dataclass(frozen=True)
class _DeepImage:
    name: str
    depth: Depth
    values: Window  # their range, without outliers
    spots: Window  # that range, with any small patches that lie beyond it
    extent: Window  # that range, up to their peak


def for_training(
    dataset: Dataset,
    workers: int,
    reporter: Reporter,
    stated: Window | None = None,
    earlier: Window | None = None,
) -> Windowing:
    """Return the windowing of a model that is trained on `dataset`. No scored split has a say.

    A `stated` window stands. An `earlier` model's is kept if it suits these images.
    """
    split = training_images(dataset.splits) or dataset.first_split
    sample = _sample(split.names)
    by_class = _some_of_each_class(split, len(dataset.classes)) if sample else []
    if not any(map(split.source.is_deep, itertools.chain(sample, *by_class))):
        if stated:
            raise ResnetkitError(
                f"{dataset.path} trains on 8-bit images, so leave out --set deep_window."
            )
        return EIGHT_BITS
    sample += _some_of_8_bits(split.source, split.names)
    return _fit(split.source, sample, by_class, workers, reporter, stated, earlier)


def for_images(
    source: ImageSource, names: Sequence[str], workers: int, reporter: Reporter
) -> Windowing:
    """Return a windowing for unlabelled images."""
    sample = _sample(names)
    if not any(map(source.is_deep, sample)):
        return EIGHT_BITS
    return _fit(source, sample + _some_of_8_bits(source, names), [], workers, reporter)


def _sample(names: Sequence[str]) -> list[str]:
    """Return some of the images that could be deep. A JPEG file never is."""
    names = [name for name in names if not name.lower().endswith(JPEG_SUFFIXES)]
    positions = np.random.default_rng(0).permutation(len(names))[:SAMPLE_SIZE]
    return [names[position] for position in sorted(positions)]


def _some_of_8_bits(source: ImageSource, names: Sequence[str]) -> list[str]:
    """Return the first few images that are not deep, which the sample may have missed."""
    ordinary = itertools.filterfalse(source.is_deep, names[:MOST_HEADERS])
    return list(itertools.islice(ordinary, IMAGES_AT_ONCE))


def _some_of_each_class(split: Split, classes: int) -> list[list[str]]:
    by_class = []
    for label in np.argsort(split.counts(classes), kind="stable")[:MOST_CLASSES]:
        positions = np.random.default_rng(0).permutation(np.flatnonzero(split.has_class(label)))
        by_class.append([split.names[position] for position in positions[:IMAGES_OF_EACH_CLASS]])
    return by_class


def _fit(
    source: ImageSource,
    sample: list[str],
    by_class: list[list[str]],
    workers: int,
    reporter: Reporter,
    stated: Window | None = None,
    earlier: Window | None = None,
) -> Windowing:
    names = sorted(set(sample).union(*by_class))
    deep_images, ordinary = _measure(source, names, workers, reporter)
    if not deep_images:
        return EIGHT_BITS
    window = stated
    if window is None:
        window = _covering({image.name: image.values for image in deep_images}, by_class)
        _check_types(deep_images, window)
        _check_bit_depths(deep_images, reporter)
        spots = _covering({image.name: image.spots for image in deep_images}, by_class)
        window = _widened(window, spots)
        if earlier and _can_stand_for(earlier, window):
            window = earlier
        elif ordinary:
            window = _like_8_bits(window, deep_images[0].depth)

    depths: list[Depth] = sorted({image.depth for image in deep_images})
    note = f"The images are deep. Their window is {windows.describe(window)}, from black to white."
    if earlier and window != earlier:
        note += f" That of the starting model was {windows.describe(earlier)}."
    if ordinary:
        depths.insert(0, "8-bit")
        note += f" Those of 8 bits, such as {ordinary[0]}, are used as they are."
    reporter.note(note)
    return Windowing(depths=tuple(depths), window=window)


def _measure(
    source: ImageSource, names: list[str], workers: int, reporter: Reporter
) -> tuple[list[_DeepImage], list[str]]:
    """Return the deep images among `names`, and the names of the readable 8-bit ones."""

    def measure(position: int) -> _DeepImage | str | None:
        name = names[position]
        try:
            image = source.read(name, short_side=1)
        except UnreadableImage:  # the check reports it
            return None
        if not isinstance(image, RawImage) or not image.needs_window:
            return name
        brightness = image.brightness
        values = windows.value_range(brightness)
        if values is None:
            return None
        spots, extent = _with_spots(brightness, values), windows.up_to_peak(brightness, values)
        return _DeepImage(name, image.depth, values, spots, extent)

    outcomes: list[_DeepImage | str | None] = []
    for batch in map_batches(measure, chunks(len(names), IMAGES_AT_ONCE), workers, ahead=1):
        outcomes += batch
        reporter.advance("fitting the window", len(outcomes), len(names))
    deep_images = [outcome for outcome in outcomes if isinstance(outcome, _DeepImage)]
    return deep_images, [outcome for outcome in outcomes if isinstance(outcome, str)]


def _with_spots(values: np.ndarray, bulk: Window) -> Window:
    """Return `bulk`, widened to whatever values fill a block of pixels.

    A hot bearing or a lesion may be a thousandth of the image, and be all that tells its class. A
    faulty pixel or column fills no block.
    """
    rows, columns = (side // BLOCK_SIDE for side in values.shape[:2])
    cropped = values[: rows * BLOCK_SIDE, : columns * BLOCK_SIDE]
    if not cropped.size:
        return bulk
    blocks = cropped.reshape(rows, BLOCK_SIDE, columns, BLOCK_SIDE, -1)
    lows, highs = blocks.min(1).min(2), blocks.max(1).max(2)  # (rows, columns, channels)
    stand_ins = _stand_ins(lows, highs, bulk)
    is_measured = np.isfinite(lows) & np.isfinite(highs)
    is_measured &= ~np.isin(lows, stand_ins) & ~np.isin(highs, stand_ins)
    if not is_measured.any():
        return bulk
    coldest, hottest = float(highs[is_measured].min()), float(lows[is_measured].max())
    return min(bulk[0], coldest), max(bulk[1], hottest)


def _stand_ins(lows: np.ndarray, highs: np.ndarray, bulk: Window) -> np.ndarray:
    """Return the values that mean no data: those of even blocks at the edge, or very far out."""
    is_at_edge = np.ones(lows.shape, bool)
    is_at_edge[1:-1, 1:-1] = False
    reach = FAR * (bulk[1] - bulk[0])
    is_far = (lows < bulk[0] - reach) | (lows > bulk[1] + reach)
    return np.unique(lows[(lows == highs) & (is_at_edge | is_far)])


def _widened(window: Window, spots: Window) -> Window:
    """Return `window` with room for the spots, but not so much that the rest loses its contrast."""
    low, high = window
    reach = MOST_ROOM_FOR_SPOTS * (high - low)
    return float(np.clip(spots[0], low - reach, low)), float(np.clip(spots[1], high, high + reach))


def _covering(ranges: dict[str, Window], by_class: list[list[str]]) -> Window:
    """Return the window that holds every image but the outliers, and each class's typical one."""
    # Blank frames say nothing of the scale, however many there are.
    with_contrast = [(low, high) for low, high in ranges.values() if high > low]
    lows, highs = np.sort(with_contrast or list(ranges.values()), axis=0).T
    trimmed = min(math.ceil(TRIMMED * len(lows)), (len(lows) - 1) // 2)
    low, high = lows[trimmed], highs[-1 - trimmed]
    for names in by_class:
        of_class = [ranges[name] for name in names if name in ranges]
        if len(of_class) >= FEWEST_OF_A_CLASS:
            typical_low, typical_high = np.median(of_class, axis=0)
            low, high = min(low, typical_low), max(high, typical_high)
    reach = REACH * (high - low)
    low = float(lows[lows >= low - reach].min(initial=low))
    high = float(highs[highs <= high + reach].max(initial=high))
    return (low, high) if high > low else (low, low + max(1, abs(low)))


def _can_stand_for(window: Window, fitted: Window) -> bool:
    """Return whether `window` clips little of `fitted`, and gives it a quarter of its levels."""
    overlap = min(window[1], fitted[1]) - max(window[0], fitted[0])
    holds_most = overlap >= (1 - TRIMMED) * (fitted[1] - fitted[0])
    return holds_most and overlap >= (window[1] - window[0]) / 4


def _like_8_bits(window: Window, depth: Depth) -> Window:
    """Return the whole range of a camera, if `window` is much of it, as 8-bit images have that."""
    low, high = window
    for maximum in FLOAT_MAXIMA if depth == "float" else CAMERA_MAXIMA:
        if low >= 0 and high <= maximum and high - low >= maximum / 2:
            return 0, maximum
    return window


# Images on two scales


def count_just_over(maximum: int, extents: Iterable[Window]) -> int:
    """Return how many images go a little beyond a camera's maximum, as its own never could."""
    return sum(maximum < peak < JUST_OVER * maximum for _, peak in extents)


def _check_bit_depths(images: list[_DeepImage], reporter: Reporter) -> None:
    """Stop if some images pile up at a camera's maximum, and others go far beyond it.

    Exposures can vary as much, but they cross that value as they do any other. Where none comes
    near it, a darker scene cannot be told from fewer bits.
    """
    extents = [image.extent for image in images]
    for maximum in CAMERA_MAXIMA:
        within = [image for image in images if image.extent[1] <= maximum]
        beyond = [image for image in images if image.extent[1] > NEXT_CAMERA * maximum]
        if not _are_many(within, images) or len(beyond) < FEWEST_OF_A_CLASS:
            continue
        just_over = count_just_over(maximum, extents)
        filling = [image for image in within if windows.filled_maximum(image.extent) == maximum]
        clipped = [image for image in within if image.extent[1] == maximum]
        if len(filling) >= FEWEST_OF_A_CLASS + just_over:
            raise _two_scales(filling[0], beyond[0], len(within), len(images))
        if len(clipped) >= FEWEST_OF_A_CLASS + CLIPPED_BY_CHANCE * just_over:
            raise _two_scales(clipped[0], beyond[0], len(within), len(images))
        if not just_over:
            reporter.note(
                f"Of {counted(len(images), 'image')} that were measured, {len(within):,} stay "
                f"within {maximum.bit_length()} bits, such as {within[0].name}, and others go far "
                f"beyond, such as {beyond[0].name}. They are taken to be darker. If their camera "
                "has fewer bits, convert them all to one scale."
            )
            return


def _check_types(images: list[_DeepImage], window: Window) -> None:
    """Stop if many images are lost in the window, and those are floats or integers alone."""
    lost = [image for image in images if windows.misses(image.values, window)]
    others = [image for image in images if not windows.misses(image.values, window)]
    is_other_type = {image.depth for image in lost}.isdisjoint(image.depth for image in others)
    if _are_many(lost, images) and others and is_other_type:
        raise _two_scales(lost[0], others[0], len(lost), len(images))


def _are_many(some: list[_DeepImage], images: list[_DeepImage]) -> bool:
    return len(some) >= max(FEWEST_OF_A_CLASS, MIXED_FRACTION * len(images))


def _two_scales(odd: _DeepImage, other: _DeepImage, count: int, total: int) -> ResnetkitError:
    return ResnetkitError(
        f"The images are on two scales, which no window suits. {odd.name} has values from "
        f"{windows.describe(odd.values)}, and {other.name} from {windows.describe(other.values)}. "
        f"Of {counted(total, 'image')} that were measured, {count:,} are like the first. Convert "
        "them all to one scale. If they are on one, train with --set deep_window=LOW,HIGH."
    )
