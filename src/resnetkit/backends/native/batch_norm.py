"""BatchNorm's arithmetic on one value for each channel. Other kernels pass over the maps.

A convolution returns the sums of its output and of its squares. They give a shift and a scale,
which the next kernel applies as it reads. Autograd takes the gradient back the same way, and that
is BatchNorm's whole backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn

from resnetkit.backends.native import library
from resnetkit.backends.native.jobs import BatchNorm, BatchNormSettings


def affine_of(
    norm: nn.BatchNorm2d, maps: Tensor, sums: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """Return (2, channels): the shift and the scale with which norm(maps) = shift + scale * maps.

    In training, `sums` are those of `maps`, and the running statistics are updated as PyTorch
    would. Without `sums`, the running statistics are used. With a convolution's `bias`, it is
    norm(maps + bias) that they give.
    """
    pixels = maps.numel() // maps.shape[1]
    if bias is not None:
        biased_sums = None if sums is None else _with_bias(sums, bias.double(), pixels)
        shift, scale = affine_of(norm, maps, biased_sums)
        return torch.stack([shift + scale * bias, scale])
    momentum = 0.0
    if sums is not None:
        if pixels == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {maps.shape}"
            )
        assert norm.num_batches_tracked is not None
        batches = norm.num_batches_tracked.add_(1)
        momentum = 1 / int(batches) if norm.momentum is None else float(norm.momentum)
    settings = BatchNormSettings(norm.num_features, pixels, float(norm.eps), momentum)
    return _Affine.apply(
        sums, norm.weight, norm.bias, norm.running_mean, norm.running_var, settings, maps.dtype
    )


def _with_bias(sums: Tensor, bias: Tensor, pixels: int) -> Tensor:
    """Return the sums of v + bias and of its square, from those of v."""
    total, squares = sums
    return torch.stack([total + pixels * bias, squares + 2 * bias * total + pixels * bias**2])


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sums: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        running_mean: Tensor,
        running_variance: Tensor,
        settings: BatchNormSettings,
        dtype: torch.dtype,  # of the maps, whose library is already loaded
    ) -> Tensor:
        affine = weight.new_empty(2, len(weight))
        job = BatchNorm(settings, sums, weight, bias, running_mean, running_variance, affine)
        library.for_maps(dtype).call("batch_norm", job)
        ctx.settings = settings
        ctx.dtype = dtype
        if sums is None:
            ctx.save_for_backward(None, weight, running_mean, running_variance)
        else:
            ctx.save_for_backward(sums, weight, None, None)
        return affine

    @staticmethod
    @library.first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sums, weight, running_mean, running_variance = ctx.saved_tensors
        job = BatchNorm(
            ctx.settings,
            sums,
            weight,
            bias=None,
            running_mean=running_mean,
            running_variance=running_variance,
            affine_gradient=gradient.contiguous(),
            sums_gradient=None if sums is None else torch.empty_like(sums),
            weight_gradient=torch.empty_like(weight),
            bias_gradient=torch.empty_like(weight),
        )
        library.for_maps(ctx.dtype).call("batch_norm", job)
        return job.sums_gradient, job.weight_gradient, job.bias_gradient, None, None, None, None
