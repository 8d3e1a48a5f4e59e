"""Converting torchvision's Faster R-CNN and Mask R-CNN into our detector.

The first half finds the layers that they add to a backbone, under old or new key names. The second
describes them in a card, and puts them under our names.

torchvision numbers its outputs by "labels": 0 is the background, and the classes start at 1. Some
labels may stand for no class. Our outputs are the classes first, then those, then the background.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_V2_Weights

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import MAX_CLASSES, MAX_SIDE, Card, Detection, Preprocessing
from resnetkit.core import downloads
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.models.detection.detector import Detector
from resnetkit.models.network import shapes_only
from resnetkit.weights import file
from resnetkit.weights.checkpoint import Checkpoint, origin_of
from resnetkit.weights.extraction import ExtractedWeights, build_network
from resnetkit.weights.last_layer import BackboneOnly
from resnetkit.weights.options import (
    MAX_SIZE,
    ConvertOptions,
    check_recorded_settings,
    choose_preprocessing,
    split_list,
)

DETECTOR_PREFIXES = ("backbone.fpn.", "rpn.", "roi_heads.")
KEYPOINTS_PREFIX = "roi_heads.keypoint_"
MIN_SIZE = 33
BOX_DELTAS = 4  # the outputs for each label in the layer that refines boxes

# torchvision's defaults, which are not in the file.
DEFAULT_SIZE = 800
DEFAULT_LONG_SIDE = 1333
PYRAMID_STAGES = 4
ANCHOR_SIZES = (32, 64, 128, 256, 512)  # one for each level of the pyramid
ANCHOR_RATIOS = (0.5, 1, 2)
REGION_SIZE = 7
NORM_EPSILON = 1e-5
# The hashes of the published first versions, which torchvision runs with an epsilon of zero.
HASHES_WITHOUT_EPSILON = ("258fb6c6", "bf2d0c1e", "fc266e95")

UNUSED_LABEL = "N/A"  # torchvision's name for a label without a class, as ten of COCO's 90 are
COCO_NAMES = tuple(MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.meta["categories"][1:])


@dataclass(frozen=True)
class WeightAndBias:
    """A convolution or a linear layer."""

    weight: Tensor  # (outputs, inputs, ...)
    bias: Tensor  # (outputs,)

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def has_outputs(self, count: int) -> bool:
        return self.weight.shape[:1] == self.bias.shape[:1] == (count,)

    def for_labels(self, labels: list[int], outputs_per_label: int = 1) -> "WeightAndBias":
        """Return the layer with only the outputs of these labels, in this order."""
        rows = torch.arange(self.outputs).view(-1, outputs_per_label)[labels].flatten()
        return WeightAndBias(self.weight[rows], self.bias[rows])


@dataclass(frozen=True)
class RcnnLayers:
    """The layers outside the backbone, with each BatchNorm folded into its convolution."""

    pyramid_lateral: list[WeightAndBias]
    pyramid_smoothing: list[WeightAndBias]
    rpn_convs: list[WeightAndBias]
    rpn_scores: WeightAndBias
    rpn_deltas: WeightAndBias
    box_convs: list[WeightAndBias]
    box_linears: list[WeightAndBias]
    scores: WeightAndBias
    deltas: WeightAndBias
    mask_hidden: list[WeightAndBias]  # the convolutions, and last the upsampling
    mask_logits: WeightAndBias | None  # a Faster R-CNN has no layers for masks
    has_keypoints: bool  # whether the file also has a head for those, which is left out

    @property
    def channels(self) -> int:
        return self.pyramid_lateral[0].outputs


# Finding the layers


def find_layers(checkpoint: Checkpoint, root: str, spec: Architecture) -> RcnnLayers:
    """Return the layers of the detector whose names start with `root`.

    Raise BackboneOnly if it is not built as torchvision builds it by default.
    """
    remaining = _RemainingTensors(checkpoint, root)
    box_head = remaining.take_all("roi_heads.box_head")
    mask_hidden = remaining.take_all("roi_heads.mask_head")
    mask_logits = None
    if mask_hidden:
        mask_hidden.append(remaining.take_one("roi_heads.mask_predictor.conv5_mask"))
        mask_logits = remaining.take_one("roi_heads.mask_predictor.mask_fcn_logits")
    layers = RcnnLayers(
        pyramid_lateral=remaining.take_all("backbone.fpn.inner_blocks"),
        pyramid_smoothing=remaining.take_all("backbone.fpn.layer_blocks"),
        rpn_convs=remaining.take_all("rpn.head.conv"),
        rpn_scores=remaining.take_one("rpn.head.cls_logits"),
        rpn_deltas=remaining.take_one("rpn.head.bbox_pred"),
        box_convs=[layer for layer in box_head if layer.weight.ndim == 4],
        box_linears=[layer for layer in box_head if layer.weight.ndim == 2],
        scores=remaining.take_one("roi_heads.box_predictor.cls_score"),
        deltas=remaining.take_one("roi_heads.box_predictor.bbox_pred"),
        mask_hidden=mask_hidden,
        mask_logits=mask_logits,
        has_keypoints=any(key.startswith(KEYPOINTS_PREFIX) for key in remaining.tensors),
    )
    unknown = [key for key in remaining.tensors if not key.startswith(KEYPOINTS_PREFIX)]
    if unknown:
        raise BackboneOnly(
            f"is a detector with layers that resnetkit's lacks: {listing(unknown, 3)}"
        )
    _check_default_shapes(layers, spec)
    return layers


class _RemainingTensors:
    """A detector's tensors outside its backbone. Layers are taken out, so any left are unknown."""

    def __init__(self, checkpoint: Checkpoint, root: str) -> None:
        self.source = checkpoint.source
        prefixes = tuple(root + prefix for prefix in DETECTOR_PREFIXES)
        self.tensors = {
            key.removeprefix(root): tensor.float()
            for key, tensor in checkpoint.tensors.items()
            if key.startswith(prefixes)
        }

    def take_all(self, module: str) -> list[WeightAndBias]:
        """Take a module's convolutions and linear layers, in the order of their numbers."""
        names = [
            key.removesuffix(".weight")
            for key, tensor in self.tensors.items()
            if key.startswith(f"{module}.") and key.endswith(".weight") and tensor.ndim in (2, 4)
        ]
        return [self._take(name) for name in sorted(names, key=_numbers_in)]

    def take_one(self, module: str) -> WeightAndBias:
        layers = self.take_all(module)
        if len(layers) != 1:
            raise BackboneOnly(f"is a detector without torchvision's layer '{module}'")
        return layers[0]

    def _take(self, name: str) -> WeightAndBias:
        """Take a layer, and fold in the BatchNorm `X.1` if this is the convolution `X.0`."""
        weight = self.tensors.pop(f"{name}.weight")
        bias = self.tensors.pop(f"{name}.bias", weight.new_zeros(len(weight)))
        norm = name.removesuffix(".0") + ".1"
        norm_keys = [f"{norm}.{part}" for part in ("running_mean", "running_var", "weight", "bias")]
        is_first_convolution = name.endswith(".0") and weight.ndim == 4
        if not (is_first_convolution and all(key in self.tensors for key in norm_keys)):
            return WeightAndBias(weight, bias)

        self.tensors.pop(f"{norm}.num_batches_tracked", None)
        mean, variance, scale, shift = (self.tensors.pop(key) for key in norm_keys)
        if any(vector.shape != (len(weight),) for vector in (bias, mean, variance, scale, shift)):
            raise ResnetkitError(
                f"{self.source} is damaged: the BatchNorm after '{name}' does not fit it. "
                "Save it again."
            )
        fused_weight, fused_bias = fuse_conv_bn_weights(
            weight, bias, mean, variance, NORM_EPSILON, scale, shift
        )
        return WeightAndBias(fused_weight.detach(), fused_bias.detach())


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", name)]


