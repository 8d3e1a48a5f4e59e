"""The files that `predict` writes for a model of pixels. This imports no torch."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from resnetkit.core.files import write_atomically
from resnetkit.data import decode
from resnetkit.data.pictures import mask_colours
from resnetkit.data.predicted import MASK_KEY
from resnetkit.results import Prediction
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer
from resnetkit.tasks.predictor import Predicted
from resnetkit.tasks.semantic import drawing
from resnetkit.tasks.semantic.predictor import ScaledImage, Segmented

PredictedImage = Predicted[ScaledImage, Segmented]


class AreaTable(PredictionTable):
    """`--csv`: a row for each class of each image."""

    extra_columns = ("area", "fraction")

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        if not prediction.areas:
            yield None, None, (None, None)
            return
        total = sum(prediction.areas.values())
        for label, area in prediction.areas.items():
            yield label, None, (area, f"{area / total:.6f}")


class MaskFiles(Writer):
    """`--masks`: a palette PNG for each image, whose indices count the model's classes from 0."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        classes = job.predictor.card.classes
        self.colours = mask_colours(classes)
        # This also marks the mask as a prediction, which must never score a model.
        self.metadata = PngInfo()
        self.metadata.add_itxt(MASK_KEY, "\n".join(" ".join(name.split()) for name in classes))
        stems = {file.stem.casefold() for file in job.files}
        self.has_distinct_names = len(stems) == len(job.files)

    def add(self, index: int, predicted: PredictedImage, prediction: Prediction) -> Prediction:
        path = self.numbered_path(index, "png", prediction.frame)
        if self.has_distinct_names and not self.job.has_videos:
            path = self.target / f"{self.job.files[index].stem}.png"
        buffer = io.BytesIO()
        mask = drawing.with_palette(predicted.output.class_map, self.colours)
        mask.save(buffer, "png", pnginfo=self.metadata)
        write_atomically(path, buffer.getvalue())
        return replace(prediction, mask_file=str(path))


class Drawings(Writer):
    """`--draw`: each image with its classes tinted."""

    def add(self, index: int, predicted: PredictedImage, prediction: Prediction) -> Prediction:
        predictor = self.job.predictor
        picture = predicted.prepared.image  # of a video's frame, this is all that is kept
        if prediction.frame is None:
            picture = decode.decode(self.job.files[index], None, predictor.card.windowing)
        picture = predictor.overlay(picture, predicted.output, prediction).picture
        path = self.save_picture(picture, index, "jpeg", prediction.frame)
        return replace(prediction, drawing=path)
