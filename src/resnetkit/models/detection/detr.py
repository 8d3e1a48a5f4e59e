"""DETR (arXiv 2005.12872): a ResNet, and a transformer whose queries each give at most one object.

`Detr` is the published network, and `ProbedDetr` what fine-tuning makes of it. The package's
docstring has the terms and shapes. There are Q queries, each with D features. A box's *fit* runs
from 0, at an IoU of 0.5 with an object, to 1.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from resnetkit.config.architectures import Architecture, parse
from resnetkit.config.card import Card
from resnetkit.models.backbone import Backbone
from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import LOWEST_SCORE
from resnetkit.models.detection.heads import MASK_SIDE, MaskHead
from resnetkit.models.detection.pooling import Regions, box_means, roi_align
from resnetkit.models.detection.transformer import Transformer
from resnetkit.models.heads import IntermediateHead

LOWEST_FIT = 0.02  # of a box that is worth cropping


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
        self.body = Backbone(card.spec, levels)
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


@dataclass(frozen=True)
class CropFeatures:
    """What the crop network makes of R boxes."""

    pooled: Tensor  # (R, features): the means and maxima of each level, in fp32
    maps: Tensor  # (R, C, 14, 14): the last level, for the mask head


class CropNetwork(nn.Module):
    """A classifier's backbone without its last stage, which sees each box as an image of its own.

    The middle stages tell similar objects apart better than the last one does.
    """

    LEVELS = 2
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Architecture, side: int) -> None:
        super().__init__()
        shortened = replace(spec, blocks=spec.blocks[:-1], widths=spec.widths[:-1], head="average")
        self.body = Backbone(shortened, self.LEVELS)
        self.side = side
        self.channels = self.body.channels
        # These take the detector's normalised colours to the ones that the backbone learnt on.
        self.register_buffer("scale", torch.ones(3, 1, 1))
        self.register_buffer("shift", torch.zeros(3, 1, 1))

    def forward(self, inputs: Tensor, boxes: Tensor) -> CropFeatures:
        crops = roi_align(inputs.float(), Regions.in_one_image(boxes), self.side, samples=1)
        crops = (crops * self.scale + self.shift).to(inputs.dtype)
        maps = self.body(crops.contiguous(memory_format=torch.channels_last))
        pooled = torch.cat([IntermediateHead.pool(level) for level in maps], 1)
        return CropFeatures(pooled, F.interpolate(maps[-1], MASK_SIDE // 2, mode="bilinear"))


class ProbedDetr(QueryNetwork):
    """A frozen DETR that has learnt new classes. It has these parts in place of DETR's scores:

        fit_probe    from a query, and the mean of the maps in its box, to how well that box fits
        crops        from the image and a box that fits well enough to the features of its crop
        class_probe  from those to a score for each class; the background's is last
        mask_head    from the crop's maps to its mask

    An object's score is its box's fit times its class's probability. Both probes start at zero.
    """

    def __init__(self, card: Card, masks: bool) -> None:
        super().__init__(card, levels=2)
        settings = self.settings
        assert settings.transformer and settings.crop_architecture
        classes = len(card.classes)
        self.fit_probe = nn.Linear(settings.transformer.width + self.body.channels[0], 1)
        self.crops = CropNetwork(parse(settings.crop_architecture), settings.region_size)
        self.class_probe = nn.Linear(2 * sum(self.crops.channels), classes + 1)
        for parameter in (*self.fit_probe.parameters(), *self.class_probe.parameters()):
            nn.init.zeros_(parameter)
        self.mask_head = MaskHead(self.crops.channels[-1], classes, settings) if masks else None

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, scores and labels of one normalised image (1, 3, H, W), best first.

        With a mask head, also return each box's mask as probabilities (28, 28).
        """
        boxes, fits = self.propose(self.queries_with_contents(inputs))
        crops = self.crops(inputs, boxes)
        with torch.autocast(inputs.device.type, enabled=False):
            scores = self.class_probe(crops.pooled).softmax(1)[:, :-1] * fits[:, None]
        rows, labels = (scores >= LOWEST_SCORE).nonzero().unbind(1)
        best = geometry.top_indices(scores[rows, labels], self.settings.max_objects)
        rows, labels = rows[best], labels[best]
        objects = boxes[rows], scores[rows, labels], labels
        if self.mask_head is None:
            return objects
        masks = self.mask_head.logits(crops.maps, scores.argmax(1)).sigmoid()
        return *objects, masks[rows]

    def queries_with_contents(self, inputs: Tensor) -> Queries:
        """Return one image's queries, with the features that the fit probe takes."""
        maps = self.body(inputs)
        queries = self.queries(maps, geometry.input_size(inputs))
        contents = box_means(maps[0], queries.boxes / self.body.strides[0])
        return Queries(torch.cat([queries.features, contents], 1), queries.boxes)

    def propose(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """Return the boxes (R, 4) to crop, and their fits (R,), best first. R is never 0."""
        settings = self.settings
        with torch.autocast(queries.boxes.device.type, enabled=False):
            fits = self.fit_probe(queries.features)[:, 0].sigmoid()
        best = geometry.nms(queries.boxes, fits, settings.nms, len(fits), settings.proposals)
        best = best[fits[best] >= fits.max().clamp(max=LOWEST_FIT)]
        torch._check(best.shape[0] > 0)
        return queries.boxes[best], fits[best]
