"""What each network for boxes minimises.

Each loss returns its micro-batch's part of the whole batch's mean loss and mean error.

Shapes: N images, M objects in an image (with padding), A anchors, R regions, P positive ones among
those, K classes. A *candidate* is an anchor or a region that may be trained on. It is *positive* if
it is matched to an object, and *negative* if it is taught as background. `models.detection` has the
other terms.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.ops import box_iou, generalized_box_iou_loss, roi_align

from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.heads import MASK_SIDE
from resnetkit.models.detection.localizer import ClassRpn, Rcnn
from resnetkit.models.detection.pooling import Regions
from resnetkit.models.detection.proposals import RpnOutputs

# Labels that stand for no class.
PADDING = -1  # a row that holds no object
IGNORED = -2  # a box that is neither an object nor background

FOREGROUND_IOU = 0.5
ANCHOR_MATCHER = Matcher(0.7, 0.3, allow_low_quality_matches=True)
GIOU_WEIGHT = 2
MASKS_PER_IMAGE = 12  # the regions that train the mask head, on average


@dataclass(frozen=True)
class Targets:
    """The objects of a micro-batch. A loss gets these fields in order, after the inputs."""

    image_sizes: Tensor  # (N, 2): width and height, without the padding
    boxes: Tensor  # (N, M, 4)
    labels: Tensor  # (N, M): a class, PADDING or IGNORED
    masks: Tensor  # uint8 (N, M, side, side), each spanning its box
    batch_fraction: Tensor  # a single number: N over the size of the whole batch

    def __len__(self) -> int:
        return len(self.labels)

    def trained_boxes(self, image: int) -> Tensor:
        """Return the boxes of one image that are neither padding nor ignored."""
        return self.boxes[image][self.labels[image] >= 0]


# Matching and sampling, as in Faster R-CNN


@dataclass(frozen=True)
class CandidateSample:
    """The candidates of one image that train, by their indices."""

    positive: Tensor
    negative: Tensor
    objects: Tensor  # for each positive one, its object's index


def sample_candidates(
    candidates: Tensor,
    boxes: Tensor,
    labels: Tensor,
    matcher: Matcher,
    count: int,
    positive_fraction: float,
) -> CandidateSample:
    """Draw `count` of one image's candidates, of which at most `positive_fraction` are positive."""
    objects = (labels >= 0).nonzero()[:, 0]
    if len(objects):
        matches = matcher(box_iou(boxes[objects], candidates))
    else:
        matches = torch.full_like(candidates[:, 0], Matcher.BELOW_LOW_THRESHOLD, dtype=torch.int64)
    is_negative = (matches == Matcher.BELOW_LOW_THRESHOLD) & ~_is_ignored(candidates, boxes, labels)
    # torchvision's sampler takes 1 for positive, 0 for negative and -1 for neither.
    kinds = torch.where(matches >= 0, 1, torch.where(is_negative, 0, -1))
    sampler = BalancedPositiveNegativeSampler(count, positive_fraction)
    (positive_mask,), (negative_mask,) = sampler([kinds])
    positive = positive_mask.nonzero()[:, 0]
    return CandidateSample(positive, negative_mask.nonzero()[:, 0], objects[matches[positive]])


