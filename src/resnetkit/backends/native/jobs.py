"""The kernels' arguments. Each class mirrors the C++ struct of its name, which explains it.

Every field there is a pointer, a 64-bit integer or a double, so a job crosses over as a flat array
of words. The order of the fields must match.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")


class Method(IntEnum):
    DIRECT = 0
    WINOGRAD_3 = 1  # with tiles of 3x3 outputs
    WINOGRAD_4 = 2
    WINOGRAD_5 = 3
    STRIDED = 4  # Winograd at a stride of 2
    STRIDED_TRANSPOSED = 5  # its backward pass


class Activation(IntEnum):
    IDENTITY = 1
    RELU = 2
    GELU = 3


class MapShape(NamedTuple):
    """The sizes of a batch of maps, in the order that they have in memory. It is Shape in C++."""

    images: int
    height: int
    width: int
    channels: int

    @staticmethod
    def of(maps: Tensor) -> "MapShape":
        images, channels, height, width = maps.shape
        return MapShape(images, height, width, channels)

    def empty(self, dtype: torch.dtype) -> Tensor:
        """Return uninitialised maps (N, C, H, W) of this shape, with the channels last."""
        images, height, width, channels = self
        strides = (height * width * channels, 1, width * channels, channels)
        return torch.empty_strided(
            (images, channels, height, width), strides, dtype=dtype, device=CPU
        )

    def empty_sums(self) -> Tensor:
        return torch.empty(2, self.channels, dtype=torch.float64, device=CPU)


class Source(NamedTuple):
    data: Tensor | None = None
    affine: Tensor | None = None
    forward_output: Tensor | None = None


class Filters(NamedTuple):
    data: Tensor | None = None
    outputs: int = 0
    inputs: int = 0
    side: int = 0
    strides: tuple[int, ...] = (0, 0, 0, 0)
    rotated: bool = False

    @staticmethod
    def of(weight: Tensor) -> "Filters":
        outputs, inputs, side, _ = weight.shape
        return Filters(weight, outputs, inputs, side, weight.stride())

    @staticmethod
    def backward(weight: Tensor) -> "Filters":
        """Return the filters that take a convolution's output gradient to its input gradient."""
        return Filters.of(weight.transpose(0, 1))._replace(rotated=True)


class Packing(NamedTuple):
    filters: Filters
    packed: Tensor
    for_winograd: bool


class Output(NamedTuple):
    data: Tensor | None = None
    bias: Tensor | None = None
    addend: Tensor | None = None
    relu: bool = False
    gate: Tensor | None = None
    gate_affine: Tensor | None = None
    sums: Tensor | None = None


class Convolution(NamedTuple):
    method: Method
    input_shape: MapShape
    output_shape: MapShape
    side: int
    stride: int
    padding: int
    input: Source
    filters: Filters = Filters()
    packed: Tensor | None = None
    output: Output = Output()
    cotangent: Source = Source()
    filter_gradient: Filters = Filters()


class BatchNormSettings(NamedTuple):
    """The first four fields of C++'s BatchNorm."""

    channels: int
    pixels: int  # `count` in C++
    eps: float
    momentum: float


class BatchNorm(NamedTuple):
    settings: BatchNormSettings
    sums: Tensor | None
    weight: Tensor
    bias: Tensor | None
    running_mean: Tensor | None
    running_variance: Tensor | None
    affine: Tensor | None = None
    affine_gradient: Tensor | None = None
    sums_gradient: Tensor | None = None
    weight_gradient: Tensor | None = None
    bias_gradient: Tensor | None = None


class Pointwise(NamedTuple):
    shape: MapShape
    activation: Activation
    input: Tensor
    affine: Tensor
    addend: Tensor | None = None
    output: Tensor | None = None
    output_gradient: Tensor | None = None
    input_gradient: Tensor | None = None
    addend_gradient: Tensor | None = None
    affine_gradient: Tensor | None = None


class Pooling(NamedTuple):
    input_shape: MapShape
    output_shape: MapShape
    side: int
    input: Tensor | None = None
    scale: Tensor | None = None
    output: Tensor | None = None
    argmax: Tensor | None = None
    sums: Tensor | None = None
    output_gradient: Source = Source()
    input_gradient: Tensor | None = None


def words(job: tuple[Any, ...], address_of: Callable[[Tensor], int] = Tensor.data_ptr) -> list[int]:
    """Return the job as C++ lays it out, in 64-bit words. None is a null pointer."""
    result: list[int] = []
    for field in job:
        if field is None:
            result.append(0)
        elif isinstance(field, int):
            result.append(field)
        elif isinstance(field, tuple):
            result += words(field, address_of)
        elif isinstance(field, float):
            result += struct.unpack("q", struct.pack("d", field))
        else:
            result.append(address_of(field))
    return result


def as_maps(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor` with its channels last, as the kernels read it. Copies only if it must.

    By default bf16 stays as it is, and any other type becomes fp32.
    """
    if dtype is None:
        dtype = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32
    return tensor.to(dtype).contiguous(memory_format=torch.channels_last)


def gradient_source(
    gradient: Tensor, values: Tensor | None, sums_gradient: Tensor | None
) -> Source:
    """Return the whole gradient of `values`, which a kernel returned together with their sums.

    The sums are sum(v) and sum(v^2) for each channel. So besides `gradient`, which has the type of
    `values`, each v receives sums_gradient[0] + 2 v sums_gradient[1].
    """
    if sums_gradient is None:
        return Source(as_maps(gradient))
    return Source(as_maps(gradient), sums_gradient.float().contiguous(), values)
