"""Keeping other sites' pages, open in the user's browser, from reading the photos or writing the labels."""

import re

from fastapi import HTTPException, Request

# A site can point its own name at 127.0.0.1, so only these names are answered. A tunnel may change the port.
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
POLICY = "script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'"
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; {POLICY}; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def own_page_only(request: Request) -> None:
    headers, host = request.headers, request.headers.get("host", "")
    if not LOOPBACK.fullmatch(host):
        raise HTTPException(403, "This page answers only at 127.0.0.1 or localhost.")
    follows_link = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
    foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not follows_link
    if foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "Requests from another site's page are refused.")
    # A browser that sends none of those headers still cannot send this type across sites without asking first.
    if request.method == "POST" and headers.get("content-type", "").partition(";")[0] != "application/json":
        raise HTTPException(415, "The body must be application/json.")
