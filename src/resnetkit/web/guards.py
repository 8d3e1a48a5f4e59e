"""Checks on a request: that another site's page did not send it, and that its body is bounded."""

import asyncio
import re

from fastapi import HTTPException, Request
from starlette.types import Message

# A site can point its own name at 127.0.0.1, so only these names are answered.
# Any port is allowed, since a tunnel may change it.
LOOPBACK = re.compile(r"(127(\.\d{1,3}){3}|localhost|\[::1\])(:\d+)?", re.IGNORECASE)

# For responses that other sites' pages must not embed, frame or read.
PRIVATE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def require_same_origin(request: Request) -> None:
    """Refuse a request that names a host other than this machine, or comes from another site."""
    headers = request.headers
    host = headers.get("host", "")
    if not LOOPBACK.fullmatch(host):
        raise HTTPException(403, "This server answers only at 127.0.0.1 or localhost.")
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    follows_link = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
    has_other_origin = headers.get("origin") not in (None, f"http://{host}")
    if has_other_origin or (is_cross_site and not follows_link):
        raise HTTPException(403, "Requests from another site's page are refused.")


async def require_json(request: Request) -> None:
    """Refuse a POST that is not JSON.

    This covers browsers that send none of the headers that `require_same_origin` reads: no page
    can send JSON across sites without the server's permission.
    """
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if request.method == "POST" and content_type != "application/json":
        raise HTTPException(415, "The body must be application/json.")


def with_body_limits(request: Request, max_bytes: int, max_seconds: float) -> Request:
    """Return `request` with a body that raises at either limit, whatever its headers say."""
    too_large = HTTPException(413, f"The request is over the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    deadline = asyncio.get_running_loop().time() + max_seconds
    received_bytes = 0

    async def receive() -> Message:
        nonlocal received_bytes
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise HTTPException(408, f"The upload took over {max_seconds:g} seconds.") from None
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The upload was cut short.")
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise too_large
        return message

    return Request(request.scope, receive)
