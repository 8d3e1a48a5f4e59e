"""Whether the difference between two models' scores on the same images could be chance.

The difference is written as a sum with one part for each independent group of images. If the models are equally good,
each part is as likely to have had the other sign. With one label an image and no groups, this is McNemar's exact test.
"""

from collections.abc import Callable

import numpy as np

LEVEL = 0.05
DRAWS, DRAWS_AT_ONCE = 100_000, 10_000  # enough to give a p-value near LEVEL to about 0.001
BLOCKS = (
    20  # for a score that is no mean over images, and so has to be computed again for each part
)


def parts_of_mean(image_scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups, image_scores) / len(groups)


def block_count(groups: np.ndarray) -> int:
    return min(BLOCKS, int(groups.max()) + 1)


def parts_by_jackknife(score: Callable[[np.ndarray], float], groups: np.ndarray) -> np.ndarray:
    """For a score such as mAP: each block's part is told by how `score`, of a mask of images, changes without it."""
    count = block_count(groups)
    blocks = np.random.default_rng(0).permutation(int(groups.max()) + 1)[groups] % count
    whole = score(blocks >= 0)
    without = np.array([score(blocks != block) for block in range(count)])
    return (whole + (count - 1) * (without.mean() - without)) / count


def p_value(differences: np.ndarray) -> float:
    """Two-sided: the share of random signs under which the sum of `differences` is at least as far from 0."""
    sizes, counts = np.unique(np.abs(differences).round(12), return_counts=True)
    least, generator, reached = (
        abs(differences.sum()) - 1e-12 * (1 + len(differences)),
        np.random.default_rng(0),
        0,
    )
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        positive = generator.binomial(counts, 0.5, (DRAWS_AT_ONCE, len(counts)))
        reached += int((np.abs((2 * positive - counts) @ sizes) >= least).sum())
    return (reached + 1) / (DRAWS + 1)
