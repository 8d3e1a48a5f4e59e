"""Standard output and standard error, which may be closed, full, or a pipe with no reader."""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from resnetkit.core.errors import ResnetkitError

# Control characters, and the surrogates that stand for the bytes of a name that is not Unicode.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class ReaderLeft(Exception):
    """Standard output is a pipe into a program that has ended, as `head` does."""


def prepare() -> None:
    """Make both streams safe to write to. What is meant for a closed one is dropped."""
    # Python has None for a stream that was closed when the process started.
    sys.stdout = sys.stdout or _null_stream()
    if sys.platform == "win32" and not sys.stdout.isatty():
        sys.stdout = _WindowsPipe(sys.stdout)
    sys.stderr = _IgnoringErrors(sys.stderr or _null_stream())


def printable(text: str) -> str:
    """Escape control characters, so that a file or class name cannot command the terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def write_lines(stdout: TextIO, lines: Iterable[str]) -> None:
    """Write and flush `lines`, or raise `ReaderLeft` or an error that says why that failed."""
    text = "".join(f"{line}\n" for line in lines)
    try:
        stdout.write(text)
        stdout.flush()
    except OSError as error:
        with contextlib.suppress(OSError):
            stdout.close()  # or Python would try the same text again as it exits
        if isinstance(error, BrokenPipeError):
            raise ReaderLeft from error
        raise ResnetkitError(f"Cannot write to standard output: {error.strerror}.") from error


class _IgnoringErrors:
    """A stream that drops what it cannot write. A full log must not cost the work it tells of."""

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


class _WindowsPipe:
    """A stream that raises BrokenPipeError, which typer expects too, where Windows gives EINVAL."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _einval_as_broken_pipe():
            return self._stream.write(text)

    def flush(self) -> None:
        with _einval_as_broken_pipe():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _einval_as_broken_pipe() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise


def _null_stream() -> TextIO:
    descriptor = os.open(os.devnull, os.O_WRONLY)
    return os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace")
