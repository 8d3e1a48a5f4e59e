"""Room in the temporary folder for what is unpacked from a user's files.

Processes that open the same files share one copy, as under torchrun. While a process uses the copy
it holds a lock on a `.user` file of its own in it, and the last to finish removes the copy. What a
killed process leaves is removed when the next one starts.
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
from resnetkit.core.files import rename

LAYOUT_VERSION = 1  # part of each copy's name, so that different releases never share one
# A file may unpack to a multiple of its own size, since photos barely compress, or to the allowance
# if that is more.
MAX_RATIO = 100
ALLOWANCE_BYTES = 10**9
MAX_BYTES = 500 * 10**9


class Scratch:
    """A private folder that lasts as long as this object.

    It is another folder whenever one of the files `originals` changes.
    """

    def __init__(self, originals: Sequence[Path]) -> None:
        with explaining_a_full_disk("unpacked images"):
            name = _folder_name(originals)
            root = _private_root()
            self.folder = root / name
            with FileLock(root / "lock"):
                self.folder.mkdir(exist_ok=True)
                in_use = FileLock(self.folder / f"{uuid.uuid4().hex}.user", thread_local=False)
                in_use.acquire()
                _remove_unused(root)
        weakref.finalize(self, _leave, root, in_use, os.getpid())

    def filled(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Return the inner folder `name`, which `fill` writes unless some process already has."""
        target, partial = self.folder / name, self.folder / f"{name}.partial"
        with explaining_a_full_disk("unpacked images"), FileLock(self.folder / f"{name}.lock"):
            if not target.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    rename(partial, target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return target


class Budget:
    """Counts the bytes that come out of one file, and refuses the file once they are too many."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spent = 0
        self.limit = min(MAX_BYTES, max(ALLOWANCE_BYTES, MAX_RATIO * path.stat().st_size))

    def expect(self, size: int) -> None:
        """Refuse the file early if `size` more bytes, as a header states, would be too many."""
        if self.spent + size > self.limit:
            raise ResnetkitError(
                f"{self.path} unpacks to more than {self.limit:,} bytes, the limit for a file of "
                "its size. If you trust it, unpack it yourself and give the folder."
            )

    def spend(self, size: int) -> None:
        """Count `size` more bytes, or refuse the file."""
        self.expect(size)
        self.spent += size


@contextlib.contextmanager
def explaining_a_full_disk(contents: str) -> Iterator[None]:
    """Turn a failure to write `contents` in the temporary folder into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise ResnetkitError(
            f"Cannot keep {contents} in {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space, or point TMPDIR at a larger disk."
        ) from error


def _folder_name(originals: Sequence[Path]) -> str:
    """Return a digest of these files' places, sizes and times."""
    identities = []
    for path in originals:
        status = path.stat()
        identities.append((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(ascii((LAYOUT_VERSION, identities)).encode()).hexdigest()[:16]


def _private_root() -> Path:
    """Return the folder of all this user's copies, provided that nobody else can write there."""
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows has a temporary folder per user
    root = Path(tempfile.gettempdir()).resolve() / f"resnetkit-{user}"
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    is_own_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == user
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if os.name == "posix" and (not is_own_folder or others_can_write):
        raise ResnetkitError(
            f"{root} is not a private folder of yours. Remove it, or point TMPDIR elsewhere."
        )
    return root


def _remove_unused(root: Path) -> None:
    for folder in list(root.iterdir()):
        if folder.is_dir() and not any(map(_is_locked, folder.glob("*.user"))):
            shutil.rmtree(folder, ignore_errors=True)


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except TimeoutError:
        return True


def _leave(root: Path, in_use: FileLock, process: int) -> None:
    """Stop using a copy, and remove it if no other process uses it."""
    if process != os.getpid():  # a forked child shares its parent's lock
        return
    with contextlib.suppress(OSError):
        in_use.release()
        if root.exists():
            # The wait is short, since the garbage collector may call this while the lock is held.
            with FileLock(root / "lock", timeout=2):
                _remove_unused(root)
