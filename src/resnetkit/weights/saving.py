"""Writing a file or a folder of weights so that a failure, such as a full disk, leaves nothing behind."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from resnetkit.core.files import write_atomically, writing


@contextlib.contextmanager
def removing_new_folders_on_failure(path: Path) -> Iterator[None]:
    """If the block fails, removes the folders above `path` that it made and left empty."""
    new_folders = [folder for folder in path.absolute().parents if not os.path.lexists(folder)]
    try:
        yield
    except BaseException:
        for folder in new_folders:  # the innermost comes first
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files`, by their names, into a new folder. It gets its name only once it is whole."""
    unfinished = folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        for name, content in files.items():
            write_atomically(unfinished / name, content)
        with writing(folder):
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
