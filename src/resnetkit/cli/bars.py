"""Progress on standard error: bars on a terminal, and an occasional line anywhere else."""

import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

from resnetkit.cli.output import printable
from resnetkit.core.progress import Progress, duration

SECONDS_BETWEEN_LINES = 15


class Display:
    def __init__(self) -> None:
        self.console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self.bar = self.bars.add_task("", visible=False, status="")
        self.stage, self.seen = "", 0
        self.since = (
            time.monotonic(),
            0,
        )  # when the rate is measured from, and how much was done by then
        self.printed_at = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove_bar()

    def remove_bar(self) -> None:
        if self.bars.live.is_started:
            self.bars.stop()

    def __call__(self, event: Progress) -> None:
        if not event.stage:
            self.console.print(printable(event.text))
            return
        now = time.monotonic()
        self.stage, self.seen = event.stage, self.seen + 1 if event.stage == self.stage else 0
        if self.seen < 2:  # the first unit of work includes warming up
            self.since = (now, event.done)
        status = [f"{event.done:,}/{event.total:,}", event.text]
        if event.total > event.done > self.since[1]:
            left = (now - self.since[0]) * (event.total - event.done) / (event.done - self.since[1])
            status.append(f"{duration(left)} left")
        line = ", ".join(filter(None, status))
        if self.console.is_terminal:
            self.bars.update(
                self.bar,
                description=event.stage,
                completed=event.done,
                total=event.total,
                status=line,
                visible=True,
            )
        elif now - self.printed_at > SECONDS_BETWEEN_LINES:
            self.printed_at = now
            print(f"{event.stage}: {line}", file=sys.stderr, flush=True)
