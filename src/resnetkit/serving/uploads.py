"""Reading the image files of a request, within the server's limits."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Self

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Message

from resnetkit.core.errors import ResnetkitError, TooManyPixels, UnreadableImage, counted
from resnetkit.data import decode
from resnetkit.web.guards import with_body_limits


@dataclass(frozen=True)
class UploadLimits:
    request_bytes: int = 100_000_000
    files: int = 64  # in one request
    pixels: int = 120_000_000  # in one image
    queue: int = 256  # images that wait for the model
    upload_seconds: float = 120
    arriving_bytes: int = 1_000_000_000  # of all unfinished uploads together
    stopping_seconds: float = 3  # that uploads get to finish, once the server is told to stop

    @classmethod
    def for_queue(cls, queue: int | None) -> Self:
        """Return the limits for the user's `--queue`."""
        if queue is None:
            return cls()
        if queue < 1:
            raise ResnetkitError(f"--queue must be 1 or more, not {queue}.")
        return cls(queue=queue, files=min(queue, cls.files))


class UploadReceiver:
    """Reads uploads, and keeps the counts that the limits apply to across all requests.

    An upload takes its places in the queue only once it is whole, so stalled ones keep nobody out.
    """

    def __init__(self, limits: UploadLimits) -> None:
        self.limits = limits
        self.queued_images = 0
        self._arriving_bytes = 0
        self._timeouts: set[asyncio.Timeout] = set()  # one for each upload that is arriving
        self._stop_time: float | None = None

    @property
    def arriving_uploads(self) -> int:
        return len(self._timeouts)

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[list[decode.Upload]]:
        """Yield the request's files. They stay open, and count as queued, until the block ends."""
        self._require_room(1)
        request = with_body_limits(request, self.limits.request_bytes, self.limits.upload_seconds)
        async with self._until_stopped():
            with self._counting_bytes(request) as counted_request:
                form = await _read_form(counted_request, self.limits.files)
        try:
            uploads = _files_of(form)
            with self._queued(len(uploads)):
                await run_in_threadpool(_check_image_headers, uploads, self.limits.pixels)
                yield uploads
        finally:
            await form.close()

    def stop(self) -> None:
        """Give the uploads that are arriving a short time to finish, and then refuse them."""
        self._stop_time = asyncio.get_running_loop().time() + self.limits.stopping_seconds
        for timeout in self._timeouts:
            timeout.reschedule(self._stop_time)

    @contextlib.asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        """Run the block under a timeout that `stop` sets."""
        timeout = asyncio.timeout_at(self._stop_time)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                yield
        except TimeoutError:
            raise _unavailable("The server stopped before the upload was whole.") from None
        finally:
            self._timeouts.discard(timeout)

    @contextlib.contextmanager
    def _counting_bytes(self, request: Request) -> Iterator[Request]:
        """Yield `request` with a body that counts towards the limit on all unfinished uploads."""
        request_bytes = 0

        async def receive() -> Message:
            nonlocal request_bytes
            message = await request.receive()
            length = len(message.get("body", b""))
            request_bytes += length
            self._arriving_bytes += length
            if self._arriving_bytes > self.limits.arriving_bytes:
                raise _unavailable(
                    "Too many large uploads are arriving at once. Try again shortly."
                )
            return message

        try:
            yield Request(request.scope, receive)
        finally:
            self._arriving_bytes -= request_bytes

    @contextlib.contextmanager
    def _queued(self, images: int) -> Iterator[None]:
        self._require_room(images)
        self.queued_images += images
        try:
            yield
        finally:
            self.queued_images -= images

    def _require_room(self, images: int) -> None:
        if self.queued_images + images > self.limits.queue:
            capacity = counted(self.limits.queue, "image")
            raise _unavailable(f"The queue of {capacity} is full. Try again shortly.")


def _unavailable(detail: str) -> HTTPException:
    return HTTPException(503, detail, {"Retry-After": "1"})


class _TooManyFiles(MultiPartException):
    pass


class _FormParser(MultiPartParser):
    """Starlette's parser, with a separate error for too many files, which get the status 413."""

    def __init__(self, request: Request, max_files: int) -> None:
        stream = request.stream()
        super().__init__(request.headers, stream, max_files=math.inf, max_fields=max_files)
        self.file_limit = max_files

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if self._current_files > self.file_limit:
            raise _TooManyFiles("too many files")


async def _read_form(request: Request, max_files: int) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(
            400,
            "Send images as multipart/form-data in the field 'file', as curl -F file=@a.jpg does.",
        )
    try:
        return await _FormParser(request, max_files).parse()
    except _TooManyFiles:
        detail = f"The request is over the limit of {counted(max_files, 'file')}."
        raise HTTPException(413, detail) from None
    except (MultiPartException, ValueError, LookupError) as error:
        raise HTTPException(400, f"The multipart body is damaged ({error}).") from error
    except OSError as error:  # a file of over a megabyte is kept on disk
        detail = f"The server cannot store the upload in its temporary folder: {error.strerror}."
        raise HTTPException(507, detail) from error


def _files_of(form: FormData) -> list[decode.Upload]:
    uploads = []
    for part in form.getlist("file"):
        if not isinstance(part, UploadFile):
            raise HTTPException(
                400,
                "The field 'file' must hold each image's content. The server reads no path or URL.",
            )
        uploads.append(decode.Upload(part.filename or "", part.file))
    if not uploads:
        detail = "The request has no field 'file'. Send each image under that name."
        raise HTTPException(400, detail)
    return uploads


def _check_image_headers(uploads: list[decode.Upload], max_pixels: int) -> None:
    """Refuse a file that is not an image, or is too large a one, without decoding it."""
    try:
        for upload in uploads:
            decode.identify(upload.file, upload.name, max_pixels)
    except TooManyPixels as error:
        raise HTTPException(413, f"{error}.") from error
    except UnreadableImage as error:
        raise HTTPException(415, f"{error}.") from error
