"""Every build of the kernels: this processor's, Arm's under qemu, and some under a sanitizer."""

import os
import shutil
import subprocess
from array import array
from pathlib import Path

import pytest
import torch
from native_helpers import (
    CONVOLUTIONS,
    PARTS,
    check_convolution,
    check_fused_convolution,
    check_part,
)

from resnetkit.backends.native import builds, convolution, jobs, library
from resnetkit.runtime import cpu_features

WARNINGS = ("-Wall", "-Wextra", "-Werror")
# In the order that remote.cpp numbers them.
KERNELS = ("pack_filters", "convolve", "batch_norm", "pointwise", "max_pool")
# AVX-512's vectors and panels, on any processor.
AVX512_LOGIC = ("-DLANES=16", "-DPANEL_VECTORS=4", "-Wno-psabi")
SANITIZED_CLANG = ("clang++", "-O1", "-fsanitize=address", *WARNINGS)
REMOTE = Path(__file__).with_name("remote.cpp")
HERE = builds.PLATFORMS.get(builds.this_platform())

on_x86_linux = pytest.mark.skipif(
    builds.this_platform() != "linux-x86_64", reason="the tools are for x86-64 Linux"
)


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing and not os.environ.get("CI"):
        pytest.skip(f"needs {' and '.join(missing)}")


class Remote:
    """Stands in for a KernelLibrary, and sends each job to remote.cpp."""

    def __init__(self, process):
        self.process = process
        self.lanes, self.panel = array("q", process.stdout.read(16))

    def call(self, kernel, job):
        blocks = {}  # the bytes of each tensor's storage, by its address

        def offset_and_block(tensor):
            storage = tensor.untyped_storage()
            address = storage.data_ptr()
            blocks.setdefault(address, torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
            return tensor.data_ptr() - address, 1 + list(blocks).index(address)

        words = jobs.words(job, offset_and_block)
        send = self.process.stdin.write
        send(array("q", [KERNELS.index(kernel), torch.get_num_threads(), len(blocks)]))
        for block in blocks.values():
            send(array("q", [len(block)]).tobytes() + block.tobytes())
        send(array("q", [len(words)]))
        for word in words:
            send(array("q", word if isinstance(word, tuple) else (word, 0)))  # 0: in no block
        self.process.stdin.flush()
        for block in blocks.values():
            assert self.process.stdout.readinto(block) == len(block), f"{kernel} ended the program"


def check_library(kernels, precision, monkeypatch):
    """Check the layers and blocks with `kernels` as the only library."""
    monkeypatch.setattr(library, "load", lambda precision: kernels)
    monkeypatch.setattr(convolution, "MIN_INT16_WIDTH", 0)
    torch.set_num_threads(2)
    for seed in range(2 * len(CONVOLUTIONS)):
        check_convolution(seed, precision)
    for seed in range(len(PARTS)):
        check_part(seed, frozen=seed % 4 == 3, precision=precision)
    check_fused_convolution(0, 9, 16, 32, 16, 19, 3, 1, precision)


def check_remotely(command, precision, lanes, monkeypatch):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        remote = Remote(process)
        assert remote.lanes == lanes
        check_library(remote, precision, monkeypatch)
    assert process.returncode == 0


@pytest.mark.parametrize("build", HERE.builds if HERE else [], ids=lambda build: build.name)
def test_each_installed_build_that_this_processor_can_run(build, monkeypatch):
    if not cpu_features().issuperset(build.needs):
        pytest.skip(f"needs {', '.join(build.needs)}")
    kernels = library.KernelLibrary(build, builds.BUILT / builds.file_name(build, HERE))
    check_library(kernels, build.precision, monkeypatch)


@on_x86_linux
@pytest.mark.parametrize(
    ("precision", "flags", "lanes"),
    [("fp32", AVX512_LOGIC, 16), ("bf16", ["-DBF16"], 8), ("int16", ["-DINT16"], 8)],
    ids=["16 lanes", "emulated bf16", "int16"],
)
def test_no_kernel_steps_outside_its_memory(precision, flags, lanes, monkeypatch):
    require("clang++")
    compiler, *sanitizing = SANITIZED_CLANG
    source = builds.SOURCES / "library.cpp"
    command = [compiler, *builds.FLAGS, *sanitizing, "-mavx2", "-mfma", *flags]
    subprocess.run([*command, source, "-o", "library.so"], check=True)
    subprocess.run([*SANITIZED_CLANG, REMOTE, "-o", "remote"], check=True)
    check_remotely(["./remote", "./library.so"], precision, lanes, monkeypatch)


@on_x86_linux
@pytest.mark.parametrize("build", builds.ARM_BUILDS[:2], ids=lambda build: build.name)
def test_the_libraries_of_a_wheel_for_arm_under_qemu(build, monkeypatch, tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    builds.compile_one(build, builds.PLATFORMS["linux-aarch64"], tmp_path / "library.so")
    subprocess.run(["aarch64-linux-gnu-g++", *WARNINGS, REMOTE, "-o", "remote"], check=True)
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    check_remotely([*emulator, "./remote", "./library.so"], build.precision, 4, monkeypatch)


@on_x86_linux
@pytest.mark.parametrize(
    ("platform", "signature"), [("darwin-arm64", b"\xcf\xfa\xed\xfe"), ("windows-amd64", b"MZ")]
)
def test_they_compile_for_other_systems(platform, signature, tmp_path):
    target = builds.PLATFORMS[platform]
    path = tmp_path / f"library{target.suffix}"
    builds.compile_one(target.builds[0], target, path)
    assert path.read_bytes().startswith(signature)
    assert b"pack_filters" in path.read_bytes()


@on_x86_linux
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512-bf16", "vdpbf16ps"), ("avx512-int16", "vpdpwssd"), ("avxvnni-int16", "vpdpwssd")],
)
def test_a_build_multiplies_with_the_instruction_that_it_is_for(name, instruction):
    require("objdump")
    (path,) = builds.BUILT.glob(f"{name}-*")
    listing = subprocess.run(["objdump", "-d", path], capture_output=True, text=True).stdout
    assert instruction in listing
    assert ("zmm" in listing) == name.startswith("avx512")
