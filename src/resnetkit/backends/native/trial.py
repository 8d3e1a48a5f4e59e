"""Brief trials, where it depends on the processor whether the kernels or int16 are the faster.

A verdict is stored, so that every later run chooses alike and so rounds alike.
"""

import contextlib
import functools
import hashlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from resnetkit.backends.eager import Eager
from resnetkit.backends.native import library
from resnetkit.backends.native.backend import Native
from resnetkit.backends.protocol import Backend
from resnetkit.config import architectures
from resnetkit.core import files
from resnetkit.models.blocks import Block
from resnetkit.models.layers import BlockConfig
from resnetkit.runtime import Runtime, cpu_features, seeded


class Workload(NamedTuple):
    """One block of a network, and the batch that it is timed on."""

    model: str
    inputs: int  # channels
    width: int
    images: int
    side: int  # of the maps
    training: bool


BOTTLENECK = Workload("resnet50", inputs=512, width=128, images=1, side=28, training=False)
WORKLOADS = (
    Workload("cifar-resnet20", inputs=16, width=16, images=16, side=32, training=True),
    Workload("resnet18", inputs=128, width=128, images=4, side=28, training=True),
    BOTTLENECK,
)
# The builds that are known to beat PyTorch's operators, and need no trial.
FASTER_THAN_PYTORCH = {"avx2-fp32", "avx512-fp32", "avx512-bf16"}
# Those that beat fp32. Plain AVX2 does so only where it has two integer multipliers, unlike Zen 2.
FASTER_THAN_FP32 = {"avxvnni-int16", "avx512-int16"}
ROUNDS = 7
WINNING_RATIO = 0.9  # of the candidate's time to the incumbent's, which keeps a near tie
# Relative to the result's length. They are loose because rounding switches a few ReLUs on or off.
TOLERANCES = {"fp32": 1e-2, "int16": 1e-2, "bf16": 0.3}
# What storing a verdict can raise. The second is from `Path.home`, for a user who has no home.
STORAGE_ERRORS = (OSError, RuntimeError)

_verdicts: dict[str, bool] = {}


def kernels_are_faster(native: Native) -> bool:
    """Return whether the kernels beat PyTorch's operators here, at their runtime's precision."""
    runtime = native.runtime
    build = library.load(runtime.precision).build
    # With AMX, oneDNN's bf16 products are several times as fast as ours.
    uses_amx = runtime.precision == "bf16" and "amx_bf16" in cpu_features()
    if build.name in FASTER_THAN_PYTORCH and not uses_amx:
        return True
    return _verdict(native, native.fallback, WORKLOADS)


def int16_is_faster(runtime: Runtime) -> bool:
    """Return whether the kernels are faster here in int16 than in fp32."""
    if library.load("int16").build.name in FASTER_THAN_FP32:
        return True
    # On one thread, other programs disturb the timings least.
    fp32 = replace(runtime, precision="fp32", threads=1)
    int16 = replace(fp32, precision="int16")
    return _verdict(Native(int16, Eager(int16)), Native(fp32, Eager(fp32)), [BOTTLENECK])


def _verdict(candidate: Native, incumbent: Backend, workloads: Sequence[Workload]) -> bool:
    """Return whether `candidate` wins, running the trial unless its verdict is known."""
    runtime = candidate.runtime
    subject = (library.load(runtime.precision).path.name, runtime.hardware, torch.__version__)
    key = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]
    if key not in _verdicts:
        verdict = _stored_verdict(key)
        if verdict is None:
            verdict = _wins(candidate, incumbent, workloads)
            _store_verdict(key, verdict)
        _verdicts[key] = verdict
    return _verdicts[key]


def _stored_verdict(key: str) -> bool | None:
    with contextlib.suppress(*STORAGE_ERRORS):
        marks = sorted(files.own_folder("trials").glob(f"{key}.*"))
        if marks:
            return marks[0].suffix == ".faster"
    return None


def _store_verdict(key: str, faster: bool) -> None:
    """Store the verdict in the name of an empty file, which cannot be half written."""
    suffix = ".faster" if faster else ".slower"
    with contextlib.suppress(*STORAGE_ERRORS):
        folder = files.own_folder("trials")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{key}{suffix}").touch()


def _wins(candidate: Native, incumbent: Backend, workloads: Sequence[Workload]) -> bool:
    """Return whether the two agree on every workload, and `candidate` is clearly the faster."""
    runtime = candidate.runtime
    time_ratios = []
    with seeded(0), runtime.applied(), torch.enable_grad():
        for workload in workloads:
            block, x = _block_and_input(workload, runtime)
            run_candidate = _runner(candidate, block, x, workload.training, runtime)
            run_incumbent = _runner(incumbent, block, x, workload.training, runtime)

            expected = run_incumbent().float()
            error = (run_candidate().float() - expected).norm()
            agrees = error <= TOLERANCES[runtime.precision] * expected.norm()  # False for a NaN
            if not agrees:
                return False

            candidate_seconds, incumbent_seconds = [], []
            for _ in range(ROUNDS):
                candidate_seconds.append(_seconds(run_candidate))
                incumbent_seconds.append(_seconds(run_incumbent))
            time_ratios.append(min(candidate_seconds) / min(incumbent_seconds))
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
