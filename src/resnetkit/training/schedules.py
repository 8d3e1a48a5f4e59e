"""The learning rate as a function of the step and of what has been measured so far."""

import math
from dataclasses import dataclass

from resnetkit.config.recipes import ScheduleSettings
from resnetkit.results import Metric

# The events, as metrics.jsonl spells them.
WARMUP_ENDS = "warm-up ends"
PLATEAU = "plateau"

CUT = 0.1  # what one cut multiplies the rate by
# As a fraction of the run, for data whose error would stay over `warmup_until_error`.
LONGEST_WARMUP = 0.1
# A plateau is PATIENCE evaluations in which the best error fell by less than MIN_GAIN.
PATIENCE = 4
MIN_GAIN = 0.002
MAX_PLATEAU_CUTS = 3


@dataclass(frozen=True)
class Schedule:
    """Gives each step's learning rate, and keeps no state.

    A change that depends on a measurement is stored in the history as an event, so a resumed run
    reads it back.
    """

    settings: ScheduleSettings

    def factor(self, step: int, events: list[str]) -> float:
        """Return the fraction of the peak learning rate to use at `step`, counted from 0."""
        warmup_steps = round(self.settings.warmup * self.settings.steps)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        factor = self._decay(step, warmup_steps, events)
        if self._waits_for_low_error(events):
            return min(factor, CUT)
        return factor

    def event(self, history: list[Metric]) -> str | None:
        """Return the change of learning rate, if any, that the last line of `history` sets off."""
        newest = history[-1]
        events = [metric.event for metric in history if metric.event]
        if self._waits_for_low_error(events):
            assert self.settings.warmup_until_error is not None
            error_is_low = newest.train_error < self.settings.warmup_until_error
            waited_too_long = newest.step >= LONGEST_WARMUP * self.settings.steps
            return WARMUP_ENDS if error_is_low or waited_too_long else None
        may_cut = self.settings.kind == "plateau" and events.count(PLATEAU) < MAX_PLATEAU_CUTS
        if may_cut and newest.error is not None and _has_stalled(history):
            return PLATEAU
        return None

    def _waits_for_low_error(self, events: list[str]) -> bool:
        """Return whether the paper's warm-up, at a tenth of the rate, is still going on."""
        return bool(self.settings.warmup_until_error) and WARMUP_ENDS not in events

    def _decay(self, step: int, warmup_steps: int, events: list[str]) -> float:
        settings = self.settings
        if settings.kind == "cuts":
            cut_steps = [round(fraction * settings.steps) for fraction in settings.cuts]
            return CUT ** sum(step >= cut_step for cut_step in cut_steps)
        if settings.kind == "plateau":
            return CUT ** events.count(PLATEAU)
        progress = (step - warmup_steps) / (settings.steps - warmup_steps)
        if settings.kind == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress


def _has_stalled(history: list[Metric]) -> bool:
    """Return whether the error has reached a plateau since the last event."""
    errors: list[float] = []
    for metric in history:
        if metric.event:
            errors.clear()
        elif metric.error is not None:
            # A test split must decide nothing, so the training error stands in for it.
            errors.append(metric.error if metric.split == "val" else metric.train_error)
    if len(errors) <= PATIENCE:
        return False
    return min(errors[-PATIENCE:]) > min(errors[:-PATIENCE]) - MIN_GAIN
