"""DETR (arXiv 2005.12872): a ResNet, and a transformer whose queries each give at most one object.

The package's docstring has the terms and shapes. There are Q queries, each with D features.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from resnetkit.config.card import Card
from resnetkit.models.detection import geometry
from resnetkit.models.detection.backbone import Backbone
from resnetkit.models.detection.detector import LOWEST_SCORE
from resnetkit.models.detection.transformer import Transformer


@dataclass(frozen=True)
class Queries:
    """What the transformer makes of one image."""

    features: Tensor  # (Q, D)
    boxes: Tensor  # (Q, 4), cut to the image


class QueryNetwork(nn.Module):
    """The parts of DETR that know no classes: the backbone, the transformer and the boxes."""

    def __init__(self, card: Card, levels: int = 1) -> None:
        super().__init__()
        assert card.detection and card.detection.transformer
        self.settings = card.detection
        shape = card.detection.transformer
        self.body = Backbone(card.spec, "detr", levels)
        self.transformer = Transformer(self.body.channels[-1], shape)
        self.box_layers = nn.Sequential(
            nn.Linear(shape.width, shape.width),
            nn.ReLU(),
            nn.Linear(shape.width, shape.width),
            nn.ReLU(),
            nn.Linear(shape.width, 4),
        )

    def queries(self, maps: list[Tensor], image_size: Tensor) -> Queries:
        """Return the queries of one image, always in fp32."""
        features = self.transformer(maps[-1])[0].float()
        with torch.autocast(features.device.type, enabled=False):
            fractions = self.box_layers(features).sigmoid()  # of the image: centre, then sides
        boxes = box_convert(fractions, "cxcywh", "xyxy") * image_size.repeat(2)
        return Queries(features, geometry.clip_boxes(boxes, image_size))


class Detr(QueryNetwork):
    """DETR as it was published. Its scores are the classes, any unused ones, and the background."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.class_count = len(card.classes)
        outputs = self.class_count + self.settings.unused_scores + 1
        self.scores = nn.Linear(self.transformer.queries.shape[1], outputs)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, scores and labels of one normalised image (1, 3, H, W), best first.

        Each query gives its likeliest class. The queries have learnt not to repeat each other, so
        there is no NMS.
        """
        queries = self.queries(self.body(inputs), geometry.input_size(inputs))
        with torch.autocast(inputs.device.type, enabled=False):
            probabilities = self.scores(queries.features).softmax(1)
        scores, labels = probabilities[:, : self.class_count].max(1)
        best = geometry.top_indices(scores, self.settings.max_objects)
        best = best[scores[best] >= LOWEST_SCORE]
        return queries.boxes[best], scores[best], labels[best]
