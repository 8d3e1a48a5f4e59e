"""Merging several rankings into one in which each is heard."""

import itertools
from collections.abc import Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def taking_turns(rankings: Iterable[Iterable[Item]]) -> list[Item]:
    """The first item of each ranking, then the second of each, and so on, without repeats."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return [item for item in dict.fromkeys(turns) if item is not None]
