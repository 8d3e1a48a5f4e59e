"""Comparisons of the native kernels with PyTorch in float64, on shapes drawn from a seed."""

import copy
import itertools
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from resnetkit.backends.eager import folded
from resnetkit.backends.native import inference, library, training
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.config import architectures
from resnetkit.models.blocks import BLOCKS
from resnetkit.models.layers import BlockConfig
from resnetkit.models.stems import STEMS
from resnetkit.runtime.device import DTYPES

TOLERANCE = 5e-5  # of the largest error, as a fraction of the largest value
TOLERANCES = {"fp32": TOLERANCE, "int16": 1e-2, "bf16": 5e-2}
# In 16 bits some ReLUs switch, so a block's gradient is compared by its length, not by each value.
LENGTH_TOLERANCES = {"int16": 0.1, "bf16": 0.3}
# Inputs are drawn until no value is this near the kink of a ReLU or a maximum, so that rounding
# cannot cross one.
MARGIN = 2e-5


class ConvKind(NamedTuple):
    side: int
    stride: int
    padding: int
    inputs: int | None = None  # channels; None stands for any number


CONVOLUTIONS = [
    ConvKind(3, stride=1, padding=1),
    ConvKind(3, stride=1, padding=0),
    ConvKind(3, stride=2, padding=1),
    ConvKind(1, stride=1, padding=0),
    ConvKind(1, stride=2, padding=0),
    ConvKind(7, stride=2, padding=3, inputs=3),
    ConvKind(3, stride=1, padding=1, inputs=3),
    ConvKind(2, stride=1, padding=0, inputs=3),
]
STEM = None
# An architecture, with the stride of one of its blocks, or STEM.
PARTS = [
    ("cifar-resnet20", 1),
    ("cifar-resnet20", 2),
    ("cifar-resnet20", STEM),
    ("cifar-plain20", 2),
    ("resnet18", 2),
    ("resnet18", STEM),
    ("resnet50", 2),
    ("resnet50-v1.5", 2),
    ("resnet34-c", 1),
    ("preact18", 2),
    ("fast-64-128-256", 2),
    ("vgg16", 1),
    ("cifar-highway20", 1),
]


def assert_close(ours, exact, what="", tolerance=TOLERANCE):
    assert (ours is None) == (exact is None), what
    if exact is None:
        return
    assert ours.shape == exact.shape, what
    error = (ours.double() - exact).abs().max().item()
    scale = max(exact.abs().max().item(), 1e-2)
    assert error <= tolerance * scale, f"{what} is out by {error:.1e}"


def check_convolution(seed, precision="fp32"):
    """Check a convolution of any width with a bias, in training and packed."""
    draw = _seeded(seed)
    side, stride, padding, inputs = CONVOLUTIONS[seed % len(CONVOLUTIONS)]
    conv = nn.Conv2d(inputs or draw.randint(8, 80), draw.randint(1, 80), side, stride, padding)
    conv.to(memory_format=draw.choice([torch.channels_last, torch.contiguous_format]))
    images, height, width = draw.randint(1, 5), draw.randint(side, 23), draw.randint(side, 23)
    x = torch.randn(images, conv.in_channels, height, width)
    x.requires_grad_(inputs is None and draw.random() < 0.7)
    exact_conv = copy.deepcopy(conv).double()
    exact_x = _in_float64(x)

    with _autocast(precision):
        ours = convolve(x, conv, Geometry.of(conv, precision == "int16")).output
    packed = inference.PackedConv(conv, precision)(x.detach(), relu=True)
    exact = exact_conv(exact_x)
    assert ours.dtype == packed.dtype == DTYPES[precision]
    assert_close(ours, exact, "the output", TOLERANCES[precision])
    assert_close(packed, exact.relu(), "the packed layer's output", TOLERANCES[precision])
    _backward([ours], [exact])
    _assert_gradients_close([x, *conv.parameters()], [exact_x, *exact_conv.parameters()], precision)


