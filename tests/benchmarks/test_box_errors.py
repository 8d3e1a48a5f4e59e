"""The benchmark's breakdown of a detector's errors, against figures worked by hand."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from resnetkit.data.objects import Objects
from resnetkit.results import Object

Breakdown = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/box_errors.py"))["Breakdown"]
LARGE = (0, 0, 300, 300)
MEDIUM = (400, 0, 500, 100)
SMALL = (600, 0, 620, 20)
FAR = (0, 800, 100, 900)  # from every object


def breakdown(*answers):
    """Judge answers, best first. Class a has a large and a medium object, and b a small one."""
    boxes, no = np.float32([LARGE, MEDIUM, SMALL]), np.zeros(3, bool)
    truth = Objects((1000, 1000), boxes, np.array([0, 0, 1]), no, no, (), (1000, 1000))
    ranked = [Object(label, 0.9 - rank / 10, box) for rank, (label, box) in enumerate(answers)]
    return Breakdown([truth], [ranked], ["a", "b"])


@pytest.mark.parametrize(
    ("answers", "kind", "gain"),
    [
        ([("a", MEDIUM), ("a", SMALL)], "wrong class", 0.5),
        ([("a", MEDIUM), ("b", (610, 0, 630, 20))], "misplaced", 0.5),
        ([("b", SMALL)], "missed", 50 / 101 / 2),
        ([("a", MEDIUM), ("b", FAR), ("b", SMALL)], "false alarm", 0.25),
        # A duplicate of the large object.
        ([("a", LARGE), ("a", MEDIUM), ("b", SMALL)], "false alarm", 50 / 101 / 3 / 2),
    ],
)
def test_one_error_is_charged_to_its_kind_alone(answers, kind, gain):
    gains = breakdown(("a", LARGE), *answers).gains()
    assert gains == pytest.approx(dict.fromkeys(gains, 0) | {kind: gain})


def test_sizes_and_counts():
    errors = breakdown(("a", LARGE), ("b", MEDIUM), ("b", SMALL), ("a", FAR))
    assert [errors.map50_of(size) for size in ("small", "medium", "large")] == pytest.approx(
        [1, 0, 1]
    )
    assert errors.best_min_score() == pytest.approx(0.7)
    assert errors.counts(0.75) == {
        ("large", "found"): 1,
        ("medium", "wrong class"): 1,
        ("small", "missed"): 1,
    }
    assert errors.counts(0)["medium", "false alarm"] == 1
