"""Micro-batches, and splitting them until a pass fits in an accelerator's memory."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, forked_rng

# The arguments of one call of an objective. The first is the network's input. Each either has a row
# for every image, or is a single number: the fraction of the whole batch that this micro-batch is.
MicroBatch = tuple[Tensor, ...]

# Of the device's memory. The rest is for the weights, the optimizer and cuDNN's workspace.
ACTIVATION_FRACTION = 0.6
MIN_IMAGES_FOR_BATCH_NORM = 2


class MemoryLimit:
    """Splits micro-batches so that no pass takes more than `max_values` input values.

    The limit is measured on the first micro-batch, because Windows and macOS swap rather than
    report a full GPU. It is lowered if a pass runs out of memory all the same.
    """

    def __init__(self, objective: nn.Module, runtime: Runtime, reporter: Reporter) -> None:
        self.objective = objective
        self.runtime = runtime
        self.reporter = reporter
        uses_batch_statistics = any(
            isinstance(module, nn.BatchNorm2d) and module.training for module in objective.modules()
        )
        self.min_images = MIN_IMAGES_FOR_BATCH_NORM if uses_batch_statistics else 1
        self.max_values = float(sys.maxsize)
        # The fraction of the device's memory that the activations take for each input value.
        self.fraction_per_value = 0.0
        self._most_passes_noted = 1

    @property
    def measured(self) -> bool:
        return self.fraction_per_value > 0

    def measure(self, micro_batch: MicroBatch) -> None:
        """Set the limit from the activations of one forward pass."""
        needed_bytes = max(1, activation_bytes(self.objective, micro_batch, self.runtime))
        self.fraction_per_value = needed_bytes / micro_batch[0].numel() / self.runtime.device_memory
        self.max_values = min(self.max_values, ACTIVATION_FRACTION / self.fraction_per_value)

    def split(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Return the same images in micro-batches that are within the limit."""
        parts = []
        for micro_batch in micro_batches:
            parts += _divide(micro_batch, self._parts_needed(micro_batch[0]))
        if len(parts) > max(len(micro_batches), self._most_passes_noted):
            self._most_passes_noted = len(parts)
            self.reporter.note(
                f"To fit the GPU's memory, a step takes {len(parts)} passes, "
                "whose gradients add up."
            )
        return parts

    def memory_fraction(self, micro_batches: Sequence[MicroBatch]) -> float:
        """Return the fraction of the device's memory that the largest pass's activations take."""
        return self.fraction_per_value * max(inputs.numel() for inputs, *_ in micro_batches)

    def halve(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Lower the limit after these did not fit. Return False if none can be split further."""
        splittable = [inputs for inputs, *_ in micro_batches if len(inputs) >= 2 * self.min_images]
        if not splittable:
            return False
        largest = max(inputs.numel() for inputs in splittable)
        self.max_values = min(self.max_values, largest / 2)
        return True

    def _parts_needed(self, inputs: Tensor) -> int:
        images_that_fit = max(1, self.max_values // math.prod(inputs.shape[1:]))
        most_parts = len(inputs) // self.min_images
        return max(1, min(math.ceil(len(inputs) / images_that_fit), most_parts))


def _divide(micro_batch: MicroBatch, count: int) -> list[MicroBatch]:
    """Return `micro_batch` as `count` parts of nearly one size."""
    if count == 1:
        return [micro_batch]
    inputs = micro_batch[0]
    fractions = [len(part) / len(inputs) for part in inputs.tensor_split(count)]
    divided_arguments: list[Sequence[Tensor]] = []
    for argument in micro_batch:
        if argument.ndim:
            divided_arguments.append(argument.tensor_split(count))
        else:
            divided_arguments.append([argument * fraction for fraction in fractions])
    return list(zip(*divided_arguments, strict=True))


def activation_bytes(objective: nn.Module, micro_batch: MicroBatch, runtime: Runtime) -> int:
    """Return the bytes that a forward pass would save for the backward pass.

    Nothing is really saved, and `objective` and the random generators are left as they were.
    """
    sizes: dict[StorageWeakRef, int] = {}  # by storage, so that views count once

    def count_and_discard(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        sizes[StorageWeakRef(storage)] = storage.nbytes()

    buffers = [(buffer, buffer.clone()) for buffer in objective.buffers()]
    counting = torch.autograd.graph.saved_tensors_hooks(count_and_discard, lambda nothing: nothing)
    try:
        with forked_rng(runtime.device), runtime.autocast(), counting:
            objective(*micro_batch)
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
    return sum(sizes.values())
