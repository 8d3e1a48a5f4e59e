"""The blocks that stages are made of, and their shortcuts."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit import specs


class ConvNorm(nn.Module):
    """A convolution with the BatchNorm that the paper puts after every one."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, pool: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.pool = nn.MaxPool2d(2) if pool else nn.Identity()
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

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


def make_shortcut(option: specs.Shortcut, inputs: int, outputs: int, stride: int) -> nn.Module | None:
    if option == "none":
        return None
    if option != "c" and inputs == outputs and stride == 1:
        return nn.Identity()
    return ZeroPadding(outputs - inputs, stride) if option == "a" else ConvNorm(inputs, outputs, 1, stride)


class Block(nn.Module):
    """ReLU(F(x) + shortcut(x)), where F is `layers` with ReLUs between them. A plain block has no shortcut."""

    def __init__(self, layers: list[ConvNorm], shortcut: specs.Shortcut, stride: int) -> None:
        super().__init__()
        self.outputs = layers[-1].conv.out_channels
        self.layers = nn.ModuleList(layers)
        self.shortcut = make_shortcut(shortcut, layers[0].conv.in_channels, self.outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers
        y = first(x)
        for layer in rest:
            y = layer(y.relu_())
        if self.shortcut is not None:
            y += self.shortcut(x)
        return y.relu_()


class PooledBlock(nn.Module):
    """The block of the `fast` recipe: widen and halve, then one residual layer.

    Convolutions start as the identity where they can and BatchNorm has a fixed scale and a short memory, which all
    pay off in runs of a few epochs (Jordan 2024, arXiv 2404.00498).
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.widen = ConvNorm(inputs, outputs, 3, pool=True)
        self.widen.conv.padding = (0, 0)
        self.residual = ConvNorm(outputs, outputs, 3)
        for layer in (self.widen, self.residual):
            layer.conv.reset_parameters()
            nn.init.dirac_(layer.conv.weight[: layer.conv.in_channels])
            layer.norm.weight.requires_grad_(False)
            layer.norm.momentum = 0.4

    def forward(self, x: Tensor) -> Tensor:
        # Pooling drops an odd last row and column. Leaving out their padding saves computing them.
        x = F.gelu(self.widen(F.pad(x, (1, 1 - x.shape[3] % 2, 1, 1 - x.shape[2] % 2))))
        return x + F.gelu(self.residual(x))


def basic(inputs: int, width: int, stride: int, shortcut: specs.Shortcut) -> Block:
    return Block([ConvNorm(inputs, width, 3, stride), ConvNorm(width, width, 3)], shortcut, stride)


def bottleneck(inputs: int, width: int, stride: int, shortcut: specs.Shortcut) -> Block:
    layers = [ConvNorm(inputs, width, 1, stride), ConvNorm(width, width, 3), ConvNorm(width, 4 * width, 1)]
    return Block(layers, shortcut, stride)


def bottleneck_v1_5(inputs: int, width: int, stride: int, shortcut: specs.Shortcut) -> Block:
    layers = [ConvNorm(inputs, width, 1), ConvNorm(width, width, 3, stride), ConvNorm(width, 4 * width, 1)]
    return Block(layers, shortcut, stride)


BLOCKS: dict[specs.Block, Callable[[int, int, int, specs.Shortcut], Block | PooledBlock]] = {
    "basic": basic,
    "bottleneck": bottleneck,
    "bottleneck-v1.5": bottleneck_v1_5,
    "pooled": lambda inputs, width, stride, shortcut: PooledBlock(inputs, width),
}
