"""Faster R-CNN, as in appendix A or on a feature pyramid, with an optional mask head.

The package's docstring has the terms and shapes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork, box_iou

from resnetkit.config.card import Card
from resnetkit.models.backbone import Backbone
from resnetkit.models.detection import geometry
from resnetkit.models.detection.conventions import CONVENTIONS
from resnetkit.models.detection.heads import MASK_SIDE, BoxHead, BoxPredictor, MaskHead
from resnetkit.models.detection.pooling import Pooler, Regions
from resnetkit.models.detection.proposals import Rpn

LOWEST_SCORE = 0.01  # of any answer
MOST_CANDIDATES = 20_000  # pairs of a region and a class that reach the last NMS
# The overlap from which a box votes, by design. Appendix B's is 0.5. A pyramid's boxes are tighter,
# and votes from that far off would loosen them.
VOTING_IOUS = {"conv4": 0.5, "pyramid": 0.7}
# With the setting `rpn_scores`, a proposal whose objectness is under this lowers its boxes' scores.
CONFIDENT_OBJECTNESS = 0.5


class Pyramid(FeaturePyramidNetwork):  # type: ignore[misc]
    """The feature pyramid. Any level beyond the backbone's is a subsampled copy of the last."""

    def __init__(self, body: Backbone, channels: int, levels: int) -> None:
        super().__init__(body.channels, channels)
        self.has_extra_level = levels > len(body.strides)
        self.strides = list(body.strides)
        if self.has_extra_level:
            self.strides.append(2 * body.strides[-1])

    def forward(self, body_maps: list[Tensor]) -> list[Tensor]:
        by_name = {str(level): feature_map for level, feature_map in enumerate(body_maps)}
        maps = list(super().forward(by_name).values())
        if self.has_extra_level:
            maps.append(F.max_pool2d(maps[-1], kernel_size=1, stride=2))
        return maps


