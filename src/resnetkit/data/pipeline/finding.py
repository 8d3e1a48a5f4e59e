"""Step 1: from the image names that label files give to the image files.

Such names are often stale: another computer's path, a URL, an id with no suffix, or a name that a
spreadsheet or an upload has changed. A name is first tried as a path. Failing that, it is looked
for among the images under the data's folder. An image that is lost is never replaced by its
namesake in another folder or split, and a name that fits two files equally is refused.
"""

import enum
import filecmp
import functools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.pipeline.records import Inventory
from resnetkit.data.tree import Tree, file_name, folder_of, is_image, normalised, without_suffix

FOREIGN_PATH = re.compile(r"/|[A-Za-z][A-Za-z0-9]*:/")  # absolute, on a Windows drive, or a URL
# Label Studio's, before each uploaded file's name.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
EXPORTS_IMAGE_FOLDERS = ("images", "jpegimages")  # tools may put previews of the same names beside
FOLDERS_ABOVE = 3  # from which a relative path may start
PATHS_TRIED = 20  # cells of a column, to see whether they are paths


class Likeness(enum.IntEnum):
    """How closely a written name is spelt like a file's."""

    LOOSE = 1  # apart from the suffix, leading zeros, punctuation or an upload's prefix
    OTHER_CASE = 2  # apart from letter case, and how accents are stored
    EXACT = 3  # with the file's suffix, or with none


def find_images(inventory: Inventory) -> None:
    """Give each item the name of its image's file, or mark it as missing and report it."""
    if inventory.are_images_found:
        return
    finder = ImageFinder(inventory.tree, inventory.paths_may_start_outside)
    batches = defaultdict(list)
    for item in inventory.items:
        batches[item.origin, item.split].append(item.image)
    files = {batch: finder.find(names, *batch) for batch, names in batches.items()}

    missing: dict[str, str] = {}  # the first file that lists each
    for item in inventory.items:
        file = files[item.origin, item.split].get(item.image)
        if file is None:
            item.is_missing = True
            missing.setdefault(normalised(item.image), item.origin)
        else:
            # Stored runs know an image by its name, which is as written for whole images' labels.
            item.image = inventory.tree.relative(file) if inventory.has_objects else file
    for name, origin in missing.items():
        inventory.report("missing", name, f"listed in {origin}, but not found")
    inventory.are_images_found = True


