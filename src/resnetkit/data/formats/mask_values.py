"""What the pixels of a set of class masks stand for.

A pixel's *value* is a class number, a grey level or a colour. A colour is COLOUR plus its red,
green and blue as three bytes, unless it is grey: then it is its level. A `MaskSurvey` counts the
values of one file, and `legend` decides from all the surveys which values are classes.

A value is *thin* if few of its pixels start a 2 x 2 block of it. Anti-aliasing, resizing and JPEG
leave thin values along edges. But a crack is thin too, so such a value is a stray only if it could
be a blend of two classes, in masks that are *smoothed*, or is a mere speck. A mask is smoothed if
its edges mostly pass through a third value.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from resnetkit.core.errors import UnreadableImage
from resnetkit.data import decode, regions
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.regions import IGNORED

COLOUR = 1 << 24
WHITE = 255
VOC_VOID = COLOUR + 0xE0E0C0  # the colour of VOC's band around each object
MOST_COUNTED = 1024  # values of one file, the commonest first
THIN = 0.1  # the fraction of a value's pixels that must start a block, for it to be solid
THIN_IF_SMOOTHED = 0.5  # likewise. There, the blends along a straight edge start blocks too.
SMOOTHED = 0.15  # the fraction of a mask's runs that must be a step between two other values
SMALL_NUMBER = 16  # a mask with such values holds class numbers, which the eye cannot tell apart
NEAR = 24  # levels: as far as compression moves a value inside a region
SPECK = 8  # pixels in a mask
LEAST_THIN_CLASS = 0.01  # of all the pixels that have thin values


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR + (red << 16) + (green << 8) + blue


def value_text(value: int) -> str:
    """Return a value as the name of its class: `3`, `255` or `#ff8000`."""
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


# One file


def _opened(path: Path) -> Image.Image:
    try:
        return decode.raw(path)
    except UnreadableImage as error:
        raise UnusableLabels(f"the mask cannot be read ({error.reason})") from None


def _values(mask: Image.Image, by_colour: bool) -> np.ndarray:
    """Return (H, W). A palette's pixels give their indices, or with `by_colour` their colours."""
    if mask.mode == "1":
        mask = mask.convert("L")
    if len(mask.getbands()) == 1 and not (mask.mode == "P" and by_colour):
        pixels = np.asarray(mask)
        if mask.mode in ("I", "F") and not np.array_equal(pixels, pixels.clip(0, 65535) // 1):
            raise UnusableLabels("the mask has values other than whole numbers from 0 to 65,535")
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.int32)

    red, green, blue = map(np.asarray, mask.convert("RGB").split())
    is_grey = (red == green) & (green == blue)
    values = red
    if not is_grey.all():
        colours = COLOUR + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue
        values = np.where(is_grey, red, colours)
    alpha = np.asarray(mask.getchannel("A")) if "A" in mask.getbands() else None
    if alpha is None or alpha.min() == WHITE:
        return values
    is_painted = alpha > _faintest_paint(alpha) // 2
    if not values[is_painted].any():  # black strokes on a clear ground
        return is_painted * np.uint8(WHITE)
    return values * is_painted


def _faintest_paint(alpha: np.ndarray) -> int:
    """Return the lowest opacity that fills a region, as a translucent brush does."""
    survey = MaskSurvey.of(alpha)
    opacities = [level for level in survey.areas if not survey.is_thin(level, THIN_IF_SMOOTHED)]
    return min(filter(None, opacities), default=int(alpha.max()))


def _is_smoothed(pixels: np.ndarray) -> bool:
    steps = run_count = 0
    for lines in (pixels[::4], pixels.T[::4]):
        values, lengths = regions.runs(lines)
        steps += int(np.count_nonzero((lengths[1:-1] == 1) & (values[:-2] != values[2:])))
        run_count += len(values)
    return steps > SMOOTHED * run_count


def _areas(pixels: np.ndarray) -> Counter[int]:
    run_values, lengths = regions.runs(pixels)
    values, positions = np.unique(run_values, return_inverse=True)
    areas = np.bincount(positions, lengths).astype(np.int64)
    commonest = np.argsort(-areas, kind="stable")[:MOST_COUNTED]
    return Counter(dict(zip(values[commonest].tolist(), areas[commonest].tolist(), strict=True)))


