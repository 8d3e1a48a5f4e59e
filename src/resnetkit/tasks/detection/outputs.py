"""The files that `predict` writes for a model of boxes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import GrowingFile
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data import classes as class_names
from resnetkit.data.decode import decode
from resnetkit.data.video import is_video
from resnetkit.results import Prediction
from resnetkit.tasks.detection import drawing
from resnetkit.tasks.detection.predictor import Detections
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer
from resnetkit.tasks.predictor import Predicted


class ObjectTable(PredictionTable):
    extra_columns = ("x1", "y1", "x2", "y2")

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        yield from ((one.label, one.score, one.box) for one in prediction.objects or ())
        if not prediction.objects:
            yield None, None, [None] * len(self.extra_columns)


class Drawings(Writer):
    def add(
        self, index: int, predicted: Predicted[Picture, Detections], prediction: Prediction
    ) -> Prediction:
        # Of a file, the network may have seen a shrunken copy.
        original = (
            decode(self.job.files[index]) if prediction.frame is None else predicted.prepared.image
        )
        picture = drawing.drawn(original, prediction.objects or [], self.job.predictor.card.classes)
        return replace(
            prediction, drawing=self.save_picture(picture, index, "jpeg", prediction.frame)
        )


class CocoResults(Writer):
    """COCO's list of results. Average precision needs the low scores too, so by default it holds every object."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        if any(is_video(file.name) for file in job.files):
            raise ResnetkitError(
                "--coco has no ids for a video's frames. Give --dataset FOLDER --format coco."
            )
        self.image_ids, self.category_ids = _image_ids(job), _category_ids(job)
        self.file, self.separator = GrowingFile(target, b"[", b"]"), ""
        if job.min_score is None:
            job.reporter.note(
                f"{target} also gets the objects with low scores, which average precision needs."
            )

    def add(
        self, index: int, predicted: Predicted[Picture, Detections], prediction: Prediction
    ) -> Prediction:
        everything = self.job.predictor.answer(
            None, predicted.output, self.job.top, self.job.min_score or 0
        )
        rows = [
            {
                "image_id": self.image_ids[index],
                "category_id": self.category_ids[one.label],
                "bbox": as_coco(one.box),
                "score": one.score,
            }
            | ({"segmentation": one.mask} if one.mask else {})
            for one in everything.objects or ()
            if one.label in self.category_ids
        ]
        if rows:
            self.file.append((self.separator + ", ".join(map(json.dumps, rows))).encode())
            self.separator = ", "
        return prediction

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if not self.separator:  # no image had an object
            self.file.append(b"")


def as_coco(box: Sequence[float]) -> list[float]:
    """From two corners to a corner, a width and a height."""
    return [box[0], box[1], round(box[2] - box[0], 2), round(box[3] - box[1], 2)]


def _image_ids(job: PredictionJob) -> list[int | str]:
    """A COCO file's own; else the numbers that the files are named by, as in COCO itself; else their paths."""
    listed, reporter = list(zip(job.files, job.image_ids, strict=True)), job.reporter
    ids = [int(file.stem) if own is None and file.stem.isdecimal() else own for file, own in listed]
    if len(set(known := [own for own in ids if own is not None])) == len(ids):
        if any(own is None for _, own in listed):
            reporter.note(
                "Each image's id is the number in its name. Give a COCO file as PATH to use its ids."
            )
        return known
    reporter.note(
        "Each image's id is its path, or an absolute path's end. Give one COCO file as PATH to use its ids."
    )
    paths = [str(file) for file in job.files]
    return list(map(ShortPaths(paths).path, paths))


def _category_ids(job: PredictionJob) -> dict[str, int]:
    """Those that a COCO file has listed, by name; else those of the file that the model was trained on."""
    card, listed, reporter = job.predictor.card, job.category_ids, job.reporter
    if listed:
        positions, ids = class_names.match(card.classes, list(listed)), list(listed.values())
        if absent := [name for name, at in zip(card.classes, positions, strict=True) if at < 0]:
            reporter.note(
                f"The COCO file has no category {listing(absent)}, so the results leave those out."
            )
        return {name: ids[at] for name, at in zip(card.classes, positions, strict=True) if at >= 0}
    if card.detection and card.detection.category_ids:
        return dict(zip(card.classes, card.detection.category_ids, strict=True))
    reporter.note(
        "The model was not trained on a COCO file, so category ids count its classes from 1."
    )
    return {name: number for number, name in enumerate(card.classes, 1)}
