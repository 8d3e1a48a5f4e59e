"""The files that `predict` writes beside its answers. Each task says which it offers."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from resnetkit.core.files import GrowingFile, write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.data.video import is_video
from resnetkit.results import Prediction
from resnetkit.tasks.predictor import Predicted, Predictor

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class PredictionJob:
    predictor: Predictor[Any, Any]
    files: list[Path]
    top: int
    min_score: float | None
    reporter: Reporter
    # From a COCO file that listed the images: an id or None for each file, and each category's id by its name.
    image_ids: list[int | str | None] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)
    every: int = 1  # of a video's frames, one in this many is taken
    dataset_format: str | None = None
    ranked: bool = False  # whether `top` was asked for, and is not just the default


class Writer:
    """One output of `predict`, at `target`. Making it writes nothing, and may refuse the job."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        self.target, self.job = target, job

    def add(self, index: int, predicted: Predicted[Any, Any], prediction: Prediction) -> Prediction:
        """Called for each readable image or frame. It returns the prediction, with the path of any file written."""
        return prediction

    def record(self, prediction: Prediction) -> None:
        """Called for each image or frame, readable or not, once every writer has added to its prediction."""

    def finish(self, predictions: Sequence[Prediction]) -> None:
        """Called once, with every image's prediction; or if the job stops early, with those that it finished."""

    def save_picture(
        self, picture: Image.Image, index: int, kind: str, frame: int | None = None
    ) -> str:
        """Into the folder `target`. Names start with the image's number, since two images may have one name."""
        files, buffer = self.job.files, io.BytesIO()
        stem = files[index].stem[:50] + ("" if frame is None else f"-{frame:06}")
        path = self.target / f"{index + 1:0{len(str(len(files)))}}-{stem}.{kind}"
        picture.save(buffer, kind, quality=90)
        write_atomically(path, buffer.getvalue())
        return str(path)


WriterFactory = Callable[[Path, PredictionJob], Writer]
Row = tuple[
    str | None, float | None, Sequence[object]
]  # a label, its score, and a cell for each extra column


class PredictionTable(Writer):
    extra_columns: Sequence[str] = ()

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.video_columns = (
            ("frame", "seconds") if any(is_video(file.name) for file in job.files) else ()
        )
        header = ["path", "label", "score", "error", *self.extra_columns, *self.video_columns]
        self.file = GrowingFile(
            target, codecs.BOM_UTF8 + _as_csv([header])
        )  # Excel needs the mark to read UTF-8

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        yield prediction.label, prediction.score, ()

    def record(self, prediction: Prediction) -> None:
        of_video = [getattr(prediction, key) for key in self.video_columns]
        self.file.append(
            _as_csv(
                (prediction.path, label, score_cell(score), prediction.error, *extra, *of_video)
                for label, score, extra in self.rows(prediction)
            )
        )

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if not predictions:
            self.file.append(b"")


def score_cell(score: float | None) -> str | None:
    return None if score is None else f"{score:.4f}"


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_cell(value: object) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe in front."""
    cell = "" if value is None else str(value)
    return "'" + cell if cell.startswith(FORMULA_STARTS) else cell
