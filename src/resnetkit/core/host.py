"""The process that resnetkit runs in. A library call leaves it as it was; only the command line tunes its own."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import threading
from collections.abc import Iterator

# ONNX Runtime and the Hugging Face client report to their makers unless these are set when they load.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
LARGE_BLOCK, DEFAULT_MMAP_MAX = 2**20, 2**16

_environment_lock = threading.RLock()
_own_process = False


@contextlib.contextmanager
def without_telemetry() -> Iterator[None]:
    """Libraries that load in here send nothing. The environment is put back afterwards."""
    with _environment_lock:
        added = {name: value for name, value in NO_TELEMETRY.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)


def tune_own_process() -> None:
    """For a process that does nothing else, since none of this can be undone.

    glibc returns each large tensor to the kernel when it is freed, and the next step pays for page faults to get the
    memory back. So it is told to keep freed memory. And Python is spared its last search for garbage, which takes a
    second once torch is loaded.
    """
    global _own_process
    _own_process = True
    os.environ.update(NO_TELEMETRY | dict(os.environ))
    atexit.register(gc.freeze)
    _tune_malloc({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """The opposite tuning, for an export's server. ONNX Runtime reuses its own memory, so what glibc kept would be the
    copies made in loading the model, and the largest upload ever. A process that is not our own is left alone."""
    if _own_process:
        _tune_malloc(
            {
                M_MMAP_MAX: DEFAULT_MMAP_MAX,
                M_MMAP_THRESHOLD: LARGE_BLOCK,
                M_TRIM_THRESHOLD: 4 * LARGE_BLOCK,
            }
        )


def trim_heap() -> None:
    """Give the pages of the heap's free blocks back to the system. This changes no setting."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the process, so in our own the garbage collector is spared searching through them."""
    if _own_process:
        gc.disable()
    try:
        yield
    finally:
        if _own_process:
            gc.freeze()
            gc.enable()


def _tune_malloc(options: dict[int, int]) -> None:
    if glibc := _glibc():
        for option, value in options.items():
            glibc.mallopt(option, value)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
