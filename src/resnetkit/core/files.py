"""Safe writing of files, and JSON to and from typed values.

A crash leaves a file's old content or its new, and nothing is overwritten by accident.
"""

import contextlib
import functools
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from resnetkit.core.errors import ResnetkitError

PathLike = str | os.PathLike[str]
T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)

IS_WINDOWS = sys.platform == "win32"
PAUSES_FOR_OPEN_FILE = (0.01, 0.05, 0.2, 0.75, 2)  # in seconds
# What Windows does not take in the name of a file or folder, and the names of its devices.
WINDOWS_RESERVED_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f]|[. ]$')
WINDOWS_DEVICE = re.compile(
    r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE
)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a refusal that names `path`."""
    try:
        yield
    except OSError as error:
        raise ResnetkitError(
            f"Cannot write {path}: {error.strerror}. Nothing already saved was changed."
        ) from error


def rename(source: Path, target: Path) -> None:
    """Rename a file or folder, replacing any file at `target`.

    Windows refuses while either is open, as a new file briefly is in a virus scanner, an indexer
    or a program that syncs the folder. So there it is tried for a few seconds.
    """
    if not IS_WINDOWS:
        source.replace(target)
        return
    for seconds in PAUSES_FOR_OPEN_FILE:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    try:
        source.replace(target)
    except PermissionError as error:
        reason = "it is read-only, or open in another program that must be closed first"
        raise PermissionError(error.errno, reason, str(target)) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` under a temporary name, sync it and rename it to `path`."""
    temporary = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            rename(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def temporary_file(folder: Path) -> Iterator[Path]:
    """Yield a new empty file in `folder`, and remove it afterwards unless it was renamed.

    On Windows, `tempfile` takes a refusal for a clash of names, and tries two billion others.
    """
    path = folder / f".{uuid.uuid4().hex}.partial"
    path.touch(exist_ok=False)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def removing_new_folders_on_failure(path: Path) -> Iterator[None]:
    """If the block fails, remove the folders above `path` that it made and left empty."""
    new_folders = [folder for folder in path.absolute().parents if not os.path.lexists(folder)]
    try:
        yield
    except BaseException:
        for folder in new_folders:  # the innermost comes first
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


class GrowingFile:
    """A new file that is valid after every `append`: it starts with `head` and ends with `tail`."""

    def __init__(self, path: Path, head: bytes, tail: bytes = b"") -> None:
        self.path = path
        self.head = head
        self.tail = tail
        self.length: int | None = None  # without the tail; None until the file is created

    def append(self, content: bytes) -> None:
        """Insert `content` before the tail. The first call creates the file."""
        with writing(self.path):
            if self.length is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(exist_ok=False)
                self.length = 0
                content = self.head + content
            try:
                self._write_end(content)
            except OSError:
                # A full disk takes part of the content, so go back to the last valid state.
                if self.length:
                    self._write_end(b"")
                else:
                    self.path.unlink()
                raise
        self.length += len(content)

    def _write_end(self, content: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.length or 0)
            file.write(content + self.tail)
            file.truncate()


def own_folder(name: str) -> Path:
    """Return a folder under RESNETKIT_HOME, for what is kept between runs. It may not exist."""
    return Path(os.environ.get("RESNETKIT_HOME") or Path.home() / ".cache" / "resnetkit", name)


def writable(path: Path) -> Path:
    """Return `path`, after checking that the nearest existing folder above it takes a new file."""
    with writing(path):
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        with temporary_file(folder) as trial:
            trial.write_bytes(b"trial")
    return path


def is_possible_name(name: str) -> bool:
    """Return whether this system can give a file this name. Only Windows reserves any."""
    is_reserved = WINDOWS_RESERVED_CHARACTERS.search(name) or WINDOWS_DEVICE.match(name)
    return not (IS_WINDOWS and is_reserved)


def as_list(paths: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    """Return no path, one path or several as a list."""
    if isinstance(paths, str | os.PathLike):
        return [paths]
    return list(paths or ())


def unused(path: PathLike) -> Path:
    """Return `path`, after checking that nothing is there yet."""
    path = Path(path)
    if os.path.lexists(path):
        raise ResnetkitError(
            f"{path} already exists, and is never overwritten. Choose another name."
        )
    return path


def occupied(folder: Path) -> bool:
    """Return whether anything but an empty folder is at this path."""
    with writing(folder):
        return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


@dataclass(frozen=True)
class Versioned:
    """The one key that every version of a stored format has."""

    format: int

    def require(self, version: int, kind: str, source: object) -> None:
        """Refuse `source` unless its format is `version`. `kind` names the format."""
        if self.format != version:
            raise ResnetkitError(
                f"{source} has {kind} format {self.format}, and this release reads {version}. "
                "Upgrade."
            )


def to_json(value: object, indent: int | None = None) -> str:
    """Return `value`, which may hold dataclasses and pydantic models, as JSON.

    The standard library writes the text, since pydantic cannot escape a file name that is not
    valid Unicode.
    """
    return json.dumps(_adapter(type(value)).dump_python(value), indent=indent)


def from_json(text: str | bytes, kind: type[T]) -> T:
    """Parse JSON and validate it as a value of the type `kind`."""
    return _adapter(kind).validate_python(json.loads(text))


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as indented JSON, atomically."""
    write_atomically(path, to_json(value, indent=1).encode() + b"\n")


def read_json(path: Path, kind: type[T], lines: bool = False) -> T:
    """Read a value of the type `kind`. With `lines`, it is a list with an item on each line."""
    try:
        content = path.read_bytes()
        if lines:
            content = b"[" + b",".join(content.splitlines()) + b"]"
        return from_json(content, kind)
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ResnetkitError(
            f"{path} is damaged: {explain(error)}. Restore it from a copy."
        ) from error


def explain(error: Exception) -> str:
    """Return a parsing or validation error as one line."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
