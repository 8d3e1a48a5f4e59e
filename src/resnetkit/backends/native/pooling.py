"""Max pooling with a stride of 2, in a window of 2x2, or of 3x3 with a padding of 1."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import Pooling, Shape, as_maps, gradient_source


def max_pool(
    x: Tensor, side: int, scale: Tensor | None = None, sums: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The pooled maps, and if asked, the sums of each channel's values and of their squares. Differentiable.

    Channels with a negative `scale` are pooled to their minimum, so that scaling can wait until after the pooling.
    """
    return _MaxPool.apply(as_maps(x), side, scale, sums)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, side: int, scale: Tensor | None, sums: bool
    ) -> tuple[Tensor, Tensor | None]:
        inputs, padding = Shape.of(x), (side - 1) // 2
        height, width = ((size + 2 * padding - side) // 2 + 1 for size in inputs[1:3])
        shape = inputs._replace(height=height, width=width)
        output, moments = shape.empty(x.dtype), shape.empty_sums() if sums else None
        winners = shape.empty(x.dtype) if ctx.needs_input_grad[0] else None
        ctx.job = Pooling(inputs, shape, side)
        library.load(x.dtype).call(
            "max_pool", Pooling(inputs, shape, side, x, scale, output, winners, moments)
        )
        ctx.save_for_backward(winners, output if sums else None)
        return output, moments

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, gradient: Tensor, sums_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        winners, output = ctx.saved_tensors
        source, x_gradient = (
            gradient_source(gradient, output, sums_gradient),
            ctx.job.input_shape.empty(winners.dtype),
        )
        job = ctx.job._replace(winners=winners, output_gradient=source, input_gradient=x_gradient)
        library.load(winners.dtype).call("max_pool", job)
        return x_gradient, None, None, None
