"""Listing folders, without the files that operating systems leave in them."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem
from resnetkit.data.decode import SUFFIXES

CLUTTER = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "__pycache__",
    "icon\r",
}
MAX_DEPTH = 100  # folders inside one another


Names = tuple[list[str], list[str]]
_remembered: ContextVar[dict[Path, Names] | None] = ContextVar("listings", default=None)
_left_out: ContextVar[frozenset[Path]] = ContextVar("left out", default=frozenset())


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Within this, each folder is listed only once, however many readers look at it."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


@contextlib.contextmanager
def leaving_out(paths: Iterable[PathLike]) -> Iterator[None]:
    """Within this, no listing has these files and folders. They can still be opened by name."""
    token = _left_out.set(_left_out.get() | {Path(os.path.realpath(path)) for path in paths})
    try:
        yield
    finally:
        _left_out.reset(token)


def entries(folder: Path | str) -> Names:
    """The names of the folders and of the files in `folder`, sorted. A link that can't be followed counts as a file.

    Named pipes, sockets and devices are left out, since opening one can wait for ever.
    """
    if (remembered := _remembered.get()) is None:
        return _list(folder)
    if (key := Path(folder)) not in remembered:
        remembered[key] = _list(folder)
    folders, files = remembered[key]
    return folders.copy(), files.copy()


def _list(folder: Path | str) -> Names:
    folders: list[str] = []
    files: list[str] = []
    left_out = {
        path.name for path in _left_out.get() if path.parent == Path(os.path.realpath(folder))
    }
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if (
                    not entry.name.startswith(".")
                    and entry.name.lower() not in CLUTTER
                    and entry.name not in left_out
                ):
                    if (entry.is_symlink() and link_fault(Path(entry))) or entry.is_file():
                        files.append(entry.name)
                    elif entry.is_dir():
                        folders.append(entry.name)
    except OSError as error:
        raise ResnetkitError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return sorted(folders), sorted(files)


def link_fault(link: Path) -> str | None:
    """Why a symbolic link cannot be followed, if so."""
    if not link.exists():
        return f"a link to {link.readlink()}, which leads to no file or folder"
    if link.is_dir() and link.parent.resolve().is_relative_to(link.resolve()):
        return f"a link to {link.readlink()}, which is a folder that holds the link itself"
    return None


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def walk(root: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file under `root / prefix`, relative to `root`. Links are followed, except those that lead back up."""
    if prefix.count("/") > MAX_DEPTH:
        raise ResnetkitError(f"{root} has folders nested deeper than the limit of {MAX_DEPTH}.")
    real = (root / prefix).resolve()
    if real not in above:
        folders, files = entries(root / prefix)
        yield from (prefix + name for name in files)
        for name in folders:
            yield from walk(root, f"{prefix}{name}/", above | {real})


def levels(root: Path, depth: int) -> Iterator[tuple[str, list[str], list[str]]]:
    """The prefix, folders and files of each folder down to `depth`, nearest first. Locked folders are passed over."""
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        with contextlib.suppress(ResnetkitError):
            folders, files = entries(root / prefix)
            yield prefix, folders, files
            if prefix.count("/") < depth:
                waiting.extend(f"{prefix}{name}/" for name in folders)


def broken_links(root: Path, depth: int) -> list[Problem]:
    """Those down to `depth`, except links named as images, which are reported when the images are read."""
    problems = []
    for prefix, _, files in levels(root, depth):
        for name in files:
            if (
                not is_image(name)
                and (path := root / prefix / name).is_symlink()
                and (fault := link_fault(path))
            ):
                problems.append(Problem("broken-link", prefix + name, fault))
    return problems
