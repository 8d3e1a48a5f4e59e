"""The frozen description of a network, from which `models` builds it."""

from dataclasses import dataclass, replace
from typing import Literal

Stem = Literal[
    "imagenet", "deep", "deep-tiered", "deep-wide", "deep-averaged", "small", "whitening", "vgg"
]
Unit = Literal[
    "original", "squeeze-excitation", "anti-aliased", "preact", "highway", "vgg", "pooled"
]
Branch = Literal["single", "basic", "bottleneck", "bottleneck-v1.5"]
Shortcut = Literal[
    "none", "a", "b", "c", "pooled"
]  # "pooled" is option B with ResNet-D's average pooling
Head = Literal["average", "max", "attention"]

BASE_WIDTH = 64
# Each convolution of a block: its kernel, its width in units of the stage's, and whether it takes the stride.
BRANCHES: dict[Branch, tuple[tuple[int, int, bool], ...]] = {
    "single": ((3, 1, True),),
    "basic": ((3, 1, True), (3, 1, False)),
    "bottleneck": ((1, 1, True), (3, 1, False), (1, 4, False)),
    "bottleneck-v1.5": ((1, 1, False), (3, 1, True), (1, 4, False)),
}


@dataclass(frozen=True)
class Architecture:
    """A block is a branch of convolutions, a shortcut, and the unit that says how the two are joined."""

    name: str
    stem: Stem
    branch: Branch
    shortcut: Shortcut
    blocks: tuple[int, ...]  # per stage
    widths: tuple[int, ...]  # per stage; a bottleneck's output is four times as wide
    unit: Unit = "original"
    head: Head = "average"
    groups: int = 1  # of a bottleneck's 3x3 convolution, which ResNeXt calls the cardinality
    group_width: int = (
        BASE_WIDTH  # the channels of each group, in a stage whose width is BASE_WIDTH
    )

    @property
    def small_images(self) -> bool:
        return self.stem in ("small", "whitening")

    @property
    def kind(self) -> str:
        if self.unit == "original":
            return "plain" if self.shortcut == "none" else "resnet"
        return self.unit

    @property
    def layout(self) -> "Architecture":
        """The same for every name of one network, such as resnet34 and resnet34-b."""
        return replace(self, name="")

    @property
    def input_size(self) -> int:
        return 32 if self.small_images else 224

    @property
    def depth(self) -> int:
        """Weighted layers on the longest path, which is how the paper counts. Any stem counts as one."""
        return (5 if self.unit == "vgg" else 2) + sum(self.blocks) * len(BRANCHES[self.branch])

    def branch_channels(self, width: int) -> list[int]:
        """The output channels of each convolution of a block, in a stage of this width."""
        *inner, last = (widening * width for _, widening, _ in BRANCHES[self.branch])
        return [
            *(channels * self.group_width // BASE_WIDTH * self.groups for channels in inner),
            last,
        ]
