"""Convolution, forward and backward, with the parts of BatchNorm that fit into its passes.

    maps     (N, C, H, W), with the channels last in memory
    affine   (2, C): a shift and a scale for each channel, from the previous layer's BatchNorm
    sums     (2, C), in float64: of each channel's values and of their squares, for BatchNorm
    vector   `library.lanes()` channels, which one instruction works on

kernels/convolution.h explains how one kernel serves both passes.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import (
    Convolution,
    Filters,
    MapShape,
    Method,
    Output,
    Source,
    as_maps,
    gradient_source,
)

MIN_WINOGRAD_INPUTS = 8  # with fewer channels, the transforms cost more than they save
# With fewer channels on either side, or a shallower product, scaling to int16 costs what it saves.
MIN_INT16_WIDTH = 32
TILE_SIDES = {Method.WINOGRAD_3: 3, Method.WINOGRAD_4: 4, Method.WINOGRAD_5: 5}


class Geometry(NamedTuple):
    """How a square filter moves over the maps, and which method computes it."""

    side: int
    stride: int
    padding: int
    winograd: bool
    int16: bool = False  # whether its products are in 16-bit integers
    even: bool = False  # leave out an odd last row and column, which 2x2 pooling would drop

    @staticmethod
    def of(conv: nn.Conv2d, int16: bool = False) -> "Geometry":
        """Return the geometry of `conv`. With `int16`, it takes that precision where it gains."""
        side, stride, padding = conv.kernel_size[0], conv.stride[0], padding_of(conv)[0]
        has_transforms = side == 3 and (stride == 1 or (stride == 2 and padding == 1))
        winograd = has_transforms and conv.in_channels >= MIN_WINOGRAD_INPUTS
        depth = conv.in_channels if winograd else conv.in_channels * side * side
        gains_by_int16 = min(depth, conv.out_channels) >= MIN_INT16_WIDTH
        return Geometry(side, stride, padding, winograd, int16 and gains_by_int16)

    @staticmethod
    def before_pooling(conv: nn.Conv2d, int16: bool) -> "Geometry":
        """Return the geometry of a `PooledBlock`'s first layer, with that block's own padding."""
        return Geometry.of(conv, int16)._replace(padding=1, even=True)

    @property
    def has_input_gradient(self) -> bool:
        """Whether the kernels can compute it. They cannot for stems, whose inputs are images."""
        return self.winograd or self.side == 1

    def kernels(self, dtype: torch.dtype) -> library.KernelLibrary:
        """Return the library that computes this convolution on maps of `dtype`."""
        if self.int16 and dtype == torch.float32:
            return library.load("int16")
        return library.for_maps(dtype)

    def output_shape(self, inputs: MapShape, channels: int) -> MapShape:
        height = (inputs.height + 2 * self.padding - self.side) // self.stride + 1
        width = (inputs.width + 2 * self.padding - self.side) // self.stride + 1
        if self.even:
            height -= height % 2
            width -= width % 2
        if min(height, width) < 1:
            raise RuntimeError(
                f"Maps of {inputs.height} x {inputs.width} are too small for this layer."
            )
        return MapShape(inputs.images, height, width, channels)

    def forward_job(self, inputs: MapShape, output: MapShape, source: Source) -> Convolution:
        """Return the job of the forward pass, without its filters or its destination."""
        method = self._method(output, source)
        return Convolution(method, inputs, output, self.side, self.stride, self.padding, source)

    def backward_job(self, inputs: MapShape, output: MapShape, gradient: Source) -> Convolution:
        """Return the job that convolves the output's gradient into the input's.

        With 1x1 filters, the stride must be 1.
        """
        if self.winograd and self.stride == 2:
            method, padding = Method.STRIDED_TRANSPOSED, 0
        else:
            method, padding = self._method(inputs, gradient), self.side - 1 - self.padding
        return Convolution(
            method, output, inputs, self.side, stride=1, padding=padding, input=gradient
        )

    def _method(self, output: MapShape, source: Source) -> Method:
        if not self.winograd:
            return Method.DIRECT
        if self.stride == 2:
            return Method.STRIDED
        assert source.data is not None
        return _cheapest_tiles(output.height, output.width, source.data.dtype)


def padding_of(conv: nn.Conv2d) -> tuple[int, ...]:
    """Return the padding in pixels. Where "same" means more on one side, it has both amounts."""
    if not isinstance(conv.padding, str):
        return conv.padding
    total = conv.kernel_size[0] - 1 if conv.padding == "same" else 0
    return total // 2, total - total // 2


@functools.lru_cache(maxsize=1024)
def _cheapest_tiles(height: int, width: int, dtype: torch.dtype) -> Method:
    """Return the Winograd method whose tiles cover an output with the fewest multiplications."""

    def multiplications(method: Method) -> int:
        side = TILE_SIDES[method]
        return math.ceil(height / side) * math.ceil(width / side) * (side + 2) ** 2

    methods = list(TILE_SIDES)
    if dtype != torch.float32:
        # It magnifies rounding errors 17 times, too much for bf16. The others do so 5 or 6 times.
        methods.remove(Method.WINOGRAD_5)
    return min(methods, key=multiplications)


def check_maps(x: Tensor, channels: int) -> None:
    """Raise an error unless `x` is a batch of such maps. The kernels trust their shapes."""
    if x.ndim != 4 or x.shape[1] != channels or not x.is_cpu:
        raise RuntimeError(
            f"Expected maps of {channels} channels on the CPU, not {x.shape} on {x.device}."
        )


def subsampled(maps: Tensor, stride: int) -> Tensor:
    return maps if stride == 1 else maps[:, :, ::stride, ::stride]


def padded(tensor: Tensor, dimension: int) -> Tensor:
    """Return `tensor` with zeros appended to a dimension of channels, to fill whole vectors."""
    missing = -tensor.shape[dimension] % library.lanes()
    if not missing:
        return tensor
    later_dimensions = tensor.ndim - 1 - dimension  # F.pad lists the last dimension first
    return F.pad(tensor, (0, 0) * later_dimensions + (0, missing))


def _working_dtype() -> torch.dtype:
    mixed = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return torch.bfloat16 if mixed else torch.float32


class Convolved(NamedTuple):
    output: Tensor
    sums: Tensor | None
    # The input, subsampled by `shortcut_stride`. If a block's shortcut starts from this, its
    # gradient is added to the convolution's in the same pass over memory.
    shortcut: Tensor


def convolve(
    x: Tensor,
    conv: nn.Conv2d,
    geometry: Geometry,
    affine: Tensor | None = None,
    sums: bool = False,
    shortcut_stride: int = 1,
    keep_padding: bool = False,
    add_bias: bool = True,
) -> Convolved:
    """Compute conv(x), or with an `affine`, conv(ReLU(shift + scale * x)). Differentiable.

    Under autocast it works in bf16, as `conv` would. With `affine` the input's channels must fill
    whole vectors. With `sums` the output's must. With `keep_padding`, the output keeps the channels
    of zeros that fill its last vector. `sums` take no bias, so one must be left out by `add_bias`.
    """
    check_maps(x, conv.in_channels)
    inputs = as_maps(padded(x, 1) if geometry.has_input_gradient else x, _working_dtype())
    was_padded = inputs.shape != x.shape
    weight = padded(conv.weight, 0)
    bias = padded(conv.bias, 0) if add_bias and conv.bias is not None else None
    if geometry.has_input_gradient:
        weight = padded(weight, 1)

    output, output_sums, shortcut = _Convolve.apply(
        inputs, affine, weight, bias, geometry, sums, shortcut_stride
    )
    if output.shape[1] != conv.out_channels and not keep_padding:
        output = as_maps(output[:, : conv.out_channels])
    # In these cases the kernel cannot add the shortcut's gradient, so autograd does.
    if was_padded:
        shortcut = subsampled(x, shortcut_stride)
    elif affine is not None or not inputs.requires_grad:
        shortcut = subsampled(inputs, shortcut_stride)
    return Convolved(output, output_sums, shortcut)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        wants_sums: bool,
        shortcut_stride: int,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        input_shape = MapShape.of(x)
        output_shape = geometry.output_shape(input_shape, len(weight))
        y = output_shape.empty(x.dtype)
        sums = output_shape.empty_sums() if wants_sums else None
        job = geometry.forward_job(input_shape, output_shape, Source(x, affine))
        job = job._replace(filters=Filters.of(weight), output=Output(y, bias, sums=sums))
        geometry.kernels(x.dtype).call("convolve", job)

        ctx.geometry = geometry
        ctx.output_shape = output_shape
        ctx.shortcut_stride = shortcut_stride
        ctx.save_for_backward(x, affine, weight, y if wants_sums else None)
        ctx.set_materialize_grads(False)
        return y, sums, as_maps(subsampled(x, shortcut_stride))

    @staticmethod
    @library.first_order_only
    def backward(
        ctx: Any,
        y_gradient: Tensor | None,
        sums_gradient: Tensor | None,
        shortcut_gradient: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        x, affine, weight, y = ctx.saved_tensors
        wants_x, wants_affine, wants_weight, wants_bias = ctx.needs_input_grad[:4]
        if y_gradient is None:
            y_gradient = ctx.output_shape.empty(x.dtype).zero_()
        gradient = gradient_source(y_gradient, y, sums_gradient)
        weight_gradient = torch.empty_like(weight) if wants_weight else None
        backward = _Backward(ctx.output_shape, gradient, affine, weight, weight_gradient)

        x_gradient = affine_gradient = None
        if not (wants_x or wants_affine):
            backward.for_weight_alone(ctx.geometry, x)
        elif ctx.shortcut_stride == 1 or shortcut_gradient is None:
            x_gradient, affine_gradient = backward.for_input(ctx.geometry, x, shortcut_gradient)
        else:  # the kernel adds only a gradient of the input's own size
            x_gradient, affine_gradient = backward.for_input(ctx.geometry, x, None)
            subsampled(x_gradient, ctx.shortcut_stride).add_(shortcut_gradient)

        bias_gradient = None
        if wants_bias:  # a layer with a bias has no sums, so y's gradient is the whole of it
            assert gradient.data is not None and gradient.affine is None
            bias_gradient = gradient.data.sum((0, 2, 3), dtype=torch.float32)
        return x_gradient, affine_gradient, weight_gradient, bias_gradient, None, None, None


class _Backward(NamedTuple):
    """One backward pass. Either method also fills `weight_gradient`, unless that is None."""

    output_shape: MapShape
    output_gradient: Source
    affine: Tensor | None
    weight: Tensor
    weight_gradient: Tensor | None

    def for_weight_alone(self, geometry: Geometry, x: Tensor) -> None:
        if self.weight_gradient is None:
            return
        job = geometry.forward_job(MapShape.of(x), self.output_shape, Source(x, self.affine))
        job = job._replace(
            cotangent=self.output_gradient, filter_gradient=Filters.of(self.weight_gradient)
        )
        geometry.kernels(x.dtype).call("convolve", job)

    def for_input(
        self, geometry: Geometry, x: Tensor, shortcut_gradient: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradient of `x`, with `shortcut_gradient` added, and that of the affine."""
        if geometry.side == 1 and geometry.stride > 1:
            return self._for_strided_1x1(geometry, x, shortcut_gradient)
        input_shape = MapShape.of(x)
        x_gradient = input_shape.empty(x.dtype)
        if self.affine is None:
            addend = None if shortcut_gradient is None else as_maps(shortcut_gradient)
            output = Output(x_gradient, addend=addend)
        else:
            affine_gradient = input_shape.empty_sums()
            output = Output(x_gradient, gate=x, gate_affine=self.affine, sums=affine_gradient)

        job = geometry.backward_job(input_shape, self.output_shape, self.output_gradient)
        job = job._replace(filters=Filters.backward(self.weight), output=output)
        if self.weight_gradient is not None:
            job = job._replace(
                cotangent=Source(x, self.affine),
                filter_gradient=Filters.backward(self.weight_gradient),
            )
        geometry.kernels(x.dtype).call("convolve", job)
        return x_gradient, output.sums

    def _for_strided_1x1(
        self, geometry: Geometry, x: Tensor, shortcut_gradient: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Such a filter skips pixels, so work on those that it reads, at a stride of 1."""
        pixels_read = as_maps(subsampled(x, geometry.stride))
        gradient, affine_gradient = self.for_input(geometry._replace(stride=1), pixels_read, None)
        x_gradient = torch.zeros_like(x) if shortcut_gradient is None else shortcut_gradient.clone()
        subsampled(x_gradient, geometry.stride).add_(gradient)
        return x_gradient, affine_gradient
