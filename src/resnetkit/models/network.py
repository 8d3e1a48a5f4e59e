"""Builds the network that a spec describes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from resnetkit.config.architectures import Architecture
from resnetkit.models.blocks import BLOCKS, ResidualBlock
from resnetkit.models.heads import HEADS, TAILS, AverageHead, IntermediateHead
from resnetkit.models.layers import BlockConfig
from resnetkit.models.stages import Stage
from resnetkit.models.stems import STEMS


class Network(nn.Module):
    """Normalised images (N, 3, H, W) to logits (N, classes). The stages have the paper's names: conv2, conv3, ..."""

    def __init__(self, spec: Architecture, classes: int, intermediate_head: bool = False) -> None:
        super().__init__()
        self.stem = STEMS[spec.stem](spec.widths[0])
        self.stages = nn.Sequential()
        self.channels: list[int] = []  # of each stage's output
        channels = self.stem.outputs
        for index, (count, width) in enumerate(zip(spec.blocks, spec.widths, strict=True)):
            stage = Stage()
            for position in range(count):
                stride = 2 if index > 0 and position == 0 else 1
                config = BlockConfig(spec, channels, width, stride, first=index == position == 0)
                stage.append(BLOCKS[spec.unit](config))
                channels = config.outputs
            self.stages.add_module(f"conv{index + 2}", stage)
            self.channels.append(channels)
        if spec.unit in TAILS:
            name, build = TAILS[spec.unit]
            tail, channels = build(channels)
            self.stages.add_module(name, tail)
        self.head = HEADS[spec.head](channels, classes)
        self.intermediate = IntermediateHead(self.channels, classes) if intermediate_head else None

    @property
    def heads(self) -> list[AverageHead | IntermediateHead]:
        """The network's logits are the sum of theirs."""
        return [self.head, self.intermediate] if self.intermediate else [self.head]

    def new_heads(self, classes: int, intermediate: bool) -> None:
        """Replace the linear layers by untrained ones. A pooling that has weights keeps them."""
        self.head.new_last_layer(self.head.fc.in_features, classes)
        self.intermediate = IntermediateHead(self.channels, classes) if intermediate else None

    def residual_blocks(self) -> list[ResidualBlock]:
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
        """The last stage's maps (N, channels, h, w)."""
        return self.stages(self.stem(images))

    def pooled(self, images: Tensor) -> list[Tensor]:
        """What the linear layer of each of `heads` takes."""
        maps, earlier = self.stem(images), []
        for index, stage in enumerate(self.stages):
            maps = stage(maps)
            if self.intermediate and index < self.intermediate.stages:
                earlier.append(self.intermediate.pool(maps))
        return [self.head.pool(maps), torch.cat(earlier, 1)] if earlier else [self.head.pool(maps)]

    def logits(self, pooled: list[Tensor]) -> Tensor:
        first, *others = (head.fc(own) for head, own in zip(self.heads, pooled, strict=True))
        # With +, an int8 export would take this sum for a shortcut's and quantise it.
        return torch.stack([first, *others]).sum(0) if others else first

    def forward(self, images: Tensor) -> Tensor:
        if not self.intermediate:
            return self.head(self.features(images))
        pooled = self.pooled(images)
        with torch.autocast(images.device.type, enabled=False):
            return self.logits(pooled)


class _NoInitialisation(TorchFunctionMode):
    """Drawing random numbers for tensors without storage does nothing, yet imports seconds' worth of torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            None
            if func.__name__ in ("normal_", "uniform_", "kaiming_uniform_")
            else func(*args, **(kwargs or {}))
        )


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """A network built in here takes no memory, and leaves the random generator as it was."""
    with torch.device("meta"), _NoInitialisation():
        yield


def meta_network(spec: Architecture, classes: int, intermediate_head: bool = False) -> Network:
    with shapes_only():
        return Network(spec, classes, intermediate_head)
