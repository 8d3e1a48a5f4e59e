"""The modules that stand in for a network's own in training.

Each is a subclass that shares the original's parameters and buffers, and passes any input that the
kernels cannot take to the original's `forward`.

A layer's output is kept as `maps`, before BatchNorm, and an `affine` (2, channels) with BatchNorm's
shift and scale. The next kernel applies those, and ReLU, as it reads. So inside a block, the
normalised maps are never written to memory.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.native import supported
from resnetkit.backends.native.batch_norm import affine_of
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate, gelu
from resnetkit.backends.native.pooling import max_pool
from resnetkit.backends.native.supported import accepts, has_batch_norm
from resnetkit.backends.replacing import is_exactly, shallow_copy, with_replacements
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock, ResidualBlock
from resnetkit.models.layers import ConvNorm, ZeroPadding
from resnetkit.models.stems import Stem, WhiteningStem


def for_training(module: nn.Module, int16: bool = False) -> nn.Module:
    """Return a module that computes what `module` does, sharing its parameters and buffers.

    With `int16`, its convolutions multiply in that precision. bf16 comes from autocast instead.
    """
    return with_replacements(module, lambda part: replacement(part, int16))


def replacement(module: nn.Module, int16: bool) -> nn.Module | None:
    """Return the stand-in for `module` itself, if it has one."""
    native_type = _native_type(module)
    if native_type is None:
        return None
    native = shallow_copy(module, native_type)
    native.int16 = int16
    if isinstance(native, NativeBlock):
        native.subsampling, native.after_subsampling = _split_shortcut(native.shortcut, int16)
    elif isinstance(native, NativeAntiAliasedBlock):
        native.shortcut = for_training(native.shortcut, int16)
    return native


def _native_type(module: nn.Module) -> "type[NativeModule] | None":
    if supported.is_block(module, has_batch_norm):
        return NativeBlock
    if supported.is_anti_aliased_block(module, has_batch_norm):
        return NativeAntiAliasedBlock
    if supported.is_pooled_block(module, has_batch_norm):
        return NativePooledBlock
    if supported.is_stem(module, has_batch_norm):
        return NativeStem
    if supported.is_whitening_stem(module):
        return NativeWhiteningStem
    if supported.is_layer(module) and has_batch_norm(module):
        return NativeConvNorm
    if supported.is_faster_alone(module):
        return NativeConv
    return None


def _split_shortcut(shortcut: nn.Module | None, int16: bool) -> tuple[int, nn.Module | None]:
    """Return a shortcut's stride, and what it does to an input already subsampled by that."""
    if shortcut is None:
        return 1, None
    if is_exactly(shortcut, ZeroPadding):
        return shortcut.stride, _PadChannels(shortcut.padding)
    if supported.is_layer(shortcut) and shortcut.conv.kernel_size == (1, 1):
        projection = shallow_copy(shortcut, ConvNorm)
        projection.conv = shallow_copy(shortcut.conv, nn.Conv2d)
        projection.conv.stride = (1, 1)
        return shortcut.conv.stride[0], for_training(projection, int16)
    return 1, for_training(shortcut, int16)


class _PadChannels(nn.Module):
    """What is left of `ZeroPadding` once its input has been subsampled."""

    def __init__(self, padding: tuple[int, int]) -> None:
        super().__init__()
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x.permute(0, 2, 3, 1), self.padding).permute(0, 3, 1, 2)


class _LayerOutput(NamedTuple):
    """A layer's output, shift + scale * maps, which nothing has computed yet."""

    maps: Tensor
    affine: Tensor
    shortcut: Tensor  # the layer's input; see `Convolved`


def run_conv_norm(
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    x: Tensor,
    int16: bool,
    affine: Tensor | None = None,
    shortcut_stride: int = 1,
) -> _LayerOutput:
    """Run the two on x, or with an `affine`, on ReLU(shift + scale * x)."""
    geometry = Geometry.of(conv, int16)
    maps, sums, shortcut = convolve(
        x, conv, geometry, affine, norm.training, shortcut_stride, add_bias=False
    )
    return _LayerOutput(maps, affine_of(norm, maps, sums, conv.bias), shortcut)


