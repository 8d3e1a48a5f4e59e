"""Convolution, forward and backward, with the parts of BatchNorm that fit into its passes over memory."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import (
    Convolution,
    Filters,
    Method,
    Output,
    Shape,
    Source,
    as_maps,
    gradient_source,
)

FEWEST_WINOGRAD_INPUTS = 8  # with fewer channels, the transforms cost more than they save
TILE_SIDES = {Method.WINOGRAD_3: 3, Method.WINOGRAD_4: 4, Method.WINOGRAD_5: 5}


class Geometry(NamedTuple):
    side: int
    stride: int
    padding: int
    winograd: bool
    even: bool = False  # leave out an odd last row and column, which 2x2 pooling would drop

    @staticmethod
    def of(conv: nn.Conv2d) -> "Geometry":
        side, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        suits = side == 3 and (stride == 1 or (stride, padding) == (2, 1))
        return Geometry(side, stride, padding, suits and conv.in_channels >= FEWEST_WINOGRAD_INPUTS)

    @property
    def has_input_gradient(self) -> bool:
        """The others are stems, whose inputs are images."""
        return self.winograd or self.side == 1

    def output_shape(self, inputs: Shape, channels: int) -> Shape:
        height, width = (
            (size + 2 * self.padding - self.side) // self.stride + 1 for size in inputs[1:3]
        )
        if self.even:
            height, width = height - height % 2, width - width % 2
        if min(height, width) < 1:
            raise RuntimeError(
                f"Maps of {inputs.height} x {inputs.width} are too small for this layer."
            )
        return Shape(inputs.images, height, width, channels)

    def method(self, output: Shape, source: Source) -> Method:
        if not self.winograd:
            return Method.DIRECT
        assert source.data is not None
        return (
            Method.STRIDED
            if self.stride == 2
            else _cheapest_tiles(output.height, output.width, source.data.dtype)
        )

    def forward(self, inputs: Shape, output: Shape, source: Source) -> Convolution:
        return Convolution(
            self.method(output, source),
            inputs,
            output,
            self.side,
            self.stride,
            self.padding,
            source,
        )

    def backward(self, inputs: Shape, output: Shape, gradient: Source) -> Convolution:
        """The convolution from the output's gradient to the input's. With 1x1 filters, the stride must be 1."""
        if self.winograd and self.stride == 2:
            return Convolution(Method.STRIDED_TRANSPOSED, output, inputs, self.side, 1, 0, gradient)
        return Convolution(
            self.method(inputs, gradient),
            output,
            inputs,
            self.side,
            1,
            self.side - 1 - self.padding,
            gradient,
        )


@functools.lru_cache(maxsize=1024)
def _cheapest_tiles(height: int, width: int, dtype: torch.dtype) -> Method:
    """The tiles that cover an output with the fewest multiplications."""

    def multiplications(method: Method) -> int:
        side = TILE_SIDES[method]
        return math.ceil(height / side) * math.ceil(width / side) * (side + 2) ** 2

    # F(5x5) magnifies rounding errors 17 times, which is too much for bf16. The others magnify them 5 or 6 times.
    allowed = (
        method for method in TILE_SIDES if dtype == torch.float32 or method != Method.WINOGRAD_5
    )
    return min(allowed, key=multiplications)


def check_maps(x: Tensor, channels: int) -> None:
    """The kernels trust the shapes that they are given."""
    if x.ndim != 4 or x.shape[1] != channels or not x.is_cpu:
        raise RuntimeError(
            f"Expected maps of {channels} channels on the CPU, not {x.shape} on {x.device}."
        )


def subsampled(maps: Tensor, stride: int) -> Tensor:
    return maps if stride == 1 else maps[:, :, ::stride, ::stride]


def padded(tensor: Tensor, dimension: int) -> Tensor:
    """With zeros at the end of a dimension of channels, so that it fills whole vectors."""
    missing = -tensor.shape[dimension] % library.lanes()
    return (
        F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dimension) + (0, missing)) if missing else tensor
    )


def _working_dtype() -> torch.dtype:
    mixed = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return torch.bfloat16 if mixed else torch.float32


class Convolved(NamedTuple):
    output: Tensor
    sums: Tensor | None  # (2, channels): of the output and of its square
    shortcut: Tensor  # the input at `shortcut_stride`. Its gradient joins the convolution's without a pass of its own.


def convolve(
    x: Tensor,
    conv: nn.Conv2d,
    geometry: Geometry,
    affine: Tensor | None = None,
    sums: bool = False,
    shortcut_stride: int = 1,
    keep_padding: bool = False,
) -> Convolved:
    """conv(x), or given an `affine` of (shift, scale), conv(ReLU(shift + scale * x)). Differentiable.

    Under autocast it works in bf16, as `conv` would. With `affine` or `sums`, the channels that they are for must fill
    whole vectors, and `sums` allows no bias. With `keep_padding`, zeros fill the output's last vector of channels.
    """
    check_maps(x, conv.in_channels)
    inputs = as_maps(padded(x, 1) if geometry.has_input_gradient else x, _working_dtype())
    x = inputs if inputs.shape == x.shape else x
    weight, bias = padded(conv.weight, 0), None if conv.bias is None else padded(conv.bias, 0)
    if geometry.has_input_gradient:
        weight = padded(weight, 1)
    output, moments, shortcut = _Convolve.apply(
        inputs, affine, weight, bias, geometry, sums, shortcut_stride
    )
    if output.shape[1] != conv.out_channels and not keep_padding:
        output = as_maps(output[:, : conv.out_channels])
    if inputs is not x or affine is not None or not x.requires_grad:
        shortcut = subsampled(x, shortcut_stride)
    return Convolved(output, moments, shortcut)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        sums: bool,
        shortcut_stride: int,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        shape = geometry.output_shape(Shape.of(x), len(weight))
        y, moments = shape.empty(x.dtype), shape.empty_sums() if sums else None
        job = geometry.forward(Shape.of(x), shape, Source(x, affine))
        job = job._replace(filters=Filters.of(weight), output=Output(y, bias, sums=moments))
        library.load(x.dtype).call("convolve", job)
        ctx.geometry, ctx.shape, ctx.shortcut_stride = geometry, shape, shortcut_stride
        ctx.save_for_backward(x, affine, weight, y if sums else None)
        ctx.set_materialize_grads(False)
        return y, moments, as_maps(subsampled(x, shortcut_stride))

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any,
        y_gradient: Tensor | None,
        sums_gradient: Tensor | None,
        shortcut_gradient: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        x, affine, weight, y = ctx.saved_tensors
        wants_x, wants_affine, wants_weight, wants_bias = ctx.needs_input_grad[:4]
        gradient = gradient_source(
            ctx.shape.empty(x.dtype).zero_() if y_gradient is None else y_gradient, y, sums_gradient
        )
        weight_gradient = torch.empty_like(weight) if wants_weight else None
        x_gradient = affine_gradient = None
        if wants_x or wants_affine:
            in_kernel = ctx.shortcut_stride == 1
            x_gradient, affine_gradient = _input_gradient(
                ctx.geometry,
                ctx.shape,
                gradient,
                x,
                affine,
                weight,
                weight_gradient,
                shortcut_gradient if in_kernel else None,
            )
            if shortcut_gradient is not None and not in_kernel:
                subsampled(x_gradient, ctx.shortcut_stride).add_(shortcut_gradient)
        elif weight_gradient is not None:
            job = ctx.geometry.forward(Shape.of(x), ctx.shape, Source(x, affine))
            library.load(x.dtype).call(
                "convolve",
                job._replace(partner=gradient, filter_gradient=Filters.of(weight_gradient)),
            )
        bias_gradient = _channel_sums(gradient) if wants_bias else None
        return x_gradient, affine_gradient, weight_gradient, bias_gradient, None, None, None


def _input_gradient(
    geometry: Geometry,
    shape: Shape,
    gradient: Source,
    x: Tensor,
    affine: Tensor | None,
    weight: Tensor,
    weight_gradient: Tensor | None,
    shortcut_gradient: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and `affine`. The same pass fills `weight_gradient`, if there is one."""
    if (
        geometry.side == 1 and geometry.stride > 1
    ):  # the filter skips pixels, whose gradient is zero
        read = as_maps(subsampled(x, geometry.stride))
        dense, affine_gradient = _input_gradient(
            geometry._replace(stride=1),
            shape,
            gradient,
            read,
            affine,
            weight,
            weight_gradient,
            None,
        )
        x_gradient = torch.zeros_like(x) if shortcut_gradient is None else shortcut_gradient.clone()
        subsampled(x_gradient, geometry.stride).add_(dense)
        return x_gradient, affine_gradient
    inputs = Shape.of(x)
    x_gradient = inputs.empty(x.dtype)
    if affine is None:
        output = Output(
            x_gradient, addend=None if shortcut_gradient is None else as_maps(shortcut_gradient)
        )
    else:
        output = Output(x_gradient, gate=x, gate_affine=affine, sums=inputs.empty_sums())
    job = geometry.backward(inputs, shape, gradient)._replace(
        filters=Filters.backward(weight), output=output
    )
    if weight_gradient is not None:
        job = job._replace(
            partner=Source(x, affine), filter_gradient=Filters.backward(weight_gradient)
        )
    library.load(x.dtype).call("convolve", job)
    return x_gradient, output.sums


def _channel_sums(gradient: Source) -> Tensor:
    """The bias's gradient. No layer with a bias asks for the sums of its output, so the source is plain."""
    assert gradient.data is not None and gradient.affine is None
    return gradient.data.sum((0, 2, 3), dtype=torch.float32)
