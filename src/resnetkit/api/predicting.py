"""`predict` and `load`."""

import csv as csv_module
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from resnetkit import runtime
from resnetkit.classification import pictures
from resnetkit.classification.classifier import Classifier, predictions
from resnetkit.data import folders
from resnetkit.errors import ResnetkitError
from resnetkit.files import PathLike, unused, write_atomically
from resnetkit.inference.engine import Engine
from resnetkit.progress import ProgressCallback, Reporter
from resnetkit.results import Prediction, PredictResult
from resnetkit.weights import catalogue

MAP_SIDE = 320
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def load(
    model: PathLike, *, device: str | None = None, precision: str | None = None, threads: int | None = None
) -> Classifier:
    """A model that predicts on paths, Pillow images and arrays."""
    return Classifier(catalogue.load(model, Reporter()), runtime.start(device, precision, threads))


def predict(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    *,
    top: int = 5,
    min_score: float = 0,
    csv: PathLike | None = None,
    maps: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> PredictResult:
    """Label image files, and all the images under folders. An unreadable file's prediction has an `error`."""
    table, map_folder = (None if path is None else unused(path) for path in (csv, maps))
    files = [
        file for path in ([paths] if isinstance(paths, str | os.PathLike) else paths) for file in _images(Path(path))
    ]
    reporter = Reporter(progress)
    engine = Engine(catalogue.load(model, reporter), runtime.start(device, precision, threads))
    results = []
    for number, (prediction, pixels, best) in enumerate(predictions(engine, list(files), top, min_score), 1):
        if map_folder and pixels is not None:
            picture = Image.fromarray(pixels.numpy()).resize((MAP_SIDE, MAP_SIDE), Image.Resampling.BICUBIC)
            buffer = io.BytesIO()
            pictures.overlay(picture, engine.activation_maps(pixels[None], [best])[0].numpy()).save(buffer, "PNG")
            target = map_folder / f"{number:0{len(str(len(files)))}}-{files[number - 1].stem[:50]}.png"
            write_atomically(target, buffer.getvalue())
            prediction = replace(prediction, activation_map=str(target))
        results.append(prediction)
        reporter.advance("predicting", number, len(files))
    if table:
        write_atomically(table, _as_csv(results))
    return PredictResult(predictions=results, notes=reporter.notes)


def _images(path: Path) -> list[Path]:
    if not path.exists():
        raise ResnetkitError(f"There is no file or folder named '{path}'.")
    found = [path / name for name in folders.walk(path) if folders.is_image(name)] if path.is_dir() else [path]
    if not found:
        raise ResnetkitError(f"{path} holds no images. Give image files, or a folder that has some.")
    return found


def _as_csv(results: list[Prediction]) -> bytes:
    """A row for each label. A cell that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv_module.writer(text)
    writer.writerow(["path", "label", "score", "error"])
    for result in results:
        answers = [(one.label, one.score) for one in result.labels] if result.labels else [(result.label, result.score)]
        for label, score in answers:
            cells = (result.path or "", label or "", "" if score is None else f"{score:.4f}", result.error or "")
            writer.writerow("'" + cell if cell.startswith(FORMULA_STARTS) else cell for cell in cells)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")
