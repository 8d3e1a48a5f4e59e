"""Writing files so that a crash leaves the old content or the new, and nothing is overwritten by accident."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from resnetkit.core.errors import ResnetkitError

PathLike = str | os.PathLike[str]
T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResnetkitError(
            f"Cannot write {path}: {error.strerror}. Nothing already saved was changed."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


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
    """A new file that is whole after every `append`. It starts with `head` and ends with `tail`."""

    def __init__(self, path: Path, head: bytes, tail: bytes = b"") -> None:
        self.path, self.head, self.tail = path, head, tail
        self.length: int | None = None  # without the tail. The first `append` makes the file.

    def append(self, content: bytes) -> None:
        with writing(self.path):
            if self.length is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(exist_ok=False)
                self.length, content = 0, self.head + content
            try:
                self._write_end(content)
            except OSError:  # a full disk takes part of the content
                self._write_end(b"") if self.length else self.path.unlink()
                raise
        self.length += len(content)

    def _write_end(self, content: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.length or 0)
            file.write(content + self.tail)
            file.truncate()


def writable(path: Path) -> Path:
    """`path`, provided that the nearest folder above it takes a new file. Nothing is left there."""
    with writing(path):
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"trial")
    return path


def as_list(paths: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())


def unused(path: PathLike) -> Path:
    """`path`, provided that nothing is there yet."""
    if os.path.lexists(Path(path)):
        raise ResnetkitError(
            f"{Path(path)} already exists, and is never overwritten. Choose another name."
        )
    return Path(path)


def occupied(folder: Path) -> bool:
    """Whether anything but an empty folder is there."""
    with writing(folder):
        return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


@dataclass(frozen=True)
class Versioned:
    """The one key that every version of a stored format has."""

    format: int

    def require(self, version: int, kind: str, source: object) -> None:
        if self.format != version:
            raise ResnetkitError(
                f"{source} has {kind} format {self.format}, and this release reads {version}. Upgrade."
            )


def to_json(value: object, indent: int | None = None) -> str:
    """Written by the standard library, which unlike pydantic can escape file names that are not valid Unicode."""
    return json.dumps(_adapter(type(value)).dump_python(value), indent=indent)


def from_json(text: str | bytes, kind: type[T]) -> T:
    return _adapter(kind).validate_python(json.loads(text))


def write_json(path: Path, value: object) -> None:
    write_atomically(path, to_json(value, indent=1).encode() + b"\n")


def read_json(path: Path, kind: type[T], lines: bool = False) -> T:
    try:
        content = path.read_bytes()
        return from_json(b"[%b]" % b",".join(content.splitlines()) if lines else content, kind)
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ResnetkitError(
            f"{path} is damaged: {explain(error)}. Restore it from a copy."
        ) from error


def explain(error: Exception) -> str:
    """One line for a parsing or validation error."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
