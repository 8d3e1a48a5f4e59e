"""Finding copies of one picture, even resized or recompressed, in time linear in the images.

Tiny thumbnails, called signatures, propose pairs. Each pair is then confirmed on the images
themselves, because two scenes from a fixed camera can differ only in an object that is too small
to show in a thumbnail.
"""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFilter

from resnetkit.data.disjoint_sets import DisjointSets
from resnetkit.data.workers import chunks, map_batches

SIGNATURE_SIDE = 16
SIGNATURE_BYTES = 3 * SIGNATURE_SIDE**2
# Signatures are sorted by each of several hashes, and compared with the next few in that order.
HASHES = 6
HASH_BITS = 20
NEIGHBOURS = 3
# The signatures of copies differ by at most this much.
MAX_MEAN_DIFFERENCE = 0.03  # as a fraction of their contrast
MAX_DIFFERENCE = 12  # levels, at any one place
SIGNATURES_AT_ONCE = 8192

# An image is compared no further once so many of its closest pairs have failed. That keeps the time
# linear when every image resembles every other. A few suspects divide the larger number among them.
FAILURES_EACH = 2
FAILURES_IN_ALL = 400
PAIRS_AT_ONCE = 16

COMPARED_SIDE = 1024  # images with a longer short side are shrunk before they are compared
BLUR_RADII = (1.0, 2.0, 2.0)  # of Y, Cb and Cr, to remove JPEG's noise, which is coarser in colour
TOLERANCE = 20  # levels by which a copy may differ after that blur

Pair = tuple[int, int]


def signature(image: Image.Image) -> np.ndarray:
    """Return uint8 (SIGNATURE_BYTES,) for an RGB image."""
    size = (SIGNATURE_SIDE, SIGNATURE_SIDE)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR)).ravel()


def first_copies(
    signatures: np.ndarray, confirm: Callable[[int, int], bool], workers: int = 0
) -> np.ndarray:
    """Return, for each image, the position of the first of its copies, which may be its own.

    `confirm` compares the images at two positions in detail.
    """
    pairs = _similar_pairs(signatures)
    suspects = max(1, len(np.unique(pairs)))
    failures_left = np.full(len(signatures), max(FAILURES_EACH, FAILURES_IN_ALL // suspects))
    copies = DisjointSets(len(signatures))

    def open_pairs() -> Iterator[list[Pair]]:
        """Yield batches in which no image is twice, which is the same as going pair by pair."""
        batch: list[Pair] = []
        for first, second in pairs.tolist():
            is_in_batch = any(first in pair or second in pair for pair in batch)
            if is_in_batch or len(batch) == PAIRS_AT_ONCE:
                yield batch
                batch = []
            may_compare = failures_left[first] and failures_left[second]
            if may_compare and copies.root(first) != copies.root(second):
                batch.append((first, second))
        yield batch

    def compare(pair: Pair) -> tuple[Pair, bool]:
        return pair, confirm(*pair)

    # No batch runs ahead, since which pairs are open depends on the outcomes so far.
    for outcomes in map_batches(compare, open_pairs(), workers, ahead=0):
        for pair, is_same in outcomes:
            if is_same:
                earlier, later = sorted(map(copies.root, pair))
                copies.join(later, earlier)
            else:
                failures_left[list(pair)] -= 1
    return copies.roots()


# Proposing pairs


def _similar_pairs(signatures: np.ndarray) -> np.ndarray:
    """Return int64 (pairs, 2): the positions of signatures that could be copies, closest first."""
    count = len(signatures)
    if count < 2:
        return np.zeros((0, 2), np.int64)
    batches = chunks(count, SIGNATURES_AT_ONCE)
    contrasts = np.concatenate([signatures[rows].std(1, dtype=np.float32) for rows in batches])
    close_pairs = []
    for order in _hash_orders(signatures):
        for gap in range(1, NEIGHBOURS + 1):
            for rows in chunks(count - gap, SIGNATURES_AT_ONCE):
                first = order[rows.start : rows.stop]
                second = order[rows.start + gap : rows.stop + gap]
                close_pairs.append(_close_pairs(signatures, contrasts, first, second))
    return np.unique(np.concatenate(close_pairs), axis=0)[:, 2:]  # sorted by their differences


def _hash_orders(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the order of the signatures by each hash, in which similar ones tend to be adjacent.

    Each bit of a hash is the side of a random hyperplane that the signature lies on.
    """
    generator = np.random.default_rng(0)
    planes = generator.standard_normal((SIGNATURE_BYTES, HASHES * HASH_BITS), dtype=np.float32)
    centre = signatures.mean(0, dtype=np.float32)
    batches = chunks(len(signatures), SIGNATURES_AT_ONCE)
    projections = np.concatenate([(signatures[rows] - centre) @ planes for rows in batches])
    for of_one_hash in np.split(projections, HASHES, axis=1):
        hash_values = (of_one_hash > 0) @ (1 << np.arange(HASH_BITS))
        yield np.lexsort((of_one_hash[:, 0], hash_values))


def _close_pairs(
    signatures: np.ndarray, contrasts: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return a row for each close pair: its largest and total difference, and its two positions."""
    differences = np.abs(signatures[first].astype(np.int16) - signatures[second])
    largest, total = differences.max(1), differences.sum(1)
    max_total = MAX_MEAN_DIFFERENCE * SIGNATURE_BYTES * contrasts[first]
    is_close = (total <= max_total) & (largest <= MAX_DIFFERENCE)
    rows = np.stack([largest, total, np.minimum(first, second), np.maximum(first, second)], 1)
    return rows[is_close]


# Confirming a pair


def same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Return whether two images differ by no more than resizing and recompressing explain."""
    if first.size == second.size and first.tobytes() == second.tobytes():
        return True
    width, height = min(first.width, second.width), min(first.height, second.height)
    scale = min(1, COMPARED_SIDE / min(width, height))
    size = round(width * scale), round(height * scale)
    for a, b in zip(_blurred_channels(first, size), _blurred_channels(second, size), strict=True):
        if max(_excess(a, b), _excess(b, a)) > TOLERANCE:
            return False
    return True


def _blurred_channels(image: Image.Image, size: tuple[int, int]) -> Iterator[np.ndarray]:
    channels = image.resize(size, Image.Resampling.BICUBIC).convert("YCbCr").split()
    for channel, radius in zip(channels, BLUR_RADII, strict=True):
        yield np.asarray(channel.filter(ImageFilter.GaussianBlur(radius)), np.int16)


def _excess(values: np.ndarray, reference: np.ndarray) -> int:
    """Return how far any value lies outside the range of the 3x3 pixels around it in `reference`.

    Each end of the range is extended by half its width, since resizing moves edges and alters fine
    textures. That adds nothing in a plain area.
    """
    low = high = np.pad(reference, 1, mode="edge")
    for _ in range(2):  # along each axis in turn
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).T
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).T
    slack = (high - low) // 2
    return int(max((low - slack - values).max(), (values - high - slack).max()))
