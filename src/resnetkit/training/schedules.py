"""The learning rate as a function of the step and of what has been measured so far."""

import math
from dataclasses import dataclass

from resnetkit.config.recipes import ScheduleSettings
from resnetkit.results import Metric

WARMUP_ENDS, PLATEAU = "warm-up ends", "plateau"
CUT = 0.1
LONGEST_WARMUP = 0.1  # of the run, for data whose error would stay over the bar at the low rate
PATIENCE, LEAST_GAIN, MOST_CUTS = 4, 0.002, 3


@dataclass(frozen=True)
class Schedule:
    """A change that depends on a measurement is stored in the history as an event, which a resumed run reads back."""

    settings: ScheduleSettings

    def factor(self, step: int, events: list[str]) -> float:
        """What the peak learning rate is multiplied by at `step`, counted from 0."""
        settings = self.settings
        warm = round(settings.warmup * settings.steps)
        if step < warm:
            return (step + 1) / (warm + 1)
        progress = (step - warm) / (settings.steps - warm)
        factor = {
            "cuts": CUT ** sum(step >= round(share * settings.steps) for share in settings.cuts),
            "plateau": CUT ** events.count(PLATEAU),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
        }[settings.kind]
        return (
            min(factor, CUT)
            if settings.warmup_until_error and WARMUP_ENDS not in events
            else factor
        )

    def event(self, history: list[Metric]) -> str | None:
        """The change of learning rate, if any, that the newest line of `history` triggers."""
        settings, newest = self.settings, history[-1]
        events = [metric.event for metric in history]
        if settings.warmup_until_error and WARMUP_ENDS not in events:
            done = (
                newest.train_error < settings.warmup_until_error
                or newest.step >= LONGEST_WARMUP * settings.steps
            )
            return WARMUP_ENDS if done else None
        if settings.kind != "plateau" or newest.error is None or events.count(PLATEAU) == MOST_CUTS:
            return None
        since = max((index + 1 for index, event in enumerate(events) if event), default=0)
        errors = [
            metric.error
            if metric.split == "val"
            else metric.train_error  # a test split decides nothing
            for metric in history[since:]
            if metric.error is not None
        ]
        stalled = (
            len(errors) > PATIENCE
            and min(errors[-PATIENCE:]) > min(errors[:-PATIENCE]) - LEAST_GAIN
        )
        return PLATEAU if stalled else None