def pool_and_activate(maps: Tensor, affine: Tensor, side: int) -> Tensor:
    """Return the max pooling of ReLU(shift + scale * maps). Pooling first leaves less to do."""
    pooled, _ = max_pool(maps, side, scale=affine.detach()[1])
    return activate(pooled, affine, Activation.RELU)


class NativeModule(nn.Module):
    """What all the stand-ins share."""

    int16: bool

    def run_layer(
        self, layer: nn.Module, x: Tensor, affine: Tensor | None = None, shortcut_stride: int = 1
    ) -> _LayerOutput:
        """Run `layer` on x, or with an `affine`, on ReLU(shift + scale * x)."""
        assert isinstance(layer, ConvNorm) and isinstance(layer.norm, nn.BatchNorm2d)
        return run_conv_norm(layer.conv, layer.norm, x, self.int16, affine, shortcut_stride)


class NativeConv(nn.Conv2d, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self, x):
            return super().forward(x)
        return convolve(x, self, Geometry.of(self, self.int16)).output


class NativeConvNorm(ConvNorm, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.conv, x):
            return super().forward(x)
        maps, affine, _ = self.run_layer(self, x)
        return activate(maps, affine, Activation.IDENTITY)


class NativeStem(Stem, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.layer.conv, x):
            return super().forward(x)
        maps, affine, _ = self.run_layer(self.layer, x)
        if isinstance(self.pool, nn.MaxPool2d):
            return pool_and_activate(maps, affine, side=3)
        return activate(maps, affine, Activation.RELU)


class NativeWhiteningStem(WhiteningStem, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.conv, x):
            return super().forward(x)
        maps = convolve(x, self.conv, Geometry.of(self.conv, self.int16), keep_padding=True).output
        return gelu(maps)[:, : self.conv.out_channels]  # GELU takes whole vectors


class NativeBlock(Block, NativeModule):
    subsampling: int  # the shortcut's stride, which the first convolution applies
    after_subsampling: nn.Module | None  # the rest of the shortcut

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers
        assert isinstance(first, ConvNorm)
        if not accepts(first.conv, x):
            return super().forward(x)
        maps, affine, x = self.run_layer(first, x, shortcut_stride=self.subsampling)
        for layer in rest:
            maps, affine, _ = self.run_layer(layer, maps, affine)
        shortcut = None if self.after_subsampling is None else self.after_subsampling(x)
        return _add_shortcut(self, maps, affine, shortcut)


class NativeAntiAliasedBlock(AntiAliasedBlock, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        first, *inner, last = self.layers
        assert isinstance(first, ConvNorm)
        if not accepts(first.conv, x):
            return super().forward(x)
        maps, affine, x = self.run_layer(first, x)
        for layer in inner:
            maps, affine, _ = self.run_layer(layer, maps, affine)
        maps, affine, _ = self.run_layer(last, self.pool(activate(maps, affine, Activation.RELU)))
        return _add_shortcut(self, maps, affine, self.shortcut(x))


def _add_shortcut(
    block: ResidualBlock, maps: Tensor, affine: Tensor, shortcut: Tensor | None
) -> Tensor:
    """Return ReLU(shift + scale * maps + shortcut), with the block's stochastic depth."""
    if not (block.drop and block.training):
        return activate(maps, affine, Activation.RELU, shortcut)
    survival = block.survival_mask(maps)
    branch = activate(maps, affine, Activation.IDENTITY)
    if shortcut is None:
        return (branch * survival).relu_()
    return shortcut.addcmul(branch, survival).relu_()


class NativePooledBlock(PooledBlock, NativeModule):
    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.widen.conv, self.widen.norm
        assert isinstance(norm, nn.BatchNorm2d)
        if not accepts(conv, x):
            return super().forward(x)
        widened = convolve(x, conv, Geometry.before_pooling(conv, self.int16)).output
        pooled, sums = max_pool(widened, side=2, sums=norm.training)
        activated = activate(pooled, affine_of(norm, pooled, sums), Activation.GELU)
        maps, affine, shortcut = self.run_layer(self.residual, activated)
        return activate(maps, affine, Activation.GELU, addend=shortcut)
