"""The one place that decides how networks run."""

from resnetkit.backends import onednn
from resnetkit.backends.eager import Eager
from resnetkit.backends.native import compiler, library, trial
from resnetkit.backends.native.backend import Native
from resnetkit.backends.protocol import Backend
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, has_bf16

COMPILING = "compiling CPU kernels, once"


def choose(runtime: Runtime, reporter: Reporter | None = None, training: bool = True) -> Backend:
    """The fastest back end for the hardware, among those that the user allows.

    With `training`, a note says so if the native kernels lack only a compiler.
    """
    pytorch = onednn.OneDnn(runtime) if onednn.available(runtime) else Eager(runtime)
    if runtime.backend == "torch":
        return pytorch
    if runtime.backend != "native" and runtime.precision == "bf16" and not has_bf16(runtime.device):
        return pytorch  # whoever asks for emulated bf16 wants its rounding, and a trial of it would take minutes
    obstacle = native_obstacle(runtime, reporter)
    if obstacle and runtime.backend == "native":
        raise ResnetkitError(
            f"The back end native cannot run: {obstacle}. Leave out --backend to use PyTorch's own."
        )
    if reporter and training and isinstance(obstacle, compiler.NoCompiler):
        reporter.note(
            f"This runs on PyTorch's own operators, because {obstacle}. With g++ or clang++, resnetkit compiles its "
            "own CPU kernels, which train 1.3 to 2.8 times as fast. --backend torch leaves this note out."
        )
    native = Native(runtime, pytorch)
    wanted = not obstacle and (
        runtime.backend == "native" or trial.is_faster(native, pytorch, runtime)
    )
    return native if wanted else pytorch


def native_obstacle(
    runtime: Runtime, reporter: Reporter | None = None
) -> compiler.Unavailable | None:
    """Why the native kernels cannot run, if they cannot. The first call on a machine compiles them."""
    if runtime.accelerated:
        return compiler.Unavailable(f"it is for the CPU, and the device is {runtime.device}")
    try:
        library.prepare(
            runtime.dtype, lambda done: reporter.advance(COMPILING, done, 1) if reporter else None
        )
    except compiler.Unavailable as obstacle:
        return obstacle
    return None
