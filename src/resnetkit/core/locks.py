"""Keeping a second process out of a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import writing


@contextlib.contextmanager
def locked(path: Path, folder: Path, refusal: str) -> Iterator[None]:
    """Hold the lock file at `path` for a block, or raise `refusal` if another process has it.

    The file stays afterwards, as the mark that resnetkit made `folder`.
    """
    lock = FileLock(path, blocking=False)
    with writing(folder):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ResnetkitError(refusal) from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            path.touch()  # on Windows, filelock has just deleted it
