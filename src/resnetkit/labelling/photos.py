"""The photos under PHOTOS. They are the only files that the page can show."""

import contextlib
import functools
import hashlib
import io
import re
from pathlib import Path

from resnetkit.config.card import EIGHT_BITS
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.decode import HEIC_SUFFIXES, decode
from resnetkit.data.tree import Tree, is_image

MAX_PHOTOS = 200_000
KEY_BYTES = 16
# A line break, a backslash, or a byte that is not UTF-8. A table cannot spell these in such a way
# that `train` finds the file.
NOT_FOR_A_TABLE = re.compile(r"[\n\r\\\ud800-\udfff]")


class Photos:
    """The photos' `names`, which are paths from `root`, and their files.

    The names are in a random order that follows from the names alone. So the first n of them are a
    random sample of all, and adding photos leaves the others in their order.
    """

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if not folder.is_dir():
            raise ResnetkitError(
                f"{folder} is not a folder. Give the folder that holds the photos."
            )
        self.root = folder.resolve()
        # Cached, since many photos share each folder.
        self._resolve_folder = functools.cache(lambda subfolder: (self.root / subfolder).resolve())
        self.names = sorted(self._list(folder, reporter), key=_place_in_random_order)
        self.positions = {name: position for position, name in enumerate(self.names)}
        # The reason, for each photo that has failed to decode so far. Any thread may add to it.
        self.unreadable: dict[str, str] = {}
        self.windowing = EIGHT_BITS  # by which they are shown; the session sets its model's

    def __len__(self) -> int:
        return len(self.names)

    def name_of(self, path: Path) -> str | None:
        """Return the name of the photo at `path`, or None if that is not one of the photos."""
        real_path = self._resolve_folder(path.parent.absolute()) / path.name
        name = name_under(self.root, real_path.as_posix())
        return name if name in self.positions else None

    def key(self, name: str) -> bytes:
        """Return bytes that stand for this photo, and change when its file does."""
        size_and_time = None
        with contextlib.suppress(OSError):  # the decoder reports it
            status = (self.root / name).stat()
            size_and_time = status.st_size, status.st_mtime_ns
        return hashlib.sha256(repr((name, size_and_time)).encode()).digest()[:KEY_BYTES]

    def picture(self, name: str, side: int) -> bytes:
        """Return an upright JPEG within a square of `side` pixels, which any browser can show."""
        if name not in self.positions:
            raise UnreadableImage(name, "it is not one of the photos")
        path = self.root / name
        try:
            if not (path.is_file() and path.resolve().is_relative_to(self.root)):
                raise UnreadableImage(name, "it is no longer in the folder")
            image = decode(path, side // 2, self.windowing)
        except UnreadableImage as error:
            self.unreadable[name] = error.reason
            raise
        image.thumbnail((side, side))
        image.info.clear()
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=85)
        return jpeg.getvalue()

    def _list(self, folder: Path, reporter: Reporter) -> list[str]:
        """Return the names of the photos that can be labelled, and note the others."""
        names = []
        problems = []
        for name in filter(is_image, Tree(self.root).walk()):
            reason = self._reason_to_leave_out(name)
            if reason:
                problems.append(Problem("left out", name, reason))
            else:
                names.append(name)
            if len(names) > MAX_PHOTOS:
                raise ResnetkitError(
                    f"{folder} has over {MAX_PHOTOS:,} photos, the limit. Give one of its folders."
                )
        if not names:
            example = f" For one, {problems[0].path}: {problems[0].detail}." if problems else ""
            raise ResnetkitError(f"{folder} holds no photos that can be labelled.{example}")
        heic_names = [name for name in names if name.lower().endswith(HEIC_SUFFIXES)]
        if heic_names:
            extras.require("heic", heic_names[0])
        reporter.note_problems(problems)
        return names

    def _reason_to_leave_out(self, name: str) -> str | None:
        if NOT_FOR_A_TABLE.search(name):
            return (
                "a table cannot hold its name, which has a line break, a backslash or is not "
                "UTF-8. Rename it"
            )
        subfolder, _, file_name = name.rpartition("/")
        path = self._resolve_folder(subfolder) / file_name
        if not path.is_file():
            return "it is a broken link, or not an ordinary file"
        if path.is_symlink():
            path = path.resolve()
        if not path.is_relative_to(self.root):
            return (
                "it is reached by a link that leads out of the folder. "
                "Give the folder that it is really in"
            )
        return None


def name_under(root: Path, posix_path: str) -> str:
    """Return an absolute path as a name from `root`, or unchanged if it lies outside."""
    return posix_path.removeprefix(root.as_posix().rstrip("/") + "/")


def _place_in_random_order(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
