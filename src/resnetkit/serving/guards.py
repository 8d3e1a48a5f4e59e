"""What a request to the server must pass before it costs anything: the access and the limits."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.types import Message

from resnetkit.core.errors import counted
from resnetkit.serving.access import TOKEN_VARIABLE, Access
from resnetkit.web.bodies import bounded
from resnetkit.web.guards import own_page_only

RETRY = {"Retry-After": "1"}


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 100_000_000
    files: int = 64  # in one request
    pixels: int = 120_000_000  # in one image
    queue: int = 256  # images that wait for the model
    upload_seconds: float = 120
    arriving_bytes: int = 1_000_000_000  # of all unfinished uploads together
    stopping_seconds: float = 3  # that uploads get to finish, once the server is told to stop


class Guards:
    """An upload takes its places in the queue only once it is whole, so stalled ones keep nobody out."""

    def __init__(self, limits: Limits, access: Access) -> None:
        self.limits, self.access = limits, access
        self.queued = self.arriving_bytes = 0
        self.uploads: set[asyncio.Timeout] = set()  # one for each that is arriving
        self._stop_at: float | None = None

    async def admit(self, request: Request) -> None:
        """Refuse other host names and other sites' pages, if the server is for this machine alone."""
        if not self.access.local_only:
            return
        try:
            await own_page_only(request)
        except HTTPException as refusal:
            remedy = f"To serve through a proxy, set {TOKEN_VARIABLE} or give --open-to-all."
            raise HTTPException(refusal.status_code, f"{refusal.detail} {remedy}") from None

    def authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else ""
        if self.access.token and not secrets.compare_digest(
            given.encode(), self.access.token.encode()
        ):
            missing = "This server needs its token. Send the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(
                401, "Wrong token." if given else missing, {"WWW-Authenticate": "Bearer"}
            )

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        self._require_room(count)
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    @contextlib.asynccontextmanager
    async def receiving(self, request: Request) -> AsyncIterator[Request]:
        """The same request, whose body is read in here under the limits."""
        self._require_room(1)
        limited, received = (
            bounded(request, self.limits.request_bytes, self.limits.upload_seconds),
            0,
        )

        async def receive() -> Message:
            nonlocal received
            message = await limited.receive()
            received += (length := len(message.get("body", b"")))
            self.arriving_bytes += length
            if self.arriving_bytes > self.limits.arriving_bytes:
                raise HTTPException(
                    503, "Too many large uploads are arriving at once. Try again shortly.", RETRY
                )
            return message

        timeout = asyncio.timeout_at(self._stop_at)
        try:
            async with timeout:
                self.uploads.add(timeout)
                yield Request(request.scope, receive)
        except TimeoutError:
            raise HTTPException(
                503, "The server stopped before the upload was whole.", RETRY
            ) from None
        finally:
            self.uploads.discard(timeout)
            self.arriving_bytes -= received

    def stop_receiving(self) -> None:
        self._stop_at = asyncio.get_running_loop().time() + self.limits.stopping_seconds
        for timeout in self.uploads:
            timeout.reschedule(self._stop_at)

    def _require_room(self, count: int) -> None:
        if self.queued + count > self.limits.queue:
            detail = (
                f"The queue of {counted(self.limits.queue, 'image')} is full. Try again shortly."
            )
            raise HTTPException(503, detail, RETRY)
