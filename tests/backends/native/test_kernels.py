"""Outputs and gradients of this processor's kernels, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from native_helpers import (
    CONVOLUTIONS,
    PARTS,
    assert_close,
    check_convolution,
    check_fused_convolution,
    check_part,
)
from torch import nn

from resnetkit.backends.native import jobs, library
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.backends.native.inference import PackedConv
from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate
from resnetkit.backends.native.pooling import max_pool
from resnetkit.runtime import cpu_features

# On a processor without bf16, its arithmetic is emulated.
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
needs_int16 = pytest.mark.skipif("avx2" not in cpu_features(), reason="int16 is for x86")
every_precision = pytest.mark.parametrize(
    "precision", ["fp32", "bf16", pytest.param("int16", marks=needs_int16)]
)


@every_precision
@pytest.mark.parametrize("seed", range(8 * len(CONVOLUTIONS)))
def test_a_convolution_of_any_shape(seed, precision):
    torch.set_num_threads(1 + seed % 3)
    check_convolution(seed, precision)


@every_precision
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((9, 16, 32, 16, 19, 3, 1), id="many blocks of a narrow layer"),
        pytest.param((1, 32, 16, 1, 1, 3, 1), id="one pixel"),
        pytest.param((7, 32, 48, 21, 18, 3, 2), id="strided"),
        pytest.param((70, 272, 160, 4, 7, 3, 1), id="several blocks of a wide layer"),
        pytest.param((4, 528, 272, 11, 10, 1, 1), id="a wide 1x1 layer"),
        pytest.param((3, 48, 80, 21, 14, 1, 2), id="a strided 1x1 layer"),
    ],
)
def test_a_convolution_between_two_batch_norms(shape, threads, precision):
    torch.set_num_threads(threads)
    check_fused_convolution(0, *shape, precision)


@every_precision
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("seed", range(2 * len(PARTS)))
def test_a_block_or_a_stem(seed, frozen, precision):
    torch.set_num_threads(1 + seed % 3)
    check_part(seed, frozen, precision=precision)


@pytest.mark.parametrize("name", ["cifar-resnet20", "resnet50", "fast-64-128-256"])
def test_a_block_whose_width_does_not_fill_whole_vectors(name):
    check_part([part for part, _ in PARTS].index(name), width=21)


def test_gelu_is_exact_to_rounding_over_its_whole_range():
    extremes = torch.tensor([-1e30, 1e30, 0, -1e-30])
    x = torch.cat([torch.linspace(-12, 12, 4092), extremes]).view(4, 16, 8, 8)
    exact_x = x.double().requires_grad_()
    ours = activate(x.requires_grad_(), torch.tensor([[0.0], [1.0]]).repeat(1, 16), Activation.GELU)
    exact = F.gelu(exact_x)
    (ours.sum() + exact.sum()).backward()
    torch.testing.assert_close(ours.double(), exact, rtol=3e-7, atol=1e-6)
    torch.testing.assert_close(x.grad.double(), exact_x.grad, rtol=0, atol=1e-6)


@both_types
@pytest.mark.parametrize("side", [2, 3])
def test_pooling_gives_a_tie_to_the_same_pixel_as_pytorch(side, dtype):
    x = torch.randint(2, (2, 16, 7, 10)).to(dtype).requires_grad_()
    ours, theirs = max_pool(x, side)[0], F.max_pool2d(x, side, 2, (side - 1) // 2)
    weights = torch.randint_like(theirs, -20, 20)  # whose sums are exact in bf16
    assert torch.equal(ours, theirs)
    assert_close(*torch.autograd.grad(ours, x, weights), *torch.autograd.grad(theirs, x, weights))


def test_bf16_results_are_rounded_as_pytorch_rounds_them():
    x, addend = torch.randn(2, 3, 32, 5, 7).bfloat16()
    affine = torch.stack([torch.zeros(32), 2.0 ** torch.randint(-9, 9, (32,))])
    expected = (x.float() * affine[1, :, None, None] + addend).bfloat16()
    assert torch.equal(activate(x, affine, Activation.IDENTITY, addend), expected)


@both_types
@pytest.mark.parametrize("activation", list(Activation))
def test_a_nan_is_passed_on_so_that_divergence_shows(activation, dtype):
    x = torch.ones(1, 16, 4, 4, dtype=dtype)
    x[0, 5, 1, 1] = torch.nan
    output = activate(max_pool(x, 2)[0], torch.ones(2, 16), activation)
    assert output.isnan().nonzero().tolist() == [[0, 5, 0, 0]]


def in_int16(conv, x):
    assert Geometry.of(conv, int16=True).int16
    return PackedConv(conv, "int16")(x)


@needs_int16
@pytest.mark.parametrize("depth", [64, 8192])
@pytest.mark.parametrize("lit", ["all", "one"])
def test_int16_does_not_overflow_where_the_maps_equal_the_filters(depth, lit):
    """All channels alike give the largest sum, and one channel alone the largest element."""
    values = torch.ones(depth) if lit == "all" else torch.eye(depth)[5]
    conv = nn.Conv2d(depth, 64, 1, bias=False)
    conv.weight.data[:] = -values[:, None, None]
    x = values.view(1, depth, 1, 1).repeat(1, 1, 3, 3)
    assert_close(in_int16(conv, x), conv(x).double(), tolerance=3e-3)


@needs_int16
@pytest.mark.parametrize("side", [1, 3])
def test_int16_is_as_exact_for_faint_images_and_filters_as_for_strong_ones_beside_them(side):
    conv = nn.Conv2d(64, 64, side, padding=side // 2, bias=False)
    filter_sizes = torch.logspace(-6, 6, 64).view(64, 1, 1)
    image_sizes = torch.logspace(-9, 9, 5).view(5, 1, 1, 1)
    conv.weight.data *= filter_sizes[..., None]
    x = torch.randn(5, 64, 8, 8) * image_sizes
    sizes = image_sizes * filter_sizes
    assert_close(in_int16(conv, x) / sizes, conv(x).double() / sizes, tolerance=2e-3)
    assert torch.equal(in_int16(conv, x[2:3]), in_int16(conv, x)[2:3])
    assert not in_int16(conv, 0 * x).any()


@needs_int16
@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_int16_gives_no_finite_answer_for_what_it_cannot_hold(side, value):
    conv = nn.Conv2d(64, 64, side, padding=side // 2, bias=False)
    x = torch.randn(2, 64, 8, 8)
    x[1, 7, 3, 3] = value
    y = convolve(x, conv, Geometry.of(conv, int16=True)).output
    y.backward(torch.ones_like(y))
    assert y[0].isfinite().all()
    assert not y[1, :, 3, 3].isfinite().any()
    assert not conv.weight.grad[:, 7].isfinite().any()


def test_running_out_of_memory_is_an_error_and_no_crash():
    """The job's filters would pack into petabytes, so nothing is read or written."""
    maps = torch.zeros(1, 16, 1, 1)
    shape = jobs.MapShape(1, 1, 1, 2**24)
    job = jobs.Convolution(jobs.Method.DIRECT, shape, shape, 1, 1, 0, jobs.Source(maps))
    with pytest.raises(MemoryError):
        library.load("fp32").call("convolve", job._replace(output=jobs.Output(maps)))