def _check_default_shapes(layers: RcnnLayers, spec: Architecture) -> None:
    """Raise BackboneOnly at any sign that the detector's settings were not torchvision's defaults.

    Its anchors and its pooling are not in the file, so other settings cannot be followed.
    """
    stages = len(layers.pyramid_lateral)
    if stages != PYRAMID_STAGES or len(spec.blocks) != PYRAMID_STAGES:
        raise BackboneOnly(
            f"is a detector whose pyramid reads {stages} stages, and not all {PYRAMID_STAGES}"
        )
    anchors = layers.rpn_scores.outputs
    if anchors != len(ANCHOR_RATIOS):
        raise BackboneOnly(
            f"is a detector with {anchors} anchors a cell, whose sizes are not in the file"
        )

    features = 4 * layers.channels
    first_shape = (features, layers.channels * REGION_SIZE**2)
    shapes = [tuple(layer.weight.shape) for layer in layers.box_linears]
    if shapes not in ([first_shape], [first_shape, (features, features)]):
        raise BackboneOnly(
            "is a detector whose box head has other widths than torchvision's defaults"
        )
    if any(layer.outputs != layers.channels for layer in layers.box_convs + layers.mask_hidden):
        raise BackboneOnly("is a detector whose heads are not as wide as its pyramid")

    label_count = layers.scores.outputs
    heads_agree = (
        layers.scores.has_outputs(label_count)
        and layers.deltas.has_outputs(BOX_DELTAS * label_count)
        and (layers.mask_logits is None or layers.mask_logits.has_outputs(label_count))
    )
    if label_count < 2 or not heads_agree:
        raise BackboneOnly(
            "is a detector whose scores, boxes and masks are not for the same classes"
        )


