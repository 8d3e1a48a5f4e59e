"""The libraries that kernels/ is compiled into, one for each instruction set and precision.

They are compiled when the package is built, by the Clang inside the `ziglang` package, which can
compile for any of the platforms from any other. hatch_build.py runs this file by its path, so it
imports nothing but the standard library.
"""

import functools
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("kernels")
BUILT = Path(__file__).with_name("built")
FAILURE_FILE = "failure.txt"  # among the libraries: why there are none
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fno-unroll-loops",  # but for those that are marked
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-fPIC",
    "-shared",
)


class Build(NamedTuple):
    """One library."""

    instructions: str
    precision: str
    needs: tuple[str, ...]  # of the processor, as `torch.cpu.get_capabilities` names them
    cpu: str  # the same for the compiler, as Zig's -mcpu takes it

    @property
    def name(self) -> str:
        return f"{self.instructions}-{self.precision}"

    @property
    def defines(self) -> tuple[str, ...]:
        """The flags that select this precision in kernels/values.h."""
        return (f"-D{self.precision.upper()}",)


_AVX2 = ("avx2", "fma3")
_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# For each precision, the first build that a processor can run is its fastest.
X86_BUILDS = (
    Build("avx512", "fp32", _AVX512, "x86_64_v4-prefer_256_bit"),
    Build("avx512", "bf16", (*_AVX512, "avx512_bf16"), "x86_64_v4-prefer_256_bit+avx512bf16"),
    Build("avx512", "int16", (*_AVX512, "avx512_vnni"), "x86_64_v4-prefer_256_bit+avx512vnni"),
    Build("avxvnni", "int16", (*_AVX2, "avx_vnni"), "x86_64_v3+avxvnni"),
    Build("avx2", "fp32", _AVX2, "x86_64_v3"),
    Build("avx2", "int16", _AVX2, "x86_64_v3"),
    Build("avx2", "bf16", _AVX2, "x86_64_v3"),  # emulated
)
ARM_BUILDS = (
    Build("neon", "fp32", (), "baseline"),
    Build("bfdot", "bf16", ("bf16",), "baseline+v8_2a+bf16"),
    Build("neon", "bf16", (), "baseline"),  # emulated
)


class Platform(NamedTuple):
    """An operating system on one kind of processor."""

    zig_target: str
    wheel_tag: str
    suffix: str
    builds: tuple[Build, ...]


# By Python's `platform.system()` and `platform.machine()`, in lower case.
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64", ".so", X86_BUILDS),
    "linux-aarch64": Platform(
        "aarch64-linux-gnu.2.28", "manylinux_2_28_aarch64", ".so", ARM_BUILDS
    ),
    "windows-amd64": Platform("x86_64-windows-gnu", "win_amd64", ".dll", X86_BUILDS),
    "darwin-arm64": Platform("aarch64-macos.11.0", "macosx_11_0_arm64", ".dylib", ARM_BUILDS),
}


class BuildError(Exception):
    """The kernels could not be compiled."""


def this_platform() -> str:
    """Return this machine's key, which PLATFORMS may lack."""
    return f"{platform.system()}-{platform.machine()}".lower()


def file_name(build: Build, target: Platform) -> str:
    """Return a library's name. It changes with the sources, so a stale library is never loaded."""
    return f"{build.name}-{_digest_of_sources()}{target.suffix}"


def compile_all(target: Platform, folder: Path) -> list[Path]:
    """Return the paths of all of a platform's libraries, compiling those that `folder` lacks."""
    paths = [folder / file_name(build, target) for build in target.builds]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tasks = [
            pool.submit(compile_one, build, target, path)
            for build, path in zip(target.builds, paths, strict=True)
            if not path.exists()
        ]
        for task in tasks:
            task.result()
    return paths


def compile_one(build: Build, target: Platform, path: Path) -> None:
    """Compile one library into `path`, or raise BuildError."""
    # Zig's `cc`, unlike its `c++`, does not first compile the C++ runtime.
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target.zig_target]
    command += [f"-mcpu={build.cpu}", *FLAGS, *build.defines, "-s"]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # takes the linker's other files
        compiled = Path(scratch, path.name)
        command += [str(SOURCES / "library.cpp"), "-o", str(compiled)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise BuildError(_first_error(result.stderr))
        compiled.replace(path)


def _first_error(output: str) -> str:
    """Return the first line of a compiler's output that reports an error, or else the last."""
    lines = output.splitlines()
    for line in lines:
        if "error" in line:
            return line.strip()
    return lines[-1].strip() if lines else "the compiler gave no message"


@functools.cache
def _digest_of_sources() -> str:
    digest = hashlib.sha256(repr((FLAGS, PLATFORMS)).encode())
    for name in sorted(path.name for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp")):
        digest.update((SOURCES / name).read_bytes())
    return digest.hexdigest()[:12]
