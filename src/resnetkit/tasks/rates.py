"""Rates, such as a recall, and how far a small sample pins them down. This is NumPy alone.

`groups` gives each observation the number of its group. Those of one group are not independent.
"""

import math

import numpy as np

Z_95 = 1.959964  # the standard normal's 97.5th percentile
Interval = tuple[float, float]


def ratio(part: float, whole: float) -> float | None:
    """Return `part` / `whole`, or None if `whole` is zero."""
    return float(part / whole) if whole else None


def wilson(hits: float, count: float) -> Interval:
    """Return Wilson's 95% interval of a proportion, which holds for few images and near 100%."""
    z = Z_95
    centre = hits + z * z / 2
    spread = z * math.sqrt(hits * (count - hits) / count + z * z / 4)
    return max(0, (centre - spread) / (count + z * z)), min(1, (centre + spread) / (count + z * z))


def effective_sample_size(groups: np.ndarray) -> float:
    """Return how many independent answers the observations are worth.

    This is Kish's formula, for groups whose members are all right or all wrong together. It gives
    the number of groups if they are of one size, and less if they are not.
    """
    if not len(groups):
        return 0
    return len(groups) ** 2 / float(np.square(np.bincount(groups)).sum())


def proportion_interval(proportion: float | None, groups: np.ndarray) -> Interval | None:
    """Return the 95% interval of a proportion of these observations, if there are any."""
    if proportion is None:
        return None
    size = effective_sample_size(groups)
    return wilson(proportion * size, size)


def mean_count_interval(counts: np.ndarray, groups: np.ndarray) -> Interval:
    """Return the 95% interval of the mean of counts, such as each image's false alarms.

    It is Poisson's score interval, widened as far as the groups' totals vary more than Poisson's.
    """
    totals, sizes = np.bincount(groups, counts), np.bincount(groups)
    total, group_count = totals.sum(), np.count_nonzero(sizes)
    dispersion = 1.0
    if total and group_count > 1:
        variance = np.square(totals - sizes * counts.mean()).sum() * group_count / (group_count - 1)
        dispersion = max(1, variance / total)
    events = total / dispersion
    centre, spread = events + Z_95**2 / 2, Z_95 * math.sqrt(events + Z_95**2 / 4)
    scale = dispersion / len(counts)
    return float(max(0, centre - spread) * scale), float((centre + spread) * scale)
