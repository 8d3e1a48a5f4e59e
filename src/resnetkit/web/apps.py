"""A FastAPI application that reports to nobody, and whose refusals are JSON with one sentence."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException as Refusal

from resnetkit.core.files import to_json
from resnetkit.core.version import VERSION


def new_app(**options: Any) -> FastAPI:
    # FastAPI's own pages of documentation load their scripts from elsewhere.
    silent: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(
        title="resnetkit",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        telemetry=silent,
        **options,
    )

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return json_response(
            {"detail": refusal.detail}, status_code=refusal.status_code, headers=refusal.headers
        )

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        faults = " ".join(f"{one['loc'][-1]}: {one['msg']}." for one in error.errors())
        return json_response({"detail": faults}, status_code=422)

    return app


def json_response(value: object, **options: Any) -> Response:
    """Our own encoder, which can escape a file name that is not valid Unicode."""
    return Response(to_json(value), media_type="application/json", **options)
