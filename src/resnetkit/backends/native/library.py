"""The compiled kernels for this processor, called through ctypes."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from resnetkit.backends.native import builds, jobs
from resnetkit.runtime import cpu_features


class Unavailable(Exception):
    """The kernels cannot run here. The message completes "The back end native cannot run: ..."."""


class NotInstalled(Unavailable):
    """This machine could run the kernels, but the install has none that load."""


class KernelLibrary:
    """One build of the kernels, loaded."""

    def __init__(self, build: builds.Build, path: Path) -> None:
        self.build = build
        self.path = path
        self.compiled = _open(path)
        self.openmp_launcher = _openmp_launcher()
        self.lanes: int = self.compiled.vector_lanes()  # the floats in a vector
        self.panel: int = self.compiled.panel_channels()  # the output channels computed together

    def call(self, kernel: str, job: tuple[object, ...]) -> None:
        """Run a kernel on as many threads as torch uses. Other Python threads go on meanwhile."""
        threads = array("q", (self.openmp_launcher, torch.get_num_threads()))  # C++'s Threads
        words = array("q", jobs.words(job))
        failed = getattr(self.compiled, kernel)(threads.tobytes(), words.tobytes())
        if failed:
            raise MemoryError("The native kernels could not allocate their working memory.")


@functools.cache
def load(precision: str) -> KernelLibrary:
    """Return this processor's fastest library for `precision`, or raise Unavailable."""
    target = builds.PLATFORMS.get(builds.this_platform())
    if target is None:
        raise Unavailable(f"it has no kernels for {builds.this_platform()}")
    features = cpu_features()
    for build in target.builds:
        if build.precision == precision and features.issuperset(build.needs):
            return KernelLibrary(build, builds.BUILT / builds.file_name(build, target))
    raise Unavailable(f"it has no kernels in {precision} for this processor")


def for_maps(dtype: torch.dtype) -> KernelLibrary:
    """Return the library that computes in the type that the maps are stored in."""
    return load("bf16" if dtype == torch.bfloat16 else "fp32")


def lanes() -> int:
    """Return the length of the widest vectors in use. Channels are taken in multiples of it."""
    return load("fp32").lanes


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `backward` refuse `create_graph=True`, since the kernels have no second derivatives.

    torch's `once_differentiable` can let that pass, and a penalty on gradients then lacks terms.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The native kernels have no second derivatives. For create_graph=True, call the "
                "original module in place of the accelerated one."
            )
        return backward(ctx, *gradients)

    return checked


def _open(path: Path) -> ctypes.CDLL:
    failure = path.with_name(builds.FAILURE_FILE)
    if failure.exists():
        reason = failure.read_text(encoding="utf-8")
        raise NotInstalled(f"its kernels did not compile when resnetkit was installed ({reason})")
    if not path.exists():
        raise NotInstalled("its kernels have not been compiled from these sources")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise NotInstalled(f"its kernels do not load ({error})") from error


def _openmp_launcher() -> int:
    """Return the address that starts torch's OpenMP threads. See `Team` in kernels/threads.h."""
    try:
        if sys.platform == "win32":
            launcher = ctypes.CDLL("libiomp5md.dll")["__kmpc_fork_call"]  # torch has loaded it
        else:
            launcher = ctypes.CDLL(torch._C.__file__)["GOMP_parallel"]
    except (OSError, AttributeError) as error:
        raise Unavailable("this build of PyTorch has no OpenMP threads to share") from error
    return ctypes.cast(launcher, ctypes.c_void_p).value or 0
