"""The one place that decides how networks run: on which back end, and whether compiled."""

import torch

from resnetkit.backends import onednn
from resnetkit.backends.eager import Eager
from resnetkit.backends.native import compiler, library, trial
from resnetkit.backends.native.backend import Native
from resnetkit.backends.protocol import Backend
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, has_bf16
from resnetkit.runtime.accelerators import Cuda

COMPILING_STAGE = "compiling CPU kernels, once"

# The pixels that a run must train on for torch.compile's faster steps to repay its start-up.
MIN_PIXELS_TO_COMPILE_ON_CUDA = 2e10
MIN_PIXELS_TO_COMPILE_ON_CPU = 3e8
TOO_DEEP_TO_COMPILE = 200  # layers; compiling takes longer with each


def choose(runtime: Runtime, reporter: Reporter | None = None, training: bool = True) -> Backend:
    """Return the fastest back end for the hardware, among those that `--backend` allows.

    The first call on a machine compiles the native kernels. With `training`, the user gets a note
    if all that they lack is a compiler.
    """
    reporter = reporter or Reporter()
    pytorch = onednn.OneDnn(runtime) if onednn.available(runtime) else Eager(runtime)
    if runtime.backend == "torch":
        return pytorch

    native_required = runtime.backend == "native"
    emulates_bf16 = runtime.precision == "bf16" and not has_bf16(runtime.device)
    if emulates_bf16 and not native_required:
        # Whoever asks for emulated bf16 wants its rounding, and a trial of it would take minutes.
        return pytorch

    obstacle = native_obstacle(runtime, reporter)
    if obstacle is None:
        native = Native(runtime, pytorch)
        return native if native_required or trial.is_faster(native, pytorch, runtime) else pytorch
    if native_required:
        raise ResnetkitError(
            f"The back end native cannot run: {obstacle}. Leave out --backend to use PyTorch's own."
        )
    if training and isinstance(obstacle, compiler.NoCompiler):
        reporter.note(
            f"This runs on PyTorch's own operators, because {obstacle}. With g++ or clang++, "
            "resnetkit compiles its own CPU kernels, which train 1.3 to 2.8 times as fast. "
            "--backend torch leaves this note out."
        )
    return pytorch


def native_obstacle(
    runtime: Runtime, reporter: Reporter | None = None
) -> compiler.Unavailable | None:
    """Load the native kernels, and return the reason if they cannot run."""
    if runtime.accelerated:
        return compiler.Unavailable(f"it is for the CPU, and the device is {runtime.device}")

    def report_compiling(done: int) -> None:
        if reporter:
            reporter.advance(COMPILING_STAGE, done, 1)

    try:
        library.prepare(runtime.dtype, report_compiling)
    except compiler.Unavailable as obstacle:
        return obstacle
    return None


def can_compile(runtime: Runtime) -> bool:
    """Return whether `torch.compile` works here.

    Only trying tells: a compiler can be on the path and lack Python's headers, OpenMP or a licence.
    """
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(64, device=runtime.device))
    except Exception:  # each of the compiler's stages raises types of its own
        return False
    return True


def repays_compiling(pixels: int, depth: int, runtime: Runtime) -> bool:
    """Return whether a run over so many pixels is expected to end sooner with `torch.compile`."""
    if depth >= TOO_DEEP_TO_COMPILE:
        return False
    if runtime.accelerated:
        return isinstance(runtime.accelerator, Cuda) and pixels > MIN_PIXELS_TO_COMPILE_ON_CUDA
    return runtime.precision == "fp32" and pixels > MIN_PIXELS_TO_COMPILE_ON_CPU
