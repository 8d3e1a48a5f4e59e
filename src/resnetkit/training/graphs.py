"""A step's forward and backward passes as one CUDA graph. A small network's step is mostly the launching of kernels.

The optimizer stays outside the graph, since its learning rate changes at every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from resnetkit.core.progress import Reporter
from resnetkit.training.micro_batches import MicroBatch

Passes = Callable[[Sequence[MicroBatch]], Tensor]
WARM_UP_STEPS = 2  # in which cuDNN and cuBLAS choose their kernels, as they cannot during a capture


@dataclass(frozen=True)
class _Capture:
    """A graph, and the tensors that each replay reads and writes."""

    graph: Any
    micro_batches: list[MicroBatch]
    figures: Tensor
    gradients: dict[nn.Parameter, Tensor | None]

    def replay(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        for fixed, given in zip(self.micro_batches, micro_batches, strict=True):
            for target, source in zip(fixed, given, strict=True):
                target.copy_(source)
        self.graph.replay()
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        return self.figures.clone()


class GraphedPasses:
    """Captures anew whenever the shapes change. After one capture fails, every step launches its own kernels."""

    def __init__(self, objective: nn.Module, device: torch.device, reporter: Reporter) -> None:
        self.objective, self.device, self.reporter = objective, device, reporter
        self.cuda = torch.get_device_module(device)
        self.stream = self.cuda.Stream()  # the default stream cannot be captured
        self.shapes: list[torch.Size] = []
        self.steps = 0  # with those shapes
        self.capture: _Capture | None = None
        self.failed = False

    def run(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """What `passes` returns. The parameters must have no gradients yet."""
        if (
            shapes := [part.shape for micro_batch in micro_batches for part in micro_batch]
        ) != self.shapes:
            self.shapes, self.steps, self.capture = shapes, 0, None
        self.steps += 1
        if self.steps == WARM_UP_STEPS + 1 and not self.failed:
            self.capture = self._on_own_stream(lambda: self._captured(passes, micro_batches))
        if self.capture:
            return self.capture.replay(micro_batches)
        return (
            passes(micro_batches)
            if self.failed
            else self._on_own_stream(lambda: passes(micro_batches))
        )

    def _on_own_stream(self, work: Callable[[], Any]) -> Any:
        """This also restores the caller's stream after a failed capture, which `torch.cuda.graph` does not."""
        self.stream.wait_stream(self.cuda.current_stream())
        try:
            with self.cuda.stream(self.stream):
                return work()
        finally:
            self.cuda.current_stream().wait_stream(self.stream)

    def _captured(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> _Capture | None:
        """A capture only records kernels, so whether it succeeds or not, it changes no weight or statistic."""
        fixed = [tuple(part.clone() for part in micro_batch) for micro_batch in micro_batches]
        graph, generator = self.cuda.CUDAGraph(), self.cuda.default_generators[self.device.index]
        spare = generator.clone_state()
        try:
            with self.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                figures = passes(fixed)
            return _Capture(
                graph, fixed, figures, {own: own.grad for own in self.objective.parameters()}
            )
        except RuntimeError:
            generator.graphsafe_set_state(
                spare
            )  # its own state would refuse to draw numbers outside a capture
            self.failed = True
            self.reporter.note(
                "The training step could not be captured as a CUDA graph, so it goes on without one."
            )
            return None
        finally:
            self.objective.zero_grad()
