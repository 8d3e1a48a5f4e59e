"""Works out a backbone's architecture from the shapes of its tensors."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.models.network import meta_network
from resnetkit.weights import key_names
from resnetkit.weights.backbones import Backbone
from resnetkit.weights.checkpoint import Checkpoint

ARCHITECTURE_SETTINGS = (
    "arch",
    "architecture",
    "model",
    "model_name",
    "backbone",
    "net",
    "network",
)
_BLOCK = re.compile(r"layer(\d)\.(\d{1,4})\.")


def identify(backbone: Backbone, checkpoint: Checkpoint, reporter: Reporter) -> Architecture:
    source, recorded = checkpoint.source, _recorded_names(checkpoint)
    if unlike := [name for name in recorded if re.match(r"(se)?resne(t|xt)(aa|blur)\d", name)]:
        raise ResnetkitError(
            f"{source} says that it is a {unlike[0]}, whose anti-aliasing resnetkit does not have."
        )
    differences = {spec: _differences(backbone, spec) for spec in _candidates(backbone)}
    if not differences:
        counts = ", ".join(map(str, _block_counts(backbone)))
        raise ResnetkitError(
            f"{source} has stages of {counts} blocks, which no architecture in `resnet info` has."
        )
    nearest = min(differences, key=differences.__getitem__)
    if differences[nearest]:
        return nearest  # loading the tensors into it says what differs
    fitting = [spec for spec, count in differences.items() if not count]
    # With one block in each stage, option C can be the very same network as option B.
    fitting = [spec for spec in fitting if spec.shortcut != "c"] or fitting
    named = [spec for spec in fitting if {spec.name, spec.name.removeprefix("cifar-")} & recorded]
    if len(named) != 1 and len(fitting) > 1:
        raise ResnetkitError(
            f"{source} fits {listing(spec.name for spec in fitting)}, which have the same tensors but give different "
            "answers. Say which it is with `resnet convert --arch`."
        )
    spec = (named or fitting)[0]
    note = f"The tensors are those of {spec.name}."
    if spec.name.endswith("-v1.5") and not backbone.ours:
        note += " Libraries that use these key names stride on a bottleneck's 3x3 convolution, hence v1.5."
    if "-small" in spec.name and not backbone.ours:
        note += " That assumes no max pooling after the first convolution."
    reporter.note(note)
    return spec


def check_stride(spec: Architecture, checkpoint: Checkpoint) -> None:
    """For key names of other libraries. Where a bottleneck strides does not show in the shapes of its tensors."""
    if not spec.branch.startswith("bottleneck"):
        return
    if any(re.search(r"style\s?=\s?['\"]caffe", text) for text in checkpoint.texts.values()):
        raise ResnetkitError(
            f"{checkpoint.source} says that it is in Caffe's style, with other strides and usually BGR inputs. "
            "Give weights of style='pytorch'."
        )
    if spec.branch == "bottleneck":
        raise ResnetkitError(
            f"torchvision's and timm's bottlenecks stride on the 3x3 convolution, and {spec.name} strides on the 1x1. "
            f"The weights would load and give wrong answers. Give --arch {spec.name}-v1.5."
        )


def fits(backbone: Backbone, spec: Architecture) -> bool:
    return _block_counts(backbone) == spec.blocks and not _differences(backbone, spec)


def fitting_names(backbone: Backbone) -> list[str]:
    return [spec.name for spec in _candidates(backbone) if not _differences(backbone, spec)]


def _recorded_names(checkpoint: Checkpoint) -> set[str]:
    texts = (
        text
        for key, text in checkpoint.texts.items()
        if key.rpartition(".")[2] in ARCHITECTURE_SETTINGS
    )
    return {text[:100].lower() for text in texts}


def _block_counts(backbone: Backbone) -> tuple[int, ...]:
    blocks = {match.groups() for key in backbone.tensors if (match := _BLOCK.match(key))}
    return tuple(count for _, count in sorted(Counter(stage for stage, _ in blocks).items()))


def _differences(backbone: Backbone, spec: Architecture) -> int:
    """How many weights differ in name or shape, in the stem and in the first two blocks of each stage."""
    short = meta_network(
        replace(spec, blocks=tuple(min(count, 2) for count in spec.blocks)), 1
    ).state_dict()
    expected = {
        (key_names.translate(key, key_names.OURS), like.shape)
        for key, like in short.items()
        if not key.startswith("head.fc.")
    }
    found = {
        (key, tensor.shape)
        for key, tensor in backbone.tensors.items()
        if not (at := _BLOCK.match(key)) or int(at[2]) < 2
    }
    return sum(key.endswith("weight") for key, _ in expected ^ found)


def _candidates(backbone: Backbone) -> list[Architecture]:
    """The architectures with the backbone's numbers of blocks, each under its shortest name."""
    blocks = _block_counts(backbone)
    found: dict[Architecture, Architecture] = {}
    for parts in itertools.product(
        _base_names(backbone, blocks), ("", "-a", "-b", "-c"), ("", "-v1.5")
    ):
        with contextlib.suppress(ResnetkitError):
            spec = architectures.parse("".join(parts))
            if spec.blocks == blocks and (backbone.ours or spec.branch != "bottleneck"):
                found.setdefault(spec.layout, spec)
    return list(found.values())


def _base_names(backbone: Backbone, blocks: tuple[int, ...]) -> Iterator[str]:
    def shape(layer: str) -> tuple[int, ...]:
        """A convolution's outputs, inputs for each group, height and width; zeros if there is none."""
        weight = backbone.tensors.get(f"{layer}.weight")
        return tuple(weight.shape) if weight is not None and weight.ndim == 4 else (0, 0, 0, 0)

    # CLIP's networks have the tensors of ResNet-D, so only timm's names for them tell the two apart.
    if backbone.clip or backbone.ours:
        yield from architectures.CLIP_NAMES
    if backbone.clip:
        return
    small = "-small" if shape("conv1")[2] == 3 else ""
    kinds = ("resnet", "plain", "preact", "highway") if backbone.ours else ("resnet", "plain")
    convolutions = 3 if shape("layer1.0.conv3")[0] or shape("layer1.0.2.0.conv")[0] else 2
    depth = 2 + convolutions * sum(blocks)
    for kind in kinds:
        yield f"{kind}{depth}{small}"
        yield f"cifar-{kind}{depth}{'-bottleneck' if convolutions == 3 else ''}"
    if backbone.ours:
        yield from ("vgg16", "vgg19")
        yield "fast-" + "-".join(str(shape(f"layer{stage}.0.widen.conv")[0]) for stage in (1, 2, 3))

    pooled = shape("layer2.0.downsample.1")[0] > 0
    letter = {0: "", 24: "t", 64: "s"}.get(shape("conv1.0")[0], "d" if pooled else "c")
    se = "se" if shape("layer1.0.se.fc1")[0] else ""
    channels, group_width = shape("layer1.0.conv2")[:2]
    if 0 < group_width < channels:
        yield f"{se}resnext{depth}{letter}_{channels // group_width}x{group_width}d{small}"
    elif channels > 64:
        yield f"wide_{se}resnet{depth}{letter}_{channels // 64}{small}"
    else:
        yield f"{se}resnet{depth}{letter}{small}"
