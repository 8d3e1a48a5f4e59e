"""Architecture names, and the frozen description of a network that each stands for."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from resnetkit.errors import ResnetkitError, suggestion

Stem = Literal["imagenet", "small", "whitening"]
Block = Literal["basic", "bottleneck", "bottleneck-v1.5", "pooled"]
Shortcut = Literal["none", "a", "b", "c"]
Head = Literal["average", "max"]

MAX_DEPTH = 10_000
MAX_WIDTH = 1024


@dataclass(frozen=True)
class Architecture:
    name: str
    stem: Stem
    block: Block
    shortcut: Shortcut
    blocks: tuple[int, ...]  # per stage
    widths: tuple[int, ...]  # per stage; a bottleneck's output is four times as wide
    head: Head = "average"

    @property
    def small_images(self) -> bool:
        return self.stem != "imagenet"

    @property
    def input_size(self) -> int:
        return 32 if self.small_images else 224

    @property
    def depth(self) -> int:
        """Weighted layers on the longest path, which is how the paper counts."""
        return 2 + sum(self.blocks) * (3 if self.block.startswith("bottleneck") else 2)


TABLE_1 = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
TABLE_6 = (20, 32, 44, 56, 110, 1202)
SHORTCUT_SUFFIXES: dict[str, Shortcut] = {"a": "a", "b": "b", "c": "c"}

# The usual names. `parse` also takes any other depth 6n+2, any widths, and suffixes in combination.
KNOWN_NAMES = (
    *(f"resnet{depth}" for depth in TABLE_1),
    *(f"resnet34-{option}" for option in SHORTCUT_SUFFIXES),
    *(f"resnet{depth}-v1.5" for depth in (50, 101, 152)),
    "resnet18-small",
    "plain18",
    "plain34",
    *(f"cifar-resnet{depth}" for depth in TABLE_6),
    *(f"cifar-plain{depth}" for depth in TABLE_6[:-1]),
    "fast-64-128-256",
)


def parse(name: str) -> Architecture:
    """The architecture that `name` stands for."""
    lowered = name.lower()
    if match := re.fullmatch(r"fast-([1-9]\d{0,5})-([1-9]\d{0,5})-([1-9]\d{0,5})", lowered):
        widths = tuple(int(width) for width in match.groups())
        if max(widths) > MAX_WIDTH:
            raise ResnetkitError(f"'{name}' is too wide: the limit is {MAX_WIDTH} channels.")
        return Architecture(lowered, "whitening", "pooled", "a", (1, 1, 1), widths, "max")
    if match := re.fullmatch(r"(cifar-)?(resnet|plain)(\d{1,9})((?:-[a-z0-9.]+)*)", lowered):
        architecture = (_small_family if match[1] else _imagenet_family)(lowered, int(match[3]))
        if match[2] == "plain":
            architecture = replace(architecture, shortcut="none")
        return _with_suffixes(architecture, match[4].split("-")[1:])
    raise ResnetkitError(f"Unknown model '{name}'.{suggestion(name, KNOWN_NAMES)} `resnet info` lists the names.")


def _imagenet_family(name: str, depth: int) -> Architecture:
    if depth not in TABLE_1:
        small = depth >= 8 and depth % 6 == 2
        hint = f" Did you mean 'cifar-{name}'?" if small else suggestion(name, KNOWN_NAMES)
        raise ResnetkitError(f"Unknown model '{name}': the ImageNet depths are 18, 34, 50, 101 and 152.{hint}")
    block: Block = "basic" if depth < 50 else "bottleneck"
    return Architecture(name, "imagenet", block, "b", TABLE_1[depth], (64, 128, 256, 512))


def _small_family(name: str, depth: int) -> Architecture:
    if depth > MAX_DEPTH:
        raise ResnetkitError(f"'{name}' is too deep: the limit is {MAX_DEPTH:,} layers.")
    n = max(1, round((depth - 2) / 6))
    if depth != 6 * n + 2:
        nearest = name.replace(str(depth), str(6 * n + 2), 1)
        raise ResnetkitError(f"Unknown model '{name}': the depth must be 6n+2. Did you mean '{nearest}'?")
    return Architecture(name, "small", "basic", "a", (n, n, n), (16, 32, 64))


def _with_suffixes(architecture: Architecture, suffixes: list[str]) -> Architecture:
    options = sum(suffix in SHORTCUT_SUFFIXES for suffix in suffixes)
    for suffix in suffixes:
        if suffix in SHORTCUT_SUFFIXES and options == 1 and architecture.shortcut != "none":
            architecture = replace(architecture, shortcut=SHORTCUT_SUFFIXES[suffix])
        elif suffix == "v1.5" and architecture.block == "bottleneck":
            architecture = replace(architecture, block="bottleneck-v1.5")
        elif suffix == "small" and architecture.stem == "imagenet":
            architecture = replace(architecture, stem="small")
        else:
            raise ResnetkitError(
                f"Unknown model '{architecture.name}': '-{suffix}' does not apply. A residual network takes one of "
                "-a, -b and -c; depths 50, 101 and 152 take -v1.5; the ImageNet family takes -small."
            )
    return architecture
