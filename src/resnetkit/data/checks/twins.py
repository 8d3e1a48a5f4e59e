"""Finds near twins from the images alone: shots of one product, frames of one video, edited copies of one photo.

1. Histograms of colour and texture propose a few neighbours for each image.
2. Each proposed pair gets a distance. It is small if one picture can be aligned with the other, or if their histograms
   are far closer than those of the pair's other neighbours, as for one object from another side.
3. Close pairs link into groups. Each group proposes its own neighbours in turn, which joins the parts of a long video.
4. A group that is just a crowd of similar images, or the setting of a whole class, is cut into smaller ones.

No network takes part, so the twins are the same for every model and recipe, and offline.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import alignment
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.splitting import connected
from resnetkit.data.workers import chunks, map_batches
from resnetkit.runtime import torch_defaults

STAGE = "finding near twins"
MOST_IMAGES = 200_000
NEIGHBOURS, GROUP_NEIGHBOURS, MOST_ROUNDS = 5, 3, 8
USUAL_RANK, FAR_WEIGHT = 20, 0.15  # which neighbours' distances count as usual
TWIN_DISTANCE = 0.35
# Groups are linked by each of these in turn, until they are accepted. The first only completes long videos.
LINK_DISTANCES = (0.45, TWIN_DISTANCE, 0.25, 0.16, 0.1, 0.05)
SMALL_GROUP = 16  # a larger one has to stand out from the images around it
GAP = 2.2  # its neighbours are typically this many times as far as its own links
LARGEST_FRACTION = 0.8  # of the images of its classes, so that a group leaves others to validate on
LARGEST_CORE = (
    0.25  # the same for a large part of a group that was over that, which is the same scene again
)
# How much of a group must be in classes that it fills. With objects it is nearly all, since a video may be the only one
# with some class and still be one of many with the others.
FILLED_WITH_ONE_LABEL, FILLED_WITH_SEVERAL = 0.25, 0.8
HISTOGRAM_WEIGHT = 1.2  # histograms agree by chance more easily than aligned pictures do
TEXTURE_WEIGHT = 0.7
REDUCED_FROM, REDUCED_WIDTH = (
    4000,
    128,
)  # from so many images, histograms are searched by their principal components
BATCH = 128


@dataclass(frozen=True)
class Twins:
    first_twin: dict[str, str]  # each later image of a group, to the group's first
    one_scene: int = 0  # how many images were not kept together because they are nearly all that their classes have


@dataclass(frozen=True)
class _Pairs:
    positions: np.ndarray  # int64 (pairs, 2)
    distances: np.ndarray  # (pairs,)


@dataclass(frozen=True)
class MiniatureCache(ImageSource):
    """A source that keeps the miniature of each image that it gives, so that a later search need not decode it."""

    source: ImageSource
    miniatures: dict[str, np.ndarray] = field(default_factory=dict)

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        image = self.source.image(name, short_side)
        if name not in self.miniatures:
            self.miniatures[name] = _shrunk(image)
        return image

    def open(self, name: str) -> BinaryIO:
        return self.source.open(name)

    def length(self, name: str) -> int:
        return self.source.length(name)


def _shrunk(image: Image.Image) -> np.ndarray:
    return np.asarray(
        image.resize((alignment.SIDE, alignment.SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    )


def _miniature(source: ImageSource, name: str) -> np.ndarray:
    """Return all that the search needs of an image: uint8 (SIDE, SIDE, 3). An unreadable one is black."""
    if isinstance(source, MiniatureCache) and name in source.miniatures:
        return source.miniatures[name]
    try:
        return _shrunk(source.image(name, 4 * alignment.SIDE))
    except UnreadableImage:
        return np.zeros((alignment.SIDE, alignment.SIDE, 3), np.uint8)


@torch_defaults()
@torch.no_grad()
def find(splits: Sequence[Split], workers: int, reporter: Reporter) -> Twins:
    """Find the twins among all the images of `splits`."""
    names = [name for split in splits for name in split.names]
    sources = [split.source for split in splits for _ in split.names]
    if len(names) < 3:
        return Twins({})
    histograms, pyramids = list[Tensor](), list[alignment.Pyramid]()
    for batch in map_batches(
        lambda at: _miniature(sources[at], names[at]), chunks(len(names), BATCH), workers, 1
    ):
        pictures = torch.from_numpy(np.array(batch)).permute(0, 3, 1, 2).float().contiguous()
        histograms.append(_histograms(pictures))
        pyramids.append(alignment.pyramid(pictures))
        reporter.advance(STAGE, min(BATCH * len(histograms), len(names)), 2 * len(names))
    classes = _Classes(splits)
    search = _Search(
        _descriptors(torch.cat(histograms)),
        list(map(torch.cat, zip(*pyramids, strict=True))),
        classes,
    )
    del histograms, pyramids
    groups, one_scene = _groups(search.pairs(reporter), classes)
    firsts = np.unique(groups, return_index=True)[1][groups]
    return Twins(
        {names[at]: names[first] for at, first in enumerate(firsts.tolist()) if first != at},
        one_scene,
    )


class _Classes:
    """Twins are images that are more alike than their class explains, so the search has to know the classes' sizes."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self.labels = np.concatenate([split.labels for split in splits])
        self.has_one = splits[0].label_kind is LabelKind.ONE_CLASS
        self.sizes = np.bincount(self.labels) if self.has_one else self.labels.sum(0)

    def size_of_each(self) -> np.ndarray:
        """Return the size of each image's class, or of its largest one."""
        if self.has_one:
            return self.sizes[self.labels]
        return np.array([self.sizes[row].max(initial=0) or len(self.labels) for row in self.labels])

    def is_filled_by(self, members: np.ndarray, fraction: float) -> bool:
        """Return whether these images are over `fraction` of all that their classes have."""
        labels = self.labels[members]
        counts = np.bincount(labels, minlength=len(self.sizes)) if self.has_one else labels.sum(0)
        in_filled_classes = counts[counts > fraction * self.sizes].sum()
        return bool(
            in_filled_classes
            > (FILLED_WITH_ONE_LABEL if self.has_one else FILLED_WITH_SEVERAL) * counts.sum()
        )


