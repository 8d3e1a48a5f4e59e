"""From an image to its objects, in the original's pixels. This imports no torch."""

import abc
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from resnetkit.backends.onnx import Export
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import counted
from resnetkit.data import masks as mask_codes
from resnetkit.results import Object, Prediction
from resnetkit.tasks.detection.found import Found
from resnetkit.tasks.detection.resizing import Picture, Size, whole_pixels
from resnetkit.tasks.detection.tiling import OFF, Tiler
from resnetkit.tasks.predictor import IndexedImages, Member, Predictor

SINGLE_SCALE, MULTI_SCALE = "single-scale", "multi-scale"
SCALES = tuple(
    side / 600 for side in (200, 400, 600, 800, 1000)
)  # appendix B, relative to the training size
MIN_SCORE = 0.5  # for a detector whose card has none
INPUT = "image"  # of an export's graph


@dataclass(frozen=True)
class Detections:
    objects: list[Object]  # best first, down to the lowest score
    # A localizer's box for each of the image's true classes, after its R-CNN and before it.
    rescored: list[Object] = field(default_factory=list)
    proposed: list[Object] = field(default_factory=list)
    tiles: int | None = None  # how many, if the image was not seen whole


class ObjectPredictor(Predictor[Picture, Detections]):
    batch_size = (
        4  # images that are decoded together; each runs alone, so that none affects another's boxes
    )

    def __init__(
        self, members: Sequence[Member], protocol: str = SINGLE_SCALE, refined: bool = False
    ) -> None:
        super().__init__(members)
        self.protocol, self.refined = protocol, refined
        stored = (member.card.detection and member.card.detection.min_score for member in members)
        self.min_score = round(float(np.mean([score or MIN_SCORE for score in stored])), 2)
        self.scales = SCALES if protocol == MULTI_SCALE else (1.0,)
        self.short_side = round(
            max(member.card.preprocessing.size for member in members) * max(self.scales)
        )

    @abc.abstractmethod
    def detect(self, picture: Picture, true_classes: Sequence[int] = ()) -> Detections:
        """Only a localizer uses `true_classes`, for the scores that assume the class is known."""

    def prepare(self, images: IndexedImages, index: int) -> Picture:
        decode = functools.partial(images.image, index)
        return Picture(decode(self.short_side), images.original_size(index), decode)

    def run(self, prepared: Sequence[Picture]) -> list[Detections]:
        return [self.detect(picture) for picture in prepared]

    def answer(
        self, path: str | None, output: Detections, top: int, min_score: float | None
    ) -> Prediction:
        kept = [
            one
            for one in output.objects
            if one.score >= (self.min_score if min_score is None else min_score)
        ]
        label, score = (kept[0].label, kept[0].score) if kept else (None, None)
        counts = dict(Counter(one.label for one in kept).most_common())
        return Prediction(path, label, score, objects=kept, counts=counts, tiles=output.tiles)

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        notes, totals = [], Counter(one.label for own in predictions for one in own.objects or ())
        if min_score is None and self.min_score and any(one.objects == [] for one in predictions):
            notes.append(
                f"Objects that score under {self.min_score} are left out of the answers. --min-score changes that."
            )
        if totals and (images := sum(not one.error for one in predictions)) > 1:
            unit = "images" if any(one.frame is None for one in predictions) else "frames"
            notes.append(f"In all {images:,} {unit}: {as_counts(dict(totals.most_common()))}.")
        return notes

    def objects(
        self,
        size: Size,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        masks: np.ndarray | None = None,
    ) -> list[Object]:
        """`boxes` are in the original's pixels, and each of `masks` spans its box."""
        assert self.card.detection
        paste = (
            mask_codes.pasted_as_torchvision
            if self.card.detection.torchvision_transform
            else mask_codes.pasted
        )
        corners = boxes.astype(np.float64).clip(0, size * 2).round(2).tolist()
        return [
            Object(
                self.card.classes[label],
                score,
                tuple(box),
                None if masks is None else paste(masks[at], box, size),
            )
            for at, (label, score, box) in enumerate(
                zip(labels.tolist(), scores.tolist(), corners, strict=True)
            )
        ]


class DetectorPredictor(ObjectPredictor):
    """It sees each image whole or in tiles."""

    def __init__(
        self,
        members: Sequence[Member],
        tiles: int | str,
        protocol: str = SINGLE_SCALE,
        refined: bool = False,
    ) -> None:
        super().__init__(members, protocol, refined)
        self.tiler = Tiler(self.card, tiles, self.find)

    @abc.abstractmethod
    def find(self, picture: Picture) -> Found:
        """One pass over all of `picture`. The boxes are in its original's pixels, best first."""

    def prepare(self, images: IndexedImages, index: int) -> Picture:
        self.tiler.check((picture := super().prepare(images, index)).size)
        return picture

    def detect(self, picture: Picture, true_classes: Sequence[int] = ()) -> Detections:
        found, tiles = self.tiler(picture, self.min_score)
        return Detections(
            self.objects(picture.size, found.boxes, found.scores, found.labels, found.masks),
            tiles=tiles,
        )

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        notes = super().remarks(predictions, min_score)
        if self.tiler.option == AUTO and (
            tiled := sum((one.tiles or 0) > 1 for one in predictions)
        ):
            notes.append(
                f"So that small objects stay visible, {counted(tiled, 'image')} went through the network in "
                "overlapping tiles. --tiles changes that."
            )
        if self.tiler.option == OFF and (tile := self.tiler.settings.tile):
            notes.append(
                f"This model was trained on crops of {tile} px. With --tiles off, it may miss small objects."
            )
        return notes


def as_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())


def export_outputs(masks: bool) -> list[str]:
    return ["boxes", "scores", "labels", *(["masks"] if masks else [])]


class ExportedDetector(DetectorPredictor):
    def __init__(self, export: Export, masks: bool, tiles: int | str) -> None:
        super().__init__([export], tiles)
        self.export, self.outputs = export, export_outputs(masks)
        if list(export.shapes) != [INPUT, *self.outputs]:
            raise export.misfit()

    def find(self, picture: Picture) -> Found:
        pixels = whole_pixels(picture.image, picture.size, self.card)
        boxes, *rest = self.export.run(pixels, self.outputs)
        factor = np.tile(np.divide(pixels.shape[1::-1], picture.size), 2).astype(np.float32)
        return Found(boxes / factor, *rest)
