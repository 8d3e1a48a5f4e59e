"""What the phases of one run share: the history, the checkpoints, and when to save or stop."""

import contextlib
import signal
import time
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from resnetkit.config.recipes import Recipe
from resnetkit.core import signals
from resnetkit.core.progress import Reporter
from resnetkit.results import Metric
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.training.checkpoints import Checkpoints
from resnetkit.training.forecast import Forecast
from resnetkit.training.tensorboard import TensorBoardLog

R = TypeVar("R", bound=Recipe, covariant=True)


class Job(Generic[R]):
    """One command's work on a run. A trainer passes it to `loop.train` with each phase."""

    def __init__(
        self, run: Run, recipe: R, runtime: Runtime, reporter: Reporter, compiled: bool
    ) -> None:
        self.run = run
        self.recipe = recipe
        self.runtime = runtime
        self.reporter = reporter
        self.compiled = compiled  # whether the run uses torch.compile
        self.checkpoints = Checkpoints(run, runtime)
        self.forecast = Forecast(reporter)
        self.tensorboard: TensorBoardLog | None = None  # set by the caller, for --tensorboard
        self.history: list[Metric] = []  # of all the phases so far
        # The images that proved unreadable after the check, with the reasons.
        self.unreadable: dict[str, str] = {}
        self.seconds_before = 0.0  # the training time that earlier commands spent on this run
        self._last_save = time.monotonic()
        self._stop_requested = False

    @property
    def workers(self) -> int:
        """The number of threads that decode images."""
        workers = self.recipe.execution.workers
        return self.runtime.threads if workers is None else workers

    def log(self, metric: Metric) -> None:
        """Append a line to the history and to its files."""
        self.history.append(metric)

        def write() -> None:
            self.run.add_metric(metric)
            if self.tensorboard:
                self.tensorboard.add([metric])

        self.runtime.group.lead(write)

    def rewrite_log(self) -> None:
        """Make the files hold exactly the history, which drops any steps that a crash lost."""

        def write() -> None:
            self.run.save_metrics(self.history)
            if self.tensorboard:
                self.tensorboard.add(self.history)

        self.runtime.group.lead(write)

    def log_final_error(self, split: str, error: float, phase: str | None = None) -> None:
        """Add the task's final evaluation to the last line of `phase`, by default of any phase."""
        last = max(
            index
            for index, metric in enumerate(self.history)
            if phase is None or metric.phase == phase
        )
        line = self.history[last] = replace(self.history[last], split=split, error=error)
        self.rewrite_log()
        self.reporter.advance(f"{line.phase} scored", 1, 1, metrics=line.numbers())

    def should_save_and_stop(self, step: int) -> tuple[bool, bool]:
        """Return whether to save and whether to stop after `step`. Stopping implies saving.

        If any process wants to, they all do.
        """
        execution = self.recipe.execution
        if execution.checkpoint_steps:
            save_is_due = step % execution.checkpoint_steps == 0
        else:
            save_is_due = time.monotonic() - self._last_save > 60 * execution.checkpoint_minutes
        votes = torch.tensor([save_is_due, self._stop_requested]).int()
        save_votes, stop_votes = self.runtime.group.sum(votes).tolist()
        if save_votes:
            self._last_save = time.monotonic()
        return save_votes > 0 or stop_votes > 0, stop_votes > 0

    def deferring_signals(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which Ctrl-C and SIGTERM only ask to stop after the step."""
        return signals.handling(self._request_stop)

    def _request_stop(self, number: int, frame: object) -> None:
        # A second Ctrl-C does not wait, except under torchrun, which itself repeats signals.
        if self._stop_requested and number == signal.SIGINT and self.runtime.group.size == 1:
            raise KeyboardInterrupt
        self._stop_requested = True
