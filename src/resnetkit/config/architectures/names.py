"""Architecture names: the paper's networks and its relatives here, and the later variants through `variants`."""

import re
from dataclasses import replace

from resnetkit.config.architectures import variants
from resnetkit.config.architectures.spec import Architecture, Branch, Shortcut, Unit
from resnetkit.core.errors import ResnetkitError, suggestion

MAX_DEPTH = 10_000
MAX_WIDTH = 1024
TABLE_1 = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
IMAGENET_DEPTHS = TABLE_1 | {
    200: (3, 24, 36, 3)
}  # the last is from "Identity Mappings in Deep Residual Networks"
TABLE_6 = (20, 32, 44, 56, 110, 1202)
PREACT_BOTTLENECKS = (164, 1001)
VGG_BLOCKS = {"vgg16": (2, 3, 3, 3), "vgg19": (2, 4, 4, 4)}
SHORTCUT_SUFFIXES: dict[str, Shortcut] = {"a": "a", "b": "b", "c": "c"}
UNITS: dict[str, Unit] = {
    "resnet": "original",
    "plain": "original",
    "preact": "preact",
    "highway": "highway",
}

# The usual names. `parse` also takes any other depth 6n+2, any widths, and suffixes in combination.
KNOWN_NAMES = (
    *(f"resnet{depth}" for depth in TABLE_1),
    *(f"resnet34-{option}" for option in SHORTCUT_SUFFIXES),
    *(f"resnet{depth}-v1.5" for depth in (50, 101, 152)),
    "resnet18-small",
    "plain18",
    "plain34",
    *(f"preact{depth}" for depth in IMAGENET_DEPTHS),
    *VGG_BLOCKS,
    *(f"cifar-resnet{depth}" for depth in TABLE_6),
    *(f"cifar-plain{depth}" for depth in TABLE_6[:-1]),
    *(f"cifar-preact{depth}" for depth in (110, *PREACT_BOTTLENECKS)),
    "cifar-resnet164-bottleneck",
    "cifar-highway20",
    "cifar-highway32",
    "fast-64-128-256",
    *variants.TIMM_NAMES,
)


def parse(name: str) -> Architecture:
    """The architecture that `name` stands for."""
    lowered = name.lower()
    if lowered in VGG_BLOCKS:
        return Architecture(
            lowered, "vgg", "single", "none", VGG_BLOCKS[lowered], (128, 256, 512, 512), "vgg"
        )
    if match := re.fullmatch(r"fast-([1-9]\d{0,5})-([1-9]\d{0,5})-([1-9]\d{0,5})", lowered):
        widths = tuple(int(width) for width in match.groups())
        if max(widths) > MAX_WIDTH:
            raise ResnetkitError(f"'{name}' is too wide: the limit is {MAX_WIDTH} channels.")
        return Architecture(lowered, "whitening", "basic", "a", (1, 1, 1), widths, "pooled", "max")
    base, *suffixes = lowered.split("-")
    # A bare depth, as in resnet50, is the paper's network, unless the paper has no such depth.
    bare_depth = re.fullmatch(r"resnet\d+", base) and base not in variants.BARE_NAMES
    if not bare_depth and (variant := variants.parse(base)):
        return _with_suffixes(replace(variant, name=lowered), suffixes)
    if match := re.fullmatch(
        rf"(cifar-)?({'|'.join(UNITS)})(\d{{1,9}})((?:-[a-z0-9.]+)*)", lowered
    ):
        kind, depth, suffixes = match[2], int(match[3]), match[4].split("-")[1:]
        if match[1]:
            bottlenecks = "bottleneck" in suffixes or (
                kind == "preact" and depth in PREACT_BOTTLENECKS
            )
            architecture = _small_family(lowered, depth, bottlenecks)
            suffixes = [suffix for suffix in suffixes if suffix != "bottleneck"]
        else:
            architecture = _imagenet_family(lowered, depth)
        shortcut = "none" if kind in ("plain", "highway") else architecture.shortcut
        return _with_suffixes(replace(architecture, unit=UNITS[kind], shortcut=shortcut), suffixes)
    raise ResnetkitError(
        f"Unknown model '{name}'.{suggestion(name, KNOWN_NAMES)} `resnet info` lists the names."
    )


def _imagenet_family(name: str, depth: int) -> Architecture:
    if depth not in IMAGENET_DEPTHS:
        small = (depth >= 8 and depth % 6 == 2) or f"cifar-{name}" in KNOWN_NAMES
        hint = f" Did you mean 'cifar-{name}'?" if small else suggestion(name, KNOWN_NAMES)
        raise ResnetkitError(
            f"Unknown model '{name}': the ImageNet depths are 18, 34, 50, 101, 152 and 200.{hint}"
        )
    branch: Branch = "basic" if depth < 50 else "bottleneck"
    return Architecture(name, "imagenet", branch, "b", IMAGENET_DEPTHS[depth], (64, 128, 256, 512))


def _small_family(name: str, depth: int, bottlenecks: bool) -> Architecture:
    if depth > MAX_DEPTH:
        raise ResnetkitError(f"'{name}' is too deep: the limit is {MAX_DEPTH:,} layers.")
    period = 9 if bottlenecks else 6
    n = max(1, round((depth - 2) / period))
    if depth != period * n + 2:
        nearest = name.replace(str(depth), str(period * n + 2), 1)
        raise ResnetkitError(
            f"Unknown model '{name}': the depth must be {period}n+2. Did you mean '{nearest}'?"
        )
    architecture = Architecture(name, "small", "basic", "a", (n, n, n), (16, 32, 64))
    return replace(architecture, branch="bottleneck", shortcut="b") if bottlenecks else architecture


def _with_suffixes(architecture: Architecture, suffixes: list[str]) -> Architecture:
    options = sum(suffix in SHORTCUT_SUFFIXES for suffix in suffixes)
    for suffix in suffixes:
        if (
            suffix in SHORTCUT_SUFFIXES
            and options == 1
            and architecture.shortcut in SHORTCUT_SUFFIXES
        ):
            architecture = replace(architecture, shortcut=SHORTCUT_SUFFIXES[suffix])
        elif suffix == "v1.5" and architecture.branch == "bottleneck":
            architecture = replace(architecture, branch="bottleneck-v1.5")
        elif suffix == "small" and architecture.stem == "imagenet":
            architecture = replace(architecture, stem="small")
        else:
            raise ResnetkitError(
                f"Unknown model '{architecture.name}': '-{suffix}' does not apply. A residual network takes one of "
                "-a, -b and -c; the paper's bottlenecks take -v1.5; the ImageNet family takes -small, and the "
                "cifar- family -bottleneck."
            )
    return architecture
