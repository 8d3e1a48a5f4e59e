"""Replaying a step's forward and backward passes as one CUDA graph.

A small network's step is mostly the launching of kernels, which a graph saves. The optimizer stays
outside the graph, since its learning rate changes at every step.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from resnetkit.core.progress import Reporter
from resnetkit.training.micro_batches import MicroBatch

# Runs the passes of one step, and returns its loss and error.
Passes = Callable[[Sequence[MicroBatch]], Tensor]
WARM_UP_STEPS = 2  # in which cuDNN and cuBLAS choose their kernels, as they cannot during a capture


@dataclass(frozen=True)
class _Capture:
    """A graph, and the tensors that each replay reads and writes."""

    graph: Any
    micro_batches: list[MicroBatch]
    loss_and_error: Tensor
    gradients: dict[nn.Parameter, Tensor | None]

    def replay(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Copy the new inputs into the graph's own, run it, and return the loss and the error."""
        for graph_inputs, new_inputs in zip(self.micro_batches, micro_batches, strict=True):
            for target, source in zip(graph_inputs, new_inputs, strict=True):
                target.copy_(source)
        self.graph.replay()
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        return self.loss_and_error.clone()


class GraphedPasses:
    """Runs a step's passes, from a graph once their shapes have been the same for a few steps.

    New shapes get a new capture. After one capture fails, no other is tried.
    """

    def __init__(self, objective: nn.Module, device: torch.device, reporter: Reporter) -> None:
        self.objective = objective
        self.device = device
        self.reporter = reporter
        self.cuda = torch.get_device_module(device)
        self.stream = self.cuda.Stream()  # the default stream cannot be captured
        self.shapes: list[torch.Size] = []
        self.steps_with_shapes = 0
        self.capture: _Capture | None = None
        self.failed = False

    def run(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Return what `passes(micro_batches)` would. The parameters must have no gradients yet."""
        shapes = [tensor.shape for tensor in itertools.chain.from_iterable(micro_batches)]
        if shapes != self.shapes:
            self.shapes = shapes
            self.steps_with_shapes = 0
            self.capture = None
        self.steps_with_shapes += 1

        if self.steps_with_shapes == WARM_UP_STEPS + 1 and not self.failed:
            with self._side_stream():
                self.capture = self._try_capture(passes, micro_batches)
        if self.capture:
            return self.capture.replay(micro_batches)
        if self.failed:
            return passes(micro_batches)
        with self._side_stream():  # warming up must happen on the stream that will be captured
            return passes(micro_batches)

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Run a block on our stream, in order with the work on the caller's.

        This restores the caller's stream after a failed capture, which `torch.cuda.graph` does not.
        """
        self.stream.wait_stream(self.cuda.current_stream())
        try:
            with self.cuda.stream(self.stream):
                yield
        finally:
            self.cuda.current_stream().wait_stream(self.stream)

    def _try_capture(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> _Capture | None:
        """Record `passes` as a graph. Recording runs no kernel, so it changes no weight."""
        inputs = [tuple(map(Tensor.clone, micro_batch)) for micro_batch in micro_batches]
        graph = self.cuda.CUDAGraph()
        generator = self.cuda.default_generators[self.device.index]
        generator_state = generator.clone_state()
        try:
            with self.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                loss_and_error = passes(inputs)
            gradients = {parameter: parameter.grad for parameter in self.objective.parameters()}
            return _Capture(graph, inputs, loss_and_error, gradients)
        except RuntimeError:
            # A failed capture leaves the generator refusing to draw numbers outside one.
            generator.graphsafe_set_state(generator_state)
            self.failed = True
            self.reporter.note(
                "The training step could not be captured as a CUDA graph, "
                "so it goes on without one."
            )
            return None
        finally:
            self.objective.zero_grad()
