"""What a request to the server must pass before it costs anything: the token and the limits."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import HTTPException, Request

from resnetkit.web.bodies import bounded


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 100_000_000
    files: int = 64  # in one request
    pixels: int = 120_000_000  # in one image
    queue: int = 256  # images that are being received or wait for the model
    upload_seconds: float = 120


class Guards:
    def __init__(self, limits: Limits, token: str | None) -> None:
        self.limits, self.token = limits, token
        self.queued = 0

    def authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self.token and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self.token.encode())
        ):
            detail = "This server needs its token. Send the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.queued + count > self.limits.queue:
            detail = f"The queue of {self.limits.queue:,} images is full. Try again shortly."
            raise HTTPException(503, detail, {"Retry-After": "1"})
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    def bounded(self, request: Request) -> Request:
        return bounded(request, self.limits.request_bytes, self.limits.upload_seconds)
