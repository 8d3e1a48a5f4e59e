"""The files under a folder, without those that operating systems leave there.

Throughout the package, a *name* is a path from a tree's root with forward slashes, and a *prefix*
is a folder's name with its closing slash, or "" for the root.
"""

import functools
import itertools
import os
import posixpath
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem
from resnetkit.data import decode

T = TypeVar("T")

CLUTTER = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "__pycache__",
    "icon\r",
}
MAY_IGNORE_CASE = sys.platform in ("win32", "darwin")  # in the names of files
MAX_DEPTH = 100  # folders inside one another
# Bounds on the search for images, since a table that is given as DATA may lie in a home folder.
SEARCH_DEPTH, SEARCHED_FOLDERS = 8, 100_000


def is_image(name: str) -> bool:
    return name.lower().endswith(decode.SUFFIXES)


def folder_of(name: str) -> str:
    """Return the prefix of the folder that holds `name`."""
    return name[: name.rfind("/") + 1]


def file_name(name: str) -> str:
    """Return the last part of a name, or of a prefix."""
    return name.rstrip("/").rpartition("/")[2]


def without_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]


def normalised(path: str) -> str:
    """Return a path that may have been written on Windows, with forward slashes and no `./`."""
    return posixpath.normpath(path.replace("\\", "/"))


@dataclass(frozen=True)
class _Entries:
    folders: list[str]
    files: list[str]
    broken_links: list[str]  # they count among the files too

    @functools.cached_property
    def other_than_images(self) -> list[str]:
        return [name for name in self.files if not is_image(name)]

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """Each name, by itself and by its lower case."""
        names = self.folders + self.files
        return {name.lower(): name for name in names} | {name: name for name in names}


