"""How long functions tell their caller what they are doing. They never print."""

from collections.abc import Callable
from dataclasses import dataclass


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

    def advance(self, stage: str, done: int, total: int, text: str = "") -> None:
        if self.callback:
            self.callback(Progress(stage, done, total, text))
