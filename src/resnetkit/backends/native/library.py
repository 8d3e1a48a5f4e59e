"""The compiled kernels for this processor, called through ctypes."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from typing import ClassVar

import torch

from resnetkit.backends.native import compiler, jobs
from resnetkit.backends.native.compiler import Unavailable

# By torch's name for the processor's vector instructions, which ATEN_CPU_CAPABILITY can lower.
INSTRUCTION_FLAGS = {
    "avx2": ("-mavx2", "-mfma"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"),
    "neon": (),
}
# What each adds to multiply in bf16, by torch's name for that ability. Without them the arithmetic is emulated.
BF16_FLAGS = {
    "avx512": ("avx512_bf16", ("-mavx512bw", "-mavx512bf16")),
    "neon": ("bf16", ("-march=armv8.2-a+bf16",)),
}
_loading = threading.Lock()
_outcomes: dict[torch.dtype, "Library | Unavailable"] = {}


class Library:
    lanes: ClassVar[int] = 0  # the same for every library on one processor; 0 until one is loaded

    def __init__(self, compiled: ctypes.CDLL, launch: int) -> None:
        self.compiled = compiled
        Library.lanes = compiled.vector_lanes()
        self.panel: int = compiled.panel_channels()
        self.launch = launch

    def call(self, kernel: str, job: tuple[object, ...]) -> None:
        """Run on as many threads as torch uses. Other Python threads go on meanwhile."""
        team, words = (
            array("q", (self.launch, torch.get_num_threads())),
            array("q", jobs.words(job)),
        )
        if getattr(self.compiled, kernel)(team.tobytes(), words.tobytes()):
            raise MemoryError("The native kernels could not allocate their working memory.")


def instructions() -> str:
    """The key of INSTRUCTION_FLAGS that suits this processor."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if os.name == "posix" and capability in INSTRUCTION_FLAGS:
        return capability
    if os.name == "posix" and os.uname().machine in ("aarch64", "arm64"):
        return "neon"
    raise Unavailable("it needs Linux or macOS, and a processor with AVX2 or NEON")


def flags_for(dtype: torch.dtype) -> tuple[str, ...]:
    """The kernels are compiled once for each type of maps."""
    flags: tuple[str, ...] = INSTRUCTION_FLAGS[instructions()]
    if dtype == torch.float32:
        return flags
    return (*flags, "-DBF16", *(BF16_FLAGS[instructions()][1] if multiplies_bf16() else ()))


def multiplies_bf16() -> bool:
    return instructions() in BF16_FLAGS and bool(
        torch.cpu.get_capabilities().get(BF16_FLAGS[instructions()][0])
    )


def prepare(dtype: torch.dtype, progress: Callable[[int], None] = lambda done: None) -> Library:
    """Raises Unavailable. Either outcome is kept, so a process runs the compiler once at most for each type.

    If it has to compile, `progress` is called with 0 before and with 1 after.
    """
    with _loading:
        if dtype not in _outcomes:
            try:
                flags, launch = flags_for(dtype), _openmp_launcher()
                _outcomes[dtype] = Library(compiler.open_library(flags, progress), launch)
            except Unavailable as obstacle:
                _outcomes[dtype] = obstacle
    if isinstance(outcome := _outcomes[dtype], Unavailable):
        raise type(outcome)(*outcome.args)
    return outcome


def load(dtype: torch.dtype) -> Library:
    """The same library, by a way that is quick enough for every layer to take."""
    return outcome if isinstance(outcome := _outcomes.get(dtype), Library) else prepare(dtype)


def lanes() -> int:
    """The kernels take channels in multiples of this, whatever the type."""
    return Library.lanes or prepare(torch.float32).lanes


def _openmp_launcher() -> int:
    """The address of the function that starts a parallel region in torch's OpenMP runtime. See kernels/threads.h."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise Unavailable("this build of PyTorch has no OpenMP threads to share") from error
