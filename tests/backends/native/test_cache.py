"""Compiling on first use. A one-line source takes the kernels' place, to compile quickly."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from resnetkit.backends.native import compiler

# This runs the module by its path, so that it imports nothing else of the package.
OPEN_IN_A_NEW_PROCESS = """
import pathlib, runpy
open_library = runpy.run_path({module!r})["open_library"]
open_library.__globals__["SOURCES"] = pathlib.Path({sources!r})
assert open_library(()).answer() == 1
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch, kernels):
    (tmp_path / "sources").mkdir()
    monkeypatch.setattr(compiler, "SOURCES", tmp_path / "sources")
    monkeypatch.delenv("RESNETKIT_KERNEL_CACHE")
    path = tmp_path / "sources" / "library.cpp"
    path.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 1; }')
    return path


def cached():
    return sorted(compiler.cache_folder().iterdir())


def test_a_cached_library_needs_no_compiler(monkeypatch, tmp_path):
    compiler.open_library(())
    monkeypatch.setenv("PATH", "")
    assert compiler.open_library(()).answer() == 1
    assert [path.parent for path in cached()] == [tmp_path / "home" / "kernels"]


def test_other_sources_or_flags_are_compiled_anew(source):
    compiler.open_library(())
    source.write_text(source.read_text().replace("return 1", "return ANSWER"))
    assert [compiler.open_library([f"-DANSWER={answer}"]).answer() for answer in (2, 3)] == [2, 3]


def test_a_half_written_library_is_replaced_and_never_loaded():
    """Loading one would kill the process, so each attempt has its own."""
    script = OPEN_IN_A_NEW_PROCESS.format(module=compiler.__file__, sources=str(compiler.SOURCES))
    subprocess.run([sys.executable, "-c", script], check=True)
    (path,) = cached()
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 3])
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [path.read_bytes() for path in cached()] == [whole]


def test_several_can_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: compiler.open_library(()).answer(), range(3))) == [1, 1, 1]
    assert len(cached()) == 1


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, source):
    monkeypatch.setenv("RESNETKIT_KERNEL_CACHE", str(source / "under-a-file"))
    assert compiler.open_library(()).answer() == 1


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "", "no C.. compiler"),
        ("CXX", "absent++", "CXX names 'absent"),
        ("CXX", "false", "could not compile"),
    ],
)
def test_without_a_working_compiler_the_reason_is_given(monkeypatch, variable, value, reason):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(compiler.NoCompiler, match=reason):
        compiler.open_library(())
    assert cached() == []
