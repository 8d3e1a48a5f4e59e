"""The exceptions that callers are meant to catch, and helpers for wording their messages."""

import difflib
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence

MAX_PIXELS = 250_000_000  # of an image; the largest phone sensors have 200 million


class ResnetkitError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class UnreadableImage(ResnetkitError):
    """One image cannot be decoded. Commands that read many images name it and go on."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = path
        self.reason = reason


class TooManyPixels(UnreadableImage):
    """An image's header gives a size over the limit, so it was not decoded."""


class NoMasks(ResnetkitError):
    """Masks were asked for, and the data has only boxes."""


class Interrupted(KeyboardInterrupt):
    """Stopped by Ctrl-C or SIGTERM, with the work so far saved. The message says where."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or "" if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def choose(kind: str, name: str, known: Sequence[str]) -> str:
    """Return `name` if it is one of `known`; otherwise refuse it and list the choices."""
    if name not in known:
        raise ResnetkitError(
            f"Unknown {kind} '{name}'.{suggestion(name, known)} The choices are {', '.join(known)}."
        )
    return name


def as_typed(*arguments: str) -> str:
    """Return a command's arguments, quoted for this system's shell."""
    if sys.platform == "win32":  # cmd.exe would keep single quotes
        return subprocess.list2cmdline(arguments)
    return shlex.join(arguments)


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 box" or "1,200 boxes"."""
    if number == 1:
        return f"1 {noun}"
    plural_ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{number:,} {noun}{plural_ending}"


def listing(names: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` names in quotes, and how many more there are."""
    quoted = [f"'{name}'" for name in names]
    text = ", ".join(quoted[:limit])
    if len(quoted) > limit:
        text += f" and {len(quoted) - limit:,} more"
    return text
