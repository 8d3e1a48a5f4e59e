"""Serving the labelling page on loopback. The routes are for that page alone, and change with it.

Each POST route takes one of the dataclasses below as JSON, and answers with a JSON object that
has the session's `summary`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal, TypeVar

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.files import PathLike, explain, from_json
from resnetkit.core.progress import Reporter
from resnetkit.labelling.decisions import Conflict, MarkChange
from resnetkit.labelling.session import LabellingSession, ViewName, open_session
from resnetkit.results import LabelResult
from resnetkit.runtime import Runtime
from resnetkit.web.guards import (
    PRIVATE_HEADERS,
    require_json,
    require_same_origin,
    with_body_limits,
)
from resnetkit.web.server import json_response, listen, new_app, url_of, uvicorn_config

HOST = "127.0.0.1"
MAX_BODY_BYTES = 1_000_000
MAX_BODY_SECONDS = 30
PICTURE_SIDES = {"small": 480, "large": 1600}
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


@dataclass(frozen=True, kw_only=True)
class PageRequest:
    table: str | None = None  # the one that the page believes it is writing


@dataclass(frozen=True, kw_only=True)
class GridRequest(PageRequest):
    view: ViewName = "next"
    only: str | None = None


@dataclass(frozen=True, kw_only=True)
class PhotosRequest(PageRequest):
    names: list[str]


@dataclass(frozen=True, kw_only=True)
class DecisionsRequest(PageRequest):
    changes: list[MarkChange]


@dataclass(frozen=True, kw_only=True)
class ClassRequest(PageRequest):
    """Renames a class. Without `old` the class is added, and without `new` it is removed."""

    old: str | None
    new: str | None
    may_merge: bool = False  # if another class has the new name


@dataclass(frozen=True, kw_only=True)
class UndoMergeRequest(PageRequest):
    merge: str


RequestType = TypeVar("RequestType", bound=PageRequest)
Reply = dict[str, object]


def run(
    folder: Path, out: Path, model: PathLike, port: int, runtime: Runtime, reporter: Reporter
) -> LabelResult:
    """Serve the page for the photos in `folder`, until Ctrl-C or SIGTERM."""
    with (
        listen(HOST, port, "--port") as listener,
        open_session(folder, out, model, runtime, reporter) as session,
    ):
        config = uvicorn_config(build_app(session))
        # Uvicorn raises the signal again once it has shut down.
        with contextlib.suppress(KeyboardInterrupt):
            reporter.note(f"Ctrl-C stops, and loses nothing. Label at {url_of(listener)}")
            uvicorn.Server(config).run([listener])
    labelled = len(session.decisions.table_labels)
    return LabelResult(out=str(out), labelled=labelled, notes=reporter.notes)


def build_app(session: LabellingSession) -> FastAPI:
    """Return the application: the page's files, the photos, and the routes that the page calls."""
    app = new_app(dependencies=[Depends(require_same_origin), Depends(require_json)])
    _add_post_route(app, session, "/grid", GridRequest, _grid)
    _add_post_route(app, session, "/cards", PhotosRequest, _cards)
    _add_post_route(app, session, "/summary", PhotosRequest, _summary)
    _add_post_route(app, session, "/decisions", DecisionsRequest, _decide)
    _add_post_route(app, session, "/classes", ClassRequest, _change_class)
    _add_post_route(app, session, "/undo-merge", UndoMergeRequest, _undo_merge)
    page_folder = resources.files(__package__).joinpath("page")
    page_files = {file.name: file.read_bytes() for file in page_folder.iterdir()}

    @app.get("/photo")
    def photo(name: str, size: Literal["small", "large"] = "small") -> Response:
        try:
            jpeg = session.photos.picture(name, PICTURE_SIDES[size])
        except UnreadableImage as error:
            raise HTTPException(404, f"{name}: {error.reason}.", PRIVATE_HEADERS) from error
        return Response(jpeg, headers=PRIVATE_HEADERS, media_type="image/jpeg")

    @app.get("/")
    @app.get("/{name}")
    async def page_file(name: str = "index.html") -> Response:
        if name not in page_files:
            raise HTTPException(404, "There is no such page.")
        media_type = MEDIA_TYPES[Path(name).suffix]
        return Response(page_files[name], headers=PRIVATE_HEADERS, media_type=media_type)

    return app


def _add_post_route(
    app: FastAPI,
    session: LabellingSession,
    path: str,
    request_type: type[RequestType],
    handle: Callable[[LabellingSession, RequestType], Reply],
) -> None:
    """Add a route that parses its body, and calls `handle` on a worker thread.

    Left to itself, FastAPI would read a body of any length, and before the guards had run.
    """

    @app.post(path)
    async def route(request: Request) -> Response:
        try:
            content = await with_body_limits(request, MAX_BODY_BYTES, MAX_BODY_SECONDS).body()
            body = from_json(content, request_type)
        except (ValueError, RecursionError) as error:
            raise HTTPException(422, f"{explain(error)}.") from error
        if body.table not in (None, str(session.decisions.table.path)):
            raise HTTPException(410, "The server now writes another table. Reload the page.")
        try:
            reply = await run_in_threadpool(handle, session, body)
        except Conflict as error:
            raise HTTPException(409, str(error)) from error
        except ResnetkitError as error:
            raise HTTPException(400, str(error)) from error
        return json_response(reply, headers=PRIVATE_HEADERS)


def _grid(session: LabellingSession, request: GridRequest) -> Reply:
    return {"grid": session.grid(request.view, request.only), "summary": session.summary()}


def _cards(session: LabellingSession, request: PhotosRequest) -> Reply:
    return {"cards": session.cards(request.names), "summary": session.summary()}


def _summary(session: LabellingSession, request: PhotosRequest) -> Reply:
    """Answer the page's polling with a fresh estimate, and the marks of the photos on it."""
    session.refit()
    with session.lock:
        summary = session.summary()
        marks = [session.decisions.mark(name) for name in request.names]
    return {"summary": summary, "marks": marks}


def _decide(session: LabellingSession, request: DecisionsRequest) -> Reply:
    for change in request.changes:
        if change.name not in session.photos.positions:
            raise Conflict(f"{change.name} is not one of the photos. Reload the page.")
    with session.lock:
        session.decisions.apply(request.changes)
    return {"summary": session.summary()}


def _change_class(session: LabellingSession, request: ClassRequest) -> Reply:
    """Answer with the class's new `name`, and the id of the `merge` if it was one."""
    decisions = session.decisions
    name = None
    merge_id = None
    with session.lock:
        if request.old is None:
            name = decisions.add_class(request.new or "")
        elif request.new is None:
            decisions.remove_class(request.old)
        else:
            name = decisions.merge_target(request.old, request.new)
            if name is None:
                name = decisions.rename_class(request.old, request.new)
            elif request.may_merge:
                merge_id = decisions.merge_class(request.old, name)
            else:
                raise Conflict(f"There is already a class named '{name}'.")
    return {"name": name, "merge": merge_id, "summary": session.summary()}


def _undo_merge(session: LabellingSession, request: UndoMergeRequest) -> Reply:
    with session.lock:
        session.decisions.undo_merge(request.merge)
    return {"summary": session.summary()}