def _histograms(pictures: Tensor) -> Tensor:
    """Return (N, 992): the roots of 800 counts by brightness and hue, and of 192 by brightness and local contrast."""
    red, green, blue = (pictures / (pictures.mean((1, 2, 3), keepdim=True) + 1)).unbind(
        1
    )  # whatever the exposure
    brightness = (red + green + blue) / 3
    redness = (red - green) / (brightness + 0.1)
    blueness = (blue - (red + green) / 2) / (brightness + 0.1)
    contrast = brightness - alignment.local_mean(brightness, 5)

    def signed_bins(values: Tensor, count: int) -> Tensor:
        return ((values.tanh() + 1) * count / 2).long().clamp(max=count - 1)

    colour = (
        (4 * brightness).long().clamp(max=7) * 100
        + signed_bins(5 * redness, 10) * 10
        + signed_bins(5 * blueness, 10)
    )
    texture = 800 + (10 * brightness).long().clamp(max=23) * 8 + signed_bins(15 * contrast, 8)
    window = torch.hann_window(alignment.SIDE + 2, periodic=False)[
        1:-1
    ].sqrt()  # the edges change most between shots
    weights = torch.outer(window, window).flatten().expand(len(pictures), -1)
    counts = torch.zeros(len(pictures), 992)
    for bins in (colour, texture):
        counts.scatter_add_(1, bins.flatten(1), weights)
    return counts.sqrt()


def _descriptors(histograms: Tensor) -> Tensor:
    """Return a vector of unit length for each image, which says how its histograms differ from the mean ones."""
    histograms -= histograms.mean(0)
    colour, texture = histograms.split([800, 192], 1)
    F.normalize(colour, out=colour)
    F.normalize(texture, out=texture).mul_(TEXTURE_WEIGHT)
    if len(histograms) >= REDUCED_FROM:
        sample = histograms[:: len(histograms) // REDUCED_FROM]
        histograms = (
            histograms @ torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -REDUCED_WIDTH:]
        )
    return F.normalize(histograms)


