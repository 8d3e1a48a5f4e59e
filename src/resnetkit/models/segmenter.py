"""A network that gives a class to each pixel: a ResNet as the encoder, and a light decoder.

The decoder goes from the coarsest maps to the finest. At each level it doubles their size, adds a
projection of the encoder's maps, and blends the two by one convolution, as SwiftNet does (arXiv
1903.08469). It narrows as the maps grow, so it costs a fraction of the encoder. Every layer but
the last is a `ConvNorm`, which the back ends recognise.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config.card import Card
from resnetkit.models.backbone import Backbone
from resnetkit.models.layers import ConvNorm

DETAIL_STRIDE = 2  # of a level that reads the pixels themselves, for what the stem's pooling loses
DETAIL_KERNEL = 5
MIN_CHANNELS = 32
FULL_WIDTH_STRIDE = 8  # finer levels halve their channels with each step


class Segmenter(nn.Module):
    """Takes normalised images (N, 3, H, W) to logits (N, classes, H / stride, W / stride)."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        assert card.segmentation
        self.body = Backbone(card.spec, levels=len(card.spec.blocks))
        self.decoder = Decoder(
            self.body, card.segmentation.channels, card.segmentation.stride, len(card.classes)
        )

    def forward(self, images: Tensor, first_maps: Tensor | None = None) -> Tensor:
        """`first_maps` is the output of the encoder's first stage, if that is known already."""
        if first_maps is None:
            return self.decoder(images, self.body(images))
        return self.decoder(images, [first_maps, *self.body(first_maps, frozen_stages=1)])


class Decoder(nn.Module):
    """From the maps of each of the encoder's stages to logits."""

    def __init__(self, body: Backbone, channels: int, stride: int, classes: int) -> None:
        super().__init__()
        self.stages = [stage for stage, at in enumerate(body.strides) if at >= stride]
        strides = [body.strides[stage] for stage in self.stages]
        self.reads_pixels = stride < strides[0] and strides[0] > DETAIL_STRIDE
        if self.reads_pixels:
            strides.insert(0, DETAIL_STRIDE)
        widths = [_width(channels, level_stride) for level_stride in strides]

        # Both lists start at the finest level. A blend gives the width of the next finer one.
        self.laterals = nn.ModuleList()
        if self.reads_pixels:
            self.laterals.append(ConvNorm(3, widths[0], DETAIL_KERNEL, DETAIL_STRIDE))
        for stage in self.stages:
            self.laterals.append(ConvNorm(body.channels[stage], widths[len(self.laterals)], 1))
        self.blends = nn.ModuleList()
        for level, width in enumerate(widths):
            self.blends.append(ConvNorm(width, widths[max(0, level - 1)], 3))

        # For a stride under the finest level's, each cell has logits for each of its parts.
        self.subdivision = strides[0] // stride
        self.classifier = nn.Conv2d(widths[0], classes * self.subdivision**2, 1)

    def forward(self, images: Tensor, stage_maps: list[Tensor]) -> Tensor:
        inputs = [stage_maps[stage] for stage in self.stages]
        if self.reads_pixels:
            inputs.insert(0, images)
        x = None
        for level in reversed(range(len(inputs))):
            maps = self.laterals[level](inputs[level])
            if x is not None:
                maps = maps + F.interpolate(x, maps.shape[2:], mode="bilinear")
            x = self.blends[level](maps.relu()).relu()
        logits = self.classifier(x)
        return F.pixel_shuffle(logits, self.subdivision) if self.subdivision > 1 else logits


def _width(channels: int, stride: int) -> int:
    narrowed = channels * min(stride, FULL_WIDTH_STRIDE) // FULL_WIDTH_STRIDE
    return max(narrowed, min(channels, MIN_CHANNELS))