def check_fused_convolution(
    seed, images, inputs, outputs, height, width, side, stride, precision="fp32"
):
    """Check a convolution that applies a BatchNorm and ReLU first, and returns its sums."""
    _seeded(seed)
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    conv.to(memory_format=torch.channels_last)
    shifts = torch.randn(inputs)
    scales = (torch.rand(inputs) + 0.5) * torch.randn(inputs).sign()
    affine = torch.stack([shifts, scales])
    # x is worked back from the ReLU's input, which is kept clear of 0.
    relu_input = torch.randn(images, inputs, height, width)
    relu_input += 0.01 * relu_input.sign()
    x = ((relu_input - shifts[:, None, None]) / scales[:, None, None]).to(DTYPES[precision])
    leaves = [x.requires_grad_(), affine.requires_grad_(), conv.weight]

    exact_leaves = [_in_float64(leaf) for leaf in leaves]
    exact_x, exact_affine, exact_weight = exact_leaves
    shift, scale = exact_affine[..., None, None]
    exact = F.conv2d((shift + scale * exact_x).relu(), exact_weight, None, stride, side // 2)
    exact_sums = torch.stack([exact.sum((0, 2, 3)), exact.square().sum((0, 2, 3))])

    with _autocast(precision):
        ours, sums, _ = convolve(
            x, conv, Geometry.of(conv, precision == "int16"), affine, sums=True
        )
    assert_close(ours, exact, "the output", TOLERANCES[precision])
    assert_close(sums, exact_sums, "the sums", TOLERANCES[precision])
    _backward([ours, sums], [exact, exact_sums])
    _assert_gradients_close(leaves, exact_leaves, precision)


def check_part(seed, frozen=False, width=None, precision="fp32"):
    """Check a block or a stem, in training and folded."""
    for attempt in itertools.count():
        part, x = _draw_part(seed, attempt, frozen, width)
        exact_part = copy.deepcopy(part).double()
        exact_x = _in_float64(x)
        with _Kinks() as kinks:
            exact = exact_part(exact_x)
        if kinks.nearest > MARGIN:
            break

    native = training.for_training(part, precision == "int16")
    assert native is not part
    with _autocast(precision):
        ours = native(x)
    assert_close(ours, exact, "the output", TOLERANCES[precision])
    _backward([ours], [exact])
    leaves = [x, *part.parameters()]
    exact_leaves = [exact_x, *exact_part.parameters()]
    if precision == "fp32":
        _assert_gradients_close(leaves, exact_leaves, precision)
    else:
        gradient, exact_gradient = _whole_gradient(leaves), _whole_gradient(exact_leaves)
        assert (gradient - exact_gradient).norm() < LENGTH_TOLERANCES[
            precision
        ] * exact_gradient.norm()
    for name, buffer in part.named_buffers():
        assert_close(buffer, exact_part.get_buffer(name), name, TOLERANCES[precision])

    with torch.no_grad():
        packed = inference.for_inference(folded(part), precision).to(DTYPES[precision])
        exact = exact_part.eval()(exact_x)
        assert_close(
            packed(x.to(DTYPES[precision])), exact, "the folded output", TOLERANCES[precision]
        )


def _draw_part(seed, attempt, frozen, width):
    """Return a block or a stem with random BatchNorms, and an input for it."""
    draw = _seeded(seed + 1000 * attempt)
    name, stride = PARTS[seed % len(PARTS)]
    spec = architectures.parse(name)
    width = width or library.lanes() * draw.randint(2, 3)
    if stride is STEM:
        inputs = 3
        part = STEMS[spec.stem](width)
    else:
        widens = stride > 1 and width >= 16
        inputs = width - 8 if widens else width
        part = BLOCKS[spec.unit](BlockConfig(spec, inputs, width, stride, first=False))

    # A pooled layer is folded only if its scales are all positive, so it is tried both ways.
    negative_scales = seed % 2 == 1 or spec.unit != "pooled"
    for norm in part.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.uniform_(0.5, 1.5)
            norm.running_var.uniform_(0.5, 1.5)
            norm.bias.data.normal_(std=0.5)
            norm.running_mean.normal_(std=0.5)
            if negative_scales:
                norm.weight.data[::3] *= -1
            norm.train(not frozen)
            norm.momentum = draw.choice([0.1, None])
    x = torch.randn(draw.randint(2, 3), inputs, draw.randint(4, 11), draw.randint(4, 11))
    return part.to(memory_format=torch.channels_last), x.requires_grad_(stride is not STEM)


def _seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def _autocast(precision):
    return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")


def _in_float64(leaf):
    return leaf.detach().double().requires_grad_(leaf.requires_grad)


def _backward(outputs, exact_outputs):
    """Send the same random gradients back from both sets of outputs."""
    gradients = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, gradients)
    torch.autograd.backward(exact_outputs, [gradient.double() for gradient in gradients])


def _assert_gradients_close(leaves, exact_leaves, precision):
    for number, (leaf, exact) in enumerate(zip(leaves, exact_leaves, strict=True)):
        assert_close(leaf.grad, exact.grad, f"gradient {number}", TOLERANCES[precision])


def _whole_gradient(leaves):
    return torch.cat([leaf.grad.flatten() for leaf in leaves if leaf.grad is not None])


class _Kinks(TorchFunctionMode):
    """Finds how near a forward pass comes to a point where its gradient jumps."""

    nearest = float("inf")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("relu", "relu_"):
            self.nearest = min(self.nearest, args[0].abs().min().item())
        if func.__name__ == "max_pool2d":
            maps, side = args[:2]
            padded = F.pad(maps, [(side - 1) // 2] * 4, value=-1e9)
            windows = padded.unfold(2, side, 2).unfold(3, side, 2)
            best, second = windows.flatten(-2).topk(2).values.unbind(-1)
            self.nearest = min(self.nearest, (best - second).min().item())
        return func(*args, **(kwargs or {}))
