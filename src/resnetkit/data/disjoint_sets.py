"""Union-find, which joins linked pairs of images into sets of copies, twins or groups."""

from collections.abc import Iterable, Sequence

import numpy as np


class DisjointSets:
    """Sets of the positions from 0 to `count`. At first each is alone."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def root(self, position: int) -> int:
        """Return the member that stands for the set of `position`."""
        parents = self._parents
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    def roots(self) -> np.ndarray:
        """Return the root of every position."""
        return np.array([self.root(position) for position in range(len(self._parents))], np.int64)

    def join(self, first: int, second: int) -> None:
        """Put the set of `first` into the set of `second`, whose root stays."""
        self._parents[self.root(first)] = self.root(second)


def components(count: int, links: Iterable[Sequence[int]]) -> np.ndarray:
    """Return the set of each of `count` positions, numbered from 0. Each link joins two."""
    sets = DisjointSets(count)
    for first, second in links:
        sets.join(first, second)
    _, numbers = np.unique(sets.roots(), return_inverse=True)
    return numbers


def first_members(names: Sequence[str], set_numbers: np.ndarray) -> dict[str, str]:
    """Return a map from each later member of a set to the set's first, by their `names`."""
    first_in_set: dict[int, str] = {}
    firsts = {}
    for name, number in zip(names, set_numbers.tolist(), strict=True):
        if number in first_in_set:
            firsts[name] = first_in_set[number]
        else:
            first_in_set[number] = name
    return firsts
