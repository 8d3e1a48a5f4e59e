"""Checks and times the kernels beside PyTorch, on processors that we have not measured.

The trial takes a few seconds. Its verdict is kept with the compiled library, so that every later
run chooses alike.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from resnetkit.backends.native import compiler, library
from resnetkit.backends.protocol import Backend
from resnetkit.config import architectures
from resnetkit.models.blocks import Block
from resnetkit.models.layers import BlockConfig
from resnetkit.runtime import Runtime, seeded, torch_defaults


class Workload(NamedTuple):
    """One block of a network, and the batch that it is timed on."""

    model: str
    inputs: int  # channels
    width: int
    images: int
    side: int  # of the maps
    training: bool


WORKLOADS = (
    Workload("cifar-resnet20", inputs=16, width=16, images=64, side=32, training=True),
    Workload("resnet18", inputs=128, width=128, images=16, side=28, training=True),
    Workload("resnet50", inputs=512, width=128, images=8, side=28, training=False),
)
# The instructions and precisions at which the kernels are known to be faster, and need no trial.
MEASURED = {("avx2", "fp32"), ("avx512", "fp32"), ("avx512", "bf16")}
ROUNDS = 5
WINNING_RATIO = 0.9  # of the kernels' time to PyTorch's; a near tie is left to PyTorch
# Relative to the result's length. They are loose because rounding switches a few ReLUs on or off.
TOLERANCES = {"fp32": 1e-2, "bf16": 0.3}

_verdicts: dict[str, bool] = {}


def is_faster(native: Backend, pytorch: Backend, runtime: Runtime) -> bool:
    """Return whether the kernels beat `pytorch` here, running the trial if that is not known."""
    # With AMX, oneDNN's bf16 products are several times as fast as ours.
    uses_amx = runtime.precision == "bf16" and torch.cpu.get_capabilities().get("amx_bf16")
    if (library.instructions(), runtime.precision) in MEASURED and not uses_amx:
        return True
    key = compiler.key_of([*library.flags_for(runtime.dtype), runtime.hardware, torch.__version__])
    if key not in _verdicts:
        verdict = _stored_verdict(key)
        if verdict is None:
            verdict = _native_wins(native, pytorch, runtime)
            _store_verdict(key, verdict)
        _verdicts[key] = verdict
    return _verdicts[key]


def _stored_verdict(key: str) -> bool | None:
    with contextlib.suppress(*compiler.CACHE_ERRORS):
        marks = sorted(compiler.cache_folder().glob(f"{key}.*"))
        if marks:
            return marks[0].suffix == ".faster"
    return None


def _store_verdict(key: str, faster: bool) -> None:
    """Store the verdict in the name of an empty file, which cannot be half written."""
    suffix = ".faster" if faster else ".slower"
    with contextlib.suppress(*compiler.CACHE_ERRORS):
        (compiler.cache_folder() / f"{key}{suffix}").touch()


def _native_wins(native: Backend, pytorch: Backend, runtime: Runtime) -> bool:
    """Return whether the kernels agree with PyTorch on every workload, and are clearly faster."""
    time_ratios = []
    with seeded(0), torch_defaults(), torch.enable_grad():
        for workload in WORKLOADS:
            block, x = _block_and_input(workload, runtime)
            run_native = _runner(native, block, x, workload.training, runtime)
            run_pytorch = _runner(pytorch, block, x, workload.training, runtime)

            expected = run_pytorch().float()
            error = (run_native().float() - expected).norm()
            agrees = error <= TOLERANCES[runtime.precision] * expected.norm()  # False for a NaN
            if not agrees:
                return False

            native_seconds, pytorch_seconds = [], []
            for _ in range(ROUNDS):
                native_seconds.append(_seconds(run_native))
                pytorch_seconds.append(_seconds(run_pytorch))
            time_ratios.append(min(native_seconds) / min(pytorch_seconds))
    return statistics.geometric_mean(time_ratios) < WINNING_RATIO


def _block_and_input(workload: Workload, runtime: Runtime) -> tuple[Block, Tensor]:
    spec = architectures.parse(workload.model)
    block = Block(BlockConfig(spec, workload.inputs, workload.width, stride=1, first=False))
    pixels = torch.randn(workload.images, workload.side, workload.side, workload.inputs)
    return runtime.place(block), pixels.permute(0, 3, 1, 2).to(runtime.dtype)


def _runner(
    backend: Backend, block: Block, x: Tensor, training: bool, runtime: Runtime
) -> Callable[[], Tensor]:
    """Return a function that runs `block` once on `backend`, and returns a tensor to compare."""
    if training:
        return functools.partial(_filter_gradient, backend.for_training(block), x, runtime)
    layers = backend.for_inference(nn.Sequential(block))
    return lambda: layers(x.clone())  # it may write over its input


def _filter_gradient(block: nn.Module, x: Tensor, runtime: Runtime) -> Tensor:
    """Compute all of the block's gradients, and return that of its first filters."""
    x = x.detach().requires_grad_()
    with runtime.autocast():
        y = block(x)
    output_gradient = x.detach().to(y.dtype)  # any values of the right shape will do
    _, first_filters, *_ = torch.autograd.grad(y, [x, *block.parameters()], output_gradient)
    return first_filters


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
