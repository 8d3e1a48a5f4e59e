"""Shortening absolute paths, so that a report that users share does not show their folders."""

import os
import re
from collections import Counter
from collections.abc import Iterable

ROOT = r"(?:/|[A-Za-z]:[/\\]|\\\\)"  # on POSIX, of a Windows drive, or of a Windows share
SEPARATORS = re.compile(r"[/\\]+")
WORD_START = r"(?<![^\s'\"(\[=])"  # at the start, or after a space, a quote, a bracket or =
# The folders of an absolute path in a sentence, up to the first that has a space in its name.
FOLDERS = re.compile(WORD_START + ROOT + r"(?:[^\s/\\]+[/\\]+)+(?=\S)")
NEXT_FOLDER = re.compile(r"[^/\\\n]+[/\\]+(?=\S)")


def is_absolute(path: str) -> bool:
    """Return whether `path` is absolute on any system, since a run may come from another one."""
    return re.match(ROOT, path) is not None


class ShortPaths:
    """Shortens each absolute path to the shortest ending that tells it from the other `paths`.

    Relative paths stay as the user gave them.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._endings = _distinct_endings(set(paths))

    def path(self, path: str) -> str:
        """Return the short form of one path."""
        if not is_absolute(path):
            return path
        return self._endings.get(path) or _ending(path, 1)

    def text(self, text: str) -> str:
        """Return a sentence with every absolute path in it shortened."""
        mentioned = [path for path in self._endings if path in text]
        for path in sorted(mentioned, key=len, reverse=True):
            replacement = self._endings[path].replace("\\", r"\\")
            text = re.sub(WORD_START + re.escape(path) + r"(?![\w-])", replacement, text)
        # Any other path keeps its last part. Cutting from the end keeps earlier positions valid.
        for folders in reversed(list(FOLDERS.finditer(text))):
            start, end = folders.span()
            text = text[:start] + text[_end_of_folders(text, start, end) :]
        return text


def _ending(path: str, parts: int) -> str:
    return "/".join(SEPARATORS.split(path.strip("/\\"))[-parts:])


def _distinct_endings(paths: set[str]) -> dict[str, str]:
    """Return, for each absolute path, the shortest ending that no other path has."""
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
    """Return `end`, moved past any further folders that have spaces in their names.

    Only the disk can tell such a name from the next words of the sentence.
    """
    while True:
        folder = NEXT_FOLDER.match(text, end)
        if folder is None:
            return end
        has_space = " " in folder[0]
        # Unlike Path.is_dir, this raises no error for an impossible name.
        if has_space and not os.path.isdir(text[start : folder.end()]):  # noqa: PTH112
            return end
        end = folder.end()
