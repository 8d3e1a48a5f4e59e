"""Working out a backbone's architecture from the shapes of its tensors.

The shapes suggest a few architecture names. Each of those is then built without memory, and its
shapes are compared with the backbone's.
"""

import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.models.network import meta_network
from resnetkit.weights import key_names
from resnetkit.weights.backbones import Naming, StoredBackbone
from resnetkit.weights.checkpoint import MAX_SETTING_LENGTH, Checkpoint, last_part

# The keys under which scripts record the name of the architecture.
ARCHITECTURE_KEYS = {"arch", "architecture", "model", "model_name", "backbone", "net", "network"}
SHORTCUT_SUFFIXES = ("", "-a", "-b", "-c")
STRIDE_SUFFIXES = ("", "-v1.5")
COMPARED_BLOCKS = 2  # of each stage; all the later blocks have the shapes of the second
PLAIN_WIDTH = 64  # inside the first stage's blocks, unless the network is a wide one
# timm's letter for a stem of three convolutions, by the channels of the first. With any other
# number it is c or d, which differ in their shortcuts.
STEM_LETTERS = {24: "t", 64: "s"}
_BLOCK = re.compile(r"layer(?P<stage>\d)\.(?P<position>\d{1,4})\.")
_ANTI_ALIASED_NAME = re.compile(r"(se)?resne(t|xt)(aa|blur)\d")
_CAFFE_STYLE = re.compile(r"style\s?=\s?['\"]caffe")


def identify(backbone: StoredBackbone, checkpoint: Checkpoint, reporter: Reporter) -> Architecture:
    """Return the architecture that the backbone's tensors fit, or else the nearest one.

    Loading the tensors into the nearest one raises an error that says how they differ.
    """
    recorded_names = _recorded_names(checkpoint)
    for name in recorded_names:
        if _ANTI_ALIASED_NAME.match(name):
            raise ResnetkitError(
                f"{checkpoint.source} says that it is a {name}, whose anti-aliasing resnetkit does "
                "not have."
            )
    differences = {spec: _count_differences(backbone, spec) for spec in _candidates(backbone)}
    if not differences:
        counts = ", ".join(map(str, _block_counts(backbone)))
        raise ResnetkitError(
            f"{checkpoint.source} has stages of {counts} blocks, which no architecture in "
            "`resnet info` has."
        )
    fitting = [spec for spec, count in differences.items() if count == 0]
    if not fitting:
        return min(differences, key=lambda spec: differences[spec])

    spec = _choose_among(fitting, recorded_names, checkpoint.source)
    note = f"The tensors are those of {spec.name}."
    if backbone.naming is not Naming.OURS and spec.name.endswith("-v1.5"):
        note += (
            " Libraries that use these key names stride on a bottleneck's 3x3 convolution, "
            "hence v1.5."
        )
    if "-small" in spec.name:
        note += (
            " That assumes no max pooling after the first convolution. If the network has it, "
            f"convert it with --arch {spec.name}-maxpool."
        )
    reporter.note(note)
    return spec


def fits(backbone: StoredBackbone, spec: Architecture) -> bool:
    """Return whether the backbone has the shapes of this architecture."""
    return _block_counts(backbone) == spec.blocks and _count_differences(backbone, spec) == 0


def fitting_names(backbone: StoredBackbone) -> list[str]:
    """Return the name of each architecture whose shapes the backbone has."""
    return [spec.name for spec in _candidates(backbone) if fits(backbone, spec)]


def check_stride(spec: Architecture, checkpoint: Checkpoint) -> None:
    """Refuse another library's bottlenecks if `spec` would stride elsewhere than they did.

    Where a bottleneck strides does not show in the shapes of its tensors.
    """
    if not spec.branch.startswith("bottleneck"):
        return
    if any(_CAFFE_STYLE.search(text) for text in checkpoint.texts.values()):
        raise ResnetkitError(
            f"{checkpoint.source} says that it is in Caffe's style, with other strides and usually "
            "BGR inputs. Give weights of style='pytorch'."
        )
    if spec.branch == "bottleneck":
        raise ResnetkitError(
            f"torchvision's and timm's bottlenecks stride on the 3x3 convolution, and {spec.name} "
            "strides on the 1x1. The weights would load and give wrong answers. "
            f"Give --arch {spec.name}-v1.5."
        )


def _recorded_names(checkpoint: Checkpoint) -> set[str]:
    """Return the texts in a checkpoint that may name its architecture, in lower case."""
    return {
        text[:MAX_SETTING_LENGTH].lower()
        for key, text in checkpoint.texts.items()
        if last_part(key) in ARCHITECTURE_KEYS
    }


def _choose_among(
    fitting: list[Architecture], recorded_names: set[str], source: str
) -> Architecture:
    """Return the only architecture that fits, or else the one that the checkpoint names."""
    # With one block in each stage, option C can be the very same network as option B.
    fitting = [spec for spec in fitting if spec.shortcut != "c"] or fitting
    if len(fitting) == 1:
        return fitting[0]
    named = [
        spec
        for spec in fitting
        if spec.name in recorded_names or spec.name.removeprefix("cifar-") in recorded_names
    ]
    if len(named) == 1:
        return named[0]
    raise ResnetkitError(
        f"{source} fits {listing(spec.name for spec in fitting)}, which have the same tensors but "
        "give different answers. Say which it is with `resnet convert --arch`."
    )


