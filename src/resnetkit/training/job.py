"""What the phases of one run share: the history, the checkpoints, and the decision to save or stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from resnetkit.config.recipes import Recipe
from resnetkit.core.progress import Reporter
from resnetkit.results import Metric
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.training.checkpoints import Checkpoints
from resnetkit.training.forecast import Forecast
from resnetkit.training.tensorboard import TensorBoardLog

R = TypeVar("R", bound=Recipe, covariant=True)


class Job(Generic[R]):
    def __init__(
        self, run: Run, recipe: R, runtime: Runtime, reporter: Reporter, compiled: bool
    ) -> None:
        self.run, self.recipe, self.runtime, self.reporter, self.compiled = (
            run,
            recipe,
            runtime,
            reporter,
            compiled,
        )
        self.checkpoints = Checkpoints(run, runtime)
        self.forecast = Forecast(reporter)
        self.events: TensorBoardLog | None = (
            None  # with `--tensorboard`. Only the first process writes to it.
        )
        self.history: list[Metric] = []
        self.unreadable: dict[
            str, str
        ] = {}  # images that proved unreadable after the check, and why
        self.seconds_before = 0.0  # training time that earlier commands spent on this run
        self._saved_at = time.monotonic()
        self._stop = False

    @property
    def workers(self) -> int:
        return (
            self.runtime.threads
            if self.recipe.execution.workers is None
            else self.recipe.execution.workers
        )

    def log(self, metric: Metric) -> None:
        self.history.append(metric)
        self.runtime.group.lead(lambda: self._record(metric))

    def rewrite_log(self) -> None:
        self.runtime.group.lead(self._record_history)

    def _record(self, metric: Metric) -> None:
        self.run.add_metric(metric)
        if self.events:
            self.events.add([metric])

    def _record_history(self) -> None:
        self.run.save_metrics(self.history)
        if self.events:
            self.events.add(self.history)

    def log_final_error(self, split: str, error: float, phase: str | None = None) -> None:
        """Add the task's final evaluation to the last line of `phase`, which by default is the latest."""
        at = max(at for at, metric in enumerate(self.history) if phase in (None, metric.phase))
        self.history[at] = replace(self.history[at], split=split, error=error)
        self.rewrite_log()

    def due(self, step: int) -> tuple[bool, bool]:
        """Whether to save and whether to stop after `step`, agreed among the processes."""
        every = self.recipe.execution.checkpoint_steps
        late = time.monotonic() - self._saved_at > 60 * self.recipe.execution.checkpoint_minutes
        save, stop = self.runtime.group.sum(
            torch.tensor([step % every == 0 if every else late, self._stop]).int()
        ).tolist()
        if save:
            self._saved_at = time.monotonic()
        return bool(save or stop), bool(stop)

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM wait for the end of the step. A second Ctrl-C does not wait."""

        def request_stop(number: int, frame: object) -> None:
            if (
                self._stop and number == signal.SIGINT and self.runtime.group.size == 1
            ):  # torchrun repeats signals
                raise KeyboardInterrupt
            self._stop = True

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(
                        signal.signal, number, signal.signal(number, request_stop) or signal.SIG_DFL
                    )
            yield
