"""`Architecture`, the description from which `models` builds a network, and the names for them.

`parse` knows four kinds of name:

    fixed names        vgg16, resnet50_clip
    the fast network   fast-64-128-256
    timm's variants    resnet50d, resnext50_32x4d, wide_resnet50_2, seresnet50
    the paper's        resnet50, plain34, preact200, cifar-resnet110, cifar-highway20

The last two take suffixes, as in resnet34-a and resnet50-v1.5.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from resnetkit.core.errors import ResnetkitError, suggestion

Stem = Literal[
    "imagenet",
    "deep",
    "deep-tiered",
    "deep-wide",
    "deep-averaged",
    "small",
    "small-pooled",
    "whitening",
    "vgg",
]
Unit = Literal[
    "original", "squeeze-excitation", "anti-aliased", "preact", "highway", "vgg", "pooled"
]
Branch = Literal["single", "basic", "bottleneck", "bottleneck-v1.5"]
# "a", "b" and "c" are the paper's options. "pooled" is option B with ResNet-D's average pooling.
Shortcut = Literal["none", "a", "b", "c", "pooled"]
Head = Literal["average", "max", "attention"]

BASE_WIDTH = 64
IMAGENET_WIDTHS = (64, 128, 256, 512)
CIFAR_WIDTHS = (16, 32, 64)
OWN_PREFIX = "own-"  # of the name of a network that the user's function builds
MAX_DEPTH = 10_000
MAX_WIDTH = 1024  # also inside a first-stage bottleneck, where resnext101_32x32d has this many


class BranchConv(NamedTuple):
    """One convolution of a block's branch."""

    kernel: int
    widening: int = 1  # its output channels, as a multiple of the stage's width
    strided: bool = False  # whether it takes the block's stride


BRANCHES: dict[Branch, tuple[BranchConv, ...]] = {
    "single": (BranchConv(3, strided=True),),
    "basic": (BranchConv(3, strided=True), BranchConv(3)),
    "bottleneck": (BranchConv(1, strided=True), BranchConv(3), BranchConv(1, widening=4)),
    "bottleneck-v1.5": (BranchConv(1), BranchConv(3, strided=True), BranchConv(1, widening=4)),
}


@dataclass(frozen=True)
class Architecture:
    """A stem, stages of blocks, and a head.

    A block is a `branch` of convolutions, a `shortcut`, and the `unit` that joins the two.
    """

    name: str
    stem: Stem
    branch: Branch
    shortcut: Shortcut
    blocks: tuple[int, ...]  # per stage
    widths: tuple[int, ...]  # per stage; a bottleneck's output is four times as wide
    unit: Unit = "original"
    head: Head = "average"
    groups: int = 1  # of a bottleneck's 3x3 convolution, which ResNeXt calls the cardinality
    group_width: int = BASE_WIDTH  # the channels of each group, in a stage of width BASE_WIDTH

    @property
    def small_images(self) -> bool:
        """Whether the stem's convolution keeps the resolution, as suits CIFAR's 32 px."""
        return self.stem in ("small", "small-pooled", "whitening")

    @property
    def kind(self) -> str:
        """The family: "resnet", "plain", or else the unit's name."""
        if self.unit == "original":
            return "plain" if self.shortcut == "none" else "resnet"
        return self.unit

    @property
    def layout(self) -> "Architecture":
        """This architecture without its name, so that resnet34 and resnet34-b compare equal."""
        return replace(self, name="")

    @property
    def input_size(self) -> int:
        """The usual side of an input, in pixels."""
        return 32 if self.small_images else 224

    @property
    def depth(self) -> int:
        """The weighted layers on the longest path, as the paper counts them."""
        # VGG has two layers before its stages and three after. Any other stem counts as one.
        outside_stages = 5 if self.unit == "vgg" else 2
        return outside_stages + sum(self.blocks) * len(BRANCHES[self.branch])

    def branch_channels(self, width: int) -> list[int]:
        """Return the output channels of each convolution of a block, in a stage of this width."""
        *inner, last = BRANCHES[self.branch]
        channels = []
        for conv in inner:
            per_group = conv.widening * width * self.group_width // BASE_WIDTH
            channels.append(per_group * self.groups)
        return [*channels, last.widening * width]