@dataclass(frozen=True)
class MaskSurvey:
    """How many pixels of a mask have each value."""

    areas: Counter[int]
    solid_areas: Counter[int]  # of the pixels that start a 2 x 2 block of their value
    pixel_count: int
    is_smoothed: bool = False
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each index in use
    is_lossy: bool = False
    text: Mapping[str | tuple[int, int], object] = field(default_factory=dict)  # its metadata

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        corner = pixels[:-1, :-1]
        is_solid = corner == pixels[1:, :-1]
        is_solid &= (corner == pixels[:-1, 1:]) & (corner == pixels[1:, 1:])
        return cls(_areas(pixels), _areas(corner[is_solid]), pixels.size, _is_smoothed(pixels))

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Survey a file, or raise `UnusableLabels`."""
        mask = _opened(path)
        survey = cls.of(_values(mask, by_colour=False))
        palette = {}
        if mask.mode == "P":
            levels = mask.getpalette() or []
            levels += [0] * (3 * 256 - len(levels))
            palette = {at: colour_value(*levels[3 * at : 3 * at + 3]) for at in survey.areas}
        text = {key: entry for key, entry in mask.info.items() if isinstance(entry, str)}
        return replace(survey, palette=palette, is_lossy=mask.format == "JPEG", text=text)

    @property
    def is_flat(self) -> bool:
        """Whether it is mostly patches of one value, unlike a photo."""
        return 2 * self.solid_areas.total() > self.pixel_count

    def is_thin(self, value: int, least_solid: float = THIN) -> bool:
        return self.solid_areas[value] < least_solid * self.areas[value]

    def in_colours(self) -> Self:
        """Return the survey with a palette's colours in place of its indices."""
        areas: Counter[int] = Counter()
        solid_areas: Counter[int] = Counter()
        for value, area in self.areas.items():
            areas[self.palette.get(value, value)] += area
            solid_areas[self.palette.get(value, value)] += self.solid_areas[value]
        return replace(self, areas=areas, solid_areas=solid_areas, palette={})


# All the files


class MaskValues:
    """The values of a set of masks, and which of them could be classes.

    `listed` has the values that a list of classes names, if it is one that gives them.
    """

    def __init__(self, surveys: Sequence[MaskSurvey], listed: Sequence[int] = ()) -> None:
        self.by_colour = _needs_colours(surveys, listed)
        if self.by_colour:
            surveys = [survey.in_colours() for survey in surveys]
        self.surveys = surveys
        self.mask_counts: Counter[int] = Counter()  # how many masks have each value
        self.all = MaskSurvey(Counter(), Counter(), 0)
        self._smoothed_areas: Counter[int] = Counter()
        for survey in surveys:
            self.all.areas.update(survey.areas)
            self.all.solid_areas.update(survey.solid_areas)
            self.mask_counts.update(survey.areas.keys())
            if survey.is_smoothed or survey.is_lossy:
                self._smoothed_areas.update(survey.areas)
        self.is_lossy = any(survey.is_lossy for survey in surveys)
        self.has_indices = any(survey.palette for survey in surveys)

        self.are_numbers = self._are_numbers()
        if self.are_numbers:
            self.distinct = sorted(self.all.areas)
        else:
            self.distinct = sorted(self._as_listed(self._levels(listed), listed))

    def value_sets(self) -> list[set[int]]:
        """Return the `distinct` values of each mask."""
        distinct = set(self.distinct)
        return [distinct.intersection(survey.areas) for survey in self.surveys]

    def _are_numbers(self) -> bool:
        """Return whether the values are class numbers, and not grey levels or colours."""
        areas = self.all.areas
        if self.is_lossy or max(areas) >= COLOUR or areas.keys() <= {0, WHITE}:
            return False
        if self.has_indices:
            return not self._has_soft_edges()
        small = [value for value in areas if 0 < value < SMALL_NUMBER]
        if not small:
            return max(areas) > WHITE
        if max(areas) < WHITE - NEAR:
            return max(areas) < 2 * SMALL_NUMBER or not self._has_soft_edges()
        # Beside 255, small values are class numbers or the noise around a white object.
        is_noise = all(map(self.all.is_thin, small))
        is_noise &= sum(areas[value] for value in small) < areas[WHITE]
        return not (is_noise or self._has_soft_edges())

    def _has_soft_edges(self) -> bool:
        thin_count = sum(map(self.all.is_thin, self.all.areas))
        return thin_count > max(NEAR, len(self.all.areas) / 3)

    def _is_smoothed(self, value: int) -> bool:
        """Return whether a value lies mostly in masks that are smoothed or compressed."""
        return 2 * self._smoothed_areas[value] > self.all.areas[value]

    def _levels(self, listed: Sequence[int]) -> list[int]:
        """Return the grey levels or colours that were meant, without the strays around them."""
        levels: list[int] = []
        thin = []
        for value, _ in self.all.areas.most_common(MOST_COUNTED):
            is_smoothed = self._is_smoothed(value)
            if levels and self.all.is_thin(value, THIN_IF_SMOOTHED if is_smoothed else THIN):
                thin.append(value)
            elif not (is_smoothed and _is_near(value, levels)):
                levels.append(value)
        return self._with_thin_classes(levels, thin, listed)

    def _with_thin_classes(
        self, solid_levels: list[int], thin: list[int], listed: Sequence[int]
    ) -> list[int]:
        areas, levels = self.all.areas, list(solid_levels)
        least_area = LEAST_THIN_CLASS * sum(areas[value] for value in thin)
        # A thin class goes before its blends, which are nearer to the commonest value.
        for position in np.argsort(-_distances(thin, levels[:1])[:, 0], kind="stable"):
            value = thin[position]
            is_speck = areas[value] < max(least_area, SPECK * self.mask_counts[value])
            is_only_foreground = len(levels) == 1  # then nothing else could have left it
            is_stray = _is_blend if self._is_smoothed(value) else _is_near
            if (is_only_foreground or not is_speck) and not is_stray(value, levels):
                is_dimmed = levels == [0] and self._is_smoothed(value)
                levels.append(_undimmed(value, listed) if is_dimmed else value)
        return levels

    def _as_listed(self, levels: list[int], listed: Sequence[int]) -> set[int]:
        """Return the levels as a list gives them, and any other listed value that masks have."""
        if not listed:
            return set(levels)
        distinct = set()
        for level, distances in zip(levels, _distances(levels, listed), strict=True):
            has_moved = self._is_smoothed(level) and distances.min() <= NEAR
            distinct.add(listed[distances.argmin()] if has_moved else level)
        for value in self.all.areas.keys() & listed:
            if not (self._is_smoothed(value) and _is_near(value, levels)):
                distinct.add(value)
        return distinct


