"""What `GET /metrics` tells Prometheus. No label's value comes from a client, so the number of series is bounded."""

import time
from collections.abc import Sequence

from fastapi.responses import Response
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from resnetkit.results import Prediction
from resnetkit.serving.guards import Guards

MOST_CLASSES = 1000  # that get a series of their own, in the order in which they are first answered
OTHER = "(other)"
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, guards: Guards) -> None:
        self.registry = own = (
            CollectorRegistry()
        )  # the library's default one belongs to the host program
        ProcessCollector(registry=own)
        self.requests = Counter(
            "resnetkit_requests", "Requests.", ["route", "status"], registry=own
        )
        self.latency = Histogram(
            "resnetkit_request_seconds",
            "A request's time, upload included.",
            ["route"],
            buckets=SECONDS,
            registry=own,
        )
        Gauge("resnetkit_queued_images", "Images that wait or run.", registry=own).set_function(
            lambda: guards.queued
        )
        Gauge("resnetkit_uploads", "Uploads still arriving.", registry=own).set_function(
            lambda: len(guards.uploads)
        )
        self.images = Counter("resnetkit_images", "Images that were answered.", registry=own)
        self.answers = Counter(
            "resnetkit_answers", "Labels given, or objects found.", ["label"], registry=own
        )
        self.unlabelled = Counter(
            "resnetkit_unlabelled_images", "Images with no label or object.", registry=own
        )
        self.unfamiliar = Counter(
            "resnetkit_unfamiliar_images", "Images unlike the training images.", registry=own
        )
        self._classes: set[str] = set()

    def count_answers(self, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            self.images.inc()
            self.unfamiliar.inc(bool(prediction.unfamiliar))
            if prediction.label is None:
                self.unlabelled.inc()
                continue
            for label in [one.label for one in prediction.objects or prediction.labels or ()] or [
                prediction.label
            ]:
                self.answers.labels(self._series(label)).inc()

    def response(self) -> Response:
        return Response(generate_latest(self.registry), media_type=TEXT_FORMAT)

    def _series(self, label: str) -> str:
        if len(self._classes) < MOST_CLASSES:
            self._classes.add(label)
        return label.encode(errors="backslashreplace").decode() if label in self._classes else OTHER


class Timing:
    """Middleware that counts and times each request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500  # if an exception comes before any response

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            if scope["type"] == "http":
                route = scope["route"].path if "route" in scope else OTHER
                self.metrics.requests.labels(route, status).inc()
                self.metrics.latency.labels(route).observe(time.perf_counter() - started)
