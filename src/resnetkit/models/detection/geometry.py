"""Anchors and the arithmetic of boxes, written without branches on shapes or values, so that it exports."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_convert

ANCHOR_CODER, REGION_CODER = BoxCoder((1, 1, 1, 1)), BoxCoder((10, 10, 5, 5))
PROPOSAL_NMS = 0.7


def padded(inputs: Tensor, multiple: int) -> Tensor:
    """With zeros below and to the right, up to sides that are multiples of `multiple`."""
    below, right = (
        (side + multiple - 1) // multiple * multiple - side for side in inputs.shape[2:]
    )
    return F.pad(inputs, (0, right, 0, below))


def anchors(maps: Tensor, stride: int, sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """(cells x sizes x ratios, 4). A size is the root of the area, and a ratio is height over width."""
    rows, columns = (
        (torch.arange(side, device=maps.device) + 0.5) * stride for side in maps.shape[2:]
    )
    return _on_grid(_shapes(sizes, ratios, maps.device), rows, columns)


def whole_pixel_anchors(
    maps: Tensor, canvas: Sequence[int], sizes: Sequence[float], ratios: Sequence[float]
) -> Tensor:
    """As torchvision places them on an input whose height and width are `canvas`: rounded, and at each cell's corner.

    The step is rounded down, so on a level that does not divide the canvas it is less than the stride.
    """
    rows, columns = (
        (torch.arange(cells, device=maps.device) * (side // cells)).float()
        for side, cells in zip(canvas, maps.shape[2:], strict=True)
    )
    return _on_grid(_shapes(sizes, ratios, maps.device).round(), rows, columns)


def _shapes(sizes: Sequence[float], ratios: Sequence[float], device: torch.device) -> Tensor:
    halves = [
        (size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2)
        for size in sizes
        for ratio in ratios
    ]
    return torch.tensor([(-x, -y, x, y) for x, y in halves], device=device)


def _on_grid(shapes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x, y, x, y], -1).reshape(-1, 1, 4) + shapes).reshape(-1, 4)


def by_anchor(outputs: Tensor, *shape: int) -> Tensor:
    """A convolution's (N, channels, h, w) as (N, anchors, *shape), in fp32."""
    return outputs.permute(0, 2, 3, 1).reshape(outputs.shape[0], -1, *shape).float()


def decode_boxes(boxes: Tensor, deltas: Tensor, coder: BoxCoder) -> Tensor:
    """Apply box deltas: the inverse of `coder.encode_single`, with broadcasting."""
    sides, deltas = boxes[..., 2:] - boxes[..., :2], deltas / deltas.new_tensor(coder.weights)
    centres = boxes[..., :2] + sides * (0.5 + deltas[..., :2])
    return box_convert(
        torch.cat([centres, sides * deltas[..., 2:].clamp(max=coder.bbox_xform_clip).exp()], -1),
        "cxcywh",
        "xyxy",
    )


def clipped(boxes: Tensor, corner: Tensor) -> Tensor:
    """Inside an image whose width and height are `corner`, and at least a pixel across."""
    first = torch.minimum(boxes[..., :2].clamp(min=0), corner - 1)
    return torch.cat([first, torch.minimum(torch.maximum(boxes[..., 2:], first + 1), corner)], -1)


def least_side(boxes: Tensor) -> Tensor:
    return torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])


def first(indices: Tensor, count: int) -> Tensor:
    """`indices[:count]`, in a form that exports when the length is not known."""
    kept = indices[torch.arange(indices.shape[0], device=indices.device) < count]
    torch._check(kept.shape[0] <= count)  # the exporter overflows on a length with no bound
    return kept


def best(scores: Tensor, count: int) -> Tensor:
    """The positions of the `count` highest scores, in order."""
    stable = (
        {} if torch.compiler.is_exporting() else {"stable": True}
    )  # ONNX's sort is always stable
    return first(scores.argsort(dim=0, descending=True, **stable), count)


def suppressed(boxes: Tensor, scores: Tensor, overlap: float, before: int, after: int) -> Tensor:
    """Non-maximum suppression of the `before` best boxes: the positions of the `after` best that it keeps."""
    chosen = best(scores, before)
    return chosen[first(torch.ops.torchvision.nms(boxes[chosen], scores[chosen], overlap), after)]


def suppressed_by_level(
    boxes: Tensor, scores: Tensor, levels: Sequence[int], before: int
) -> Tensor:
    """The positions that the RPN's NMS keeps of each level's `before` best boxes. `levels` counts each one's boxes."""
    kept, start = [], 0
    for own_boxes, own_scores in zip(
        boxes.split(list(levels)), scores.split(list(levels)), strict=True
    ):
        chosen = best(own_scores, before)
        kept.append(
            start
            + chosen[torch.ops.torchvision.nms(own_boxes[chosen], own_scores[chosen], PROPOSAL_NMS)]
        )
        start += own_scores.shape[0]
    return torch.cat(kept)
