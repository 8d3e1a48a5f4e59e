"""Finding near twins: shots of one product, frames of one video, edited copies of one photo.

1. Histograms of colour and texture propose a few neighbours for each image.
2. Each proposed pair gets a distance. It is small if one picture can be aligned with the other, or
   if their histograms are far closer than is usual for them, as for one object from another side.
3. Close pairs link into clusters. Each cluster proposes its own neighbours in turn, which joins the
   parts of a long video.
4. A cluster that is just a crowd of similar images, or the setting of a whole class, is cut into
   smaller ones. The rest are the sets of twins.

No network takes part, so the twins are the same for every model and recipe, and offline.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import alignment, histograms
from resnetkit.data.dataset import LabelKind, Split, class_counts
from resnetkit.data.disjoint_sets import components, first_members
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.sources.wrappers import SourceWrapper
from resnetkit.data.workers import chunks, map_batches
from resnetkit.runtime import torch_defaults

STAGE = "finding near twins"  # its first half is decoding, and its second measuring pairs
MOST_IMAGES = 200_000
BATCH = 128

# Proposing and measuring pairs
NEIGHBOURS = 5  # that each image proposes
CLUSTER_NEIGHBOURS = 3  # that each cluster proposes
MAX_ROUNDS = 8
USUAL_RANK = 20  # the neighbour whose distance counts as usual for an image
FAR_WEIGHT = 0.15  # and this fraction of the distance to the far side of its class does too
HISTOGRAM_WEIGHT = 1.2  # histograms agree by chance more easily than aligned pictures do

# Accepting clusters. Pairs are linked under each of these distances in turn, until their cluster is
# accepted. The first only completes long videos.
TWIN_DISTANCE = 0.35
LINK_DISTANCES = (0.45, TWIN_DISTANCE, 0.25, 0.16, 0.1, 0.05)
SMALL_GROUP = 16  # a larger cluster has to stand out from the images around it:
GAP = 2.2  # they must typically be this many times as far as its own links
# A cluster fills a class if it has over this fraction of it, and leaves too little to validate on.
FILLING_FRACTION = 0.8
CORE_FILLING_FRACTION = 0.25  # for a large part of a cluster that filled its classes
# A cluster is cut if this much of it is in classes that it fills. With several labels it is nearly
# all, since a video may be the only one with some class, and still one of many with the others.
FILLED_WITH_ONE_LABEL = 0.25
FILLED_WITH_SEVERAL = 0.8


@dataclass(frozen=True)
class Twins:
    """What `find` found."""

    first_twin: dict[str, str]  # each later image of a set, to the set's first
    # How many images were not kept together, because they are nearly all that their classes have.
    one_scene: int = 0


@dataclass(frozen=True)
class _Pairs:
    positions: np.ndarray  # int64 (pairs, 2)
    distances: np.ndarray  # float32 (pairs,)


class _ClassSizes:
    """The images' classes. Twins are images that are more alike than their class explains."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self.labels = np.concatenate([split.labels for split in splits])
        self.has_one_label = splits[0].label_kind is LabelKind.ONE_CLASS
        self.sizes = class_counts(self.labels, classes=0)

    def by_image(self) -> np.ndarray:
        """Return the size of each image's largest class. With no class, it is that of the data."""
        if self.has_one_label:
            return self.sizes[self.labels]
        return np.array([self.sizes[row].max(initial=0) or len(self.labels) for row in self.labels])

    def are_filled_by(self, members: np.ndarray, fraction: float) -> bool:
        """Return whether these images are over `fraction` of all that their classes have."""
        counts = class_counts(self.labels[members], len(self.sizes))
        in_filled_classes = counts[counts > fraction * self.sizes].sum()
        enough = FILLED_WITH_ONE_LABEL if self.has_one_label else FILLED_WITH_SEVERAL
        return bool(in_filled_classes > enough * counts.sum())


@torch_defaults()
@torch.no_grad()
def find(splits: Sequence[Split], workers: int, reporter: Reporter) -> Twins:
    """Find the twins among all the images of `splits`."""
    images: list[tuple[ImageSource, str]] = []
    for split in splits:
        images += [(split.source, name) for name in split.names]
    if len(images) < 3:
        return Twins({})
    classes = _ClassSizes(splits)
    descriptors, pyramid = _describe(images, workers, reporter)
    pairs = _PairSearch(descriptors, pyramid, classes).run(reporter)
    twin_sets, one_scene = _accept_clusters(pairs, classes)
    names = [name for _, name in images]
    return Twins(first_members(names, twin_sets), one_scene)


# Describing each image


@dataclass(frozen=True)
class MiniatureCache(SourceWrapper):
    """A source that keeps a miniature of each image that it gives, so `find` need not decode it."""

    miniatures: dict[str, np.ndarray] = field(default_factory=dict)

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        image = self.source.image(name, short_side)
        if name not in self.miniatures:
            self.miniatures[name] = _shrink(image)
        return image