class NameIndex:
    """Paths, by what is left of their last part after any likely change of spelling."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = set(paths)
        folder_names = {prefix: _folded(file_name(prefix)) for prefix in set(map(folder_of, paths))}
        self._folder_names = set(folder_names.values()) - {""}
        self._by_key = defaultdict(list)
        self._by_folder_and_key = defaultdict(list)
        for path in paths:
            key = _loose(file_name(path))
            self._by_key[key].append(path)
            self._by_folder_and_key[folder_names[folder_of(path)], key].append(path)
        self.splits = {vocabulary.split_of_folders(prefix) for prefix in folder_names}

    def could_name(self, cell: str) -> bool:
        return bool(cell) and self._key(_as_path(cell)) in self._by_key

    def candidates(self, name: str) -> list[str]:
        """Return the paths that a normalised name could mean.

        Folders often number their images alike, so if the name's own folder is here, only the
        paths in that count.
        """
        folder_name = _folded(file_name(folder_of(name)))
        if folder_name in self._folder_names:
            return self._by_folder_and_key.get((folder_name, self._key(name)), [])
        paths = self._by_key.get(self._key(name), [])
        return [path for path in paths if not _are_peers(folder_of(name), folder_of(path))]

    def look_up(self, cell: str, home: str) -> str | None:
        """Return the one path that a cell plainly names, in a file whose prefix is `home`."""
        name = _as_path(cell)
        for path in (home + name, name):
            if path in self._paths:
                return path
        paths = [path for path in self.candidates(name) if _likeness(name, path) > Likeness.LOOSE]
        best = _likeliest(name, paths, home, None)
        return best[0] if len(best) == 1 else None

    def _key(self, name: str) -> str:
        key = _loose(file_name(name))
        return key if key in self._by_key else _loose(UPLOAD_PREFIX.sub("", file_name(name)))


class ImageFinder:
    """Finds the images that label files name, and gives their names in a tree."""

    def __init__(self, tree: Tree, paths_may_start_outside: bool = False) -> None:
        self._tree = tree
        self._paths_may_start_outside = paths_may_start_outside

    @functools.cached_property
    def index(self) -> NameIndex:
        """The tree's images. Listing them is put off, since most names are paths that exist."""
        return self._tree.derived(_index_of_images)

    def are_paths(self, cells: Sequence[str], origin: str) -> bool:
        """Return whether the first cells are paths from their table's folder."""
        return bool(self._at_paths(folder_of(origin), map(normalised, cells[:PATHS_TRIED])))

    def find(self, written: Iterable[str], origin: str, split: str | None) -> dict[str, str]:
        """Return the file of each name that has one. They are one label file's, for one split."""
        names = {text: _as_path(text) for text in written}
        files = self._find(list(dict.fromkeys(names.values())), origin, split)
        return {text: files[name] for text, name in names.items() if name in files}

    def _find(self, names: list[str], origin: str, split: str | None) -> dict[str, str]:
        home = folder_of(origin)
        bases = [home, ""]
        if any("/" in name for name in names):
            bases += self._outer_bases
        files: dict[str, str] = {}
        for base in dict.fromkeys(bases):
            files = self._at_paths(base, names)
            if files:
                break
        if len(files) == len(names):
            return files

        options = {name: self.index.candidates(name) for name in names if name not in files}
        if 2 * len(files) >= len(names):
            options = self._in_their_stated_folders(options, base)
        options = _without_other_folders(options, has_paths=bool(files))
        options = self._in_their_split(options, origin, split)
        files |= self._chosen(options, set(files.values()), origin, split)
        if files or not self._outer_bases:
            return files
        return self._at_paths(self._outer_bases[-1], filter(is_image, names))

    @functools.cached_property
    def _outer_bases(self) -> list[str]:
        """The folders above the root and then the working folder, where `predict` may have run."""
        if not self._paths_may_start_outside:
            return []
        root = self._tree.root.resolve()
        folders = [*root.parents[:FOLDERS_ABOVE], Path.cwd()]
        on_same_drive = [folder for folder in folders if folder.anchor == root.anchor]
        return [Path(os.path.relpath(folder, root)).as_posix() for folder in on_same_drive]

    def _at_paths(self, base: str, names: Iterable[str]) -> dict[str, str]:
        paths = {name: posixpath.normpath(posixpath.join(base, name)) for name in names}
        tree = self._tree
        return {name: tree.as_listed(path) for name, path in paths.items() if tree.has_file(path)}

    def _in_their_stated_folders(
        self, options: dict[str, list[str]], base: str
    ) -> dict[str, list[str]]:
        """Where most names are paths from `base`, keep the others to the folders they state."""
        narrowed = {}
        for name, paths in options.items():
            folder = folder_of(posixpath.normpath(posixpath.join(base, name)))
            if self._tree.has_folder(folder):
                paths = [path for path in paths if _folded(folder_of(path)) == _folded(folder)]
            narrowed[name] = paths
        return narrowed

    def _in_their_split(
        self, options: dict[str, list[str]], origin: str, split: str | None
    ) -> dict[str, list[str]]:
        """Drop the paths in other splits' folders, if those may number their images alike."""
        split = split or vocabulary.split_of_file(origin)
        if split is None or split not in self.index.splits:
            return options
        has_namesakes = False
        for paths in options.values():
            if len(paths) > 1 and split in map(vocabulary.split_of_folders, paths):
                has_namesakes = True
        if not has_namesakes and vocabulary.split_of_folders(origin) != split:
            return options  # a column of splits need not agree with the folders
        narrowed = {}
        for name, paths in options.items():
            narrowed[name] = [
                path for path in paths if vocabulary.split_of_folders(path) in (split, None)
            ]
        return narrowed

    def _chosen(
        self, options: dict[str, list[str]], taken: set[str], origin: str, split: str | None
    ) -> dict[str, str]:
        """Return each name's likeliest path. A path goes to the name that is spelt most like it."""
        label_file = self._tree.root / origin
        likeliest = {}
        for name, paths in options.items():
            best = _likeliest(name, paths, folder_of(origin), split)
            if not all(self._are_equal(best[0], path) for path in best[1:]):
                raise ResnetkitError(
                    f"In {label_file}, '{name}' could be {listing(best)}. List each image's path."
                )
            if best and best[0] not in taken:
                likeliest[name] = best[0]

        stand_ins = _folders_mostly_passed_over(options, likeliest)
        claims = defaultdict(list)
        for name, path in likeliest.items():
            if folder_of(path) not in stand_ins or _shared_folders(name, path):
                claims[path].append(name)

        files: dict[str, str] = {}
        for path, names in claims.items():
            if len(names) > 1:
                names = _best_by(names, functools.partial(_agreement, path=path))
                if len({_image_stem(name) for name in names}) > 1:
                    raise ResnetkitError(
                        f"In {label_file}, both '{names[0]}' and '{names[1]}' could be {path}. "
                        "Correct the paths."
                    )
            files |= dict.fromkeys(names, path)
        return files

    def _are_equal(self, first: str, second: str) -> bool:
        try:
            return filecmp.cmp(self._tree.root / first, self._tree.root / second, shallow=False)
        except OSError:
            return False


