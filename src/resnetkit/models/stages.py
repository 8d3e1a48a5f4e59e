"""A stage of blocks, which can trade time for memory by computing its activations twice."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from resnetkit.core.host import trim_heap

Context = contextlib.AbstractContextManager[None]


class Stage(nn.Sequential):
    recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if not (self.recompute and torch.is_grad_enabled()):
            return super().forward(x)
        length = math.isqrt(
            len(self)
        )  # the backward pass holds each segment's input, and one whole segment
        for start in range(0, len(self), length):
            segment = self[start : start + length]
            passes = functools.partial(_two_passes, segment)
            x = checkpoint(_run, segment, x, use_reentrant=False, context_fn=passes)
        return x


def _run(segment: nn.Module, x: Tensor) -> Tensor:
    if x.is_cpu:  # small allocations split the blocks of freed maps, so that the heap would grow as if they were kept
        trim_heap()
    return segment(x)


def _two_passes(segment: nn.Module) -> tuple[Context, Context]:
    return contextlib.nullcontext(), _spare_buffers(segment)


@contextlib.contextmanager
def _spare_buffers(segment: nn.Module) -> Iterator[None]:
    """The second pass updates copies of BatchNorm's statistics, so that a batch counts once."""
    owned = [
        (module, *named)
        for module in segment.modules()
        for named in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in owned:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in owned:
            setattr(module, name, buffer)
