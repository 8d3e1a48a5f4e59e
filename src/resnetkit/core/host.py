"""Settings of the whole process: telemetry, the allocators and the garbage collector.

A library call leaves the caller's process as it was. Only the command line tunes its own.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import threading
from collections.abc import Iterator

# ONNX Runtime and the Hugging Face client send telemetry unless these are set when they load.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# On Windows torch allocates with mimalloc, which reads this as it loads: how many milliseconds it
# keeps freed memory for.
KEEP_FREED_MEMORY = {"MIMALLOC_PURGE_DELAY": "10000"}

# The options of mallopt, as glibc's malloc.h numbers them.
M_TRIM_THRESHOLD = -1  # free bytes at the top of the heap beyond which it is shrunk
M_MMAP_THRESHOLD = -3  # the size from which a block gets a mapping of its own
M_MMAP_MAX = -4  # the most such mappings
DEFAULT_MMAP_MAX = 2**16
NEVER_TRIM = 2**31 - 1
MEBIBYTE = 2**20

_environment_lock = threading.RLock()
_process_is_ours = False


@contextlib.contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn telemetry off for libraries that load in the block, then restore the environment."""
    with _environment_lock:
        added = {name: value for name, value in NO_TELEMETRY.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)


def tune_own_process() -> None:
    """Tune a process that runs nothing but resnetkit. This cannot be undone.

    The allocator is told to keep freed memory. Otherwise it returns each large tensor to the
    system, and the next step pays for page faults to get it back. Python also skips its garbage
    collection at exit, which takes a second once torch is loaded.
    """
    global _process_is_ours
    _process_is_ours = True
    os.environ.update(NO_TELEMETRY | KEEP_FREED_MEMORY | dict(os.environ))
    atexit.register(gc.freeze)
    _tune_malloc({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: NEVER_TRIM})


def return_freed_memory() -> None:
    """Make glibc return freed memory promptly again, if `tune_own_process` stopped that.

    This is for serving an export. ONNX Runtime reuses its own memory, so glibc would only keep
    the copies made in loading the model, and the largest upload so far.
    """
    if _process_is_ours:
        _tune_malloc(
            {
                M_MMAP_MAX: DEFAULT_MMAP_MAX,
                M_MMAP_THRESHOLD: MEBIBYTE,
                M_TRIM_THRESHOLD: 4 * MEBIBYTE,
            }
        )


def trim_heap() -> None:
    """Give the pages of the heap's free blocks back to the system. This changes no setting."""
    glibc = _glibc()
    if glibc:
        glibc.malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection during heavy imports, if the process is ours.

    Modules last as long as the process, so what the block creates is left out of later collections.
    """
    if _process_is_ours:
        gc.disable()
    try:
        yield
    finally:
        if _process_is_ours:
            gc.freeze()
            gc.enable()


def _tune_malloc(options: dict[int, int]) -> None:
    glibc = _glibc()
    if glibc:
        for option, value in options.items():
            glibc.mallopt(option, value)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
