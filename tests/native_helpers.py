"""Comparisons of the native kernels with PyTorch in float64, on shapes drawn from a seed."""

import copy
import itertools
import random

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

TOLERANCE = 5e-5  # of the largest error, as a share of the largest value
TOLERANCES = {torch.float32: TOLERANCE, torch.bfloat16: 5e-2}
BF16_LENGTH_TOLERANCE = (
    0.3  # of a block's gradient: in bf16 some ReLUs switch, so single values can be far out
)
MARGIN = 2e-5  # between a value and the kink of a ReLU or a maximum, which rounding must not be able to cross

# Filter side, stride, padding and input channels. None stands for any number.
CONVOLUTIONS = [(3, 1, 1, None), (3, 1, 0, None), (3, 2, 1, None), (1, 1, 0, None), (1, 2, 0, None)]
CONVOLUTIONS += [(7, 2, 3, 3), (3, 1, 1, 3), (2, 1, 0, 3)]
# An architecture, and the stride of one of its blocks. None stands for its stem.
PARTS = [
    ("cifar-resnet20", 1),
    ("cifar-resnet20", 2),
    ("cifar-resnet20", None),
    ("cifar-plain20", 2),
]
PARTS += [
    ("resnet18", 2),
    ("resnet18", None),
    ("resnet50", 2),
    ("resnet50-v1.5", 2),
    ("resnet34-c", 1),
]
PARTS += [("preact18", 2), ("fast-64-128-256", 2), ("vgg16", 1), ("cifar-highway20", 1)]


def assert_close(ours, exact, what="", tolerance=TOLERANCE):
    assert (ours is None) == (exact is None), what
    if exact is not None:
        assert ours.shape == exact.shape, what
        error = (ours.double() - exact).abs().max().item()
        assert error <= tolerance * max(exact.abs().max().item(), 1e-2), (
            f"{what} is out by {error:.1e}"
        )


def check_convolution(seed, dtype=torch.float32):
    """Any width, with a bias."""
    draw = _seeded(seed)
    side, stride, padding, inputs = CONVOLUTIONS[seed % len(CONVOLUTIONS)]
    conv = nn.Conv2d(inputs or draw.randint(8, 80), draw.randint(1, 80), side, stride, padding)
    conv.to(memory_format=draw.choice([torch.channels_last, torch.contiguous_format]))
    x = torch.randn(
        draw.randint(1, 5), conv.in_channels, draw.randint(side, 23), draw.randint(side, 23)
    )
    x.requires_grad_(inputs is None and draw.random() < 0.7)
    exact_conv, exact_x = (
        copy.deepcopy(conv).double(),
        x.detach().double().requires_grad_(x.requires_grad),
    )
    with _autocast(dtype):
        ours = convolve(x, conv, Geometry.of(conv)).output
    exact, packed = exact_conv(exact_x), inference.PackedConv(conv, dtype)(x.detach(), relu=True)
    assert ours.dtype == packed.dtype == dtype
    assert_close(ours, exact, "the output", TOLERANCES[dtype])
    assert_close(packed, exact.relu(), "the packed layer's output", TOLERANCES[dtype])
    for pair in _gradients(
        [ours], [x, *conv.parameters()], [exact], [exact_x, *exact_conv.parameters()]
    ):
        assert_close(*pair, TOLERANCES[dtype])


