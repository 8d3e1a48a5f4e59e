"""What blocks are made of: a convolution with its BatchNorm, branches of them, and shortcuts.

Every module here takes and returns maps (N, C, H, W).
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config import architectures


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm, with He's initialisation.

    Some networks leave the BatchNorm out, or put a `pool` between the two.
    """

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
    """The paper's option A where the shape changes: subsample, and add channels of zeros.

    Half of the `extra` channels go on each side.
    """

    def __init__(self, extra: int, stride: int) -> None:
        super().__init__()
        self.padding = (extra // 2, extra - extra // 2)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Padding in (N, H, W, C) keeps the channels-last layout that the following sum wants.
        pixels = x.permute(0, 2, 3, 1)[:, :: self.stride, :: self.stride]
        return F.pad(pixels, self.padding).permute(0, 3, 1, 2)


def average_pool(stride: int) -> nn.AvgPool2d:
    """Return a pooling whose output has the size of a padded convolution's at this stride."""
    return nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)


class PooledProjection(nn.Module):
    """ResNet-D's shortcut: pooling takes the stride, so no input is skipped (arXiv 1812.01187)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.pool = average_pool(stride)
        self.projection = ConvNorm(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.pool(x))


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate computed from the means of all channels (arXiv 1709.01507)."""

    reduction = 16

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(8, channels // self.reduction)
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.expand = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdim=True)
        gate = self.expand(self.reduce(means).relu()).sigmoid()
        return x * gate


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
        """Build the branch's layers. Without `last_norm`, the last has no BatchNorm."""
        convs = architectures.BRANCHES[self.spec.branch]
        channels = [self.inputs, *self.spec.branch_channels(self.width)]
        layers = []
        for index, conv in enumerate(convs):
            is_last = index == len(convs) - 1
            layer = ConvNorm(
                inputs=channels[index],
                outputs=channels[index + 1],
                kernel=conv.kernel,
                stride=self.stride if conv.strided else 1,
                norm=last_norm or not is_last,
                groups=self.spec.groups if conv.kernel > 1 else 1,
            )
            layers.append(layer)
        return layers

    def shortcut(self, norm: bool = True) -> nn.Module | None:
        """Build the block's shortcut, if it has one. `norm` gives a projection its BatchNorm."""
        option = self.spec.shortcut
        if option == "none":
            return None
        keeps_shape = self.inputs == self.outputs and self.stride == 1
        if keeps_shape and option != "c":  # option C projects in every block
            return nn.Identity()
        if option == "a":
            return ZeroPadding(self.outputs - self.inputs, self.stride)
        if option == "pooled" and self.stride > 1:
            return PooledProjection(self.inputs, self.outputs, self.stride)
        return ConvNorm(self.inputs, self.outputs, 1, self.stride, norm)
