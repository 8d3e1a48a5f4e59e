"""The parameters and multiply-adds of each part of a network for boxes, for `resnet info`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from resnetkit.config.card import Card
from resnetkit.models.cost import row
from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.detr import Detr, ProbedDetr, QueryNetwork
from resnetkit.models.detection.localizer import Localizer
from resnetkit.models.detection.pooling import Regions
from resnetkit.models.network import shapes_only
from resnetkit.results import Layer


@torch.no_grad()
def measure(card: Card, build: Callable[[Card], nn.Module]) -> list[Layer]:
    """Return a row for each part, on a square image. Layers on regions count for each proposal."""
    with shapes_only():
        network = build(card).eval()
    network.to_empty(device="cpu")
    for tensor in network.state_dict().values():
        tensor.zero_()  # the values do not change the cost
    size = card.preprocessing.size
    inputs = torch.zeros(1, 3, size, size)
    if isinstance(network, Localizer):
        return _localizer_rows(network, inputs)
    if isinstance(network, Detr):
        return _detr_rows(network, inputs)
    if isinstance(network, ProbedDetr):
        return _probed_detr_rows(network, inputs)
    assert isinstance(network, Detector)
    return _detector_rows(network, inputs)


def _localizer_rows(network: Localizer, inputs: Tensor) -> list[Layer]:
    settings = network.rpn.settings
    crop = torch.zeros(1, 3, settings.region_size, settings.region_size)
    label = torch.zeros(1, dtype=torch.int64)
    return [
        row("rpn", [network.rpn], lambda: network.rpn(inputs).deltas),
        row("r-cnn", [network.rcnn], lambda: network.rcnn(crop, label)[1], settings.proposals),
    ]


def _query_rows(network: QueryNetwork, inputs: Tensor) -> list[Layer]:
    maps = network.body(inputs)
    size = geometry.input_size(inputs)
    query_parts = [network.transformer, network.box_layers]
    return [
        row("shared", [network.body], lambda: network.body(inputs)[-1]),
        row("queries", query_parts, lambda: network.queries(maps, size).features[None]),
    ]


def _detr_rows(network: Detr, inputs: Tensor) -> list[Layer]:
    features = torch.zeros(1, *network.transformer.queries.shape)
    scores = row("scores", [network.scores], lambda: network.scores(features))
    return [*_query_rows(network, inputs), scores]


def _probed_detr_rows(network: ProbedDetr, inputs: Tensor) -> list[Layer]:
    features = torch.zeros(1, len(network.transformer.queries), network.fit_probe.in_features)
    box = torch.tensor([[0.0, 0, 8, 8]])

    def class_logits() -> Tensor:
        return network.class_probe(network.crops(inputs, box).pooled)

    crop_parts = [network.crops, network.class_probe]
    rows = [
        *_query_rows(network, inputs),
        row("fit", [network.fit_probe], lambda: network.fit_probe(features)),
        row("crops", crop_parts, class_logits, network.settings.proposals),
    ]
    if network.mask_head is not None:
        mask = functools.partial(network.mask_head, network.crops(inputs, box).maps)
        rows.append(row("mask", [network.mask_head], mask))
    return rows


def _detector_rows(network: Detector, inputs: Tensor) -> list[Layer]:
    body = network.body
    maps = network.feature_maps(inputs)
    region = Regions.in_one_image(torch.tensor([[0.0, 0, 8, 8]]))

    def region_deltas() -> Tensor:
        features = network.region_features(maps, region, geometry.input_size(inputs)[None])
        return network.siblings(features)[1]

    shared_parts = [body.prefix(body.shared_stages), network.pyramid]
    region_parts = [body.stages[body.shared_stages :], network.hidden, network.siblings]
    rows = [
        row("shared", shared_parts, lambda: network.feature_maps(inputs)[0]),
        row("rpn", [network.rpn], lambda: network.rpn(maps).deltas),
        row("regions", region_parts, region_deltas, network.settings.proposals),
    ]
    if network.mask_head is not None:
        label = torch.zeros(1, dtype=torch.int64)
        mask = functools.partial(network.mask_logits, maps, region, label)
        rows.append(row("mask", [network.mask_head], mask))
    return rows