def _shrink(image: Image.Image) -> np.ndarray:
    size = (alignment.SIDE, alignment.SIDE)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3))


def _miniature(image: tuple[ImageSource, str]) -> np.ndarray:
    """Return all that the search needs of an image: uint8 (SIDE, SIDE, 3), black if unreadable."""
    source, name = image
    if isinstance(source, MiniatureCache) and name in source.miniatures:
        return source.miniatures[name]
    try:
        return _shrink(source.image(name, 4 * alignment.SIDE))
    except UnreadableImage:
        return np.zeros((alignment.SIDE, alignment.SIDE, 3), np.uint8)


def _describe(
    images: list[tuple[ImageSource, str]], workers: int, reporter: Reporter
) -> tuple[Tensor, alignment.Pyramid]:
    """Return the images' descriptors (N, width), and their pyramid for alignment."""
    batches = (images[rows.start : rows.stop] for rows in chunks(len(images), BATCH))
    counts, pyramids, done = [], [], 0
    for miniatures in map_batches(_miniature, batches, workers, ahead=1):
        pictures = torch.from_numpy(np.array(miniatures)).permute(0, 3, 1, 2).float().contiguous()
        counts.append(histograms.root_counts(pictures))
        pyramids.append(alignment.pyramid(pictures))
        done += len(pictures)
        reporter.advance(STAGE, done, 2 * len(images))
    descriptors = histograms.descriptors(torch.cat(counts))
    return descriptors, [torch.cat(level) for level in zip(*pyramids, strict=True)]


# Proposing and measuring pairs


