"""The server's routes."""

import asyncio
import base64
import contextlib
import hashlib
import math
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, Response
from fastapi.security import HTTPBearer
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from resnetkit.core.errors import TooManyPixels, UnreadableImage
from resnetkit.data import decode
from resnetkit.results import Prediction
from resnetkit.serving.batching import Batcher
from resnetkit.serving.guards import Guards, Limits
from resnetkit.web.apps import json_response, new_app

FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
BODY = {"multipart/form-data": {"schema": {"type": "object", "required": ["file"], "properties": {"file": FILES}}}}
REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not multipart with files in the field `file`."},
    401: {"description": "The token is missing or wrong."},
    408: {"description": "The upload was too slow."},
    413: {"description": "Too many bytes, files or pixels."},
    415: {"description": "A file is not a readable image."},
    503: {"description": "The queue is full."},
}


@dataclass(frozen=True)
class Answer:
    predictions: list[Prediction]  # in the order of the files


@dataclass(frozen=True)
class Health:
    status: str
    queued: int
    images: int  # so far, as are the batches
    batches: int


def build(batcher: Batcher, guards: Guards) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.work())
        yield
        worker.cancel()

    app = new_app(lifespan=lifespan)
    security = [Depends(HTTPBearer(auto_error=False))] if guards.token else []
    page = resources.files(__package__).joinpath("drop.html").read_text(encoding="utf-8")

    @app.post(
        "/predict",
        response_model=Answer,
        responses=REFUSALS,
        dependencies=security,
        openapi_extra={"requestBody": {"required": True, "content": BODY}},
    )
    async def predict(
        request: Request,
        top: Annotated[int, Query(ge=1)] = 5,
        min_score: Annotated[float | None, Query(ge=0, le=1)] = None,
    ) -> Response:
        """Label one or several image files."""
        guards.authorise(request)
        if "min-score" in request.query_params:
            raise HTTPException(422, "In a query, it is spelt min_score.")
        with guards.places(1):
            async with _form(guards.bounded(request), guards.limits) as form:
                uploads = await run_in_threadpool(_uploads, form, guards.limits)
                with guards.places(len(uploads) - 1):
                    predictions = await batcher.predict(uploads, top, min_score)
        if failed := [f"{one.path}: {one.error}." for one in predictions if one.error]:
            raise HTTPException(415, " ".join(failed))
        return json_response(Answer(predictions))

    @app.get("/health")
    async def health() -> Health:
        return Health("ok", guards.queued, batcher.images, batcher.batches)

    @app.get("/", include_in_schema=False)
    async def drop() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})

    return app


class _TooManyFiles(MultiPartException):
    pass


class _Parser(MultiPartParser):
    """Starlette's own parser raises one type for every fault, and too many files need a status of their own."""

    def __init__(self, request: Request, limits: Limits) -> None:
        super().__init__(request.headers, request.stream(), max_files=math.inf, max_fields=limits.files)
        self.most_files = limits.files

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if self._current_files > self.most_files:
            raise _TooManyFiles("too many files")


@contextlib.asynccontextmanager
async def _form(request: Request, limits: Limits) -> AsyncIterator[FormData]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(400, "Send images as multipart/form-data in the field 'file', as curl -F file=@a.jpg does.")
    try:
        form = await _Parser(request, limits).parse()
    except _TooManyFiles:
        raise HTTPException(413, f"The request is over the limit of {limits.files} files.") from None
    except (MultiPartException, ValueError, LookupError) as error:
        raise HTTPException(400, f"The multipart body is damaged ({error}).") from error
    try:
        yield form
    finally:
        await form.close()


def _uploads(form: FormData, limits: Limits) -> list[decode.Upload]:
    """The files, once their headers show images within the limit."""
    parts = form.getlist("file")
    if not parts:
        raise HTTPException(400, "The request has no field 'file'. Send each image under that name.")
    if not all(isinstance(part, UploadFile) for part in parts):
        raise HTTPException(400, "The field 'file' must hold each image's content. The server reads no path or URL.")
    uploads = [decode.Upload(part.filename or "", part.file) for part in parts if isinstance(part, UploadFile)]
    try:
        for upload in uploads:
            decode.identify(upload.file, upload.name, limits.pixels)
    except UnreadableImage as error:
        raise HTTPException(413 if isinstance(error, TooManyPixels) else 415, f"{error}.") from error
    return uploads


def _policy(page: str) -> str:
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src blob: data:; connect-src 'self'"
    return f"default-src 'none'; {allowed}"
