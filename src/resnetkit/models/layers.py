"""What blocks are made of: a convolution with its BatchNorm, branches of them, and shortcuts."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config import architectures


class ConvNorm(nn.Module):
    """A convolution with the BatchNorm that the paper puts after every one. Other networks leave some out."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        norm: bool = True,
        bias: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=bias
        )
        self.pool: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.BatchNorm2d(outputs) if norm else nn.Identity()
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")
        if self.conv.bias is not None:
            nn.init.zeros_(self.conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.pool(self.conv(x)))


class ZeroPadding(nn.Module):
    """Option A where the shape changes: subsample, and put half of the new zero channels on each side."""

    def __init__(self, extra: int, stride: int) -> None:
        super().__init__()
        self.padding = (extra // 2, extra - extra // 2)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Padding with the channels last keeps that memory layout, so the sum that follows needs no reordering.
        pixels = x.permute(0, 2, 3, 1)[:, :: self.stride, :: self.stride]
        return F.pad(pixels, self.padding).permute(0, 3, 1, 2)


def average_pool(stride: int) -> nn.AvgPool2d:
    """Gives the size that a padded convolution of this stride would."""
    return nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)


class PooledProjection(nn.Module):
    """ResNet-D's shortcut: average pooling takes the stride, so that no input is skipped (arXiv 1812.01187)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.pool = average_pool(stride)
        self.projection = ConvNorm(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.pool(x))


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels (arXiv 1709.01507)."""

    reduction = 16

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(8, channels // self.reduction)
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.expand = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.expand(self.reduce(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


@dataclass(frozen=True)
class BlockConfig:
    """What a block is built from: its channels, its stride and its position in the network."""

    spec: architectures.Architecture
    inputs: int
    width: int
    stride: int
    first: bool  # directly after the stem

    @property
    def outputs(self) -> int:
        return self.spec.branch_channels(self.width)[-1]

    def branch(self, last_norm: bool = True) -> list[ConvNorm]:
        layers: list[ConvNorm] = []
        inputs, plan = self.inputs, architectures.BRANCHES[self.spec.branch]
        for (kernel, _, strided), outputs in zip(
            plan, self.spec.branch_channels(self.width), strict=True
        ):
            stride = self.stride if strided else 1
            norm = last_norm or len(layers) < len(plan) - 1
            layers.append(
                ConvNorm(
                    inputs,
                    outputs,
                    kernel,
                    stride,
                    norm,
                    groups=self.spec.groups if kernel > 1 else 1,
                )
            )
            inputs = outputs
        return layers

    def shortcut(self, norm: bool = True) -> nn.Module | None:
        option = self.spec.shortcut
        if option == "none":
            return None
        if option != "c" and self.inputs == self.outputs and self.stride == 1:
            return nn.Identity()
        if option == "a":
            return ZeroPadding(self.outputs - self.inputs, self.stride)
        if option == "pooled" and self.stride > 1:
            return PooledProjection(self.inputs, self.outputs, self.stride)
        return ConvNorm(self.inputs, self.outputs, 1, self.stride, norm)
