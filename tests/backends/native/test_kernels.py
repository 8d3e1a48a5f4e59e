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

from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate
from resnetkit.backends.native.pooling import max_pool

# On a processor without bf16, its arithmetic is emulated.
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@both_types
@pytest.mark.parametrize("seed", range(8 * len(CONVOLUTIONS)))
def test_a_convolution_of_any_shape(seed, dtype):
    torch.set_num_threads(1 + seed % 3)
    check_convolution(seed, dtype)


@both_types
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
def test_a_convolution_between_two_batch_norms(shape, threads, dtype):
    torch.set_num_threads(threads)
    check_fused_convolution(0, *shape, dtype)


@both_types
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("seed", range(2 * len(PARTS)))
def test_a_block_or_a_stem(seed, frozen, dtype):
    torch.set_num_threads(1 + seed % 3)
    check_part(seed, frozen, dtype=dtype)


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
