"""BatchNorm's shift and scale, the shortcut's sum and the activation, as one operation."""

from typing import Any

import torch
from torch import Tensor

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import Activation, MapShape, Pointwise, as_maps


def activate(
    x: Tensor, affine: Tensor, activation: Activation, addend: Tensor | None = None
) -> Tensor:
    """Return z + addend, ReLU(z + addend) or GELU(z) + addend. Differentiable.

    Here z = shift + scale * x, and `affine` is (2, channels): the shift and the scale.
    """
    x = as_maps(x)
    if addend is not None:
        addend = as_maps(addend.expand_as(x), x.dtype)
    return _Activate.apply(x, affine, addend, activation)


def gelu(x: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return GELU(x) + addend."""
    identity_affine = x.new_tensor([[0.0], [1.0]], dtype=torch.float32).repeat(1, x.shape[1])
    return activate(x, identity_affine, Activation.GELU, addend)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor, addend: Tensor | None, activation: Activation
    ) -> Tensor:
        shape = MapShape.of(x)
        output = shape.empty(x.dtype)
        job = Pointwise(shape, activation, x, affine, addend, output)
        library.for_maps(x.dtype).call("pointwise", job)
        ctx.activation = activation
        ctx.has_addend = addend is not None
        # Only a ReLU of the sum needs the output to tell where it was active. Otherwise x tells.
        addend_is_activated = ctx.has_addend and activation == Activation.RELU
        ctx.save_for_backward(x, affine, output if addend_is_activated else None)
        return output

    @staticmethod
    @library.first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, output = ctx.saved_tensors
        shape = MapShape.of(x)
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
        library.for_maps(x.dtype).call("pointwise", job)
        addend_gradient = job.addend_gradient
        if ctx.has_addend and output is None:  # the addend went straight into the output
            addend_gradient = gradient
        return job.input_gradient, job.affine_gradient, addend_gradient, None