# Building our detector


def build_detector(
    path: Path,
    checkpoint: Checkpoint,
    layers: RcnnLayers,
    weights: ExtractedWeights,
    options: ConvertOptions,
    reporter: Reporter,
) -> file.Model[Detector]:
    """Return our detector with the backbone in `weights` and these `layers`."""
    options.refuse(
        ["multilabel", "resize", "scale_to", "interpolation"],
        "is for a classifier, and this is a detector. Leave it out.",
    )
    size, long_side = _image_sides(options)
    settings = _detection_settings(layers, long_side)
    has_masks = layers.mask_logits is not None
    kind = "Mask R-CNN" if has_masks else "Faster R-CNN"
    reporter.note(f"{path} is torchvision's {kind}. Assuming its default anchors.")
    if options.size is None or options.long_side is None:
        reporter.note(
            f"Assuming min_size={size} and max_size={long_side}. `resnet convert --size` and "
            "`--long-side` set others."
        )
    if layers.has_keypoints:
        reporter.note("Left out the head for keypoints.")

    label_names = _label_names(layers.scores.outputs - 1, checkpoint, options, reporter)
    classes = {label: name for label, name in enumerate(label_names, 1) if name != UNUSED_LABEL}
    settings = settings.changed(
        unused_scores=len(label_names) - len(classes),
        category_ids=tuple(classes) if label_names == COCO_NAMES else None,
    )
    resizing = Preprocessing(size=size, resize="whole")
    card = Card(
        architecture=weights.spec.name,
        classes=tuple(classes.values()),
        preprocessing=choose_preprocessing(options, weights, reporter, resizing),
        task="segment" if has_masks else "detect",
        origin=origin_of(path),
        detection=settings,
    )

    tensors = _backbone_tensors(path, weights)
    for name, layer in _under_our_names(layers, list(classes)).items():
        tensors[f"{name}.weight"] = layer.weight
        tensors[f"{name}.bias"] = layer.bias
    with shapes_only():
        network = Detector(card, has_masks)
    file.fill(network, tensors, card.architecture, weights.source)
    check_recorded_settings(checkpoint, options, card.preprocessing, colours_only=True)
    return file.Model(card, network)


def _image_sides(options: ConvertOptions) -> tuple[int, int]:
    """Return the short side that images are scaled to, and the limit on their long side."""
    size = DEFAULT_SIZE if options.size is None else options.size
    long_side = DEFAULT_LONG_SIDE if options.long_side is None else options.long_side
    if not (MIN_SIZE <= size <= MAX_SIZE and size <= long_side <= MAX_SIDE):
        raise ResnetkitError(
            f"For a detector --size takes {MIN_SIZE} to {MAX_SIZE:,} px, and --long-side from that "
            f"size to {MAX_SIDE:,}, not {size} and {long_side}."
        )
    return size, long_side


def _detection_settings(layers: RcnnLayers, long_side: int) -> Detection:
    """Return the settings under which our detector does what torchvision's does."""
    try:
        settings = Detection(
            design="pyramid",
            conventions="torchvision",
            torchvision_transform=True,
            long_side=long_side,
            levels=len(ANCHOR_SIZES),
            channels=layers.channels,
            anchor_sizes=ANCHOR_SIZES,
            anchor_ratios=ANCHOR_RATIOS,
            rpn_convs=len(layers.rpn_convs),
            proposals=1000,
            pool_by_level=True,
            region_size=REGION_SIZE,
            box_convs=len(layers.box_convs),
            box_linears=len(layers.box_linears),
            nms=0.5,
            box_voting=False,
            max_objects=100,
        )
        if layers.mask_logits:
            return settings.changed(mask_convs=len(layers.mask_hidden) - 1, class_masks=True)
        return settings
    except ValidationError as error:
        raise BackboneOnly(
            f"is a detector past the limits of resnetkit's ({explain(error)})"
        ) from error


