"""The modules that stand in for a network's own once its BatchNorms are folded. They only run forward.

Filters are packed once. A convolution adds its bias and the shortcut, and applies ReLU, before it writes.
"""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn

from resnetkit.backends.native import library, recognition
from resnetkit.backends.native.convolution import Geometry, check_maps, padded
from resnetkit.backends.native.jobs import Filters, Output, Packing, Shape, Source, as_maps
from resnetkit.backends.native.pointwise import gelu
from resnetkit.backends.native.pooling import max_pool
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock
from resnetkit.models.layers import ConvNorm
from resnetkit.models.network import Stage
from resnetkit.models.stems import AveragedStem, Stem, WhiteningStem


def for_inference(folded: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Computes what `folded` does in evaluation mode, on maps of type `dtype`. `folded` is left as it is.

    Its weights are in fp32, and those of the parts that stay with PyTorch are for the caller to convert.
    """
    return recognition.with_replacements(folded, lambda module: _replacement(module, dtype))


def _replacement(module: nn.Module, dtype: torch.dtype) -> nn.Module | None:
    if _is_packable(module):
        return PackedBlock(module, dtype, owns_input=False)
    if type(module) is Stage:
        return _packed_stage(module, dtype)
    if recognition.is_pooled_block(module, _is_folded):
        return PackedPooledBlock(module, dtype)
    if recognition.is_stem(module, _is_folded):
        return PackedStem(module, dtype)
    if recognition.is_averaged_stem(module, _is_folded):
        return PackedAveragedStem(module, dtype)
    if recognition.is_whitening_stem(module):
        return PackedWhiteningStem(module, dtype)
    if recognition.is_faster_alone(module):
        return PackedConv(module, dtype)
    if recognition.is_layer(module) and _is_folded(module):
        layer = recognition.twin(
            module, ConvNorm
        )  # a pre-activation block tells a projection by this type
        layer.add_module("conv", PackedConv(module.conv, dtype))
        return layer
    return None


def _packed_stage(stage: Stage, dtype: torch.dtype) -> Stage | None:
    """If every block is ours, nothing else sees the maps between them."""
    blocks = [block for block in stage if _is_packable(block)]
    if len(blocks) < len(stage):
        return None
    packed = recognition.twin(stage, Stage)
    for index, block in enumerate(blocks):
        packed[index] = PackedBlock(block, dtype, owns_input=index > 0)
    return packed


def _is_packable(module: nn.Module) -> TypeGuard[Block | AntiAliasedBlock]:
    return recognition.is_block(module, _is_folded) or recognition.is_anti_aliased_block(
        module, _is_folded
    )


def _is_folded(layer: ConvNorm) -> bool:
    return isinstance(layer.norm, nn.Identity)


def _packed(weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    kernels = library.load(dtype)
    result = weight.new_empty(
        math.ceil(len(weight) / kernels.panel), weight[0].numel(), kernels.panel
    )
    kernels.call("pack_filters", Packing(Filters.of(weight), result, geometry.winograd))
    return result


class PackedConv(nn.Module):
    def __init__(
        self, conv: nn.Conv2d, dtype: torch.dtype, geometry: Geometry | None = None
    ) -> None:
        super().__init__()
        self.geometry, self.dtype = geometry or Geometry.of(conv), dtype
        self.inputs, self.outputs = conv.in_channels, conv.out_channels
        weight = padded(conv.weight.detach(), 0)
        self.padded_outputs = len(weight)
        self.packed = _packed(
            padded(weight, 1) if self.geometry.winograd else weight, self.geometry, dtype
        )
        self.bias = None if conv.bias is None else padded(conv.bias.detach(), 0).contiguous()

    def forward(
        self,
        x: Tensor,
        relu: bool = False,
        addend: Tensor | None = None,
        in_place: bool = False,
        keep_padding: bool = False,
    ) -> Tensor:
        """ReLU(conv(x) + addend). With `in_place`, the result may be written over `addend`.

        With `keep_padding`, zeros fill the output's last vector of channels.
        """
        check_maps(x, self.inputs)
        x = as_maps(padded(x, 1) if self.geometry.winograd else x, self.dtype)
        shape = self.geometry.output_shape(Shape.of(x), self.padded_outputs)
        if addend is not None and Shape.of(addend := as_maps(addend, x.dtype)) != shape:
            raise RuntimeError(f"A shortcut of {addend.shape} does not fit its branch.")
        y = addend if in_place and addend is not None else shape.empty(x.dtype)
        output = Output(y, self.bias, addend, relu)
        if shape.images:
            job = self.geometry.forward(Shape.of(x), shape, Source(x))
            library.load(x.dtype).call("convolve", job._replace(packed=self.packed, output=output))
        return (
            y
            if keep_padding or self.padded_outputs == self.outputs
            else as_maps(y[:, : self.outputs])
        )


def _packed_layers(layers: nn.ModuleList, dtype: torch.dtype) -> nn.ModuleList:
    return nn.ModuleList(
        PackedConv(layer.conv, dtype) for layer in layers if isinstance(layer, ConvNorm)
    )


class PackedStem(nn.Module):
    def __init__(self, stem: Stem, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv = PackedConv(stem.layer.conv, dtype)
        self.pooled = isinstance(stem.pool, nn.MaxPool2d)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x, relu=True)
        return max_pool(y, 3)[0] if self.pooled else y


class PackedAveragedStem(nn.Module):
    def __init__(self, stem: AveragedStem, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.pool = _packed_layers(stem.layers, dtype), stem.pool

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, relu=True)
        return self.pool(x)


class PackedWhiteningStem(nn.Module):
    def __init__(self, stem: WhiteningStem, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv = PackedConv(stem.conv, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return gelu(self.conv(x, keep_padding=True))[
            :, : self.conv.outputs
        ]  # GELU takes whole vectors


class PackedBlock(nn.Module):
    def __init__(
        self, block: Block | AntiAliasedBlock, dtype: torch.dtype, owns_input: bool
    ) -> None:
        """A block that `owns_input` may write over it, which saves fetching other memory to write to."""
        super().__init__()
        self.in_place = owns_input or (
            block.shortcut is not None and recognition.is_layer(block.shortcut)
        )
        self.layers = _packed_layers(block.layers, dtype)
        self.pool = block.pool if isinstance(block, AntiAliasedBlock) else None
        self.shortcut = None if block.shortcut is None else for_inference(block.shortcut, dtype)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = layer(y, relu=True)
        y = y if self.pool is None else self.pool(y)
        shortcut = None if self.shortcut is None else self.shortcut(x)
        return last(y, relu=True, addend=shortcut, in_place=self.in_place and y is not x)


class PackedPooledBlock(nn.Module):
    def __init__(self, block: PooledBlock, dtype: torch.dtype) -> None:
        super().__init__()
        widen = block.widen.conv
        self.widen = PackedConv(widen, dtype, Geometry.of(widen)._replace(padding=1, even=True))
        self.residual = PackedConv(block.residual.conv, dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = gelu(max_pool(self.widen(x), 2)[0])
        return gelu(self.residual(x), x)
