"""The half of `classify` and `multilabel` that needs torch."""

from typing import Any

from resnetkit.config.card import Card
from resnetkit.core.progress import Reporter
from resnetkit.models import cost
from resnetkit.models.network import Network
from resnetkit.results import Layer
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.evaluator import ClassifierEvaluator
from resnetkit.tasks.classification.export import ClassifierExport
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.classification.trainer import ClassifierTrainer
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.protocol import TorchSide
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.weights.file import Model


class ClassifierTorchSide(TorchSide):
    def __init__(self, scheme: LabelScheme) -> None:
        self.scheme = scheme

    def network(self, card: Card) -> Network:
        return Network(card.spec, len(card.classes), card.intermediate_head)

    def cost(self, card: Card) -> list[Layer]:
        if card.has_own_network:
            return []
        return cost.measure(
            card.spec, len(card.classes), card.preprocessing.size, card.intermediate_head
        )

    def trainer(self, setup: TrainingSetup) -> ClassifierTrainer:
        return ClassifierTrainer(self.scheme, setup)

    def engine(self, member: TorchModel) -> Engine:
        """Return what runs a model's PyTorch weights."""
        return Engine(member.model, member.runtime)

    def evaluator(self, predictor: Classifier) -> ClassifierEvaluator:
        return ClassifierEvaluator(predictor)

    def exportable(
        self, model: Model[Any], runtime: Runtime, reporter: Reporter
    ) -> ClassifierExport:
        return ClassifierExport(self.scheme, model, runtime, reporter)
