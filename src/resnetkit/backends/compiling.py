"""Whether to put the training step through `torch.compile`."""

import torch

from resnetkit.runtime import Runtime
from resnetkit.runtime.accelerators import Cuda

# The pixels that a run must go through for the faster steps to make up for the time spent compiling.
CUDA_PIXELS, CPU_PIXELS = 2e10, 3e8
MAX_DEPTH = 200  # layers; compiling takes longer with each


def can_compile(runtime: Runtime) -> bool:
    """Found by trying, since a compiler can be on the path and still lack Python's headers, OpenMP or a licence."""
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(64, device=runtime.device))
    except Exception:  # each of the compiler's stages raises types of its own
        return False
    return True


def repays_compiling(pixels: int, depth: int, runtime: Runtime) -> bool:
    if isinstance(runtime.accelerator, Cuda):
        return pixels > CUDA_PIXELS and depth < MAX_DEPTH
    return (
        not runtime.accelerated
        and runtime.precision == "fp32"
        and pixels > CPU_PIXELS
        and depth < MAX_DEPTH
    )
