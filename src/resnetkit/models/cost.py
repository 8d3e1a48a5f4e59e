"""Parameters and multiply-adds, counted on the real module."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from resnetkit.models.network import outline
from resnetkit.results import Layer
from resnetkit.specs import Architecture


def measure(spec: Architecture, classes: int, size: int) -> list[Layer]:
    """One row each for the stem, the stages and the head. Runs on shapes alone, so depth costs no memory."""
    network = outline(spec, classes).eval()
    x = torch.empty(1, 3, size, size, device="meta")
    rows = []
    for name, part in [("conv1", network.stem), *network.stages.named_children(), ("fc", network.head)]:
        with FlopCounterMode(display=False) as counter:
            x = network.head.fc(network.head.pool(x)) if part is network.head else part(x)
        parameters = sum(parameter.numel() for parameter in part.parameters())
        rows.append(Layer(name, list(x.shape[1:]), parameters, counter.get_total_flops() // 2))
    return rows
