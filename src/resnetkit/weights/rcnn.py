"""One of torchvision's Faster R-CNN or Mask R-CNN checkpoints as our detector, with the options that it needs."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_V2_Weights

from resnetkit.config.card import MAX_CLASSES, Card, Detection
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.models.detection.detector import Detector
from resnetkit.models.network import shapes_only
from resnetkit.weights import adoption, file, published
from resnetkit.weights.options import MAX_SIZE, Options, preprocessing_of, split_list
from resnetkit.weights.rcnn_layers import NORM_EPSILON, REGION_SIZE, Layer, Layers, Unsupported

SIZE, LONG_SIDE, LEAST_SIZE = 800, 1333, 33
UNUSED = (
    "N/A"  # torchvision's name for an output that stands for no class, as ten of COCO's 90 ids do
)
COCO_NAMES = tuple(MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.meta["categories"][1:])
# The hashes of the published first versions. torchvision runs those two with no epsilon in their BatchNorms.
WITHOUT_EPSILON = ("258fb6c6", "bf2d0c1e")
TASKS = {False: "detect", True: "segment"}  # by whether there is a mask head


def as_model(
    path: Path,
    layers: Layers,
    weights: adoption.Weights,
    options: Options,
    recorded: Mapping[str, tuple[str, ...]],
    reporter: Reporter,
) -> file.Model[Detector]:
    """`recorded` holds the file's lists of class names."""
    size, long_side = _sides(options)
    masks = bool(layers.mask_layers)
    settings = _settings(layers, long_side)
    reporter.note(
        f"{path} is torchvision's {'Mask' if masks else 'Faster'} R-CNN. Assuming its default anchors."
    )
    if options.size is None or options.long_side is None:
        reporter.note(
            f"Assuming min_size={size} and max_size={long_side}. `resnet convert --size` and `--long-side` set others."
        )
    if layers.keypoints:
        reporter.note("Left out the head for keypoints.")
    names = _names(len(layers.scores.weight) - 1, options, recorded, reporter)
    labels = [label for label, name in enumerate(names, 1) if name != UNUSED]  # torchvision's
    ids = tuple(labels) if names == COCO_NAMES else None
    card = Card(
        architecture=weights.spec.name,
        classes=tuple(names[label - 1] for label in labels),
        preprocessing=preprocessing_of(
            options, weights, reporter, {"size": size, "resize": "whole"}
        ),
        task=TASKS[masks],
        origin=f"converted from {path.name}",
        detection=settings.changed(unused_scores=len(names) - len(labels), category_ids=ids),
    )
    with shapes_only():
        network = Detector(card, masks)
    tensors = _backbone(path, weights, card)
    for name, layer in _by_our_names(layers, labels).items():
        tensors |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
    return file.Model(card, file.filled(network, card, tensors, weights.source, None))


def _sides(options: Options) -> tuple[int, int]:
    for name in ("multilabel", "resize", "scale_to", "interpolation"):
        if (value := getattr(options, name)) is not None and value is not False:
            raise ResnetkitError(
                f"--{name.replace('_', '-')} is for a classifier, and this is a detector. Leave it out."
            )
    size = SIZE if options.size is None else options.size
    long_side = LONG_SIDE if options.long_side is None else options.long_side
    if not (LEAST_SIZE <= size <= MAX_SIZE and size <= long_side <= 4 * MAX_SIZE):
        raise ResnetkitError(
            f"For a detector --size takes {LEAST_SIZE} to {MAX_SIZE:,} px, and --long-side from that size to "
            f"{4 * MAX_SIZE:,}, not {size} and {long_side}."
        )
    return size, long_side


def _settings(layers: Layers, long_side: int) -> Detection:
    masks = (
        {"mask_convs": len(layers.mask_layers) - 2, "class_masks": True}
        if layers.mask_layers
        else {}
    )
    settings = {
        **{
            "design": "pyramid",
            "conventions": "torchvision",
            "torchvision_transform": True,
            "long_side": long_side,
        },
        **{
            "levels": 5,
            "channels": layers.channels,
            "pool_by_level": True,
            "region_size": REGION_SIZE,
        },
        **{
            "anchor_sizes": (32, 64, 128, 256, 512),
            "anchor_ratios": (0.5, 1, 2),
            "rpn_convs": len(layers.rpn_convs),
        },
        **{"box_convs": len(layers.box_convs), "box_linears": len(layers.box_linears), **masks},
        **{"proposals": 1000, "nms": 0.5, "box_voting": False, "max_objects": 100},
    }
    try:
        return Detection.model_validate(settings)
    except ValidationError as error:
        raise Unsupported(
            f"is a detector past the limits of resnetkit's ({explain(error)})"
        ) from error


