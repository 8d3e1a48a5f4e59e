"""Appendix C: a classifier with an RPN for each class, and an R-CNN that rescores warped crops."""

import torch
from torch import Tensor, nn

from resnetkit.config.card import Card
from resnetkit.models.detection import geometry
from resnetkit.models.detection.backbone import Backbone
from resnetkit.models.detection.heads import BoxPredictor
from resnetkit.models.heads import AverageHead

CANDIDATES = 10  # before NMS, as a multiple of `proposals`


class ClassRpn(nn.Module):
    """Each class has its own logistic score and its own box deltas at every anchor."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        assert card.detection
        self.settings, self.classes = card.detection, len(card.classes)
        self.body = Backbone(card.spec, card.detection.design)
        self.head = AverageHead(self.body.channels[0], self.classes)
        outputs, channels = (
            len(self.settings.anchor_sizes) * len(self.settings.anchor_ratios),
            self.settings.channels,
        )
        self.hidden = nn.Conv2d(self.body.channels[0], channels, 3, padding=1)
        self.scores, self.deltas = (
            nn.Conv2d(channels, count * outputs * self.classes, 1) for count in (1, 4)
        )
        for layer in (self.hidden, self.scores, self.deltas):
            nn.init.normal_(layer.weight, std=0.01)

    def forward(self, inputs: Tensor, frozen: int = 0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The images' logits (N, classes), the anchors (A, 4), and their logits (N, A, classes) and deltas."""
        (maps,) = self.body(inputs, frozen)
        hidden = self.hidden(maps).relu()
        return (
            self.head(maps),
            geometry.anchors(
                maps, self.body.strides[0], self.settings.anchor_sizes, self.settings.anchor_ratios
            ),
            geometry.by_anchor(self.scores(hidden), self.classes),
            geometry.by_anchor(self.deltas(hidden), self.classes, 4),
        )

    def proposals(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, corner: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For one image and class, the best boxes and their logits."""
        boxes, count = (
            geometry.clipped(geometry.decode_boxes(anchors, deltas, geometry.ANCHOR_CODER), corner),
            self.settings.proposals,
        )
        kept = geometry.suppressed(boxes, logits, geometry.PROPOSAL_NMS, CANDIDATES * count, count)
        return boxes[kept], logits[kept]


class Rcnn(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.body = Backbone(card.spec, "per-class")
        self.siblings = BoxPredictor(self.body.channels[0], len(card.classes), len(card.classes))

    def forward(self, crops: Tensor, labels: Tensor, frozen: int = 0) -> tuple[Tensor, Tensor]:
        """Each crop's logit (N,) and box deltas (N, 4) for its own label."""
        logits, deltas = self.siblings(self.body(crops, frozen)[0].mean((2, 3)))
        rows = torch.arange(len(crops), device=crops.device)
        return logits[rows, labels], deltas[rows, labels]


class Localizer(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.rpn, self.rcnn = ClassRpn(card), Rcnn(card)