def _is_ignored(candidates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    """Return whether each candidate is mostly inside an ignored box, and so is not background."""
    inside = geometry.intersection_areas(candidates[:, None], boxes[labels == IGNORED])
    return (inside > 0.5 * geometry.box_sides(candidates).prod(1, keepdim=True)).any(1)


def _sampled_rpn_loss(
    anchors: Tensor, logits: Tensor, deltas: Tensor, boxes: Tensor, labels: Tensor, count: int
) -> Tensor:
    """Return one image's RPN loss, over `count` anchors of which at most half are positive."""
    sample = sample_candidates(anchors, boxes, labels, ANCHOR_MATCHER, count, 0.5)
    positive, negative = sample.positive, sample.negative
    true_deltas = geometry.ANCHOR_CODER.encode_single(boxes[sample.objects], anchors[positive])
    score_loss = F.softplus(-logits[positive]).sum() + F.softplus(logits[negative]).sum()
    box_loss = F.smooth_l1_loss(deltas[positive], true_deltas, beta=1 / 9, reduction="sum")
    return (score_loss + box_loss) / count


# Detectors


@dataclass(frozen=True)
class TrainingRegions:
    """The regions of a micro-batch that train the second stage."""

    regions: Regions
    labels: Tensor  # (R,): a class, or the index of the background's score
    objects: Tensor  # (R,): the object's index in its image, or -1 for background
    positive: Tensor  # (P,): the rows that have an object
    true_boxes: Tensor  # (P, 4): those objects' boxes


class DetectorLoss(nn.Module, abc.ABC):
    """Trains both stages and any mask head jointly. The error is that of the regions' classes."""

    region_matcher: Matcher  # which candidate regions are positive, and which negative

    def __init__(self, network: Detector, regions_per_image: int, frozen_stages: int) -> None:
        super().__init__()
        self.network = network
        self.regions_per_image = regions_per_image
        self.frozen_stages = frozen_stages

    def forward(self, inputs: Tensor, *target_fields: Tensor) -> tuple[Tensor, Tensor]:
        targets = Targets(*target_fields)
        network = self.network
        maps = network.feature_maps(inputs, self.frozen_stages)
        rpn_loss, chosen = self.first_stage(network.rpn(maps), targets)

        features = network.region_features(maps, chosen.regions, targets.image_sizes)
        logits, deltas = network.siblings(features)
        region_loss, mask_boxes = self.second_stage(logits, deltas, chosen)
        loss = rpn_loss + region_loss
        if network.mask_head is not None:
            loss = loss + self._mask_loss(maps, mask_boxes, chosen, targets)

        error = (logits.argmax(1) != chosen.labels).sum() / max(1, len(logits))
        return loss * targets.batch_fraction, error * targets.batch_fraction

    @abc.abstractmethod
    def first_stage(self, rpn: RpnOutputs, targets: Targets) -> tuple[Tensor, TrainingRegions]:
        """Return the RPN's loss, and the regions for the second stage."""

    @abc.abstractmethod
    def second_stage(
        self, logits: Tensor, deltas: Tensor, chosen: TrainingRegions
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of the regions' classes and boxes, and boxes (R, 4) for the mask head."""

    def mask_count(self, targets: Targets) -> int:
        """Return the most regions that train the mask head."""
        return MASKS_PER_IMAGE * len(targets)

    def _sample_regions(
        self, candidates: Tensor, targets: Targets, image: int, positive_fraction: float
    ) -> tuple[Tensor, Tensor]:
        """Return the boxes that train of one image's candidates, and each one's object or -1."""
        sample = sample_candidates(
            candidates,
            targets.boxes[image],
            targets.labels[image],
            self.region_matcher,
            self.regions_per_image,
            positive_fraction,
        )
        boxes = candidates[torch.cat([sample.positive, sample.negative])]
        return boxes, F.pad(sample.objects, (0, len(sample.negative)), value=-1)

    def _join_regions(
        self, by_image: list[tuple[Tensor, Tensor]], targets: Targets
    ) -> TrainingRegions:
        """Put together what `_sample_regions` returned for each image."""
        boxes, objects_by_image = zip(*by_image, strict=True)
        objects = torch.cat(objects_by_image)
        images = _image_indices(objects_by_image)
        positive = (objects >= 0).nonzero()[:, 0]
        matched = images[positive], objects[positive]
        background = self.network.siblings.scores.out_features - 1
        labels = torch.full_like(objects, background)
        labels[positive] = targets.labels[matched]
        regions = Regions(torch.cat(boxes), images)
        return TrainingRegions(regions, labels, objects, positive, targets.boxes[matched])

    def _mask_loss(
        self, maps: list[Tensor], boxes: Tensor, chosen: TrainingRegions, targets: Targets
    ) -> Tensor:
        shuffled = torch.randperm(len(chosen.positive), device=boxes.device)
        rows = chosen.positive[shuffled[: self.mask_count(targets)]]
        regions = Regions(boxes[rows], chosen.regions.images[rows])
        matched = regions.images, chosen.objects[rows]
        true_masks = mask_targets(targets.masks[matched], targets.boxes[matched], regions.boxes)
        logits = self.network.mask_logits(maps, regions, chosen.labels[rows])
        loss = F.binary_cross_entropy_with_logits(logits, true_masks, reduction="sum")
        return loss / max(1, true_masks.numel())


def _image_indices(by_image: Sequence[Tensor]) -> Tensor:
    """Return the index of its image for each entry of `torch.cat(by_image)`."""
    return torch.cat([torch.full_like(entries, image) for image, entries in enumerate(by_image)])


def mask_targets(masks: Tensor, boxes: Tensor, regions: Tensor) -> Tensor:
    """Return (R, 28, 28) from 0 to 1: what each region sees of its mask, which spans its box."""
    # A border of zeros stops RoIAlign from repeating the mask's edge outside its box.
    padded = F.pad(masks[:, None] / 255, (1, 1, 1, 1))
    scales = (masks.shape[1] / geometry.box_sides(boxes)).repeat(1, 2)
    on_masks = (regions - boxes[:, :2].repeat(1, 2)) * scales + 1
    rois = torch.cat([torch.arange(len(masks), device=masks.device)[:, None], on_masks], 1)
    return roi_align(padded, rois, MASK_SIDE, sampling_ratio=2, aligned=True)[:, 0]


class SampledLoss(DetectorLoss):
    """Faster R-CNN's loss, with sampled anchors and hard labels."""

    ANCHORS_PER_IMAGE = 256
    region_matcher = Matcher(FOREGROUND_IOU, FOREGROUND_IOU)

    @property
    def follows_paper(self) -> bool:
        """Appendix A's design keeps Fast R-CNN's quarter of positive regions, and its box loss."""
        return self.network.settings.design == "conv4"

    def first_stage(self, rpn: RpnOutputs, targets: Targets) -> tuple[Tensor, TrainingRegions]:
        positive_fraction = 0.25 if self.follows_paper else 0.5
        loss = rpn.logits.new_zeros(())
        sampled = []
        for image in range(len(targets)):
            image_loss = _sampled_rpn_loss(
                rpn.anchors,
                rpn.logits[image],
                rpn.deltas[image],
                targets.boxes[image],
                targets.labels[image],
                self.ANCHORS_PER_IMAGE,
            )
            loss = loss + image_loss / len(targets)
            proposals, _ = self.network.rpn.propose(rpn, image, targets.image_sizes[image])
            candidates = torch.cat([proposals, targets.trained_boxes(image)])
            sampled.append(self._sample_regions(candidates, targets, image, positive_fraction))
        return loss, self._join_regions(sampled, targets)

    def second_stage(
        self, logits: Tensor, deltas: Tensor, chosen: TrainingRegions
    ) -> tuple[Tensor, Tensor]:
        positive = chosen.positive
        regions = chosen.regions.boxes[positive]
        deltas = deltas[positive, chosen.labels[positive]]
        region_count = max(1, len(logits))
        class_loss = F.cross_entropy(logits, chosen.labels, reduction="sum") / region_count
        if self.follows_paper:
            true_deltas = geometry.REGION_CODER.encode_single(chosen.true_boxes, regions)
            box_loss = F.smooth_l1_loss(deltas, true_deltas, reduction="sum") / region_count
        else:
            boxes = geometry.apply_deltas(regions, deltas, geometry.REGION_CODER)
            giou_loss = generalized_box_iou_loss(boxes, chosen.true_boxes, "sum")
            box_loss = GIOU_WEIGHT * giou_loss / max(1, len(positive))
        return class_loss + box_loss, chosen.regions.boxes


class QualityLoss(DetectorLoss):
    """The default loss, in which both stages learn to score a box by how well it fits its object.

    The RPN trains on all its anchors with the quality focal loss (Li et al., arXiv 2006.04388), and
    every object gets as many positive ones, however small it is. In the second stage every class's
    box learns from every object, so that a rare class is placed as well as a common one.
    """

    INITIAL_RPN_LOGIT = -4.6  # a score of 0.01, so that background does not swamp the first steps
    SCORE_WEIGHT = 2
    ANCHORS_PER_OBJECT = 12
    JITTERED_COPIES = 3  # of each true box, among the candidate regions
    JITTER = 0.12  # their corners' deviation, as a fraction of the box's sides
    ZERO_SCORE_IOU = 0.3
    FULL_SCORE_IOU = 0.85
    MASKS_PER_OBJECT = 4
    region_matcher = Matcher(0.4, 0.4)

    def first_stage(self, rpn: RpnOutputs, targets: Targets) -> tuple[Tensor, TrainingRegions]:
        moved = geometry.apply_deltas(rpn.anchors, rpn.deltas.detach(), geometry.ANCHOR_CODER)
        is_trained = torch.ones_like(rpn.logits, dtype=torch.bool)
        positive_by_image = []
        true_boxes_by_image = []
        sampled = []
        for image in range(len(targets)):
            boxes = targets.trained_boxes(image)
            positive, objects = self.assign_anchors(rpn.anchors, moved[image], boxes)
            positive_by_image.append(positive)
            true_boxes_by_image.append(boxes[objects])
            ignored = _is_ignored(rpn.anchors, targets.boxes[image], targets.labels[image])
            is_trained[image] = ~ignored
            candidates = self._candidate_regions(
                moved[image], rpn.logits[image].detach(), boxes, targets.image_sizes[image]
            )
            sampled.append(self._sample_regions(candidates, targets, image, 0.5))

        images = _image_indices(positive_by_image)
        positive = torch.cat(positive_by_image)
        true_boxes = torch.cat(true_boxes_by_image)
        is_trained[images, positive] = True
        boxes = geometry.apply_deltas(
            rpn.anchors[positive], rpn.deltas[images, positive], geometry.ANCHOR_CODER
        )
        qualities = torch.zeros_like(rpn.logits)
        qualities[images, positive] = geometry.paired_iou(boxes.detach(), true_boxes)

        cross_entropy = F.binary_cross_entropy_with_logits(rpn.logits, qualities, reduction="none")
        focal = cross_entropy * (rpn.logits.sigmoid() - qualities).square()
        score_loss = self.SCORE_WEIGHT * (focal * is_trained).sum()
        box_loss = GIOU_WEIGHT * generalized_box_iou_loss(boxes, true_boxes, "sum")
        count = max(self.ANCHORS_PER_OBJECT * len(targets), len(positive))
        return (score_loss + box_loss) / count, self._join_regions(sampled, targets)

    def second_stage(
        self, logits: Tensor, deltas: Tensor, chosen: TrainingRegions
    ) -> tuple[Tensor, Tensor]:
        positive, regions = chosen.positive, chosen.regions.boxes
        labels = chosen.labels[positive]
        boxes_by_class = geometry.apply_deltas(  # (P, K, 4)
            regions[positive, None], deltas[positive], geometry.REGION_CODER
        )
        true_boxes = chosen.true_boxes[:, None].expand_as(boxes_by_class)
        giou_loss = generalized_box_iou_loss(boxes_by_class, true_boxes).mean(1).sum()

        # A region's class should score by its box's IoU, and the background takes the rest.
        boxes = boxes_by_class.detach()[torch.arange(len(labels), device=labels.device), labels]
        overlaps = geometry.paired_iou(boxes, chosen.true_boxes)
        qualities = (overlaps - self.ZERO_SCORE_IOU) / (self.FULL_SCORE_IOU - self.ZERO_SCORE_IOU)
        true_scores = torch.zeros_like(logits)
        true_scores[positive, labels] = qualities.clamp(0, 1)
        true_scores[:, -1] = 1 - true_scores.sum(1)
        cross_entropy = F.cross_entropy(logits, true_scores, reduction="sum")

        score_loss = self.SCORE_WEIGHT * cross_entropy / max(1, len(logits))
        box_loss = GIOU_WEIGHT * giou_loss / max(1, len(positive))
        return score_loss + box_loss, regions.index_put((positive,), boxes)

    def mask_count(self, targets: Targets) -> int:
        objects = int((targets.labels >= 0).sum())
        return min(super().mask_count(targets), self.MASKS_PER_OBJECT * objects)

    @classmethod
    def assign_anchors(cls, anchors: Tensor, moved: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of one image's positive anchors, and the row of `boxes` for each.

        Each box takes the anchors that overlap it most, adding their IoUs before and after the RPN
        has `moved` them. An anchor that two boxes take goes to the one that it fits better.
        """
        if not len(boxes):
            nothing = torch.zeros(0, dtype=torch.int64, device=boxes.device)
            return nothing, nothing
        shortlist_length = min(4 * cls.ANCHORS_PER_OBJECT, len(anchors))
        overlaps, shortlist = box_iou(boxes, anchors).topk(shortlist_length)
        moved_overlaps = geometry.paired_iou(
            moved[shortlist.flatten()], boxes.repeat_interleave(shortlist_length, 0)
        )
        fits = overlaps + moved_overlaps.view_as(overlaps)
        fits, best = fits.topk(min(cls.ANCHORS_PER_OBJECT, len(anchors)))

        taken, columns = shortlist.gather(1, best).unique(return_inverse=True)
        fit_table = fits.new_zeros(len(boxes), len(taken)).scatter_(1, columns, fits)
        best_fits, objects = fit_table.max(0)
        return taken[best_fits > 0], objects[best_fits > 0]

    def _candidate_regions(
        self, moved: Tensor, logits: Tensor, true_boxes: Tensor, image_size: Tensor
    ) -> Tensor:
        """Return the RPN's best boxes, and jittered true ones, to learn from before it is good."""
        before_nms = min(6 * self.regions_per_image, len(logits))
        after_nms = 3 * self.regions_per_image // 2
        scores, best = logits.topk(before_nms)
        proposals = geometry.clip_boxes(moved[best], image_size)
        survivors = torch.ops.torchvision.nms(proposals, scores, geometry.PROPOSAL_NMS)[:after_nms]

        copies = true_boxes.repeat(self.JITTERED_COPIES, 1)
        shifts = self.JITTER * torch.randn_like(copies) * geometry.box_sides(copies).repeat(1, 2)
        return torch.cat([proposals[survivors], geometry.clip_boxes(copies + shifts, image_size)])


DETECTOR_LOSSES: dict[str, type[DetectorLoss]] = {"sampled": SampledLoss, "quality": QualityLoss}


# Localizers


class ClassRpnLoss(nn.Module):
    """Trains the classifier, and the RPNs of each image's own classes.

    The error is that of the image's class.
    """

    ANCHORS_PER_CLASS = 8

    def __init__(self, network: ClassRpn, frozen_stages: int) -> None:
        super().__init__()
        self.network = network
        self.frozen_stages = frozen_stages

    def forward(self, inputs: Tensor, *target_fields: Tensor) -> tuple[Tensor, Tensor]:
        targets = Targets(*target_fields)
        outputs = self.network(inputs, self.frozen_stages)
        # DDP needs a gradient for every layer, even from a batch with no objects.
        loss = 0 * (outputs.class_logits.sum() + outputs.logits.sum() + outputs.deltas.sum())
        errors = outputs.class_logits.new_zeros(())
        for image, image_labels in enumerate(targets.labels):
            classes = image_labels[image_labels >= 0].unique().tolist()
            for label in classes:
                rows = (image_labels == label) | (image_labels == IGNORED)
                rpn_loss = _sampled_rpn_loss(
                    outputs.anchors,
                    outputs.logits[image, :, label],
                    outputs.deltas[image, :, label],
                    targets.boxes[image, rows],
                    image_labels[rows],
                    self.ANCHORS_PER_CLASS,
                )
                log_likelihood = outputs.class_logits[image].log_softmax(0)[label]
                loss = loss + (rpn_loss - log_likelihood) / len(classes)
            if classes and int(outputs.class_logits[image].argmax()) not in classes:
                errors += 1
        fraction = targets.batch_fraction
        return loss * fraction / len(targets), errors * fraction / len(targets)


class RcnnLoss(nn.Module):
    """Teaches whether a crop is positive, and if so its box. The error counts wrong scores."""

    def __init__(self, network: Rcnn, frozen_stages: int) -> None:
        super().__init__()
        self.network = network
        self.frozen_stages = frozen_stages

    def forward(
        self, crops: Tensor, labels: Tensor, proposals: Tensor, true_boxes: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, deltas = self.network(crops, labels, self.frozen_stages)
        is_positive = box_iou(proposals, true_boxes).diagonal() >= FOREGROUND_IOU
        true_deltas = geometry.REGION_CODER.encode_single(true_boxes, proposals)
        box_losses = F.smooth_l1_loss(deltas, true_deltas, reduction="none").sum(1)
        score_losses = F.binary_cross_entropy_with_logits(
            logits, is_positive.float(), reduction="none"
        )
        losses = score_losses + is_positive * box_losses
        is_wrong = (logits > 0) != is_positive
        return (losses * weights).sum(), (is_wrong * weights).sum()
