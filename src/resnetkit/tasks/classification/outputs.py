"""The files that `predict` writes for a classifier."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import GrowingFile, writing
from resnetkit.results import Prediction
from resnetkit.tasks.classification import pictures
from resnetkit.tasks.classification.predictor import Classified, Classifier, Prepared
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer, score_cell
from resnetkit.tasks.predictor import Predicted

MAP_SIDE = 320


class LabelTable(PredictionTable):
    """With `--top K` the K best classes have columns of their own, so that an image keeps its one row."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        self.ranks = (
            min(job.top, len(job.predictor.card.classes)) if job.ranked and job.top > 1 else 0
        )
        ranked = (f"{name}_{rank + 1}" for rank in range(self.ranks) for name in ("label", "score"))
        self.marks_unfamiliar = job.predictor.card.unfamiliar_above is not None
        self.extra_columns = ("activation_map", *ranked, *["unfamiliar"] * self.marks_unfamiliar)
        super().__init__(target, job)

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        labels: list[tuple[str | None, float | None]] = [
            (one.label, one.score) for one in prediction.labels or ()
        ] or [(prediction.label, prediction.score)]
        best = [
            cell
            for one in prediction.top[: self.ranks]
            for cell in (one.label, score_cell(one.score))
        ]
        extra = [prediction.activation_map, *(best or [None] * 2 * self.ranks)]
        if self.marks_unfamiliar:
            extra.append(
                None if prediction.unfamiliar is None else str(prediction.unfamiliar).lower()
            )
        yield from ((label, score, extra) for label, score in labels)


class Embeddings(Writer):
    """A .npy file with a row for each answer. It can be opened at any time, with the rows so far."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        assert isinstance(job.predictor, Classifier)
        if target.suffix.lower() != ".npy":
            raise ResnetkitError("--embeddings writes a NumPy array. End its name in .npy.")
        if not (size := job.predictor.runners[0].embedding_size):
            raise ResnetkitError(
                "This export is from an earlier release, and gives no embeddings. Export it again."
            )
        self.size, self.rows = size, 0
        self.row: np.ndarray | None = (
            None  # of the image that is being written, if it could be read
        )
        self.file = GrowingFile(target, self._header())

    def add(
        self, index: int, predicted: Predicted[Prepared, Classified], prediction: Prediction
    ) -> Prediction:
        self.row = predicted.output.embedding
        return prediction

    def record(self, prediction: Prediction) -> None:
        self.file.append(
            (np.full(self.size, np.nan) if self.row is None else self.row).astype("<f4").tobytes()
        )
        self.row, self.rows = None, self.rows + 1
        with writing(self.target), self.target.open("r+b") as file:
            file.write(self._header())

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if not predictions:
            self.file.append(b"")

    def _header(self) -> bytes:
        """NumPy pads it, so that its length stays the same as the rows grow."""
        fields = {"descr": "<f4", "fortran_order": False, "shape": (self.rows, self.size)}
        np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
        return buffer.getvalue()


class ActivationMaps(Writer):
    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        assert isinstance(job.predictor, Classifier)
        if job.predictor.engine is None:
            raise ResnetkitError(
                "An export does not show its inner layers. For --maps, give the model that it came from."
            )
        self.engine = job.predictor.engine

    def add(
        self, index: int, predicted: Predicted[Prepared, Classified], prediction: Prediction
    ) -> Prediction:
        pixels = predicted.prepared.centre
        activation = self.engine.activation_map(pixels, int(predicted.output.scores.argmax()))
        heated = pictures.overlay(pictures.resized(pixels, MAP_SIDE), activation)
        return replace(
            prediction, activation_map=self.save_picture(heated, index, "png", prediction.frame)
        )
