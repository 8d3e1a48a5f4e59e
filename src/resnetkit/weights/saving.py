"""Writing a file or a folder of weights so that a failure, such as a full disk, leaves nothing behind."""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from resnetkit.core.files import write_atomically, writing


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
