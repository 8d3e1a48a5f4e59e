"""What is chosen once a classifier is trained, and the score of that choice.

Images that the model has not learnt from choose whether to tune, the stage to keep, the blend of
its two heads, its temperature and its thresholds. Scoring the choice on those same images would
flatter it. So the score is cross-fitted: each fold of the images is scored by what the other folds
choose.

Shapes:
    head logits  (N, heads, classes): the last layer's, then any intermediate head's
    logits       (N, classes)
A blend is the intermediate head's weight, from 0 to 1. The last layer has the rest.
"""

import math
import statistics
from dataclasses import dataclass

import numpy as np
import torch

from resnetkit.config.card import Card
from resnetkit.data import splitting
from resnetkit.models.network import Network
from resnetkit.tasks.classification import recall_targets
from resnetkit.tasks.classification.context import (
    Candidate,
    ClassifierContext,
    HeadLogits,
    TrainedStages,
)
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.recall_targets import Evidence
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.criteria import Criterion
from resnetkit.tasks.evaluation import CROSS_FITTING_FOLDS
from resnetkit.tasks.splits import fixed_sample

EVEN_BLEND = 0.5
BLENDS = np.linspace(0.05, 0.95, 10)
BLEND_SCALES = np.geomspace(0.25, 4, 9)  # inverse temperatures, since a blend is not calibrated
MAX_BLEND_LOGITS = 500_000  # that a blend is fitted to

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.05, 20
MAX_TEMPERATURE_LOGITS = 1_000_000  # that a temperature is fitted to
ENOUGH_TO_CALIBRATE = 100  # validation images. With fewer, training images help, out of fold.
MAX_CALIBRATION_SAMPLE = 300  # of those. More would drown out the validation images.


@dataclass(frozen=True)
class Selection:
    candidate: Candidate
    blend: float
    card: Card  # calibrated
    evidence: Evidence  # that it was calibrated on
    stage_scores: dict[str, float]  # on the images that chose

    @property
    def logits(self) -> np.ndarray:
        """The blended logits of all the unseen images."""
        return blend_heads(self.candidate.unseen.logits, self.blend)


def select(
    trained: TrainedStages, context: ClassifierContext, mask: np.ndarray | None = None
) -> Selection:
    """Make every choice by the unseen images, or by those of them that are in `mask`."""
    if mask is None:
        mask = np.ones(len(trained.unseen_images), bool)
    images = trained.unseen_images.where(mask)
    blends, scores = {}, {}
    for candidate in trained.candidates:
        stage, head_logits = candidate.stage, candidate.unseen.logits[mask]
        blends[stage] = fit_blend(context.criterion, head_logits, images.labels)
        if len(images):
            logits = blend_heads(head_logits, blends[stage])
            scores[stage] = context.scheme.score_logits(candidate.model.card, images, logits)

    best, *later = [candidate for candidate in trained.candidates if not candidate.is_degraded]
    had_trial = later and context.recipe.head.error_to_tune
    if had_trial and not is_worth_tuning(trial_error(best, context, mask), context):
        later = []  # these images would not have had the network tuned
    # A student is tuned on many photos and judged on a few, so it must lose by more than chance.
    margin = 1 / math.sqrt(len(images)) if context.soft_labels and len(images) else 0
    for candidate in later:  # a tie goes to the later stage, as does a run with no scores
        if scores.get(candidate.stage, 0) + margin >= scores.get(best.stage, 0):
            best = candidate

    samples = best.evidence(mask)
    blend = blends[best.stage]
    evidence = Evidence.joined(
        [sample.split for sample in samples],
        [blend_heads(sample.logits, blend) for sample in samples],
    )
    card = calibrate(context.scheme, best.model.card, evidence.logits, evidence.labels)
    card = recall_targets.fit(context.scheme, card, evidence)
    return Selection(best, blend, card, evidence, scores)


def changes_answers(trained: TrainedStages) -> bool:
    """Return whether a selection can change an image's labels. A temperature alone cannot."""
    model = trained.candidates[0].model
    has_thresholds = bool(model.card.thresholds or model.card.recall_targets)
    return len(trained.candidates) > 1 or len(model.network.heads) > 1 or has_thresholds


def cross_fit(trained: TrainedStages, context: ClassifierContext) -> tuple[np.ndarray, np.ndarray]:
    """Return each unseen image's row and thresholds, by the selection that other folds make."""
    scheme, images = context.scheme, trained.unseen_images
    folds = splitting.folds(images, CROSS_FITTING_FOLDS, context.recipe.seed)
    rows, thresholds = {}, {}  # by the image's position
    for fold in np.unique(folds):
        members = np.flatnonzero(folds == fold)
        selection = select(trained, context, folds != fold)
        fold_rows = scheme.rows(selection.card, selection.logits[members], images.labels[members])
        for image, row in zip(members.tolist(), fold_rows, strict=True):
            rows[image] = row
            thresholds[image] = selection.card.thresholds or ()
    in_order = range(len(images))
    return np.array([rows[i] for i in in_order]), np.array([thresholds[i] for i in in_order])


