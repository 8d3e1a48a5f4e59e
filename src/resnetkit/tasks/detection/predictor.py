"""From an image to its objects, in the original's pixels. This imports no torch.

A detector of any kind needs only a `DetectorPredictor` with a `single_pass`. Tiling, thresholds,
masks and the files that `predict` writes all follow from that.
"""

import abc
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import counted
from resnetkit.data import masks
from resnetkit.data.pictures import Overlay
from resnetkit.results import Object, Prediction
from resnetkit.tasks.detection import drawing
from resnetkit.tasks.detection.boxes import ScoredBoxes, Size, at_both_corners, scale_between
from resnetkit.tasks.detection.resizing import Picture, input_pixels, size_of
from resnetkit.tasks.detection.tiling import Tiler
from resnetkit.tasks.predictor import OFF, IndexedImages, Member, Predictor

SEGMENT = "segment"  # the task whose objects have masks
SINGLE_SCALE = "single-scale"
MULTI_SCALE = "multi-scale"
# The scales at which each protocol sees an image, relative to the training size. Appendix B trains
# at a short side of 600 pixels, and tests at 200 to 1,000.
SCALES = {
    SINGLE_SCALE: (1.0,),
    MULTI_SCALE: (200 / 600, 400 / 600, 1.0, 800 / 600, 1000 / 600),
}
DEFAULT_MIN_SCORE = 0.5  # for a detector whose card has none
EXPORT_INPUT = "image"


@dataclass(frozen=True)
class Detections:
    """All that a model finds in one image."""

    objects: list[Object]  # best first, however low their scores
    tiles: int | None = None  # how many, if the image was not seen whole


class ObjectPredictor(Predictor[Picture, Detections]):
    """What detectors and localizers have in common."""

    # Images are decoded four at a time, but each runs alone, so that none affects another's boxes.
    batch_size = 4

    def __init__(
        self, members: Sequence[Member], protocol: str = SINGLE_SCALE, refined: bool = False
    ) -> None:
        super().__init__(members)
        self.protocol = protocol
        self.refined = refined
        self.scales = SCALES[protocol]
        cards = [member.card for member in members]
        self.min_score = round(float(np.mean([_min_score_of(card) for card in cards])), 2)
        self.short_side = round(max(card.preprocessing.size for card in cards) * max(self.scales))

    @abc.abstractmethod
    def detect(self, picture: Picture) -> Detections:
        """Return the objects in one image."""

    def prepare(self, images: IndexedImages, index: int) -> Picture:
        decode = functools.partial(images.image, index)
        return Picture(decode(self.short_side), images.original_size(index), decode)

    def run(self, prepared: Sequence[Picture]) -> list[Detections]:
        return [self.detect(picture) for picture in prepared]

    def answer(
        self, path: str | None, output: Detections, top: int, min_score: float | None
    ) -> Prediction:
        thresholds = {}
        if min_score is None:
            min_score = self.min_score
            thresholds = {target.label: target.threshold for target in self.card.recall_targets}
        objects = [
            detection
            for detection in output.objects
            if detection.score >= thresholds.get(detection.label, min_score)
        ]
        return Prediction(
            path,
            label=objects[0].label if objects else None,
            score=objects[0].score if objects else None,
            objects=objects,
            counts=dict(Counter(detection.label for detection in objects).most_common()),
            areas=self._areas(objects),
            tiles=output.tiles,
        )

    def overlay(self, picture: Image.Image, output: Detections, answer: Prediction) -> Overlay:
        return drawing.tinted(picture, answer.objects or (), self.card.classes)

    def _areas(self, objects: Sequence[Object]) -> dict[str, int] | None:
        """Return each class's pixels, if the model has masks. An overlap counts once."""
        if self.card.task != SEGMENT:
            return None
        areas = dict.fromkeys(self.card.classes, 0)
        for label in {detection.label for detection in objects}:
            areas[label] = masks.area(*(other.mask for other in objects if other.label == label))
        return areas

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        notes = []
        some_are_empty = any(prediction.objects == [] for prediction in predictions)
        if some_are_empty and min_score is None and self.min_score:
            exception = ", but for the classes of --recall" if self.card.recall_targets else ""
            notes.append(
                f"Objects that score under {self.min_score} are left out of the answers"
                f"{exception}. --min-score changes that."
            )
        totals: Counter[str] = Counter()
        for prediction in predictions:
            totals.update(detection.label for detection in prediction.objects or ())
        readable = sum(not prediction.error for prediction in predictions)
        if totals and readable > 1:
            all_frames = all(prediction.frame is not None for prediction in predictions)
            unit = "frames" if all_frames else "images"
            notes.append(f"In all {readable:,} {unit}: {counts_text(dict(totals.most_common()))}.")
        return notes

    def as_objects(self, detections: ScoredBoxes, size: Size) -> list[Object]:
        """Name the detections' classes, and paste their masks into an original of `size`."""
        assert self.card.detection
        as_torchvision = self.card.detection.torchvision_transform
        paste = masks.pasted_as_torchvision if as_torchvision else masks.pasted
        boxes = detections.boxes.astype(np.float64).clip(0, at_both_corners(size)).round(2)
        objects = []
        for row, box in enumerate(boxes.tolist()):
            label = self.card.classes[detections.labels[row]]
            mask = None if detections.masks is None else paste(detections.masks[row], box, size)
            area = masks.area(mask) if mask else None
            objects.append(Object(label, float(detections.scores[row]), tuple(box), mask, area))
        return objects


