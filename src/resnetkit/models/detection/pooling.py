"""Pooling regions from the maps by RoIAlign. The package's docstring has the terms.

RoIAlign divides a region into `bins` x `bins`, and gives each bin the mean of a few points, which
it interpolates between the four cells around them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.models.detection import geometry
from resnetkit.models.detection.conventions import Conventions

# Equation 1 of the feature pyramid paper (arXiv 1612.03144): a region with a side of 224 pixels is
# pooled at a stride of 2 ** 4.
CANONICAL_SIDE = 224
CANONICAL_LEVEL = 4


@dataclass(frozen=True)
class Regions:
    """Boxes in the images of a batch."""

    boxes: Tensor  # (R, 4)
    images: Tensor  # int64 (R,): the index of each box's image

    @classmethod
    def in_one_image(cls, boxes: Tensor) -> Self:
        return cls(boxes, torch.zeros_like(boxes[:, 0], dtype=torch.int64))

    @classmethod
    def whole_images(cls, image_sizes: Tensor) -> Self:
        boxes = torch.cat([torch.zeros_like(image_sizes), image_sizes], 1)
        return cls(boxes, torch.arange(len(image_sizes), device=image_sizes.device))

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.boxes[rows], self.images[rows])


@dataclass(frozen=True)
class Pooler:
    """Pools each region from the level that suits its size, or all of them from the finest level.

    The finest level of a pyramid can serve alone, since the others have been added into it.
    """

    strides: Sequence[int]  # of the levels that may be read
    by_level: bool
    conventions: Conventions

    def __call__(self, maps: list[Tensor], regions: Regions, bins: int) -> Tensor:
        """Return (R, C, bins, bins)."""
        if not self.by_level:
            return self._pool_level(maps, 0, regions, bins)
        levels = self._levels(regions.boxes)
        rows_by_level = []
        pooled = []
        for level in range(len(self.strides)):
            rows = (levels == level).nonzero()[:, 0]
            rows_by_level.append(rows)
            pooled.append(self._pool_level(maps, level, regions[rows], bins))
        positions = torch.arange(levels.shape[0], device=levels.device)
        original_order = positions.index_put((torch.cat(rows_by_level),), positions)
        return torch.cat(pooled)[original_order]

    def _levels(self, boxes: Tensor) -> Tensor:
        """Return each box's index in `strides`."""
        sides = geometry.box_sides(boxes)
        exponents = CANONICAL_LEVEL + ((sides[:, 0] * sides[:, 1]).sqrt() / CANONICAL_SIDE).log2()
        levels = (exponents + 1e-6).floor() - math.log2(self.strides[0])
        return levels.clamp(0, len(self.strides) - 1).long()

    def _pool_level(self, maps: list[Tensor], level: int, regions: Regions, bins: int) -> Tensor:
        in_cells = Regions(self.conventions.boxes_in_cells(regions.boxes, level), regions.images)
        return roi_align(maps[level], in_cells, bins, self.conventions.samples_per_bin(bins))


def roi_align(feature_map: Tensor, regions: Regions, bins: int, samples: int) -> Tensor:
    """Return (R, C, bins, bins) for regions given in cells, from `samples` ** 2 points in a bin."""
    if feature_map.requires_grad and feature_map.device.type == "cpu" and len(regions.boxes):
        pooled = _roi_align_by_lookup(feature_map.float(), regions, bins, samples)
    else:
        rois = torch.cat([regions.images[:, None].float(), regions.boxes], 1)
        scale, aligned = 1, True
        pooled = torch.ops.torchvision.roi_align(
            feature_map.float().contiguous(), rois, scale, bins, bins, samples, aligned
        )
    return pooled.to(feature_map.dtype)


def _roi_align_by_lookup(feature_map: Tensor, regions: Regions, bins: int, samples: int) -> Tensor:
    """Compute RoIAlign as weighted sums of whole cells.

    This is for training on a CPU, where torchvision's gradient takes a quarter of a step.
    """
    _, channels, height, width = feature_map.shape
    x1, y1, x2, y2 = regions.boxes.unbind(1)
    columns, column_weights = _cells_along_axis(x1, x2, width, bins, samples)
    rows, row_weights = _cells_along_axis(y1, y2, height, bins, samples)

    # The axes are the region, the bin's row and column, and then the cell's row and column.
    row_starts = (regions.images[:, None, None] * height + rows) * width
    cells = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]

    cells_per_bin = (2 * samples) ** 2
    sums = F.embedding_bag(
        cells.view(-1, cells_per_bin),
        feature_map.permute(0, 2, 3, 1).reshape(-1, channels),
        mode="sum",
        per_sample_weights=weights.view(-1, cells_per_bin),
    )
    return sums.view(-1, bins, bins, channels).permute(0, 3, 1, 2)


def _cells_along_axis(
    starts: Tensor, ends: Tensor, cell_count: int, bins: int, samples: int
) -> tuple[Tensor, Tensor]:
    """Return the cells that each bin reads along one axis, and their weights.

    Both are (R, bins, 2 * samples), since each point lies between two cells.
    """
    fractions = (torch.arange(bins * samples) + 0.5) / (bins * samples)
    points = torch.lerp(starts[:, None], ends[:, None], fractions) - 0.5
    inside = (points >= -1) & (points <= cell_count)
    points = points.clamp(0, cell_count - 1)
    cells = torch.stack([points.floor(), points.ceil()], 2).long()
    weights = torch.stack([1 - points.frac(), points.frac()], 2) * inside[:, :, None] / samples
    return cells.view(len(starts), bins, -1), weights.view(len(starts), bins, -1)


def box_means(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """Return (R, C) in fp32: the mean of one image's map in each box, which is given in cells."""

    def weights(starts: Tensor, ends: Tensor, cell_count: int) -> Tensor:
        """Return (R, cell_count): the fraction of each box's side that lies in each cell."""
        cells = torch.arange(cell_count, device=boxes.device).float()
        lengths = torch.minimum(ends[:, None], cells + 1) - torch.maximum(starts[:, None], cells)
        return lengths.clamp(min=0) / (ends - starts)[:, None]

    x1, y1, x2, y2 = boxes.unbind(1)
    rows = weights(y1, y2, feature_map.shape[2])
    columns = weights(x1, x2, feature_map.shape[3])
    by_cell = (rows[:, :, None] * columns[:, None]).flatten(1)
    return F.linear(by_cell, feature_map[0].flatten(1).float()).float()
