"""BatchNorm on channels whose mean is far larger than their deviation, against PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from resnetkit.backends.native.batch_norm import affine_of
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate
from resnetkit.backends.native.pooling import max_pool

CHANNELS = 48


def offset_maps(mean):
    """Return maps of deviation 1 in which only two channels, so only some vectors, have `mean`."""
    maps = torch.randn(8, CHANNELS, 20, 20)
    maps[:, 3] += mean
    maps[:, 40] -= mean
    return maps.contiguous(memory_format=torch.channels_last)


def copying_convolution(side, stride):
    conv = nn.Conv2d(CHANNELS, CHANNELS, side, stride, side // 2, bias=False)
    nn.init.dirac_(conv.weight)

    def with_sums(maps):
        return convolve(maps, conv, Geometry.of(conv), sums=True)[:2]

    return with_sums


KERNELS_WITH_SUMS = {
    "direct": copying_convolution(1, 1),
    "winograd": copying_convolution(3, 1),
    "strided": copying_convolution(3, 2),
    "pooling": lambda maps: max_pool(maps, 2, sums=True),
}


@pytest.mark.parametrize("mean", [30, 1000, 10_000])
@pytest.mark.parametrize("kernel", KERNELS_WITH_SUMS)
def test_the_output_and_the_variance_are_as_exact_as_pytorchs(kernel, mean):
    torch.set_num_threads(2)
    maps, sums = KERNELS_WITH_SUMS[kernel](offset_maps(mean))
    our_norm = nn.BatchNorm2d(CHANNELS, momentum=1)
    their_norm, exact_norm = copy.deepcopy(our_norm), copy.deepcopy(our_norm).double()
    ours = activate(maps, affine_of(our_norm, maps, sums), Activation.IDENTITY)
    theirs, exact = their_norm(maps), exact_norm(maps.double())
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    torch.testing.assert_close(
        our_norm.running_var.double(), exact_norm.running_var, rtol=1e-5, atol=0
    )


def test_the_gradient_is_as_exact_as_pytorchs():
    inputs = offset_maps(1000).requires_grad_()
    maps, sums = KERNELS_WITH_SUMS["direct"](inputs)
    ours = activate(maps, affine_of(nn.BatchNorm2d(CHANNELS), maps, sums), Activation.IDENTITY)
    theirs = F.batch_norm(inputs, None, None, training=True)
    exact = F.batch_norm(inputs.double(), None, None, training=True)
    weights = torch.randn_like(ours)
    our_gradient, their_gradient, exact_gradient = (
        torch.autograd.grad((output * weights).sum(), inputs)[0] for output in (ours, theirs, exact)
    )
    our_error = (our_gradient - exact_gradient).abs().max()
    their_error = (their_gradient - exact_gradient).abs().max()
    assert our_error <= 2 * their_error


def test_in_bf16_the_variance_is_that_of_the_rounded_maps():
    with torch.autocast("cpu", torch.bfloat16):
        maps, sums = KERNELS_WITH_SUMS["winograd"](offset_maps(1000))
    norm = nn.BatchNorm2d(CHANNELS, momentum=1)
    affine_of(norm, maps, sums)
    torch.testing.assert_close(norm.running_var, maps.float().var((0, 2, 3)), rtol=1e-2, atol=0)
