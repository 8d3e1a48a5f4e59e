"""The body of a network for boxes or pixels: a classifier without its head."""

from typing import Self

import torch
from torch import Tensor, nn

from resnetkit.config.architectures import BRANCHES, Architecture
from resnetkit.models.layers import ConvNorm
from resnetkit.models.network import Network


class Backbone(nn.Module):
    """A classifier's stem and stages, under the classifier's names for their tensors.

    The first `shared_stages` see the whole image, and the last `levels` of those give the maps.
    With `for_regions`, as in appendix A, the remaining stages run on each region.
    """

    def __init__(self, spec: Architecture, levels: int = 1, for_regions: bool = False) -> None:
        super().__init__()
        classifier = Network(spec, 1)
        self.shared_stages = len(spec.blocks)
        self.stem = classifier.stem
        if for_regions:
            self.stages = classifier.stages
            if spec.unit != "vgg":  # VGG has fc6 and fc7 for the regions, after all its stages
                self.shared_stages -= 1
        else:
            self.stages = classifier.stages[: self.shared_stages]

        self.output_stages = range(self.shared_stages - levels, self.shared_stages)
        expansion = BRANCHES[spec.branch][-1][1]
        self.strides = [self.stem.stride * 2**stage for stage in self.output_stages]
        self.channels = [spec.widths[stage] * expansion for stage in self.output_stages]
        self.region_channels = classifier.head.fc.in_features
        self._frozen_norms: list[nn.Module] = []

    def forward(self, x: Tensor, frozen_stages: int = 0) -> list[Tensor]:
        """Return the maps. With `frozen_stages`, `x` has been through that `prefix` already."""
        if not frozen_stages:
            x = self.stem(x)
        maps = []
        for index, stage in enumerate(self.stages):
            if frozen_stages <= index < self.shared_stages:
                x = stage(x)
                if index in self.output_stages:
                    maps.append(x)
        return maps

    def on_regions(self, pooled: Tensor) -> Tensor:
        """Return (R, region_channels): the stages that are not shared, on regions' pooled maps."""
        x = pooled.contiguous(memory_format=torch.channels_last)
        for stage in list(self.stages)[self.shared_stages :]:
            x = stage(x)
        return x.mean((2, 3))

    def prefix(self, stages: int) -> nn.Sequential:
        """Return the stem and the first `stages` stages."""
        return nn.Sequential(self.stem, *self.stages[:stages])

    def freeze_norms(self, part: nn.Module) -> None:
        """Make each BatchNorm in `part` of this backbone a constant scale and offset."""
        self._frozen_norms = []
        for module in part.modules():
            if isinstance(module, nn.BatchNorm2d):
                self._frozen_norms.append(module.requires_grad_(False))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    @torch.no_grad()
    def rescale(self) -> None:
        """Bring each filter bank to the size of He's initialisation, leaving the outputs the same.

        BatchNorm makes up for the change. Some published weights are several times that size, and
        SGD would barely move them.
        """
        for layer in self.modules():
            if isinstance(layer, ConvNorm) and isinstance(layer.norm, nn.BatchNorm2d):
                weight = layer.conv.weight
                fan_out = weight[:, 0].numel()
                factor = (2 / fan_out) ** 0.5 / weight.std().clamp(min=1e-6)
                weight *= factor
                layer.norm.weight.div_(factor)
                layer.norm.get_buffer("running_mean").mul_(factor)
