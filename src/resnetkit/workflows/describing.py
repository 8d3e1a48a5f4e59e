"""What `info` says of a model, and the names that it lists.

The install without torch describes exports, so whatever needs torch is imported late.
"""

import os
from typing import cast

from resnetkit.config import architectures
from resnetkit.config.card import Card
from resnetkit.core import extras, host
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data import named_sets
from resnetkit.results import KnownNames, Layer, ModelInfo
from resnetkit.tasks import registry
from resnetkit.weights import catalogue
from resnetkit.weights.header import is_export
from resnetkit.workflows import loading

# An architecture without weights is counted with as many classes as in the paper.
CIFAR_CLASSES = 10
IMAGENET_CLASSES = 1000


def known_names() -> KnownNames:
    """Return the names that MODEL, --recipe and DATA take."""
    extras.require_full_install("The list of names")
    detectors = {name: weights.address for name, weights in catalogue.PUBLISHED.items()}
    return KnownNames(
        architectures=list(architectures.KNOWN_NAMES),
        weights=catalogue.WEIGHTS | detectors,
        recipes=registry.recipe_names(),
        data=list(named_sets.NAMED_SETS),
    )


def describe(model: PathLike, reporter: Reporter) -> ModelInfo:
    """Return a model's layers, their cost, and what its card says.

    An architecture's name is described without a card, unless its weights are in the package.
    """
    if is_export(model):
        return _describe_export(model, reporter)
    extras.require_full_install(f"{model} is not an .onnx export, so it")
    catalogue.refuse_unknown(model)
    with host.importing():
        from resnetkit.models import cost
        from resnetkit.workflows import models

    is_bare_name = catalogue.is_architecture(model) and not catalogue.is_published(model)
    if not is_bare_name or catalogue.source(model) == catalogue.IN_PACKAGE:
        card = models.load_model(model, reporter, backbone=True).card
        return _model_info(card.spec, _count_layers(card), card, reporter)

    repository = catalogue.source(model)
    if repository:
        reporter.note(
            f"This is the architecture alone. `resnet info {repository}` describes its pretrained "
            "weights."
        )
    spec = architectures.parse(os.fspath(model))
    classes = CIFAR_CLASSES if spec.small_images else IMAGENET_CLASSES
    return _model_info(spec, cost.measure(spec, classes, spec.input_size), None, reporter)


def _describe_export(model: PathLike, reporter: Reporter) -> ModelInfo:
    """Describe an export. Only an early one, which stores no table of layers, takes torch."""
    export = loading.open_export(model, threads=1)
    if export.card.has_own_network:
        return _model_info(None, [], export.card, reporter)
    layers = export.layers() or []
    if not layers and extras.is_full_install():
        layers = _count_layers(export.card)
    if not layers:
        reporter.note(
            f"{model} does not store its table of layers, and counting them takes PyTorch. "
            "Export its model again, or run `resnet info` in the full install."
        )
    return _model_info(export.card.spec, layers, export.card, reporter)


def _count_layers(card: Card) -> list[Layer]:
    with host.importing():
        torch_side = registry.named(card.task).torch_side()
    return torch_side.cost(card)


def _model_info(
    spec: architectures.Architecture | None,
    layers: list[Layer],
    card: Card | None,
    reporter: Reporter,
) -> ModelInfo:
    """Return the description. The user's own network has a card, but no `spec`."""
    return ModelInfo(
        architecture=spec.name if spec else cast(Card, card).architecture,
        depth=spec.depth if spec else None,
        parameters=sum(layer.parameters for layer in layers) if layers else None,
        macs=sum(layer.macs for layer in layers) if layers else None,
        layers=layers,
        classes=list(card.classes) if card else None,
        task=card.task if card else None,
        preprocessing=card.preprocessing if card else None,
        origin=card.origin if card else None,
        detection=card.detection if card else None,
        segmentation=card.segmentation if card else None,
        notes=reporter.notes,
    )
