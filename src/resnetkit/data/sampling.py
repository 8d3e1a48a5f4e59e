"""Which images a step sees, and the random numbers that go with each.

All follow from the seed and the step, so resuming needs no loader state and the worker count changes nothing. Steps
cut one endless stream of shuffled epochs: every batch is full, and no image is dropped.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from resnetkit.core.errors import ResnetkitError

CHANCES = 8  # uniform numbers for each use of an image


@dataclass(frozen=True)
class Draw:
    indices: np.ndarray  # int64 (n,)
    uniforms: np.ndarray  # float32 (n, CHANCES)
    mirrored: np.ndarray  # bool (n,)


class Sampler:
    def __init__(
        self,
        images: int,
        batch_size: int,
        seed: int,
        mirror: str,
        rank: int = 0,
        processes: int = 1,
        least: int = 2,
    ) -> None:
        if batch_size < least * processes:
            raise ResnetkitError(
                f"A batch of {batch_size} is too small for {processes} processes: each needs {least}."
            )
        self.images, self.batch_size, self.seed, self.mirror = images, batch_size, seed, mirror
        self.share = np.array_split(np.arange(batch_size), processes)[rank]
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> Draw:
        generator = np.random.default_rng([self.seed, 1, epoch])
        indices = generator.permutation(self.images)
        uniforms = generator.random((self.images, CHANCES), dtype=np.float32)
        if self.mirror == "alternate":  # two epochs in a row never show an image the same way round
            first = np.random.default_rng([self.seed, 2]).integers(2, size=self.images)
            return Draw(indices, uniforms, (first[indices] + epoch) % 2 == 1)
        return Draw(
            indices,
            uniforms,
            generator.random(self.images) < (0.5 if self.mirror == "random" else 0),
        )

    def draw(self, step: int) -> Draw:
        """This process's share of the batch."""
        epochs, places = np.divmod(step * self.batch_size + self.share, self.images)
        parts = [
            (self._epoch(epoch), places[epochs == epoch])
            for epoch in range(epochs[0], epochs[-1] + 1)
        ]
        return Draw(
            *(
                np.concatenate([getattr(epoch, name)[at] for epoch, at in parts])
                for name in Draw.__match_args__
            )
        )

    def extra_uniforms(self, step: int) -> np.ndarray:
        """float32 (n, CHANCES) beside those of `draw`, for the recipes that need them."""
        return np.random.default_rng([self.seed, 3, step]).random(
            (self.batch_size, CHANCES), np.float32
        )[self.share]

    def micro_batch_count(self, micro_batch: int | None) -> int:
        """How many forward passes this process's share of a batch takes."""
        return math.ceil(len(self.share) / micro_batch) if micro_batch else 1
