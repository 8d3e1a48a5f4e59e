"""Limits on a request's body."""

import asyncio

from fastapi import HTTPException, Request
from starlette.types import Message


def bounded(request: Request, most_bytes: int, seconds: float) -> Request:
    """The same request, whose body stops at the limits on size and time, whatever its headers say."""
    received = 0
    too_large = HTTPException(413, f"The request is over the limit of {most_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    deadline = asyncio.get_running_loop().time() + seconds

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise HTTPException(408, f"The upload took over {seconds:g} seconds.") from None
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The upload was cut short.")
        received += len(message.get("body", b""))
        if received > most_bytes:
            raise too_large
        return message

    return Request(request.scope, receive)