def _needs_colours(surveys: Sequence[MaskSurvey], listed: Sequence[int]) -> bool:
    """Return whether palettes are to be read by their colours, and not by their indices."""
    entries = set(itertools.chain.from_iterable(survey.palette.items() for survey in surveys))
    colours = {colour for _, colour in entries}
    if len(dict(entries)) < len(entries):  # each file has its own order, as after optimising
        return True
    if len(colours) < len(entries):  # the colours do not tell the indices apart
        return False
    if colours == {0, WHITE}:  # as a GIF stores a mask in black and white
        return True
    unindexed = [max(survey.areas) for survey in surveys if not survey.palette]
    is_grey = max(colours, default=0) < COLOUR
    is_listed_in_colour = max(listed, default=0) >= COLOUR and colours <= {*listed, VOC_VOID}
    return is_listed_in_colour or max(unindexed, default=0) >= (WHITE if is_grey else COLOUR)


def _as_rgb(values: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return float (n, 3)."""
    column = np.asarray(values, np.int64).reshape(-1, 1)
    return np.where(column >= COLOUR, column >> [16, 8, 0] & 255, column).astype(np.float32)


def _distances(values: Sequence[int] | np.ndarray, levels: Sequence[int]) -> np.ndarray:
    """Return (values, levels): the largest difference between their channels."""
    colours = _as_rgb(values)
    return np.column_stack([np.abs(colours - level).max(1) for level in _as_rgb(levels)])


def _undimmed(peak: int, listed: Sequence[int]) -> int:
    """Return the grey level of a thin line on black, which smoothing has dimmed to `peak`."""
    brighter = [value for value in listed if peak - NEAR <= value <= WHITE]
    if brighter and peak > NEAR:
        return min(brighter)
    return WHITE if WHITE // 2 + NEAR < peak < WHITE else peak


def _is_near(value: int, levels: Sequence[int]) -> bool:
    return bool(levels) and bool(_distances([value], levels).min() <= NEAR)


def _is_blend(value: int, levels: Sequence[int]) -> bool:
    """Return whether a value is near one of the levels, or near the line between two of them."""
    starts = _as_rgb(levels)[:, None]
    spans, offsets = _as_rgb(levels) - starts, _as_rgb([value]) - starts
    along = (spans * offsets).sum(2) / np.maximum(1, np.square(spans).sum(2))
    gaps = offsets - along.clip(0, 1)[..., None] * spans
    return bool(np.abs(gaps).max(2).min() <= NEAR)


@dataclass(frozen=True)
class Legend:
    """The label of each value that is a class or is IGNORED. Any other value is a stray."""

    labels: dict[int, int]
    by_colour: bool
    are_numbers: bool

    def class_map(self, path: Path) -> np.ndarray:
        """Return a file's labels, or raise `UnusableLabels`."""
        pixels = _values(_opened(path), self.by_colour)
        run_values, lengths = regions.runs(pixels)
        values, positions = np.unique(run_values, return_inverse=True)
        return np.repeat(self._labels_of(values)[positions], lengths).reshape(pixels.shape)

    def _labels_of(self, values: np.ndarray) -> np.ndarray:
        """Give a stray the nearest class. Among more than two, a blend may look like a third."""
        if self.are_numbers:
            return np.array([self.labels.get(value, IGNORED) for value in values], np.uint8)
        distances = _distances(values, list(self.labels))
        labels = np.array(list(self.labels.values()), np.uint8)[distances.argmin(1)]
        if len(self.labels) > 2:
            labels[distances.min(1) > NEAR] = IGNORED
        return labels
