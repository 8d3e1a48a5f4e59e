"""The blocks that stages are made of: one for each way of joining a branch to its input.

`BLOCKS` maps an architecture's `unit` to its block. All take and return maps (N, C, H, W).
"""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config import architectures
from resnetkit.models.layers import BlockConfig, ConvNorm, SqueezeExcitation, average_pool

LOWEST_GATE_BIAS = -6  # the best for 110 layers in "Identity Mappings"


class ResidualBlock(nn.Module):
    """The base of blocks that add a shortcut to a branch: `layers` with ReLUs between them."""

    def __init__(self, layers: list[ConvNorm], shortcut: nn.Module | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.shortcut = shortcut
        self.drop = 0.0  # stochastic depth: the chance that an image skips the branch in training

    def residual(self, x: Tensor) -> Tensor:
        """Return the paper's F(x)."""
        first, *rest = self.layers
        y = first(x)
        for layer in rest:
            y = layer(y.relu_())
        return y

    def branch(self, x: Tensor) -> Tensor:
        """Return F(x), with stochastic depth in training."""
        y = self.residual(x)
        if self.drop and self.training:
            y = y * self.survival_mask(y)
        return y

    def survival_mask(self, maps: Tensor) -> Tensor:
        """Draw (N, 1, 1, 1): 0 for the images that skip the branch, 1 / (1 - drop) for the rest."""
        return F.dropout(maps.new_ones(len(maps), 1, 1, 1), self.drop)

    def zero_init(self) -> None:
        """Zero the branch's last weight, so that the block starts as its shortcut alone.

        That weight is BatchNorm's scale, or the filters if the last layer has no BatchNorm.
        """
        parameters = self.layers[-1].named_parameters()
        weights = [parameter for name, parameter in parameters if name.endswith("weight")]
        nn.init.zeros_(weights[-1])


class Block(ResidualBlock):
    """The paper's block: ReLU(F(x) + shortcut(x)). A plain network's has no shortcut."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config.branch(), config.shortcut())

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        if self.shortcut is not None:
            y += self.shortcut(x)
        return y.relu_()


class SqueezeExcitationBlock(ResidualBlock):
    """ReLU(SE(F(x)) + shortcut(x)).

    It does not derive from `Block`, so that no back end takes it for one and drops the gate.
    """

    shortcut: nn.Module

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config.branch(), config.shortcut())
        self.se = SqueezeExcitation(config.outputs)

    def residual(self, x: Tensor) -> Tensor:
        return self.se(super().residual(x))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class AntiAliasedBlock(ResidualBlock):
    """CLIP's downsampling bottleneck: average pooling before the last layer takes the stride."""

    shortcut: nn.Module

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(replace(config, stride=1).branch(), config.shortcut())
        self.pool = average_pool(config.stride)

    def residual(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        for layer in inner:
            x = layer(x).relu_()
        return last(self.pool(x))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class PreactBlock(ResidualBlock):
    """BatchNorm and ReLU precede each convolution, and nothing follows the sum (arXiv 1603.05027).

    The stem supplies the first block's BatchNorm and ReLU.
    """

    shortcut: nn.Module

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config.branch(last_norm=False), config.shortcut(norm=False))
        self.activation = nn.Identity() if config.first else norm_relu(config.inputs)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        is_projection = isinstance(self.shortcut, ConvNorm)
        shortcut_input = activated if is_projection else x
        return self.branch(activated) + self.shortcut(shortcut_input)


class HighwayLayer(nn.Module):
    """H(x) T(x) + x (1 - T(x)), where the gate T starts nearly shut (arXiv 1507.06228)."""

    def __init__(self, layer: ConvNorm, bias: float) -> None:
        super().__init__()
        conv = layer.conv
        self.layer = layer
        self.gate = nn.Conv2d(
            conv.in_channels, conv.out_channels, conv.kernel_size[0], padding="same"
        )
        nn.init.constant_(self.gate.bias, bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate(x).sigmoid() * (self.layer(x).relu_() - x)


def highway_block(config: BlockConfig) -> nn.Module:
    """Return a branch of highway layers. A layer that changes the shape is a plain one."""
    gate_bias = max(LOWEST_GATE_BIAS, -config.spec.depth / 10)  # -1 for each ten layers
    block = nn.Sequential()
    for layer in config.branch():
        conv = layer.conv
        keeps_shape = conv.in_channels == conv.out_channels and conv.stride == (1, 1)
        if keeps_shape:
            block.append(HighwayLayer(layer, gate_bias))
        else:
            block.append(nn.Sequential(layer, nn.ReLU(inplace=True)))
    return block


def anti_aliased_block(config: BlockConfig) -> nn.Module:
    """Return a block of CLIP's networks, which differs from the paper's only where it strides."""
    return AntiAliasedBlock(config) if config.stride > 1 else Block(config)


class PooledBlock(nn.Module):
    """The block of the `fast` recipe: widen and halve, then one residual layer.

    Convolutions start as the identity where they can, and BatchNorm has a fixed scale and a short
    memory. These all pay off in runs of a few epochs (Jordan 2024, arXiv 2404.00498).
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.widen = ConvNorm(config.inputs, config.width, 3)
        self.widen.conv.padding = (0, 0)  # `forward` pads
        self.widen.pool = nn.MaxPool2d(2)
        self.residual = ConvNorm(config.width, config.width, 3)
        for layer in (self.widen, self.residual):
            assert isinstance(layer.norm, nn.BatchNorm2d)
            layer.conv.reset_parameters()
            nn.init.dirac_(layer.conv.weight[: layer.conv.in_channels])
            layer.norm.weight.requires_grad_(False)
            layer.norm.momentum = 0.4

    def forward(self, x: Tensor) -> Tensor:
        # Pooling drops an odd last row and column. Leaving out their padding saves computing them.
        right = 1 - x.shape[3] % 2
        bottom = 1 - x.shape[2] % 2
        x = F.gelu(self.widen(F.pad(x, (1, right, 1, bottom))))
        return x + F.gelu(self.residual(x))


def norm_relu(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def vgg_layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(ConvNorm(inputs, outputs, 3, norm=False, bias=True), nn.ReLU(inplace=True))


def vgg_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)  # Caffe rounds up


def vgg_block(config: BlockConfig) -> nn.Module:
    """Return one of VGG's convolutions, after max pooling if it begins a stage."""
    pool = vgg_pool() if config.stride > 1 else nn.Identity()
    return nn.Sequential(pool, vgg_layer(config.inputs, config.width))


BLOCKS: dict[architectures.Unit, Callable[[BlockConfig], nn.Module]] = {
    "original": Block,
    "squeeze-excitation": SqueezeExcitationBlock,
    "anti-aliased": anti_aliased_block,
    "preact": PreactBlock,
    "highway": highway_block,
    "vgg": vgg_block,
    "pooled": PooledBlock,
}
