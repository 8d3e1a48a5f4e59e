"""What `info` says of a model, and the names that it lists. An export is described without torch."""

import os

from resnetkit.config import architectures
from resnetkit.config.card import Card
from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.results import KnownNames, Layer, ModelInfo
from resnetkit.tasks import registry
from resnetkit.weights.header import is_export
from resnetkit.workflows import loading


def known_names() -> KnownNames:
    extras.require_full_install("The list of names")
    from resnetkit.data.readers import download
    from resnetkit.weights import catalogue, published

    return KnownNames(
        architectures=list(architectures.KNOWN_NAMES),
        weights=catalogue.WEIGHTS | {name: entry.url for name, entry in published.NAMED.items()},
        recipes=registry.recipe_names(),
        data=list(download.DOWNLOADS),
    )


def describe(model: PathLike, reporter: Reporter) -> ModelInfo:
    card, layers = (_of_export if is_export(model) else _of_network)(model, reporter)
    spec = card.spec if card else architectures.parse(os.fspath(model))
    return ModelInfo(
        architecture=spec.name,
        depth=spec.depth,
        parameters=sum(layer.parameters for layer in layers) if layers else None,
        macs=sum(layer.macs for layer in layers) if layers else None,
        layers=layers,
        classes=list(card.classes) if card else None,
        task=card.task if card else None,
        preprocessing=card.preprocessing if card else None,
        origin=card.origin if card else None,
        detection=card.detection if card else None,
        notes=reporter.notes,
    )


def _of_export(model: PathLike, reporter: Reporter) -> tuple[Card, list[Layer]]:
    export = loading.open_export(model, threads=1)
    layers = export.layers()
    if layers:
        return export.card, layers
    if extras.is_full_install():
        return export.card, registry.named(export.card.task).torch_side().cost(export.card)
    reporter.note(
        f"{model} does not store its table of layers, and counting them takes PyTorch. "
        "Export its model again, or run `resnet info` in the full install."
    )
    return export.card, []


def _of_network(model: PathLike, reporter: Reporter) -> tuple[Card | None, list[Layer]]:
    """There is no card for an architecture's name, unless its weights are at hand without a download."""
    extras.require_full_install(f"{model} is not an .onnx export, so it")
    from resnetkit.models import cost
    from resnetkit.weights import catalogue

    names_weights = not catalogue.is_architecture(model) or catalogue.is_published(model)
    if names_weights or catalogue.source(model) == catalogue.IN_PACKAGE:
        card = loading.open_member(model, Hardware(device="cpu"), reporter, backbone=True).card
        return card, registry.named(card.task).torch_side().cost(card)
    if repository := catalogue.source(model):
        reporter.note(
            f"This is the architecture alone. `resnet info {repository}` describes its pretrained weights."
        )
    spec = architectures.parse(os.fspath(model))
    return None, cost.measure(spec, 10 if spec.small_images else 1000, spec.input_size)
