"""The small rules in which implementations of Faster R-CNN differ: ours, and torchvision's.

None has weights, but a detector works well only under the rules that it was trained with. So a
converted checkpoint keeps torchvision's, which its card records as `conventions`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.config.card import DetectorSettings
from resnetkit.models.detection import geometry


class Conventions:
    """resnetkit's own rules, for a detector whose maps have these `strides`."""

    FINE_POOLING = 14  # from this many bins across, RoIAlign takes one sample in each

    def __init__(self, settings: DetectorSettings, strides: Sequence[int]) -> None:
        self.settings = settings
        self.strides = strides

    def pad_inputs(self, inputs: Tensor, coarsest_stride: int) -> Tensor:
        """Return (N, 3, H, W) as the backbone should get it."""
        return inputs

    def anchors(self, maps: list[Tensor], level: int, sizes: Sequence[float]) -> Tensor:
        """Return (A, 4): the anchors of one level."""
        ratios = self.settings.anchor_ratios
        return geometry.centred_anchors(maps[level], self.strides[level], sizes, ratios)

    def clip_boxes(self, boxes: Tensor, image_size: Tensor) -> Tensor:
        """Return `boxes` cut to the image."""
        return geometry.clip_boxes(boxes, image_size)

    def choose_proposals(
        self, boxes: Tensor, logits: Tensor, level_counts: Sequence[int], before: int, after: int
    ) -> Tensor:
        """Return the indices of one image's proposals among its moved anchors, best first.

        `level_counts` are the anchors on each level. `before` boxes go to NMS, and `after` remain.
        """
        return geometry.nms(boxes, logits, geometry.PROPOSAL_NMS, before, after)

    def boxes_in_cells(self, boxes: Tensor, level: int) -> Tensor:
        """Return `boxes` in the cells of a level, as RoIAlign should read them."""
        return boxes / self.strides[level]

    def samples_per_bin(self, bins: int) -> int:
        """Return how many points RoIAlign takes along each side of a bin."""
        return 1 if bins >= self.FINE_POOLING else 2

    def valid_scores(self, scores: Tensor, boxes: Tensor) -> Tensor:
        """Return the scores (R, K), with 0 for any of `boxes` (R, K, 4) that is no answer."""
        return scores


class TorchvisionConventions(Conventions):
    """The rules of torchvision's `FasterRCNN` and `MaskRCNN`."""

    CANDIDATES_PER_LEVEL = 1000  # the fewest that go to NMS
    MIN_PROPOSAL_SIDE = 1e-3
    MIN_BOX_SIDE = 1e-2

    def pad_inputs(self, inputs: Tensor, coarsest_stride: int) -> Tensor:
        """Add zeros below and to the right, until the stride divides both sides."""

        def padding(side: int) -> int:
            return (side + coarsest_stride - 1) // coarsest_stride * coarsest_stride - side

        return F.pad(inputs, (0, padding(inputs.shape[3]), 0, padding(inputs.shape[2])))

    def anchors(self, maps: list[Tensor], level: int, sizes: Sequence[float]) -> Tensor:
        """Round the anchors to whole pixels, and put them at the top left corner of each cell."""
        device = maps[level].device

        def positions(axis: int) -> Tensor:
            input_side = maps[0].shape[axis] * self.strides[0]
            cells = maps[level].shape[axis]
            step = input_side // cells  # less than the stride, unless that divides the side
            return (torch.arange(cells, device=device) * step).float()

        shapes = geometry.anchor_shapes(sizes, self.settings.anchor_ratios, device).round()
        return geometry.anchors_at(shapes, ys=positions(2), xs=positions(3))

    def clip_boxes(self, boxes: Tensor, image_size: Tensor) -> Tensor:
        """Leave a box outside the image with no area, for which it is dropped later."""
        return torch.minimum(boxes.clamp(min=0), image_size.repeat(2))

    def choose_proposals(
        self, boxes: Tensor, logits: Tensor, level_counts: Sequence[int], before: int, after: int
    ) -> Tensor:
        """Apply NMS to each level apart, with a limit for each in place of `before`."""
        limit = max(self.CANDIDATES_PER_LEVEL, self.settings.proposals)
        levels = zip(boxes.split(list(level_counts)), logits.split(list(level_counts)), strict=True)
        by_level = []
        start = 0
        for level_boxes, level_logits in levels:
            within_level = geometry.nms(level_boxes, level_logits, geometry.PROPOSAL_NMS, limit)
            by_level.append(start + within_level)
            start += level_logits.shape[0]
        survivors = torch.cat(by_level)
        survivors = survivors[geometry.shorter_sides(boxes[survivors]) >= self.MIN_PROPOSAL_SIDE]
        return survivors[geometry.top_indices(logits[survivors], after)]

    def boxes_in_cells(self, boxes: Tensor, level: int) -> Tensor:
        """Imitate RoIAlign's `aligned=False`: half a cell further on, and at least one across."""
        cells = super().boxes_in_cells(boxes, level)
        bottom_right = torch.maximum(cells[:, 2:], cells[:, :2] + 1)
        return torch.cat([cells[:, :2], bottom_right], 1) + 0.5

    def samples_per_bin(self, bins: int) -> int:
        return 2

    def valid_scores(self, scores: Tensor, boxes: Tensor) -> Tensor:
        return scores * (geometry.shorter_sides(boxes) >= self.MIN_BOX_SIDE)


CONVENTIONS = {"resnetkit": Conventions, "torchvision": TorchvisionConventions}
