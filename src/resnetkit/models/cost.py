"""Parameters and multiply-adds, counted on the real module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from resnetkit.config.architectures import Architecture
from resnetkit.models.network import Stage, meta_network
from resnetkit.results import Layer


def measure(
    spec: Architecture, classes: int, size: int, intermediate_head: bool = False
) -> list[Layer]:
    """Return a row each for the stem, the stages and the heads, on one image of side `size`.

    It runs on shapes alone, so depth costs no memory.
    """
    network = meta_network(spec, classes, intermediate_head).eval()
    x = torch.empty(1, 3, size, size, device="meta")
    rows = []
    for name, part in [("conv1", network.stem), *network.stages.named_children()]:
        x, macs = _run_stage(part, x) if isinstance(part, Stage) else _run(part, x)
        rows.append(Layer(name, list(x.shape[1:]), _parameter_count(part), macs))

    features, pooling_macs = _run(network.head.pool, x)
    _, linear_macs = _run(network.head.fc, features)
    rows.append(Layer("fc", [classes], _parameter_count(network.head), pooling_macs + linear_macs))
    if network.intermediate:
        head = network.intermediate
        macs = head.fc.weight.numel()
        rows.append(Layer("intermediate", [classes], _parameter_count(head), macs))
    return rows


def _run(layers: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, int]:
    """Return the output of `layers`, and the multiply-adds that it took."""
    with FlopCounterMode(display=False) as counter:
        output = layers(x)
    return output, counter.get_total_flops() // 2


def _run_stage(stage: Stage, x: Tensor) -> tuple[Tensor, int]:
    """Like `_run`, but quicker: every block after the first costs the same."""
    x, macs = _run(stage[0], x)
    if len(stage) > 1:
        x, block_macs = _run(stage[1], x)
        macs += (len(stage) - 1) * block_macs
    return x, macs


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