# The paper's networks. Table 1 gives the blocks in each stage, and table 6 the CIFAR depths.
TABLE_1 = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
TABLE_6 = (20, 32, 44, 56, 110, 1202)
# "Identity Mappings in Deep Residual Networks" adds these depths.
IMAGENET_DEPTHS = TABLE_1 | {200: (3, 24, 36, 3)}
PREACT_BOTTLENECK_DEPTHS = (164, 1001)

FAMILY_UNITS: dict[str, Unit] = {
    "resnet": "original",
    "plain": "original",
    "preact": "preact",
    "highway": "highway",
}
SHORTCUT_SUFFIXES: dict[str, Shortcut] = {"a": "a", "b": "b", "c": "c"}
PAPER_PATTERN = (
    rf"(?P<cifar>cifar-)?(?P<family>{'|'.join(FAMILY_UNITS)})(?P<depth>\d{{1,9}})"
    r"(?P<suffixes>(?:-[a-z0-9.]+)*)"
)

# The later variants, under timm's names. Their bottlenecks stride on the 3x3 convolution.
VARIANT_DEPTHS: dict[int, tuple[Branch, tuple[int, ...]]] = {
    10: ("basic", (1, 1, 1, 1)),
    14: ("bottleneck-v1.5", (1, 1, 1, 1)),
    18: ("basic", TABLE_1[18]),
    26: ("bottleneck-v1.5", (2, 2, 2, 2)),
    34: ("basic", TABLE_1[34]),
    50: ("bottleneck-v1.5", TABLE_1[50]),
    101: ("bottleneck-v1.5", TABLE_1[101]),
    152: ("bottleneck-v1.5", TABLE_1[152]),
    200: ("bottleneck-v1.5", IMAGENET_DEPTHS[200]),
    269: ("bottleneck-v1.5", (3, 30, 48, 8)),
}
# The letter after the depth, as in resnet50d.
VARIANT_LETTERS: dict[str, tuple[Stem, Shortcut]] = {
    "": ("imagenet", "b"),
    "c": ("deep", "b"),
    "d": ("deep", "pooled"),
    "s": ("deep-wide", "b"),
    "t": ("deep-tiered", "pooled"),
}
PLAINLY_NAMED_VARIANTS = ("resnet10", "resnet14", "resnet26")  # depths that the paper lacks

_NUMBER = r"[1-9]\d{0,5}"
_DEPTH_AND_LETTER = rf"(?P<depth>[1-9]\d{{0,8}})(?P<letter>[{''.join(VARIANT_LETTERS)}]?)"
VARIANT_PATTERNS = (
    rf"(?P<se>se)?resnet{_DEPTH_AND_LETTER}",
    rf"(?P<se>se)?resnext{_DEPTH_AND_LETTER}_(?P<groups>{_NUMBER})x(?P<width>{_NUMBER})d",
    rf"wide_(?P<se>se)?resnet{_DEPTH_AND_LETTER}_(?P<widening>{_NUMBER})",
)
FAST_PATTERN = rf"fast-({_NUMBER})-({_NUMBER})-({_NUMBER})"


def _vgg(name: str, blocks: tuple[int, ...]) -> Architecture:
    return Architecture(name, "vgg", "single", "none", blocks, (128, 256, 512, 512), unit="vgg")


def _clip(name: str, depth: int, head: Head) -> Architecture:
    """Return one of CLIP's image networks (arXiv 2103.00020)."""
    branch, blocks = VARIANT_DEPTHS[depth]
    return Architecture(
        name, "deep-averaged", branch, "pooled", blocks, IMAGENET_WIDTHS, "anti-aliased", head
    )


_CLIP_NETWORKS = (
    _clip("resnet50_clip", 50, "attention"),
    _clip("resnet50_clip_gap", 50, "average"),
    _clip("resnet101_clip", 101, "attention"),
    _clip("resnet101_clip_gap", 101, "average"),
)
_VGG_NETWORKS = (_vgg("vgg16", (2, 3, 3, 3)), _vgg("vgg19", (2, 4, 4, 4)))
# A network whose name follows no pattern goes here.
FIXED_NAMES = {spec.name: spec for spec in (*_VGG_NETWORKS, *_CLIP_NETWORKS)}

