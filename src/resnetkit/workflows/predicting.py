"""Running a predictor over files, and over a program's own images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.core import extras
from resnetkit.core.errors import Interrupted, ResnetkitError, counted, listing
from resnetkit.core.files import PathLike, unused, writable
from resnetkit.core.progress import Reporter
from resnetkit.core.signals import uninterrupted
from resnetkit.data.inputs import ImageInput, ImageInputs, as_inputs, is_pipe
from resnetkit.data.readers import directories
from resnetkit.data.readers.predictions import seal
from resnetkit.data.video import is_video
from resnetkit.results import Prediction, PredictResult
from resnetkit.tasks import registry
from resnetkit.tasks.outputs import PredictionJob, Writer
from resnetkit.tasks.predictor import Member, Predictor, TestOptions, TorchModel, check_limits
from resnetkit.workflows import streaming

TOP = 5  # how many classes a prediction ranks by default
Listed = tuple[Path, int | str | None]  # an image, and its id if a COCO file listed it


class LoadedModel:
    """What `resnetkit.load` returns."""

    def __init__(self, member: Member) -> None:
        model = member.model if isinstance(member, TorchModel) else None
        self.module: Any = model and model.network
        """The `nn.Module`, in fp32 on the CPU; None for an export. `predict` runs its own copy, made at loading."""
        self.mean_image: Any = model and model.mean_image
        self.classes = list(member.card.classes)
        self.preprocessing = member.card.preprocessing
        self._predictor = registry.named(member.card.task).predictor([member], TestOptions())

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        top: int = TOP,
        min_score: float | None = None,
    ) -> list[Prediction]:
        """One prediction for each image. An unreadable file's has an `error`."""
        check_limits(top, min_score)
        inputs = ImageInputs(as_inputs(images))
        outcomes = zip(inputs.names, self._predictor.stream(inputs), strict=True)
        return [
            self._predictor.prediction(path, outcome, top, min_score) for path, outcome in outcomes
        ]


def output_paths(given: Mapping[str, PathLike | None]) -> dict[str, Path]:
    """The outputs that were asked for, by their flags, provided that each can be written."""
    targets = {flag: Path(path) for flag, path in given.items() if path is not None}
    if "csv" in targets and targets["csv"].suffix.lower() in (".xlsx", ".xls", ".tsv"):
        raise ResnetkitError(
            "--csv writes comma-separated text, which spreadsheets open. End its name in .csv."
        )
    flags: dict[Path, str] = {}
    for flag, path in targets.items():
        if flag in ("draw", "maps", "dataset", "sort") and directories.is_image(path.name):
            raise ResnetkitError(
                f"--{flag} takes a folder for the pictures, and {path} is named as an image."
            )
        if (first := flags.setdefault(writable(unused(path)).resolve(), flag)) != flag:
            raise ResnetkitError(f"--{first} and --{flag} name the same file. Give each its own.")
    return targets


def list_images(
    paths: Sequence[PathLike], reporter: Reporter
) -> tuple[list[Listed], dict[str, int]]:
    """The image files and videos that `paths` stand for, and the category ids of the first COCO file among them."""
    listed: list[Listed] = []
    categories: list[dict[str, int]] = []
    for path in map(Path, paths):
        if path.suffix.lower() == ".json" and path.is_file():
            from resnetkit.data.readers.boxes import (
                coco,
            )  # slow to import, and most jobs have no such file

            images, missing = coco.listed_images(path)
            if missing:
                reporter.note(f"{path} lists images that are not found: {listing(missing)}.")
            listed += images
            categories = categories or [coco.listed_categories(path)]
        else:
            listed += _images(path, reporter)
    return listed, next(iter(categories), {})


def predict_files(
    job: PredictionJob,
    targets: Mapping[str, Path],
    model: PathLike,
    stream: Callable[[PredictResult], None] | None,
) -> PredictResult:
    """Each image goes into every output, and then to `stream`, before the next. So a stop loses no finished one."""
    predictor: Predictor[Any, Any] = job.predictor
    task = registry.named(predictor.card.task)
    if foreign := [flag for flag in targets if flag not in task.outputs]:
        offered = " or ".join(f"--{flag}" for flag in task.outputs)
        raise ResnetkitError(
            f"--{foreign[0]} does not apply, because {model} is {task.model_noun}. Give {offered}."
        )
    if (copying := sorted({"dataset", "sort"} & set(targets))) and (
        pipe := next(filter(is_pipe, job.files), None)
    ):
        raise ResnetkitError(
            f"--{copying[0]} copies the images, and {pipe} is a pipe. Save its image as a file."
        )
    if job.every > 1 and not any(is_video(file.name) for file in job.files):
        job.reporter.note(
            "--every skips frames of a video, and none was given. No image is skipped."
        )
    writers = [task.outputs[flag](target, job) for flag, target in targets.items()]
    predictions: list[Prediction] = []
    try:
        for outcome in streaming.outcomes(job):
            with uninterrupted():
                predictions.append(_written(outcome, job, writers))
                if stream:
                    stream(PredictResult(task=task.name, predictions=predictions[-1:]))
    except KeyboardInterrupt:
        saved = [str(target) for target in targets.values()] if predictions else []
        where = f" The answers so far are in {', '.join(saved)}." if saved else ""
        raise Interrupted(f"Stopped after {counted(len(predictions), 'image')}.{where}") from None
    finally:
        with uninterrupted():
            for writer in writers if predictions or not job.files else ():
                writer.finish(predictions)
            for flag in copying:
                if targets[flag].is_dir():
                    seal(targets[flag])
    written = (f"Wrote {target}" for target in targets.values() if target.exists())
    for note in (*predictor.remarks(predictions, job.min_score), *written):
        job.reporter.note(note)
    return PredictResult(task=task.name, predictions=predictions, notes=job.reporter.notes)


def _written(
    outcome: streaming.Outcome, job: PredictionJob, writers: Sequence[Writer]
) -> Prediction:
    """An image's prediction, once it is in every output."""
    prediction = job.predictor.prediction(
        str(job.files[outcome.index]), outcome.predicted, job.top, job.min_score
    )
    if outcome.frame:
        prediction = replace(prediction, frame=outcome.frame.number, seconds=outcome.frame.seconds)
    if not isinstance(outcome.predicted, str):
        for writer in writers:
            prediction = writer.add(outcome.index, outcome.predicted, prediction)
    for writer in writers:
        writer.record(prediction)
    return prediction


def _images(path: Path, reporter: Reporter) -> list[Listed]:
    if not path.exists():
        raise ResnetkitError(f"There is no file or folder named '{path}'.")
    if not path.is_dir():
        if is_video(path.name):
            extras.require("video", path)
        return [(path, None)]
    names = list(directories.walk(path))
    found = [path / name for name in names if directories.is_image(name)]
    if videos := list(filter(is_video, names)):
        reporter.note(
            f"A video is read only if it is given by its own path, so these in {path} are not: {listing(videos)}."
        )
    if not found:
        raise ResnetkitError(
            f"{path} holds no images. Give image files, or a folder that has some."
        )
    if skipped := [name for name in names if not (directories.is_image(name) or is_video(name))]:
        reporter.note(
            f"In {path}, these are not named as images, so they are skipped: {listing(skipped)}."
        )
    return [(file, None) for file in found]
