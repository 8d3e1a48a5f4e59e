"""The user's own optimizer: building it, and storing whatever state it has without a pickle."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from resnetkit.config.own_functions import takes
from resnetkit.core.errors import ResnetkitError
from resnetkit.weights.file import pack_json, unpack_json

PREFIX = "own-optimizer/"  # of a checkpoint's keys
STRUCTURE_KEY = f"{PREFIX}structure"


def build(function: Callable[..., object], parameters: list[nn.Parameter]) -> Optimizer:
    """Return the optimizer that `function` makes, provided that the training loop can drive it."""
    optimizer = function(parameters)
    if not isinstance(optimizer, Optimizer):
        raise ResnetkitError(
            f"Your function must return a torch.optim.Optimizer, and returned {optimizer!r:.60}."
        )
    name = type(optimizer).__name__
    if not takes(optimizer.step, 0):
        raise ResnetkitError(f"{name} needs a closure, and a step here is one pass. Give another.")
    given = set(parameters)
    for group in optimizer.param_groups:
        if not isinstance(group.get("lr"), int | float):
            raise ResnetkitError(f"Give {name} a number as lr, for the recipe's schedule to scale.")
        if not given.issuperset(group["params"]):
            raise ResnetkitError(f"Build {name} on the parameters that your function is given.")
    return optimizer


def pack(optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's `state_dict` as its tensors, and their structure in JSON."""
    tensors: dict[str, Tensor] = {}

    def encode(value: object) -> object:
        if isinstance(value, Tensor):
            key = f"{PREFIX}{len(tensors)}"
            tensors[key] = value
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, int | float | str | None):
            return value
        raise ResnetkitError(
            f"The state_dict of {type(optimizer).__name__} holds a {type(value).__name__}. A "
            "checkpoint keeps only tensors, numbers and text, in lists, tuples and dicts."
        )

    structure = json.dumps(encode(optimizer.state_dict()))
    return tensors | {STRUCTURE_KEY: pack_json(structure)}


def restore(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    """Give `optimizer` the state that `pack` stored, but leave it its peak learning rates."""

    def decode(tagged: dict[str, Any]) -> object:
        ((kind, content),) = tagged.items()
        if kind == "tensor":
            return tensors[content].clone()
        return dict(content) if kind == "dict" else tuple(content)

    state = json.loads(unpack_json(tensors[STRUCTURE_KEY], str), object_hook=decode)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
        group["lr"] = peak_rate
        for parameter in group["params"]:
            _match_layout(optimizer.state.get(parameter, {}), parameter)


def _match_layout(slots: dict[str, Any], parameter: Tensor) -> None:
    """Give slots their parameter's memory layout, since fused optimizers read raw memory."""
    for name, slot in slots.items():
        if isinstance(slot, Tensor) and slot.ndim and slot.shape == parameter.shape:
            slots[name] = torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)
