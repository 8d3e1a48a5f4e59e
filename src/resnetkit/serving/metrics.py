"""What `GET /metrics` tells Prometheus.

No label's value comes from a client, so the number of series is bounded.
"""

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
from resnetkit.serving.uploads import UploadReceiver

MAX_CLASS_SERIES = 1000  # the first classes to be answered get a series, and the rest share OTHER
OTHER = "(other)"
LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)  # seconds
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class ServerMetrics:
    def __init__(self, receiver: UploadReceiver) -> None:
        self._registry = CollectorRegistry()  # the default registry belongs to the host program
        self._classes_with_series: set[str] = set()
        ProcessCollector(registry=self._registry)

        self._requests = self._counter("requests", "Requests.", "route", "status")
        self._latency = Histogram(
            "resnetkit_request_seconds",
            "A request's time, upload included.",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=self._registry,
        )
        queued = self._gauge("queued_images", "Images that wait or run.")
        queued.set_function(lambda: receiver.queued_images)
        uploads = self._gauge("uploads", "Uploads still arriving.")
        uploads.set_function(lambda: receiver.arriving_uploads)
        self._images = self._counter("images", "Images that were answered.")
        self._answers = self._counter("answers", "Labels given, or objects found.", "label")
        self._unlabelled = self._counter("unlabelled_images", "Images with no label or object.")
        self._unfamiliar = self._counter("unfamiliar_images", "Images unlike the training images.")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def count_answers(self, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            self._images.inc()
            if prediction.unfamiliar:
                self._unfamiliar.inc()
            classes = _answered_classes(prediction)
            if not classes:
                self._unlabelled.inc()
            for name in classes:
                self._count_class(name)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=TEXT_FORMAT)

    def _count_class(self, name: str) -> None:
        if len(self._classes_with_series) < MAX_CLASS_SERIES:
            self._classes_with_series.add(name)
        series = OTHER
        if name in self._classes_with_series:
            series = name.encode(errors="backslashreplace").decode()  # it may not be valid Unicode
        self._answers.labels(series).inc()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"resnetkit_{name}", description, labels, registry=self._registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"resnetkit_{name}", description, registry=self._registry)


def _answered_classes(prediction: Prediction) -> list[str]:
    """Return the class of each object, region or label, or else the one label."""
    if prediction.masks:
        return list(prediction.masks)
    if prediction.label is None:
        return []
    answers = prediction.objects or prediction.labels
    if answers:
        return [answer.label for answer in answers]
    return [prediction.label]


class RequestTimer:
    """ASGI middleware that counts and times each request."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self.app = app
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        status = 500  # if an exception comes before any response

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note_status)
        finally:
            if scope["type"] == "http":
                route = scope["route"].path if "route" in scope else OTHER
                self.metrics.count_request(route, status, time.perf_counter() - start)
