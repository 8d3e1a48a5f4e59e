"""The photos under PHOTOS. They are the only files that the page can show."""

import contextlib
import functools
import hashlib
import io
import re
from pathlib import Path

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.decode import HEIC_SUFFIXES, decode
from resnetkit.data.readers.directories import is_image, walk

MAX_PHOTOS = 200_000
# A table has no way to spell a line break, a backslash or a byte that is not UTF-8, such that `train` finds the file.
NOT_FOR_A_TABLE = re.compile(r"[\n\r\\\ud800-\udfff]")


class Photos:
    """`names` are paths from `root`, in a random order that follows from the names alone.

    So the first n of them are a random sample of all, and adding photos leaves the others in their order.
    `unreadable` has the reason for each photo that has failed to decode so far. Any thread may add to it.
    """

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if not folder.is_dir():
            raise ResnetkitError(
                f"{folder} is not a folder. Give the folder that holds the photos."
            )
        self.root = folder.resolve()
        self._real_folder = functools.cache(lambda prefix: (self.root / prefix).resolve())
        names, problems = [], []
        for name in filter(is_image, walk(self.root)):
            if fault := self._fault(name):
                problems.append(Problem("left out", name, fault))
            else:
                names.append(name)
            if len(names) > MAX_PHOTOS:
                raise ResnetkitError(
                    f"{folder} has over {MAX_PHOTOS:,} photos, the limit. Give one of its folders."
                )
        if not names:
            example = f" For one, {problems[0].path}: {problems[0].detail}." if problems else ""
            raise ResnetkitError(f"{folder} holds no photos that can be labelled.{example}")
        if heic := next((name for name in names if name.lower().endswith(HEIC_SUFFIXES)), None):
            extras.require("heic", heic)
        reporter.note_problems(problems)
        self.names = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
        self.positions = {name: at for at, name in enumerate(self.names)}
        self.unreadable: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.names)

    def _fault(self, name: str) -> str | None:
        if NOT_FOR_A_TABLE.search(name):
            return "a table cannot hold its name, which has a line break, a backslash or is not UTF-8. Rename it"
        prefix, _, last = name.rpartition("/")
        real = self._real_folder(prefix) / last
        if not real.is_file():
            return "it is a broken link, or not an ordinary file"
        if not (real.resolve() if real.is_symlink() else real).is_relative_to(self.root):
            return "it is reached by a link that leads out of the folder. Give the folder that it is really in"
        return None

    def name_of(self, path: Path) -> str | None:
        real = self._real_folder(path.parent.absolute()) / path.name
        name = real.as_posix().removeprefix(self.root.as_posix().rstrip("/") + "/")
        return name if name in self.positions else None

    def key(self, name: str) -> bytes:
        """16 bytes that change when the file does."""
        state = None
        with contextlib.suppress(OSError):  # the decoder reports it
            status = (self.root / name).stat()
            state = status.st_size, status.st_mtime_ns
        return hashlib.sha256(repr((name, state)).encode()).digest()[:16]

    def picture(self, name: str, side: int) -> bytes:
        """An upright JPEG within a square of `side` pixels, which every browser can show."""
        if name not in self.positions:
            raise UnreadableImage(name, "it is not one of the photos")
        path, buffer = self.root / name, io.BytesIO()
        try:
            if not (path.is_file() and path.resolve().is_relative_to(self.root)):
                raise UnreadableImage(name, "it is no longer in the folder")
            image = decode(path, side // 2)
        except UnreadableImage as error:
            self.unreadable[name] = error.reason
            raise
        image.thumbnail((side, side))
        image.info.clear()
        image.save(buffer, "JPEG", quality=85)
        return buffer.getvalue()
