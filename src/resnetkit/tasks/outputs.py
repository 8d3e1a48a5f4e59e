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

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run such a cell
Table = Iterable[Iterable[object]]  # a header, and then the rows
LONGEST_STEM = 50  # characters of an image's name that go into the name of a picture of it


@dataclass(frozen=True)
class PredictionJob:
    """What `predict` was asked to do."""

    predictor: Predictor[Any, Any]
    files: list[Path]
    top: int
    min_score: float | None
    reporter: Reporter
    # From a COCO file that listed the images: each file's id or None, and each category's id.
    image_ids: list[int | str | None] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)
    every: int = 1  # of a video's frames, one in this many is taken
    dataset_format: str | None = None
    ranked: bool = False  # whether `top` was asked for, and is not just the default

    @property
    def has_videos(self) -> bool:
        return any(is_video(file.name) for file in self.files)


class Writer:
    """One output of `predict`, at `target`. Making it writes nothing, and may refuse the job."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        self.target = target
        self.job = job

    def add(self, index: int, predicted: Predicted[Any, Any], prediction: Prediction) -> Prediction:
        """Take a readable image or frame. Return its prediction, with the path of any new file."""
        return prediction

    def record(self, prediction: Prediction) -> None:
        """Take the prediction of any image or frame, readable or not, after every `add`."""

    def finish(self, predictions: Sequence[Prediction]) -> None:
        """Complete the output. If the job stopped early, `predictions` are the finished ones."""

    def numbered_path(self, index: int, kind: str, frame: int | None = None) -> Path:
        """Return the path for a picture of the format `kind` in the folder `target`.

        Its name starts with the image's number, since two images may have one name.
        """
        files = self.job.files
        digits = len(str(len(files)))
        stem = f"{index + 1:0{digits}}-{files[index].stem[:LONGEST_STEM]}"
        if frame is not None:
            stem += f"-{frame:06}"
        return self.target / f"{stem}.{kind}"

    def save_picture(
        self, picture: Image.Image, index: int, kind: str, frame: int | None = None
    ) -> str:
        """Save a picture at its `numbered_path`, and return that."""
        path = self.numbered_path(index, kind, frame)
        buffer = io.BytesIO()
        picture.save(buffer, kind, quality=90)
        write_atomically(path, buffer.getvalue())
        return str(path)


WriterFactory = Callable[[Path, PredictionJob], Writer]
Row = tuple[str | None, float | None, Sequence[object]]  # a label, its score, and the extra cells


class PredictionTable(Writer):
    """`--csv`. A task may add `extra_columns`, and give an image several `rows`."""

    extra_columns: Sequence[str] = ()

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.video_columns = ("frame", "seconds") if job.has_videos else ()
        header = ["path", "label", "score", "error", *self.extra_columns, *self.video_columns]
        self.file = GrowingFile(target, csv_file([header]))

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        yield prediction.label, prediction.score, ()

    def record(self, prediction: Prediction) -> None:
        video_cells = [getattr(prediction, column) for column in self.video_columns]
        rows = [
            (prediction.path, label, score_cell(score), prediction.error, *extra, *video_cells)
            for label, score, extra in self.rows(prediction)
        ]
        self.file.append(_as_csv(rows))

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if not predictions:
            self.file.append(b"")  # which writes the header


def score_cell(score: float | None) -> str | None:
    return None if score is None else f"{score:.4f}"


def csv_file(table: Table) -> bytes:
    """Return a CSV file's content. Excel needs the byte order mark to read it as UTF-8."""
    return codecs.BOM_UTF8 + _as_csv(table)


def _as_csv(rows: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_cell(value: object) -> str:
    """Return the text of a cell, with an apostrophe in front if it would run as a formula."""
    cell = "" if value is None else str(value)
    return "'" + cell if cell.startswith(FORMULA_STARTS) else cell
