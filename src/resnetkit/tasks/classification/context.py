"""What the phases of a classifier's run are given, and what they hand on."""

from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.tasks.classification.label_errors import LabelErrors
from resnetkit.tasks.classification.losses import CRITERIA, Criterion
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.scheme import LabelScheme
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.classification.teacher import Teacher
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
        return self.scheme.image_weights(
            split, len(self.splits.classes), self.job.recipe.loss.balance
        )


@dataclass(frozen=True)
class HeadLogits:
    split: Split
    logits: np.ndarray  # (images, heads, classes)

    def where(self, keep: np.ndarray) -> "HeadLogits":
        return HeadLogits(self.split.where(keep), self.logits[keep])

    def scorable(self) -> "HeadLogits":
        return self.where(~self.split.among(self.split.unscored))

    def of(self, images: Split) -> np.ndarray:
        """Return the logits of `images`, which an earlier phase could read."""
        if lost := images.where(~images.among(self.split.names)).names:
            raise ResnetkitError(
                f"{lost[0]} can no longer be read. Put it back, and start a new run."
            )
        return self.logits[self.split.among(images.names)]


@dataclass(frozen=True)
class Candidate:
    """A model that the run could keep. Its heads are not yet blended, nor its card calibrated."""

    stage: str
    model: Model
    logits: np.ndarray  # (images, heads, classes), of the run's unseen images
    out_of_fold: HeadLogits | None = (
        None  # of training images, which help to calibrate if the unseen ones are few
    )
    is_wrecked: bool = False


@dataclass(frozen=True)
class Trained:
    candidates: list[Candidate]  # in the order of their stages
    unseen: Split  # the validation images, or with `--folds` those scored out of fold. There may be none.
    images_per_second: float
    label_errors: LabelErrors | None = None
