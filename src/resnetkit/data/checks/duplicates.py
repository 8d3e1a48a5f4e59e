"""Finds copies of one picture, including resized and recompressed ones, in time linear in their number.

Tiny thumbnails, called signatures, propose pairs. Each pair is then confirmed on the images themselves, because two
scenes from a fixed camera can differ only in an object that is too small to show in a thumbnail.
"""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from resnetkit.data.workers import map_batches

SIDE = 16
SIGNATURE_BYTES = 3 * SIDE * SIDE
TABLES, BITS, NEIGHBOURS = 6, 20, 3
# Signatures of copies differ by under this share of their contrast on average, and nowhere by over this many levels.
RELATIVE_DIFFERENCE, LARGEST_DIFFERENCE = 0.03, 12
CHUNK = 8192
# An image is compared no further once this many of its closest pairs have failed, which keeps the time linear when
# every image resembles every other. A few suspects share a larger allowance.
FAILURES_EACH, FAILURES_IN_ALL = 2, 400
PAIRS_AT_ONCE = 16


def signature(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()


def group(
    signatures: np.ndarray, confirm: Callable[[int, int], bool], workers: int = 0
) -> np.ndarray:
    """For each image, the position of the first of its copies. `confirm` compares two images in detail."""
    first = np.arange(len(signatures))
    pairs = _similar_pairs(signatures)
    allowance = np.full(
        len(signatures), max(FAILURES_EACH, FAILURES_IN_ALL // max(1, len(np.unique(pairs))))
    )

    def root(index: int) -> int:
        while first[index] != index:
            first[index] = first[first[index]]
            index = first[index]
        return index

    def undecided() -> Iterator[list[tuple[int, int]]]:
        """Batches in which no image appears twice, so that the outcome is that of taking the pairs one by one."""
        batch: list[tuple[int, int]] = []
        for one, other in pairs:
            if len(batch) == PAIRS_AT_ONCE or any(one in pair or other in pair for pair in batch):
                yield batch
                batch = []
            if allowance[one] and allowance[other] and root(one) != root(other):
                batch.append((int(one), int(other)))
        yield batch

    for outcomes in map_batches(lambda pair: (pair, confirm(*pair)), undecided(), workers, ahead=0):
        for pair, same in outcomes:
            if same:
                low, high = sorted(map(root, pair))
                first[high] = low
            else:
                allowance[list(pair)] -= 1
    return np.array([root(index) for index in range(len(first))], dtype=np.int64)


def _similar_pairs(signatures: np.ndarray) -> np.ndarray:
    """int64 (pairs, 2), the closest first.

    Random hyperplanes hash similar signatures alike, and only neighbours in each hash's order are compared.
    """
    count = len(signatures)
    if count < 2:
        return np.zeros((0, 2), np.int64)
    planes = np.random.default_rng(0).standard_normal(
        (SIGNATURE_BYTES, TABLES * BITS), dtype=np.float32
    )
    centre = signatures.mean(0, dtype=np.float32)
    chunks = [signatures[start : start + CHUNK] for start in range(0, count, CHUNK)]
    projections = np.concatenate([(chunk - centre) @ planes for chunk in chunks]).reshape(
        count, TABLES, BITS
    )
    contrast = np.concatenate([chunk.std(1, dtype=np.float32) for chunk in chunks])
    found = []  # rows of the largest difference, the total difference, and the two positions
    for projected in projections.transpose(1, 0, 2):
        order = np.lexsort((projected[:, 0], (projected > 0) @ (1 << np.arange(BITS))))
        for gap in range(1, NEIGHBOURS + 1):
            for start in range(0, count - gap, CHUNK):
                b = order[start + gap : start + gap + CHUNK]
                a = order[start : start + len(b)]
                difference = np.abs(signatures[a].astype(np.int16) - signatures[b])
                largest, total = difference.max(1), difference.sum(1)
                close = (total <= RELATIVE_DIFFERENCE * SIGNATURE_BYTES * contrast[a]) & (
                    largest <= LARGEST_DIFFERENCE
                )
                found.append(
                    np.stack([largest, total, np.minimum(a, b), np.maximum(a, b)], 1)[close]
                )
    return np.unique(np.concatenate(found), axis=0)[:, 2:]
