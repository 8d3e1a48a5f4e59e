"""Running and scoring localizers, as in appendix C.

The classifier guesses five classes. For each, its RPN proposes boxes, and the R-CNN picks and moves
the best. All boxes here are in the original's pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.models.detection import geometry
from resnetkit.models.detection.localizer import Localizer
from resnetkit.results import Evaluation, Object, Prediction
from resnetkit.tasks.detection.boxes import scale_between, sides
from resnetkit.tasks.detection.evaluator import BoxEvaluator
from resnetkit.tasks.detection.inference import InferenceNetwork, as_scored_boxes, mean_of
from resnetkit.tasks.detection.metrics import VOC_IOU, voc_overlaps
from resnetkit.tasks.detection.predictor import Detections, ObjectPredictor
from resnetkit.tasks.detection.resizing import Picture, scaled_image
from resnetkit.tasks.evaluation import PerImage, as_json
from resnetkit.tasks.predictor import Batch, TorchModel

GUESSES = 5
CROP_MARGIN = 16 / 195  # R-CNN's crops show this fraction of a box's side around it
CROPS_AT_ONCE = 32


@dataclass(frozen=True)
class Localization(Detections):
    """A box for each guess, and for each of the image's true classes if those are given."""

    true_class_boxes: list[Object] = field(default_factory=list)
    true_class_proposals: list[Object] = field(default_factory=list)  # the same by the RPN alone


class CropCutter:
    """Cuts the R-CNN's inputs from a picture, at the size at which the RPN sees it."""

    def __init__(self, picture: Picture, card: Card) -> None:
        assert card.detection
        self.side = card.detection.region_size
        self.image = scaled_image(picture, card)
        self.box_scale = scale_between(picture.size, self.image.size)

    def cut(self, box: np.ndarray) -> np.ndarray:
        """Return uint8 (side, side, 3): the box with a margin, warped to a square."""
        margin = CROP_MARGIN * sides(box)
        extent = (box + np.concatenate([-margin, margin])) * self.box_scale
        crop = self.image.transform(
            (self.side, self.side),
            Image.Transform.EXTENT,
            extent.tolist(),
            Image.Resampling.BILINEAR,
            fillcolor=(GREY,) * 3,
        )
        return np.asarray(crop)


class LocalizerView:
    """One localizer's RPN outputs for one picture, at each scale. Labels are the ensemble's."""

    def __init__(
        self, member: InferenceNetwork[Localizer], picture: Picture, scales: Sequence[float]
    ) -> None:
        self.member = member
        self.rpn = member.network.rpn
        self.cutter = CropCutter(picture, member.card)
        self.inputs_by_scale = [member.scaled_input(picture, scale) for scale in scales]
        self.outputs_by_scale = [self.rpn(scaled.inputs) for scaled in self.inputs_by_scale]

    def class_scores(self) -> Tensor:
        """Return the classifier's probability for each class, averaged over the scales."""
        scores = mean_of([outputs.class_logits.softmax(1)[0] for outputs in self.outputs_by_scale])
        return scores[self.member.columns]

    def propose(self, label: int) -> tuple[Tensor, Tensor]:
        """Return a class's best proposals over all the scales, and their logits."""
        boxes_by_scale = []
        logits_by_scale = []
        for scaled, outputs in zip(self.inputs_by_scale, self.outputs_by_scale, strict=True):
            boxes, logits = self.rpn.propose(outputs, self.member.columns[label], scaled.size)
            boxes_by_scale.append(boxes / scaled.box_scale)
            logits_by_scale.append(logits)
        boxes, logits = torch.cat(boxes_by_scale), torch.cat(logits_by_scale)
        best = logits.argsort(descending=True)[: self.rpn.settings.proposals]
        return boxes[best], logits[best]

    def rescore(self, proposals: Tensor, label: int) -> tuple[Tensor, Tensor]:
        """Return the R-CNN's box and score for each of a class's proposals."""
        logits = []
        deltas = []
        for chunk in proposals.cpu().split(CROPS_AT_ONCE):
            crops = self.member.inputs(np.stack([self.cutter.cut(box) for box in chunk.numpy()]))
            labels = torch.full((len(chunk),), self.member.columns[label], device=proposals.device)
            chunk_logits, chunk_deltas = self.member.network.rcnn(crops, labels)
            logits.append(chunk_logits)
            deltas.append(chunk_deltas)
        boxes = geometry.apply_deltas(proposals, torch.cat(deltas), geometry.REGION_CODER)
        return boxes, torch.cat(logits).sigmoid()