def _index_of_images(tree: Tree) -> NameIndex:
    images, root = tree.searchable_images, tree.root.resolve()
    if images or vocabulary.ANNOTATION_WORDS.isdisjoint(vocabulary.words(root.name)):
        return NameIndex(images)
    # A table in labels/ that is given as DATA has its images in a folder next to that.
    nearby = Tree(root.parent).searchable_images
    if not vocabulary.is_annotation_folder(root.name):  # birds_labels/ may be a lone download
        nearby = [name for name in nearby if vocabulary.mentions_images(folder_of(name))]
    return NameIndex([f"../{name}" for name in nearby])


def path_in_url(url: str) -> str:
    """Return a URL without its query and escapes, or the path in Label Studio's `?d=pets/a.jpg`."""
    without_query = url if is_image(url) else url.partition("?")[0]
    return unquote(url.partition("?d=")[2] or without_query)


def _as_path(text: str) -> str:
    return normalised(path_in_url(text) if text.startswith(("http://", "https://")) else text)


@functools.lru_cache(maxsize=1024)
def _are_peers(written: str, actual: str) -> bool:
    """Return whether two prefixes are different members of one series, such as splits or years.

    Their images may be numbered alike, and one is not the other under a new name.
    """
    return _differ_only_in_numbers(written, actual) or _are_different_splits(written, actual)


def _differ_only_in_numbers(written: str, actual: str) -> bool:
    if FOREIGN_PATH.match(written):  # its number may be a server's, as in /data/upload/3/
        return False
    first, second = (_folded(file_name(prefix)) for prefix in (written, actual))
    return first != second and re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second)


def _are_different_splits(written: str, actual: str) -> bool:
    two_innermost = written.rstrip("/").split("/")[-2:]
    splits = set(map(vocabulary.split_mentioned, filter(vocabulary.is_split_folder, two_innermost)))
    return bool(splits) and vocabulary.split_of_folders(actual) not in (None, *splits)


