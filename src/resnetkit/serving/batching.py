"""Answering the images of many requests with one model, in shared batches."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from resnetkit.data.decode import Upload
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.pictures import base64_jpeg
from resnetkit.results import Prediction
from resnetkit.tasks.predictor import Predicted, Predictor

PREVIEW_SIDE = 960


@dataclass(frozen=True)
class AnswerOptions:
    top: int
    min_score: float | None
    preview: bool


@dataclass(frozen=True)
class Preview:
    """An upload as a browser can show it: upright, and a JPEG whatever the file's format."""

    jpeg: str  # in base64
    width: int  # of the upright original, whose pixels the boxes are in
    height: int
    colours: dict[str, str]  # of each class that is tinted on it, as #rrggbb


@dataclass(frozen=True)
class ImageAnswer:
    prediction: Prediction
    preview: Preview | None


@dataclass(frozen=True)
class _QueuedImage:
    upload: Upload
    options: AnswerOptions
    # Unlike an asyncio future, this cannot be cancelled once it runs. So a request never closes a
    # file that the model's thread is reading.
    answer: Future[ImageAnswer] = field(default_factory=Future)


class RequestBatcher:
    """Runs whatever arrived during one batch as the next, so a lone request never waits."""

    def __init__(self, predictor: Predictor[Any, Any]) -> None:
        self.predictor = predictor
        self.images = 0  # run so far
        self.batches = 0
        self._queue: asyncio.Queue[_QueuedImage] = asyncio.Queue()

    async def predict(
        self, uploads: list[Upload], options: AnswerOptions, disconnect: Coroutine[None, None, None]
    ) -> list[ImageAnswer] | None:
        """Queue the uploads, and return an answer for each.

        If `disconnect` finishes first, drop the images that still wait, and return None.
        """
        images = [_QueuedImage(upload, options) for upload in uploads]
        for image in images:
            self._queue.put_nowait(image)

        def drop_waiting_images(_: object) -> None:
            for image in images:
                image.answer.cancel()

        disconnected = asyncio.create_task(disconnect)
        disconnected.add_done_callback(drop_waiting_images)
        try:
            answers = [asyncio.wrap_future(image.answer) for image in images]
            await asyncio.gather(*answers, return_exceptions=True)
            if disconnected.done():
                return None
            return [image.answer.result() for image in images]
        finally:
            disconnected.cancel()

    async def run_forever(self) -> None:
        """Answer the queued images until this task is cancelled."""
        # Always the same thread, since torch starts a thread pool for each thread that calls it.
        with ThreadPoolExecutor(1) as model_thread:
            while True:
                batch = await self._next_batch()
                job = asyncio.wrap_future(model_thread.submit(self._answer, batch))
                await asyncio.wait([job])
                self.images += len(batch)
                self.batches += 1
                error = job.exception()
                for index, image in enumerate(batch):
                    if error:
                        image.answer.set_exception(error)
                    else:
                        image.answer.set_result(job.result()[index])

    async def _next_batch(self) -> list[_QueuedImage]:
        """Wait for one image that is still wanted, and add those that are queued behind it."""
        batch: list[_QueuedImage] = []
        while len(batch) < self.predictor.batch_size:
            if batch and self._queue.empty():
                break
            image = await self._queue.get()
            if image.answer.set_running_or_notify_cancel():
                batch.append(image)
        return batch

    def _answer(self, batch: list[_QueuedImage]) -> list[ImageAnswer]:
        inputs = ImageInputs([image.upload for image in batch], self.predictor.card.windowing)
        answers = []
        for index, outcome in enumerate(self.predictor.stream(inputs)):
            name = batch[index].upload.name
            options = batch[index].options
            prediction = self.predictor.prediction(name, outcome, options.top, options.min_score)
            preview = None
            if options.preview and isinstance(outcome, Predicted):
                preview = self._preview(inputs, index, outcome.output, prediction)
            answers.append(ImageAnswer(prediction, preview))
        return answers

    def _preview(
        self, inputs: ImageInputs, index: int, output: object, prediction: Prediction
    ) -> Preview:
        # Asking for a short side lets a large JPEG be decoded at a fraction of its size.
        picture = inputs.image(index, PREVIEW_SIDE // 4)
        picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        picture, colours = self.predictor.overlay(picture, output, prediction)
        picture.info.clear()
        width, height = inputs.original_size(index)
        return Preview(base64_jpeg(picture), width, height, colours)
