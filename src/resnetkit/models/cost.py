"""Parameters and multiply-adds, counted on the real module."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from resnetkit.config.architectures import Architecture
from resnetkit.models.network import Stage, meta_network, shapes_only
from resnetkit.results import Layer

M = TypeVar("M", bound=nn.Module)


class MacCounter(TorchFunctionMode):
    """Adds up the multiply-adds of the convolutions and matrix products in a block.

    A convolution counts for one image, so its batch may be empty. torch's own `FlopCounterMode`
    imports its compiler, which takes longer than all the rest of `info`.
    """

    macs = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.__name__ == "conv2d":
            self.macs += output.shape[2:].numel() * args[1].numel()
        elif func.__name__ == "conv_transpose2d":
            self.macs += args[0].shape[2:].numel() * args[1].numel()
        elif func.__name__ in ("linear", "matmul"):
            self.macs += output.numel() * args[0].shape[-1]
        elif func.__name__ == "scaled_dot_product_attention":
            self.macs += 2 * output.numel() * args[1].shape[-2]  # comparing, and then mixing
        return output


@torch.no_grad()
def measure(
    spec: Architecture, classes: int, size: int, intermediate_head: bool = False
) -> list[Layer]:
    """Return a row each for the stem, the stages and the heads, on one image of side `size`.

    The stages get an empty batch, so their weights are never touched and take no memory. The meta
    device would do that too, but running on it imports torch's compiler.
    """
    network = meta_network(spec, classes, intermediate_head).eval()
    x = torch.empty(0, 3, size, size)
    rows = []
    for name, part in [("conv1", network.stem), *network.stages.named_children()]:
        x, macs = _run_stage(part, x) if isinstance(part, Stage) else _run(part, x)
        rows.append(Layer(name, list(x.shape[1:]), _parameter_count(part), macs))

    _allocate(network.head)
    features, pooling_macs = _count(network.head.pool, torch.zeros(1, *x.shape[1:]))
    _, linear_macs = _count(network.head.fc, features)
    rows.append(Layer("fc", [classes], _parameter_count(network.head), pooling_macs + linear_macs))
    if network.intermediate:
        head = network.intermediate
        macs = head.fc.weight.numel()
        rows.append(Layer("intermediate", [classes], _parameter_count(head), macs))
    return rows


def with_zero_weights(build: Callable[[], M]) -> M:
    """Return a network to count on, without the time that random weights would take."""
    with shapes_only():
        network = build().eval()
    _allocate(network)
    for tensor in network.state_dict().values():
        tensor.zero_()
    return network


def row(
    name: str, parts: Sequence[nn.Module | None], run: Callable[[], Tensor], times: int = 1
) -> Layer:
    """Count the parameters of `parts`, and the multiply-adds of calling `run` so many times."""
    with MacCounter() as counter:
        shape = list(run().shape[1:])
    if times > 1:
        shape.insert(0, times)
    parameters = sum(_parameter_count(part) for part in parts if part is not None)
    return Layer(name, shape, parameters, times * counter.macs)


def _count(layers: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, int]:
    """Return the output of `layers`, and the multiply-adds that it took."""
    with MacCounter() as counter:
        output = layers(x)
    return output, counter.macs


def _run(part: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """Like `_count`, for a part that is still on the meta device."""
    _allocate(part)
    return _count(part, x)


def _allocate(part: nn.Module) -> None:
    """Give a part uninitialised tensors on the CPU. `to_empty` would import SymPy to do so."""
    placeholders = part.state_dict().items()
    state = {key: torch.empty(tensor.shape, dtype=tensor.dtype) for key, tensor in placeholders}
    part.load_state_dict(state, assign=True)


def _run_stage(stage: Stage, x: Tensor) -> tuple[Tensor, int]:
    """Like `_run`, but quicker: every block after the first costs the same."""
    x, macs = _run(stage[0], x)
    if len(stage) > 1:
        x, block_macs = _run(stage[1], x)
        macs += (len(stage) - 1) * block_macs
    return x, macs


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
