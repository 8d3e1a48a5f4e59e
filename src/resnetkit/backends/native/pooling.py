"""Max pooling with a stride of 2, in a window of 2x2, or of 3x3 with a padding of 1."""

from typing import Any

import torch
from torch import Tensor

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import MapShape, Pooling, as_maps, gradient_source


def max_pool(
    x: Tensor, side: int, scale: Tensor | None = None, sums: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the pooled maps and, if asked, their sums for BatchNorm. Differentiable.

    Channels with a negative `scale` are pooled to their minimum, so that scaling can wait until
    after the pooling.
    """
    return _MaxPool.apply(as_maps(x), side, scale, sums)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, side: int, scale: Tensor | None, wants_sums: bool
    ) -> tuple[Tensor, Tensor | None]:
        input_shape = MapShape.of(x)
        padding = (side - 1) // 2
        output_shape = input_shape._replace(
            height=(input_shape.height + 2 * padding - side) // 2 + 1,
            width=(input_shape.width + 2 * padding - side) // 2 + 1,
        )
        output = output_shape.empty(x.dtype)
        sums = output_shape.empty_sums() if wants_sums else None
        argmax = output_shape.empty(x.dtype) if ctx.needs_input_grad[0] else None
        job = Pooling(input_shape, output_shape, side, x, scale, output, argmax, sums)
        library.for_maps(x.dtype).call("max_pool", job)
        ctx.job = Pooling(input_shape, output_shape, side)
        ctx.save_for_backward(argmax, output if wants_sums else None)
        return output, sums

    @staticmethod
    @library.first_order_only
    def backward(
        ctx: Any, gradient: Tensor, sums_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        argmax, output = ctx.saved_tensors
        job = ctx.job._replace(
            argmax=argmax,
            output_gradient=gradient_source(gradient, output, sums_gradient),
            input_gradient=ctx.job.input_shape.empty(argmax.dtype),
        )
        library.for_maps(argmax.dtype).call("max_pool", job)
        return job.input_gradient, None, None, None
