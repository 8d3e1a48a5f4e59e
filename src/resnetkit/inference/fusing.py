"""Blocks for x86 processors in which oneDNN does each convolution, its sum and its ReLU in one pass over memory.

These are the operators that `torch.compile` emits for a frozen network. Calling them directly needs no compiler.
"""

import platform

import torch
from torch import Tensor, nn

from resnetkit.models.blocks import Block
from resnetkit.runtime import Runtime, has_bf16


def available(runtime: Runtime) -> bool:
    x86 = not runtime.accelerated and platform.machine().lower() in ("x86_64", "amd64")
    native = runtime.precision == "fp32" or has_bf16(runtime.device)
    return x86 and native and torch.backends.mkldnn.is_available()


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
            self.weight = operators._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        arguments = (x, self.weight, self.bias, *self.geometry)
        if plus is None:
            return operators._convolution_pointwise(*arguments, "relu" if relu else "none", [], "")
        return operators._convolution_pointwise_.binary(plus, *arguments, "add", None, "relu", [], None)


class FusedBlock(nn.Module):
    """Stands in for a block whose BatchNorms are folded. It may write over its input."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_PackedConv(layer.conv) for layer in block.layers)  # type: ignore[arg-type]
        projection = getattr(block.shortcut, "conv", None)
        self.shortcut = _PackedConv(projection) if projection else block.shortcut

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = layer(y)
        if self.shortcut is None:
            return last(y)
        return last(
            y, plus=self.shortcut(x, relu=False) if isinstance(self.shortcut, _PackedConv) else self.shortcut(x)
        )
