"""A run's event files, read back by TensorBoard's own loader."""

from pathlib import Path

import pytest
from helpers import history
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def points(run):
    """Return every (tag, step, value) of every event file, so that a repeated step would show."""
    written = []
    for path in Path(run, "tensorboard").iterdir():
        for event in LegacyEventFileLoader(str(path)).Load():
            written += [
                (value.tag, event.step, value.simple_value) for value in event.summary.value
            ]
    return sorted(written)


def assert_events_hold_the_history(run):
    """Check that the event files have exactly the numbers of metrics.jsonl."""
    expected = []
    for line in history(run):
        phase, step = line["phase"], line["step"]
        for key in ("loss", "train_error", "lr"):
            if key in line:
                expected.append((f"{phase}/{key}", step, line[key]))
        if "error" in line:
            expected.append((f"{phase}/{line['split']}_error", step, line["error"]))
    assert points(run) == [
        (tag, step, pytest.approx(value)) for tag, step, value in sorted(expected)
    ]
