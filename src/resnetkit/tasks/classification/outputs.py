"""The files that `predict` writes for a classifier."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.results import Prediction
from resnetkit.tasks.classification import pictures
from resnetkit.tasks.classification.predictor import Classified, Classifier, Prepared
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer, score_cell
from resnetkit.tasks.predictor import Predicted

MAP_SIDE = 320


class LabelTable(PredictionTable):
    """With `--top K` the K best classes have columns of their own, so that an image keeps its one row."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        self.ranks = min(job.top, len(job.predictor.card.classes)) if job.ranked and job.top > 1 else 0
        ranked = (f"{name}_{rank + 1}" for rank in range(self.ranks) for name in ("label", "score"))
        self.marks_unfamiliar = job.predictor.card.unfamiliar_above is not None
        self.extra_columns = ("activation_map", *ranked, *["unfamiliar"] * self.marks_unfamiliar)
        super().__init__(target, job)

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        labels: list[tuple[str | None, float | None]] = [(one.label, one.score) for one in prediction.labels or ()] or [
            (prediction.label, prediction.score)
        ]
        best = [cell for one in prediction.top[: self.ranks] for cell in (one.label, score_cell(one.score))]
        extra = [prediction.activation_map, *(best or [None] * 2 * self.ranks)]
        if self.marks_unfamiliar:
            extra.append(None if prediction.unfamiliar is None else str(prediction.unfamiliar).lower())
        yield from ((label, score, extra) for label, score in labels)


class ActivationMaps(Writer):
    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        assert isinstance(job.predictor, Classifier)
        if job.predictor.engine is None:
            raise ResnetkitError(
                "An export does not show its inner layers. For --maps, give the model that it came from."
            )
        self.engine = job.predictor.engine

    def add(self, index: int, predicted: Predicted[Prepared, Classified], prediction: Prediction) -> Prediction:
        pixels = predicted.prepared.centre
        activation = self.engine.activation_map(pixels, int(predicted.output.scores.argmax()))
        heated = pictures.overlay(pictures.resized(pixels, MAP_SIDE), activation)
        return replace(prediction, activation_map=self.save_picture(heated, index, "png", prediction.frame))
