"""Compiles the native CPU kernels into the wheel, or beside their sources in an editable install.

If they do not compile, the install goes on. resnetkit then runs on PyTorch's operators, and says
why. RESNETKIT_PLATFORM builds for another platform: one of the keys of PLATFORMS in builds.py.
"""

import contextlib
import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE_ROOT = Path(__file__).with_name("src")
builds = SimpleNamespace(**runpy.run_path(str(SOURCE_ROOT / "resnetkit/backends/native/builds.py")))


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        requested = os.environ.get("RESNETKIT_PLATFORM")
        if requested and requested not in builds.PLATFORMS:
            raise ValueError(f"RESNETKIT_PLATFORM must be one of {', '.join(builds.PLATFORMS)}.")
        target = builds.PLATFORMS.get(requested or builds.this_platform())
        if target is None:
            return

        is_editable = version == "editable"
        folder = builds.BUILT if is_editable else Path(self.root, "build", target.wheel_tag)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            files = builds.compile_all(target, folder)
        except (builds.BuildError, OSError) as error:
            if requested:  # a wheel for others is no use without its kernels
                raise
            self.app.display_warning(f"The native CPU kernels did not compile: {error}")
            files = [folder / builds.FAILURE_FILE]
            files[0].write_text(str(error), encoding="utf-8")
        for path in folder.iterdir():
            if path.is_file() and path not in files:  # of earlier sources
                with contextlib.suppress(OSError):  # Windows keeps a library that is in use
                    path.unlink()

        if not is_editable:
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{target.wheel_tag}"
            for path in files:
                in_wheel = builds.BUILT.relative_to(SOURCE_ROOT) / path.name
                build_data["force_include"][str(path)] = in_wheel.as_posix()
