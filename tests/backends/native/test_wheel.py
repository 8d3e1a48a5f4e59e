"""Building the kernels into a wheel. A one-line source takes their place, to compile quickly."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT

from resnetkit.backends.native import builds, library

NATIVE = Path("src/resnetkit/backends/native")
SOURCE = 'extern "C" __attribute__((visibility("default"))) int vector_lanes() { return 3; }'

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Zig is slow to start elsewhere")


@pytest.fixture(autouse=True)
def project():
    (NATIVE / "kernels").mkdir(parents=True)
    Path("src/resnetkit/core").mkdir()
    names = ["pyproject.toml", "hatch_build.py", "README.md", ".gitignore", NATIVE / "builds.py"]
    for name in [*names, "src/resnetkit/__init__.py", "src/resnetkit/core/version.py"]:
        shutil.copy(ROOT / name, name)
    (NATIVE / "kernels/library.cpp").write_text(SOURCE)


def build(step="build_wheel", **variables):
    """Build as pip does, with no compiler on the path. Return the process."""
    script = f"import hatchling.build; hatchling.build.{step}('dist')"
    environment = os.environ | {"PATH": ""} | variables
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )


def unpacked_wheel():
    """Return the wheel's name, and the files of its folder of libraries."""
    (wheel,) = Path("dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("unpacked")
    return wheel.name, sorted(Path("unpacked/resnetkit/backends/native/built").iterdir())


def test_a_wheel_has_a_library_for_each_instruction_set_and_says_its_platform():
    target = builds.PLATFORMS[builds.this_platform()]
    assert build().returncode == 0
    name, files = unpacked_wheel()
    assert name.endswith(f"-py3-none-{target.wheel_tag}.whl")
    assert {path.name.rpartition("-")[0] for path in files} == {b.name for b in target.builds}
    assert library._open(files[0].absolute()).vector_lanes() == 3


def test_if_compiling_fails_the_wheel_is_still_built_and_keeps_the_reason():
    (NATIVE / "kernels/library.cpp").write_text("#error no luck")
    assert build().returncode == 0
    _, (failure,) = unpacked_wheel()
    with pytest.raises(library.NotInstalled, match=r"did not compile.*no luck"):
        library._open(failure.with_name("avx2-fp32.so"))
    # One that is built for other people must not pass for whole.
    assert "no luck" in build(RESNETKIT_PLATFORM=builds.this_platform()).stderr.splitlines()[-1]


def test_an_editable_install_keeps_only_the_libraries_of_its_present_sources():
    def installed_from(source):
        (NATIVE / "kernels/library.cpp").write_text(source)
        build("build_editable")
        return {path.name for path in (NATIVE / "built").iterdir()}

    assert installed_from("#error no luck") == {builds.FAILURE_FILE}
    first, second = installed_from(SOURCE), installed_from(SOURCE.replace("3", "4"))
    assert len(first) == len(second) > 1
    assert first.isdisjoint(second)