class Detector(nn.Module):
    """A two-stage detector, made of these parts:

        body       the backbone, from the image to maps
        pyramid    the neck, which mixes the levels of the maps
        rpn        from the maps to proposals
        pooler     from the maps and a region to a small map of that region
        hidden     from that to the region's features
        siblings   from those to a score and a box for each class; the background's score is last
        mask_head  from a region's small map to its mask

    The design `conv4` has no `pyramid`, and the body's last stage serves as `hidden`. Model files
    store the parts under these names, and checkpoints store the optimizer's state in the order in
    which they are made, so neither may change.
    """

    def __init__(self, card: Card, masks: bool) -> None:
        super().__init__()
        assert card.detection
        settings = card.detection
        classes = len(card.classes)
        self.settings = settings

        self.pyramid: Pyramid | None = None
        self.hidden: BoxHead | None = None
        if settings.design == "pyramid":
            self.body = Backbone(card.spec, settings.pyramid_stages)
            self.pyramid = Pyramid(self.body, settings.channels, settings.levels)
            self.hidden = BoxHead(settings)
            strides = self.pyramid.strides
            channels = settings.channels
            features = self.hidden.out_features
        else:
            self.body = Backbone(card.spec, for_regions=True)
            strides = self.body.strides
            channels = self.body.channels[0]
            features = self.body.region_channels
        if settings.context:
            features *= 2

        self.conventions = CONVENTIONS[settings.conventions](settings, strides)
        self.rpn = Rpn(channels, settings, self.conventions)
        self.pooler = Pooler(self.body.strides, settings.pool_by_level, self.conventions)
        self.siblings = BoxPredictor(features, classes + settings.unused_scores + 1, classes)
        self.mask_head = MaskHead(channels, classes, settings) if masks else None

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, scores and labels of one normalised image (1, 3, H, W), best first.

        With a mask head, also return each box's mask as probabilities (28, 28).
        """
        maps = self.feature_maps(inputs)
        image_size = geometry.input_size(inputs)
        proposals, score_factors = self.propose(maps, image_size)
        features = self.region_features(maps, Regions.in_one_image(proposals), image_size[None])
        scores, boxes = self.predict_boxes(features, proposals, image_size)
        boxes, scores, labels = self.select(scores * score_factors, boxes)
        if self.mask_head is None:
            return boxes, scores, labels
        masks = self.mask_logits(maps, Regions.in_one_image(boxes), labels).sigmoid()
        return boxes, scores, labels, masks

    # The steps of `forward`. Training and appendix B's testing put them together in other ways.

    def feature_maps(self, inputs: Tensor, frozen_stages: int = 0) -> list[Tensor]:
        """Return the maps. With `frozen_stages`, `inputs` have been through those already."""
        if not frozen_stages:  # only training freezes any, and it pads its own batches
            inputs = self.conventions.pad_inputs(inputs, self.body.strides[-1])
        maps = self.body(inputs, frozen_stages)
        return maps if self.pyramid is None else self.pyramid(maps)

    def propose(self, maps: list[Tensor], image_size: Tensor) -> tuple[Tensor, Tensor]:
        """Return one image's proposals (R, 4), and the factor (R, 1) for the scores of each."""
        proposals, logits = self.rpn.propose(self.rpn(maps), 0, image_size)
        if self.settings.rpn_scores:
            factors = (logits.sigmoid() / CONFIDENT_OBJECTNESS).clamp(max=1).sqrt()
        else:
            factors = torch.ones_like(logits)
        return proposals, factors[:, None]

    def region_features(self, maps: list[Tensor], regions: Regions, image_sizes: Tensor) -> Tensor:
        """Return (R, features). With appendix B's global context, the image's features follow."""
        features = self._pooled_features(maps, regions)
        if not self.settings.context:
            return features
        image_features = self._pooled_features(maps, Regions.whole_images(image_sizes))
        return torch.cat([features, image_features[regions.images]], 1)

    def predict_boxes(
        self, features: Tensor, regions: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scores (R, K) and boxes (R, K, 4) for one image's regions (R, 4)."""
        logits, deltas = self.siblings(features)
        boxes = geometry.apply_deltas(regions[:, None], deltas, geometry.REGION_CODER)
        boxes = self.conventions.clip_boxes(boxes, image_size)
        classes = deltas.shape[1]
        scores = logits.softmax(1)[:, :classes]
        return self.conventions.valid_scores(scores, boxes), boxes

    def select(
        self, scores: Tensor, boxes: Tensor, must_vote: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply NMS within each class to `predict_boxes`' output. Return boxes, scores and labels.

        In box voting, each box becomes the score-weighted mean of the boxes of its class that
        overlap it enough. Without `must_vote`, the settings say whether boxes vote.
        """
        settings = self.settings
        rows, labels = (scores >= LOWEST_SCORE).nonzero().unbind(1)
        class_offsets = (boxes.max() + 1) * labels[:, None]
        scores = scores[rows, labels]
        boxes = boxes[rows, labels]
        separated = boxes + class_offsets  # so that boxes of different classes never overlap
        best = geometry.nms(separated, scores, settings.nms, MOST_CANDIDATES, settings.max_objects)
        if not (must_vote or (settings.box_voting and settings.design == "pyramid")):
            return boxes[best], scores[best], labels[best]

        votes = (box_iou(separated[best], separated) >= VOTING_IOUS[settings.design]) * scores
        with torch.autocast(boxes.device.type, enabled=False):
            voted_boxes = votes @ boxes / votes.sum(1, keepdim=True)
        return voted_boxes, scores[best], labels[best]

    def mask_logits(self, maps: list[Tensor], regions: Regions, labels: Tensor) -> Tensor:
        """Return (R, 28, 28): each region's mask, if it holds an object of its label."""
        assert self.mask_head is not None
        return self.mask_head.logits(self.pooler(maps, regions, MASK_SIDE // 2), labels)

    def _pooled_features(self, maps: list[Tensor], regions: Regions) -> Tensor:
        pooled = self.pooler(maps, regions, self.settings.region_size)
        return self.body.on_regions(pooled) if self.hidden is None else self.hidden(pooled)
