"""Which images a training step sees, and the random numbers that go with each.

All of it follows from the seed and the step, so resuming needs no loader state, and the number of
workers changes nothing. Steps cut one endless stream of shuffled epochs: every batch is full, and
no image is dropped.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from resnetkit.core.errors import ResnetkitError

UNIFORMS = 8  # random numbers for each use of an image
# Each purpose has its own stream of random numbers, whose seed includes one of these.
EPOCH_STREAM, MIRROR_STREAM, EXTRA_STREAM = 1, 2, 3


@dataclass(frozen=True)
class Draw:
    """n uses of images, each with what decides its augmentation."""

    indices: np.ndarray  # int64 (n,): positions in the split
    uniforms: np.ndarray  # float32 (n, UNIFORMS), from 0 to 1
    mirrored: np.ndarray  # bool (n,)


class Sampler:
    """Gives one process its rows of each step's batch.

    `mirror` is "none", "random" or "alternate". `batch_size` is over all processes, each of which
    must get at `least` so many rows.
    """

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
                f"A batch of {batch_size} is too small for {processes} processes: "
                f"each needs {least}."
            )
        self.images = images
        self.batch_size = batch_size
        self.seed = seed
        self.mirror = mirror
        self._rows = np.array_split(np.arange(batch_size), processes)[rank]
        self._epoch = functools.lru_cache(maxsize=2)(self._draw_epoch)

    def draw(self, step: int) -> Draw:
        """Return this process's rows of a step's batch, which may span several epochs."""
        epochs, positions = np.divmod(step * self.batch_size + self._rows, self.images)
        indices, uniforms, mirrored = [], [], []
        for epoch in range(epochs[0], epochs[-1] + 1):
            whole_epoch, in_batch = self._epoch(epoch), positions[epochs == epoch]
            indices.append(whole_epoch.indices[in_batch])
            uniforms.append(whole_epoch.uniforms[in_batch])
            mirrored.append(whole_epoch.mirrored[in_batch])
        return Draw(np.concatenate(indices), np.concatenate(uniforms), np.concatenate(mirrored))

    def extra_uniforms(self, step: int) -> np.ndarray:
        """Return float32 (n, UNIFORMS) beside those of `draw`, for recipes that need more."""
        generator = np.random.default_rng([self.seed, EXTRA_STREAM, step])
        return generator.random((self.batch_size, UNIFORMS), np.float32)[self._rows]

    def micro_batch_count(self, micro_batch: int | None) -> int:
        """Return how many forward passes this process's rows of a batch take."""
        return math.ceil(len(self._rows) / micro_batch) if micro_batch else 1

    def _draw_epoch(self, epoch: int) -> Draw:
        generator = np.random.default_rng([self.seed, EPOCH_STREAM, epoch])
        indices = generator.permutation(self.images)
        uniforms = generator.random((self.images, UNIFORMS), dtype=np.float32)
        if self.mirror == "random":
            mirrored = generator.random(self.images) < 0.5
        elif self.mirror == "alternate":  # each image faces the other way in the next epoch
            mirror_generator = np.random.default_rng([self.seed, MIRROR_STREAM])
            in_first_epoch = mirror_generator.integers(2, size=self.images)
            mirrored = (in_first_epoch[indices] + epoch) % 2 == 1
        else:
            mirrored = np.zeros(self.images, dtype=bool)
        return Draw(indices, uniforms, mirrored)
