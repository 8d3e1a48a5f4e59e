"""Signs that a folder's PNGs are not instance masks, in which each value is one object."""

from collections import Counter
from pathlib import Path

import numpy as np

from resnetkit.data import masks
from resnetkit.data.objects import UnusableLabels

SAMPLE = 40  # PNGs
SIDE = 128  # pixels, to which a mask is reduced before its regions are counted
THIN = 0.1  # a value is a mere line if a smaller share of its pixels than this start a 2 x 2 block of it
LARGE_PIECE = 0.2  # of the largest piece with the same value
MOST_IN_PIECES = (
    0.3  # of the objects. Some real objects are cut in two by what stands in front of them.
)


def refuse_soft_edges(values: np.ndarray) -> None:
    """Anti-aliasing, resizing and JPEG leave many values along each edge, and each would become an object."""
    corner = values[:-1, :-1]
    solid = (
        (corner == values[1:, :-1])
        & (corner == values[:-1, 1:])
        & (corner == values[1:, 1:])
        & (corner > 0)
    )
    present, areas = np.unique(values[values > 0], return_counts=True)
    solid_areas = dict(zip(*np.unique(corner[solid], return_counts=True), strict=True))
    thin = sum(
        solid_areas.get(value, 0) < THIN * area for value, area in zip(present, areas, strict=True)
    )
    if thin >= max(2, len(present) / 2):
        raise UnusableLabels(
            f"it looks anti-aliased or resized: {thin} of its {len(present)} values lie only along edges. "
            "Save masks with one value for each object, and no smoothing"
        )


def sign_of_classes(files: list[Path], has_class_list: bool) -> str | None:
    """Why these look like semantic masks, in which a value is a class; or None if they do not."""
    sample = []
    for file in files[:: len(files) // SAMPLE + 1]:
        values = masks.values(file)
        step = max(values.shape) // SIDE + 1
        sample.append((frozenset(np.unique(values).tolist()), _pieces(values[::step, ::step])))
    if not sample:
        return None
    pieces = [count for _, counts in sample for count in counts]
    if sum(count > 1 for count in pieces) > MOST_IN_PIECES * len(pieces):
        return "one value often covers several separate regions"
    if all(0 not in present for present, _ in sample):
        return "they have no background"
    # Objects are numbered in one order in every image, so all masks with as many objects have the same values.
    sets = [present - {0} for present, _ in sample]
    uses = Counter(value for own in sets for value in own)
    with_gaps = sum(own != {value for value, _ in uses.most_common(len(own))} for own in sets)
    if uses.total() >= 2 * len(uses) and with_gaps > len(sets) / 5:
        return "the same few values recur, and masks skip some of them"
    if has_class_list and len(uses) > 1:
        return "a list of classes lies beside them"
    return None


def _pieces(values: np.ndarray) -> list[int]:
    """For each value, the number of large connected regions that have it. Runs along the rows are joined up."""
    starts = np.ones(values.shape, bool)
    starts[:, 1:] = values[:, 1:] != values[:, :-1]
    runs = np.cumsum(starts).reshape(values.shape) - 1
    parent = list(range(int(runs.max()) + 1))

    def region(run: int) -> int:
        while parent[run] != run:
            parent[run] = parent[parent[run]]
            run = parent[run]
        return run

    touching = (values[1:] == values[:-1]) & (values[1:] > 0)
    for upper, lower in set(
        zip(runs[:-1][touching].tolist(), runs[1:][touching].tolist(), strict=True)
    ):
        parent[region(upper)] = region(lower)
    areas: dict[int, Counter[int]] = {}
    for run, (value, length) in enumerate(
        zip(values[starts].tolist(), np.bincount(runs.ravel()), strict=True)
    ):
        if value > 0:
            areas.setdefault(value, Counter())[region(run)] += length
    return [
        sum(area >= LARGE_PIECE * max(own.values()) for area in own.values())
        for own in areas.values()
    ]
