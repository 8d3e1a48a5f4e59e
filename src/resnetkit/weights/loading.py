"""From MODEL, in any of the forms that `catalogue` knows, to a model with its weights."""

import os
from pathlib import Path
from typing import Any

import torch

from resnetkit.config import architectures
from resnetkit.core import downloads
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.results import runs
from resnetkit.weights import catalogue, conversion, file, hub
from resnetkit.weights.header import is_export
from resnetkit.weights.hub_settings import CONFIG_FILE


def load(
    model: PathLike,
    reporter: Reporter,
    build: file.Builder[Any] = file.plain_network,
    backbone: bool = False,
) -> file.Model[Any]:
    """Return the model that MODEL names. Refuse one without classes, unless `backbone` is set."""
    loaded = _load_any_form(os.fspath(model), reporter, build)
    if not (loaded.card.classes or backbone):
        raise ResnetkitError(
            f"{model} is a backbone, with no last layer, so it has no classes to give. "
            f"Train it first: resnet train DATA --model {model}"
        )
    return loaded


def load_for_features(
    model: PathLike, reporter: Reporter, build: file.Builder[Any], detector: bool = False
) -> file.Model[Any]:
    """Return a model for a caller that needs no classes, so MODEL may also be any checkpoint.

    A checkpoint gives only its backbone, unless it is a detector and the caller takes a `detector`.
    """
    path = Path(model)
    if catalogue.is_published(model):
        return _load_published(os.fspath(model), reporter, detector)
    if path.is_file() and not is_export(path) and not file.is_model_file(path):
        return conversion.starting_point(path, reporter, detector)
    return load(model, reporter, build, backbone=True)


def _load_any_form(model: str, reporter: Reporter, build: file.Builder[Any]) -> file.Model[Any]:
    path = Path(model)
    if catalogue.is_published(model):
        return _load_published(model, reporter, detector=True)
    # A folder that is not named like our weights gets the message for a folder. Path("") is ".".
    means_folder = model != "" and path.is_dir() and model not in catalogue.WEIGHTS
    if catalogue.is_architecture(model) and not means_folder:
        return _load_pretrained(architectures.parse(model), reporter)
    if path.is_file():
        if is_export(path):
            raise ResnetkitError(
                f"{path} is an export, which can only label images. "
                "Give the model that it came from."
            )
        return file.load(path, build)
    if path.is_dir():
        return _load_folder(path, reporter, build)
    catalogue.refuse_unknown(model)
    return hub.load(model, reporter)


def _load_folder(folder: Path, reporter: Reporter, build: file.Builder[Any]) -> file.Model[Any]:
    run = runs.Run(folder)
    if (folder / CONFIG_FILE).is_file() and not run.started:
        return hub.load_folder(folder, reporter)
    if run.model.is_file():
        return file.load(run.model, build)
    if run.started:
        remedy = "Finish it with `resnet train ... --resume`."
    else:
        remedy = "Give a run folder or a model file."
    raise ResnetkitError(f"{folder} holds no {runs.MODEL_FILE}. {remedy}")


def _load_pretrained(spec: architectures.Architecture, reporter: Reporter) -> file.Model:
    """Return the weights that an architecture's name stands for."""
    name = spec.name
    place = catalogue.source(name)
    if place is None:
        raise ResnetkitError(
            f"There are no pretrained weights for {name}, only for the names that `resnet info` "
            f"lists. To train it from scratch: resnet train DATA --model {name} --recipe paper"
        )
    if place == catalogue.IN_PACKAGE:
        reporter.note(
            f"{name} stands for the weights in the package, which know CIFAR-10's ten classes at "
            "32 px."
        )
        return file.load(catalogue.packaged_file(name))
    # One repository serves both of CLIP's poolings, so there the name decides the architecture.
    model = hub.load(place, reporter, spec if name in architectures.CLIP_NAMES else None)
    variant = "" if model.card.architecture == name else f", a {model.card.architecture}"
    reporter.note(f"{name} stands for the weights {place}{variant}.")
    return model


def _load_published(name: str, reporter: Reporter, detector: bool) -> file.Model[Any]:
    """Return a published detector. One of torchvision's is kept where torchvision keeps it."""
    published = catalogue.PUBLISHED[name]
    if isinstance(published, catalogue.PublishedRepository):
        reporter.note(f"{name} stands for the weights {published.address}: {published.title}.")
        return hub.load(published.address, reporter)
    folder = Path(torch.hub.get_dir(), "checkpoints")
    (path,) = downloads.fetch(f"the weights '{name}'", [published.remote], folder, reporter)
    # What conversion has to assume is known to hold for these files, so its notes are left out.
    model = conversion.starting_point(path, Reporter(), detector)
    part = "" if detector else "the backbone of "
    reporter.note(f"{name} stands for {part}{published.title}.")
    return model
