"""Parameters and multiply-adds, counted on the real module."""

from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from resnetkit.config.architectures import Architecture
from resnetkit.models.network import meta_network
from resnetkit.models.stages import Stage
from resnetkit.results import Layer

Step = Callable[[torch.Tensor], torch.Tensor]


def measure(
    spec: Architecture, classes: int, size: int, intermediate_head: bool = False
) -> list[Layer]:
    """One row each for the stem, the stages and the head. Runs on shapes alone, so depth costs no memory."""
    network = meta_network(spec, classes, intermediate_head).eval()
    x = torch.empty(1, 3, size, size, device="meta")
    rows = []
    for name, part in [
        ("conv1", network.stem),
        *network.stages.named_children(),
        ("fc", network.head),
    ]:
        if isinstance(part, Stage):  # every block after the first costs the same
            steps: list[tuple[Step, int]] = list(zip(part, (1, len(part) - 1), strict=False))
        else:
            steps = (
                [(network.head.pool, 1), (network.head.fc, 1)]
                if part is network.head
                else [(part, 1)]
            )
        macs = 0
        for step, times in steps:
            with FlopCounterMode(display=False) as counter:
                x = step(x)
            macs += times * counter.get_total_flops() // 2
        parameters = sum(parameter.numel() for parameter in part.parameters())
        rows.append(Layer(name, list(x.shape[1:]), parameters, macs))
    if head := network.intermediate:
        parameters = sum(parameter.numel() for parameter in head.parameters())
        rows.append(Layer("intermediate", [classes], parameters, head.fc.weight.numel()))
    return rows