def _names(
    count: int, options: Options, recorded: Mapping[str, tuple[str, ...]], reporter: Reporter
) -> tuple[str, ...]:
    """For torchvision's labels 1 to `count`. A list may also start with a name for 0, the background."""
    if count > MAX_CLASSES:
        raise ResnetkitError(
            f"The detector has {count:,} classes, and the limit is {MAX_CLASSES:,}."
        )

    def fitted(listed: list[str] | tuple[str, ...]) -> tuple[str, ...] | None:
        names = tuple(map(class_names.tidy, listed[len(listed) == count + 1 :]))
        used = [name for name in names if name != UNUSED]
        return names if len(names) == count and 0 < len(used) == len(set(used) - {""}) else None

    if options.classes is not None:
        if not (names := fitted(given := split_list(options.classes))):
            raise ResnetkitError(
                f"The detector has {counted(count, 'class')} beside the background, so --classes needs "
                f"{counted(count, 'different name')}, in order. {UNUSED} marks a label that is not used."
            )
        if len(given) > count:
            reporter.note(f"Took the first name, '{given[0]}', for the background.")
        return names
    for key, listed in recorded.items():
        if names := fitted(listed):
            reporter.note(f"The class names are those under '{key}'. --classes sets others.")
            return names
    coco = count == len(COCO_NAMES)
    source = "COCO's class names" if coco else "that each class is named by its label, from 1"
    reporter.note(f"Assuming {source}. --classes sets others.")
    return COCO_NAMES if coco else class_names.numbered(count + 1)[1:]


def _backbone(path: Path, weights: adoption.Weights, card: Card) -> dict[str, Tensor]:
    network = adoption.as_model(weights.without_last_layer(), (), card.preprocessing, "").network
    tensors = {
        f"body.{key}": tensor
        for key, tensor in network.state_dict().items()
        if not key.startswith("head.")
    }
    if published.sha256(path).startswith(WITHOUT_EPSILON):
        for name in [
            key.removesuffix("running_var") for key in tensors if key.endswith("running_var")
        ]:
            variance = tensors[f"{name}running_var"]
            tensors[f"{name}weight"] *= (
                variance + NORM_EPSILON
            ).sqrt() / variance.sqrt()  # cancels our epsilon
    return tensors


def _by_our_names(layers: Layers, labels: list[int]) -> dict[str, Layer]:
    """Our outputs are for the classes at `labels`. Among the scores, the unused ones and the background follow."""

    def rows(layer: Layer, chosen: list[int], group: int = 1) -> Layer:
        return Layer(
            *(own.unflatten(0, (-1, group))[torch.tensor(chosen)].flatten(0, 1) for own in layer)
        )

    others = sorted(set(range(len(layers.scores.weight))) - set(labels), reverse=True)
    masks = [*layers.mask_layers[:-1], *(rows(last, labels) for last in layers.mask_layers[-1:])]
    return {
        **{f"pyramid.inner_blocks.{at}.0": layer for at, layer in enumerate(layers.lateral)},
        **{f"pyramid.layer_blocks.{at}.0": layer for at, layer in enumerate(layers.smoothing)},
        **{f"rpn.conv.{at}.0": layer for at, layer in enumerate(layers.rpn_convs)},
        **{"rpn.cls_logits": layers.rpn_scores, "rpn.bbox_pred": layers.rpn_deltas},
        **{
            f"hidden.convs.{2 * at}": layer for at, layer in enumerate(layers.box_convs)
        },  # ReLUs have the odd places
        **{f"hidden.fc{6 + at}": layer for at, layer in enumerate(layers.box_linears)},
        "siblings.scores": rows(layers.scores, labels + others),
        "siblings.deltas": rows(layers.deltas, labels, group=4),
        **{f"mask_head.{2 * at}": layer for at, layer in enumerate(masks)},
    }
