"""What the phases of a classifier's run are given, and what they hand on."""

from dataclasses import dataclass, field

import numpy as np

from resnetkit.config.card import Card, Preprocessing
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification.label_errors import LabelErrors
from resnetkit.tasks.classification.losses import CRITERIA, Criterion
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.scheme import LabelScheme
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.splits import Splits
from resnetkit.training.job import Job
from resnetkit.weights.file import Model

HEAD_PHASE, NETWORK_PHASE = "head", "network"


@dataclass(frozen=True)
class Context:
    scheme: LabelScheme
    splits: Splits
    job: Job[ClassifierRecipe]
    teacher: Teacher | None

    @property
    def criterion(self) -> Criterion:
        return CRITERIA[self.scheme.task]

    def new_card(self, architecture: str, preprocessing: Preprocessing, origin: str) -> Card:
        return Card(
            architecture=architecture,
            classes=self.splits.classes,
            preprocessing=preprocessing,
            task=self.scheme.task,
            thresholds=self.scheme.default_thresholds(len(self.splits.classes)),
            origin=origin,
        )

    def classifier(self, model: Model) -> Classifier:
        """For a copy of the weights as they are now."""
        return Classifier(self.scheme, [TorchModel(model, self.job.runtime)])

    def image_weights(self, split: Split) -> np.ndarray:
        return self.scheme.image_weights(split, len(self.splits.classes), self.job.recipe.loss.balance)


@dataclass(frozen=True)
class Trained:
    model: Model
    images_per_second: float
    validation_logits: PerImage[np.ndarray] | None = None  # if they are known already
    stages: dict[str, float] = field(default_factory=dict)
    stage: str = NETWORK_PHASE
    label_errors: LabelErrors | None = None
    out_of_fold: PerImage[np.ndarray] | None = None  # with `--folds`, the training images' results
