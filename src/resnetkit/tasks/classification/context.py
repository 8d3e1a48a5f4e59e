"""What the stages of a classifier's run are given, and what they hand on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from resnetkit.config.card import Card, Preprocessing
from resnetkit.config.own_functions import OwnFunctions
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.tasks import recall
from resnetkit.tasks.classification.diagnostics import LabelErrors
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.recipes import HEAD_PHASE, NETWORK_PHASE, ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.criteria import Criterion
from resnetkit.tasks.evaluation import VALIDATING
from resnetkit.tasks.features import FeatureCache, FeatureExtractor, SplitFeatures, read_logits
from resnetkit.tasks.splits import Splits
from resnetkit.training.job import Job
from resnetkit.weights.file import Model


@dataclass(frozen=True)
class HeadLogits:
    """Each head's logits for some images."""

    split: Split
    logits: np.ndarray  # (images, heads, classes)

    def where(self, keep: np.ndarray) -> "HeadLogits":
        return HeadLogits(self.split.where(keep), self.logits[keep])

    def scorable(self) -> "HeadLogits":
        return self.where(~self.split.among(self.split.unscored))

    def restricted_to(self, images: Split) -> "HeadLogits":
        """Return the logits of `images`, which an earlier stage could read, or refuse."""
        lost = images.where(~images.among(self.split.names)).names
        if lost:
            raise ResnetkitError(
                f"{lost[0]} can no longer be read. Put it back, and start a new run."
            )
        return self.where(self.split.among(images.names))


@dataclass(frozen=True)
class Candidate:
    """A model that the run could keep. Its heads are not yet blended, nor its card calibrated."""

    stage: str
    model: Model
    # Of images that it has not learnt from: the validation images, or with --folds the training
    # images, out of fold. There may be none. All candidates of a run have the same images.
    unseen: HeadLogits
    # Out-of-fold logits of training images, which help to calibrate where unseen ones are few.
    calibration_sample: HeadLogits | None = None
    is_degraded: bool = False  # tuning has made it worse, even on its own training images
    # The last layer's inputs, where the stage has computed them anyway.
    train_features: SplitFeatures | None = None
    validation_features: Tensor | None = None

    def evidence(self, mask: np.ndarray | None) -> list[HeadLogits]:
        """Return the logits of the unseen images that are in any `mask`, and of any sample."""
        samples = [self.unseen if mask is None else self.unseen.where(mask)]
        if self.calibration_sample:
            samples.append(self.calibration_sample)
        return samples


@dataclass(frozen=True)
class TrainedStages:
    candidates: list[Candidate]  # in the order of their stages
    images_per_second: float = 0
    label_errors: LabelErrors | None = None

    @property
    def unseen_images(self) -> Split:
        return self.candidates[0].unseen.split

    @property
    def has_trained_network(self) -> bool:
        return self.candidates[-1].stage == NETWORK_PHASE


@dataclass(frozen=True)
class ClassifierContext:
    """The data, the recipe and the hardware of one classifier's run."""

    scheme: LabelScheme
    splits: Splits
    job: Job[ClassifierRecipe]
    teacher: Teacher | None = None
    own: OwnFunctions = field(default_factory=OwnFunctions)
    # The teacher's scores (classes,) for each unlabelled photo in `splits.train`, by its name.
    soft_labels: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    @property
    def recipe(self) -> ClassifierRecipe:
        return self.job.recipe

    @property
    def class_count(self) -> int:
        return len(self.splits.classes)

    @property
    def criterion(self) -> Criterion:
        return CRITERIA[self.scheme.task]

    def new_card(self, architecture: str, preprocessing: Preprocessing, origin: str) -> Card:
        """Return an uncalibrated card with this run's task and classes."""
        return Card(
            architecture=architecture,
            classes=self.splits.classes,
            preprocessing=preprocessing,
            task=self.scheme.task,
            thresholds=self.scheme.default_thresholds(self.class_count),
            recall_targets=recall.targets(self.recipe.recall, self.splits.classes),
            origin=origin,
        )

    def image_weights(self, split: Split) -> np.ndarray:
        """Return each image's weight in the loss."""
        return self.scheme.image_weights(split, self.class_count, self.recipe.loss.balance)

    def soft_targets(self, split: Split) -> np.ndarray | None:
        """Return the targets (N, classes) to train on, or None if the labels are all there is."""
        if not self.soft_labels:
            return None
        targets = split.as_multilabel(self.class_count).labels.astype(np.float32)
        for index, name in enumerate(split.names):
            targets[index] = self.soft_labels.get(name, targets[index])
        return targets

    def validate(self, stage: str, model: Model) -> Candidate:
        """Return `model`, which `stage` ended with, with its logits for any validation images."""
        job, train = self.job, self.splits.train
        if "val" not in self.splits.held_out:
            no_images = train.where(np.zeros(len(train), bool))
            no_logits = np.zeros((0, len(model.network.heads), self.class_count), np.float32)
            return Candidate(stage, model, HeadLogits(no_images, no_logits))
        outputs = read_logits(
            FeatureExtractor(model, job.runtime),
            self.splits.held_out["val"].uncached(),
            job.reporter,
            "features of val" if stage == HEAD_PHASE else VALIDATING,
            FeatureCache(job.checkpoints, f"validation-{stage}"),
        )
        job.unreadable |= outputs.unreadable
        unseen = HeadLogits(outputs.split, outputs.logits.numpy())
        return Candidate(stage, model, unseen, validation_features=outputs.last)
