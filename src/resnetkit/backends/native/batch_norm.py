"""BatchNorm's arithmetic on one value for each channel. The passes over the maps belong to the kernels beside it.

A convolution returns the sums of its output and of its squares. They give a shift and a scale, which the next kernel
applies as it reads. Autograd takes the gradient back along the same way, and that is BatchNorm's whole backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import BatchNorm


def affine_of(norm: nn.BatchNorm2d, maps: Tensor, sums: Tensor | None) -> Tensor:
    """(2, channels): the shift and scale with which norm(maps) = shift + scale * maps.

    In training, `sums` are those of `maps`, and the running statistics are updated as PyTorch updates them.
    """
    count, momentum = maps.numel() // maps.shape[1], 0.0
    if sums is not None:
        if count == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {maps.shape}"
            )
        assert norm.num_batches_tracked is not None
        batches = norm.num_batches_tracked.add_(1)
        momentum = 1 / int(batches) if norm.momentum is None else float(norm.momentum)
    settings = (norm.num_features, count, float(norm.eps), momentum)
    return _Affine.apply(
        sums, norm.weight, norm.bias, norm.running_mean, norm.running_var, settings, maps.dtype
    )


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sums: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        settings: tuple[int, int, float, float],
        dtype: torch.dtype,  # of the maps, whose library is loaded
    ) -> Tensor:
        affine = weight.new_empty(2, len(weight))
        library.load(dtype).call(
            "batch_norm", BatchNorm(*settings, sums, weight, bias, mean, variance, affine)
        )
        ctx.settings, ctx.dtype = settings, dtype
        ctx.save_for_backward(sums, weight, *((mean, variance) if sums is None else (None, None)))
        return affine

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sums, weight, mean, variance = ctx.saved_tensors
        results = (
            None if sums is None else torch.empty_like(sums),
            torch.empty_like(weight),
            torch.empty_like(weight),
        )
        settings: tuple[int, int, float, float] = ctx.settings
        job = BatchNorm(
            *settings, sums, weight, None, mean, variance, None, gradient.contiguous(), *results
        )
        library.load(ctx.dtype).call("batch_norm", job)
        return *results, None, None, None, None
