"""Running localizers (appendix C): the classifier picks five classes, and each gets one box."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from resnetkit.data.transforms.preprocess import GREY
from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import corner_of
from resnetkit.models.detection.localizer import Localizer
from resnetkit.results import Prediction
from resnetkit.tasks.detection.networks import InferenceNetwork, as_arrays
from resnetkit.tasks.detection.predictor import Detections, ObjectPredictor
from resnetkit.tasks.detection.resizing import Picture, Size, whole
from resnetkit.tasks.predictor import TorchModel

GUESSES = 5
MARGIN = 16 / 195  # of a box's side. R-CNN's crops show this much around the box.
CROPS_AT_ONCE = 32


def warped(picture: Image.Image, size: Size, box: np.ndarray, side: int) -> np.ndarray:
    """uint8 (side, side, 3): a box of the original, cut from `picture`, which is that original at another size."""
    margin = MARGIN * (box[2:] - box[:2])
    extent = (box + np.r_[-margin, margin]) * np.tile(np.divide(picture.size, size), 2)
    crop = picture.transform(
        (side, side),
        Image.Transform.EXTENT,
        extent.tolist(),
        Image.Resampling.BILINEAR,
        fillcolor=(GREY,) * 3,
    )
    return np.asarray(crop)


class View:
    """One model's RPN outputs for one image. Boxes are in the original's pixels."""

    def __init__(
        self, member: InferenceNetwork[Localizer], picture: Picture, scales: Sequence[float]
    ) -> None:
        self.member, self.size, self.picture = (
            member,
            picture.size,
            whole(picture.image, picture.size, member.card),
        )
        scaled = [member.scaled(picture, scale) for scale in scales]
        self.passes = [
            (member.network.rpn(inputs), corner_of(inputs), factor) for inputs, factor in scaled
        ]
        self.scores = torch.cat([outputs[0].softmax(1) for outputs, _, _ in self.passes]).mean(0)[
            member.columns
        ]

    def propose(self, label: int) -> tuple[Tensor, Tensor]:
        """The best boxes over all the scales, and their logits."""
        rpn, column, found = self.member.network.rpn, self.member.columns[label], []
        for (_, anchors, logits, deltas), corner, factor in self.passes:
            boxes, scores = rpn.proposals(
                anchors, logits[0, :, column], deltas[0, :, column], corner
            )
            found.append((boxes / factor, scores))
        boxes, scores = map(torch.cat, zip(*found, strict=True))
        best = scores.argsort(descending=True)[: rpn.settings.proposals]
        return boxes[best], scores[best]

    def rescore(self, boxes: Tensor, label: int) -> tuple[Tensor, Tensor]:
        member, outputs = self.member, []
        for some in boxes.cpu().split(CROPS_AT_ONCE):
            crops = [
                warped(self.picture, self.size, box, member.network.rpn.settings.region_size)
                for box in some.numpy()
            ]
            labels = torch.full((len(some),), member.columns[label], device=boxes.device)
            outputs.append(member.network.rcnn(member.inputs(np.stack(crops)), labels))
        logits, deltas = map(torch.cat, zip(*outputs, strict=True))
        return geometry.decode_boxes(boxes, deltas, geometry.REGION_CODER), logits.sigmoid()


class Localizers(ObjectPredictor):
    def __init__(self, members: Sequence[TorchModel], protocol: str) -> None:
        super().__init__(members, protocol)
        self.runtime, self.min_score = members[0].runtime, 0
        self.members = [InferenceNetwork[Localizer](member, self.card) for member in members]

    def answer(
        self, path: str | None, output: Detections, top: int, min_score: float | None
    ) -> Prediction:
        return super().answer(path, Detections(output.objects[:top]), top, min_score)

    @torch.no_grad()
    def detect(self, picture: Picture, true_classes: Sequence[int] = ()) -> Detections:
        with self.runtime.applied(), self.runtime.autocast():
            views = [View(member, picture, self.scales) for member in self.members]
            scores = torch.stack([view.scores for view in views]).mean(0)
            guessed = scores.argsort(descending=True, stable=True)[:GUESSES].tolist()
            labels = torch.tensor(list(dict.fromkeys([*guessed, *true_classes])))
            before, after = map(
                torch.stack,
                zip(*(_located(views, label) for label in labels.tolist()), strict=True),
            )
        proposed, rescored = (
            self.objects(picture.size, *as_arrays(boxes, scores[labels], labels))
            for boxes in (before, after)
        )
        true = [at for at, label in enumerate(labels.tolist()) if label in true_classes]
        return Detections(
            rescored[: len(guessed)], [rescored[at] for at in true], [proposed[at] for at in true]
        )


def _located(views: Sequence[View], label: int) -> tuple[Tensor, Tensor]:
    """The RPN's best box, and the R-CNN's."""
    proposals, logits = map(torch.cat, zip(*(view.propose(label) for view in views), strict=True))
    boxes, scores = (
        torch.stack(own).mean(0)
        for own in zip(*(v.rescore(proposals, label) for v in views), strict=True)
    )
    return proposals[logits.argmax()], boxes[scores.argmax()]
