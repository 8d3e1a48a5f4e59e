"""A moving average of a network's weights, which a run stores in place of the last ones."""

import copy
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from resnetkit.training.loop import Phase

M = TypeVar("M", bound=nn.Module)


class WeightAverage(nn.Module, Generic[M]):
    """Keeps in `mean` an exponential moving average of `source`, with BatchNorm's statistics.

    Made a child of an objective, it is saved in that objective's checkpoints.
    """

    def __init__(self, source: M, steps: float) -> None:
        """`steps` is the mean age of the weights in the average."""
        super().__init__()
        self.mean = copy.deepcopy(source).requires_grad_(False)
        self.steps = max(1, steps)
        self._averages = _float_tensors(self.mean)
        self._sources = _float_tensors(source)

    def update(self, done: int) -> None:
        """Take in the weights after step number `done`. At first all steps count equally."""
        torch._foreach_lerp_(self._averages, self._sources, 1 / min(done, self.steps))


def averaged(phase: Phase, network: M, memory: float) -> tuple[Phase, M]:
    """Return `phase` keeping an average of `network`, and the copy of it that holds the average.

    `memory` is the weights' mean age, as a fraction of the phase. With 0, both return as they are.
    """
    if not memory:
        return phase, network
    average = WeightAverage(network, memory * phase.schedule.steps)
    phase.objective.average = average  # which puts it in the checkpoints
    return replace(phase, after_step=average.update), average.mean


def _float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
