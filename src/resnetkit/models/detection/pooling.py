"""RoIAlign, and the pyramid level that suits a region."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import torchvision  # noqa: F401 - registers its operators
from torch import Tensor

CANONICAL_SIDE, CANONICAL_LEVEL = (
    224,
    4,
)  # a region of this side in pixels is pooled at a stride of 2 ** 4


def levels_of(regions: Tensor, strides: Sequence[int]) -> Tensor:
    """Each region's position in `strides`, by equation 1 of the feature pyramid paper (arXiv 1612.03144)."""
    sides = regions[:, 2:] - regions[:, :2]
    levels = CANONICAL_LEVEL + ((sides[:, 0] * sides[:, 1]).sqrt() / CANONICAL_SIDE).log2()
    return ((levels + 1e-6).floor() - math.log2(strides[0])).clamp(0, len(strides) - 1).long()


def as_unaligned(boxes: Tensor) -> Tensor:
    """The boxes at which `aligned` reads what RoIAlign's first form does: half a cell on, and at least one across."""
    return torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + 1)], 1) + 0.5


def aligned(maps: Tensor, boxes: Tensor, images: Tensor, side: int, samples: int) -> Tensor:
    """(R, channels, side, side), for `boxes` in cells. Each value is the mean of `samples` x `samples` points."""
    if maps.requires_grad and maps.device.type == "cpu" and len(boxes):
        return _by_lookup(maps.float(), boxes, images, side, samples).to(maps.dtype)
    rows = torch.cat([images[:, None].float(), boxes], 1)
    return torch.ops.torchvision.roi_align(
        maps.float().contiguous(), rows, 1, side, side, samples, True
    ).to(maps.dtype)


def _by_lookup(maps: Tensor, boxes: Tensor, images: Tensor, side: int, samples: int) -> Tensor:
    """The same as weighted sums of whole cells. On a CPU, torchvision's gradient takes a quarter of a training step."""
    _, channels, height, width = maps.shape
    steps = (torch.arange(side * samples) + 0.5) / (side * samples)

    def along(axis: int, cells: int) -> tuple[Tensor, Tensor]:
        """(R, side, 2 x samples): the cells that each bin reads, and their weights."""
        points = torch.lerp(boxes[:, axis, None], boxes[:, axis + 2, None], steps) - 0.5
        inside, points = (points >= -1) & (points <= cells), points.clamp(0, cells - 1)
        near = torch.stack([points.floor(), points.ceil()], 2).long()
        weights = torch.stack([1 - points.frac(), points.frac()], 2) * inside[:, :, None] / samples
        return near.view(len(boxes), side, -1), weights.view(len(boxes), side, -1)

    (columns, across), (rows, down) = along(0, width), along(1, height)
    cells = ((images[:, None, None] * height + rows) * width)[:, :, None, :, None] + columns[
        :, None, :, None
    ]
    weights = down[:, :, None, :, None] * across[:, None, :, None]
    table, reads = maps.permute(0, 2, 3, 1).reshape(-1, channels), 4 * samples**2
    sums = F.embedding_bag(
        cells.view(-1, reads), table, mode="sum", per_sample_weights=weights.view(-1, reads)
    )
    return sums.view(-1, side, side, channels).permute(0, 3, 1, 2)
