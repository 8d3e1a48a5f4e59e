"""Finds the layers that torchvision's Faster R-CNN and Mask R-CNN add to a backbone, under old or new key names."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.weights.adoption import Weights
from resnetkit.weights.checkpoint import Checkpoint

BODY = "backbone.body."
PARTS = ("backbone.fpn.", "rpn.", "roi_heads.")
NORM_EPSILON = 1e-5
STAGES, ANCHORS, REGION_SIZE = (
    4,
    3,
    7,
)  # as torchvision builds them, with the anchors counted for one cell


class Unsupported(Exception):
    """The message completes a sentence that starts with the file's name."""


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Layers:
    """Each BatchNorm is folded into the convolution before it. Outputs for classes have the background's first."""

    lateral: list[Layer]
    smoothing: list[Layer]
    rpn_convs: list[Layer]
    rpn_scores: Layer
    rpn_deltas: Layer
    box_convs: list[Layer]
    box_linears: list[Layer]
    scores: Layer
    deltas: Layer
    mask_layers: list[
        Layer
    ]  # the convolutions, the upsampling and the logits; none in a Faster R-CNN
    keypoints: bool  # whether the file also has a head for those

    @property
    def channels(self) -> int:
        return len(self.lateral[0].weight)


def find(checkpoint: Checkpoint, weights: Weights) -> Layers | None:
    """None unless the backbone in `weights` is part of one of these detectors."""
    root = weights.prefix.removesuffix(BODY)
    own = {
        key.removeprefix(root): tensor
        for key, tensor in checkpoint.tensors.items()
        if key.startswith(root)
    }
    own = {key: tensor.float() for key, tensor in own.items() if key.startswith(PARTS)}
    if not weights.prefix.endswith(BODY) or "rpn.head.cls_logits.weight" not in own:
        return None

    def several(name: str) -> list[Layer]:
        """The convolutions and linear layers whose names start so, in the order of their numbers."""
        found = [
            key
            for key in own
            if key.startswith(name) and key.endswith(".weight") and own[key].ndim in (2, 4)
        ]
        found.sort(key=lambda key: [int(number) for number in re.findall(r"\d{1,9}", key)])
        return [_take(own, key.removesuffix(".weight"), checkpoint.source) for key in found]

    def one(name: str) -> Layer:
        if len(found := several(f"{name}.")) != 1:
            raise Unsupported(f"is a detector without torchvision's layer '{name}'")
        return found[0]

    box_head, masks = several("roi_heads.box_head."), several("roi_heads.mask_head.")
    if masks:
        masks += [
            one(f"roi_heads.mask_predictor.{name}") for name in ("conv5_mask", "mask_fcn_logits")
        ]
    layers = Layers(
        lateral=several("backbone.fpn.inner_blocks."),
        smoothing=several("backbone.fpn.layer_blocks."),
        rpn_convs=several("rpn.head.conv."),
        rpn_scores=one("rpn.head.cls_logits"),
        rpn_deltas=one("rpn.head.bbox_pred"),
        box_convs=[layer for layer in box_head if layer.weight.ndim == 4],
        box_linears=[layer for layer in box_head if layer.weight.ndim == 2],
        scores=one("roi_heads.box_predictor.cls_score"),
        deltas=one("roi_heads.box_predictor.bbox_pred"),
        mask_layers=masks,
        keypoints=any(key.startswith("roi_heads.keypoint_") for key in own),
    )
    if unknown := [key for key in own if not key.startswith("roi_heads.keypoint_")]:
        raise Unsupported(
            f"is a detector with layers that resnetkit's lacks: {listing(unknown, 3)}"
        )
    _check(layers, weights)
    return layers


def _take(tensors: dict[str, Tensor], name: str, source: str) -> Layer:
    """Removes the layer from `tensors`, and with it any BatchNorm that follows it in a Sequential of the two."""
    weight = tensors.pop(f"{name}.weight")
    bias = tensors.pop(f"{name}.bias", weight.new_zeros(len(weight)))
    keys = [f"{name[:-1]}1.{part}" for part in ("running_mean", "running_var", "weight", "bias")]
    if not (name.endswith(".0") and weight.ndim == 4 and all(key in tensors for key in keys)):
        return Layer(weight, bias)
    tensors.pop(f"{name[:-1]}1.num_batches_tracked", None)
    mean, variance, scale, shift = vectors = [tensors.pop(key) for key in keys]
    if any(vector.shape != (len(weight),) for vector in (bias, *vectors)):
        raise ResnetkitError(
            f"{source} is damaged: the BatchNorm after '{name}' does not fit it. Save it again."
        )
    return Layer(
        *(
            own.detach()
            for own in fuse_conv_bn_weights(
                weight, bias, mean, variance, NORM_EPSILON, scale, shift
            )
        )
    )


def _check(layers: Layers, weights: Weights) -> None:
    """Anchors and pooling are not in the file, so any sign that they are not torchvision's defaults is a refusal."""
    if not len(layers.lateral) == len(weights.spec.blocks) == STAGES:
        raise Unsupported(
            f"is a detector whose pyramid reads {len(layers.lateral)} stages, and not all {STAGES}"
        )
    if (anchors := len(layers.rpn_scores.weight)) != ANCHORS:
        raise Unsupported(
            f"is a detector with {anchors} anchors a cell, whose sizes are not in the file"
        )
    shapes = [tuple(layer.weight.shape) for layer in layers.box_linears]
    features = 4 * layers.channels
    first = (features, layers.channels * REGION_SIZE**2)
    if shapes not in ([first], [first, (features, features)]):
        raise Unsupported(
            "is a detector whose box head has other widths than torchvision's defaults"
        )
    if any(
        len(layer.weight) != layers.channels
        for layer in (*layers.box_convs, *layers.mask_layers[:-1])
    ):
        raise Unsupported("is a detector whose heads are not as wide as its pyramid")
    outputs = len(layers.scores.weight)
    by_class = [
        (layers.scores, 1),
        (layers.deltas, 4),
        *((layer, 1) for layer in layers.mask_layers[-1:]),
    ]
    if outputs < 2 or any(
        own.shape[:1] != (count * outputs,) for layer, count in by_class for own in layer
    ):
        raise Unsupported(
            "is a detector whose scores, boxes and masks are not for the same classes"
        )
