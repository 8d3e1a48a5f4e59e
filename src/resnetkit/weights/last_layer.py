"""Finds the one linear layer that takes a backbone's features to logits, or says why there is none."""

from dataclasses import dataclass

import torch
from torch import Tensor

from resnetkit.core.errors import listing
from resnetkit.weights.backbones import DETECTOR_WORDS
from resnetkit.weights.key_names import words
from resnetkit.weights.selection import Selected

# A linear layer with one of these words in its name gives something other than the network's logits.
NOT_LOGITS = {
    "proj",
    "projection",
    "projector",
    "embed",
    "embedding",
    "prototypes",
    "aux",
    "loss",
    "criterion",
}
NOT_LOGITS |= {"arc", "arcface", "cosface", "cosine", "margin"}
CLASSIFIER_WORDS = {"fc", "classifier", "head", "linear", "logits", "out", "output"}
IMAGENET_CLASSES = 1000
CLIP_PROJECTIONS = ((1024, 2048), (512, 2048))  # the shapes in its ResNet-50 and its ResNet-101


class NoLastLayer(Exception):
    """The message completes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class LastLayer:
    name: str
    weight: Tensor  # (classes, features)
    bias: Tensor


def clip_projection(selected: Selected, classes: int | None) -> Tensor | None:
    """The matrix from CLIP's pooled features to its embeddings, unless a classifier has taken its place."""
    weight = selected.others.get(f"{_after_attention(selected)}.weight")
    if weight is None or weight.shape not in CLIP_PROJECTIONS or len(weight) == classes:
        return None
    return weight.float()


def _after_attention(selected: Selected) -> str | None:
    """timm's name for the layer after attention pooling, whether that gives embeddings or logits."""
    return f"{selected.backbone.prefix}head.proj" if selected.backbone.has_attention else None


def find(selected: Selected, features: int, classes: int | None) -> LastLayer:
    """`classes` is the number of class names that the user gave, which can tell two heads apart."""
    tensors, prefix = selected.others, selected.backbone.prefix
    # Linear layers and convolutions, whose weights are (outputs, inputs, ...).
    layers = {
        key.removesuffix(".weight"): tensor
        for key, tensor in tensors.items()
        if key.endswith(".weight") and tensor.ndim in (2, 4)
    }
    if parts := [name for name in layers if (words(name) - words(prefix)) & DETECTOR_WORDS]:
        raise NoLastLayer(f"is a detector, with layers such as '{parts[0]}'")
    if any(key.rpartition(".")[2] == "queue_ptr" for key in tensors) or "encoder_q" in prefix:
        raise NoLastLayer(
            "is from self-supervised training, so its head gives embeddings, not classes"
        )
    if clip_projection(selected, classes) is not None:
        raise NoLastLayer("is CLIP's, so its head gives embeddings, not classes")
    if not layers:
        raise NoLastLayer("has no last layer")
    heads = [
        name
        for name, weight in layers.items()
        if weight.shape[1:] in ((features,), (features, 1, 1))
        and (name == _after_attention(selected) or not (words(name) - words(prefix)) & NOT_LOGITS)
    ]
    if not heads:
        raise NoLastLayer(
            f"has no linear layer from {features:,} features to classes, only {listing(layers, 3)}"
        )
    heads = [name for name in heads if len(layers[name]) == classes] or heads
    name, *rivals = _most_likely(heads, layers, prefix)
    if neighbours := _neighbours(name, layers, tensors, prefix):
        raise NoLastLayer(
            f"has a head that is not one linear layer: {listing([name, *neighbours], 4)}"
        )
    if rivals:
        sizes = ", ".join(
            f"'{head}' for {len(layers[head]):,} classes" for head in [name, *rivals][:4]
        )
        raise NoLastLayer(
            f"has several last layers ({sizes}), and the number of --classes does not single one out"
        )
    weight = layers[name].flatten(1)
    return LastLayer(name, weight, tensors.get(f"{name}.bias", torch.zeros(len(weight))).flatten())


def _most_likely(heads: list[str], layers: dict[str, Tensor], prefix: str) -> list[str]:
    """The network's own `fc`, unless that is still ImageNet's and a wrapper has put a classifier beside it."""
    imagenet = [
        name
        for name in heads
        if name.split(".")[-1] == "fc" and len(layers[name]) == IMAGENET_CLASSES
    ]
    rest = [name for name in heads if name not in imagenet]
    own = [name for name in rest if f"{name}.".startswith(f"{prefix}fc.")]
    named = [name for name in rest if (words(name) - words(prefix)) & CLASSIFIER_WORDS]
    return own or named or imagenet or heads


def _neighbours(
    name: str, layers: dict[str, Tensor], tensors: dict[str, Tensor], prefix: str
) -> list[str]:
    """The other layers that, by their shapes, may lie on the way from the image through this layer to the logits."""
    outputs, inputs = layers[name].shape[:2]
    scope = (
        prefix if name.startswith(prefix) else ""
    )  # nothing outside a module runs between two of its layers
    found = []
    for other, weight in layers.items():
        before = len(weight) == inputs and other.startswith(scope)
        before_the_backbone = weight.ndim == 4 and len(weight) == 3 and weight.shape[1] <= 16
        if other != name and (
            before or before_the_backbone or (weight.ndim == 2 and weight.shape[1] == outputs)
        ):
            found.append(other)
    for key, tensor in tensors.items():
        other, _, kind = key.rpartition(".")
        normalises = (
            kind in ("running_var", "bias")
            and other not in layers
            and tensor.shape in ((inputs,), (outputs,))
        )
        pooling_exponent = kind == "p" and tensor.numel() == 1  # generalised-mean (GeM) pooling
        weight_normalised = kind == "weight_v" and tensor.shape[1:] == (outputs,)
        if weight_normalised or ((normalises or pooling_exponent) and key.startswith(scope)):
            found.append(other or key)
    return list(dict.fromkeys(found))
