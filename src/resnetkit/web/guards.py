"""Keeping other sites' pages, open in the user's browser, from using a server on loopback."""

import re

from fastapi import HTTPException, Request

# A site can point its own name at 127.0.0.1, so only these names are answered. A tunnel may change the port.
LOOPBACK = re.compile(r"(127(\.\d{1,3}){3}|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
POLICY = "script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'"
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; {POLICY}; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def own_page_only(request: Request) -> None:
    """Refuse a request that names another host than this machine, or that another site's page has sent."""
    headers, host = request.headers, request.headers.get("host", "")
    if not LOOPBACK.fullmatch(host):
        raise HTTPException(403, "This server answers only at 127.0.0.1 or localhost.")
    follows_link = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
    foreign = (
        headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not follows_link
    )
    if foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "Requests from another site's page are refused.")


async def own_page_with_json_only(request: Request) -> None:
    """Refuse what `own_page_only` does, and also any body that is not JSON."""
    await own_page_only(request)
    # A browser that sends none of those headers still cannot send this type across sites without asking first.
    if (
        request.method == "POST"
        and request.headers.get("content-type", "").partition(";")[0] != "application/json"
    ):
        raise HTTPException(415, "The body must be application/json.")
