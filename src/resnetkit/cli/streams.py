"""Standard output and standard error, when they are closed or cannot be written."""

import contextlib
import os
import sys
from typing import Any, TextIO


class _Remarks:
    """Standard error. A log whose disk is full, or whose reader has left, must not cost the work that it tells of."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare() -> None:
    """Python has None for a stream that was closed when the process started. What is meant for it is dropped."""
    sys.stdout = sys.stdout or _nowhere()
    sys.stderr = _Remarks(sys.stderr or _nowhere())


def _nowhere() -> TextIO:
    return os.fdopen(
        os.open(os.devnull, os.O_WRONLY), "w", encoding="utf-8", errors="backslashreplace"
    )
