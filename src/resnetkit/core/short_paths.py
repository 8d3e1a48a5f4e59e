"""Absolute paths cut down to their ends, so that what users share does not show their machine's folders."""

import os
import re
from collections import Counter
from collections.abc import Iterable

ROOT = r"(?:/|[A-Za-z]:[/\\]|\\\\)"  # on POSIX, of a Windows drive, or of a Windows share
SEPARATORS = re.compile(r"[/\\]+")
WORD_START = r"(?<![^\s'\"(\[=])"
FOLDERS = re.compile(WORD_START + ROOT + r"(?:[^\s/\\]+[/\\]+)+(?=\S)")
NEXT_FOLDER = re.compile(r"[^/\\\n]+[/\\]+(?=\S)")


def is_absolute(path: str) -> bool:
    """Whether it is absolute on any system. A run folder may come from another one."""
    return re.match(ROOT, path) is not None


class ShortPaths:
    """Shortens each absolute path to its last part, with as many folders as tell it from the other `paths`.

    Relative paths stay as the user gave them.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._endings = _distinct_endings(set(paths))

    def path(self, path: str) -> str:
        """The short form of one path."""
        if not is_absolute(path):
            return path
        return self._endings.get(path) or _ending(path, 1)

    def text(self, text: str) -> str:
        """A sentence, with the short form of every absolute path in it."""
        for path in sorted(filter(text.__contains__, self._endings), key=len, reverse=True):
            replacement = self._endings[path].replace("\\", r"\\")
            text = re.sub(WORD_START + re.escape(path) + r"(?![\w-])", replacement, text)
        for folders in reversed(list(FOLDERS.finditer(text))):
            text = (
                text[: folders.start()]
                + text[_end_of_folders(text, folders.start(), folders.end()) :]
            )
        return text


def _ending(path: str, parts: int) -> str:
    return "/".join(SEPARATORS.split(path.strip("/\\"))[-parts:])


def _distinct_endings(paths: set[str]) -> dict[str, str]:
    """For each absolute path, the shortest ending that no other path has."""
    endings: dict[str, str] = {}
    pending = set(filter(is_absolute, paths))
    parts = 0
    while pending:
        parts += 1
        uses = Counter(_ending(path, parts) for path in paths)
        for path in pending:
            ending = _ending(path, parts)
            is_whole = ending == _ending(path, parts + 1)
            if uses[ending] == 1 or is_whole:
                endings[path] = ending
        pending -= endings.keys()
    return endings


def _end_of_folders(text: str, start: int, end: int) -> int:
    """Extend `end` over folders with spaces in their names. Only the disk can tell those from the next words."""
    while True:
        folder = NEXT_FOLDER.match(text, end)
        if folder is None:
            return end
        has_space = " " in folder[0]
        if has_space and not os.path.isdir(text[start : folder.end()]):  # noqa: PTH112 - no error for a bad name
            return end
        end = folder.end()