def check_fused_convolution(
    seed, images, inputs, outputs, height, width, side, stride, dtype=torch.float32
):
    """With the previous layer's BatchNorm and ReLU before it, and the sums for its own BatchNorm after it."""
    _seeded(seed)
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False).to(
        memory_format=torch.channels_last
    )
    affine = torch.stack(
        [torch.randn(inputs), (torch.rand(inputs) + 0.5) * torch.randn(inputs).sign()]
    )
    shift, scale = affine[..., None, None]
    activated = torch.randn(images, inputs, height, width)
    x = ((activated + 0.01 * activated.sign() - shift) / scale).to(dtype)
    leaves = [x.requires_grad_(), affine.requires_grad_(), conv.weight]
    exact_x, exact_affine, exact_weight = exact_leaves = [
        leaf.detach().double().requires_grad_() for leaf in leaves
    ]
    shift, scale = exact_affine[..., None, None]
    exact = F.conv2d((shift + scale * exact_x).relu(), exact_weight, None, stride, side // 2)
    exact_sums = torch.stack([exact.sum((0, 2, 3)), exact.square().sum((0, 2, 3))])
    with _autocast(dtype):
        ours, sums, _ = convolve(x, conv, Geometry.of(conv), affine, sums=True)
    assert_close(ours, exact, "the output", TOLERANCES[dtype])
    assert_close(sums, exact_sums, "the sums", TOLERANCES[dtype])
    for pair in _gradients([ours, sums], leaves, [exact, exact_sums], exact_leaves):
        assert_close(*pair, TOLERANCES[dtype])


def check_part(seed, frozen=False, width=None, dtype=torch.float32):
    """A block or a stem, in training and folded."""
    for attempt in itertools.count():
        part, x = _draw_part(seed, attempt, frozen, width)
        exact_part, exact_x = (
            copy.deepcopy(part).double(),
            x.detach().double().requires_grad_(x.requires_grad),
        )
        with _Kinks() as kinks:
            exact = exact_part(exact_x)
        if kinks.nearest > MARGIN:
            break
    native = training.for_training(part)
    assert native is not part
    with _autocast(dtype):
        ours = native(x)
    assert_close(ours, exact, "the output", TOLERANCES[dtype])
    pairs = _gradients(
        [ours], [x, *part.parameters()], [exact], [exact_x, *exact_part.parameters()]
    )
    if dtype == torch.float32:
        for pair in pairs:
            assert_close(*pair)
    else:
        own, true = (
            torch.cat([pair[side].flatten() for pair in pairs if pair[1] is not None])
            for side in (0, 1)
        )
        assert (own - true).norm() < BF16_LENGTH_TOLERANCE * true.norm()
    for (name, buffer), exact_buffer in zip(
        part.named_buffers(), exact_part.buffers(), strict=True
    ):
        assert_close(buffer, exact_buffer, name, TOLERANCES[dtype])
    with torch.no_grad():
        packed = inference.for_inference(folded(part), dtype).to(dtype)
        assert_close(
            packed(x.to(dtype)), exact_part.eval()(exact_x), "the folded output", TOLERANCES[dtype]
        )


def _draw_part(seed, attempt, frozen, width):
    draw = _seeded(seed + 1000 * attempt)
    name, stride = PARTS[seed % len(PARTS)]
    spec, width = architectures.parse(name), width or library.lanes() * draw.randint(2, 3)
    inputs = 3 if stride is None else width if stride == 1 else width - 8 * (width >= 16)
    part = (
        STEMS[spec.stem](width)
        if stride is None
        else BLOCKS[spec.unit](BlockConfig(spec, inputs, width, stride, False))
    )
    signed = (
        seed % 2 or spec.unit != "pooled"
    )  # a pooled layer is folded only if its scales are all positive
    for norm in (module for module in part.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.running_var):
            tensor.uniform_(0.5, 1.5)
        for tensor in (norm.bias.data, norm.running_mean):
            tensor.normal_(std=0.5)
        norm.weight.data[::3] *= -1 if signed else 1
        norm.train(not frozen).momentum = draw.choice([0.1, None])
    x = torch.randn(draw.randint(2, 3), inputs, draw.randint(4, 11), draw.randint(4, 11))
    return part.to(memory_format=torch.channels_last), x.requires_grad_(stride is not None)


def _seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def _autocast(dtype):
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)


def _gradients(outputs, leaves, exact_outputs, exact_leaves):
    """For each leaf: our gradient, the exact one, and a name."""
    weights = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, weights)
    torch.autograd.backward(exact_outputs, [weight.double() for weight in weights])
    pairs = enumerate(zip(leaves, exact_leaves, strict=True))
    return [(leaf.grad, exact.grad, f"gradient {number}") for number, (leaf, exact) in pairs]


class _Kinks(TorchFunctionMode):
    """Finds how near a forward pass comes to a point where its gradient jumps."""

    nearest = float("inf")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("relu", "relu_"):
            self.nearest = min(self.nearest, args[0].abs().min().item())
        if func.__name__ == "max_pool2d":
            maps, side = args[:2]
            windows = (
                F.pad(maps, [(side - 1) // 2] * 4, value=-1e9).unfold(2, side, 2).unfold(3, side, 2)
            )
            best, second = windows.flatten(-2).topk(2).values.unbind(-1)
            self.nearest = min(self.nearest, (best - second).min().item())
        return func(*args, **(kwargs or {}))