@dataclass(frozen=True)
class Tree:
    """A folder whose listings are read once, however many formats look at them."""

    root: Path
    file: str | None = None  # if DATA is one file of the folder, its name
    left_out: frozenset[Path] = frozenset()  # real paths that no listing has
    _listings: dict[str, _Entries] = field(default_factory=dict, repr=False, compare=False)
    _derived: dict[object, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, path: Path, left_out: Iterable[PathLike] = ()) -> Self:
        """Return the tree of a folder, or of the folder around a file."""
        real_paths = frozenset(Path(os.path.realpath(other)) for other in left_out)
        if path.is_dir():
            return cls(path, None, real_paths)
        return cls(path.parent, path.name, real_paths)

    @property
    def path(self) -> Path:
        """The folder or file that was given."""
        return self.root / (self.file or "")

    def inside(self, prefix: str) -> Self:
        return replace(self, root=self.root / prefix, file=None)

    def above(self) -> Self:
        """Return the tree of the parent folder. It stands for the same file, if this one does."""
        root = self.root.absolute()
        file = f"{root.name}/{self.file}" if self.file else None
        return replace(self, root=root.parent, file=file)

    def derived(self, build: Callable[["Tree"], T]) -> T:
        """Return what `build` makes of this folder. It is called only the first time."""
        key = self.root, build
        if key not in self._derived:
            self._derived[key] = build(self)
        return cast(T, self._derived[key])

    def folders(self, prefix: str = "") -> list[str]:
        """Return the sorted names of the folders in one folder."""
        return list(self._entries(prefix).folders)

    def files(self, prefix: str = "", *endings: str) -> list[str]:
        """Return the sorted names of the files in one folder, or of those with these endings."""
        entries = self._entries(prefix)
        if not endings:
            return list(entries.files)
        # Every format looks for its label files, which need not take long among many images.
        files = entries.files if any(map(is_image, endings)) else entries.other_than_images
        return [name for name in files if name.lower().endswith(endings)]

    def images_in(self, prefix: str = "") -> list[str]:
        return self.files(prefix, *decode.SUFFIXES)

    def child(self, prefix: str, options: Iterable[str]) -> str | None:
        """Return the prefix of the first of the lower-case `options` that is a folder here."""
        spellings = {name.lower(): name for name in self.folders(prefix)}
        for option in options:
            if option in spellings:
                return f"{prefix}{spellings[option]}/"
        return None

    def relative(self, path: str) -> str:
        """Return the shortest name of a path, which may be absolute or may leave the root.

        A path on another of Windows' drives stays absolute.
        """
        if not (os.path.isabs(path) or path.startswith("..")):  # noqa: PTH117 - a Path is slow
            return path
        try:
            return Path(os.path.relpath(self.root / path, self.root)).as_posix()
        except ValueError:
            return Path(os.path.normpath(self.root / path)).as_posix()

    def as_listed(self, name: str) -> str:
        """Return the name of a file or folder that exists, in the letter case of the listings.

        Where the system ignores case, a label file's spelling would otherwise pass for another
        image. A path that leaves the root stays as it is.
        """
        if not MAY_IGNORE_CASE or os.path.isabs(name) or name.startswith(".."):  # noqa: PTH117
            return name
        prefix = ""
        for part in name.split("/"):
            spellings = self._entries(prefix).spellings
            prefix += (spellings.get(part) or spellings.get(part.lower(), part)) + "/"
        return prefix.removesuffix("/")

    def has_file(self, name: str) -> bool:
        # Unlike Path.is_file, this answers False for text that is too long to be a name.
        return os.path.isfile(os.path.join(self.root, name))  # noqa: PTH113, PTH118

    def has_folder(self, prefix: str) -> bool:
        return os.path.isdir(os.path.join(self.root, prefix))  # noqa: PTH112, PTH118

    def walk(self, prefix: str = "") -> Iterator[str]:
        """Yield the name of every file under a folder. Links are followed, unless they lead up."""
        above = {(self.root / parent).resolve() for parent in Path(prefix).parents}
        return self._walk(prefix, frozenset(above))

    def images_under(self, prefix: str = "") -> list[str]:
        return [name for name in self.walk(prefix) if is_image(name)]

    def has_images(self, prefix: str = "") -> bool:
        return any(is_image(name) for name in self.walk(prefix))

    def levels(self, depth: int) -> Iterator[str]:
        """Yield each prefix down to `depth`, the nearest first. Locked folders are passed over."""
        waiting = deque([""])
        while waiting:
            prefix = waiting.popleft()
            try:
                folders = self.folders(prefix)
            except ResnetkitError:
                continue
            yield prefix
            if prefix.count("/") < depth:
                waiting.extend(f"{prefix}{name}/" for name in folders)

    @functools.cached_property
    def searchable_images(self) -> list[str]:
        """The images among which a label file's names are looked for."""
        images: list[str] = []
        for prefix in itertools.islice(self.levels(SEARCH_DEPTH), SEARCHED_FOLDERS):
            images.extend(prefix + name for name in self.images_in(prefix))
        return images

    def broken_links(self, depth: int) -> list[Problem]:
        """Return those down to `depth`. A link with an image's name is reported when it is read."""
        problems = []
        for prefix in self.levels(depth):
            for name in self._entries(prefix).broken_links:
                if not is_image(name):
                    fault = _link_fault(self.root / prefix / name)
                    problems.append(Problem("broken-link", prefix + name, fault))
        return problems

    def _walk(self, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        if prefix.count("/") > MAX_DEPTH:
            raise ResnetkitError(
                f"{self.root} has folders nested deeper than the limit of {MAX_DEPTH}."
            )
        real_path = (self.root / prefix).resolve()
        if real_path in above:
            return
        yield from (prefix + name for name in self.files(prefix))
        for name in self.folders(prefix):
            yield from self._walk(f"{prefix}{name}/", above | {real_path})

    def _entries(self, prefix: str) -> _Entries:
        folder = os.path.join(self.root, prefix)  # noqa: PTH118 - much quicker than a Path
        if folder not in self._listings:
            self._listings[folder] = self._list(Path(folder))
        return self._listings[folder]

    def _list(self, folder: Path) -> _Entries:
        """List a folder without its pipes, sockets and devices, which can block for ever."""
        hidden = {path.name for path in self.left_out if path.parent == folder.resolve()}
        folders, files, broken_links = [], [], []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name.startswith(".") or name.lower() in CLUTTER or name in hidden:
                        continue
                    if entry.is_symlink() and _link_fault(Path(entry)):
                        broken_links.append(name)
                    elif entry.is_file():
                        files.append(name)
                    elif entry.is_dir():
                        folders.append(name)
        except OSError as error:
            raise ResnetkitError(f"Cannot list {error.filename}: {error.strerror}.") from error
        return _Entries(sorted(folders), sorted(files + broken_links), sorted(broken_links))


def _link_fault(link: Path) -> str:
    """Return why a symbolic link cannot be followed, or "" if it can."""
    if not link.exists():
        return f"a link to {link.readlink()}, which leads to no file or folder"
    if link.is_dir() and link.parent.resolve().is_relative_to(link.resolve()):
        return f"a link to {link.readlink()}, which is a folder that holds the link itself"
    return ""
