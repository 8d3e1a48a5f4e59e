"""From a request's multipart body to its image files."""

import contextlib
import math
from collections.abc import AsyncIterator

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from resnetkit.core.errors import TooManyPixels, UnreadableImage, counted
from resnetkit.data import decode
from resnetkit.serving.guards import Guards, Limits


@contextlib.asynccontextmanager
async def received(request: Request, guards: Guards) -> AsyncIterator[list[decode.Upload]]:
    """The files, which hold places in the queue and stay open in here."""
    async with guards.receiving(request) as limited:
        form = await _form(limited, guards.limits)
    try:
        uploads = _files(form)
        with guards.places(len(uploads)):
            await run_in_threadpool(_check_headers, uploads, guards.limits)
            yield uploads
    finally:
        await form.close()


class _TooManyFiles(MultiPartException):
    pass


class _Parser(MultiPartParser):
    """Starlette's own parser raises one type for every fault, and too many files need a status of their own."""

    def __init__(self, request: Request, limits: Limits) -> None:
        super().__init__(
            request.headers, request.stream(), max_files=math.inf, max_fields=limits.files
        )
        self.most_files = limits.files

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if self._current_files > self.most_files:
            raise _TooManyFiles("too many files")


async def _form(request: Request, limits: Limits) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(
            400,
            "Send images as multipart/form-data in the field 'file', as curl -F file=@a.jpg does.",
        )
    try:
        return await _Parser(request, limits).parse()
    except _TooManyFiles:
        raise HTTPException(
            413, f"The request is over the limit of {counted(limits.files, 'file')}."
        ) from None
    except (MultiPartException, ValueError, LookupError) as error:
        raise HTTPException(400, f"The multipart body is damaged ({error}).") from error
    except OSError as error:  # a file of over a megabyte is kept on disk
        detail = f"The server cannot store the upload in its temporary folder: {error.strerror}."
        raise HTTPException(507, detail) from error


def _files(form: FormData) -> list[decode.Upload]:
    parts = form.getlist("file")
    if not parts:
        raise HTTPException(
            400, "The request has no field 'file'. Send each image under that name."
        )
    if not all(isinstance(part, UploadFile) for part in parts):
        raise HTTPException(
            400, "The field 'file' must hold each image's content. The server reads no path or URL."
        )
    return [
        decode.Upload(part.filename or "", part.file)
        for part in parts
        if isinstance(part, UploadFile)
    ]


def _check_headers(uploads: list[decode.Upload], limits: Limits) -> None:
    try:
        for upload in uploads:
            decode.identify(upload.file, upload.name, limits.pixels)
    except UnreadableImage as error:
        raise HTTPException(
            413 if isinstance(error, TooManyPixels) else 415, f"{error}."
        ) from error
