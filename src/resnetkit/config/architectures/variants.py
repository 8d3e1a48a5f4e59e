"""The later variants of the ImageNet ResNet, under timm's names: ResNeXt, Wide ResNet, ResNet-D, SE-ResNet and CLIP's.

All of their bottlenecks stride on the 3x3 convolution, except that CLIP's average its output.
"""

import re
from dataclasses import replace

from resnetkit.config.architectures.spec import (
    BASE_WIDTH,
    Architecture,
    Branch,
    Head,
    Shortcut,
    Stem,
)
from resnetkit.core.errors import ResnetkitError

WIDTHS = (64, 128, 256, 512)
MAX_INNER_WIDTH = (
    1024  # the channels inside a bottleneck of the first stage; resnext101_32x32d has this many
)
# For each depth, the kind of block and the number of them in each stage.
DEPTHS: dict[int, tuple[Branch, tuple[int, ...]]] = {
    10: ("basic", (1, 1, 1, 1)),
    14: ("bottleneck-v1.5", (1, 1, 1, 1)),
    18: ("basic", (2, 2, 2, 2)),
    26: ("bottleneck-v1.5", (2, 2, 2, 2)),
    34: ("basic", (3, 4, 6, 3)),
    50: ("bottleneck-v1.5", (3, 4, 6, 3)),
    101: ("bottleneck-v1.5", (3, 4, 23, 3)),
    152: ("bottleneck-v1.5", (3, 8, 36, 3)),
    200: ("bottleneck-v1.5", (3, 24, 36, 3)),
    269: ("bottleneck-v1.5", (3, 30, 48, 8)),
}
# The letter after the depth, as in resnet50d.
LETTERS: dict[str, tuple[Stem, Shortcut]] = {
    "": ("imagenet", "b"),
    "c": ("deep", "b"),
    "d": ("deep", "pooled"),
    "s": ("deep-wide", "b"),
    "t": ("deep-tiered", "pooled"),
}
_DEPTH = rf"(?P<depth>[1-9]\d{{0,8}})(?P<letter>[{''.join(LETTERS)}]?)"
_PATTERNS = (
    rf"(?P<se>se)?resnet{_DEPTH}",
    rf"(?P<se>se)?resnext{_DEPTH}_(?P<groups>[1-9]\d{{0,5}})x(?P<width>[1-9]\d{{0,5}})d",
    rf"wide_(?P<se>se)?resnet{_DEPTH}_(?P<widening>[1-9]\d{{0,5}})",
)

# CLIP's image networks (arXiv 2103.00020). Those named _gap have global average pooling in place of attention pooling.
CLIP_NAMES = {
    f"resnet{depth}_clip{pooling}": depth for depth in (50, 101) for pooling in ("", "_gap")
}

BARE_NAMES = ("resnet10", "resnet14", "resnet26")  # depths that the paper lacks
# The combinations that timm has a name for. `parse` takes the others too.
TIMM_NAMES = (
    "resnet10t",
    "resnet14t",
    "resnet26",
    *(f"resnet{depth}d" for depth in (18, 26, 34, 50, 101, 152, 200)),
    *(f"resnet{depth}{letter}" for letter in "cs" for depth in (50, 101, 152)),
    "resnet26t",
    "resnet50t",
    "wide_resnet50_2",
    "wide_resnet101_2",
    "resnext50_32x4d",
    "resnext50d_32x4d",
    *(f"resnext101_{groups}d" for groups in ("32x4", "32x8", "32x16", "32x32", "64x4")),
    *(f"seresnet{depth}" for depth in (18, 34, 50, "50t", 101, 152, "152d", "200d", "269d")),
    *(f"seresnext{depth}_32x4d" for depth in ("26d", "26t", 50, 101)),
    "seresnext101_32x8d",
    "seresnext101d_32x8d",
    "seresnext101_64x4d",
    *CLIP_NAMES,
)


def parse(name: str) -> Architecture | None:
    """The variant that a lower-case name stands for, or None if the name has another form."""
    if name in CLIP_NAMES:
        branch, blocks = DEPTHS[CLIP_NAMES[name]]
        head: Head = "average" if name.endswith("_gap") else "attention"
        return Architecture(
            name, "deep-averaged", branch, "pooled", blocks, WIDTHS, "anti-aliased", head
        )
    parts = next(
        (match.groupdict() for pattern in _PATTERNS if (match := re.fullmatch(pattern, name))), None
    )
    if re.fullmatch(rf"(se)?resnext{_DEPTH}", name):
        raise ResnetkitError(
            f"'{name}' needs its number of groups and their width, as in '{name}_32x4d'."
        )
    if parts is None:
        return None
    if int(parts["depth"]) not in DEPTHS:
        raise ResnetkitError(
            f"Unknown model '{name}': the depths are {', '.join(map(str, DEPTHS))}."
        )
    branch, blocks = DEPTHS[int(parts["depth"])]
    stem, shortcut = LETTERS[parts["letter"]]
    groups = int(parts.get("groups", 1))
    group_width = int(parts.get("width", BASE_WIDTH)) * int(parts.get("widening", 1))
    if branch == "basic" and (groups, group_width) != (1, BASE_WIDTH):
        raise ResnetkitError(
            f"Unknown model '{name}': ResNeXt and Wide ResNet need bottlenecks, as at depth 50."
        )
    if groups * group_width > MAX_INNER_WIDTH:
        raise ResnetkitError(
            f"'{name}' is too wide: the limit is {MAX_INNER_WIDTH} channels in the first stage."
        )
    spec = Architecture(name, stem, branch, shortcut, blocks, WIDTHS)
    return replace(
        spec,
        unit="squeeze-excitation" if parts["se"] else "original",
        groups=groups,
        group_width=group_width,
    )