class _PairSearch:
    """Measures each image against its neighbours, and then each growing cluster against its own."""

    def __init__(
        self, descriptors: Tensor, pyramid: alignment.Pyramid, classes: _ClassSizes
    ) -> None:
        self.descriptors = descriptors
        self.pyramid = pyramid
        self.count = len(descriptors)
        distances, self.neighbours = _nearest(descriptors, np.arange(self.count), USUAL_RANK)
        self.usual_distances = self._usual_distances(distances, classes)

    def run(self, reporter: Reporter) -> _Pairs:
        """Return every pair that was proposed, with its distance."""
        neighbours = self.neighbours[:, :NEIGHBOURS].numpy()
        images = np.arange(self.count).repeat(neighbours.shape[1])
        proposed = np.stack([images, neighbours.ravel()], 1)
        positions, distances = np.zeros((0, 2), np.int64), np.zeros(0, np.float32)
        for _ in range(MAX_ROUNDS):
            new_positions = self._unmeasured(proposed, positions)
            new_distances = self._measure(new_positions, reporter)
            reporter = Reporter()  # later rounds are short, and show no progress
            positions = np.concatenate([positions, new_positions])
            distances = np.concatenate([distances, new_distances])

            clusters = components(self.count, positions[distances < LINK_DISTANCES[0]])
            new_links = new_positions[new_distances < LINK_DISTANCES[0]]
            grown = np.unique(clusters[new_links[:, 0]])
            if not len(grown) or clusters.max() == 0:  # nothing has changed, or all are one
                break
            proposed = self._propose_between_clusters(clusters, grown)
        return _Pairs(positions, distances)

    def _usual_distances(self, to_neighbours: Tensor, classes: _ClassSizes) -> Tensor:
        """Return, for each image, how far its descriptor is from similar but unrelated ones."""
        images = np.arange(self.count)
        # In a small class the usual neighbour is a nearer one, or the whole class would be twins.
        class_ranks = classes.by_image() * 3 // 4
        near = to_neighbours[images, np.clip(class_ranks, 1, to_neighbours.shape[1]) - 1]
        # A long video's own frames fill the first ranks, so the far side of the class counts too.
        sample = self.descriptors[np.random.default_rng(0).permutation(self.count)[:BATCH]]
        to_sample = (1 - self.descriptors @ sample.T).sort().values
        far = to_sample[images, class_ranks * len(sample) // self.count]
        return torch.maximum(near, FAR_WEIGHT * far)

    def _unmeasured(self, proposed: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """Return the distinct pairs that are new, each with its lower position first."""
        to_integer = [self.count, 1]
        new = np.setdiff1d(np.sort(proposed, 1) @ to_integer, measured @ to_integer)
        return np.stack(np.divmod(new, self.count), 1)

    def _measure(self, pairs: np.ndarray, reporter: Reporter) -> np.ndarray:
        """Return each pair's distance, by histograms or by alignment, whichever is less."""
        distances = np.zeros(len(pairs), np.float32)
        for rows in chunks(len(pairs), BATCH):
            first, second = torch.from_numpy(pairs[rows]).unbind(1)
            cosine_distance = 1 - (self.descriptors[first] * self.descriptors[second]).sum(1)
            usual = torch.minimum(self.usual_distances[first], self.usual_distances[second])
            # The constant keeps equal histograms from counting where many are equal.
            by_histograms = HISTOGRAM_WEIGHT * (cosine_distance + 1e-3) / (usual + 1e-3)
            by_alignment = alignment.mismatch(self.pyramid, first, second)
            distances[rows] = torch.minimum(by_histograms, by_alignment).numpy()
            done = self.count + self.count * rows.stop // len(pairs)
            reporter.advance(STAGE, done, 2 * self.count)
        return distances

    def _propose_between_clusters(self, clusters: np.ndarray, grown: np.ndarray) -> np.ndarray:
        """Return a pair of similar images from each `grown` cluster to each of its nearest."""
        members = _members(clusters)
        sums = torch.zeros(len(members), self.descriptors.shape[1])
        centres = F.normalize(sums.index_add_(0, torch.from_numpy(clusters), self.descriptors))
        _, nearest_clusters = _nearest(centres, grown, CLUSTER_NEIGHBOURS)

        def closest_member(cluster: int, target: Tensor) -> int:
            similarities = self.descriptors[members[cluster]] @ target
            return int(members[cluster][similarities.argmax()])

        proposed = []
        for cluster, neighbours in zip(grown, nearest_clusters.tolist(), strict=True):
            for neighbour in neighbours:
                inside = closest_member(cluster, centres[neighbour])
                outside = closest_member(neighbour, self.descriptors[inside])
                inside = closest_member(cluster, self.descriptors[outside])
                proposed.append((inside, outside))
        return np.array(proposed, np.int64)


def _nearest(vectors: Tensor, queries: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosine distances and positions of the `count` nearest to each queried vector."""
    similarities, positions = [], []
    for rows in torch.from_numpy(queries).split(2 * BATCH):
        table = vectors[rows] @ vectors.T
        table[torch.arange(len(rows)), rows] = -torch.inf  # no vector is its own neighbour
        best = table.topk(min(count, len(vectors) - 1))
        similarities.append(best.values)
        positions.append(best.indices)
    return 1 - torch.cat(similarities), torch.cat(positions)


def _members(clusters: np.ndarray, count: int = 0) -> list[np.ndarray]:
    """Return the positions that have each cluster's number, for at least `count` clusters."""
    sizes = np.bincount(clusters, minlength=count)
    return np.split(np.argsort(clusters, kind="stable"), np.cumsum(sizes)[:-1])


# Accepting clusters


def _accept_clusters(pairs: _Pairs, classes: _ClassSizes) -> tuple[np.ndarray, int]:
    """Return each image's set of twins, and how many were in clusters that filled their classes."""
    count = len(classes.labels)
    is_accepted = np.zeros(count, bool)
    fills_classes = np.zeros(count, bool)
    accepted_links = np.zeros(len(pairs.distances), bool)
    for limit in LINK_DISTANCES:
        links_are_twins = limit <= TWIN_DISTANCE
        links = (pairs.distances < limit) & ~is_accepted[pairs.positions].any(1)
        clusters = components(count, pairs.positions[links])
        stands_out = _standing_out(clusters, pairs, links)
        for cluster, members in enumerate(_members(clusters)):
            if len(members) == 1:
                continue
            is_large = len(members) > SMALL_GROUP
            is_core = is_large and fills_classes[members[0]]  # so it is the same scene again
            is_convincing = stands_out[cluster] if is_large else links_are_twins
            fraction = CORE_FILLING_FRACTION if is_core else FILLING_FRACTION
            if classes.are_filled_by(members, fraction):
                fills_classes[members] = links_are_twins
            elif is_convincing:
                is_accepted[members] = True
        accepted_links |= links & is_accepted[pairs.positions[:, 0]]
    return components(count, pairs.positions[accepted_links]), int(fills_classes.sum())


def _standing_out(clusters: np.ndarray, pairs: _Pairs, links: np.ndarray) -> np.ndarray:
    """Return a mask of the large clusters that a gap parts from the rest. A crowd has no gap."""
    sizes = np.bincount(clusters)
    ends = clusters[pairs.positions]  # (pairs, 2)
    link_distances = pairs.distances[links]
    links_of = _members(ends[links, 0], len(sizes))
    is_crossing = ends[:, 0] != ends[:, 1]
    crossing_distances = pairs.distances[is_crossing].repeat(2)  # once for each end
    crossings_of = _members(ends[is_crossing].ravel(), len(sizes))

    stands_out = np.zeros(len(sizes), bool)
    for cluster in np.flatnonzero(sizes > SMALL_GROUP):
        within = link_distances[links_of[cluster]]
        outward = crossing_distances[crossings_of[cluster]]
        stands_out[cluster] = not len(outward) or GAP * np.median(within) < np.median(outward)
    return stands_out
