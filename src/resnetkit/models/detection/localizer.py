"""Appendix C: a classifier with an RPN for each class, and an R-CNN that rescores warped crops.

The package's docstring has the terms and shapes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from resnetkit.config.card import Card
from resnetkit.models.backbone import Backbone
from resnetkit.models.detection import geometry
from resnetkit.models.detection.heads import BoxPredictor
from resnetkit.models.heads import AverageHead

CANDIDATES_PER_PROPOSAL = 10  # the boxes that go to NMS, for each that may remain


@dataclass(frozen=True)
class ClassRpnOutputs:
    class_logits: Tensor  # (N, K): the classifier's, for the whole image
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (N, A, K): whether the anchor holds an object of the class
    deltas: Tensor  # (N, A, K, 4)


class ClassRpn(nn.Module):
    """A classifier, with a logistic score and box deltas for each class at every anchor."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        assert card.detection
        settings = card.detection
        self.settings = settings
        self.classes = len(card.classes)
        outputs_per_cell = len(settings.anchor_sizes) * len(settings.anchor_ratios) * self.classes

        self.body = Backbone(card.spec)
        self.head = AverageHead(self.body.channels[0], self.classes)
        self.hidden = nn.Conv2d(self.body.channels[0], settings.channels, 3, padding=1)
        self.scores = nn.Conv2d(settings.channels, outputs_per_cell, 1)
        self.deltas = nn.Conv2d(settings.channels, 4 * outputs_per_cell, 1)
        for layer in (self.hidden, self.scores, self.deltas):
            nn.init.normal_(layer.weight, std=0.01)

    def forward(self, inputs: Tensor, frozen_stages: int = 0) -> ClassRpnOutputs:
        (feature_map,) = self.body(inputs, frozen_stages)
        hidden = self.hidden(feature_map).relu()
        sizes, ratios = self.settings.anchor_sizes, self.settings.anchor_ratios
        return ClassRpnOutputs(
            class_logits=self.head(feature_map),
            anchors=geometry.centred_anchors(feature_map, self.body.strides[0], sizes, ratios),
            logits=geometry.by_anchor(self.scores(hidden), self.classes),
            deltas=geometry.by_anchor(self.deltas(hidden), self.classes, 4),
        )

    def propose(
        self, outputs: ClassRpnOutputs, label: int, image_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the proposals (R, 4) for a class in a batch of one image, and their logits."""
        logits = outputs.logits[0, :, label]
        deltas = outputs.deltas[0, :, label]
        boxes = geometry.apply_deltas(outputs.anchors, deltas, geometry.ANCHOR_CODER)
        boxes = geometry.clip_boxes(boxes, image_size)
        count = self.settings.proposals
        candidates = CANDIDATES_PER_PROPOSAL * count
        best = geometry.nms(boxes, logits, geometry.PROPOSAL_NMS, candidates, count)
        return boxes[best], logits[best]


class Rcnn(nn.Module):
    """A second backbone, which sees a crop at each proposal, scores it and moves it."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        classes = len(card.classes)
        self.body = Backbone(card.spec)
        self.siblings = BoxPredictor(self.body.channels[0], scores=classes, classes=classes)

    def forward(
        self, crops: Tensor, labels: Tensor, frozen_stages: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return each crop's logit (N,) and deltas (N, 4) for its label."""
        (feature_map,) = self.body(crops, frozen_stages)
        logits, deltas = self.siblings(feature_map.mean((2, 3)))
        rows = torch.arange(len(crops), device=crops.device)
        return logits[rows, labels], deltas[rows, labels]


class Localizer(nn.Module):
    """The two networks, which train one after the other and are stored together."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.rpn = ClassRpn(card)
        self.rcnn = Rcnn(card)
