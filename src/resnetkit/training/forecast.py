"""Telling the user how long a run will take."""

import time

from resnetkit.core.progress import Reporter, duration

# The cost of scoring an image, where training on it costs 1. A backward pass is twice a forward.
SCORING_COST = 1 / 3


class Forecast:
    """Notes the time that a run will take, once for the whole or else once for each phase.

    A trainer that has measured its whole run beforehand calls `announce`. Otherwise the loop calls
    `from_steps` after each phase's first steps.
    """

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.started = time.perf_counter()
        self.scored_images = 0  # outside the training steps, over the whole run
        self._announced = False
        self._is_first_phase = True

    def announce(self, seconds: float, subject: str) -> None:
        """Note the time of the whole run, given the `seconds` that its remaining work takes."""
        self._announced = True
        self._note(subject, time.perf_counter() - self.started + seconds)

    def omit(self) -> None:
        """Note nothing, because the user has set the run's time, or steps take little of it."""
        self._announced = True

    def from_steps(self, phase: str, steps_left: int, step_seconds: float, batch_size: int) -> None:
        """Note the time that a phase still needs, unless the whole run's was announced."""
        if self._announced:
            return
        scoring_steps = SCORING_COST * self.scored_images / batch_size
        subject = "Training" if self._is_first_phase else f"The phase {phase}"
        self._is_first_phase = False
        self._note(subject, step_seconds * (steps_left + scoring_steps))

    def _note(self, subject: str, seconds: float) -> None:
        self.reporter.note(f"{subject} should take about {duration(seconds)}.")
