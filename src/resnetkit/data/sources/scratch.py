"""Room in the temporary folder for what is unpacked from a user's files.

Processes that open the same files share one copy, as under torchrun. Each holds a lock on a file of its own while it
uses the copy, and the last to finish removes it. What a killed process leaves is removed when the next one starts.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from resnetkit.core.errors import ResnetkitError

LAYOUT_VERSION = 1  # part of each copy's name, so that different releases never share one
MAX_BYTES = 500 * 10**9
# A file may unpack to this many times its own size, or to the allowance if that is more. Photos barely compress.
MAX_RATIO, ALLOWANCE_BYTES = 100, 10**9


class Scratch:
    """A private folder that lasts as long as this object. It is another folder whenever one of `originals` changes."""

    def __init__(self, originals: Sequence[Path]) -> None:
        with _explaining_a_full_disk():
            stats = [(path.resolve(), path.stat()) for path in originals]
            identity = [
                (path, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in stats
            ]
            root = _private_root()
            self.folder = (
                root / hashlib.sha256(ascii((LAYOUT_VERSION, identity)).encode()).hexdigest()[:16]
            )
            with FileLock(root / "lock"):
                self.folder.mkdir(exist_ok=True)
                in_use = FileLock(self.folder / f"{uuid.uuid4().hex}.user", thread_local=False)
                in_use.acquire()
                _remove_unused(root)
        weakref.finalize(self, _leave, root, in_use, os.getpid())

    def filled(self, name: str, fill: Callable[[Path], None]) -> Path:
        """The inner folder of that name, which `fill` writes unless some process has done so already."""
        target, partial = self.folder / name, self.folder / f"{name}.partial"
        with _explaining_a_full_disk(), FileLock(self.folder / f"{name}.lock"):
            if not target.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return target


class Budget:
    """Counts the bytes that come out of one file, and refuses it once they are too many."""

    def __init__(self, path: Path) -> None:
        self.path, self.spent = path, 0
        self.limit = min(MAX_BYTES, max(ALLOWANCE_BYTES, MAX_RATIO * path.stat().st_size))

    def expect(self, size: int) -> None:
        """Refuse early, by the size that a header states."""
        if self.spent + size > self.limit:
            raise ResnetkitError(
                f"{self.path} unpacks to more than {self.limit:,} bytes, the limit for a file of its size. "
                "If you trust it, unpack it yourself and give the folder."
            )

    def spend(self, size: int) -> None:
        self.expect(size)
        self.spent += size


def _private_root() -> Path:
    user = (
        os.getuid() if hasattr(os, "getuid") else 0
    )  # on Windows each user has a temporary folder of their own
    root = Path(tempfile.gettempdir()).resolve() / f"resnetkit-{user}"
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    if os.name == "posix" and (
        not stat.S_ISDIR(found.st_mode) or found.st_uid != user or found.st_mode & 0o022
    ):
        raise ResnetkitError(
            f"{root} is not a private folder of yours. Remove it, or point TMPDIR elsewhere."
        )
    return root


def _remove_unused(root: Path) -> None:
    for folder in filter(Path.is_dir, list(root.iterdir())):
        if not any(map(_is_held, folder.glob("*.user"))):
            shutil.rmtree(folder, ignore_errors=True)


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except TimeoutError:
        return True


def _leave(root: Path, in_use: FileLock, process: int) -> None:
    if process == os.getpid():  # a forked child shares its parent's lock
        # The wait is short because the garbage collector may call this in a thread that holds the root's lock.
        with contextlib.suppress(OSError):
            in_use.release()
            if root.exists():
                with FileLock(root / "lock", timeout=2):
                    _remove_unused(root)


@contextlib.contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResnetkitError(
            f"Cannot keep unpacked images in {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space, or point TMPDIR at a larger disk."
        ) from error
