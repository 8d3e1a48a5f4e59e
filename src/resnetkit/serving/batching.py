"""Images from many requests, gathered into batches for one model."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from resnetkit.data.decode import Upload
from resnetkit.data.inputs import ImageInputs
from resnetkit.results import Prediction
from resnetkit.serving.previews import Preview, preview
from resnetkit.tasks.predictor import Predictor

Answered = tuple[Prediction, Preview | None]


@dataclass(frozen=True)
class Options:
    top: int
    min_score: float | None
    preview: bool


@dataclass(frozen=True)
class _Waiting:
    upload: Upload
    options: Options
    # Unlike asyncio's, this kind cannot be cancelled once it runs. So a file is never closed while it is being read.
    future: Future[Answered] = field(default_factory=Future)


class Batcher:
    """Whatever arrives while one batch runs makes up the next, so a lone request never waits for others."""

    def __init__(self, predictor: Predictor[Any, Any]) -> None:
        self.predictor = predictor
        self.queue: asyncio.Queue[_Waiting] = asyncio.Queue()
        self.images = self.batches = 0

    async def predict(
        self, uploads: list[Upload], options: Options, departure: Coroutine[None, None, None]
    ) -> list[Answered] | None:
        """If `departure` returns first, the images that still wait are dropped, and there is no answer."""
        waiting = [_Waiting(upload, options) for upload in uploads]
        for one in waiting:
            self.queue.put_nowait(one)
        watcher = asyncio.create_task(departure)
        watcher.add_done_callback(lambda _: [one.future.cancel() for one in waiting])
        try:
            await asyncio.gather(
                *(asyncio.wrap_future(one.future) for one in waiting), return_exceptions=True
            )
            return None if watcher.done() else [one.future.result() for one in waiting]
        finally:
            watcher.cancel()

    async def work(self) -> None:
        with ThreadPoolExecutor(
            1
        ) as thread:  # always the same thread, since torch starts a pool for each
            while True:
                batch = await self._next_batch()
                job = asyncio.wrap_future(thread.submit(self._run, batch))
                await asyncio.wait([job])
                self.images, self.batches = self.images + len(batch), self.batches + 1
                for at, one in enumerate(batch):
                    error = job.exception()
                    one.future.set_exception(error) if error else one.future.set_result(
                        job.result()[at]
                    )

    async def _next_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        while not batch or (len(batch) < self.predictor.batch_size and not self.queue.empty()):
            if (one := await self.queue.get()).future.set_running_or_notify_cancel():
                batch.append(one)
        return batch

    def _run(self, batch: list[_Waiting]) -> list[Answered]:
        images, answers = ImageInputs([one.upload for one in batch]), []
        for at, (one, outcome) in enumerate(zip(batch, self.predictor.stream(images), strict=True)):
            prediction = self.predictor.prediction(
                one.upload.name, outcome, one.options.top, one.options.min_score
            )
            answers.append(
                (
                    prediction,
                    preview(images, at) if one.options.preview and not prediction.error else None,
                )
            )
        return answers
