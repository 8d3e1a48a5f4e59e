"""The kernels under other compilers, for other processors, and under the sanitizers."""

import os
import platform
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

from resnetkit.backends.native import compiler, jobs, library

WARNINGS = ("-Wall", "-Wextra", "-Werror")
# In the order that remote.cpp numbers them.
KERNELS = ("pack_filters", "convolve", "batch_norm", "pointwise", "max_pool")
AVX2 = library.INSTRUCTION_FLAGS["avx2"]
AVX512 = library.INSTRUCTION_FLAGS["avx512"]
# AVX-512's vectors and panels, on any processor.
AVX512_LOGIC = ("-DLANES=16", "-DPANEL_VECTORS=4", "-Wno-psabi")
AVX512_BF16 = ("-DBF16", *library.BF16_EXTENSIONS["avx512"].flags)
NEON_BF16 = ("-DBF16", *library.BF16_EXTENSIONS["neon"].flags)
SANITIZERS = ("-O1", "-fsanitize=address")

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the cross compilers are for x86-64 Linux",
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


@pytest.mark.parametrize(
    ("program", "flags", "emulator", "lanes"),
    [
        pytest.param(
            "clang++",
            (*AVX2, *AVX512_LOGIC, *SANITIZERS),
            (),
            16,
            id="16 lanes under AddressSanitizer",
        ),
        pytest.param(
            "clang++",
            (*AVX2, "-DBF16", *SANITIZERS),
            (),
            8,
            id="emulated bf16 under AddressSanitizer",
        ),
        pytest.param(
            "aarch64-linux-gnu-g++", ("-static", "-O1"), ("qemu-aarch64",), 4, id="NEON under qemu"
        ),
        pytest.param(
            "aarch64-linux-gnu-g++",
            ("-static", "-O1", *NEON_BF16),
            ("qemu-aarch64",),
            4,
            id="NEON in bf16",
        ),
    ],
)
def test_another_build_computes_the_same(program, flags, emulator, lanes, monkeypatch):
    dtype = torch.bfloat16 if "-DBF16" in flags else torch.float32
    require(program, *emulator)
    source = Path(__file__).with_name("remote.cpp")
    command = [program, *compiler.FLAGS, *WARNINGS, *flags, "-I", compiler.SOURCES]
    subprocess.run([*command, source, "-o", "remote"], check=True)
    with subprocess.Popen(
        [*emulator, "./remote"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        remote = Remote(process)
        assert remote.lanes == lanes
        monkeypatch.setattr(library, "load", lambda dtype: remote)
        # Channels are padded for this build, not the processor's.
        monkeypatch.setattr(library.KernelLibrary, "lanes", lanes)
        torch.set_num_threads(2)
        for seed in range(2 * len(CONVOLUTIONS)):
            check_convolution(seed, dtype)
        for seed in range(len(PARTS)):
            check_part(seed, frozen=seed % 4 == 3, dtype=dtype)
        check_fused_convolution(0, 9, 16, 32, 16, 19, 3, 1, dtype)
    assert process.returncode == 0


def test_it_compiles_for_avx512_with_bf16(monkeypatch, tmp_path):
    require("g++")
    monkeypatch.setenv("CXX", "g++")
    compiler.compile_library(tmp_path / "library.so", (*AVX512, *AVX512_BF16, *WARNINGS))
    listing = subprocess.run(["objdump", "-d", "library.so"], capture_output=True, text=True).stdout
    assert "vdpbf16ps" in listing
