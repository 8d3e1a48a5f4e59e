"""The labels of an image that has a class for each pixel.

A *class map* is uint8 (height, width), with each pixel's label, or IGNORED. A *region* is all the
pixels of one class in one image.
"""

import re
import zlib
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from resnetkit.data.objects import Objects

IGNORED = 255  # such a pixel is neither trained on nor scored
MAX_CLASSES = 255
BACKGROUND = "background"  # the class of the pixels outside every polygon
BACKGROUND_NAME = re.compile(r"_*(background|bg|unlabell?ed|void|0)_*", re.IGNORECASE)
UNNAMED = re.compile(r"\d+|#[0-9a-f]{6}")  # a class that has only its value in the masks for a name


@dataclass(frozen=True, kw_only=True)
class Regions(Objects):
    """An image's n regions. Each counts as one object, with the box around it."""

    compressed: bytes = field(repr=False)  # the class map as it was read, by zlib
    values: np.ndarray  # (n,): what each region has in that map
    areas: np.ndarray  # (n,), in pixels
    widths: np.ndarray  # (n,): the mean thickness, as twice the area over the length of the edge

    @classmethod
    def of(cls, class_map: np.ndarray) -> Self:
        """Return the regions of an upright class map, in the order of their labels."""
        values = np.flatnonzero(areas(class_map, MAX_CLASSES))
        boxes, region_areas, widths = [], [], []
        for value in values.tolist():
            inside = class_map == value
            rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
            boxes.append((columns[0], rows[0], columns[-1] + 1, rows[-1] + 1))
            edge = np.count_nonzero(np.diff(inside, axis=0)) + np.count_nonzero(np.diff(inside))
            region_areas.append(np.count_nonzero(inside))
            widths.append(2 * region_areas[-1] / max(1, int(edge)))
        height, width = class_map.shape
        return cls(
            size=(width, height),
            boxes=np.array(boxes, np.float32).reshape(-1, 4),
            labels=values,
            difficult=np.zeros(len(values), bool),
            crowd=np.zeros(len(values), bool),
            outlines=(None,) * len(values),
            frame=(width, height),
            compressed=zlib.compress(class_map.tobytes(), level=1),
            values=values,
            areas=np.array(region_areas, np.int64),
            widths=np.array(widths),
        )

    def class_map(self) -> np.ndarray:
        """Return the map of `labels`. The pixels of a region that was dropped are IGNORED."""
        table = np.full(256, IGNORED, np.uint8)
        table[self.values] = self.labels
        pixels = zlib.decompress(self.compressed).translate(table.tobytes())
        return np.frombuffer(pixels, np.uint8).reshape(self.size[::-1])

    def points(self, count: int) -> dict[int, np.ndarray]:
        """Return evenly spread pixels (count, 2) of each label, as fractions of the sides."""
        run_labels, lengths = runs(self.class_map())
        run_ends = lengths.cumsum()
        points = {}
        for label, area in zip(self.labels.tolist(), self.areas.tolist(), strict=True):
            ranks = (2 * np.arange(count) + 1) * area // (2 * count)  # among the label's pixels
            ranks_at_ends = (lengths * (run_labels == label)).cumsum()
            run = np.searchsorted(ranks_at_ends, ranks, "right")
            rows, columns = np.divmod(run_ends[run] - ranks_at_ends[run] + ranks, self.size[0])
            points[label] = (np.column_stack([columns, rows]) + 0.5) / self.size
        return points

    def relabelled(self, positions: np.ndarray) -> Self:
        keep = positions[self.labels] >= 0
        return replace(
            super().relabelled(positions),
            values=self.values[keep],
            areas=self.areas[keep],
            widths=self.widths[keep],
        )

    def content(self) -> bytes:
        # zlib's bytes differ between its builds. Its last four are a checksum of the pixels.
        return super().content() + self.areas.tobytes() + self.compressed[-4:]


def runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal pixels, going row by row.

    Masks have few runs, so working on those is much quicker than on the pixels.
    """
    flat = pixels.ravel()
    starts_run = np.ones(len(flat), bool)
    starts_run[1:] = flat[1:] != flat[:-1]
    starts = np.flatnonzero(starts_run)
    return flat[starts], np.diff(starts, append=len(flat))


def areas(class_map: np.ndarray, classes: int) -> np.ndarray:
    """Return how many pixels have each label under `classes`."""
    labels, lengths = runs(class_map)
    return np.bincount(labels, lengths, minlength=classes)[:classes].astype(np.int64)
