"""The server's routes, and running it until it is stopped."""

import asyncio
import base64
import contextlib
import hashlib
import re
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.core.short_paths import ShortPaths
from resnetkit.results import Prediction, Served
from resnetkit.serving.access import Access
from resnetkit.serving.batching import AnswerOptions, Preview, RequestBatcher
from resnetkit.serving.metrics import RequestTimer, ServerMetrics
from resnetkit.serving.uploads import UploadLimits, UploadReceiver
from resnetkit.tasks.predictor import Predictor
from resnetkit.web.server import json_response, listen, new_app, url_of, uvicorn_config

CLIENT_LEFT = 499  # nginx's status for a closed connection. Only the metrics see it.

# What OpenAPI says of /predict. FastAPI cannot infer it, since the route reads the body itself.
FILES_SCHEMA = {"type": "array", "items": {"type": "string", "format": "binary"}}
FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": FILES_SCHEMA}}
PREDICT_BODY = {"required": True, "content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}
PREDICT_ERRORS = {
    400: "The body is not multipart with files in the field `file`.",
    401: "The token is missing or wrong.",
    403: "The server is for its own machine, and the request names another host or site.",
    408: "The upload was too slow.",
    413: "Too many bytes, files or pixels.",
    415: "A file is not a readable image.",
    500: "The model cannot run, as when its GPU is out of memory.",
    503: "The queue is full, or the server is stopping.",
    507: "The server's temporary folder cannot hold the upload.",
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


def run(
    predictor: Predictor[Any, Any],
    limits: UploadLimits,
    access: Access,
    host: str,
    port: int,
    reporter: Reporter,
) -> Served:
    """Serve until Ctrl-C or SIGTERM, and return what was served."""
    batcher = RequestBatcher(predictor)
    receiver = UploadReceiver(limits)
    with listen(host, port) as listener:
        url = url_of(listener)
        # Uvicorn raises the signal again once it has shut down.
        with contextlib.suppress(KeyboardInterrupt):
            access = access.for_address(listener.getsockname()[0], reporter)
            config = uvicorn_config(build_app(batcher, receiver, access))
            reporter.note(f"Serving at {url}")
            _Server(config, receiver).run([listener])
    return Served(url=url, images=batcher.images, batches=batcher.batches, notes=reporter.notes)


class _Server(uvicorn.Server):
    """Cuts slow uploads short on shutdown. Uvicorn alone would wait for every one of them."""

    def __init__(self, config: uvicorn.Config, receiver: UploadReceiver) -> None:
        super().__init__(config)
        self.receiver = receiver

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.receiver.stop()
        await super().shutdown(sockets)


def build_app(batcher: RequestBatcher, receiver: UploadReceiver, access: Access) -> FastAPI:
    """Return the application. Its routes' docstrings appear in /openapi.json."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run_forever())
        yield
        worker.cancel()

    app = new_app(lifespan=lifespan, dependencies=[Depends(access.check_origin)])
    metrics = ServerMetrics(receiver)
    app.add_middleware(RequestTimer, metrics=metrics)
    # This only tells OpenAPI of the token. `check_token` enforces it.
    security = [Depends(HTTPBearer(auto_error=False))] if access.token else []
    page = resources.files(__package__).joinpath("drop.html").read_text(encoding="utf-8")

    @app.post(
        "/predict",
        response_model=Answer,
        responses={status: {"description": text} for status, text in PREDICT_ERRORS.items()},
        dependencies=security,
        openapi_extra={"requestBody": PREDICT_BODY},
    )
    async def predict(
        request: Request,
        top: Annotated[int, Query(ge=1)] = 5,
        min_score: Annotated[float | None, Query(ge=0, le=1)] = None,
        preview: bool = False,
    ) -> Response:
        """Label one or several image files."""
        access.check_token(request)
        if "min-score" in request.query_params:
            raise HTTPException(422, "In a query, it is spelt min_score.")
        options = AnswerOptions(top, min_score, preview)
        async with receiver.receive(request) as uploads:
            try:
                answers = await batcher.predict(uploads, options, _wait_for_disconnect(request))
            except ResnetkitError as error:
                raise HTTPException(500, ShortPaths().text(str(error))) from error
        if answers is None:
            return Response(status_code=CLIENT_LEFT)
        predictions = [answer.prediction for answer in answers]
        _refuse_unreadable(predictions)
        metrics.count_answers(predictions)
        previews = [answer.preview for answer in answers if answer.preview]
        return json_response(Answer(predictions, previews or None))

    @app.head("/health", include_in_schema=False)  # which many uptime monitors send
    @app.get("/health")
    async def health() -> Health:
        queued = receiver.queued_images + receiver.arriving_uploads
        return Health("ok", queued, batcher.images, batcher.batches)

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=security)
    async def scrape(request: Request) -> Response:
        """Counts and timings in Prometheus's text format."""
        access.check_token(request)  # the metrics name the classes, and how often each is seen
        return metrics.response()

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(app.openapi())

    @app.get("/", include_in_schema=False)
    async def drop_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _security_policy(page)})

    return app


async def _wait_for_disconnect(request: Request) -> None:
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            return


def _refuse_unreadable(predictions: list[Prediction]) -> None:
    """Refuse the whole request if a file had a sound header, but failed to decode."""
    errors = []
    for prediction in predictions:
        if prediction.error:
            errors.append(f"{prediction.path}: {prediction.error}.")
    if errors:
        raise HTTPException(415, " ".join(errors))


def _security_policy(page: str) -> str:
    """Return a policy that lets `page` run only its inline script, and call only this server."""
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'"
    )
