"""Compiles the kernels on first use, and keeps the result in a cache.

A library is named `<key>-<checksum>.so`. The key covers the sources, the flags and the platform, so a stale library is
never looked for. The checksum is of the file itself, so a damaged one is never loaded. A finished file is moved into
place in one step, so processes that compile at the same time need no lock.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")
COMPILERS = ("g++", "clang++", "c++")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fvisibility=hidden")
COMPILE_SECONDS = 600


class Unavailable(Exception):
    """The kernels cannot run here. The message completes the sentence "The back end native cannot run: ..."."""


class NoCompiler(Unavailable):
    """They would run if a working C++ compiler were installed."""


def cache_folder() -> Path:
    if chosen := os.environ.get("RESNETKIT_KERNEL_CACHE"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("RESNETKIT_HOME") or Path.home() / ".cache" / "resnetkit", "kernels"
    ).absolute()


def find_compiler() -> list[str]:
    """The command in CXX, or else the first of the usual compilers that is installed."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [[name] for name in COMPILERS]:
        if shutil.which(command[0]):
            return command
    raise NoCompiler(
        f"CXX names '{chosen[0]}', which is not installed"
        if chosen
        else "no C++ compiler is installed"
    )


def compile_library(
    target: Path, flags: Sequence[str], progress: Callable[[int], None] = lambda done: None
) -> None:
    command = [
        *find_compiler(),
        *FLAGS,
        *flags,
        "-shared",
        "-fPIC",
        str(SOURCES / "library.cpp"),
        "-o",
        str(target),
    ]
    progress(0)
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMPILE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoCompiler(f"{command[0]} did not run to its end ({type(error).__name__})") from error
    finally:
        progress(1)
    if result.returncode or not target.exists():
        lines = result.stderr.splitlines()
        reason = next(
            (line for line in lines if "error" in line), lines[-1] if lines else "no message"
        )
        raise NoCompiler(f"{command[0]} could not compile the kernels ({reason.strip()})")


def open_library(
    flags: Sequence[str], progress: Callable[[int], None] = lambda done: None
) -> ctypes.CDLL:
    """From the cache, or else newly compiled. If the cache cannot be written, each process compiles its own."""
    key = key_of(flags)
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        folder = cache_folder()
        for path in sorted(folder.glob(f"{key}-*.so")):
            with contextlib.suppress(OSError):
                if path.name == _name(key, path):
                    return ctypes.CDLL(str(path))
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="compiling-", dir=folder) as scratch:
            compile_library(built := Path(scratch, "library.so"), flags, progress)
            return ctypes.CDLL(str(built.replace(folder / _name(key, built))))
    try:
        with tempfile.TemporaryDirectory(prefix="resnetkit-") as scratch:
            compile_library(built := Path(scratch, "library.so"), flags, progress)
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise Unavailable(f"the compiled kernels could not be loaded ({error})") from error


def key_of(flags: Sequence[str]) -> str:
    sources = [
        path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")
    ]
    return _digest(
        repr((sources, FLAGS, tuple(flags), platform.system(), platform.machine())).encode()
    )


def _name(key: str, library: Path) -> str:
    return f"{key}-{_digest(library.read_bytes())}.so"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
