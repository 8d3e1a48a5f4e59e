"""Setting up an HTTP server: its socket, its FastAPI application and its JSON responses."""

import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import to_json
from resnetkit.core.version import VERSION

MAX_PORT = 65535
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    """Return a listening socket. `flags` are what the error suggests if the address is in use."""
    if not host:
        raise ResnetkitError("--host must name an address, and is empty.")
    if not 0 <= port <= MAX_PORT:
        raise ResnetkitError(f"--port must be from 0 to {MAX_PORT}, not {port}.")
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        descriptor = socket.create_server(address[:2], family=family).detach()
        # `create_server` leaves the protocol at 0, and asyncio sets TCP_NODELAY only if it is TCP.
        return socket.socket(family, socket.SOCK_STREAM, protocol, descriptor)
    except (OSError, UnicodeError) as error:
        raise ResnetkitError(
            f"Cannot listen on {host}, port {port}: {error}. Give another {flags}."
        ) from error


def url_of(listener: socket.socket) -> str:
    """Return the URL at which a socket listens."""
    address, port = listener.getsockname()[:2]
    if ":" in address:  # IPv6
        address = f"[{address}]"
    return f"http://{address}:{port}"


def uvicorn_config(app: FastAPI) -> uvicorn.Config:
    """Return settings under which Uvicorn logs only errors, and leaves `logging` as it is."""
    return uvicorn.Config(app, log_config=None, log_level="error", ws="none")


def new_app(**options: Any) -> FastAPI:
    """Return an application with no routes and no telemetry. Its errors are `{"detail": text}`."""
    app = FastAPI(
        title="resnetkit",
        version=VERSION,
        openapi_url=None,  # this route would bypass the application's guards
        docs_url=None,  # these two pages load their scripts from other sites
        redoc_url=None,
        telemetry=NO_TELEMETRY,
        **options,
    )

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        body = {"detail": error.detail}
        return json_response(body, status_code=error.status_code, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        detail = " ".join(f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
        return json_response({"detail": detail}, status_code=422)

    return app


def json_response(value: object, **options: Any) -> Response:
    """Return `value` as JSON. Unlike FastAPI's encoder, this takes names that are not Unicode."""
    return Response(to_json(value), media_type="application/json", **options)
