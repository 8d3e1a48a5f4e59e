"""A run's event files, read back by TensorBoard's own loader."""

from pathlib import Path

import pytest
from helpers import history
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def points(run):
    """Every point of every file, so that a repeated step would show."""
    events = (
        event
        for path in Path(run, "tensorboard").iterdir()
        for event in LegacyEventFileLoader(str(path)).Load()
    )
    return sorted(
        (value.tag, event.step, value.simple_value)
        for event in events
        for value in event.summary.value
    )


def assert_events_hold_the_history(run):
    expected = [
        (
            f"{line['phase']}/{line['split'] + '_' if key == 'error' else ''}{key}",
            line["step"],
            line[key],
        )
        for line in history(run)
        for key in ("loss", "train_error", "lr", "error")
        if key in line
    ]
    assert points(run) == [
        (tag, step, pytest.approx(value)) for tag, step, value in sorted(expected)
    ]
