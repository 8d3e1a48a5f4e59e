"""The page's routes. They are for the page alone, and may change with it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import resources
from typing import Literal, TypeVar

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.core.files import explain, from_json
from resnetkit.labelling.decisions import Change, Conflict
from resnetkit.labelling.session import Session, View
from resnetkit.web import guards
from resnetkit.web.server import json_response, new_app

MOST_BYTES, MOST_SECONDS = 1_000_000, 30  # of a request's body
SIDES = {"small": 480, "large": 1600}
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


@dataclass(frozen=True, kw_only=True)
class Body:
    table: str | None = None  # the one that the page believes it is writing


@dataclass(frozen=True, kw_only=True)
class GridRequest(Body):
    view: View = "next"
    only: str | None = None


@dataclass(frozen=True, kw_only=True)
class PhotosRequest(Body):
    names: list[str]


@dataclass(frozen=True, kw_only=True)
class DecisionsRequest(Body):
    changes: list[Change]


@dataclass(frozen=True, kw_only=True)
class ClassRequest(Body):
    """Without `old` the class is added, and without `new` it is removed."""

    old: str | None
    new: str | None
    may_merge: bool = False  # if another class has the new name


@dataclass(frozen=True, kw_only=True)
class UndoMergeRequest(Body):
    merge: str


B = TypeVar("B", bound=Body)


def build(session: Session) -> FastAPI:
    app = new_app(dependencies=[Depends(guards.require_same_origin), Depends(guards.require_json)])
    decisions = session.decisions
    page = {
        file.name: file.read_bytes()
        for file in resources.files(__package__).joinpath("page").iterdir()
    }

    def grid(body: GridRequest) -> dict[str, object]:
        return {"grid": session.grid(body.view, body.only), "summary": session.summary()}

    def cards(body: PhotosRequest) -> dict[str, object]:
        return {"cards": session.cards(body.names), "summary": session.summary()}

    def summary(body: PhotosRequest) -> dict[str, object]:
        session.summary(refit=True)
        with session.lock:
            return {"summary": session.summary(), "marks": list(map(decisions.mark, body.names))}

    def decide(body: DecisionsRequest) -> dict[str, object]:
        if unknown := [
            change.name for change in body.changes if change.name not in session.photos.positions
        ]:
            raise Conflict(f"{unknown[0]} is not one of the photos. Reload the page.")
        with session.lock:
            decisions.apply(body.changes)
        return {"summary": session.summary()}

    def change_class(body: ClassRequest) -> dict[str, object]:
        name = merge = None
        with session.lock:
            if body.old is None:
                name = decisions.add_class(body.new or "")
            elif body.new is None:
                decisions.remove_class(body.old)
            else:
                name = decisions.other_class_named(body.new, body.old)
                if name is None:
                    name = decisions.rename_class(body.old, body.new)
                elif body.may_merge:
                    merge = decisions.merge_class(body.old, name)
                else:
                    raise Conflict(f"There is already a class named '{name}'.")
        return {"name": name, "merge": merge, "summary": session.summary()}

    def undo_merge(body: UndoMergeRequest) -> dict[str, object]:
        with session.lock:
            decisions.undo_merge(body.merge)
        return {"summary": session.summary()}

    table = str(decisions.table.path)
    app.post("/grid")(_route(GridRequest, grid, table))
    app.post("/cards")(_route(PhotosRequest, cards, table))
    app.post("/summary")(_route(PhotosRequest, summary, table))
    app.post("/decisions")(_route(DecisionsRequest, decide, table))
    app.post("/classes")(_route(ClassRequest, change_class, table))
    app.post("/undo-merge")(_route(UndoMergeRequest, undo_merge, table))

    @app.get("/photo")
    def photo(name: str, size: Literal["small", "large"] = "small") -> Response:
        try:
            return Response(
                session.photos.picture(name, SIDES[size]),
                headers=guards.PRIVATE_HEADERS,
                media_type="image/jpeg",
            )
        except UnreadableImage as error:
            raise HTTPException(404, f"{name}: {error.reason}.", guards.PRIVATE_HEADERS) from error

    @app.get("/")
    @app.get("/{name}")
    async def part_of_page(name: str = "index.html") -> Response:
        if name not in page:
            raise HTTPException(404, "There is no such page.")
        return Response(
            page[name],
            headers=guards.PRIVATE_HEADERS,
            media_type=MEDIA_TYPES[name.rpartition(".")[2]],
        )

    return app


def _route(
    kind: type[B], answer: Callable[[B], object], table: str
) -> Callable[[Request], Awaitable[Response]]:
    """FastAPI would read a body of any length, and before the guards have seen the request."""

    async def route(request: Request) -> Response:
        try:
            body = from_json(
                await guards.with_body_limits(request, MOST_BYTES, MOST_SECONDS).body(), kind
            )
        except (ValueError, RecursionError) as error:
            raise HTTPException(422, f"{explain(error)}.") from error
        if body.table not in (None, table):
            raise HTTPException(410, "The server now writes another table. Reload the page.")
        try:
            return json_response(
                await run_in_threadpool(answer, body), headers=guards.PRIVATE_HEADERS
            )
        except ResnetkitError as error:
            raise HTTPException(409 if isinstance(error, Conflict) else 400, str(error)) from error

    return route