def _folders_mostly_passed_over(options: dict[str, list[str]], chosen: dict[str, str]) -> set[str]:
    """Return the folders of masks or previews, whose files must not stand in for lost images."""
    balance: Counter[str] = Counter()
    for name, path in chosen.items():
        balance.subtract(set(map(folder_of, options[name])) - {folder_of(path)})
        balance[folder_of(path)] += 1
    return {folder for folder, count in balance.items() if count < 0}


def _without_other_folders(options: dict[str, list[str]], has_paths: bool) -> dict[str, list[str]]:
    """Drop the paths that share no folder with a relative name, unless no name's folders are here.

    Then the folder was renamed. Otherwise it is one that was not copied, and its images are lost.
    """
    agreeing = {}
    for name, paths in options.items():
        if "/" in name and not FOREIGN_PATH.match(name):
            agreeing[name] = [path for path in paths if _shared_folders(name, path)]
    return options | agreeing if has_paths or any(agreeing.values()) else options


def _likeliest(name: str, paths: list[str], home: str, split: str | None) -> list[str]:
    """Return the paths that `name` most likely means, in a label file whose prefix is `home`."""

    def likelihood(path: str) -> tuple[object, ...]:
        folders = path.split("/")[:-1]
        path_split = vocabulary.split_of_folders(path)
        return (
            _agreement(name, path),
            split is not None and path_split == split,
            path.startswith(home),
            not vocabulary.is_among_annotations(path),  # a mask has its image's name
            any(folder.lower() in EXPORTS_IMAGE_FOLDERS for folder in folders),
            len(folders) <= 1 and path_split is None,
        )

    return _best_by(paths, likelihood) if len(paths) > 1 else paths


def _best_by(texts: list[str], score: Callable[[str], Any]) -> list[str]:
    scores = [score(text) for text in texts]
    highest = max(scores)
    return [text for text, value in zip(texts, scores, strict=True) if value == highest]


def _agreement(name: str, path: str) -> tuple[int, Likeness]:
    return _shared_folders(name, path), _likeness(name, path)


def _shared_folders(name: str, path: str) -> int:
    """Return how many of the innermost folders of two paths are the same."""
    count = 0
    innermost_first = (reversed(_folded(text).split("/")[:-1]) for text in (name, path))
    for written, actual in zip(*innermost_first, strict=False):
        if written != actual:
            break
        count += 1
    return count


def _likeness(name: str, path: str) -> Likeness:
    written, actual = file_name(name), file_name(path)
    if written in (actual, _image_stem(actual)):
        return Likeness.EXACT
    if _folded(written) in (_folded(actual), _folded(_image_stem(actual))):
        return Likeness.OTHER_CASE
    return Likeness.LOOSE


def _image_stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _folded(text: str) -> str:
    return (text if text.isascii() else tidy(text)).casefold()


def _loose(name: str) -> str:
    """Return what survives an upload, a spreadsheet and a change of image format."""
    stem = _folded(_image_stem(name))
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_")).lstrip("0") or stem[-1:]


class Namesakes:
    """For formats with a label file for each image: the images that such a file is named after."""

    def __init__(self, images: Iterable[str], prefix: str = "") -> None:
        """Index images that all lie under `prefix`, by their paths from there."""
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[_folded(_image_stem(image[len(prefix) :]))].append(image)

    def of(self, label_file: str, ending: str = "") -> list[str]:
        """Return the images of `a.txt`, `a.jpg.txt`, `0a1b2c3d-a.txt`, or `a` + `ending`."""
        stem = _folded(without_suffix(label_file))
        not_uploaded = folder_of(stem) + UPLOAD_PREFIX.sub("", file_name(stem))
        for spelling in (stem, not_uploaded, stem.removesuffix(ending)):
            if spelling in self._by_stem:
                return self._by_stem[spelling]
        with_same_stem = self._by_stem.get(_image_stem(stem), [])
        return [image for image in with_same_stem if _folded(file_name(image)) == file_name(stem)]
