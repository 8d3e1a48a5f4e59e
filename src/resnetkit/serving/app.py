"""The server's routes."""

import asyncio
import base64
import contextlib
import hashlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.short_paths import ShortPaths
from resnetkit.results import Prediction
from resnetkit.serving import metrics, uploads
from resnetkit.serving.batching import Batcher, Options
from resnetkit.serving.guards import Guards
from resnetkit.serving.previews import Preview
from resnetkit.web.apps import json_response, new_app

CLIENT_LEFT = 499  # nginx's status for it. Only the metrics see this one.
FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
BODY = {
    "multipart/form-data": {
        "schema": {"type": "object", "required": ["file"], "properties": {"file": FILES}}
    }
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not multipart with files in the field `file`."},
    401: {"description": "The token is missing or wrong."},
    403: {
        "description": "The server is for its own machine, and the request names another host or site."
    },
    408: {"description": "The upload was too slow."},
    413: {"description": "Too many bytes, files or pixels."},
    415: {"description": "A file is not a readable image."},
    500: {"description": "The model cannot run, as when its GPU is out of memory."},
    503: {"description": "The queue is full, or the server is stopping."},
    507: {"description": "The server's temporary folder cannot hold the upload."},
}


@dataclass(frozen=True)
class Answer:
    predictions: list[Prediction]  # in the order of the files
    previews: list[Preview] | None = None  # likewise, if they were asked for


@dataclass(frozen=True)
class Health:
    status: str
    queued: int  # images that wait for the model, and uploads that are still arriving
    images: int  # so far, as are the batches
    batches: int


def build(batcher: Batcher, guards: Guards) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.work())
        yield
        worker.cancel()

    app = new_app(lifespan=lifespan, openapi_url=None, dependencies=[Depends(guards.admit)])
    measured = metrics.Metrics(guards)
    app.add_middleware(metrics.Timing, metrics=measured)
    security = [Depends(HTTPBearer(auto_error=False))] if guards.access.token else []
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
        preview: bool = False,
    ) -> Response:
        """Label one or several image files."""
        guards.authorise(request)
        if "min-score" in request.query_params:
            raise HTTPException(422, "In a query, it is spelt min_score.")
        async with uploads.received(request, guards) as files:
            try:
                answers = await batcher.predict(
                    files, Options(top, min_score, preview), _departure(request)
                )
            except ResnetkitError as error:
                raise HTTPException(500, ShortPaths().text(str(error))) from error
        if answers is None:
            return Response(status_code=CLIENT_LEFT)
        predictions = [prediction for prediction, _ in answers]
        if failed := [f"{one.path}: {one.error}." for one in predictions if one.error]:
            raise HTTPException(415, " ".join(failed))
        measured.count_answers(predictions)
        return json_response(Answer(predictions, [own for _, own in answers if own] or None))

    @app.head("/health", include_in_schema=False)  # which many uptime monitors send
    @app.get("/health")
    async def health() -> Health:
        return Health("ok", guards.queued + len(guards.uploads), batcher.images, batcher.batches)

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=security)
    async def scrape(request: Request) -> Response:
        """Counts and timings in Prometheus's text format."""
        guards.authorise(request)  # they tell the classes, and how often each is seen
        return measured.response()

    @app.get(
        "/openapi.json", include_in_schema=False
    )  # FastAPI's own route would bypass the guards
    async def description() -> Response:
        return json_response(app.openapi())

    @app.get("/", include_in_schema=False)
    async def drop() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})

    return app


async def _departure(request: Request) -> None:
    """Returns when the client has closed its connection."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _policy(page: str) -> str:
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
    return f"default-src 'none'; {allowed}"
