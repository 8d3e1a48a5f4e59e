"""From the names in a label file to image files."""

import functools
import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.classes import tidy
from resnetkit.data.readers.directories import is_image, levels
from resnetkit.data.readers.names import ANNOTATION_WORDS, is_annotation_folder, split_of, words

SEARCH_DEPTH = 5  # folders below the data's own
SEARCHED_FOLDERS = 100_000
FOREIGN_PATH = re.compile(r"/|[A-Za-z][A-Za-z0-9]*:/")  # absolute, on a Windows drive, or a URL


def normalised(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _folded(name: str) -> str:
    return tidy(name).casefold()


def _key(name: str) -> str:
    """What survives a spreadsheet, which drops leading zeros, and converting the images to another format."""
    return _folded(_stem(name.rpartition("/")[2])).lstrip("0")


# Ways to compare a listed name with a file's name, from the strictest.
SPELLINGS: tuple[Callable[[str, str], bool], ...] = (
    lambda name, file: _folded(name) in (_folded(file), _folded(_stem(file))),
    lambda name, file: True,
)


class Locator:
    """Finds images for the data in `root`, and gives their paths relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for prefix, _, files in itertools.islice(levels(self.root, SEARCH_DEPTH), SEARCHED_FOLDERS):
            for file in filter(is_image, files):
                paths[_key(file)].append(prefix + file)
        return dict(paths)

    def could_name(self, cell: str) -> bool:
        return bool(cell) and _key(normalised(cell)) in self._index

    def has_paths(self, table: Path, cells: list[str]) -> bool:
        """Whether the first cells are paths from the table's folder, which saves searching for the images."""
        return bool(
            self._under(os.path.relpath(table.parent, self.root), list(map(normalised, cells[:20])))
        )

    def locate(
        self, table: Path, names: Collection[str], split: str | None = None
    ) -> dict[str, str]:
        """The path of each of the normalised `names` that has a file. `split` settles names that two splits share."""
        prefix = Path(os.path.relpath(table.parent, self.root)).as_posix()
        for base in dict.fromkeys((prefix, ".")):
            if found := self._under(base, names):
                return found | self._spelt_otherwise(base, names, found)
        # `predict --csv` writes paths from the working folder, and a table in labels/ may start from the folder above.
        outside = [
            os.path.relpath(base, self.root.resolve())
            for base in (self.root.resolve().parent, Path.cwd())
        ]
        for base in outside if any("/" in name for name in names) else ():
            if found := self._under(base, names):
                return found
        for same in SPELLINGS:
            if found := self._search(table, names, split, same):
                return found
        return self._under(outside[1], list(filter(is_image, names))) or self._beside_root(
            table, names, split
        )

    def _beside_root(
        self, table: Path, names: Collection[str], split: str | None
    ) -> dict[str, str]:
        """A table in labels/ that is given as DATA has its images in a folder next to that one."""
        root = self.root.resolve()
        if self._index or ANNOTATION_WORDS.isdisjoint(words(root.name)):
            return {}
        found = Locator(root.parent)._search(table, names, split, SPELLINGS[0])
        return {name: f"../{path}" for name, path in found.items()}

    def _under(self, base: str, names: Collection[str]) -> dict[str, str]:
        base, root = Path(base).as_posix(), str(self.root)
        paths = {name: posixpath.normpath(posixpath.join(base, name)) for name in names}
        # Unlike Path.is_file, this answers False for a cell that is too long to be a name.
        return {
            name: path for name, path in paths.items() if os.path.isfile(os.path.join(root, path))
        }  # noqa: PTH113, PTH118

    def _spelt_otherwise(
        self, base: str, names: Collection[str], found: dict[str, str]
    ) -> dict[str, str]:
        """The other names' files, as a Mac would find them: in any letter case, and however accents are stored."""
        taken, others = set(found.values()), {}
        for name in itertools.filterfalse(found.__contains__, names):
            wanted = _folded(posixpath.normpath(posixpath.join(base, name)))
            paths = [path for path in self._index.get(_key(name), ()) if _folded(path) == wanted]
            if len(paths) == 1 and paths[0] not in taken:
                others[name] = paths[0]
                taken.add(paths[0])
        return others

    def _search(
        self,
        table: Path,
        names: Collection[str],
        split: str | None,
        same: Callable[[str, str], bool],
    ) -> dict[str, str]:
        options = {}
        for name in names:
            last = name.rpartition("/")[2]
            paths = [
                path
                for path in self._index.get(_key(name), ())
                if same(last, path.rpartition("/")[2])
            ]
            options[name] = _by_folders(name, paths)
        if not any(options.values()):  # paths from another computer, whose folders tell nothing
            options = {
                name: self._index.get(_key(name), []) for name in names if FOREIGN_PATH.match(name)
            }
        if split and any(len(paths) > 1 and _in_split(paths, split) for paths in options.values()):
            # The splits number their images alike, so an image that is missing here must not be taken from another.
            options = {name: _in_split(paths, split) for name, paths in options.items()}
        found = {name: _one(table, name, paths) for name, paths in options.items() if paths}
        first: dict[str, str] = {}
        for name, path in found.items():
            if _stem(other := first.setdefault(path, name)) != _stem(name):
                raise ResnetkitError(
                    f"In {table}, both '{other}' and '{name}' could be {path}. Correct the paths."
                )
        return found


def _by_folders(name: str, paths: list[str]) -> list[str]:
    """The paths whose last folders agree best with the name's. If it has folders, at least one must agree."""
    if not (wanted := name.casefold().split("/")[-2::-1]):
        return paths
    agreements = (map(str.__eq__, wanted, path.casefold().split("/")[-2::-1]) for path in paths)
    shared = [sum(itertools.takewhile(bool, agreeing)) for agreeing in agreements]
    best = max(shared, default=0)
    return [path for path, count in zip(paths, shared, strict=True) if count == best > 0]


def _in_split(paths: list[str], split: str) -> list[str]:
    return [path for path in paths if split in map(split_of, path.split("/")[:-1])]


def _one(table: Path, name: str, paths: list[str]) -> str:
    preferences: tuple[Callable[[str], bool], ...] = (
        lambda path: (
            name.rpartition("/")[2] in (path.rpartition("/")[2], _stem(path.rpartition("/")[2]))
        ),
        lambda path: (
            not any(map(is_annotation_folder, path.split("/")[:-1]))
        ),  # a mask has its image's name
        lambda path: path.count("/") <= 1 and not any(map(split_of, path.split("/")[:-1])),
    )
    for preferred in preferences if len(paths) > 1 else ():
        paths = list(filter(preferred, paths)) or paths
    if len(paths) > 1:
        raise ResnetkitError(
            f"In {table}, '{name}' could be {listing(paths)}. List each image's path."
        )
    return paths[0]
