"""Finding the one linear layer that takes a backbone's features to logits, or why there is none.

A checkpoint holds no graph, so this goes by the names and the shapes of the tensors beside the
backbone. Their weights are (outputs, inputs), or in a convolution (outputs, inputs, height, width).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from resnetkit.core.errors import listing
from resnetkit.weights.backbones import DETECTOR_WORDS, BackboneSelection
from resnetkit.weights.checkpoint import last_part
from resnetkit.weights.key_names import words

# A linear layer with one of these words in its name gives something other than the logits.
NOT_LOGITS_WORDS = {
    "proj",
    "projection",
    "projector",
    "embed",
    "embedding",
    "prototypes",
    "aux",
    "loss",
    "criterion",
    "arc",
    "arcface",
    "cosface",
    "cosine",
    "margin",
}
CLASSIFIER_WORDS = {"fc", "classifier", "head", "linear", "logits", "out", "output"}
IMAGENET_CLASSES = 1000
CLIP_PROJECTION_SHAPES = ((1024, 2048), (512, 2048))  # in its ResNet-50 and its ResNet-101
MAX_IMAGE_CHANNELS = 16  # of a convolution that makes RGB for the backbone from other images


class BackboneOnly(Exception):
    """Only the backbone converts. The message says why, in words that follow the file's name."""


@dataclass(frozen=True)
class LastLayer:
    name: str  # in the checkpoint
    weight: Tensor  # (classes, features)
    bias: Tensor  # (classes,)


def find_last_layer(
    selection: BackboneSelection, features: int, class_count: int | None
) -> LastLayer:
    """Return the linear layer from the backbone's `features` to logits, or raise BackboneOnly.

    `class_count` is the number of class names that the user gave, which can tell two heads apart.
    """
    tensors = selection.other_tensors
    prefix = selection.backbone.prefix
    layers = {
        key.removesuffix(".weight"): tensor
        for key, tensor in tensors.items()
        if key.endswith(".weight") and tensor.ndim in (2, 4)
    }
    _refuse_other_kinds_of_model(selection, layers, class_count)
    if not layers:
        raise BackboneOnly("has no last layer")

    heads = []
    for name, weight in layers.items():
        takes_features = weight.shape[1:] in ((features,), (features, 1, 1))
        named_for_other_use = _words_beyond(prefix, name) & NOT_LOGITS_WORDS
        if takes_features and (name == _after_attention(selection) or not named_for_other_use):
            heads.append(name)
    if not heads:
        raise BackboneOnly(
            f"has no linear layer from {features:,} features to classes, only {listing(layers, 3)}"
        )
    heads = [name for name in heads if len(layers[name]) == class_count] or heads
    heads = _likeliest_heads(heads, layers, prefix)

    name = heads[0]
    chained = _chained_layers(name, layers, tensors, prefix)
    if chained:
        raise BackboneOnly(
            f"has a head that is not one linear layer: {listing([name, *chained], 4)}"
        )
    if len(heads) > 1:
        sizes = ", ".join(f"'{head}' for {len(layers[head]):,} classes" for head in heads[:4])
        raise BackboneOnly(
            f"has several last layers ({sizes}), and the number of --classes does not single one "
            "out"
        )
    weight = layers[name].flatten(1)
    bias = tensors.get(f"{name}.bias", torch.zeros(len(weight))).flatten()
    return LastLayer(name, weight, bias)


def clip_projection(selection: BackboneSelection, class_count: int | None) -> Tensor | None:
    """Return the matrix from CLIP's pooled features to its embeddings.

    There is none in another network, nor if a classifier has taken its place.
    """
    name = _after_attention(selection)
    weight = selection.other_tensors.get(f"{name}.weight") if name else None
    if weight is None or weight.shape not in CLIP_PROJECTION_SHAPES or len(weight) == class_count:
        return None
    return weight.float()


def _after_attention(selection: BackboneSelection) -> str | None:
    """Return timm's name for the layer after attention pooling, if the backbone has that."""
    backbone = selection.backbone
    return f"{backbone.prefix}head.proj" if backbone.has_attention else None


def _words_beyond(prefix: str, name: str) -> set[str]:
    """Return the words of a layer's name that the backbone's prefix does not have too."""
    return words(name) - words(prefix)


def _refuse_other_kinds_of_model(
    selection: BackboneSelection, layers: dict[str, Tensor], class_count: int | None
) -> None:
    """Raise BackboneOnly for a detector, and for a network that was trained to give embeddings."""
    prefix = selection.backbone.prefix
    for name in layers:
        if _words_beyond(prefix, name) & DETECTOR_WORDS:
            raise BackboneOnly(f"is a detector, with layers such as '{name}'")
    has_moco_queue = any(last_part(key) == "queue_ptr" for key in selection.other_tensors)
    if has_moco_queue or "encoder_q" in prefix:
        raise BackboneOnly(
            "is from self-supervised training, so its head gives embeddings, not classes"
        )
    if clip_projection(selection, class_count) is not None:
        raise BackboneOnly("is CLIP's, so its head gives embeddings, not classes")


def _likeliest_heads(heads: list[str], layers: dict[str, Tensor], prefix: str) -> list[str]:
    """Return those of `heads` whose names make them likeliest to give the logits.

    That is the network's own `fc`, unless it is still ImageNet's and a wrapper has put a classifier
    beside it.
    """
    imagenet_heads = [
        name for name in heads if last_part(name) == "fc" and len(layers[name]) == IMAGENET_CLASSES
    ]
    new_heads = [name for name in heads if name not in imagenet_heads]
    replacing_fc = [name for name in new_heads if f"{name}.".startswith(f"{prefix}fc.")]
    classifiers = [name for name in new_heads if _words_beyond(prefix, name) & CLASSIFIER_WORDS]
    return replacing_fc or classifiers or imagenet_heads or heads


def _chained_layers(
    head: str, layers: dict[str, Tensor], tensors: dict[str, Tensor], prefix: str
) -> list[str]:
    """Return the other layers that, by their shapes, may lie between the image and the logits."""
    outputs, inputs = layers[head].shape[:2]
    # If the head is inside the backbone's module, nothing outside that can run between the two.
    scope = prefix if head.startswith(prefix) else ""
    chained = []
    for name, weight in layers.items():
        feeds_head = len(weight) == inputs and name.startswith(scope)
        follows_head = weight.ndim == 2 and weight.shape[1] == outputs
        makes_rgb = weight.ndim == 4 and len(weight) == 3 and weight.shape[1] <= MAX_IMAGE_CHANNELS
        if name != head and (feeds_head or follows_head or makes_rgb):
            chained.append(name)
    for key, tensor in tensors.items():
        name, _, parameter = key.rpartition(".")
        is_normalisation = (
            parameter in ("running_var", "bias")
            and name not in layers
            and tensor.shape in ((inputs,), (outputs,))
        )
        is_gem_pooling = parameter == "p" and tensor.numel() == 1  # the generalised mean's exponent
        follows_head = parameter == "weight_v" and tensor.shape[1:] == (outputs,)  # weight_norm's
        if follows_head or (key.startswith(scope) and (is_normalisation or is_gem_pooling)):
            chained.append(name or key)
    return list(dict.fromkeys(chained))
