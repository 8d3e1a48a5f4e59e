"""Running a predictor over image files and videos, and writing each answer as it comes.

Few images are in memory at once, and a stop loses no finished one.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.core import extras
from resnetkit.core.errors import Interrupted, ResnetkitError, UnreadableImage, counted, listing
from resnetkit.core.files import PathLike, unused, writable
from resnetkit.core.problems import Problem, other_scale
from resnetkit.core.progress import Reporter
from resnetkit.core.signals import uninterrupted
from resnetkit.data.decode import FIRST_FRAME_ONLY
from resnetkit.data.inputs import ImageInputs, is_pipe
from resnetkit.data.predicted import seal
from resnetkit.data.tree import Tree, is_image
from resnetkit.data.video import Frame, Video, is_video
from resnetkit.results import Prediction, PredictResult
from resnetkit.tasks import registry
from resnetkit.tasks.outputs import PredictionJob, Writer
from resnetkit.tasks.predictor import Predicted
from resnetkit.tasks.protocol import Task

PIXELS_AT_ONCE = 32_000_000  # of a video's frames
# The outputs that copy the images into a data set. It is sealed, so that it can score no model.
DATASET_OUTPUTS = ("dataset", "sort")


def predict_files(
    job: PredictionJob,
    targets: Mapping[str, Path],
    model: PathLike,
    stream: Callable[[PredictResult], None] | None,
) -> PredictResult:
    """Predict the job's files. Each image goes into every output, and to `stream`, before the next.

    `targets` are the outputs by their flags, and `model` names the predictor in messages.
    """
    task, reporter = registry.named(job.predictor.card.task), job.reporter
    _refuse_unsuitable_outputs(targets, job, task, model)
    if job.every > 1 and not job.has_videos:
        reporter.note("--every skips frames of a video, and none was given. No image is skipped.")
    writers = [task.outputs[flag](target, job) for flag, target in targets.items()]
    predictions: list[Prediction] = []
    try:
        for item in _run_files(job):
            with uninterrupted():
                predictions.append(_write(item, job, writers))
                if stream:
                    stream(PredictResult(task=task.name, predictions=predictions[-1:]))
    except KeyboardInterrupt:
        message = f"Stopped after {counted(len(predictions), 'image')}."
        if predictions and targets:
            message += f" The answers so far are in {', '.join(map(str, targets.values()))}."
        raise Interrupted(message) from None
    finally:
        with uninterrupted():
            if predictions or not job.files:  # a job that fails at once leaves no files
                for writer in writers:
                    writer.finish(predictions)
            for flag in DATASET_OUTPUTS:
                if flag in targets and targets[flag].is_dir():
                    seal(targets[flag])

    reporter.note_problems(
        other_scale(prediction.path, prediction.warning)
        for prediction in predictions
        if prediction.warning
    )
    for remark in job.predictor.remarks(predictions, job.min_score):
        reporter.note(remark)
    for target in targets.values():
        if target.exists():
            reporter.note(f"Wrote {target}")
    return PredictResult(task=task.name, predictions=predictions, notes=reporter.notes)


# The inputs


@dataclass(frozen=True)
class InputFiles:
    """The image files and videos that the paths given to `predict` stand for."""

    files: list[Path]
    image_ids: list[int | str | None]  # if a COCO file listed it
    category_ids: dict[str, int]  # of the first COCO file, by name


def list_inputs(paths: Sequence[PathLike], reporter: Reporter) -> InputFiles:
    """List the files that `paths` name: themselves, those under folders, or those in COCO files."""
    files: list[Path] = []
    image_ids: list[int | str | None] = []
    category_ids = None
    for path in map(Path, paths):
        if path.suffix.lower() == ".json" and path.is_file():
            from resnetkit.data.formats import coco  # slow to import, and seldom needed

            listed = coco.listed_images(path)
            if listed.missing:
                reporter.note(f"{path} lists images that are not found: {listing(listed.missing)}.")
            files += [file for file, _ in listed.files]
            image_ids += [image_id for _, image_id in listed.files]
            if category_ids is None:
                category_ids = listed.category_ids
        else:
            at_path = _files_at(path, reporter)
            files += at_path
            image_ids += [None] * len(at_path)
    return InputFiles(files, image_ids, category_ids or {})


def _files_at(path: Path, reporter: Reporter) -> list[Path]:
    """Return the file `path`, or the images under it if it is a folder."""
    if not path.exists():
        raise ResnetkitError(f"There is no file or folder named '{path}'.")
    if not path.is_dir():
        if is_video(path.name):
            extras.require("video", path)
        return [path]
    images, videos, others = [], [], []
    for name in Tree(path).walk():
        if is_image(name):
            images.append(path / name)
        elif is_video(name):
            videos.append(name)
        else:
            others.append(name)
    if videos:
        reporter.note(
            f"A video is read only if it is given by its own path, so these in {path} are not: "
            f"{listing(videos)}."
        )
    if not images:
        raise ResnetkitError(
            f"{path} holds no images. Give image files, or a folder that has some."
        )
    if others:
        reporter.note(
            f"In {path}, these are not named as images, so they are skipped: {listing(others)}."
        )
    return images


# Running the predictor


@dataclass(frozen=True)
class _FileOutput:
    """What the predictor made of one image or frame."""

    index: int  # of its file in the job
    predicted: Predicted[Any, Any] | str  # or why it cannot be read
    frame: Frame | None = None


def _run_files(job: PredictionJob) -> Iterator[_FileOutput]:
    """Yield the output for every image and frame, in order. Consecutive images share batches."""
    animated: list[Problem] = []
    stretches = itertools.groupby(range(len(job.files)), lambda at: is_video(job.files[at].name))
    for are_videos, stretch in stretches:
        indices = list(stretch)
        if are_videos:
            for index in indices:
                yield from _run_video(job, index)
            continue
        paths = [job.files[index] for index in indices]
        inputs = ImageInputs(paths, job.predictor.card.windowing)
        for index, predicted in zip(indices, job.predictor.stream(inputs), strict=True):
            yield _FileOutput(index, predicted)
            job.reporter.advance("predicting", index + 1, len(job.files))
        for position in sorted(inputs.with_several_frames):
            animated.append(Problem("several-frames", str(paths[position]), FIRST_FRAME_ONLY))
    job.reporter.note_problems(animated)


def _run_video(job: PredictionJob, index: int) -> Iterator[_FileOutput]:
    """Yield the output for each frame. If the video breaks off, the last one says why."""
    video, reporter = Video(job.files[index], job.every), job.reporter
    waiting: list[Frame] = []
    fault = None
    try:
        for frame in video:
            waiting.append(frame)
            frames_at_once = PIXELS_AT_ONCE // (frame.image.width * frame.image.height)
            if len(waiting) >= min(job.predictor.batch_size, frames_at_once):
                yield from _run_frames(job, index, waiting)
                waiting = []
                total = max(video.listed, video.decoded + 1)  # a file may list too few frames
                reporter.advance(video.path.name, video.decoded, total)
    except UnreadableImage as error:
        fault = error.reason
    yield from _run_frames(job, index, waiting)
    if video.decoded:
        reporter.advance(video.path.name, video.decoded, video.decoded)
    if fault:
        yield _FileOutput(index, fault)
    elif video.decoded < video.listed:
        reporter.note(
            f"{video.path} lists {video.listed:,} frames, and has only {video.decoded:,}."
        )


def _run_frames(job: PredictionJob, index: int, frames: list[Frame]) -> Iterator[_FileOutput]:
    inputs = ImageInputs([frame.image for frame in frames], job.predictor.card.windowing)
    outputs = job.predictor.stream(inputs)
    for predicted, frame in zip(outputs, frames, strict=True):
        yield _FileOutput(index, predicted, frame)


# The outputs


def output_paths(
    files: Mapping[str, PathLike | None], folders: Mapping[str, PathLike | None]
) -> dict[str, Path]:
    """Return the outputs that were asked for, by their flags, provided that each can be written."""
    targets = {flag: Path(path) for flag, path in {**files, **folders}.items() if path is not None}
    if "csv" in targets and targets["csv"].suffix.lower() in (".xlsx", ".xls", ".tsv"):
        raise ResnetkitError(
            "--csv writes comma-separated text, which spreadsheets open. End its name in .csv."
        )
    flag_by_path: dict[Path, str] = {}
    for flag, path in targets.items():
        if flag in folders and is_image(path.name):
            raise ResnetkitError(
                f"--{flag} takes a folder for the pictures, and {path} is named as an image."
            )
        first_flag = flag_by_path.setdefault(writable(unused(path)).resolve(), flag)
        if first_flag != flag:
            raise ResnetkitError(
                f"--{first_flag} and --{flag} name the same file. Give each its own."
            )
    return targets


def _refuse_unsuitable_outputs(
    targets: Mapping[str, Path], job: PredictionJob, task: Task, model: PathLike
) -> None:
    for flag in targets:
        if flag not in task.outputs:
            offered = " or ".join(f"--{name}" for name in task.outputs)
            raise ResnetkitError(
                f"--{flag} does not apply, because {model} is {task.model_noun}. Give {offered}."
            )
    for flag in targets.keys() & DATASET_OUTPUTS:
        pipes = [file for file in job.files if is_pipe(file)]
        if pipes:
            raise ResnetkitError(
                f"--{flag} copies the images, and {pipes[0]} is a pipe. Save its image as a file."
            )


def _write(item: _FileOutput, job: PredictionJob, writers: Sequence[Writer]) -> Prediction:
    """Put an image's prediction into every output, and return it."""
    path = str(job.files[item.index])
    prediction = job.predictor.prediction(path, item.predicted, job.top, job.min_score)
    if item.frame:
        prediction = replace(prediction, frame=item.frame.number, seconds=item.frame.seconds)
    if isinstance(item.predicted, Predicted):
        for writer in writers:
            prediction = writer.add(item.index, item.predicted, prediction)
    for writer in writers:
        writer.record(prediction)
    return prediction
