"""The half of `semantic` that needs torch."""

from typing import Any

import torch

from resnetkit.config.card import Card
from resnetkit.core.progress import Reporter
from resnetkit.models import cost
from resnetkit.models.segmenter import Segmenter
from resnetkit.results import Layer
from resnetkit.runtime import Runtime
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.protocol import Task, TorchSide
from resnetkit.tasks.semantic.evaluator import PixelEvaluator
from resnetkit.tasks.semantic.inference import SegmenterExport, TorchSegmenter
from resnetkit.tasks.semantic.predictor import PixelPredictor
from resnetkit.tasks.semantic.trainer import PixelTrainer
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.weights.file import Model


class PixelTorchSide(TorchSide):
    def __init__(self, task: Task) -> None:
        self.task = task

    def network(self, card: Card) -> Segmenter:
        return Segmenter(card)

    def trainer(self, setup: TrainingSetup) -> PixelTrainer:
        return PixelTrainer(self.task, setup)

    def predictor(self, model: TorchModel, tiles: int | str) -> PixelPredictor:
        return TorchSegmenter(model, tiles)

    def evaluator(self, predictor: PixelPredictor) -> PixelEvaluator:
        return PixelEvaluator(predictor)

    @torch.no_grad()
    def cost(self, card: Card) -> list[Layer]:
        network = cost.with_zero_weights(lambda: Segmenter(card))
        size = card.preprocessing.size
        images = torch.zeros(1, 3, size, size)
        maps = network.body(images)
        return [
            cost.row("encoder", [network.body], lambda: network.body(images)[-1]),
            cost.row("decoder", [network.decoder], lambda: network.decoder(images, maps)),
        ]

    def exportable(
        self, model: Model[Any], runtime: Runtime, reporter: Reporter
    ) -> SegmenterExport:
        return SegmenterExport(model)
