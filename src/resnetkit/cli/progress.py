"""Progress and notes on standard error: a bar on a terminal, and an occasional line elsewhere."""

import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

from resnetkit.cli.streams import printable
from resnetkit.core.progress import Progress, duration

SECONDS_BETWEEN_LINES = 15
WARM_UP_EVENTS = 2  # of a stage: its start and its first unit of work, which set no rate


class ProgressDisplay:
    """The `progress` callback of the command line. The bar shows inside its `with` block."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._bar = self._bars.add_task("", visible=False, status="")
        self._printed_at = time.monotonic()
        self._stage = ""
        self._events_in_stage = 0
        # The stage's rate is measured from this time, when so much was done.
        self._steady_since = time.monotonic()
        self._done_before = 0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove_bar()

    def remove_bar(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(printable(text))

    def __call__(self, event: Progress) -> None:
        if not event.stage:
            self.note(event.text)
            return
        now = time.monotonic()
        if event.stage != self._stage:
            self._stage, self._events_in_stage = event.stage, 0
        self._events_in_stage += 1
        if self._events_in_stage <= WARM_UP_EVENTS:
            self._steady_since, self._done_before = now, event.done

        status = self._status(event, now)
        if self._console.is_terminal:
            self._bars.update(
                self._bar,
                description=event.stage,
                completed=event.done,
                total=event.total,
                status=status,
                visible=True,
            )
        elif now - self._printed_at > SECONDS_BETWEEN_LINES:
            self._printed_at = now
            print(f"{event.stage}: {status}", file=sys.stderr, flush=True)

    def _status(self, event: Progress, now: float) -> str:
        """Return a line such as "40/100, loss 0.512, 3 min left"."""
        parts = [f"{event.done:,}/{event.total:,}"]
        if event.text:
            parts.append(event.text)
        if self._done_before < event.done < event.total:
            seconds_each = (now - self._steady_since) / (event.done - self._done_before)
            parts.append(f"{duration(seconds_each * (event.total - event.done))} left")
        return ", ".join(parts)
