"""The compiled kernels for this processor, called through ctypes."""

import ctypes
import os
import threading
from array import array
from typing import ClassVar, NamedTuple

import torch

from resnetkit.backends.native import compiler, jobs
from resnetkit.backends.native.compiler import Unavailable

# By torch's name for the processor's vector instructions, which ATEN_CPU_CAPABILITY can lower.
INSTRUCTION_FLAGS = {
    "avx2": ("-mavx2", "-mfma"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"),
    "neon": (),
}


class Bf16Extension(NamedTuple):
    """The instructions that multiply in bf16. Without them, that arithmetic is emulated."""

    capability: str  # as `torch.cpu.get_capabilities` names it
    flags: tuple[str, ...]


BF16_EXTENSIONS = {
    "avx512": Bf16Extension("avx512_bf16", ("-mavx512bw", "-mavx512bf16")),
    "neon": Bf16Extension("bf16", ("-march=armv8.2-a+bf16",)),
}


class KernelLibrary:
    """The kernels as compiled for one type of maps."""

    # The floats in a vector. It is the same for every type, and 0 until a library is loaded.
    lanes: ClassVar[int] = 0

    def __init__(self, compiled: ctypes.CDLL, openmp_launcher: int) -> None:
        self.compiled = compiled
        self.openmp_launcher = openmp_launcher
        self.panel: int = compiled.panel_channels()  # the output channels computed together
        KernelLibrary.lanes = compiled.vector_lanes()

    def call(self, kernel: str, job: tuple[object, ...]) -> None:
        """Run a kernel on as many threads as torch uses. Other Python threads go on meanwhile."""
        team = array("q", (self.openmp_launcher, torch.get_num_threads()))  # C++'s Team
        words = array("q", jobs.words(job))
        failed = getattr(self.compiled, kernel)(team.tobytes(), words.tobytes())
        if failed:
            raise MemoryError("The native kernels could not allocate their working memory.")


_loading_lock = threading.Lock()
_outcomes: dict[torch.dtype, KernelLibrary | Unavailable] = {}


def prepare(dtype: torch.dtype, progress: compiler.CompileCallback | None = None) -> KernelLibrary:
    """Return the library for maps of `dtype`, compiling it if need be, or raise Unavailable.

    Either outcome is remembered, so a process runs the compiler at most once for each type.
    """
    with _loading_lock:
        if dtype not in _outcomes:
            try:
                flags = flags_for(dtype)
                launcher = _openmp_launcher()
                _outcomes[dtype] = KernelLibrary(compiler.open_library(flags, progress), launcher)
            except Unavailable as obstacle:
                _outcomes[dtype] = obstacle
    outcome = _outcomes[dtype]
    if isinstance(outcome, Unavailable):
        raise type(outcome)(*outcome.args)  # a new one, so that tracebacks do not pile up
    return outcome


def load(dtype: torch.dtype) -> KernelLibrary:
    """Return what `prepare` does, without its lock once loaded. Every layer calls this."""
    outcome = _outcomes.get(dtype)
    return outcome if isinstance(outcome, KernelLibrary) else prepare(dtype)


def lanes() -> int:
    """Return the length of a vector. The kernels take channels in multiples of it."""
    return KernelLibrary.lanes or prepare(torch.float32).lanes


def instructions() -> str:
    """Return the key of INSTRUCTION_FLAGS for this processor, or raise Unavailable."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if os.name == "posix" and capability in INSTRUCTION_FLAGS:
        return capability
    if os.name == "posix" and os.uname().machine in ("aarch64", "arm64"):
        return "neon"
    raise Unavailable("it needs Linux or macOS, and a processor with AVX2 or NEON")


def flags_for(dtype: torch.dtype) -> tuple[str, ...]:
    """Return the compiler's flags for this processor and this type of maps."""
    flags: tuple[str, ...] = INSTRUCTION_FLAGS[instructions()]
    if dtype == torch.float32:
        return flags
    extension = BF16_EXTENSIONS.get(instructions())
    if extension and torch.cpu.get_capabilities().get(extension.capability):
        return (*flags, "-DBF16", *extension.flags)
    return (*flags, "-DBF16")


def _openmp_launcher() -> int:
    """Return the address of GOMP_parallel in torch's OpenMP runtime. See kernels/threads.h."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise Unavailable("this build of PyTorch has no OpenMP threads to share") from error
