"""What each network for boxes minimises. Each objective gives its micro-batch's share of the loss and of the error."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.ops import box_iou, generalized_box_iou_loss, roi_align

from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import MASK_SIDE, Detector
from resnetkit.models.detection.localizer import ClassRpn, Rcnn
from resnetkit.tasks.detection.batches import IGNORED

FOREGROUND = 0.5  # IoU
ANCHOR_RULE, REGION_RULE = (
    Matcher(0.7, 0.3, allow_low_quality_matches=True),
    Matcher(FOREGROUND, FOREGROUND),
)
DETECTOR_ANCHORS, LOCALIZER_ANCHORS = (
    256,
    8,
)  # sampled per image, of which at most half are positive
POSITIVE_SHARES = {"conv4": 0.25, "pyramid": 0.5}  # of an image's regions
GIOU_WEIGHT = 2
MASKS_PER_IMAGE = 12


@dataclass(frozen=True)
class Sample:
    """Positions among an image's candidates, and for each positive one the position of its object."""

    positive: Tensor
    negative: Tensor
    objects: Tensor

    @property
    def chosen(self) -> Tensor:
        return torch.cat([self.positive, self.negative])


def is_ignored(candidates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    """Whether each candidate is mostly inside an ignored box."""
    ignored = boxes[labels == IGNORED]
    shared = torch.minimum(candidates[:, None, 2:], ignored[:, 2:]) - torch.maximum(
        candidates[:, None, :2], ignored[:, :2]
    )
    return (
        shared.clamp(min=0).prod(2)
        > 0.5 * (candidates[:, 2:] - candidates[:, :2]).prod(1, keepdim=True)
    ).any(1)


def sample(
    candidates: Tensor, boxes: Tensor, labels: Tensor, rule: Matcher, count: int, positive: float
) -> Sample:
    """A candidate that is mostly inside an ignored box is never background."""
    real = (labels >= 0).nonzero()[:, 0]
    matches = torch.full_like(candidates[:, 0], Matcher.BELOW_LOW_THRESHOLD, dtype=torch.int64)
    if len(real):
        matches = rule(box_iou(boxes[real], candidates))
    kinds = torch.where(matches >= 0, 1, torch.where(matches == Matcher.BELOW_LOW_THRESHOLD, 0, -1))
    kinds[is_ignored(candidates, boxes, labels) & (kinds == 0)] = -1
    positives, negatives = (
        own[0].nonzero()[:, 0] for own in BalancedPositiveNegativeSampler(count, positive)([kinds])
    )
    return Sample(positives, negatives, real[matches[positives]])


def rpn_loss(
    anchors: Tensor, logits: Tensor, deltas: Tensor, boxes: Tensor, labels: Tensor, count: int
) -> Tensor:
    drawn = sample(anchors, boxes, labels, ANCHOR_RULE, count, 0.5)
    wanted = geometry.ANCHOR_CODER.encode_single(boxes[drawn.objects], anchors[drawn.positive])
    scores = F.softplus(-logits[drawn.positive]).sum() + F.softplus(logits[drawn.negative]).sum()
    return (
        scores + F.smooth_l1_loss(deltas[drawn.positive], wanted, beta=1 / 9, reduction="sum")
    ) / count


class DetectorLoss(nn.Module):
    """The RPN and the region classifier train jointly. The error is that of the regions' classes."""

    def __init__(self, network: Detector, regions: int, frozen: int) -> None:
        super().__init__()
        self.network, self.regions, self.frozen = network, regions, frozen

    def forward(
        self,
        inputs: Tensor,
        corners: Tensor,
        boxes: Tensor,
        labels: Tensor,
        masks: Tensor,
        share: Tensor,
    ) -> tuple[Tensor, Tensor]:
        network, rows = self.network, []
        maps = network.maps(inputs, self.frozen)
        loss, samples = self.first_stage(maps, corners, boxes, labels)
        for at, (candidates, drawn) in enumerate(samples):
            objects = F.pad(drawn.objects, (0, len(drawn.negative)), value=-1)
            rows.append((candidates[drawn.chosen], torch.full_like(objects, at), objects))
        regions, images, objects = map(torch.cat, zip(*rows, strict=True))
        scores, deltas = network.siblings(network.region_features(maps, regions, images, corners))
        hits = (objects >= 0).nonzero()[:, 0]
        owner = images[hits], objects[hits]
        classes = torch.full_like(objects, scores.shape[1] - 1).index_put_((hits,), labels[owner])
        region_loss, regions = self.second_stage(
            scores, deltas, regions, classes, hits, boxes[owner]
        )
        loss = loss + region_loss
        if network.mask_head:
            some = hits[torch.randperm(len(hits), device=hits.device)[: self.mask_count(labels)]]
            wanted = mask_targets(
                masks[images[some], objects[some]],
                boxes[images[some], objects[some]],
                regions[some],
            )
            outlines = network.masks(maps, regions[some], images[some], classes[some])
            loss = loss + F.binary_cross_entropy_with_logits(
                outlines, wanted, reduction="sum"
            ) / max(1, wanted.numel())
        return loss * share, (scores.argmax(1) != classes).sum() / max(1, len(regions)) * share

    def first_stage(
        self, maps: list[Tensor], corners: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Sample]]]:
        """The RPN's loss, and each image's candidate regions with the sample of them that trains."""
        anchors, logits, deltas = self.network.objectness(maps)
        loss, drawn, positive = (
            logits.new_zeros(()),
            [],
            POSITIVE_SHARES[self.network.settings.design],
        )
        for at, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
            own = rpn_loss(anchors, logits[at], deltas[at], own_boxes, own_labels, DETECTOR_ANCHORS)
            loss = loss + own / len(boxes)
            proposals, _ = self.network.proposals(
                maps, anchors, logits[at].detach(), deltas[at].detach(), corners[at]
            )
            candidates = torch.cat([proposals, own_boxes[own_labels >= 0]])
            drawn.append(
                (
                    candidates,
                    sample(candidates, own_boxes, own_labels, REGION_RULE, self.regions, positive),
                )
            )
        return loss, drawn

    def second_stage(
        self,
        scores: Tensor,
        deltas: Tensor,
        regions: Tensor,
        classes: Tensor,
        hits: Tensor,
        wanted: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The loss of the regions' classes and boxes, and the regions as the mask head should see them.

        `hits` are the positions of the regions that have an object, and `wanted` are those objects' boxes.
        """
        count, deltas = max(1, len(regions)), deltas[hits, classes[hits]]
        loss = F.cross_entropy(scores, classes, reduction="sum") / count
        if self.network.settings.design == "conv4":
            encoded = geometry.REGION_CODER.encode_single(wanted, regions[hits])
            return loss + F.smooth_l1_loss(deltas, encoded, reduction="sum") / count, regions
        moved = geometry.decode_boxes(regions[hits], deltas, geometry.REGION_CODER)
        return loss + GIOU_WEIGHT * generalized_box_iou_loss(moved, wanted, "sum") / max(
            1, len(hits)
        ), regions

    def mask_count(self, labels: Tensor) -> int:
        """The most regions of a micro-batch that train the mask head."""
        return MASKS_PER_IMAGE * len(labels)


def mask_targets(masks: Tensor, boxes: Tensor, regions: Tensor) -> Tensor:
    """Each mask, which spans its box, as its region sees it."""
    scales = (masks.shape[1] / (boxes[:, 2:] - boxes[:, :2])).repeat(1, 2)
    places = (regions - boxes[:, :2].repeat(1, 2)) * scales + 1
    rows = torch.cat([torch.arange(len(masks), device=masks.device)[:, None], places], 1)
    return roi_align(
        F.pad(masks[:, None] / 255, (1, 1, 1, 1)), rows, MASK_SIDE, sampling_ratio=2, aligned=True
    )[:, 0]


class ClassRpnLoss(nn.Module):
    """Only the RPNs of an image's own classes learn from it. The error is that of the image's class."""

    def __init__(self, network: ClassRpn, frozen: int) -> None:
        super().__init__()
        self.network, self.frozen = network, frozen

    def forward(
        self,
        inputs: Tensor,
        corners: Tensor,
        boxes: Tensor,
        labels: Tensor,
        masks: Tensor,
        share: Tensor,
    ) -> tuple[Tensor, Tensor]:
        classes, anchors, logits, deltas = self.network(inputs, self.frozen)
        # DDP needs a gradient for every layer, even from a batch with no objects.
        loss, wrong = 0 * (classes.sum() + logits.sum() + deltas.sum()), classes.new_zeros(())
        for at, own in enumerate(labels):
            present = own[own >= 0].unique().tolist()
            for label in present:
                rows = (own == label) | (own == IGNORED)
                outputs = logits[at, :, label], deltas[at, :, label]
                located = rpn_loss(anchors, *outputs, boxes[at, rows], own[rows], LOCALIZER_ANCHORS)
                loss = loss + (located - classes[at].log_softmax(0)[label]) / len(present)
            wrong += bool(present) and int(classes[at].argmax()) not in present
        return loss * share / len(inputs), wrong * share / len(inputs)


class RcnnLoss(nn.Module):
    def __init__(self, network: Rcnn, frozen: int) -> None:
        super().__init__()
        self.network, self.frozen = network, frozen

    def forward(
        self, crops: Tensor, labels: Tensor, regions: Tensor, boxes: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, deltas = self.network(crops, labels, self.frozen)
        hit = box_iou(regions, boxes).diagonal() >= FOREGROUND
        box_losses = F.smooth_l1_loss(
            deltas, geometry.REGION_CODER.encode_single(boxes, regions), reduction="none"
        ).sum(1)
        losses = (
            F.binary_cross_entropy_with_logits(logits, hit.float(), reduction="none")
            + hit * box_losses
        )
        return (losses * weights).sum(), (((logits > 0) != hit) * weights).sum()
