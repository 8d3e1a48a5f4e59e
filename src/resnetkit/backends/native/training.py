"""The modules that stand in for the network's own in training.

Each is a subclass with the original's parameters and buffers, and hands an input that the kernels cannot take to the
original's `forward`. Inside a block, BatchNorm and ReLU are never written to memory: the next convolution applies them
as it reads.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.native import recognition
from resnetkit.backends.native.batch_norm import affine_of
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate, gelu
from resnetkit.backends.native.pooling import max_pool
from resnetkit.backends.native.recognition import accepts, twin
from resnetkit.backends.recognising import is_exactly
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock, ResidualBlock
from resnetkit.models.layers import ConvNorm, ZeroPadding
from resnetkit.models.stems import Stem, WhiteningStem


def for_training(module: nn.Module) -> nn.Module:
    """Computes what `module` does, with its parameters and buffers. `module` is left as it is."""
    return recognition.with_replacements(module, _replacement)


def _replacement(module: nn.Module) -> nn.Module | None:
    if recognition.is_block(module, _is_normalised):
        block = twin(module, NativeBlock)
        block.subsampling, block.after_subsampling = _split_shortcut(module.shortcut)
        return block
    if recognition.is_anti_aliased_block(module, _is_normalised):
        anti_aliased = twin(module, NativeAntiAliasedBlock)
        anti_aliased.shortcut = for_training(module.shortcut)
        return anti_aliased
    if recognition.is_pooled_block(module, _is_normalised):
        return twin(module, NativePooledBlock)
    if recognition.is_stem(module, _is_normalised):
        return twin(module, NativeStem)
    if recognition.is_whitening_stem(module):
        return twin(module, NativeWhiteningStem)
    if recognition.is_layer(module) and _is_normalised(module):
        return twin(module, NativeConvNorm)
    return twin(module, NativeConv) if recognition.is_faster_alone(module) else None


def _split_shortcut(shortcut: nn.Module | None) -> tuple[int, nn.Module | None]:
    """A stride, and what the shortcut does to an input that has been subsampled by it."""
    if shortcut is None:
        return 1, None
    if is_exactly(shortcut, ZeroPadding):
        return shortcut.stride, _PadChannels(shortcut.padding)
    if recognition.is_layer(shortcut) and shortcut.conv.kernel_size == (1, 1):
        projection = twin(shortcut, ConvNorm)
        projection.conv = twin(shortcut.conv, nn.Conv2d)
        projection.conv.stride = (1, 1)
        return shortcut.conv.stride[0], for_training(projection)
    return 1, for_training(shortcut)


class _PadChannels(nn.Module):
    def __init__(self, padding: tuple[int, int]) -> None:
        super().__init__()
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x.permute(0, 2, 3, 1), self.padding).permute(0, 3, 1, 2)


def _is_normalised(layer: ConvNorm) -> bool:
    return isinstance(layer.norm, nn.BatchNorm2d) and layer.conv.bias is None


class _Pending(NamedTuple):
    """A layer's output, shift + scale * maps, before anything has computed it."""

    maps: Tensor
    affine: Tensor
    shortcut: Tensor  # as in Convolved


def _begin(
    layer: nn.Module, x: Tensor, affine: Tensor | None = None, shortcut_stride: int = 1
) -> _Pending:
    """`layer` on x, or given an `affine`, on ReLU(shift + scale * x)."""
    assert isinstance(layer, ConvNorm) and isinstance(layer.norm, nn.BatchNorm2d)
    maps, sums, x = convolve(
        x, layer.conv, Geometry.of(layer.conv), affine, layer.norm.training, shortcut_stride
    )
    return _Pending(maps, affine_of(layer.norm, maps, sums), x)


class NativeConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return (
            convolve(x, self, Geometry.of(self)).output if accepts(self, x) else super().forward(x)
        )


class NativeConvNorm(ConvNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.conv, x):
            return super().forward(x)
        maps, affine, _ = _begin(self, x)
        return activate(maps, affine, Activation.IDENTITY)


class NativeStem(Stem):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.layer.conv, x):
            return super().forward(x)
        maps, affine, _ = _begin(self.layer, x)
        if isinstance(self.pool, nn.MaxPool2d):
            maps, _ = max_pool(maps, 3, scale=affine.detach()[1])
        return activate(maps, affine, Activation.RELU)


class NativeWhiteningStem(WhiteningStem):
    def forward(self, x: Tensor) -> Tensor:
        if not accepts(self.conv, x):
            return super().forward(x)
        return gelu(convolve(x, self.conv, Geometry.of(self.conv), keep_padding=True).output)[
            :, : self.conv.out_channels
        ]


class NativeBlock(Block):
    subsampling: int  # the shortcut's stride, which the first convolution applies
    after_subsampling: nn.Module | None  # the rest of the shortcut

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers
        assert isinstance(first, ConvNorm)
        if not accepts(first.conv, x):
            return super().forward(x)
        maps, affine, x = _begin(first, x, shortcut_stride=self.subsampling)
        for layer in rest:
            maps, affine, _ = _begin(layer, maps, affine)
        shortcut = None if self.after_subsampling is None else self.after_subsampling(x)
        return _joined(self, maps, affine, shortcut)


class NativeAntiAliasedBlock(AntiAliasedBlock):
    def forward(self, x: Tensor) -> Tensor:
        first, *inner, last = self.layers
        assert isinstance(first, ConvNorm)
        if not accepts(first.conv, x):
            return super().forward(x)
        maps, affine, x = _begin(first, x)
        for layer in inner:
            maps, affine, _ = _begin(layer, maps, affine)
        maps, affine, _ = _begin(last, self.pool(activate(maps, affine, Activation.RELU)))
        return _joined(self, maps, affine, self.shortcut(x))


def _joined(block: ResidualBlock, maps: Tensor, affine: Tensor, shortcut: Tensor | None) -> Tensor:
    """ReLU of the branch's pending output plus the shortcut."""
    if not (block.drop and block.training):
        return activate(maps, affine, Activation.RELU, shortcut)
    kept = F.dropout(
        maps.new_ones(len(maps), 1, 1, 1), block.drop
    )  # stochastic depth, drawn as the block draws it
    branch = activate(maps, affine, Activation.IDENTITY)
    return (branch * kept if shortcut is None else shortcut.addcmul(branch, kept)).relu_()


class NativePooledBlock(PooledBlock):
    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.widen.conv, self.widen.norm
        assert isinstance(norm, nn.BatchNorm2d)
        if not accepts(conv, x):
            return super().forward(x)
        widened = convolve(x, conv, Geometry.of(conv)._replace(padding=1, even=True)).output
        maps, sums = max_pool(widened, 2, sums=norm.training)
        maps, affine, x = _begin(
            self.residual, activate(maps, affine_of(norm, maps, sums), Activation.GELU)
        )
        return activate(maps, affine, Activation.GELU, x)