def _block_counts(backbone: StoredBackbone) -> tuple[int, ...]:
    """Return the number of blocks in each stage."""
    matches = filter(None, map(_BLOCK.match, backbone.tensors))
    blocks = {(match["stage"], match["position"]) for match in matches}
    counts = Counter(stage for stage, _ in blocks)
    return tuple(counts[stage] for stage in sorted(counts))


def _count_differences(backbone: StoredBackbone, spec: Architecture) -> int:
    """Count the weights that differ in name or shape, in the stem and each stage's first blocks."""
    shortened = replace(spec, blocks=tuple(min(count, COMPARED_BLOCKS) for count in spec.blocks))
    expected = set()
    for key, placeholder in meta_network(shortened, 1).state_dict().items():
        if not key.startswith("head.fc."):
            expected.add((key_names.torchvision_name(key), placeholder.shape))
    actual = set()
    for key, tensor in backbone.tensors.items():
        block = _BLOCK.match(key)
        if not block or int(block["position"]) < COMPARED_BLOCKS:
            actual.add((key, tensor.shape))
    return sum(key.endswith("weight") for key, _ in expected ^ actual)


def _candidates(backbone: StoredBackbone) -> list[Architecture]:
    """Return the architectures with the backbone's numbers of blocks, by their shortest names."""
    blocks = _block_counts(backbone)
    base_names = _base_names(backbone, sum(blocks))
    by_layout: dict[Architecture, Architecture] = {}
    for parts in itertools.product(base_names, SHORTCUT_SUFFIXES, STRIDE_SUFFIXES):
        try:
            spec = architectures.parse("".join(parts))
        except ResnetkitError:  # most of the combinations name nothing
            continue
        # No other library builds the paper's bottleneck, which strides on its 1x1 convolution.
        is_possible = spec.branch != "bottleneck" or backbone.naming is Naming.OURS
        if is_possible and spec.blocks == blocks:
            by_layout.setdefault(spec.layout, spec)
    return list(by_layout.values())


class _ConvShape(NamedTuple):
    """The shape of a convolution's weight. It is all zeros if there is no such convolution."""

    outputs: int = 0
    group_width: int = 0
    height: int = 0
    width: int = 0


def _conv_shape(backbone: StoredBackbone, layer: str) -> _ConvShape:
    weight = backbone.tensors.get(f"{layer}.weight")
    if weight is None or weight.ndim != 4:
        return _ConvShape()
    return _ConvShape(*weight.shape)


def _has_conv(backbone: StoredBackbone, layer: str) -> bool:
    return _conv_shape(backbone, layer).outputs > 0


def _base_names(backbone: StoredBackbone, block_count: int) -> list[str]:
    """Return names that the backbone may have, before any suffix for its shortcut or its stride."""
    # CLIP's networks have the tensors of ResNet-D, so only timm's names tell the two apart.
    if backbone.naming is Naming.CLIP:
        return list(architectures.CLIP_NAMES)
    is_ours = backbone.naming is Naming.OURS
    names = list(architectures.CLIP_NAMES) if is_ours else []

    third_convs = ("layer1.0.conv3", "layer1.0.2.0.conv")  # the second is in our highway blocks
    has_bottlenecks = any(_has_conv(backbone, layer) for layer in third_convs)
    depth = 2 + block_count * (3 if has_bottlenecks else 2)
    small = "-small" if _conv_shape(backbone, "conv1").height == 3 else ""
    bottleneck = "-bottleneck" if has_bottlenecks else ""
    kinds = ("resnet", "plain", "preact", "highway") if is_ours else ("resnet", "plain")
    for kind in kinds:
        names += [f"{kind}{depth}{small}", f"cifar-{kind}{depth}{bottleneck}"]
    if is_ours:
        widths = [_conv_shape(backbone, f"layer{n}.0.widen.conv").outputs for n in (1, 2, 3)]
        names += ["vgg16", "vgg19", "fast-" + "-".join(map(str, widths))]
    return [*names, _variant_name(backbone, depth) + small]


def _variant_name(backbone: StoredBackbone, depth: int) -> str:
    """Return the name that timm would give to a network of these shapes."""
    se = "se" if _has_conv(backbone, "layer1.0.se.fc1") else ""
    letter = _stem_letter(backbone)
    channels, group_width, _, _ = _conv_shape(backbone, "layer1.0.conv2")
    if 0 < group_width < channels:
        return f"{se}resnext{depth}{letter}_{channels // group_width}x{group_width}d"
    if channels > PLAIN_WIDTH:
        return f"wide_{se}resnet{depth}{letter}_{channels // PLAIN_WIDTH}"
    return f"{se}resnet{depth}{letter}"


def _stem_letter(backbone: StoredBackbone) -> str:
    """Return the letter that follows the depth in timm's names, as in resnet50d."""
    stem_channels = _conv_shape(backbone, key_names.DEEP_STEM_CONVS[0]).outputs
    if not stem_channels:
        return ""
    if stem_channels in STEM_LETTERS:
        return STEM_LETTERS[stem_channels]
    shortcut_pools_first = _has_conv(backbone, "layer2.0.downsample.1")
    return "d" if shortcut_pools_first else "c"
