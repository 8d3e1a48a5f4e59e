"""Compiles the kernels on first use, and keeps the result in a cache.

A library is named `<key>-<checksum>.so`. The key covers the sources, the flags and the platform,
so a stale library is never looked for. The checksum is of the file itself, so a damaged one is
never loaded. A finished file is moved into place in one step, so processes that compile at the
same time need no lock.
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
TIMEOUT_SECONDS = 600
# What using the cache can raise. The second is from `Path.home`, for a user who has no home.
CACHE_ERRORS = (OSError, RuntimeError)

# Called with 0 before compiling, and with 1 after.
CompileCallback = Callable[[int], None]


class Unavailable(Exception):
    """The kernels cannot run here. The message completes "The back end native cannot run: ..."."""


class NoCompiler(Unavailable):
    """The kernels would run if a working C++ compiler were installed."""


def open_library(flags: Sequence[str], progress: CompileCallback | None = None) -> ctypes.CDLL:
    """Load the kernels built with `flags`, compiling them if the cache does not have them.

    If the cache cannot be written, each process compiles its own.
    """
    key = key_of(flags)
    with contextlib.suppress(*CACHE_ERRORS):
        return _open_cached(key) or _compile_into_cache(key, flags, progress)
    try:
        with tempfile.TemporaryDirectory(prefix="resnetkit-") as scratch:
            built = Path(scratch, "library.so")
            compile_library(built, flags, progress)
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise Unavailable(f"the compiled kernels could not be loaded ({error})") from error


def cache_folder() -> Path:
    """Return the folder of the compiled libraries, which may not exist yet."""
    chosen = os.environ.get("RESNETKIT_KERNEL_CACHE")
    if chosen:
        return Path(chosen).absolute()
    home = os.environ.get("RESNETKIT_HOME") or Path.home() / ".cache" / "resnetkit"
    return Path(home, "kernels").absolute()


def key_of(flags: Sequence[str]) -> str:
    """Return a hash of the sources, the platform and `flags`."""
    paths = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    sources = [path.read_bytes() for path in paths]
    description = (sources, FLAGS, tuple(flags), platform.system(), platform.machine())
    return _digest(repr(description).encode())


def compile_library(
    target: Path, flags: Sequence[str], progress: CompileCallback | None = None
) -> None:
    """Compile the kernels into the shared library `target`, or raise NoCompiler."""
    command = [*_find_compiler(), *FLAGS, *flags, "-shared", "-fPIC"]
    command += [str(SOURCES / "library.cpp"), "-o", str(target)]
    if progress:
        progress(0)
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoCompiler(f"{command[0]} did not run to its end ({type(error).__name__})") from error
    finally:
        if progress:
            progress(1)
    if result.returncode or not target.exists():
        reason = _first_error(result.stderr)
        raise NoCompiler(f"{command[0]} could not compile the kernels ({reason})")


def _find_compiler() -> list[str]:
    """Return the command in CXX, or else the first of the usual compilers that is installed."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen:
        if not shutil.which(chosen[0]):
            raise NoCompiler(f"CXX names '{chosen[0]}', which is not installed")
        return chosen
    for name in COMPILERS:
        if shutil.which(name):
            return [name]
    raise NoCompiler("no C++ compiler is installed")


def _first_error(output: str) -> str:
    """Return the first line of a compiler's output that reports an error, or else the last."""
    lines = output.splitlines()
    for line in lines:
        if "error" in line:
            return line.strip()
    return lines[-1].strip() if lines else "no message"


def _open_cached(key: str) -> ctypes.CDLL | None:
    for path in sorted(cache_folder().glob(f"{key}-*.so")):
        with contextlib.suppress(OSError):
            is_intact = path.name == _file_name(key, path)
            if is_intact:
                return ctypes.CDLL(str(path))
    return None


def _compile_into_cache(
    key: str, flags: Sequence[str], progress: CompileCallback | None
) -> ctypes.CDLL:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="compiling-", dir=folder) as scratch:
        built = Path(scratch, "library.so")
        compile_library(built, flags, progress)
        cached = built.replace(folder / _file_name(key, built))
    return ctypes.CDLL(str(cached))


def _file_name(key: str, library: Path) -> str:
    return f"{key}-{_digest(library.read_bytes())}.so"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
