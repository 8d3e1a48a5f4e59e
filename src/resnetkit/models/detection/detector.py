"""Faster R-CNN, as in appendix A or on a feature pyramid, with an optional mask head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FeaturePyramidNetwork, box_iou

from resnetkit.config.card import Card
from resnetkit.models.detection import geometry, pooling
from resnetkit.models.detection.backbone import Backbone
from resnetkit.models.detection.heads import BoxHead, BoxPredictor, mask_head

# How many of the RPN's boxes are kept, as multiples of `proposals`: before NMS in testing, before NMS in training, and
# after NMS in training. For 300 proposals, conv4's are Faster R-CNN's 6,000, 12,000 and 2,000.
CANDIDATES = {"conv4": (20, 40, 20 / 3), "pyramid": (20, 10, 3)}
VOTING = {
    "conv4": None,
    "pyramid": 0.7,
}  # the IoU at which boxes vote, where a design has box voting
MASK_SIDE = 28
LOWEST_SCORE = 0.01
SURE_PROPOSAL = (
    0.5  # with `rpn_scores`, the RPN's score under which a proposal lowers its boxes' scores
)
MOST_SCORED = 20_000  # pairs of region and class that reach the last NMS
# By torchvision's conventions: the fewest of a level's boxes that go to NMS, and the least sides that are kept.
LEVEL_CANDIDATES, LEAST_PROPOSAL, LEAST_BOX = 1000, 1e-3, 1e-2


class Detector(nn.Module):
    """Normalised (1, 3, H, W) to boxes, scores and labels, and with a mask head each box's (28, 28) probabilities."""

    def __init__(self, card: Card, masks: bool) -> None:
        super().__init__()
        assert card.detection
        self.settings = settings = card.detection
        self.as_torchvision = settings.conventions == "torchvision"
        self.body = Backbone(
            card.spec,
            settings.design,
            settings.pyramid_stages if settings.design == "pyramid" else 1,
        )
        self.strides = self.body.strides + [2 * self.body.strides[-1]] * (settings.levels == 5)
        self.pyramid = self.hidden = None
        channels, features, classes = (
            self.body.channels[0],
            self.body.region_channels,
            len(card.classes),
        )
        if settings.design == "pyramid":
            channels, features = settings.channels, 4 * settings.channels
            self.pyramid = FeaturePyramidNetwork(self.body.channels, channels)
            self.hidden = BoxHead(
                channels, settings.region_size, features, settings.box_convs, settings.box_linears
            )
        self.sizes_a_level = len(settings.anchor_sizes) // len(self.strides)
        self.rpn = RPNHead(
            channels, self.sizes_a_level * len(settings.anchor_ratios), settings.rpn_convs
        )
        # The attributes' names are state-dict keys in released model files. The background's score is the last.
        self.siblings = BoxPredictor(
            features * (1 + settings.context), classes + settings.unused_scores + 1, classes
        )
        outputs = classes if settings.class_masks else 1
        self.mask_head = (
            mask_head(channels, settings.channels, settings.mask_convs, outputs) if masks else None
        )

    def maps(self, inputs: Tensor, frozen: int = 0) -> list[Tensor]:
        """The maps at each of `strides`."""
        if (
            self.as_torchvision and not frozen
        ):  # only training has a frozen prefix, and it pads its own batches
            inputs = geometry.padded(inputs, self.body.strides[-1])
        maps = self.body(inputs, frozen)
        if self.pyramid:
            maps = list(self.pyramid({str(at): own for at, own in enumerate(maps)}).values())
        return [*maps, F.max_pool2d(maps[-1], 1, 2)] if len(maps) < len(self.strides) else maps

    def objectness(self, maps: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors (A, 4), with the RPN's logits (N, A) and box deltas (N, A, 4)."""
        logits, deltas = self.rpn(maps)
        return (
            torch.cat([self._anchors(maps, level) for level in range(len(maps))]),
            torch.cat([geometry.by_anchor(own) for own in logits], 1),
            torch.cat([geometry.by_anchor(own, 4) for own in deltas], 1),
        )

    def proposals(
        self, maps: list[Tensor], anchors: Tensor, logits: Tensor, deltas: Tensor, corner: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The proposals (R, 4) of one image, whose width and height are `corner`, and their logits."""
        count = self.settings.proposals
        tested, *trained = (
            round(count * multiple) for multiple in CANDIDATES[self.settings.design]
        )
        boxes = self._clipped(geometry.decode_boxes(anchors, deltas, geometry.ANCHOR_CODER), corner)
        before, after = trained if self.training else (tested, count)
        if not self.as_torchvision:
            kept = geometry.suppressed(boxes, logits, geometry.PROPOSAL_NMS, before, after)
            return boxes[kept], logits[kept]
        shapes = self.sizes_a_level * len(self.settings.anchor_ratios)
        levels = [shapes * own.shape[2] * own.shape[3] for own in maps]
        kept = geometry.suppressed_by_level(boxes, logits, levels, max(LEVEL_CANDIDATES, count))
        kept = kept[geometry.least_side(boxes[kept]) >= LEAST_PROPOSAL]
        kept = kept[geometry.best(logits[kept], after)]
        return boxes[kept], logits[kept]

    def propose(self, maps: list[Tensor], corner: Tensor) -> tuple[Tensor, Tensor]:
        """One image's proposals, and the factors (R, 1) for the scores that each will get."""
        anchors, logits, deltas = self.objectness(maps)
        regions, logits = self.proposals(maps, anchors, logits[0], deltas[0], corner)
        factors = (logits.sigmoid() / SURE_PROPOSAL).clamp(max=1).sqrt()
        return regions, (factors if self.settings.rpn_scores else torch.ones_like(factors))[:, None]

    def region_features(
        self, maps: list[Tensor], regions: Tensor, images: Tensor, corners: Tensor
    ) -> Tensor:
        """Features for each region, which lies in the image at its entry of `images`."""

        def features(boxes: Tensor, owners: Tensor) -> Tensor:
            pooled = self._pooled(maps, boxes, owners, self.settings.region_size)
            if self.hidden:
                return self.hidden(pooled)
            return self.body.on_regions(pooled.contiguous(memory_format=torch.channels_last))

        own = features(regions, images)
        if not self.settings.context:
            return own
        wholes = torch.cat([torch.zeros_like(corners), corners], 1)
        return torch.cat(
            [own, features(wholes, torch.arange(len(corners), device=corners.device))[images]], 1
        )

    def predict_boxes(
        self, features: Tensor, regions: Tensor, corner: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For one image, each region's score (R, classes) and box (R, classes, 4)."""
        logits, deltas = self.siblings(features)
        boxes = self._clipped(
            geometry.decode_boxes(regions[:, None], deltas, geometry.REGION_CODER), corner
        )
        scores = logits.softmax(1)[:, : deltas.shape[1]]
        return scores * (
            geometry.least_side(boxes) >= LEAST_BOX
        ) if self.as_torchvision else scores, boxes

    def masks(self, maps: list[Tensor], regions: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """The logits (R, 28, 28) of each region's mask, if it holds the class at its entry of `labels`."""
        assert self.mask_head
        pooled = self._pooled(maps, regions, images, MASK_SIDE // 2)
        logits = self.mask_head(pooled.contiguous(memory_format=torch.channels_last))
        if self.settings.class_masks:
            logits = logits.gather(
                1, labels[:, None, None, None].expand(-1, 1, MASK_SIDE, MASK_SIDE)
            )
        return logits[:, 0].float()

    def select(
        self, scores: Tensor, boxes: Tensor, voting: float | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What NMS within each class leaves of the output of `predict_boxes`, best first.

        With `voting`, each becomes the score-weighted mean of its class's boxes that overlap it by that much.
        """
        regions, labels = (scores >= LOWEST_SCORE).nonzero().unbind(1)
        apart = (boxes.max() + 1) * labels[:, None]
        scores, boxes = scores[regions, labels], boxes[regions, labels]
        kept = geometry.suppressed(
            boxes + apart, scores, self.settings.nms, MOST_SCORED, self.settings.max_objects
        )
        if not (
            voting := voting or (VOTING[self.settings.design] if self.settings.box_voting else None)
        ):
            return boxes[kept], scores[kept], labels[kept]
        weights = (box_iou((boxes + apart)[kept], boxes + apart) >= voting) * scores
        with torch.autocast(boxes.device.type, enabled=False):
            return weights @ boxes / weights.sum(1, keepdim=True), scores[kept], labels[kept]

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        maps, corner = self.maps(inputs), corner_of(inputs)
        regions, factors = self.propose(maps, corner)
        features = self.region_features(maps, regions, in_first(regions), corner[None])
        scores, boxes = self.predict_boxes(features, regions, corner)
        found = self.select(scores * factors, boxes)
        if not self.mask_head:
            return found
        boxes, _, labels = found
        return (*found, self.masks(maps, boxes, in_first(boxes), labels).sigmoid())

    def _anchors(self, maps: list[Tensor], level: int) -> Tensor:
        sizes = self.settings.anchor_sizes[level * self.sizes_a_level :][: self.sizes_a_level]
        if not self.as_torchvision:
            return geometry.anchors(
                maps[level], self.strides[level], sizes, self.settings.anchor_ratios
            )
        canvas = [side * self.strides[0] for side in maps[0].shape[2:]]
        return geometry.whole_pixel_anchors(maps[level], canvas, sizes, self.settings.anchor_ratios)

    def _clipped(self, boxes: Tensor, corner: Tensor) -> Tensor:
        if (
            self.as_torchvision
        ):  # a box outside the image is left with no area, and is dropped later
            return torch.minimum(boxes.clamp(min=0), corner.repeat(2))
        return geometry.clipped(boxes, corner)

    def _pooled(self, maps: list[Tensor], regions: Tensor, images: Tensor, side: int) -> Tensor:
        """RoIAlign. Without `pool_by_level` it reads only the finest maps, into which the others have been added."""
        samples, strides = 2 if side < 14 or self.as_torchvision else 1, self.body.strides

        def from_level(level: int, boxes: Tensor, owners: Tensor) -> Tensor:
            cells = boxes / strides[level]
            cells = pooling.as_unaligned(cells) if self.as_torchvision else cells
            return pooling.aligned(maps[level], cells, owners, side, samples)

        if not self.settings.pool_by_level:
            return from_level(0, regions, images)
        levels = pooling.levels_of(regions, strides)
        rows = [(levels == level).nonzero()[:, 0] for level in range(len(strides))]
        pooled = torch.cat(
            [from_level(level, regions[own], images[own]) for level, own in enumerate(rows)]
        )
        places = torch.arange(regions.shape[0], device=regions.device)
        return pooled[places.index_put((torch.cat(rows),), places)]


def corner_of(inputs: Tensor) -> Tensor:
    """The width and height of a batch of inputs, which is their bottom right corner."""
    return torch.stack(
        [
            inputs.new_full((), side, dtype=torch.float32)
            for side in (inputs.shape[3], inputs.shape[2])
        ]
    )


def in_first(regions: Tensor) -> Tensor:
    """The image index of each region, for a batch of one image."""
    return torch.zeros_like(regions[:, 0], dtype=torch.int64)
