"""Label Studio's JSON, JSON-MIN and CSV exports: which annotation of each task counts, and which image it is of."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers import sheets
from resnetkit.data.readers.boxes import documents, label_studio_regions, paths
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.label_studio_regions import Result, has_geometry
from resnetkit.data.readers.boxes.listing import LabelledImage, Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import is_image

LAYOUT = "Label Studio"
KEYS = re.compile(
    rb'(original_width|from_name|(rectangle|polygon|ellipse|brush)labels|was_cancelled)"|annotation_id'
)


@dataclass(frozen=True)
class _Annotation:
    result: list[Result] = field(default_factory=list)
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


@dataclass(frozen=True)
class _Task:
    data: dict[str, Any]
    annotations: list[_Annotation] = field(default_factory=list)
    completions: list[_Annotation] = field(default_factory=list)  # their name before version 1
    predictions: list[Any] = field(default_factory=list)


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".json", ".csv", ".tsv")
    exports = {name: tasks for name in names if (tasks := _tasks(root / name, request.reporter))}
    if not any(_has_shapes(task) for tasks in exports.values() for task in tasks):
        return None  # choices alone are labels of whole images
    found = Listing(root, LAYOUT, list(exports))
    finder = ImageFinder(found)
    for name, split in paths.splits_of_files(found, list(exports)).items():
        for task in exports[name]:
            _add(found, finder, name, split, task)
    if path.is_dir():
        finder.report_unlisted()
    return found


def _has_shapes(task: _Task) -> bool:
    values: list[Any] = [
        result.value for one in task.annotations + task.completions for result in one.result
    ]
    predicted = (one.get("result") for one in task.predictions if isinstance(one, dict))
    values += [
        r.get("value")
        for own in predicted
        if isinstance(own, list)
        for r in own
        if isinstance(r, dict)
    ]
    return any(map(has_geometry, values))


def _tasks(path: Path, reporter: Reporter) -> list[_Task]:
    if not KEYS.search(start := documents.head(path)) or (
        start.startswith(b"{") and b'"result"' not in start
    ):
        return []
    try:
        rows = (
            documents.read_json(path, LAYOUT, reporter)
            if path.suffix.lower() == ".json"
            else _rows(path, reporter)
        )
        if isinstance(
            rows, dict
        ):  # cloud storage gets a file for each task, or for each annotation
            if isinstance(rows.get("task"), dict) and "result" in rows:
                rows = rows["task"] | {"annotations": [rows]}
            rows = [rows] if "data" in rows else []
        rows = documents.validated(rows, list[dict[str, Any]])
        if any(isinstance(row.get("data"), dict) for row in rows):
            return documents.validated(rows, list[_Task])
        return _from_flat_rows(rows)
    except UnusableLabels as fault:
        raise ResnetkitError(
            f"{path} is not a whole {LAYOUT} file: {fault}. Export it again."
        ) from None


def _rows(path: Path, reporter: Reporter) -> list[dict[str, Any]]:
    """The CSV export is JSON-MIN with each list written as JSON in a cell."""
    sheet = sheets.read(path, lambda cells: "annotation_id" in cells, reporter) or sheets.Sheet(
        [], []
    )
    return [
        {
            heading: documents.parse_json(cell, path) if cell.startswith("[{") else cell
            for heading, cell in zip(sheet.header, cells, strict=True)
        }
        for _, cells in sheet.rows
    ]


def _from_flat_rows(rows: list[dict[str, Any]]) -> list[_Task]:
    """JSON-MIN has a row for each annotation, which holds the task's data and a list of regions for each control."""
    tasks: dict[object, _Task] = {}
    for row in rows:
        task = tasks.setdefault((str(row.get("id")), _image_name(row)), _Task(row))
        values = [
            one
            for cell in row.values()
            if isinstance(cell, list)
            for one in cell
            if has_geometry(one)
        ]
        if values or row.get("annotation_id") or row.get("annotator"):
            results = [
                # A region has no id here, so a shape and the labels that another control gave it are paired by place.
                {
                    **value,
                    "value": value,
                    "id": repr([value.get(key) for key in label_studio_regions.GEOMETRY]),
                }
                for value in values
            ]
            results += [{"value": {"choices": []}}] * any(
                key in row for key in ("choice", "choices")
            )
            task.annotations.append(documents.validated(row | {"result": results}, _Annotation))
    return list(tasks.values())


def _image_name(data: dict[str, Any]) -> str | None:
    """The path in a URL such as /data/upload/3/1a2b3c4d-cat.jpg, /data/local-files/?d=pets/cat.jpg or s3://pets/cat.jpg."""
    for key in sorted(data, key=lambda key: key not in ("image", "img")):
        if isinstance(url := data[key], str):
            name = unquote(
                url.partition("?d=")[2] or (url if is_image(url) else url.partition("?")[0])
            )
            if is_image(name):
                return name
    return None


def _add(found: Listing, finder: ImageFinder, name: str, split: str | None, task: _Task) -> None:
    if (written := _image_name(task.data)) is None:
        found.unused(name, "tasks whose data names no image file")
        return
    split = paths.split_in(*(str(task.data.get(key)) for key in ("split", "subset"))) or split
    if (image := finder.require(written, name, split)) is None:
        return
    annotations = [
        one for one in task.annotations + task.completions if not (one.was_cancelled or one.skipped)
    ]
    if task.predictions:
        found.unused(name, "predictions, which count only once they are submitted as annotations")
    if not annotations:
        found.report("unlabelled", image, f"its task in {name} was skipped, or has no annotation")
        return
    chosen = max(
        reversed(annotations), key=lambda one: (bool(one.ground_truth), one.updated_at or "")
    )
    if len(annotations) > 1:
        which = "the one marked as ground truth" if chosen.ground_truth else "the latest"
        found.report(
            "ignored",
            image,
            f"it has {len(annotations)} annotations in {name}, and only {which} is used",
        )
    with found.reading(name, image):
        regions = defaultdict(list)
        for index, result in enumerate(chosen.result):
            if has_geometry(result.value):
                regions[result.id or index].append(result)
            else:
                found.unused(
                    name, f"results of the type '{result.type or 'choices'}', which are not shapes"
                )
        stated = [(r.original_width, r.original_height) for r in chosen.result if r.original_width]
        size = found.size(image, *stated[:1])
        boxes = [
            box
            for own in regions.values()
            for box in label_studio_regions.boxes(own, size, found, name)
        ]
        found.entries.append(
            LabelledImage(image, name, split or paths.split_of_folders(image), boxes, size)
        )
