"""The user's own network, loss and optimizer in the plan of a classifier's run.

Each function is tried on fixed inputs while the run is planned. That shows a mistake before any
training, and gives the `Fingerprint` by which a resumed run knows the function again.
"""

import math

import torch
from torch import Tensor, nn

from resnetkit.config.own_functions import (
    REPLACED_SETTINGS,
    Fingerprint,
    Function,
    OwnFunctions,
    name_of,
)
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.models.own_network import OwnNetwork, sample_images
from resnetkit.runtime import seeded
from resnetkit.tasks.classification.losses import OwnLoss
from resnetkit.tasks.classification.recipes import ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme, OneLabel
from resnetkit.training import own_optimizer

TRIAL_IMAGES = 8  # of a loss
TRIAL_STEPS = 4  # of an optimizer
TRIAL_SHAPES = ((8, 4, 3, 3), (8,), (4, 8), (4,))  # of its parameters
NUDGE = 0.1  # for weights that start at zero, which would hide what comes before them


def settings_of(own: OwnFunctions) -> Settings:
    """Return the settings that follow from the functions."""
    settings: Settings = {}
    for keyword in own.by_keyword:
        settings |= REPLACED_SETTINGS[keyword]
    if own.model is not None or own.loss is not None:
        settings["cuda_graphs"] = False  # a graph would skip their Python code
    if own.model is not None:
        settings["model"] = own.architecture
    if own.optimizer is not None:
        optimizer = own_optimizer.build(own.optimizer, _trial_parameters())
        settings["lr"] = max(group["lr"] for group in optimizer.param_groups)
    return settings


def fingerprints(
    own: OwnFunctions, recipe: ClassifierRecipe, scheme: LabelScheme, classes: int
) -> dict[str, Fingerprint]:
    """Try each function, and return what it gave, by its keyword."""
    results = {}
    for keyword, function in own.by_keyword.items():
        with seeded(0), torch.enable_grad():
            if keyword == "model":
                numbers = _try_network(function, recipe, classes)
            elif keyword == "loss":
                numbers = _try_loss(function, scheme, classes)
            else:
                numbers = _try_optimizer(function)
        finite = [number if math.isfinite(number) else 0 for number in numbers]  # for JSON
        results[keyword] = Fingerprint(name_of(function), finite)
    return results


def _try_network(build: Function, recipe: ClassifierRecipe, classes: int) -> list[float]:
    """Return sums of the network's settings and weights, and the sizes of its results."""
    network = OwnNetwork(build, classes)
    _refuse_unstorable(network)
    if not set(network.parameters()).isdisjoint(OwnNetwork(build, classes).parameters()):
        raise ResnetkitError(
            "Your function returns the same weights at each call, so one run would go on from "
            "another. Build the network inside it, or return a copy.deepcopy."
        )
    settings, weights = 0.0, 0.0
    for module in network.modules():
        settings += sum(value for value in vars(module).values() if isinstance(value, float))
    for parameter in network.parameters():
        weights += float(parameter.detach().abs().sum())
        if not parameter.any():
            nn.init.constant_(parameter, NUDGE)

    network.eval()  # with the statistics of a batch, a deep network would magnify any rounding
    images = sample_images(recipe.data.size).requires_grad_()
    length = network(images).double().norm()
    (gradient,) = torch.autograd.grad(length, images, materialize_grads=True)
    return [settings, weights, float(length.detach()), float(gradient.double().norm())]


def _refuse_unstorable(network: OwnNetwork) -> None:
    unstorable = []
    for key, value in network.module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            unstorable.append(key)
    if unstorable:
        raise ResnetkitError(
            f"Your network's state_dict may hold only tensors, unlike {listing(unstorable, 3)}. "
            "If those are of lazy layers, call the network once before you return it."
        )


def _try_loss(loss: Function, scheme: LabelScheme, classes: int) -> list[float]:
    """Return the loss of some logits, and the length of its gradient."""
    logits = (3 * _waves(TRIAL_IMAGES, classes)).float().requires_grad_()
    targets = torch.arange(TRIAL_IMAGES) % classes
    if not isinstance(scheme, OneLabel):
        targets = nn.functional.one_hot(targets, classes)
    value = OwnLoss(loss).cpu()(logits, targets)
    (gradient,) = torch.autograd.grad(value, logits)
    return [float(value.detach()), float(gradient.norm())]


def _try_optimizer(build: Function) -> list[float]:
    """Return how far each of a few steps moves each parameter."""
    parameters = _trial_parameters()
    optimizer = own_optimizer.build(build, parameters)
    distances = []
    for step in range(1, TRIAL_STEPS + 1):
        before = [parameter.detach().clone() for parameter in parameters]
        for parameter in parameters:
            # Beside such small gradients, any weight decay shows.
            parameter.grad = 1e-3 * (parameter.detach() * step).cos() / step
        optimizer.step()
        for parameter, start in zip(parameters, before, strict=True):
            distances.append(float((parameter.detach() - start).norm()))
    own_optimizer.pack(optimizer)  # refuses a state that no checkpoint could hold
    return distances


def _trial_parameters() -> list[nn.Parameter]:
    return [nn.Parameter(10 * _waves(*shape)) for shape in TRIAL_SHAPES]


def _waves(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.float64).sin().view(shape)
