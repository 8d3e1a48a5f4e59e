"""Starting a network for boxes from a classifier, or from another of its kind."""

from typing import Any

import torch
from torch import nn

from resnetkit.config.card import Card
from resnetkit.data import classes as class_names
from resnetkit.models.detection.backbone import Backbone
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.heads import BoxPredictor
from resnetkit.models.detection.localizer import ClassRpn
from resnetkit.weights.file import Model


def inherit(network: nn.Module, card: Card, start: Model[Any]) -> None:
    """Copy the starting model's backbone, and each of its other layers that has the right name and shape.

    Layers with an output for each class are copied only if the classes are the same. Otherwise a detector keeps
    its outputs for the classes that it knows by name.
    """

    def take(target: nn.Module, source: nn.Module, barred: tuple[str, ...] = ()) -> None:
        own = target.state_dict()
        fitting = {
            key: value
            for key, value in source.state_dict().items()
            if key in own and own[key].shape == value.shape
        }
        target.load_state_dict(
            {key: value for key, value in fitting.items() if not key.startswith(barred)},
            strict=False,
        )

    source = next(
        (part for part in start.network.modules() if isinstance(part, Backbone)), start.network
    )
    by_class: list[str] = []
    for name, part in network.named_modules():
        if isinstance(part, Backbone):
            take(part, source)
        elif isinstance(part, BoxPredictor | ClassRpn) and start.card.classes != card.classes:
            by_class.append(f"{name}.")
    if (
        isinstance(network, Detector)
        and by_class
        and network.mask_head
        and network.settings.class_masks
    ):
        by_class.append(f"mask_head.{len(network.mask_head) - 1}.")
    take(network, start.network, tuple(by_class))
    if not (isinstance(network, Detector) and isinstance(start.network, Detector)):
        return
    if by_class or start.network.settings.unused_scores:
        _keep_known_classes(
            network, start.network, class_names.match(card.classes, start.card.classes)
        )
    else:
        network.siblings.add_context_to(start.network.siblings)


@torch.no_grad()
def _keep_known_classes(network: Detector, source: Detector, positions: list[int]) -> None:
    """`positions` gives each class's place among the source's, or -1. Their scores need the background's with them."""
    new = [at for at, position in enumerate(positions) if position >= 0]
    old = [positions[at] for at in new]

    def copy(
        target: nn.Module, layer: nn.Module, rows: list[int], source_rows: list[int], group: int = 1
    ) -> None:
        """A class has `group` outputs in a row."""
        pairs = list(zip(target.parameters(), layer.parameters(), strict=True))
        if new and all(own.shape[1:] == other.shape[1:] for own, other in pairs):
            for own, other in pairs:
                own.unflatten(0, (-1, group))[rows] = other.unflatten(0, (-1, group))[source_rows]

    copy(network.siblings.scores, source.siblings.scores, [*new, -1], [*old, -1])
    copy(network.siblings.deltas, source.siblings.deltas, new, old, group=4)
    if (
        network.mask_head
        and source.mask_head
        and network.settings.class_masks
        and source.settings.class_masks
    ):
        copy(network.mask_head[-1], source.mask_head[-1], new, old)
