"""Turning another library's checkpoint into a classifier, a detector or a backbone of ours."""

from pathlib import Path
from typing import Any

from resnetkit.config import architectures
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.runtime import torch_defaults
from resnetkit.weights import identification
from resnetkit.weights.backbones import Naming
from resnetkit.weights.checkpoint import Checkpoint, origin_of, read_checkpoint
from resnetkit.weights.extraction import ExtractedWeights, build_model, extract_weights
from resnetkit.weights.file import Model
from resnetkit.weights.last_layer import IMAGENET_CLASSES, BackboneOnly
from resnetkit.weights.options import (
    ConvertOptions,
    check_recorded_settings,
    choose_preprocessing,
    split_list,
)

# torchvision's two-stage detectors keep their backbone under this name, and have this tensor.
RCNN_BACKBONE = "backbone.body."
RCNN_OBJECTNESS = "rpn.head.cls_logits.weight"


@torch_defaults()
def convert(path: Path, options: ConvertOptions, reporter: Reporter) -> Model[Any]:
    """Return a checkpoint as a classifier or a detector, or failing that as a backbone."""
    if not path.is_file():
        raise ResnetkitError(
            f"'{path}' is not a file. To convert a MODEL for other libraries, give --to "
            "torchvision or timm."
        )
    stated_classes = None
    if options.classes is not None:
        stated_classes = tuple(map(class_names.tidy, split_list(options.classes)))
    checkpoint, weights = _read(path, options, reporter, stated_classes)
    try:
        detector = _as_detector(path, checkpoint, weights, options, reporter)
        if detector:
            return detector
    except BackboneOnly as reason:
        weights = weights.without_last_layer(str(reason))

    if weights.last_layer:
        weights = _settle_activation(weights, stated_classes, options.multilabel, reporter)
    elif stated_classes is not None or options.multilabel:
        raise ResnetkitError(
            f"{path} {weights.why_backbone_only}. It converts only as a backbone, so leave out "
            "--classes and --multilabel."
        )
    else:
        reporter.note(
            f"{path} {weights.why_backbone_only}. Took its backbone, which `train --model` and "
            "`index` accept."
        )
    classes = _choose_classes(stated_classes, weights, checkpoint, reporter)
    preprocessing = choose_preprocessing(options, weights, reporter)
    check_recorded_settings(checkpoint, options, preprocessing)
    return build_model(weights, classes, preprocessing, origin_of(path), options.multilabel)


@torch_defaults()
def starting_point(path: Path, reporter: Reporter, detector: bool) -> Model[Any]:
    """Return a checkpoint's backbone, for the commands that take a checkpoint directly.

    If the caller can use a `detector`, and the checkpoint is one that converts, return all of it.
    One note stands for the several that `convert` would give.
    """
    options = ConvertOptions()
    checkpoint, weights = _read(path, options, reporter)
    try:
        model = _as_detector(path, checkpoint, weights, options, Reporter()) if detector else None
        if model:
            reporter.note(
                f"Took the whole detector in {path}, assuming torchvision's default anchors, and "
                "ImageNet's mean and std. `resnet convert` can set another mean and std, and name "
                "its classes."
            )
            return model
    except BackboneOnly as reason:
        reporter.note(f"{path} {reason}.")
    reporter.note(
        f"Took the backbone of {path}, assuming ImageNet's mean and std. `resnet convert` can set "
        "others."
    )
    preprocessing = choose_preprocessing(options, weights, Reporter())
    # A backbone works at any size.
    check_recorded_settings(checkpoint, options, preprocessing, colours_only=True)
    return build_model(weights.without_last_layer(), (), preprocessing, origin_of(path))


