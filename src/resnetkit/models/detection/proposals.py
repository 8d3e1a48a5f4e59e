"""A detector's first stage: the region proposal network. The package's docstring has the terms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection.rpn import RPNHead

from resnetkit.config.card import DetectorSettings
from resnetkit.models.detection import geometry
from resnetkit.models.detection.conventions import Conventions


@dataclass(frozen=True)
class NmsLimits:
    """How many of the RPN's boxes go to NMS and remain, as multiples of the setting `proposals`."""

    before: float
    after: float


TESTING_LIMITS = NmsLimits(before=20, after=1)
# For 300 proposals, conv4's are Faster R-CNN's 12,000 and 2,000.
TRAINING_LIMITS = {
    "conv4": NmsLimits(before=40, after=20 / 3),
    "pyramid": NmsLimits(before=10, after=3),
}


@dataclass(frozen=True)
class RpnOutputs:
    """What the RPN says of every anchor in a batch."""

    anchors: Tensor  # (A, 4), level by level
    logits: Tensor  # (N, A): whether the anchor holds an object
    deltas: Tensor  # (N, A, 4)
    level_counts: list[int]  # how many of the anchors each level has


class Rpn(RPNHead):  # type: ignore[misc]
    """torchvision's convolutions over the maps, with the anchors and the choice of proposals."""

    def __init__(self, channels: int, settings: DetectorSettings, conventions: Conventions) -> None:
        sizes = settings.anchor_sizes
        sizes_per_level = len(sizes) // len(conventions.strides)
        super().__init__(
            channels, sizes_per_level * len(settings.anchor_ratios), settings.rpn_convs
        )
        self.settings = settings
        self.conventions = conventions
        self.sizes_by_level = [
            sizes[start : start + sizes_per_level]
            for start in range(0, len(sizes), sizes_per_level)
        ]

    def forward(self, maps: list[Tensor]) -> RpnOutputs:
        logits, deltas = super().forward(maps)
        anchors = [
            self.conventions.anchors(maps, level, sizes)
            for level, sizes in enumerate(self.sizes_by_level)
        ]
        return RpnOutputs(
            anchors=torch.cat(anchors),
            logits=torch.cat([geometry.by_anchor(level) for level in logits], 1),
            deltas=torch.cat([geometry.by_anchor(level, 4) for level in deltas], 1),
            level_counts=[level.shape[0] for level in anchors],
        )

    def propose(self, outputs: RpnOutputs, image: int, image_size: Tensor) -> tuple[Tensor, Tensor]:
        """Return one image's proposals (R, 4) and their logits, best first, with no gradient."""
        logits = outputs.logits[image].detach()
        deltas = outputs.deltas[image].detach()
        boxes = geometry.apply_deltas(outputs.anchors, deltas, geometry.ANCHOR_CODER)
        boxes = self.conventions.clip_boxes(boxes, image_size)

        limits = TRAINING_LIMITS[self.settings.design] if self.training else TESTING_LIMITS
        before = round(self.settings.proposals * limits.before)
        after = round(self.settings.proposals * limits.after)
        best = self.conventions.choose_proposals(boxes, logits, outputs.level_counts, before, after)
        return boxes[best], logits[best]
