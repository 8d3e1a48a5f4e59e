"""The half of `detect`, `segment` and `localize` that needs torch."""

import abc
from collections.abc import Sequence
from typing import Any

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.localizer import Localizer
from resnetkit.results import Layer
from resnetkit.runtime import Runtime
from resnetkit.tasks.detection import cost
from resnetkit.tasks.detection.evaluator import BoxEvaluator, LocalizerEvaluator
from resnetkit.tasks.detection.export import DetectorExport
from resnetkit.tasks.detection.inference import Detectors
from resnetkit.tasks.detection.localization import Localizers
from resnetkit.tasks.detection.predictor import ObjectPredictor
from resnetkit.tasks.detection.training import DetectorTrainer, LocalizerTrainer
from resnetkit.tasks.exportable import Exportable
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.protocol import Task, TorchSide
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.weights.file import Model


class BoxTorchSide(TorchSide):
    def __init__(self, task: Task) -> None:
        self.task = task

    def cost(self, card: Card) -> list[Layer]:
        return cost.measure(card, self.network)

    @abc.abstractmethod
    def predictor(
        self, models: Sequence[TorchModel], protocol: str, tiles: int | str, refine: bool
    ) -> ObjectPredictor:
        """Return what runs one model with PyTorch weights, or an ensemble of them."""


class DetectorTorchSide(BoxTorchSide):
    @property
    def masks(self) -> bool:
        return self.task.label_kind is LabelKind.MASKS

    def network(self, card: Card) -> Detector:
        return Detector(card, self.masks)

    def trainer(self, setup: TrainingSetup) -> DetectorTrainer:
        return DetectorTrainer(self.task, setup)

    def predictor(
        self, models: Sequence[TorchModel], protocol: str, tiles: int | str, refine: bool
    ) -> Detectors:
        return Detectors(models, tiles, protocol, refine)

    def evaluator(self, predictor: ObjectPredictor) -> BoxEvaluator:
        return BoxEvaluator(predictor)

    def exportable(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> Exportable:
        return DetectorExport(model, self.masks)


class LocalizerTorchSide(BoxTorchSide):
    def network(self, card: Card) -> Localizer:
        return Localizer(card)

    def trainer(self, setup: TrainingSetup) -> LocalizerTrainer:
        return LocalizerTrainer(self.task, setup)

    def predictor(
        self, models: Sequence[TorchModel], protocol: str, tiles: int | str, refine: bool
    ) -> Localizers:
        return Localizers(models, protocol)

    def evaluator(self, predictor: ObjectPredictor) -> LocalizerEvaluator:
        return LocalizerEvaluator(predictor)

    def exportable(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> Exportable:
        raise ResnetkitError("Localizers do not export. `resnet serve` runs them.")
