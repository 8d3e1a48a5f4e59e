"""The one place that decides how networks run: in int16 or not, on which back end, and compiled."""

from dataclasses import replace

import torch

from resnetkit.backends import onednn
from resnetkit.backends.eager import Eager
from resnetkit.backends.native import library, trial
from resnetkit.backends.native.backend import Native
from resnetkit.backends.protocol import Backend
from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, has_bf16, start
from resnetkit.runtime.accelerators import Cuda

# The pixels that a run must train on for torch.compile's faster steps to repay its start-up.
MIN_PIXELS_TO_COMPILE_ON_CUDA = 2e10
MIN_PIXELS_TO_COMPILE_ON_CPU = 3e8
TOO_DEEP_TO_COMPILE = 200  # layers; compiling takes longer with each


def start_runtime(
    hardware: Hardware,
    reporter: Reporter | None = None,
    distributed: bool = False,
    training: bool = False,
) -> Runtime:
    """Return what `runtime.start` does, but in int16 where that beats the fp32 that it chose."""
    runtime = start(hardware, reporter, distributed, training)
    if hardware.precision != AUTO:
        return runtime
    int16 = replace(runtime, precision="int16")
    gains = runtime.precision == "fp32" and not native_obstacle(int16)
    gains = gains and trial.int16_is_faster(runtime)
    all_processes_gain = all(runtime.group.gather(b"gains" if gains else b""))
    return int16 if all_processes_gain else runtime


def supports_precision(precision: str, runtime: Runtime) -> bool:
    """Return whether a run that began in `precision` should go on in it on this hardware."""
    if precision == "fp32":
        return True
    runtime = replace(runtime, precision=precision)
    if precision == "int16":
        return not native_obstacle(runtime)
    if precision == "bf16" and not has_bf16(runtime.device):
        return False
    if not runtime.accelerator:
        return precision == "bf16"
    return not runtime.accelerator.obstacle(runtime.device, training=True, dtype=runtime.dtype)


def choose(runtime: Runtime, reporter: Reporter | None = None) -> Backend:
    """Return the fastest back end for the hardware, among those that `--backend` allows.

    `reporter` gets a note if the native kernels would run but for a faulty install.
    """
    pytorch = onednn.OneDnn(runtime) if onednn.available(runtime) else Eager(runtime)
    native = Native(runtime, pytorch)
    obstacle = native_obstacle(runtime)
    if obstacle and runtime.precision == "int16":
        raise ResnetkitError(
            f"int16 needs the back end native, which cannot run: {obstacle}. Leave out --precision."
        )
    if obstacle and runtime.backend == "native":
        raise ResnetkitError(
            f"The back end native cannot run: {obstacle}. Leave out --backend to use PyTorch's own."
        )
    if runtime.precision == "int16" or runtime.backend == "native":
        return native

    if reporter and isinstance(obstacle, library.NotInstalled):
        reporter.note(
            f"This runs on PyTorch's own operators. The back end native is about twice as fast, "
            f"but {obstacle}. Install resnetkit again, or give --backend torch to hide this note."
        )
    # Whoever asks for emulated bf16 wants its rounding, and a trial of it would take minutes.
    emulates_bf16 = runtime.precision == "bf16" and not has_bf16(runtime.device)
    if obstacle or emulates_bf16:
        return pytorch
    return native if trial.kernels_are_faster(native) else pytorch


def native_obstacle(runtime: Runtime) -> library.Unavailable | None:
    """Load the native kernels, and return the reason if they cannot run."""
    if runtime.backend == "torch":
        return library.Unavailable("--backend torch rules it out")
    if runtime.accelerated:
        return library.Unavailable(f"it is for the CPU, and the device is {runtime.device}")
    try:
        library.load("fp32")  # which every precision needs for some of its work
        library.load(runtime.precision)
    except library.Unavailable as obstacle:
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
    return runtime.dtype == torch.float32 and pixels > MIN_PIXELS_TO_COMPILE_ON_CPU
