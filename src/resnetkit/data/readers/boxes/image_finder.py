"""From the image names in a label file to files. Such names are often stale: another computer's path, or a URL."""

import functools
import itertools
import operator
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.readers.boxes import paths
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.directories import is_image, walk

MAX_FILES_SEARCHED = 5_000_000


class ImageFinder:
    def __init__(self, found: Listing) -> None:
        self._found = found
        self._root = found.root
        self._named: set[str] = set()

    def require(self, written: str, label_file: str, split: str | None) -> str | None:
        """As `find`, and an image that is not found becomes a problem."""
        if (image := self.find(written, label_file, split)) is None:
            self._found.report("missing", written, f"listed in {label_file}, but not found")
        return image

    def find(self, written: str, label_file: str, split: str | None) -> str | None:
        """The image's path under the root. The tree is searched only if the name is not a path that exists."""
        name, home = paths.posix(written).as_posix(), paths.folder_of(label_file)
        for candidate in (self._root / home / name, self._root / name):
            if paths.is_file(candidate):
                image: str | None = Path(os.path.relpath(candidate, self._root)).as_posix()
                break
        else:
            image = self._search(name, label_file, split)
        if image:
            self._named.add(image)
        return image

    def report_unlisted(self, detail: str = "no label file lists it") -> None:
        """Name the images that lie beside labelled ones and have no labels."""
        for folder in sorted({paths.folder_of(image) for image in self._named}):
            for name in filter(is_image, paths.files(self._root / folder, "")):
                if folder + name not in self._named:
                    self._found.report("unlabelled", folder + name, detail)

    @functools.cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, itertools.islice(walk(self._root), MAX_FILES_SEARCHED)))

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for image in self.images:
            name = image.rpartition("/")[2]
            for spelling in {name, _simplified(name), _simplified(paths.stem(name))}:
                found[spelling].append(image)
        return dict(found)

    @functools.cached_property
    def _splits_by_folder(self) -> dict[str, str | None]:
        return {
            folder: paths.split_of_folders(folder)
            for folder in set(map(paths.folder_of, self.images))
        }

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {folder.split("/")[-2] for folder in self._splits_by_folder if folder}

    @functools.cached_property
    def _splits_with_folders(self) -> set[str | None]:
        return set(self._splits_by_folder.values())

    def _search(self, name: str, label_file: str, split: str | None) -> str | None:
        *folders, base = name.split("/")
        spellings = (base, _simplified(base), _simplified(paths.UPLOAD_PREFIX.sub("", base)))
        candidates = next(filter(None, map(self._by_name.get, spellings)), [])
        # Folders often number their images alike, so an image from the wrong folder must not stand in for a lost one.
        if folders and folders[-1] in self._folder_names:
            candidates = [image for image in candidates if image.split("/")[-2:-1] == folders[-1:]]
        if split and split in self._splits_with_folders:
            candidates = [
                i for i in candidates if self._splits_by_folder[paths.folder_of(i)] in (split, None)
            ]
        if len(candidates) < 2:
            return next(iter(candidates), None)

        def likelihood(image: str) -> tuple[int, bool, bool, bool]:
            own = image.split("/")[:-1]
            return (
                sum(
                    itertools.takewhile(bool, map(operator.eq, own[::-1], folders[::-1]))
                ),  # shared last folders
                self._splits_by_folder[paths.folder_of(image)]
                == (split or paths.split_of_file(label_file)),
                image.startswith(paths.folder_of(label_file)),
                any(folder.lower() in paths.IMAGE_FOLDERS for folder in own),
            )

        first, second, *_ = sorted(candidates, key=likelihood, reverse=True)
        if likelihood(first) == likelihood(second):
            raise ResnetkitError(
                f"In {self._root / label_file}, '{name}' could be {listing([first, second])}. List each image's path."
            )
        return first


def _simplified(name: str) -> str:
    """What survives an upload: web tools replace spaces and drop punctuation, and Windows ignores letter case."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).replace(" ", "_")).casefold()
