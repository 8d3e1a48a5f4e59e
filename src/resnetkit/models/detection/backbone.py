"""A classifier without its head, cut where a design needs it."""

from typing import Self

import torch
from torch import Tensor, nn

from resnetkit.config.architectures import BRANCHES, Architecture
from resnetkit.config.card import Design
from resnetkit.models.layers import ConvNorm
from resnetkit.models.network import Network


class Backbone(nn.Module):
    """The first `shared` stages see the whole image, and any others each region. It gives the maps of the last
    `taps` shared stages. Its tensors have the same names as the classifier's."""

    def __init__(self, spec: Architecture, design: Design, taps: int = 1) -> None:
        super().__init__()
        network, count, vgg = Network(spec, 1), len(spec.blocks), spec.unit == "vgg"
        self.stem = network.stem
        self.stages = network.stages if design == "conv4" else network.stages[:count]
        self.shared = count - (
            design == "conv4" and not vgg
        )  # VGG's layers on a region are fc6 and fc7
        self.taps = range(self.shared - taps, self.shared)
        self.strides = [self.stem.stride * 2**index for index in self.taps]
        self.channels = [spec.widths[index] * BRANCHES[spec.branch][-1][1] for index in self.taps]
        self.region_channels = network.head.fc.in_features
        self._frozen_norms: list[nn.Module] = []

    def freeze_norms(self, part: nn.Module) -> None:
        """Make each BatchNorm in `part` a constant scale and offset."""
        self._frozen_norms = [
            norm.requires_grad_(False)
            for norm in part.modules()
            if isinstance(norm, nn.BatchNorm2d)
        ]

    @torch.no_grad()
    def rescale(self) -> None:
        """Bring each filter bank to the size of He's initialisation, with BatchNorm making up for it.

        The outputs stay the same. Some published weights are several times that size, and SGD would barely move them.
        """
        for layer in self.modules():
            if isinstance(layer, ConvNorm) and isinstance(norm := layer.norm, nn.BatchNorm2d):
                weight = layer.conv.weight
                factor = (2 / weight[:, 0].numel()) ** 0.5 / weight.std().clamp(min=1e-6)
                weight *= factor
                norm.weight.div_(factor)
                norm.get_buffer("running_mean").mul_(factor)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def prefix(self, stages: int) -> nn.Sequential:
        return nn.Sequential(self.stem, *self.stages[:stages])

    def forward(self, x: Tensor, frozen: int = 0) -> list[Tensor]:
        """The maps at each of `strides`. If `frozen` is not 0, `x` has already been through `prefix(frozen)`."""
        x, maps = x if frozen else self.stem(x), []
        for index, stage in enumerate(self.stages):
            if frozen <= index < self.shared:
                x = stage(x)
                maps += [x] * (index in self.taps)
        return maps

    def on_regions(self, x: Tensor) -> Tensor:
        for stage in list(self.stages)[self.shared :]:
            x = stage(x)
        return x.mean((2, 3))
