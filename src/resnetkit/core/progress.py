"""How long functions tell their caller what they are doing. They never print."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from resnetkit.core.problems import Problem, by_kind


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of `stage` are finished; or, when `stage` is empty, `text` is a note for the user."""

    stage: str
    done: int
    total: int
    text: str = ""


ProgressCallback = Callable[[Progress], None]


class Reporter:
    """Passes events to the optional callback, and keeps the notes for the result."""

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self.callback = callback
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.advance("", 0, 0, text)

    def note_problems(self, problems: Iterable[Problem]) -> None:
        """The first of each kind, and how many more there are."""
        for kind, (first, *others) in by_kind(problems).items():
            self.note(
                f"{kind}: {first.path}: {first.detail}"
                + (f" (and {len(others):,} more)." if others else ".")
            )

    def advance(self, stage: str, done: int, total: int, text: str = "") -> None:
        if self.callback:
            self.callback(Progress(stage, done, total, text))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
