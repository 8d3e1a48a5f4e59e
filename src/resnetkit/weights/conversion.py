"""A checkpoint from another library as one of our models. What it does not record is given or assumed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.config import architectures
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.runtime import torch_defaults
from resnetkit.weights import (
    adoption,
    checkpoint,
    file,
    identification,
    rcnn_layers,
    recorded_settings,
)
from resnetkit.weights.adoption import Weights
from resnetkit.weights.options import Options, preprocessing_of, split_list


@torch_defaults()
def convert(path: Path, options: Options, reporter: Reporter) -> file.Model[Any]:
    """A classifier, one of torchvision's detectors, or else a backbone."""
    if not path.is_file():
        raise ResnetkitError(
            f"'{path}' is not a file. To convert a MODEL for other libraries, give --to torchvision or timm."
        )
    given = (
        None
        if options.classes is None
        else tuple(map(class_names.tidy, split_list(options.classes)))
    )
    content, weights = _extract(path, options, len(given) if given else None, reporter)
    try:
        if layers := rcnn_layers.find(content, weights):
            return _detector(path, layers, weights, options, content, reporter)
    except rcnn_layers.Unsupported as reason:
        weights = replace(weights, no_last_layer=str(reason))
    if weights.no_last_layer and (given is not None or options.multilabel):
        raise ResnetkitError(
            f"{path} {weights.no_last_layer}. It converts only as a backbone, so leave out --classes and --multilabel."
        )
    if weights.no_last_layer:
        reporter.note(
            f"{path} {weights.no_last_layer}. Took its backbone, which `train --model` and `index` accept."
        )
    elif weights.outputs == 1 and given and len(given) == 2 and not options.multilabel:
        reporter.note(
            f"The one logit is read through a sigmoid, as the score of '{given[1]}' against '{given[0]}'."
        )
        weights = weights.with_zero_logit_first()
    elif weights.outputs == 1:
        reporter.note(
            "The one logit is read through a sigmoid, and its class applies from a score of 0.5."
        )
    elif not options.multilabel:
        reporter.note(
            "Assuming one class for each image (softmax). --multilabel gives each class its own sigmoid."
        )
    classes = _class_names(given, weights, content, reporter) if weights.outputs else ()
    preprocessing = preprocessing_of(options, weights, reporter)
    recorded_settings.check(content, options, preprocessing)
    return adoption.as_model(
        weights, classes, preprocessing, f"converted from {path.name}", options.multilabel
    )


@torch_defaults()
def starting_point(path: Path, reporter: Reporter, detector: bool) -> file.Model[Any]:
    """For commands that take a checkpoint directly: the backbone, or if `detector`, a whole one that converts."""
    content, weights = _extract(path, Options(), None, reporter)
    try:
        if detector and (layers := rcnn_layers.find(content, weights)):
            model = _detector(path, layers, weights, Options(), content, Reporter())
            reporter.note(
                f"Took the whole detector in {path}, assuming torchvision's default anchors, and ImageNet's mean and "
                "std. `resnet convert` can set another mean and std, and name its classes."
            )
            return model
    except rcnn_layers.Unsupported as reason:
        reporter.note(f"{path} {reason}.")
    reporter.note(
        f"Took the backbone of {path}, assuming ImageNet's mean and std. `resnet convert` can set others."
    )
    preprocessing = preprocessing_of(Options(), weights, Reporter())
    recorded_settings.check(
        content, Options(), preprocessing, colours_only=True
    )  # a backbone works at any size
    return adoption.as_model(
        weights.without_last_layer(), (), preprocessing, f"converted from {path.name}"
    )


def _detector(
    path: Path,
    layers: rcnn_layers.Layers,
    weights: Weights,
    options: Options,
    content: checkpoint.Checkpoint,
    reporter: Reporter,
) -> file.Model[Any]:
    from resnetkit.weights import rcnn  # it imports torchvision, which takes seconds

    model = rcnn.as_model(path, layers, weights, options, content.class_lists, reporter)
    recorded_settings.check(content, options, model.card.preprocessing, colours_only=True)
    return model


def _extract(
    path: Path, options: Options, classes: int | None, reporter: Reporter
) -> tuple[checkpoint.Checkpoint, Weights]:
    spec = None if options.arch is None else architectures.parse(options.arch)
    content = checkpoint.read_checkpoint(path)
    weights = adoption.extract(content, reporter, spec, options.prefix, classes)
    if not weights.our_names:
        identification.check_stride(weights.spec, content)
    return content, weights


def _class_names(
    given: tuple[str, ...] | None,
    weights: Weights,
    content: checkpoint.Checkpoint,
    reporter: Reporter,
) -> tuple[str, ...]:
    count = weights.outputs

    def suit(names: tuple[str, ...]) -> bool:
        return len(names) == len(set(names) - {""}) == count

    if given is not None:
        if not suit(given):
            raise ResnetkitError(
                f"The file has {counted(count, 'class')}, so --classes needs {counted(count, 'different name')}, "
                "in order."
            )
        return given
    for key, recorded in content.class_lists.items():
        if suit(names := tuple(map(class_names.tidy, recorded))):
            reporter.note(f"The class names are those under '{key}'. --classes sets others.")
            return names
    if (
        content.unread_class_lists
    ):  # the file has names of its own, so a well-known data set's would be wrong
        unread = listing(sorted(content.unread_class_lists))
        reporter.note(
            f"The names under {unread} cannot be read, so the classes are numbered. --classes names them."
        )
        return class_names.numbered(count)
    if count == 1000:
        source, names = "ImageNet's class names", tuple(class_names.imagenet().values())
    elif count == 10 and weights.spec.small_images:
        source, names = "CIFAR-10's class names", class_names.CIFAR_10
    else:
        source, names = (
            f"the class names 0 to {count - 1}" if count > 1 else "the class name 0",
            class_names.numbered(count),
        )
    reporter.note(f"Assuming {source}. --classes sets others.")
    return names
