"""From MODEL to its weights, in the network that its task builds."""

from typing import Any

from torch import nn

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.runtime import Runtime, torch_defaults
from resnetkit.tasks import registry
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.task import Classification
from resnetkit.tasks.predictor import CENTER, TestOptions, TorchModel
from resnetkit.tasks.protocol import Task
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model


@torch_defaults()
def load_model(model: PathLike, reporter: Reporter, backbone: bool = False) -> Model[Any]:
    """`backbone` admits a model without classes."""
    return catalogue.load(model, reporter, _network, backbone)


@torch_defaults()
def load_starting_weights(model: PathLike, reporter: Reporter) -> Model[Any]:
    """Any model or backbone. Of another library's checkpoint, the whole detector if it converts, else the backbone."""
    return catalogue.load_for_features(model, reporter, _network, detector=True)


@torch_defaults()
def load_classifier_for_features(model: PathLike, reporter: Reporter) -> Model:
    """A classifier, a backbone, or the backbone in another library's checkpoint."""
    loaded = catalogue.load_for_features(model, reporter, _network)
    require_classifier(loaded.card, model)
    return loaded


def load_classifier(model: PathLike, reporter: Reporter, backbone: bool = False) -> Model:
    loaded = load_model(model, reporter, backbone)
    require_classifier(loaded.card, model)
    return loaded


def require_classifier(card: Card, model: object) -> None:
    task = registry.named(card.task)
    require_classification(
        task,
        f"{model} is {task.model_noun}, and this needs a classifier. Give one, such as resnet18.",
    )


def require_classification(task: Task, refusal: str) -> None:
    if not isinstance(task, Classification):
        raise ResnetkitError(refusal)


def classifier_of(model: Model, runtime: Runtime, protocol: str = CENTER) -> Classifier:
    """The predictor of a model that `load_classifier` gave, which has its inner layers at hand."""
    task = registry.named(model.card.task)
    assert isinstance(task, Classification)
    return task.predictor([TorchModel(model, runtime)], TestOptions(protocol))


def _network(card: Card, source: object) -> nn.Module:
    return registry.of_card(card, source).torch_side().network(card)