CLIP_NAMES = tuple(spec.name for spec in _CLIP_NETWORKS)
# The variants that timm has a name for. `parse` takes the other combinations too.
TIMM_NAMES = (
    "resnet10t",
    "resnet14t",
    "resnet26",
    *(f"resnet{depth}d" for depth in (18, 26, 34, 50, 101, 152, 200)),
    *(f"resnet{depth}c" for depth in (50, 101, 152)),
    *(f"resnet{depth}s" for depth in (50, 101, 152)),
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
# The names that `info` lists. `parse` also takes any depth 6n+2, any widths, and several suffixes.
KNOWN_NAMES = (
    *(f"resnet{depth}" for depth in TABLE_1),
    *(f"resnet34-{option}" for option in SHORTCUT_SUFFIXES),
    *(f"resnet{depth}-v1.5" for depth in (50, 101, 152)),
    "resnet18-small",
    "resnet18-small-maxpool",
    "plain18",
    "plain34",
    *(f"preact{depth}" for depth in IMAGENET_DEPTHS),
    *(spec.name for spec in _VGG_NETWORKS),
    *(f"cifar-resnet{depth}" for depth in TABLE_6),
    *(f"cifar-plain{depth}" for depth in TABLE_6[:-1]),
    *(f"cifar-preact{depth}" for depth in (110, *PREACT_BOTTLENECK_DEPTHS)),
    "cifar-resnet164-bottleneck",
    "cifar-highway20",
    "cifar-highway32",
    "fast-64-128-256",
    *TIMM_NAMES,
)


def parse(name: str) -> Architecture:
    """Return the architecture that `name` stands for, or refuse it and offer the nearest name."""
    if name.startswith(OWN_PREFIX):
        raise ResnetkitError(
            f"{name} is a network of your own, whose code no file holds. In Python, load, eval, "
            "predict, report and export take the function that builds it, as network=. "
            "Its export needs none."
        )
    lowered = name.lower()
    architecture = (
        FIXED_NAMES.get(lowered)
        or _parse_fast(lowered)
        or _parse_variant(lowered)
        or _parse_paper(lowered)
    )
    if architecture is None:
        raise ResnetkitError(
            f"Unknown model '{name}'.{suggestion(name, KNOWN_NAMES)} `resnet info` lists the names."
        )
    return architecture


def _parse_fast(name: str) -> Architecture | None:
    match = re.fullmatch(FAST_PATTERN, name)
    if not match:
        return None
    widths = tuple(int(width) for width in match.groups())
    if max(widths) > MAX_WIDTH:
        raise ResnetkitError(f"'{name}' is too wide: the limit is {MAX_WIDTH} channels.")
    return Architecture(
        name, "whitening", "basic", "a", (1, 1, 1), widths, unit="pooled", head="max"
    )


def _parse_variant(name: str) -> Architecture | None:
    base, *suffixes = name.split("-")
    if re.fullmatch(r"resnet\d+", base) and base not in PLAINLY_NAMED_VARIANTS:
        return None  # resnet50 is the paper's network, not timm's
    if re.fullmatch(rf"(se)?resnext{_DEPTH_AND_LETTER}", base):
        raise ResnetkitError(
            f"'{base}' needs its number of groups and their width, as in '{base}_32x4d'."
        )
    if base in CLIP_NAMES:
        return _with_suffixes(replace(FIXED_NAMES[base], name=name), suffixes)
    for pattern in VARIANT_PATTERNS:
        match = re.fullmatch(pattern, base)
        if match:
            variant = _variant(base, match.groupdict())
            return _with_suffixes(replace(variant, name=name), suffixes)
    return None


def _variant(name: str, parts: dict[str, str]) -> Architecture:
    """Return the variant that the groups of one of VARIANT_PATTERNS describe."""
    depth = int(parts["depth"])
    if depth not in VARIANT_DEPTHS:
        raise ResnetkitError(
            f"Unknown model '{name}': the depths are {', '.join(map(str, VARIANT_DEPTHS))}."
        )
    branch, blocks = VARIANT_DEPTHS[depth]
    stem, shortcut = VARIANT_LETTERS[parts["letter"]]
    groups = int(parts.get("groups", 1))
    group_width = int(parts.get("width", BASE_WIDTH)) * int(parts.get("widening", 1))
    if branch == "basic" and (groups, group_width) != (1, BASE_WIDTH):
        raise ResnetkitError(
            f"Unknown model '{name}': ResNeXt and Wide ResNet need bottlenecks, as at depth 50."
        )
    if groups * group_width > MAX_WIDTH:
        raise ResnetkitError(
            f"'{name}' is too wide: the limit is {MAX_WIDTH} channels in the first stage."
        )
    return Architecture(
        name,
        stem,
        branch,
        shortcut,
        blocks,
        IMAGENET_WIDTHS,
        unit="squeeze-excitation" if parts["se"] else "original",
        groups=groups,
        group_width=group_width,
    )


def _parse_paper(name: str) -> Architecture | None:
    match = re.fullmatch(PAPER_PATTERN, name)
    if not match:
        return None
    family = match["family"]
    depth = int(match["depth"])
    suffixes = match["suffixes"].split("-")[1:]
    if match["cifar"]:
        published_with_bottlenecks = family == "preact" and depth in PREACT_BOTTLENECK_DEPTHS
        bottlenecks = published_with_bottlenecks or "bottleneck" in suffixes
        architecture = _cifar_network(name, depth, bottlenecks)
        suffixes = [suffix for suffix in suffixes if suffix != "bottleneck"]
    else:
        architecture = _imagenet_network(name, depth)
    architecture = replace(architecture, unit=FAMILY_UNITS[family])
    if family in ("plain", "highway"):
        architecture = replace(architecture, shortcut="none")
    return _with_suffixes(architecture, suffixes)


def _imagenet_network(name: str, depth: int) -> Architecture:
    if depth not in IMAGENET_DEPTHS:
        is_cifar_depth = (depth >= 8 and depth % 6 == 2) or f"cifar-{name}" in KNOWN_NAMES
        hint = f" Did you mean 'cifar-{name}'?" if is_cifar_depth else suggestion(name, KNOWN_NAMES)
        raise ResnetkitError(
            f"Unknown model '{name}': the ImageNet depths are 18, 34, 50, 101, 152 and 200.{hint}"
        )
    branch: Branch = "basic" if depth < 50 else "bottleneck"
    return Architecture(name, "imagenet", branch, "b", IMAGENET_DEPTHS[depth], IMAGENET_WIDTHS)


def _cifar_network(name: str, depth: int, bottlenecks: bool) -> Architecture:
    """Return three stages of n blocks, which make 6n+2 layers, or 9n+2 with bottlenecks."""
    if depth > MAX_DEPTH:
        raise ResnetkitError(f"'{name}' is too deep: the limit is {MAX_DEPTH:,} layers.")
    layers_per_n = 9 if bottlenecks else 6
    n = max(1, round((depth - 2) / layers_per_n))
    nearest_depth = layers_per_n * n + 2
    if depth != nearest_depth:
        nearest_name = name.replace(str(depth), str(nearest_depth), 1)
        raise ResnetkitError(
            f"Unknown model '{name}': the depth must be {layers_per_n}n+2. "
            f"Did you mean '{nearest_name}'?"
        )
    if bottlenecks:
        return Architecture(name, "small", "bottleneck", "b", (n, n, n), CIFAR_WIDTHS)
    return Architecture(name, "small", "basic", "a", (n, n, n), CIFAR_WIDTHS)


def _with_suffixes(architecture: Architecture, suffixes: list[str]) -> Architecture:
    """Return `architecture` as its suffixes change it, refusing any that does not apply."""
    options_given = sum(suffix in SHORTCUT_SUFFIXES for suffix in suffixes)
    takes_option = options_given == 1 and architecture.shortcut in SHORTCUT_SUFFIXES
    for suffix in suffixes:
        if suffix in SHORTCUT_SUFFIXES and takes_option:
            architecture = replace(architecture, shortcut=SHORTCUT_SUFFIXES[suffix])
        elif suffix == "v1.5" and architecture.branch == "bottleneck":
            architecture = replace(architecture, branch="bottleneck-v1.5")
        elif suffix == "small" and architecture.stem == "imagenet":
            architecture = replace(architecture, stem="small")
        elif suffix == "maxpool" and architecture.stem == "small":
            architecture = replace(architecture, stem="small-pooled")
        else:
            raise ResnetkitError(
                f"Unknown model '{architecture.name}': '-{suffix}' does not apply. A residual "
                "network takes one of -a, -b and -c; the paper's bottlenecks take -v1.5; the "
                "ImageNet family takes -small, and the cifar- family -bottleneck. After -small or "
                "cifar-, -maxpool keeps the stem's max pooling."
            )
    return architecture