class DetectorPredictor(ObjectPredictor):
    """A detector, which sees each image whole or in tiles."""

    def __init__(
        self,
        members: Sequence[Member],
        tiles: int | str,
        protocol: str = SINGLE_SCALE,
        refined: bool = False,
    ) -> None:
        super().__init__(members, protocol, refined)
        self.tiler = Tiler(self.card, tiles, self.single_pass)

    @abc.abstractmethod
    def single_pass(self, picture: Picture) -> ScoredBoxes:
        """Return the network's boxes for all of `picture`, in its original's pixels, best first."""

    def prepare(self, images: IndexedImages, index: int) -> Picture:
        picture = super().prepare(images, index)
        self.tiler.check(picture.size)
        return picture

    def detect(self, picture: Picture) -> Detections:
        detections, tiles = self.tiler.detect(picture, self.min_score)
        return Detections(self.as_objects(detections, picture.size), tiles)

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        notes = super().remarks(predictions, min_score)
        tiled = sum((prediction.tiles or 0) > 1 for prediction in predictions)
        if tiled and self.tiler.option == AUTO:
            notes.append(
                f"So that small objects stay visible, {counted(tiled, 'image')} went through the "
                "network in overlapping tiles. --tiles changes that."
            )
        if self.tiler.settings.tile and self.tiler.option == OFF:
            notes.append(
                f"This model was trained on crops of {self.tiler.settings.tile} px. "
                "With --tiles off, it may miss small objects."
            )
        return notes


class ExportedDetector(DetectorPredictor):
    """A detector in an ONNX file."""

    def __init__(self, export: Export, has_masks: bool, tiles: int | str) -> None:
        super().__init__([export], tiles)
        self.export = export
        self.outputs = export_outputs(has_masks)
        if list(export.shapes) != [EXPORT_INPUT, *self.outputs]:
            raise export.misfit()

    def single_pass(self, picture: Picture) -> ScoredBoxes:
        pixels = input_pixels(picture, self.card)
        boxes, *other_outputs = self.export.run(pixels, self.outputs)
        scale = scale_between(picture.size, size_of(pixels)).astype(np.float32)
        return ScoredBoxes(boxes / scale, *other_outputs)


def export_outputs(has_masks: bool) -> list[str]:
    """Return the names of an export's outputs, which are the fields of `ScoredBoxes`."""
    names = ["boxes", "scores", "labels"]
    return [*names, "masks"] if has_masks else names


def counts_text(counts: Mapping[str, int]) -> str:
    """Return a text such as "3 cat, 1 dog"."""
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())


def _min_score_of(card: Card) -> float:
    assert card.detection
    return card.detection.min_score or DEFAULT_MIN_SCORE
