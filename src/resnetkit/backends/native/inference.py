"""The forward-only modules that stand in for a network's own once BatchNorm is folded.

Filters are packed into the kernels' layout once. A convolution adds its bias and the shortcut, and
applies ReLU, before it writes.
"""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn

from resnetkit.backends.native import supported
from resnetkit.backends.native.convolution import Geometry, check_maps, padded
from resnetkit.backends.native.jobs import Filters, MapShape, Output, Packing, Source, as_maps
from resnetkit.backends.native.pointwise import gelu
from resnetkit.backends.native.pooling import max_pool
from resnetkit.backends.native.supported import is_folded
from resnetkit.backends.replacing import shallow_copy, with_replacements
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock
from resnetkit.models.layers import ConvNorm
from resnetkit.models.network import Stage
from resnetkit.models.stems import AveragedStem, Stem, WhiteningStem
from resnetkit.runtime.device import DTYPES


def for_inference(folded: nn.Module, precision: str) -> nn.Module:
    """Return a module that computes what `folded` does, in `precision`.

    `folded` has fp32 weights, and is left as it is. The caller must convert the parts that stay
    with PyTorch to that precision's dtype.
    """
    return with_replacements(folded, lambda module: _replacement(module, precision))


def _replacement(module: nn.Module, precision: str) -> nn.Module | None:
    if _is_packable(module):
        return PackedBlock(module, precision, owns_input=False)
    if type(module) is Stage:
        return _packed_stage(module, precision)
    if supported.is_pooled_block(module, is_folded):
        return PackedPooledBlock(module, precision)
    if supported.is_stem(module, is_folded):
        return PackedStem(module, precision)
    if supported.is_averaged_stem(module, is_folded):
        return PackedAveragedStem(module, precision)
    if supported.is_whitening_stem(module):
        return PackedWhiteningStem(module, precision)
    if supported.is_faster_alone(module):
        return PackedConv(module, precision)
    if supported.is_layer(module) and is_folded(module):
        # It stays a ConvNorm, by which type a pre-activation block tells a projection.
        layer = shallow_copy(module, ConvNorm)
        layer.add_module("conv", PackedConv(module.conv, precision))
        return layer
    return None


def _packed_stage(stage: Stage, precision: str) -> Stage | None:
    """Pack a stage if all its blocks allow it. Nothing else then sees the maps between them."""
    blocks = [block for block in stage if _is_packable(block)]
    if len(blocks) < len(stage):
        return None
    packed = shallow_copy(stage, Stage)
    for index, block in enumerate(blocks):
        packed[index] = PackedBlock(block, precision, owns_input=index > 0)
    return packed


def _is_packable(module: nn.Module) -> TypeGuard[Block | AntiAliasedBlock]:
    if supported.is_block(module, is_folded):
        return True
    return supported.is_anti_aliased_block(module, is_folded)


