"""One optimisation step: mixed precision, accumulation, DDP, compilation and CUDA graphs.

An objective is a module that takes a micro-batch, and returns its contribution to the whole batch's
mean loss and mean error.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from resnetkit.backends import choosing
from resnetkit.core.progress import Reporter
from resnetkit.models.network import Stage
from resnetkit.runtime import Runtime
from resnetkit.runtime.accelerators import cudnn_option
from resnetkit.runtime.memory import is_out_of_memory, run_in_halves_if_needed
from resnetkit.training.graphs import GraphedPasses
from resnetkit.training.micro_batches import MemoryLimit, MicroBatch

# Yields each step's micro-batches, from the given step on.
BatchStream = Callable[[int], Iterator[Sequence[MicroBatch]]]

# A step is graphed only if its activations take less than this fraction of the device's memory.
# A graph keeps activations of its own, and larger steps gain little.
MAX_GRAPHED_FRACTION = 1 / 8


class StaticObjective(nn.Module):
    """An objective whose operations follow from its arguments' shapes alone.

    It must read no value on the host. It then repays cuDNN's search for the fastest kernels, and
    can be replayed as a CUDA graph.
    """


class TrainingStep:
    """Updates an objective's parameters on one batch each time that it is called."""

    def __init__(
        self,
        objective: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        runtime: Runtime,
        compiled: bool,
        graphed: bool = False,
        reporter: Reporter | None = None,
    ) -> None:
        """With `graphed`, small steps are replayed as CUDA graphs where that is possible."""
        reporter = reporter or Reporter()
        self.optimizers = optimizers
        self.runtime = runtime
        self.peak_rates: list[tuple[dict[str, Any], float]] = []  # of each group of parameters
        for optimizer in optimizers:
            self.peak_rates += [(group, group["lr"]) for group in optimizer.param_groups]
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.limit = MemoryLimit(objective, runtime, reporter)
        self.is_static = isinstance(objective, StaticObjective)
        self.graphs: GraphedPasses | None = None
        if graphed and not compiled and _can_be_graphed(objective, runtime):
            self.graphs = GraphedPasses(objective, runtime.device, reporter)

        objective = choosing.choose(runtime).for_training(objective)
        self.no_sync: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if runtime.group.size > 1:
            objective = _distributed(objective)
            self.no_sync = objective.no_sync
        self.objective = torch.compile(objective, dynamic=False) if compiled else objective

    def __call__(self, micro_batches: Sequence[MicroBatch], lr_factor: float) -> Tensor:
        """Take one step, and return this process's contribution to (loss, error).

        The result stays on the device, so that nothing waits for it.
        """
        for group, peak_rate in self.peak_rates:
            group["lr"] = peak_rate * lr_factor
        if self.runtime.accelerated:
            loss_and_error = self._passes_within_memory(micro_batches)
        else:
            loss_and_error = self._passes(micro_batches)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss_and_error

    def _passes(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Run forward and backward on each micro-batch, adding up the parameters' gradients."""
        contributions = []
        for micro_batch in micro_batches:
            # The processes exchange gradients once, in the last pass.
            is_last = micro_batch is micro_batches[-1]
            with contextlib.nullcontext() if is_last else self.no_sync():
                with self.runtime.autocast():
                    loss, error = self.objective(*micro_batch)
                # DDP averages the processes' gradients, but their contributions must add up.
                self.scaler.scale(loss * self.runtime.group.size).backward()
            contributions.append(torch.stack([loss.detach(), error]))
        return torch.stack(contributions).sum(0)

    def _passes_within_memory(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Run the passes on an accelerator, splitting the micro-batches until they fit."""
        while True:
            parts = self.limit.split(micro_batches)
            try:
                if not self.limit.measured:
                    self.limit.measure(parts[0])
                    continue  # to split again, now by the measured limit
                with cudnn_option("benchmark", self.is_static):
                    if self.graphs and self.limit.memory_fraction(parts) < MAX_GRAPHED_FRACTION:
                        return self.graphs.run(self._passes, parts)
                    return self._passes(parts)
            except RuntimeError as error:
                # Under DDP, the other processes would be left waiting for this one's gradients.
                can_retry = is_out_of_memory(error) and self.runtime.group.size == 1
                if not can_retry or not self.limit.halve(parts):
                    raise
            for optimizer in self.optimizers:
                optimizer.zero_grad()


def _distributed(objective: nn.Module) -> DistributedDataParallel:
    """Wrap `objective` in DDP, with each process keeping its own BatchNorm statistics."""
    option = "forward_sync_buffers"
    if option not in inspect.signature(DistributedDataParallel).parameters:
        option = "broadcast_buffers"  # its name in torch 2.11
    no_buffer_sync: dict[str, Any] = {option: False}
    return DistributedDataParallel(objective, gradient_as_bucket_view=True, **no_buffer_sync)


def _can_be_graphed(objective: nn.Module, runtime: Runtime) -> bool:
    if not (runtime.accelerator and runtime.accelerator.has_graphs):
        return False
    if runtime.group.size > 1 or not isinstance(objective, StaticObjective):
        return False
    # Computing activations twice reads the random generator's state, which a capture forbids.
    return not any(isinstance(module, Stage) and module.recompute for module in objective.modules())


def through_frozen_prefix(
    prefix: nn.Module, batches: BatchStream, runtime: Runtime, keeps_inputs: bool = False
) -> BatchStream:
    """Return `batches` with their inputs passed through `prefix`, the layers that do not train.

    Those layers then run at the speed of `predict`. With `keeps_inputs`, their maps are added as
    the last argument, and do not replace the first.
    """
    layers = choosing.choose(runtime).for_inference(prefix)

    def run_prefix(inputs: Tensor) -> list[Tensor]:
        return [layers(inputs.to(runtime.dtype))]

    def with_maps(micro_batch: MicroBatch) -> MicroBatch:
        inputs, *other_arguments = micro_batch
        (maps,) = run_in_halves_if_needed(run_prefix, inputs)
        return (*micro_batch, maps) if keeps_inputs else (maps, *other_arguments)

    def stream(start: int) -> Iterator[list[MicroBatch]]:
        for micro_batches in batches(start):
            yield [with_maps(micro_batch) for micro_batch in micro_batches]

    return stream
