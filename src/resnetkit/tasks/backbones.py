"""Starting a network that is built around a backbone: which weights, its card, and copying them."""

from typing import Any

import torch
from torch import nn

from resnetkit.config.card import Card, Preprocessing
from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data import classes as class_names
from resnetkit.models.backbone import Backbone
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model


def default_architecture(setup: TrainingSetup) -> str:
    is_larger = setup.runtime.accelerated or setup.overrides.get("name") == "paper"
    return "resnet50" if is_larger else "resnet18"


def choose_model(setup: TrainingSetup) -> str:
    """Return the user's `--model`, or else the default architecture's weights."""
    if setup.overrides.get("model") is not None:
        return setup.overrides["model"]
    architecture = default_architecture(setup)
    if not setup.overrides.get("pretrained", True):
        return architecture
    return catalogue.WEIGHTS[architecture]


def note_choice(setup: TrainingSetup, model: str) -> None:
    """Say which weights a run starts from, unless the user chose them."""
    if "model" not in setup.overrides and setup.overrides.get("pretrained", True):
        setup.reporter.note(f"Chose the weights {model} as the backbone. --model chooses others.")


def load_start(setup: TrainingSetup, model: str, settings: Settings) -> Model[Any] | None:
    """Return the weights to start from, or None for random ones."""
    if not settings.get("pretrained", True):
        if not catalogue.is_architecture(model):
            raise ResnetkitError(
                f"With pretrained=false, --model is an architecture such as resnet18, not {model}."
            )
        return None
    if catalogue.has_backbone(model):
        return setup.loader.starting_weights(model)
    setup.reporter.note(
        f"There are no pretrained weights for {model} as a backbone, so it starts from random "
        "ones and needs a long run."
    )
    return None


def initial_card(
    task: str, recipe: Recipe, classes: tuple[str, ...], start: Model[Any] | None
) -> Card:
    """Return the card of a model that sees whole images, without its task's own settings."""
    architecture = recipe.model
    preprocessing = Preprocessing(size=recipe.data.size, resize="whole")
    source = "random weights"
    if start:
        architecture = start.card.architecture
        std = start.card.preprocessing.std
        preprocessing = preprocessing.changed(mean=mean_colour(start), std=std)
        source = ShortPaths().path(recipe.model)
    return Card(
        architecture=architecture,
        classes=classes,
        preprocessing=preprocessing,
        task=task,
        origin=f"trained by the recipe {recipe.name}, from {source}",
    )


def mean_colour(model: Model[Any]) -> tuple[float, ...]:
    """Return what stands for a model's mean, since images of any size can take no mean image."""
    if model.mean_image is None:
        return model.card.preprocessing.mean
    return tuple(model.mean_image.mean((0, 1)).tolist())


def within(network: nn.Module) -> list[Backbone]:
    """Return each backbone of a network."""
    return [part for part in network.modules() if isinstance(part, Backbone)]


def copy_backbone(source: nn.Module, target: Backbone) -> None:
    """Copy the first backbone of any network. A classifier has a backbone's names itself."""
    candidates = within(source)
    copy_matching(candidates[0] if candidates else source, target)


def copy_matching(source: nn.Module, target: nn.Module, skipped: tuple[str, ...] = ()) -> None:
    """Copy each tensor that has the same key and shape, unless its key has a `skipped` prefix."""
    target_tensors = target.state_dict()
    matching = {}
    for key, tensor in source.state_dict().items():
        fits = key in target_tensors and target_tensors[key].shape == tensor.shape
        if fits and not key.startswith(skipped):
            matching[key] = tensor
    target.load_state_dict(matching, strict=False)


def known_labels(card: Card, start: Card) -> dict[int, int]:
    """Return, by its label in `card`, the label in `start` of each class that both have."""
    positions = class_names.match(card.classes, start.classes)
    return {label: position for label, position in enumerate(positions) if position >= 0}


@torch.no_grad()
def copy_outputs(
    source: nn.Module, target: nn.Module, labels: dict[int, int], outputs_per_class: int = 1
) -> None:
    """Copy some classes' rows of a layer, if its inputs match. `labels` maps target to source."""
    if source.get_parameter("weight").shape[1:] != target.get_parameter("weight").shape[1:]:
        return
    for name in ("weight", "bias"):
        source_rows = source.get_parameter(name).unflatten(0, (-1, outputs_per_class))
        target_rows = target.get_parameter(name).unflatten(0, (-1, outputs_per_class))
        target_rows[list(labels)] = source_rows[list(labels.values())]


def freeze(backbone: Backbone, recipe: Recipe) -> None:
    """Stop the stages and the BatchNorms that the recipe freezes from training."""
    stages = recipe.freezing.stages
    frozen_layers = backbone.prefix(stages) if stages else nn.Identity()
    frozen_layers.requires_grad_(False)
    backbone.freeze_norms(backbone if recipe.freezing.norms else frozen_layers)