def _read(
    path: Path,
    options: ConvertOptions,
    reporter: Reporter,
    stated_classes: tuple[str, ...] | None = None,
) -> tuple[Checkpoint, ExtractedWeights]:
    spec = None if options.arch is None else architectures.parse(options.arch)
    class_count = len(stated_classes) if stated_classes else None
    checkpoint = read_checkpoint(path)
    weights = extract_weights(checkpoint, reporter, spec, options.prefix, class_count)
    if weights.backbone.naming is not Naming.OURS:
        identification.check_stride(weights.spec, checkpoint)
    return checkpoint, weights


def _as_detector(
    path: Path,
    checkpoint: Checkpoint,
    weights: ExtractedWeights,
    options: ConvertOptions,
    reporter: Reporter,
) -> Model[Any] | None:
    """Return torchvision's Faster or Mask R-CNN as our detector, or None for any other checkpoint.

    Raise BackboneOnly for one that was changed in a way that our detector cannot follow.
    """
    prefix = weights.backbone.prefix
    root = prefix.removesuffix(RCNN_BACKBONE)
    if not prefix.endswith(RCNN_BACKBONE) or root + RCNN_OBJECTNESS not in checkpoint.tensors:
        return None
    from resnetkit.weights import rcnn  # it imports torchvision, which takes seconds

    layers = rcnn.find_layers(checkpoint, root, weights.spec)
    return rcnn.build_detector(path, checkpoint, layers, weights, options, reporter)


def _settle_activation(
    weights: ExtractedWeights,
    stated_classes: tuple[str, ...] | None,
    multilabel: bool,
    reporter: Reporter,
) -> ExtractedWeights:
    """Note whether logits go through a softmax or a sigmoid. One for two classes is made two."""
    if weights.outputs > 1:
        if not multilabel:
            reporter.note(
                "Assuming one class for each image (softmax). --multilabel gives each class its "
                "own sigmoid."
            )
        return weights
    if stated_classes and len(stated_classes) == 2 and not multilabel:
        negative, positive = stated_classes
        reporter.note(
            f"The one logit is read through a sigmoid, as the score of '{positive}' against "
            f"'{negative}'."
        )
        return weights.with_zero_logit_first()
    reporter.note(
        "The one logit is read through a sigmoid, and its class applies from a score of 0.5."
    )
    return weights


def _choose_classes(
    stated_classes: tuple[str, ...] | None,
    weights: ExtractedWeights,
    checkpoint: Checkpoint,
    reporter: Reporter,
) -> tuple[str, ...]:
    """Return the class names: the user's, else the checkpoint's, else assumed ones."""
    count = weights.outputs
    if count == 0:
        return ()
    if stated_classes is not None:
        if not _are_different_names(stated_classes, count):
            raise ResnetkitError(
                f"The file has {counted(count, 'class')}, so --classes needs "
                f"{counted(count, 'different name')}, in order."
            )
        return stated_classes
    for key, recorded in checkpoint.class_lists.items():
        names = tuple(map(class_names.tidy, recorded))
        if _are_different_names(names, count):
            reporter.note(f"The class names are those under '{key}'. --classes sets others.")
            return names
    if checkpoint.unread_class_lists:
        # The file has names of its own, so those of a well-known data set would be wrong.
        reporter.note(
            f"The names under {listing(sorted(checkpoint.unread_class_lists))} cannot be read, so "
            "the classes are numbered. --classes names them."
        )
        return class_names.numbered(count)

    if count == IMAGENET_CLASSES:
        names = tuple(class_names.imagenet().values())
        assumption = "ImageNet's class names"
    elif count == len(class_names.CIFAR_10) and weights.spec.small_images:
        names = class_names.CIFAR_10
        assumption = "CIFAR-10's class names"
    else:
        names = class_names.numbered(count)
        assumption = f"the class names 0 to {count - 1}" if count > 1 else "the class name 0"
    reporter.note(f"Assuming {assumption}. --classes sets others.")
    return names


def _are_different_names(names: tuple[str, ...], count: int) -> bool:
    """Return whether there are `count` names, none of them empty or repeated."""
    return len(names) == count and len(set(names) - {""}) == count
