"""Faster prediction on x86: oneDNN does a convolution, its sum and its ReLU in one pass.

These are the operators that `torch.compile` emits for a frozen network, but calling them directly
needs no compiler. They are private to PyTorch, so they are tried once before they are relied on.
"""

import functools
import platform
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.eager import Eager
from resnetkit.backends.replacing import is_conv_norm, is_exactly, is_identity, is_papers_block
from resnetkit.models.blocks import Block
from resnetkit.models.layers import ConvNorm, ZeroPadding
from resnetkit.runtime import Runtime, has_bf16


class OneDnn(Eager):
    """Trains as `Eager` does, and predicts with the paper's blocks fused."""

    def for_inference(self, layers: nn.Module) -> nn.Module:
        layers = super().for_inference(layers)
        for name, block in list(layers.named_modules()):
            if name and is_fusable(block):
                layers.set_submodule(name, FusedBlock(block))
        return layers


def available(runtime: Runtime) -> bool:
    """Return whether the fused operators work here, without emulating the precision."""
    if runtime.accelerated or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    if runtime.dtype != torch.float32 and not has_bf16(runtime.device):
        return False
    return torch.backends.mkldnn.is_available() and _operators_work(runtime.dtype)


def is_fusable(block: nn.Module) -> TypeGuard[Block]:
    """Return whether `block` is the paper's, with one of its shortcuts and BatchNorm folded."""
    if not is_papers_block(block) or not all(map(_is_bare_conv, block.layers)):
        return False
    shortcut = block.shortcut
    has_no_weights = shortcut is None or is_identity(shortcut) or is_exactly(shortcut, ZeroPadding)
    return has_no_weights or _is_bare_conv(shortcut)


def _is_bare_conv(layer: object) -> bool:
    return is_conv_norm(layer) and is_identity(layer.pool) and is_identity(layer.norm)


@functools.cache
@torch.no_grad()
def _operators_work(dtype: torch.dtype) -> bool:
    """Return whether this release of PyTorch has the private operators, and they are correct."""
    # The values are small integers, so that the results are exact.
    conv = nn.Conv2d(2, 2, 3, padding=1, bias=False, device="meta")
    conv.weight = nn.Parameter(torch.arange(36, dtype=dtype).view(2, 2, 3, 3) % 3 - 1)
    x = torch.arange(32, dtype=dtype).view(1, 2, 4, 4) % 5 - 2
    x = x.contiguous(memory_format=torch.channels_last)
    expected = F.conv2d(x, conv.weight, padding=1)
    try:
        packed = _PackedConv(conv)
        alone = packed(x)
        with_addend = packed(x, addend=x.clone())
        return alone.equal(expected.relu()) and with_addend.equal((expected + x).relu())
    except (AttributeError, RuntimeError, TypeError):
        return False


class _PackedConv(nn.Module):
    """A convolution whose weights are put in oneDNN's own layout once, not at every call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight: Tensor = conv.weight.data
        self.bias = conv.bias

    def forward(self, x: Tensor, relu: bool = True, addend: Tensor | None = None) -> Tensor:
        """Return ReLU(conv(x) + addend), written over `addend`. Without one, ReLU is optional."""
        operators = torch.ops.mkldnn
        if not self.weight.is_mkldnn:
            self.weight = operators._reorder_convolution_weight(
                self.weight, *self.geometry, x.shape
            )
        arguments = (x, self.weight, self.bias, *self.geometry)
        if addend is None:
            return operators._convolution_pointwise(*arguments, "relu" if relu else "none", [], "")
        return operators._convolution_pointwise_.binary(
            addend, *arguments, "add", None, "relu", [], None
        )


class FusedBlock(nn.Module):
    """Stands in for a block that `is_fusable`. It may write over its input."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_PackedConv(layer.conv) for layer in block.layers)  # type: ignore[arg-type]
        self.shortcut = block.shortcut
        if isinstance(block.shortcut, ConvNorm):
            self.shortcut = _PackedConv(block.shortcut.conv)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = layer(y)
        if self.shortcut is None:
            return last(y)
        if isinstance(self.shortcut, _PackedConv):
            return last(y, addend=self.shortcut(x, relu=False))
        return last(y, addend=self.shortcut(x))
