"""Splitting micro-batches until a pass fits in the device's memory."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, forked_rng

# The arguments of one call of an objective. The first is the network's input. Each has a row for every image, or else
# is a single number: the micro-batch's share of the batch.
MicroBatch = tuple[Tensor, ...]

ACTIVATION_SHARE = (
    0.6  # of the device's memory. The rest is for the weights, the optimizer and cuDNN's workspace.
)
FEWEST_FOR_NORMS = 2  # images in a pass, where BatchNorm takes its statistics from them


class MemoryLimit:
    """The most input values that one pass may take.

    It is measured on the first micro-batch, because Windows and macOS swap rather than report a full GPU.
    """

    def __init__(self, objective: nn.Module, runtime: Runtime, reporter: Reporter) -> None:
        self.objective, self.runtime, self.reporter = objective, runtime, reporter
        norms = any(
            isinstance(module, nn.BatchNorm2d) and module.training for module in objective.modules()
        )
        self.fewest = FEWEST_FOR_NORMS if norms else 1
        self.share_of_value = (
            0.0  # of the device's memory, for the activations that follow from one input value
        )
        self.values, self.most_passes = float(sys.maxsize), 1

    @property
    def measured(self) -> bool:
        return self.share_of_value > 0

    def measure(self, micro_batch: MicroBatch) -> None:
        kept = activation_bytes(self.objective, micro_batch, self.runtime)
        self.share_of_value = max(1, kept) / micro_batch[0].numel() / self.runtime.device_memory
        self.values = min(self.values, ACTIVATION_SHARE / self.share_of_value)

    def split(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        parts = [part for whole in micro_batches for part in _divided(whole, self._count(whole[0]))]
        if len(parts) > max(len(micro_batches), self.most_passes):
            self.most_passes = len(parts)
            self.reporter.note(
                f"To fit the GPU's memory, a step takes {len(parts)} passes, whose gradients add up."
            )
        return parts

    def share(self, micro_batches: Sequence[MicroBatch]) -> float:
        """Of the device's memory, for the activations of the largest pass."""
        return self.share_of_value * max(inputs.numel() for inputs, *_ in micro_batches)

    def halve(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """After these did not fit. Returns whether any of them can be split further."""
        sizes = [inputs.numel() for inputs, *_ in micro_batches if len(inputs) >= 2 * self.fewest]
        self.values = min(self.values, max(sizes, default=math.inf) / 2)
        return bool(sizes)

    def _count(self, inputs: Tensor) -> int:
        images = max(1, self.values // math.prod(inputs.shape[1:]))
        return max(1, min(math.ceil(len(inputs) / images), len(inputs) // self.fewest))


def _divided(micro_batch: MicroBatch, count: int) -> list[MicroBatch]:
    if count == 1:
        return [micro_batch]
    shares = [len(inputs) / len(micro_batch[0]) for inputs in micro_batch[0].tensor_split(count)]
    columns = (
        part.tensor_split(count) if part.ndim else [part * share for share in shares]
        for part in micro_batch
    )
    return list(zip(*columns, strict=True))


def activation_bytes(objective: nn.Module, micro_batch: MicroBatch, runtime: Runtime) -> int:
    """What a forward pass would keep for the backward one. It keeps none of that, and leaves `objective` as it was."""
    sizes: dict[StorageWeakRef, int] = {}

    def count(tensor: Tensor) -> None:
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    buffers = [(buffer, buffer.clone()) for buffer in objective.buffers()]
    counting = torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing)
    try:
        with forked_rng(runtime.device), runtime.autocast(), counting:
            objective(*micro_batch)
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
    return sum(sizes.values())
