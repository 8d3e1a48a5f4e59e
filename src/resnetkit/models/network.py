"""`Network`, which builds any `Architecture` from a stem, stages of blocks and a head.

Shapes: N images of H x W pixels, and maps of C channels and h x w cells.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from resnetkit.config.architectures import Architecture
from resnetkit.core.host import trim_heap
from resnetkit.models.blocks import BLOCKS, ResidualBlock, norm_relu
from resnetkit.models.heads import HEADS, AverageHead, IntermediateHead, VggHidden
from resnetkit.models.layers import BlockConfig
from resnetkit.models.stems import STEMS


class Network(nn.Module):
    """Takes normalised images (N, 3, H, W) to logits (N, classes).

    The stages have the paper's names: conv2, conv3 and so on.
    """

    def __init__(self, spec: Architecture, classes: int, intermediate_head: bool = False) -> None:
        super().__init__()
        self.stem = STEMS[spec.stem](spec.widths[0])
        self.stages = nn.Sequential()
        self.channels: list[int] = []  # of each stage's output
        channels = self.stem.outputs
        for index, (blocks, width) in enumerate(zip(spec.blocks, spec.widths, strict=True)):
            stage = Stage()
            for position in range(blocks):
                after_stem = index == 0 and position == 0
                stride = 2 if index > 0 and position == 0 else 1
                config = BlockConfig(spec, channels, width, stride, first=after_stem)
                stage.append(BLOCKS[spec.unit](config))
                channels = config.outputs
            self.stages.add_module(f"conv{index + 2}", stage)
            self.channels.append(channels)

        if spec.unit == "preact":  # its last block's sum has not been normalised or activated
            self.stages.add_module("norm", norm_relu(channels))
        elif spec.unit == "vgg":
            self.stages.add_module("fc6_7", VggHidden(channels))
            channels = VggHidden.outputs
        self.head = HEADS[spec.head](channels, classes)
        self.intermediate = IntermediateHead(self.channels, classes) if intermediate_head else None

    @property
    def heads(self) -> list[AverageHead | IntermediateHead]:
        """The heads whose logits add up to the network's."""
        return [self.head, self.intermediate] if self.intermediate else [self.head]

    def new_heads(self, classes: int, intermediate: bool) -> None:
        """Replace the linear layers by untrained ones. A pooling that has weights keeps them."""
        self.head.new_last_layer(self.head.fc.in_features, classes)
        self.intermediate = IntermediateHead(self.channels, classes) if intermediate else None

    def residual_blocks(self) -> list[ResidualBlock]:
        """Return the blocks that have a shortcut, from the input on."""
        return [
            block
            for block in self.modules()
            if isinstance(block, ResidualBlock) and block.shortcut is not None
        ]

    def recompute(self) -> None:
        """From now on, save memory in training by computing activations twice."""
        for stage in self.stages:
            if isinstance(stage, Stage):
                stage.recompute = True

    def features(self, images: Tensor) -> Tensor:
        """Return the last stage's maps (N, C, h, w)."""
        return self.stages(self.stem(images))

    def pooled(self, images: Tensor) -> list[Tensor]:
        """Return the input (N, features) of the linear layer of each of `heads`."""
        maps = self.stem(images)
        intermediate_parts = []
        for index, stage in enumerate(self.stages):
            maps = stage(maps)
            if self.intermediate and index < self.intermediate.stages:
                intermediate_parts.append(self.intermediate.pool(maps))
        pooled = [self.head.pool(maps)]
        if intermediate_parts:
            pooled.append(torch.cat(intermediate_parts, 1))
        return pooled

    def logits(self, pooled: list[Tensor]) -> Tensor:
        """Return the logits for the features that `pooled` gave."""
        logits = [head.fc(features) for head, features in zip(self.heads, pooled, strict=True)]
        if len(logits) == 1:
            return logits[0]
        # With +, an int8 export would take this sum for a shortcut's and quantise it.
        return torch.stack(logits).sum(0)

    def forward(self, images: Tensor) -> Tensor:
        if not self.intermediate:
            return self.head(self.features(images))
        pooled = self.pooled(images)
        with torch.autocast(images.device.type, enabled=False):
            return self.logits(pooled)


class Stage(nn.Sequential):
    """Blocks at one resolution. With `recompute`, training trades time for memory.

    The forward pass then keeps only the input of each segment of about sqrt(n) blocks, and the
    backward pass computes one segment's activations again at a time.
    """

    recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if not (self.recompute and torch.is_grad_enabled()):
            for block in self:  # `accelerate` cannot record a call of super()
                x = block(x)
            return x
        length = math.isqrt(len(self))
        for start in range(0, len(self), length):
            segment = self[start : start + length]
            contexts = functools.partial(_contexts_of_both_passes, segment)
            x = checkpoint(_run_segment, segment, x, use_reentrant=False, context_fn=contexts)
        return x


def _run_segment(segment: nn.Module, x: Tensor) -> Tensor:
    if x.is_cpu:
        # Small allocations fragment the freed maps, and the heap would grow as if they were kept.
        trim_heap()
    return segment(x)


def _contexts_of_both_passes(
    segment: nn.Module,
) -> tuple[contextlib.AbstractContextManager[None], contextlib.AbstractContextManager[None]]:
    """Let only the first pass update BatchNorm's statistics, so that a batch counts once."""
    return contextlib.nullcontext(), _scratch_buffers(segment)


@contextlib.contextmanager
def _scratch_buffers(segment: nn.Module) -> Iterator[None]:
    """Swap the segment's buffers for copies during a block."""
    originals = []
    for module in segment.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            originals.append((module, name, buffer))
            setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


class _SkipRandomInit(TorchFunctionMode):
    """Skips random initialisation, which on meta tensors only imports seconds' worth of torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            return None
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Build modules on the meta device: they take no memory, and draw no random numbers."""
    with torch.device("meta"), _SkipRandomInit():
        yield


def meta_network(spec: Architecture, classes: int, intermediate_head: bool = False) -> Network:
    """Return a network whose tensors have shapes but no values."""
    with shapes_only():
        return Network(spec, classes, intermediate_head)