# Whether to tune


def trial_error(
    frozen: Candidate, context: ClassifierContext, mask: np.ndarray | None = None
) -> float | None:
    """Return the error that decides whether to tune, or None if there is no image to show it.

    It is on the unseen images, or those of them in `mask`, and on any calibration sample.
    """
    scores, sizes = [], []
    for sample in frozen.evidence(mask):
        if len(sample.split):
            logits = blend_heads(sample.logits, EVEN_BLEND)
            scores.append(context.scheme.score_logits(frozen.model.card, sample.split, logits))
            sizes.append(len(sample.split))
    return 1 - statistics.fmean(scores, sizes) if scores else None


def is_worth_tuning(error: float | None, context: ClassifierContext) -> bool:
    """Return whether a `trial_error` calls for tuning. An unknown one does."""
    return error is None or error >= context.recipe.head.error_to_tune


# Blending the two heads


def fit_blend(criterion: Criterion, head_logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean of `BLENDS`, each weighted by its likelihood.

    So few images leave it near a half, where the best single blend would be an accident.
    """
    images, heads, classes = head_logits.shape
    if heads == 1 or images == 0:
        return EVEN_BLEND
    stride = math.ceil(images * classes / MAX_BLEND_LOGITS)
    targets = torch.from_numpy(labels[::stride])
    losses = []  # (blends, scales)
    for blend in BLENDS.tolist():
        logits = torch.from_numpy(blend_heads(head_logits[::stride], blend))
        losses.append([criterion.loss(logits * scale, targets, 0).sum() for scale in BLEND_SCALES])
    log_likelihoods = (-torch.tensor(losses).nan_to_num()).logsumexp(1)
    return float(log_likelihoods.softmax(0).numpy() @ BLENDS)


def blend_heads(head_logits: np.ndarray, blend: float) -> np.ndarray:
    """Return the blended logits. A model with one head keeps that head's."""
    if head_logits.shape[1] == 1:
        return head_logits[:, 0]
    return (1 - blend) * head_logits[:, 0] + blend * head_logits[:, 1]


@torch.no_grad()
def apply_blend(network: Network, blend: float) -> None:
    """Scale the two heads in place, so that the sum of their logits is the blend."""
    if not network.intermediate:
        return
    for parameter in network.head.fc.parameters():
        parameter.mul_(1 - blend)
    for parameter in network.intermediate.fc.parameters():
        parameter.mul_(blend)


# Calibration


def calibrate(scheme: LabelScheme, card: Card, logits: np.ndarray, labels: np.ndarray) -> Card:
    """Return `card` with a temperature and thresholds that are fitted to unseen images."""
    if not len(labels):
        return card
    stride = math.ceil(logits.size / MAX_TEMPERATURE_LOGITS)
    temperature = _fit_temperature(CRITERIA[scheme.task], logits[::stride], labels[::stride])
    card = card.changed(temperature=temperature)
    return card.changed(thresholds=scheme.fit_thresholds(scheme.scores(card, logits), labels))


def calibration_sample(out_of_fold: HeadLogits, scarce_classes: np.ndarray) -> HeadLogits | None:
    """Return some training images to calibrate on beside few validation images, if any will do.

    It has more images of the mask `scarce_classes`. A class that lies in one fold is left out,
    since the heads that scored it never saw it.
    """
    out_of_fold = out_of_fold.scorable()
    split, classes = out_of_fold.split, out_of_fold.logits.shape[2]
    is_in_one_fold = splitting.groups_with_each_class(split, classes) < 2
    has_unseen_class = splitting.has_any_class(split, is_in_one_fold)
    mask = fixed_sample(split, MAX_CALIBRATION_SAMPLE)
    for label in np.flatnonzero(scarce_classes).tolist():
        examples = split.has_class(label)
        mask[examples] |= fixed_sample(split.where(examples), MAX_CALIBRATION_SAMPLE)
    mask &= ~has_unseen_class
    return out_of_fold.where(mask) if mask.any() else None


def _fit_temperature(criterion: Criterion, logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature with the least loss, by ternary search.

    As in Platt's method, labels count as slightly uncertain. Otherwise a split with no mistakes
    would drive every score to 1.
    """
    smoothing = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        scaled = torch.from_numpy(logits) / math.exp(log_temperature)
        return float(criterion.loss(scaled, torch.from_numpy(labels), smoothing).mean())

    low, high = math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)
    while high - low > 1e-3:
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        if loss(left) < loss(right):
            high = right
        else:
            low = left
    return math.exp((low + high) / 2)
