"""The parameters and multiply-adds of a network for boxes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from resnetkit.config.card import Card
from resnetkit.models.detection.detector import Detector, corner_of, in_first
from resnetkit.models.detection.localizer import Localizer
from resnetkit.models.network import shapes_only
from resnetkit.results import Layer


@torch.no_grad()
def measure(card: Card, build: Callable[[Card], nn.Module]) -> list[Layer]:
    """A row for each part, on a square image. Layers that run on regions count once for each proposal."""
    assert card.detection
    with shapes_only():
        network = build(card).eval()
    for tensor in (
        network.to_empty(device="cpu").state_dict().values()
    ):  # the values do not change the cost
        tensor.zero_()
    inputs, count, rows = (
        torch.zeros(1, 3, *[card.preprocessing.size] * 2),
        card.detection.proposals,
        [],
    )

    def row(
        name: str, parts: list[nn.Module | None], run: Callable[[], Tensor], times: int = 1
    ) -> None:
        with FlopCounterMode(display=False) as counter:
            shape = list(run().shape[1:])
        parameters = sum(
            parameter.numel() for part in parts if part for parameter in part.parameters()
        )
        rows.append(
            Layer(
                name,
                [times, *shape] if times > 1 else shape,
                parameters,
                times * counter.get_total_flops() // 2,
            )
        )

    if isinstance(network, Localizer):
        crop = torch.zeros(1, 3, *[card.detection.region_size] * 2)
        row("rpn", [network.rpn], lambda: network.rpn(inputs)[3])
        row("r-cnn", [network.rcnn], lambda: network.rcnn(crop, torch.zeros(1).long())[1], count)
        return rows
    assert isinstance(network, Detector)
    body, maps, region = network.body, network.maps(inputs), torch.tensor([[0.0, 0, 8, 8]])
    row("shared", [body.prefix(body.shared), network.pyramid], lambda: network.maps(inputs)[0])
    row("rpn", [network.rpn], lambda: network.objectness(maps)[2])
    own: list[nn.Module | None] = [body.stages[body.shared :], network.hidden, network.siblings]
    corners = corner_of(inputs)[None]
    row(
        "regions",
        own,
        lambda: network.siblings(network.region_features(maps, region, in_first(region), corners))[
            1
        ],
        count,
    )
    if network.mask_head:
        row(
            "mask",
            [network.mask_head],
            lambda: network.masks(maps, region, in_first(region), torch.zeros(1).long()),
        )
    return rows
