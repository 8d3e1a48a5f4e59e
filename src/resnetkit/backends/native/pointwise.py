"""BatchNorm's shift and scale, the shortcut's sum and the activation, as one differentiable operation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import Activation, Pointwise, Shape, as_maps


def activate(
    x: Tensor, affine: Tensor, activation: Activation, addend: Tensor | None = None
) -> Tensor:
    """With z = shift + scale * x: z + addend, ReLU(z + addend) or GELU(z) + addend. `affine` is (shift, scale)."""
    x = as_maps(x)
    return _Activate.apply(
        x, affine, None if addend is None else as_maps(addend.expand_as(x), x.dtype), activation
    )


def gelu(x: Tensor, addend: Tensor | None = None) -> Tensor:
    """GELU(x) + addend."""
    return activate(
        x,
        x.new_tensor([[0.0], [1.0]], dtype=torch.float32).repeat(1, x.shape[1]),
        Activation.GELU,
        addend,
    )


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor, addend: Tensor | None, activation: Activation
    ) -> Tensor:
        shape = Shape.of(x)
        output = shape.empty(x.dtype)
        library.load(x.dtype).call(
            "pointwise", Pointwise(shape, activation, x, affine, addend, output)
        )
        ctx.activation, ctx.has_addend = activation, addend is not None
        # Without an addend, the backward pass finds where ReLU was active from x, and reads one tensor fewer.
        ctx.save_for_backward(
            x, affine, output if ctx.has_addend and activation == Activation.RELU else None
        )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, output = ctx.saved_tensors
        shape = Shape.of(x)
        job = Pointwise(
            shape,
            ctx.activation,
            x,
            affine,
            output=output,
            output_gradient=as_maps(gradient),
            input_gradient=shape.empty(x.dtype),
            addend_gradient=None if output is None else shape.empty(x.dtype),
            affine_gradient=shape.empty_sums(),
        )
        library.load(x.dtype).call("pointwise", job)
        addend_gradient = gradient if output is None else job.addend_gradient
        return (
            job.input_gradient,
            job.affine_gradient,
            addend_gradient if ctx.has_addend else None,
            None,
        )
