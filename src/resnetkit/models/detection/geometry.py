"""Anchors, the arithmetic of boxes, and NMS, on tensors. The package's docstring has the terms.

Nothing here branches on a tensor's shape or values, so it all exports to ONNX.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_convert

# How deltas are scaled, as in Faster R-CNN: those that move anchors, and those that move regions.
ANCHOR_CODER = BoxCoder((1, 1, 1, 1))
REGION_CODER = BoxCoder((10, 10, 5, 5))
PROPOSAL_NMS = 0.7  # the IoU over which one proposal suppresses another


def input_size(inputs: Tensor) -> Tensor:
    """Return the width and height of (N, 3, H, W) as a tensor, so that an export can vary them."""
    width = inputs.new_full((), inputs.shape[3], dtype=torch.float32)
    height = inputs.new_full((), inputs.shape[2], dtype=torch.float32)
    return torch.stack([width, height])


# Anchors


def anchor_shapes(sizes: Sequence[float], ratios: Sequence[float], device: torch.device) -> Tensor:
    """Return a box around the origin for each size and each ratio.

    A size is the square root of the area, and a ratio is height over width.
    """
    boxes = []
    for size in sizes:
        for ratio in ratios:
            half_width = size / math.sqrt(ratio) / 2
            half_height = size * math.sqrt(ratio) / 2
            boxes.append((-half_width, -half_height, half_width, half_height))
    return torch.tensor(boxes, device=device)


def anchors_at(shapes: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Return (A, 4): each of `shapes` at each point of a grid, row by row."""
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    shifts = torch.stack([x, y, x, y], -1).reshape(-1, 1, 4)
    return (shifts + shapes).reshape(-1, 4)


def centred_anchors(
    feature_map: Tensor, stride: int, sizes: Sequence[float], ratios: Sequence[float]
) -> Tensor:
    """Return (A, 4): the anchors of each size and ratio at the centre of each cell."""
    device = feature_map.device
    ys = (torch.arange(feature_map.shape[2], device=device) + 0.5) * stride
    xs = (torch.arange(feature_map.shape[3], device=device) + 0.5) * stride
    return anchors_at(anchor_shapes(sizes, ratios, device), ys, xs)


def by_anchor(outputs: Tensor, *shape: int) -> Tensor:
    """Return a convolution's (N, C, h, w) as (N, A, *shape), in the anchors' order and in fp32."""
    return outputs.permute(0, 2, 3, 1).reshape(outputs.shape[0], -1, *shape).float()


# Boxes


def box_sides(boxes: Tensor) -> Tensor:
    """Return (..., 2): each box's width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def shorter_sides(boxes: Tensor) -> Tensor:
    return torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])


def intersection_areas(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the area that two arrays of boxes have in common, with broadcasting."""
    top_left = torch.maximum(boxes[..., :2], others[..., :2])
    bottom_right = torch.minimum(boxes[..., 2:], others[..., 2:])
    return (bottom_right - top_left).clamp(min=0).prod(-1)


def paired_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the IoU of each box with the one in the same row of `others`."""
    shared = intersection_areas(boxes, others)
    return shared / (box_sides(boxes).prod(1) + box_sides(others).prod(1) - shared)


def apply_deltas(boxes: Tensor, deltas: Tensor, coder: BoxCoder) -> Tensor:
    """Return `boxes` moved by `deltas`: the inverse of `coder.encode_single`, with broadcasting."""
    sides = box_sides(boxes)
    deltas = deltas / deltas.new_tensor(coder.weights)
    new_centres = boxes[..., :2] + sides * (0.5 + deltas[..., :2])
    new_sides = sides * deltas[..., 2:].clamp(max=coder.bbox_xform_clip).exp()
    return box_convert(torch.cat([new_centres, new_sides], -1), "cxcywh", "xyxy")


def clip_boxes(boxes: Tensor, image_size: Tensor) -> Tensor:
    """Return `boxes` cut to the image, and at least a pixel across."""
    top_left = torch.minimum(boxes[..., :2].clamp(min=0), image_size - 1)
    bottom_right = torch.minimum(torch.maximum(boxes[..., 2:], top_left + 1), image_size)
    return torch.cat([top_left, bottom_right], -1)


# Choosing among boxes


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores, best first. Ties keep their order."""
    if torch.compiler.is_exporting():  # ONNX's sort is always stable, and takes no such option
        order = scores.argsort(dim=0, descending=True)
    else:
        order = scores.argsort(dim=0, descending=True, stable=True)
    return _truncate(order, count)


def nms(boxes: Tensor, scores: Tensor, iou: float, before: int, after: int | None = None) -> Tensor:
    """Return the indices that NMS keeps of the `before` best boxes: at most `after`, best first."""
    candidates = top_indices(scores, before)
    survivors = torch.ops.torchvision.nms(boxes[candidates], scores[candidates], iou)
    if after is not None:
        survivors = _truncate(survivors, after)
    return candidates[survivors]


def _truncate(indices: Tensor, count: int) -> Tensor:
    """Return `indices[:count]`, in a form that exports when the length is not known."""
    truncated = indices[torch.arange(indices.shape[0], device=indices.device) < count]
    torch._check(truncated.shape[0] <= count)  # the exporter overflows on a length with no bound
    return truncated
