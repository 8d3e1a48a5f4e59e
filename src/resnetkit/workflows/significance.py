"""Whether the difference between two models' scores on the same images could be chance.

The difference is written as a sum with one part for each independent group of images. If the
models are equally good, each part is as likely to have had the other sign. With one label an image
and no groups, this is McNemar's exact test.
"""

from collections.abc import Callable

import numpy as np

LEVEL = 0.05
DRAWS = 100_000  # enough to give a p-value near LEVEL to about 0.001
DRAWS_AT_ONCE = 10_000
BLOCKS = 20  # the parts of a score that is no mean over images, and is computed again for each


def parts_of_mean(image_scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each group's part of the mean of `image_scores`. `groups` has a number an image."""
    return np.bincount(groups, image_scores) / len(groups)


def block_count(groups: np.ndarray) -> int:
    """Return how many parts `parts_by_jackknife` gives."""
    return min(BLOCKS, int(groups.max()) + 1)


def parts_by_jackknife(score: Callable[[np.ndarray], float], groups: np.ndarray) -> np.ndarray:
    """Return the parts of a score such as mAP, by how it changes without each block of groups.

    `score` takes a mask of the images to count.
    """
    count = block_count(groups)
    shuffled_groups = np.random.default_rng(0).permutation(int(groups.max()) + 1)
    blocks = shuffled_groups[groups] % count
    whole = score(np.ones(len(groups), bool))
    without = np.array([score(blocks != block) for block in range(count)])
    return (whole + (count - 1) * (without.mean() - without)) / count


def p_value(differences: np.ndarray) -> float:
    """Return the two-sided chance that random signs put the sum of `differences` as far from 0."""
    # Among parts of one size, only the number of positive signs matters, which is binomial.
    sizes, counts = np.unique(np.abs(differences).round(12), return_counts=True)
    rounding = 1e-12 * (1 + len(differences))
    observed = abs(differences.sum()) - rounding
    generator = np.random.default_rng(0)
    as_extreme = 0
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        positive = generator.binomial(counts, 0.5, (DRAWS_AT_ONCE, len(counts)))
        sums = (2 * positive - counts) @ sizes
        as_extreme += int((np.abs(sums) >= observed).sum())
    return (as_extreme + 1) / (DRAWS + 1)
