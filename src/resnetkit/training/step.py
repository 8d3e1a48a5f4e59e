"""One optimisation step: mixed precision, gradient accumulation, DDP, compilation and CUDA graphs."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from resnetkit.backends import choosing
from resnetkit.core.progress import Reporter
from resnetkit.models.stages import Stage
from resnetkit.runtime import Runtime
from resnetkit.runtime.accelerators import cudnn_option
from resnetkit.runtime.memory import is_out_of_memory, run_in_halves_if_needed
from resnetkit.training.graphs import GraphedPasses
from resnetkit.training.micro_batches import MemoryLimit, MicroBatch

BatchStream = Callable[
    [int], Iterator[Sequence[MicroBatch]]
]  # each step's micro-batches, from the given step on
GRAPHED_SHARE = (
    1 / 8
)  # of the device's memory. A graph keeps its own activations, and larger steps gain little.


class StaticObjective(nn.Module):
    """An objective whose operations follow from its arguments' shapes alone, and that reads no value on the host.

    It repays cuDNN's search for the fastest kernels, and can be replayed as a CUDA graph.
    """


class TrainingStep:
    """`objective` maps a micro-batch to its share of the whole batch's mean loss and mean error."""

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
        self.optimizers, self.runtime, reporter = optimizers, runtime, reporter or Reporter()
        self.groups = [
            (group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups
        ]
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.limit = MemoryLimit(objective, runtime, reporter)
        self.static = isinstance(objective, StaticObjective)
        graphed = graphed and not compiled and _can_be_graphed(objective, runtime)
        self.graphs = GraphedPasses(objective, runtime.device, reporter) if graphed else None
        self.no_sync: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        objective = choosing.choose(runtime).for_training(objective)
        if runtime.group.size > 1:
            # Each process keeps its own BatchNorm statistics. The option for that has another name in torch 2.11.
            renamed = (
                "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            )
            own_buffers: dict[str, Any] = {
                "forward_sync_buffers" if renamed else "broadcast_buffers": False
            }
            objective = DistributedDataParallel(
                objective, gradient_as_bucket_view=True, **own_buffers
            )
            self.no_sync = objective.no_sync
        self.objective = torch.compile(objective, dynamic=False) if compiled else objective

    def __call__(self, micro_batches: Sequence[MicroBatch], lr_factor: float) -> Tensor:
        """This process's share of the loss and the error. They stay on the device, so that nothing waits for it."""
        for group, lr in self.groups:
            group["lr"] = lr * lr_factor
        figures = (
            self._on_accelerator(micro_batches)
            if self.runtime.accelerated
            else self._passes(micro_batches)
        )
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return figures

    def _on_accelerator(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """The passes, in micro-batches that fit the device's memory."""
        while True:
            parts = self.limit.split(micro_batches)
            try:
                if not self.limit.measured:
                    self.limit.measure(parts[0])
                    continue
                with cudnn_option("benchmark", self.static):
                    if self.graphs and self.limit.share(parts) < GRAPHED_SHARE:
                        return self.graphs.run(self._passes, parts)
                    return self._passes(parts)
            except RuntimeError as error:
                # Under DDP, the other processes would be left waiting for this one's gradients.
                if not (
                    is_out_of_memory(error)
                    and self.runtime.group.size == 1
                    and self.limit.halve(parts)
                ):
                    raise
            for optimizer in self.optimizers:
                optimizer.zero_grad()

    def _passes(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Forward and backward. The gradients are left with the parameters."""
        shares = []
        for micro_batch in micro_batches:
            with contextlib.nullcontext() if micro_batch is micro_batches[-1] else self.no_sync():
                with self.runtime.autocast():
                    loss, error = self.objective(*micro_batch)
                # DDP averages the gradients, but shares must add up.
                self.scaler.scale(loss * self.runtime.group.size).backward()
            shares.append(torch.stack([loss.detach(), error]))
        return torch.stack(shares).sum(0)


def _can_be_graphed(objective: nn.Module, runtime: Runtime) -> bool:
    """Computing activations twice reads the random generator's state, which a capture forbids."""
    recomputes = any(
        isinstance(module, Stage) and module.recompute for module in objective.modules()
    )
    alone = (
        runtime.accelerator is not None
        and runtime.accelerator.has_graphs
        and runtime.group.size == 1
    )
    return alone and isinstance(objective, StaticObjective) and not recomputes


def through_frozen_prefix(prefix: nn.Module, batches: BatchStream, runtime: Runtime) -> BatchStream:
    """`batches`, with their inputs already passed through the layers that do not train, at the speed of `predict`."""
    layers = choosing.choose(runtime).for_inference(prefix)

    def passed(inputs: Tensor) -> list[Tensor]:
        return [layers(inputs.to(runtime.dtype))]

    def stream(start: int) -> Iterator[list[MicroBatch]]:
        for micro_batches in batches(start):
            yield [
                (*run_in_halves_if_needed(passed, inputs), *rest) for inputs, *rest in micro_batches
            ]

    return stream
