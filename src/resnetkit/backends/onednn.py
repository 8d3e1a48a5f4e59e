"""For x86 processors: in prediction, oneDNN does each convolution, its sum and its ReLU in one pass over memory.

These are the operators that `torch.compile` emits for a frozen network. Calling them directly needs no compiler. They
are private to PyTorch, so they are tried once before they are relied on.
"""

import functools
import platform
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.eager import Eager
from resnetkit.backends.recognising import is_exactly, is_papers_block
from resnetkit.models.blocks import Block
from resnetkit.models.layers import ConvNorm
from resnetkit.runtime import Runtime, has_bf16


class OneDnn(Eager):
    def for_inference(self, layers: nn.Module) -> nn.Module:
        layers = super().for_inference(layers)
        for name, block in list(layers.named_modules()):
            if name and is_fusable(block):
                layers.set_submodule(name, FusedBlock(block))
        return layers


def available(runtime: Runtime) -> bool:
    x86 = not runtime.accelerated and platform.machine().lower() in ("x86_64", "amd64")
    in_hardware = runtime.precision == "fp32" or has_bf16(runtime.device)
    return (
        x86
        and in_hardware
        and torch.backends.mkldnn.is_available()
        and _operators_work(runtime.dtype)
    )


def is_fusable(block: nn.Module) -> TypeGuard[Block]:
    """Whether `block` is the paper's, with nothing left in its layers but the convolutions."""
    layers = (layer for layer in block.modules() if isinstance(layer, ConvNorm))
    return is_papers_block(block) and all(
        is_exactly(layer.pool, nn.Identity) and is_exactly(layer.norm, nn.Identity)
        for layer in layers
    )


@functools.cache
@torch.no_grad()
def _operators_work(dtype: torch.dtype) -> bool:
    """Whether this release of PyTorch has the private operators, and they compute what they did."""
    conv = nn.Conv2d(2, 2, 3, padding=1, bias=False, device="meta")
    conv.weight = nn.Parameter(torch.arange(36, dtype=dtype).view(2, 2, 3, 3) % 3 - 1)
    x = (torch.arange(32, dtype=dtype).view(1, 2, 4, 4) % 5 - 2).contiguous(
        memory_format=torch.channels_last
    )
    expected = F.conv2d(x, conv.weight, padding=1)  # of small integers, so it is exact
    try:
        packed = _PackedConv(conv)
        return packed(x).equal(expected.relu()) and packed(x, plus=x.clone()).equal(
            (expected + x).relu()
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


class _PackedConv(nn.Module):
    """A convolution whose weights are put in oneDNN's own layout once, not at every call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight: Tensor = conv.weight.data
        self.bias = conv.bias

    def forward(self, x: Tensor, relu: bool = True, plus: Tensor | None = None) -> Tensor:
        """Given `plus`, the result is ReLU(conv(x) + plus), written over `plus`."""
        operators = torch.ops.mkldnn
        if not self.weight.is_mkldnn:
            self.weight = operators._reorder_convolution_weight(
                self.weight, *self.geometry, x.shape
            )
        arguments = (x, self.weight, self.bias, *self.geometry)
        if plus is None:
            return operators._convolution_pointwise(*arguments, "relu" if relu else "none", [], "")
        return operators._convolution_pointwise_.binary(
            plus, *arguments, "add", None, "relu", [], None
        )


class FusedBlock(nn.Module):
    """Stands in for a block whose BatchNorms are folded. It may write over its input."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_PackedConv(layer.conv) for layer in block.layers)  # type: ignore[arg-type]
        self.shortcut = (
            _PackedConv(block.shortcut.conv)
            if isinstance(block.shortcut, ConvNorm)
            else block.shortcut
        )

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = layer(y)
        if self.shortcut is None:
            return last(y)
        return last(
            y,
            plus=self.shortcut(x, relu=False)
            if isinstance(self.shortcut, _PackedConv)
            else self.shortcut(x),
        )
