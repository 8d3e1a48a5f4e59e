"""A predictor's outputs for a list of image files and videos, in order, with few images in memory at once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.problems import Problem
from resnetkit.data.decode import FIRST_FRAME_ONLY
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.video import Frame, Video, is_video
from resnetkit.tasks.outputs import PredictionJob
from resnetkit.tasks.predictor import Predicted

PIXELS_AT_ONCE = 32_000_000  # of a video's frames


@dataclass(frozen=True)
class Outcome:
    index: int  # of the file
    predicted: Predicted[Any, Any] | str  # or why it cannot be read
    frame: Frame | None = None


def outcomes(job: PredictionJob) -> Iterator[Outcome]:
    animated: list[Problem] = []
    for videos, group in itertools.groupby(
        range(len(job.files)), lambda index: is_video(job.files[index].name)
    ):
        indices = list(group)
        if videos:
            yield from (outcome for index in indices for outcome in _of_video(job, index))
            continue
        inputs = ImageInputs([job.files[index] for index in indices])
        for index, predicted in zip(indices, job.predictor.stream(inputs), strict=True):
            yield Outcome(index, predicted)
            job.reporter.advance("predicting", index + 1, len(job.files))
        paths = (str(job.files[indices[at]]) for at in sorted(inputs.with_several_frames))
        animated += [Problem("several-frames", path, FIRST_FRAME_ONLY) for path in paths]
    job.reporter.note_problems(animated)


def _of_video(job: PredictionJob, index: int) -> Iterator[Outcome]:
    video, waiting, fault = Video(job.files[index], job.every), list[Frame](), None

    def run() -> Iterator[Outcome]:
        predicted = job.predictor.stream(ImageInputs([frame.image for frame in waiting]))
        yield from (
            Outcome(index, own, frame) for own, frame in zip(predicted, waiting, strict=True)
        )
        waiting.clear()

    try:
        for frame in video:
            waiting.append(frame)
            if len(waiting) >= min(
                job.predictor.batch_size, PIXELS_AT_ONCE // (frame.image.width * frame.image.height)
            ):
                yield from run()
                job.reporter.advance(
                    video.path.name, video.decoded, max(video.listed, video.decoded + 1)
                )
    except UnreadableImage as error:
        fault = error.reason
    yield from run()
    if video.decoded:
        job.reporter.advance(video.path.name, video.decoded, video.decoded)
    if fault:
        yield Outcome(index, fault)
    elif video.decoded < video.listed:
        job.reporter.note(
            f"{video.path} lists {video.listed:,} frames, and has only {video.decoded:,}."
        )