def _nearest(vectors: Tensor, queries: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosine distances and the positions of the `count` vectors nearest to each of `queries`."""
    similarities, positions = [], []
    for rows in torch.from_numpy(queries).split(2 * BATCH):
        table = vectors[rows] @ vectors.T
        table[torch.arange(len(rows)), rows] = -torch.inf
        best = table.topk(min(count, len(vectors) - 1))
        similarities.append(best.values)
        positions.append(best.indices)
    return 1 - torch.cat(similarities), torch.cat(positions)


class _Search:
    def __init__(self, descriptors: Tensor, pyramid: alignment.Pyramid, classes: _Classes) -> None:
        self.descriptors, self.pyramid, self.count = descriptors, pyramid, len(descriptors)
        distances, self.neighbours = _nearest(descriptors, np.arange(self.count), USUAL_RANK)
        # In a small class the usual neighbour is a nearer one. Otherwise the whole class would look like twins.
        class_ranks = classes.size_of_each() * 3 // 4
        near = distances[np.arange(self.count), np.clip(class_ranks, 1, distances.shape[1]) - 1]
        # A long video's own frames fill the first ranks, so the far side of the class counts too, if for less.
        sample = descriptors[np.random.default_rng(0).permutation(self.count)[:BATCH]]
        to_sample = (1 - descriptors @ sample.T).sort().values
        far = to_sample[np.arange(self.count), class_ranks * len(sample) // self.count]
        self.usual = torch.maximum(near, FAR_WEIGHT * far)

    def pairs(self, reporter: Reporter) -> _Pairs:
        """Measure each image against its neighbours, and then each growing group against its own."""
        neighbours = self.neighbours[:, :NEIGHBOURS].numpy()
        proposed = np.stack(
            [np.arange(self.count).repeat(neighbours.shape[1]), neighbours.ravel()], 1
        )
        positions, distances = np.zeros((0, 2), np.int64), np.zeros(0, np.float32)
        for round_number in range(MOST_ROUNDS):
            # Each pair is encoded as one integer, to drop those that have been measured.
            keys = np.setdiff1d(np.sort(proposed, 1) @ [self.count, 1], positions @ [self.count, 1])
            new_positions = np.stack(np.divmod(keys, self.count), 1)
            new_distances = self._distances(new_positions, Reporter() if round_number else reporter)
            positions = np.concatenate([positions, new_positions])
            distances = np.concatenate([distances, new_distances])
            groups = connected(self.count, positions[distances < LINK_DISTANCES[0]])
            grown = np.unique(groups[new_positions[new_distances < LINK_DISTANCES[0], 0]])
            if not len(grown) or not groups.any():
                break
            proposed = self._between_groups(groups, grown)
        return _Pairs(positions, distances)

    def _distances(self, pairs: np.ndarray, reporter: Reporter) -> np.ndarray:
        distances = np.zeros(len(pairs), np.float32)
        for rows in chunks(len(pairs), BATCH):
            first, second = torch.from_numpy(pairs[rows]).unbind(1)
            apart = 1 - (self.descriptors[first] * self.descriptors[second]).sum(1)
            usual = torch.minimum(self.usual[first], self.usual[second])
            # The constant keeps equal histograms from counting where many are equal.
            relative = HISTOGRAM_WEIGHT * (apart + 1e-3) / (usual + 1e-3)
            distances[rows] = torch.minimum(
                relative, alignment.mismatch(self.pyramid, first, second)
            ).numpy()
            reporter.advance(
                STAGE, self.count + self.count * rows.stop // len(pairs), 2 * self.count
            )
        return distances

    def _between_groups(self, groups: np.ndarray, grown: np.ndarray) -> np.ndarray:
        """Propose a pair of similar images between each of the `grown` groups and each of its nearest groups."""
        members = _members(groups)
        sums = torch.zeros(len(members), self.descriptors.shape[1])
        centres = F.normalize(sums.index_add_(0, torch.from_numpy(groups), self.descriptors))

        def closest(group: int, target: Tensor) -> int:
            return int(members[group][(self.descriptors[members[group]] @ target).argmax()])

        proposed = []
        for group, others in zip(
            grown, _nearest(centres, grown, GROUP_NEIGHBOURS)[1].tolist(), strict=True
        ):
            for other in others:
                inside = closest(group, centres[other])
                outside = closest(other, self.descriptors[inside])
                proposed.append((closest(group, self.descriptors[outside]), outside))
        return np.array(proposed, np.int64)


def _members(groups: np.ndarray, count: int = 0) -> list[np.ndarray]:
    """Return the positions that have each group number, for at least `count` groups."""
    return np.split(
        np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups, minlength=count))[:-1]
    )


def _groups(pairs: _Pairs, classes: _Classes) -> tuple[np.ndarray, int]:
    """Return each image's group, and how many images were in groups that filled their classes."""
    count = len(classes.labels)
    undecided, filling = np.ones(count, bool), np.zeros(count, bool)
    kept = np.zeros(len(pairs.distances), bool)
    for limit in LINK_DISTANCES:
        are_twins = limit <= TWIN_DISTANCE
        links = (pairs.distances < limit) & undecided[pairs.positions].all(1)
        groups = connected(count, pairs.positions[links])
        stands_out = _standing_out(groups, pairs, links)
        for group, members in enumerate(_members(groups)):
            if len(members) == 1:
                continue
            is_large = len(members) > SMALL_GROUP
            is_core = is_large and filling[members[0]]
            is_convincing = stands_out[group] if is_large else are_twins
            if classes.is_filled_by(members, LARGEST_CORE if is_core else LARGEST_FRACTION):
                filling[members] = are_twins
            elif is_convincing:
                undecided[members] = False
        kept |= links & ~undecided[pairs.positions[:, 0]]
    return connected(count, pairs.positions[kept]), int(filling.sum())


def _standing_out(groups: np.ndarray, pairs: _Pairs, links: np.ndarray) -> np.ndarray:
    """Return a mask of the large groups that a gap parts from their neighbours. A crowd of lookalikes has none."""
    sizes, ends = np.bincount(groups), groups[pairs.positions]
    is_crossing = ends[:, 0] != ends[:, 1]
    link_distances, crossing_distances = (
        pairs.distances[links],
        pairs.distances[is_crossing].repeat(2),
    )
    links_of, crossings_of = (
        _members(ends[links, 0], len(sizes)),
        _members(ends[is_crossing].ravel(), len(sizes)),
    )
    stands_out = np.zeros(len(sizes), bool)
    for group in np.flatnonzero(sizes > SMALL_GROUP):
        within, outward = link_distances[links_of[group]], crossing_distances[crossings_of[group]]
        stands_out[group] = not len(outward) or GAP * np.median(within) < np.median(outward)
    return stands_out