def _label_names(
    count: int, checkpoint: Checkpoint, options: ConvertOptions, reporter: Reporter
) -> tuple[str, ...]:
    """Return names for the labels 1 to `count`: the user's, the checkpoint's, or assumed ones."""
    if count > MAX_CLASSES:
        raise ResnetkitError(
            f"The detector has {count:,} classes, and the limit is {MAX_CLASSES:,}."
        )
    if options.classes is not None:
        stated = split_list(options.classes)
        names = _as_label_names(stated, count)
        if not names:
            raise ResnetkitError(
                f"The detector has {counted(count, 'class')} beside the background, so --classes "
                f"needs {counted(count, 'different name')}, in order. {UNUSED_LABEL} marks a label "
                "that is not used."
            )
        if len(stated) > count:
            reporter.note(f"Took the first name, '{stated[0]}', for the background.")
        return names
    for key, recorded in checkpoint.class_lists.items():
        names = _as_label_names(recorded, count)
        if names:
            reporter.note(f"The class names are those under '{key}'. --classes sets others.")
            return names
    if count == len(COCO_NAMES):
        reporter.note("Assuming COCO's class names. --classes sets others.")
        return COCO_NAMES
    reporter.note("Assuming that each class is named by its label, from 1. --classes sets others.")
    return class_names.numbered(count + 1)[1:]


def _as_label_names(listed: Sequence[str], count: int) -> tuple[str, ...] | None:
    """Return a list as the names of the labels 1 to `count`, or None if it cannot be those."""
    if len(listed) == count + 1:  # it starts with a name for the background
        listed = listed[1:]
    names = tuple(map(class_names.tidy, listed))
    classes = [name for name in names if name != UNUSED_LABEL]
    all_different = len(set(classes) - {""}) == len(classes)
    return names if len(names) == count and classes and all_different else None


def _backbone_tensors(path: Path, weights: ExtractedWeights) -> dict[str, Tensor]:
    """Return the backbone's tensors, under our detector's names."""
    state = build_network(weights.without_last_layer()).state_dict()
    tensors = {f"body.{key}": state[key] for key in state if not key.startswith("head.")}
    if downloads.checksum_of(path, "sha256").startswith(HASHES_WITHOUT_EPSILON):
        # Our BatchNorms add the epsilon, so their scales make up for it.
        for key, variance in tensors.items():
            if key.endswith("running_var"):
                scale = tensors[key.removesuffix("running_var") + "weight"]
                scale.mul_((variance + NORM_EPSILON).sqrt() / variance.sqrt())
    return tensors


def _under_our_names(layers: RcnnLayers, class_labels: list[int]) -> dict[str, WeightAndBias]:
    """Return the layers by our detector's names, with their outputs in our order."""
    other_labels = set(range(layers.scores.outputs)) - set(class_labels)
    score_labels = class_labels + sorted(other_labels, reverse=True)  # the background, 0, is last
    named = {
        "rpn.cls_logits": layers.rpn_scores,
        "rpn.bbox_pred": layers.rpn_deltas,
        "siblings.scores": layers.scores.for_labels(score_labels),
        "siblings.deltas": layers.deltas.for_labels(class_labels, BOX_DELTAS),
    }
    for index, layer in enumerate(layers.pyramid_lateral):
        named[f"pyramid.inner_blocks.{index}.0"] = layer
    for index, layer in enumerate(layers.pyramid_smoothing):
        named[f"pyramid.layer_blocks.{index}.0"] = layer
    for index, layer in enumerate(layers.rpn_convs):
        named[f"rpn.conv.{index}.0"] = layer
    for number, layer in enumerate(layers.box_linears, 6):  # fc6 and fc7, after VGG's
        named[f"hidden.fc{number}"] = layer
    # In these two Sequentials, ReLUs have the odd places.
    for index, layer in enumerate(layers.box_convs):
        named[f"hidden.convs.{2 * index}"] = layer
    if layers.mask_logits:
        mask_head = [*layers.mask_hidden, layers.mask_logits.for_labels(class_labels)]
        for index, layer in enumerate(mask_head):
            named[f"mask_head.{2 * index}"] = layer
    return named
