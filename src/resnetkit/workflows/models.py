"""From MODEL to its PyTorch weights, in the network that its task builds."""

import functools
from typing import Any

from torch import nn

from resnetkit.backends import choosing
from resnetkit.config.card import Card
from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function, checked_function
from resnetkit.core import host
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.models.own_network import OwnNetwork
from resnetkit.runtime import Runtime, torch_defaults
from resnetkit.tasks import registry
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.task import Classification
from resnetkit.tasks.predictor import CENTER, TestOptions, TorchModel
from resnetkit.tasks.protocol import Task
from resnetkit.weights import loading
from resnetkit.weights.file import Model


def open_torch_model(
    model: PathLike,
    hardware: Hardware,
    reporter: Reporter,
    backbone: bool = False,
    network: Function | None = None,
) -> TorchModel:
    """Return a model with a runtime to predict on."""
    runtime = choosing.start_runtime(hardware, reporter)
    loaded = load_model(model, reporter, backbone, network)
    choosing.choose(runtime, reporter)  # now, so that it can refuse, or give its note
    return TorchModel(loaded, runtime)


@torch_defaults()
def load_model(
    model: PathLike, reporter: Reporter, backbone: bool = False, network: Function | None = None
) -> Model[Any]:
    """Return the model that MODEL names. `backbone` admits one without classes.

    `network` is the user's function, for a model that was trained with one.
    """
    own = checked_function("model", network, shown_as="network")
    return loading.load(model, reporter, functools.partial(_network, own=own), backbone)


@torch_defaults()
def load_starting_weights(model: PathLike, reporter: Reporter) -> Model[Any]:
    """Return any model or backbone.

    Of another library's checkpoint it is the whole detector if that converts, else the backbone.
    """
    return loading.load_for_features(model, reporter, _network, detector=True)


@torch_defaults()
def load_classifier_for_features(model: PathLike, reporter: Reporter) -> Model:
    """Return a classifier, a backbone, or the backbone in another library's checkpoint."""
    loaded = loading.load_for_features(model, reporter, _network)
    require_classifier(loaded.card, model)
    return loaded


def load_classifier(
    model: PathLike, reporter: Reporter, backbone: bool = False, network: Function | None = None
) -> Model:
    """Return the model that MODEL names, provided that it is a classifier."""
    loaded = load_model(model, reporter, backbone, network)
    require_classifier(loaded.card, model)
    return loaded


def require_classifier(card: Card, model: object) -> None:
    """Stop unless the card is a classifier's. `model` names it in the message."""
    task = registry.named(card.task)
    require_classification(
        task,
        f"{model} is {task.model_noun}, and this needs a classifier. Give one, such as resnet18.",
    )


def require_classification(task: Task, refusal: str) -> None:
    """Stop with the `refusal` unless the task is one of classification."""
    if not isinstance(task, Classification):
        raise ResnetkitError(refusal)


def classifier_of(model: Model, runtime: Runtime, protocol: str = CENTER) -> Classifier:
    """Return the predictor of a model that `load_classifier` gave."""
    task = registry.named(model.card.task)
    assert isinstance(task, Classification)
    return task.predictor([TorchModel(model, runtime)], TestOptions(protocol))


def _network(card: Card, source: object, own: Function | None = None) -> nn.Module:
    task = registry.of_card(card, source)
    if card.has_own_network and own is not None:
        return OwnNetwork(own, len(card.classes))
    with host.importing():
        torch_side = task.torch_side()
    return torch_side.network(card)
