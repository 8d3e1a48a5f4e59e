"""Telling the user how long a run will take."""

import time

from resnetkit.core.progress import Reporter, duration

SCORING_SHARE = (
    1 / 3
)  # scoring an image is one pass, and training on it is one forward and two backward


class Forecast:
    """A task that can measure its whole run beforehand calls `announce`. Otherwise each phase's first steps tell."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.started = reporter, time.perf_counter()
        self.scored_images = 0  # outside the training steps, over the whole run
        self._announced, self._phases = False, 0

    def announce(self, seconds: float) -> None:
        """`seconds` are what all the remaining phases will take."""
        self._announced = True
        self._say("A whole run", time.perf_counter() - self.started + seconds)

    def from_steps(
        self, phase: str, done: int, steps: int, step_seconds: float, batch_size: int
    ) -> None:
        if self._announced:
            return
        self._phases += 1
        seconds = step_seconds * (steps - done + SCORING_SHARE * self.scored_images / batch_size)
        self._say("Training" if self._phases == 1 else f"The phase {phase}", seconds)

    def _say(self, what: str, seconds: float) -> None:
        self.reporter.note(f"{what} should take about {duration(seconds)}.")
