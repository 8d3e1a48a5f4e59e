"""The default detector's loss, in which both stages learn to score a box by how well it fits its object.

The RPN trains on all its anchors with the quality focal loss (Li et al., arXiv 2006.04388), and every object gets the
same number of them, however small it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou, generalized_box_iou_loss

from resnetkit.models.detection import geometry
from resnetkit.tasks.detection.losses import (
    GIOU_WEIGHT,
    MASKS_PER_IMAGE,
    DetectorLoss,
    Sample,
    is_ignored,
    sample,
)

FIRST_LOGIT = (
    -4.6
)  # an untrained RPN scores 0.01, so that the background does not swamp the first steps
ANCHORS_PER_OBJECT = 12
JITTERED_COPIES, JITTER = (
    3,
    0.12,
)  # of each true box, among the regions; the deviation is a share of its sides
REGION_RULE = Matcher(0.4, 0.4)
WORST_FIT, BEST_FIT = 0.3, 0.85  # the IoUs at which a region's box should score 0 and 1
MASKS_PER_OBJECT = 4


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each box with the one in the same row."""
    shared = (
        torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    ).clamp(min=0)
    areas = sum((own[:, 2:] - own[:, :2]).prod(1) for own in (first, second))
    return shared.prod(1) / (areas - shared.prod(1))


def assigned(anchors: Tensor, predicted: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The positive anchors, and the row of `boxes` for each.

    Each box takes the anchors that overlap it most, before and after they move. One that two take goes to the closer.
    """
    if not len(boxes):
        return (torch.zeros(0, dtype=torch.int64, device=boxes.device),) * 2
    fits, nearest = box_iou(boxes, anchors).topk(min(4 * ANCHORS_PER_OBJECT, len(anchors)))
    moved = paired_iou(predicted[nearest.flatten()], boxes.repeat_interleave(nearest.shape[1], 0))
    fits, best = (fits + moved.view_as(fits)).topk(min(ANCHORS_PER_OBJECT, len(anchors)))
    taken, columns = nearest.gather(1, best).unique(return_inverse=True)
    fits, objects = fits.new_zeros(len(boxes), len(taken)).scatter_(1, columns, fits).max(0)
    return taken[fits > 0], objects[fits > 0]


class QualityLoss(DetectorLoss):
    def first_stage(
        self, maps: list[Tensor], corners: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Sample]]]:
        anchors, logits, deltas = self.network.objectness(maps)
        predicted = geometry.decode_boxes(anchors, deltas.detach(), geometry.ANCHOR_CODER)
        counted, rows, drawn = torch.ones_like(logits, dtype=torch.bool), [], []
        for at, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
            real = own_boxes[own_labels >= 0]
            positive, objects = assigned(anchors, predicted[at], real)
            rows.append((torch.full_like(positive, at), positive, real[objects]))
            counted[at] = ~is_ignored(anchors, own_boxes, own_labels)
            candidates = self._candidates(predicted[at], logits[at].detach(), real, corners[at])
            drawn.append(
                (
                    candidates,
                    sample(candidates, own_boxes, own_labels, REGION_RULE, self.regions, 0.5),
                )
            )
        images, positive, wanted = map(torch.cat, zip(*rows, strict=True))
        moved = geometry.decode_boxes(
            anchors[positive], deltas[images, positive], geometry.ANCHOR_CODER
        )
        fits = torch.zeros_like(logits).index_put_(
            (images, positive), paired_iou(moved.detach(), wanted)
        )
        counted[images, positive] = True
        focal = (
            F.binary_cross_entropy_with_logits(logits, fits, reduction="none")
            * (logits.sigmoid() - fits).square()
        )
        loss = 2 * (focal * counted).sum() + GIOU_WEIGHT * generalized_box_iou_loss(
            moved, wanted, "sum"
        )
        return loss / max(ANCHORS_PER_OBJECT * len(boxes), len(positive)), drawn

    def second_stage(
        self,
        scores: Tensor,
        deltas: Tensor,
        regions: Tensor,
        classes: Tensor,
        hits: Tensor,
        wanted: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Every class's box learns from every object, so a rare class is placed as well as a common one."""
        moved = geometry.decode_boxes(regions[hits, None], deltas[hits], geometry.REGION_CODER)
        placement = generalized_box_iou_loss(moved, wanted[:, None].expand_as(moved)).mean(1).sum()
        own = moved.detach()[torch.arange(len(hits), device=hits.device), classes[hits]]
        fits = ((paired_iou(own, wanted) - WORST_FIT) / (BEST_FIT - WORST_FIT)).clamp(0, 1)
        shares = torch.zeros_like(scores).index_put_((hits, classes[hits]), fits)
        shares[:, -1] = 1 - shares.sum(1)
        loss = 2 * F.cross_entropy(scores, shares, reduction="sum") / max(1, len(regions))
        return loss + GIOU_WEIGHT * placement / max(1, len(hits)), regions.index_put((hits,), own)

    def mask_count(self, labels: Tensor) -> int:
        return min(MASKS_PER_IMAGE * len(labels), MASKS_PER_OBJECT * int((labels >= 0).sum()))

    def _candidates(
        self, predicted: Tensor, logits: Tensor, real: Tensor, corner: Tensor
    ) -> Tensor:
        """The RPN's best boxes, and boxes near the true ones, from which the second stage learns from the start."""
        scores, best = logits.topk(min(6 * self.regions, len(logits)))
        proposals = geometry.clipped(predicted[best], corner)
        kept = torch.ops.torchvision.nms(proposals, scores, geometry.PROPOSAL_NMS)[
            : 3 * self.regions // 2
        ]
        copies = real.repeat(JITTERED_COPIES, 1)
        copies = copies + JITTER * torch.randn_like(copies) * (
            copies[:, 2:] - copies[:, :2]
        ).repeat(1, 2)
        return torch.cat([proposals[kept], geometry.clipped(copies, corner)])
