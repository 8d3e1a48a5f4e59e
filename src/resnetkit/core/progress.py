"""How long functions tell their caller what they are doing. They never print."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from resnetkit.core.problems import Problem, by_kind


@dataclass(frozen=True)
class Progress:
    """One event: `done` of the `total` units of `stage` are finished.

    If `stage` is empty, the event is a note for the user, in `text`. `metrics` has the numbers of a
    line of metrics.jsonl if the event brings one, and is otherwise empty.
    """

    stage: str
    done: int
    total: int
    text: str = ""
    metrics: dict[str, float] = field(default_factory=dict, hash=False)


ProgressCallback = Callable[[Progress], None]


class Reporter:
    """Passes events to the optional callback, and keeps the notes for the result."""

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self.callback = callback
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """Tell the user something, unless they have been told it already."""
        if text not in self.notes:
            self.notes.append(text)
            self.advance("", 0, 0, text)

    def note_problems(self, problems: Iterable[Problem]) -> None:
        """Note the first problem of each kind, and how many more there are."""
        for kind, (first, *others) in by_kind(problems).items():
            more = f" (and {len(others):,} more)" if others else ""
            self.note(f"{kind}: {first.path}: {first.detail}{more}.")

    def advance(
        self,
        stage: str,
        done: int,
        total: int,
        text: str = "",
        metrics: dict[str, float] | None = None,
    ) -> None:
        """Report that `done` of the `total` units of `stage` are finished."""
        if self.callback:
            self.callback(Progress(stage, done, total, text, metrics or {}))


def duration(seconds: float) -> str:
    """Return a rough length of time, as in "40 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"
