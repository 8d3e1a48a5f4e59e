"""Finds every ResNet in a checkpoint by the names of its tensors, under any prefix."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.weights import key_names
from resnetkit.weights.checkpoint import Checkpoint

MAX_NETWORKS = 64
# Each pattern matches a tensor of a network's first block. Its group is the prefix of that network's names.
_OURS = re.compile(r"(|.*\.)stages\.conv2\.0\..*")
_NAMED = re.compile(
    r"(|.*\.)(?:layer1\.0\.conv1|encoder\.stages\.0\.layers\.0\.layer\.0\.convolution)\.weight"
)
_CLIP = re.compile(r"(|.*\.)stages\.0\.0\.shortcut\.conv\.bn\.weight")
_NUMBERED = re.compile(r"(|.*\.)(\d{1,3})\.0\.conv1\.weight")
_BACKBONE_KEY = re.compile(r"(conv1|bn1|maxpool|layer\d\.\d{1,4}\.\w+)\..*")
_OUR_BACKBONE_KEY = re.compile(r"(stem|stages|head\.attention)\.")
ATTENTION = "attention."  # starts the names of the tensors of CLIP's pooling
_PROFILER_COUNTS = ("total_ops", "total_params")  # buffers that thop leaves in each module
DETECTOR_WORDS = {"rpn", "roi", "fpn", "bbox", "box", "anchor", "anchors"}


@dataclass(frozen=True)
class Backbone:
    """A network without its last layer."""

    prefix: str  # with its closing dot, if it is not empty
    tensors: dict[str, Tensor]  # under torchvision's names
    keys: frozenset[str]  # the same tensors, by their names in the checkpoint
    ours: bool  # whether those are the names of `resnetkit.network`
    clip: bool = False  # whether they are those that timm gives to CLIP's networks

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def has_attention(self) -> bool:
        return f"{ATTENTION}pos_embed" in self.tensors

    def without_attention(self) -> "Backbone":
        return self.with_tensors(
            {key: value for key, value in self.tensors.items() if not key.startswith(ATTENTION)}
        )

    def equals(self, other: "Backbone") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            tensor.dtype == other.tensors[key].dtype and torch.equal(tensor, other.tensors[key])
            for key, tensor in self.tensors.items()
        )

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Backbone":
        return replace(self, tensors=tensors)


def find(checkpoint: Checkpoint) -> list[Backbone]:
    """One or more."""
    kinds: dict[str, re.Pattern[str]] = {}
    for pattern in (_NUMBERED, _NAMED, _CLIP, _OURS):
        kinds |= {
            match[1]: pattern for key in checkpoint.tensors if (match := pattern.fullmatch(key))
        }
    if len(kinds) > MAX_NETWORKS:
        raise ResnetkitError(
            f"{checkpoint.source} is over the limit of {MAX_NETWORKS} networks in one file."
        )
    if not kinds:
        raise ResnetkitError(f"{checkpoint.source} {_why_none(checkpoint)}")
    return [_collect(checkpoint.tensors, prefix, pattern) for prefix, pattern in kinds.items()]


def _why_none(checkpoint: Checkpoint) -> str:
    if not checkpoint.tensors:
        return "holds no tensors. Other objects are never loaded, since that could run code: save `model.state_dict()`."
    detector = any(key_names.words(key) & DETECTOR_WORDS for key in checkpoint.tensors)
    return (
        f"{'is a detector, and ' if detector else ''}holds no ResNet under the key names of torchvision, timm, "
        f"transformers, mmpretrain or resnetkit. It has {listing(checkpoint.tensors, 3)}."
    )


def _collect(tensors: Mapping[str, Tensor], prefix: str, kind: re.Pattern[str]) -> Backbone:
    inside = [
        key[len(prefix) :]
        for key in tensors
        if key.startswith(prefix) and not key.endswith(_PROFILER_COUNTS)
    ]
    if kind is _OURS:
        names = {
            key: key_names.translate(key, key_names.OURS)
            for key in inside
            if _OUR_BACKBONE_KEY.match(key)
        }
    else:
        named = _children_by_name(inside) if kind is _NUMBERED else str
        rules = key_names.FROM_CLIP if kind is _CLIP else key_names.FOREIGN
        names = {key: key_names.translate(named(key), rules) for key in inside}
        names = {
            key: name
            for key, name in names.items()
            if _BACKBONE_KEY.fullmatch(name) or (kind is _CLIP and name.startswith(ATTENTION))
        }
    found = {name: tensors[prefix + key] for key, name in names.items()}
    if "layer1.0.downsample.2.weight" in found:
        found = {
            key_names.translate(name, key_names.SKIP_FIRST_POOL): tensor
            for name, tensor in found.items()
        }
    keys = frozenset(prefix + key for key in names)
    return Backbone(prefix, _without_conv_biases(found), keys, kind is _OURS, kind is _CLIP)


def _children_by_name(keys: list[str]) -> Callable[[str], str]:
    """For `nn.Sequential(*resnet.children())`, as fastai builds: gives each numbered child its name back."""
    stages = sorted(
        {int(match[2]) for key in keys if (match := _NUMBERED.fullmatch(key)) and not match[1]}
    )
    children = {int(match[1]) for key in keys if (match := re.match(r"(\d{1,3})\.", key))}
    stem = sorted(child for child in children if child < stages[0])
    names = dict(
        zip(map(str, stem), ("conv1", "bn1") if len(stem) > 1 else ("stem",), strict=False)
    )
    names |= {str(child): f"layer{number}" for number, child in enumerate(stages, 1)}

    def named(key: str) -> str:
        child, dot, rest = key.partition(".")
        return names.get(child, child) + dot + rest

    return named


def _without_conv_biases(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A bias before a BatchNorm only shifts the mean that it subtracts, so moving it there changes no output."""
    tensors = dict(tensors)
    for key in list(tensors):
        norm = re.sub(r"conv(\d)\.bias$", r"bn\1.running_mean", key)
        norm = norm.replace("downsample.0.bias", "downsample.1.running_mean")
        if norm != key and norm in tensors and tensors[norm].shape == tensors[key].shape:
            tensors[norm] = tensors[norm].float() - tensors.pop(key).float()
    return tensors
