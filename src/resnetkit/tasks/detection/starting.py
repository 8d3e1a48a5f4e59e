"""The model that a run starts from: its card, and the weights that it inherits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from resnetkit.config.card import Card, Detection
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.detr import Detr, ProbedDetr
from resnetkit.models.detection.heads import BoxPredictor, MaskHead
from resnetkit.models.detection.localizer import ClassRpn
from resnetkit.runtime import seeded
from resnetkit.tasks import backbones
from resnetkit.tasks.detection.losses import QualityLoss
from resnetkit.tasks.detection.recipes import BoxRecipe
from resnetkit.tasks.detection.resizing import seen_side
from resnetkit.tasks.splits import Splits
from resnetkit.weights.file import Model

MAX_CROP_SIDE = 224
DETR_MASK_CHANNELS = 64
BACKGROUND = {-1: -1}  # the last score, without which the others would mean something else


def initial_card(
    task: str,
    recipe: BoxRecipe,
    splits: Splits,
    category_ids: Mapping[str, int] | None,
    start: Model[Any] | None,
) -> Card:
    """Return the card of the model to train. `category_ids` are a COCO file's, by class."""
    settings = dict(recipe.detector)
    if recipe.detector.design == "detr":
        assert start and start.card.detection
        settings |= start.card.detection.model_dump(include={"transformer", "crop_architecture"})
    detection = Detection(**settings)
    if category_ids:
        detection = detection.changed(category_ids=[category_ids[name] for name in splits.classes])
    if detection.design != "per-class" and not detection.tile:
        detection = detection.changed(image_sides=_image_sides(splits.train, recipe))
    card = backbones.initial_card(task, recipe, splits.classes, start)
    return card.changed(detection=detection)


def _image_sides(train: Split, recipe: BoxRecipe) -> tuple[float, float]:
    """Return the sides of a typical and a large training image, by which `tiling` judges others."""
    sides = [
        seen_side(train.objects[name].size, recipe.data.size, recipe.detector.long_side)
        for name in train.names
    ]
    return round(float(np.median(sides)), 1), round(float(np.quantile(sides, 0.95)), 1)


def initial_network(
    build: Callable[[Card], nn.Module], card: Card, recipe: BoxRecipe, start: Model[Any] | None
) -> nn.Module:
    """Return the card's network, with the weights of `start` wherever they fit."""
    with seeded(recipe.seed):
        network = build(card)
    if isinstance(network, Detector) and recipe.training.box_loss == "quality":
        nn.init.constant_(network.rpn.cls_logits.bias, QualityLoss.INITIAL_RPN_LOGIT)
    if start:
        _inherit(network, card, start)
    if recipe.optimizer.kind == "sgd" and recipe.freezing.norms:
        for backbone in backbones.within(network):
            backbone.rescale()
    return network


def with_crop_network(detr: Model[Detr], classifier: Model) -> Model[ProbedDetr]:
    """Return a published DETR with untrained probes, and the classifier's backbone for crops."""
    if classifier.card.spec.unit in ("vgg", "pooled"):
        raise ResnetkitError(f"crop_model is a ResNet, and not {classifier.card.architecture}.")
    assert detr.card.detection
    detection = detr.card.detection.changed(
        crop_architecture=classifier.card.architecture,
        channels=DETR_MASK_CHANNELS,
        region_size=min(MAX_CROP_SIDE, classifier.card.preprocessing.size),
    )
    card = detr.card.changed(detection=detection, trained_on=classifier.card.trained_on)
    with seeded(0):
        network = ProbedDetr(card, masks=False)
    backbones.copy_matching(detr.network, network)
    backbones.copy_matching(classifier.network, network.crops.body)

    crop_std = torch.tensor(classifier.card.preprocessing.std)
    crop_mean = torch.tensor(backbones.mean_colour(classifier))
    mean_gap = torch.tensor(card.preprocessing.mean) - crop_mean
    network.crops.scale[:, 0, 0] = torch.tensor(card.preprocessing.std) / crop_std
    network.crops.shift[:, 0, 0] = mean_gap / crop_std
    return Model(card, network.eval())


def _inherit(network: nn.Module, card: Card, start: Model[Any]) -> None:
    """Copy the starting model's backbone, and each other layer that has the same name and shape.

    Layers with an output for each class are copied only if the classes are the same. Otherwise a
    detector keeps its outputs for the classes that it knows by name.
    """
    source = start.network
    for backbone in backbones.within(network):
        backbones.copy_backbone(source, backbone)

    same_classes = start.card.classes == card.classes
    skipped = () if same_classes else _per_class_parts(network)
    backbones.copy_matching(source, network, skipped)
    if isinstance(network, Detector) and isinstance(source, Detector):
        if same_classes and not source.settings.unused_scores:
            _widen_for_context(source.siblings, network.siblings)
        else:
            _copy_known_classes(source, network, backbones.known_labels(card, start.card))
    elif isinstance(network, ProbedDetr) and isinstance(source, ProbedDetr):
        labels = backbones.known_labels(card, start.card)
        if labels:
            backbones.copy_outputs(source.class_probe, network.class_probe, labels | BACKGROUND)


def _per_class_parts(network: nn.Module) -> tuple[str, ...]:
    """Return the key prefixes of the parts that have an output for each class."""
    prefixes = []
    for name, part in network.named_modules():
        if isinstance(part, BoxPredictor | ClassRpn):
            prefixes.append(f"{name}.")
        elif isinstance(part, ProbedDetr):
            prefixes.append("class_probe.")
        elif isinstance(part, MaskHead) and part.per_class:
            prefixes.append(f"{name}.{len(part) - 1}.")
    return tuple(prefixes)


@torch.no_grad()
def _widen_for_context(source: BoxPredictor, target: BoxPredictor) -> None:
    """If only `target` has global context, copy the other's weights, with zeros for the context."""
    for narrow, wide in ((source.scores, target.scores), (source.deltas, target.deltas)):
        if wide.weight.shape == (narrow.out_features, 2 * narrow.in_features):
            wide.weight.copy_(torch.cat([narrow.weight, torch.zeros_like(narrow.weight)], 1))


def _copy_known_classes(source: Detector, target: Detector, labels: dict[int, int]) -> None:
    """Copy the outputs of the classes that both know. `labels` maps target to source."""
    if not labels:
        return
    old, new = source.siblings, target.siblings
    backbones.copy_outputs(old.scores, new.scores, labels | BACKGROUND)
    backbones.copy_outputs(old.deltas, new.deltas, labels, outputs_per_class=4)
    source_masks, target_masks = source.mask_head, target.mask_head
    if source_masks and target_masks and source_masks.per_class and target_masks.per_class:
        backbones.copy_outputs(source_masks[-1], target_masks[-1], labels)
