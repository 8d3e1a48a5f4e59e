"""What other programs write about whole images, as plain tables: Label Studio, CVAT and our own `predict`."""

import contextlib
import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.names import split_of
from resnetkit.data.readers.sheets import Row, Sheet
from resnetkit.data.readers.tables.cells import unescaped
from resnetkit.data.readers.tables.locating import Locator
from resnetkit.data.readers.tables.records import Records

STUDIO_COLUMNS = {
    "annotation_id",
    "annotator",
    "created_at",
    "updated_at",
    "lead_time",
    "id",
    "agreement",
}
STUDIO_SHAPES = ("rectangle", "polygon", "brush", "keypoint", "ellipse", "labels", "bitmask")
PREDICT_COLUMNS = ["path", "label", "score", "error"]


class _Result(BaseModel):
    type: str
    from_name: str = ""
    value: dict[str, JsonValue] = {}


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(BaseModel):
    data: dict[str, JsonValue]
    annotations: list[_Annotation]


def is_studio_json(records: Records) -> bool:
    return bool(records) and {"data", "annotations"} <= set(records[0][1])


def studio_json(path: Path, records: Records) -> Sheet | None:
    """Label Studio's full export, with the columns of its CSV export; or None if it has shapes."""
    try:
        tasks = TypeAdapter(list[_Task]).validate_python([record for _, record in records])
    except ValidationError as error:
        raise ResnetkitError(
            f"{path} is not a whole Label Studio export: {explain(error)}"
        ) from error
    results = [
        result for task in tasks for annotation in task.annotations for result in annotation.result
    ]
    questions = {result.from_name for result in results if result.type in ("choices", "taxonomy")}
    if not questions or any(result.type.startswith(STUDIO_SHAPES) for result in results):
        return None
    rows = []
    for number, task in enumerate(tasks, 1):
        texts = [value for value in task.data.values() if isinstance(value, str)]
        image = next(
            (text for text in texts if is_image(_studio_path(text))),
            str(task.data.get("image", "")),
        )
        for annotation in [one for one in task.annotations if not one.was_cancelled] or [
            _Annotation()
        ]:
            # With several questions, "yes" alone would not say which one it answers.
            chosen = [
                f"{result.from_name}: {label}" if len(questions) > 1 else label
                for result in annotation.result
                for label in _choices(result.value)
            ]
            rows.append((number, [image, json.dumps(chosen)]))
    return Sheet(["image", "label"], rows)


def _choices(value: object) -> list[str]:
    if isinstance(value, list):
        return [label for one in value for label in _choices(one)]
    if not isinstance(value, dict):
        return [str(value)] if value else []
    paths = value.get("taxonomy") or []
    return _choices(value.get("choices")) + [
        "/".join(_choices(path)) for path in paths if isinstance(paths, list)
    ]


def _studio_path(url: str) -> str:
    """Local storage is served as /data/local-files/?d=PATH, and cloud storage as a URL that may have a query."""
    return unquote(url.partition("?d=")[2] or url.partition("?")[0])


def is_studio_table(sheet: Sheet) -> bool:
    return {"annotation_id", "annotator"} <= set(sheet.header)


def studio_table(sheet: Sheet, locator: Locator, reporter: Reporter) -> Sheet:
    """Without the bookkeeping columns, and with one row for each image. If annotators disagree, it has no label."""
    kept = [index for index, heading in enumerate(sheet.header) if heading not in STUDIO_COLUMNS]
    rows = [(line, [cells[index] for index in kept]) for line, cells in sheet.rows]
    image = next(
        (at for _, cells in rows for at, cell in enumerate(cells) if is_image(_studio_path(cell))),
        0,
    )
    answers: dict[str, list[Row]] = defaultdict(list)
    for line, cells in rows:
        answers[cells[image]].append(
            (line, [_studio_cell(cell) for at, cell in enumerate(cells) if at != image])
        )
    merged, disputed = [], []
    for url, own in answers.items():
        name = _studio_path(url)
        if "/upload/" in name and not locator.could_name(
            name
        ):  # an upload gets 8 random digits in front of its name
            name = re.sub(r"^[0-9a-f]{8}-", "", name.rpartition("/")[2])
        line, cells = next((row for row in own if any(row[1])), own[0])
        if any(any(other) and other != cells for _, other in own):
            disputed.append(name.rpartition("/")[2])
        else:
            merged.append(
                (
                    line,
                    [name if locator.could_name(name) and "/" not in name else f"/{name}", *cells],
                )
            )
    if disputed:
        reporter.note(f"Left out, because their annotations disagree: {listing(disputed)}.")
    return Sheet(
        ["path", *(sheet.header[index] for at, index in enumerate(kept) if at != image)], merged
    )


def _studio_cell(cell: str) -> str:
    """One choice is plain text, and several are JSON."""
    labels = _choices(cell)
    with contextlib.suppress(ValueError, RecursionError):
        labels = _choices(json.loads(cell)) if cell.startswith(("{", "[")) else labels
    return json.dumps(sorted(labels)) if labels else ""


def cvat(path: Path) -> Sheet | None:
    """The tags in "CVAT for images", or None if the file is something else or has shapes."""
    rows: list[Row] = []
    try:
        with path.open("rb") as file:
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                if element.tag in ("annotation", "track"):
                    return None
                if event == "end" and element.tag == "image":
                    if any(child.tag != "tag" for child in element):
                        return None
                    tags = json.dumps([tag.get("label", "") for tag in element])
                    rows.append(
                        (len(rows) + 1, [element.get("name", ""), tags, element.get("subset", "")])
                    )
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        if not rows:
            return None
        raise ResnetkitError(f"{path} is damaged XML ({error}). Export it again.") from error
    if all(cells[1] == "[]" for _, cells in rows):
        return None
    subsets = {cells[2] for _, cells in rows}
    # Where a project has several subsets, each one's images are in a folder of its name.
    rows = [
        (
            line,
            [f"{subset}/{name}" if len(subsets) > 1 else name, tags, split_of(subset) or "train"],
        )
        for line, (name, tags, subset) in rows
    ]
    columns = ["image", "label", "split"][: 3 if any(map(split_of, subsets)) else 2]
    return Sheet(columns, [(line, cells[: len(columns)]) for line, cells in rows])


def is_predictions(sheet: Sheet) -> bool:
    return sheet.header[:4] == PREDICT_COLUMNS


def predictions(sheet: Sheet) -> Sheet:
    """The best label of each image, without the apostrophe that keeps a spreadsheet from running a name."""
    rank = sheet.header.index("rank") if "rank" in sheet.header else None
    kept = [
        0,
        1,
        *(index for index, heading in enumerate(sheet.header) if heading.lower() == "split"),
    ]
    rows = [
        (line, [unescaped(cells[index]) for index in kept])
        for line, cells in sheet.rows
        if rank is None or cells[rank] in ("", "1")
    ]
    return Sheet([sheet.header[index] for index in kept], rows)
