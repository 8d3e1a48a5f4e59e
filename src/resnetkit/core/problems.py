"""Faults in the user's data that a command reports without stopping."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    kind: str
    path: str  # an image or folder relative to DATA, or a class name
    detail: str


def by_kind(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Group problems by their kind, in the order of first appearance."""
    grouped: dict[str, list[Problem]] = {}
    for problem in problems:
        grouped.setdefault(problem.kind, []).append(problem)
    return grouped


def other_scale(image: object, warning: str) -> Problem:
    """Return the problem of an image whose depth or values do not suit the model."""
    return Problem("other-scale", str(image), warning)


def as_problems(unreadable: dict[str, str]) -> list[Problem]:
    """Turn a mapping from unreadable images to their reasons into problems, sorted by name."""
    return [Problem("unreadable", name, reason) for name, reason in sorted(unreadable.items())]
