"""The exceptions that callers are meant to catch."""

import difflib
from collections.abc import Iterable, Sequence


class ResnetkitError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class UnreadableImage(ResnetkitError):
    """One image cannot be decoded. Commands that read many images name it and go on."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = path
        self.reason = reason


class TooManyPixels(UnreadableImage):
    """Refused by its header, before it could take the memory."""


class NoMasks(ResnetkitError):
    """The data has boxes alone."""


class Interrupted(KeyboardInterrupt):
    """Stopped by Ctrl-C or SIGTERM, with the work so far saved. The message says where."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def choose(kind: str, name: str, known: Sequence[str]) -> str:
    """Return `name` if it is one of `known`; otherwise refuse it and list the choices."""
    if name not in known:
        raise ResnetkitError(
            f"Unknown {kind} '{name}'.{suggestion(name, known)} The choices are {', '.join(known)}."
        )
    return name


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + (
        "" if number == 1 else "es" if noun.endswith(("s", "x", "ch")) else "s"
    )


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message."""
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:limit]) + (
        f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    )