def _pack_filters(weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """Return `weight` in the layout that kernels/filters.h describes."""
    kernels = geometry.kernels(dtype)
    panels = math.ceil(len(weight) / kernels.panel)
    packed = weight.new_empty(panels, weight[0].numel(), kernels.panel)
    kernels.call("pack_filters", Packing(Filters.of(weight), packed, geometry.winograd))
    return packed


class PackedConv(nn.Module):
    """A convolution with packed filters, which can add a shortcut and apply ReLU as it writes."""

    def __init__(self, conv: nn.Conv2d, precision: str, before_pooling: bool = False) -> None:
        super().__init__()
        geometry_of = Geometry.before_pooling if before_pooling else Geometry.of
        self.geometry = geometry_of(conv, precision == "int16")
        self.dtype = DTYPES[precision]
        self.inputs = conv.in_channels
        self.outputs = conv.out_channels
        weight = padded(conv.weight.detach(), 0)
        if self.geometry.winograd:
            weight = padded(weight, 1)
        self.padded_outputs = len(weight)
        self.packed = _pack_filters(weight, self.geometry, self.dtype)
        self.bias = None if conv.bias is None else padded(conv.bias.detach(), 0).contiguous()

    def forward(
        self,
        x: Tensor,
        relu: bool = False,
        addend: Tensor | None = None,
        in_place: bool = False,
        keep_padding: bool = False,
    ) -> Tensor:
        """Return conv(x) + addend, or with `relu`, ReLU of that.

        With `in_place`, the result may be written over `addend`. With `keep_padding`, it keeps the
        channels of zeros that fill its last vector.
        """
        check_maps(x, self.inputs)
        x = as_maps(padded(x, 1) if self.geometry.winograd else x, self.dtype)
        input_shape = MapShape.of(x)
        output_shape = self.geometry.output_shape(input_shape, self.padded_outputs)
        if addend is not None:
            addend = as_maps(addend, x.dtype)
            if MapShape.of(addend) != output_shape:
                raise RuntimeError(f"A shortcut of {addend.shape} does not fit its branch.")

        y = addend if in_place and addend is not None else output_shape.empty(x.dtype)
        if output_shape.images:
            job = self.geometry.forward_job(input_shape, output_shape, Source(x))
            job = job._replace(packed=self.packed, output=Output(y, self.bias, addend, relu))
            self.geometry.kernels(x.dtype).call("convolve", job)
        if keep_padding or self.padded_outputs == self.outputs:
            return y
        return as_maps(y[:, : self.outputs])


def _packed_layers(layers: nn.ModuleList, precision: str) -> nn.ModuleList:
    return nn.ModuleList(
        PackedConv(layer.conv, precision) for layer in layers if isinstance(layer, ConvNorm)
    )


class PackedStem(nn.Module):
    def __init__(self, stem: Stem, precision: str) -> None:
        super().__init__()
        self.conv = PackedConv(stem.layer.conv, precision)
        self.pooled = isinstance(stem.pool, nn.MaxPool2d)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x, relu=True)
        if self.pooled:
            y, _ = max_pool(y, side=3)
        return y


class PackedAveragedStem(nn.Module):
    def __init__(self, stem: AveragedStem, precision: str) -> None:
        super().__init__()
        self.layers = _packed_layers(stem.layers, precision)
        self.pool = stem.pool

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, relu=True)
        return self.pool(x)


class PackedWhiteningStem(nn.Module):
    def __init__(self, stem: WhiteningStem, precision: str) -> None:
        super().__init__()
        self.conv = PackedConv(stem.conv, precision)

    def forward(self, x: Tensor) -> Tensor:
        y = gelu(self.conv(x, keep_padding=True))  # GELU takes whole vectors
        return y[:, : self.conv.outputs]


class PackedBlock(nn.Module):
    def __init__(self, block: Block | AntiAliasedBlock, precision: str, owns_input: bool) -> None:
        """A block that `owns_input` may write over it, which saves fetching other memory."""
        super().__init__()
        # A projection's output is a new tensor, so that can always be written over.
        has_projection = block.shortcut is not None and supported.is_layer(block.shortcut)
        self.in_place = owns_input or has_projection
        self.layers = _packed_layers(block.layers, precision)
        self.pool = block.pool if isinstance(block, AntiAliasedBlock) else None
        self.shortcut = None if block.shortcut is None else for_inference(block.shortcut, precision)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = layer(y, relu=True)
        if self.pool is not None:
            y = self.pool(y)
        shortcut = None if self.shortcut is None else self.shortcut(x)
        in_place = self.in_place and y is not x  # a convolution cannot overwrite its own input
        return last(y, relu=True, addend=shortcut, in_place=in_place)


class PackedPooledBlock(nn.Module):
    def __init__(self, block: PooledBlock, precision: str) -> None:
        super().__init__()
        self.widen = PackedConv(block.widen.conv, precision, before_pooling=True)
        self.residual = PackedConv(block.residual.conv, precision)

    def forward(self, x: Tensor) -> Tensor:
        pooled, _ = max_pool(self.widen(x), side=2)
        x = gelu(pooled)
        return gelu(self.residual(x), addend=x)