class LocalizerPredictor(ObjectPredictor):
    """One localizer, or an ensemble, in which every R-CNN scores all the RPNs' proposals."""

    def __init__(self, members: Sequence[TorchModel], protocol: str) -> None:
        super().__init__(members, protocol)
        self.runtime = members[0].runtime
        self.min_score = 0
        self.members = [InferenceNetwork[Localizer](member, self.card) for member in members]

    def answer(
        self, path: str | None, output: Detections, top: int, min_score: float | None
    ) -> Prediction:
        return super().answer(path, Detections(output.objects[:top]), top, min_score)

    @torch.no_grad()
    def detect(self, picture: Picture, true_labels: Sequence[int] = ()) -> Localization:
        """Locate the guessed classes, and also `true_labels`, for the scores that assume those."""
        proposed: dict[int, Object] = {}
        rescored: dict[int, Object] = {}
        with self.runtime.applied(), self.runtime.autocast():
            views = [LocalizerView(member, picture, self.scales) for member in self.members]
            scores = mean_of([view.class_scores() for view in views])
            guesses = scores.argsort(descending=True, stable=True)[:GUESSES].tolist()
            for label in dict.fromkeys([*guesses, *true_labels]):
                labels = torch.tensor([label, label])
                both = as_scored_boxes(_best_boxes(views, label), scores[labels], labels)
                proposed[label], rescored[label] = self.as_objects(both, picture.size)
        return Localization(
            objects=[rescored[label] for label in guesses],
            true_class_boxes=[rescored[label] for label in true_labels],
            true_class_proposals=[proposed[label] for label in true_labels],
        )


def _best_boxes(views: Sequence[LocalizerView], label: int) -> Tensor:
    """Return (2, 4): the RPNs' best box for a class, and the R-CNNs'."""
    proposals_by_view, logits = zip(*(view.propose(label) for view in views), strict=True)
    proposals = torch.cat(proposals_by_view)
    boxes, scores = zip(*(view.rescore(proposals, label) for view in views), strict=True)
    by_rpn = proposals[torch.cat(logits).argmax()]
    by_rcnn = mean_of(boxes)[mean_of(scores).argmax()]
    return torch.stack([by_rpn, by_rcnn])


class LocalizerEvaluator(BoxEvaluator):
    """Adds the localization errors of the paper's Table 13 to a detector's figures."""

    predictor: LocalizerPredictor
    codec = as_json(Localization)

    def process(self, split: Split, batch: Batch[Picture]) -> list[Localization]:
        has_class = split.labels[batch.indices, : len(self.predictor.card.classes)]
        return [
            self.predictor.detect(picture, np.flatnonzero(flags).tolist())
            for picture, flags in zip(batch.prepared, has_class, strict=True)
        ]

    def evaluate(self, name: str, per_image: PerImage[Detections]) -> Evaluation:
        """Return the figures. Images with no objects do not count towards the errors."""
        evaluation = super().evaluate(name, per_image)
        if evaluation.map is None:
            raise ResnetkitError(
                f"The split '{name}' has no object to find, so it cannot be scored. Label some."
            )
        classes = self.card.classes

        def is_wrong(answer: Object, truth: Objects) -> bool:
            boxes = truth.boxes[truth.counted & (truth.labels == classes.index(answer.label))]
            return not (voc_overlaps(np.array(answer.box), boxes) > VOC_IOU).any()

        top5_errors = []
        true_class_errors = []
        rpn_errors = []
        localizations = cast(Sequence[Localization], per_image.results)
        for answers, truth in zip(localizations, self.matched(per_image).truths, strict=True):
            if truth.counted.any():
                top5_errors.append(all(is_wrong(guess, truth) for guess in answers.objects))
                true_class_errors += [is_wrong(box, truth) for box in answers.true_class_boxes]
                rpn_errors += [is_wrong(box, truth) for box in answers.true_class_proposals]
        return replace(
            evaluation,
            operating_point=None,
            false_alarms=None,
            misses_per_image=None,
            misses_interval=None,
            false_alarms_per_image=None,
            false_alarms_interval=None,
            any_class_recall=None,
            confusion=[],
            tiled=None,
            top5_error=float(np.mean(top5_errors)),
            true_class_error=float(np.mean(true_class_errors)),
            rpn_error=float(np.mean(rpn_errors)),
        )
