"""Checks and times the kernels beside PyTorch, on kinds of processor for which we have no measurement of our own.

It takes a few seconds. The verdict is kept with the compiled library, so that every later run chooses alike.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from resnetkit.backends.native import compiler, library
from resnetkit.backends.protocol import Backend
from resnetkit.config import architectures
from resnetkit.models.blocks import Block
from resnetkit.models.layers import BlockConfig
from resnetkit.runtime import Runtime, seeded, torch_defaults

# The instructions and precisions at which the kernels are known to be faster.
MEASURED = {("avx2", "fp32"), ("avx512", "fp32"), ("avx512", "bf16")}
# A block from a network, by its input channels and width; the images and their side; and whether it trains.
WORKLOADS = (
    ("cifar-resnet20", 16, 16, 64, 32, True),
    ("resnet18", 128, 128, 16, 28, True),
    ("resnet50", 512, 128, 8, 28, False),
)
ROUNDS = 5
WINNING_RATIO = 0.9  # of the kernels' time to PyTorch's. A near tie is left to PyTorch.
TOLERANCES = {
    "fp32": 1e-2,
    "bf16": 0.3,
}  # of a gradient's length. Rounding switches a few ReLUs on or off.

_verdicts: dict[str, bool] = {}


def is_faster(native: Backend, other: Backend, runtime: Runtime) -> bool:
    has_amx = torch.cpu.get_capabilities().get(
        "amx_bf16"
    )  # oneDNN's products are then several times faster than ours
    if (library.instructions(), runtime.precision) in MEASURED and not (
        has_amx and runtime.precision == "bf16"
    ):
        return True
    key = compiler.key_of([*library.flags_for(runtime.dtype), runtime.hardware, torch.__version__])
    if key not in _verdicts:
        _verdicts[key] = _remembered(key, lambda: _wins(native, other, runtime))
    return _verdicts[key]


def _remembered(key: str, find: Callable[[], bool]) -> bool:
    """The verdict is in the name of an empty file, which cannot be half written."""
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        if found := sorted(compiler.cache_folder().glob(f"{key}.*")):
            return found[0].suffix == ".faster"
    verdict = find()
    with contextlib.suppress(OSError, RuntimeError):
        (compiler.cache_folder() / f"{key}.{'faster' if verdict else 'slower'}").touch()
    return verdict


def _wins(native: Backend, other: Backend, runtime: Runtime) -> bool:
    ratios = []
    with seeded(0), torch_defaults(), torch.enable_grad():
        for name, inputs, width, images, side, trains in WORKLOADS:
            block = runtime.place(
                Block(BlockConfig(architectures.parse(name), inputs, width, 1, first=False))
            )
            x = torch.randn(images, side, side, inputs).permute(0, 3, 1, 2).to(runtime.dtype)
            ours, theirs = (
                functools.partial(_train, backend.for_training(block), x, runtime)
                if trains
                else functools.partial(_predict, backend.for_inference(nn.Sequential(block)), x)
                for backend in (native, other)
            )
            expected = theirs().float()
            if (
                not (ours().float() - expected).norm()
                <= TOLERANCES[runtime.precision] * expected.norm()
            ):
                return False
            times = [(_seconds(ours), _seconds(theirs)) for _ in range(ROUNDS)]
            ratios.append(min(own for own, _ in times) / min(its for _, its in times))
    return statistics.geometric_mean(ratios) < WINNING_RATIO


def _train(block: nn.Module, x: Tensor, runtime: Runtime) -> Tensor:
    """The gradient of the first filters."""
    x = x.detach().requires_grad_()
    with runtime.autocast():
        y = block(x)
    return torch.autograd.grad(y, [x, *block.parameters()], x.detach().to(y.dtype))[1]


def _predict(block: nn.Module, x: Tensor) -> Tensor:
    return block(x.clone())  # it may write over its input


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
