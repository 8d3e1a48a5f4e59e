"""The half of `detect`, `segment` and `localize` that needs torch."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import nn

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind
from resnetkit.models.detection import cost
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.detr import Detr, ProbedDetr
from resnetkit.models.detection.localizer import Localizer
from resnetkit.results import Layer
from resnetkit.runtime import Runtime
from resnetkit.tasks.detection.evaluator import BoxEvaluator
from resnetkit.tasks.detection.export import DetectorExport
from resnetkit.tasks.detection.inference import DetrPredictor, RcnnPredictor
from resnetkit.tasks.detection.localization import LocalizerEvaluator, LocalizerPredictor
from resnetkit.tasks.detection.predictor import ObjectPredictor
from resnetkit.tasks.detection.trainer import DetectorTrainer, LocalizerTrainer
from resnetkit.tasks.exportable import Exportable
from resnetkit.tasks.predictor import TestOptions, TorchModel
from resnetkit.tasks.protocol import Task, TorchSide
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.weights.file import Model


class BoxTorchSide(TorchSide):
    """Pairs a task with its kind of network, and what trains, runs and scores that."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def cost(self, card: Card) -> list[Layer]:
        return cost.measure(card, self.network)

    @abc.abstractmethod
    def predictor(self, models: Sequence[TorchModel], options: TestOptions) -> ObjectPredictor:
        """Return what runs one model or an ensemble, with `options` that the task has checked."""


class DetectorTorchSide(BoxTorchSide):
    @property
    def has_masks(self) -> bool:
        return self.task.label_kind is LabelKind.MASKS

    def network(self, card: Card) -> nn.Module:
        if card.detection and card.detection.crop_architecture:
            return ProbedDetr(card, self.has_masks)
        if card.is_detr:
            return Detr(card)
        return Detector(card, self.has_masks)

    def trainer(self, setup: TrainingSetup) -> DetectorTrainer:
        return DetectorTrainer(self.task, setup)

    def predictor(self, models: Sequence[TorchModel], options: TestOptions) -> ObjectPredictor:
        if models[0].card.is_detr:
            return DetrPredictor(models[0], options.tiles)
        return RcnnPredictor(models, options.tiles, options.protocol, options.refine)

    def evaluator(self, predictor: ObjectPredictor) -> BoxEvaluator:
        return BoxEvaluator(predictor)

    def exportable(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> Exportable:
        card = model.card
        if card.spec.unit == "vgg" and card.detection and card.detection.design == "conv4":
            raise ResnetkitError(
                "The paper's detectors on VGG do not export. `resnet serve` runs them."
            )
        return DetectorExport(model, self.has_masks)


class LocalizerTorchSide(BoxTorchSide):
    def network(self, card: Card) -> Localizer:
        return Localizer(card)

    def trainer(self, setup: TrainingSetup) -> LocalizerTrainer:
        return LocalizerTrainer(self.task, setup)

    def predictor(self, models: Sequence[TorchModel], options: TestOptions) -> LocalizerPredictor:
        return LocalizerPredictor(models, options.protocol)

    def evaluator(self, predictor: LocalizerPredictor) -> LocalizerEvaluator:
        return LocalizerEvaluator(predictor)

    def exportable(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> Exportable:
        raise ResnetkitError("Localizers do not export. `resnet serve` runs them.")
