"""Label Studio's JSON, JSON-MIN and CSV exports, of choices for whole images or of regions.

A *task* is one image. It has an *annotation* from each person who labelled it, which holds a
*result* for each answer or region. A region's coordinates are percentages of the sides of the
upright picture, which the editor shows whatever size an import has stated.
"""

import functools
import io
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.masks import Size
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents, headings, sheets
from resnetkit.data.parsing.sheets import Sheet
from resnetkit.data.pipeline import splits
from resnetkit.data.pipeline.finding import path_in_url
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, Request
from resnetkit.data.pipeline.shapes import (
    Convention,
    Ellipse,
    Painting,
    Polygon,
    Rectangle,
    Shape,
)
from resnetkit.data.tree import Tree, file_name, is_image

LAYOUT = "Label Studio"
KEYS = re.compile(
    rb'(original_width|from_name|(rectangle|polygon|ellipse|brush)labels|was_cancelled)"'
    rb"|annotation_id"
)
ANY_REGION = rb'"(x|points|rle)""?\s*:'  # a CSV file doubles the quotes
ANY_CHOICE = rb'"(choices|taxonomy)"|annotator'
BOOKKEEPING = {
    *("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id", "agreement"),
    *("split", "subset", "group", "group_id"),
}
GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle")


@dataclass(frozen=True)
class _StudioResult:
    value: dict[str, Any] = field(default_factory=dict)
    id: str | int | None = None  # a shape and the labels given to it can be two results with one id
    type: str | None = None
    from_name: str = ""  # the question that it answers
    original_width: float | None = None
    original_height: float | None = None


@dataclass(frozen=True)
class _StudioAnnotation:
    result: list[_StudioResult] = field(default_factory=list)
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


@dataclass(frozen=True)
class _StudioTask:
    data: dict[str, Any]
    annotations: list[_StudioAnnotation] = field(default_factory=list)
    completions: list[_StudioAnnotation] = field(default_factory=list)  # their name before 1.0
    predictions: list[Any] = field(default_factory=list)

    @property
    def submitted(self) -> list[_StudioAnnotation]:
        every = self.annotations + self.completions
        return [entry for entry in every if not (entry.was_cancelled or entry.skipped)]


@dataclass(frozen=True)
class _Geometry:
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rle: list[int] | None = None


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = []
    for suffix in (".json", ".csv", ".tsv"):
        names += label_files.starting_like(tree, suffix, _looks_right)
    for has_objects, pattern in ((True, ANY_REGION), (False, ANY_CHOICE)):
        if any(documents.mentions(tree.root / name, pattern) for name in names):
            return FormatMatch(tree, names, has_objects)
    return None


def read(match: FormatMatch, request: Request) -> Inventory:
    has_objects = bool(match.has_objects)
    inventory = Inventory(match.tree, LAYOUT if has_objects else f"{LAYOUT} choices", has_objects)
    files = splits.of_label_files(inventory, match.files)
    if has_objects:
        inventory.folder_splits = FolderSplits.ALWAYS
    elif len(files) == 1:
        inventory.path = match.tree.root / match.files[0]

    for name, file_split in files.items():
        with documents.whole_file(inventory.root / name, LAYOUT):
            tasks = _tasks(inventory, name, request)
        questions = [] if has_objects else _questions(tasks, request)
        for task in tasks:
            item = _item(inventory, name, file_split, task)
            if item and not item.lack_of_labels and has_objects:
                _add_regions(inventory, item, task.submitted)
            elif item and not item.lack_of_labels:
                _add_choices(inventory, item, task.submitted, questions)
    return inventory


NEEDS = "a JSON, JSON-MIN or CSV export"
FORMAT = Format("label-studio", LAYOUT, NEEDS, detect, read, has_columns=True)


def _looks_right(start: bytes) -> bool:
    is_other_object = start.startswith(b"{") and b'"result"' not in start
    starts_with_tasks = start.startswith(b"[") and b'"data"' in start and b'"annotations"' in start
    return (starts_with_tasks or bool(KEYS.search(start))) and not is_other_object


def _tasks(inventory: Inventory, name: str, request: Request) -> list[_StudioTask]:
    content = inventory.json(name) if name.lower().endswith(".json") else _csv_rows(inventory, name)
    if isinstance(content, dict):  # cloud storage gets a file for each task, or for each annotation
        if isinstance(content.get("task"), dict) and "result" in content:
            content = content["task"] | {"annotations": [content]}
        content = [content] if "data" in content else []
    rows = documents.validated(content, list[dict[str, Any]])
    if any(isinstance(row.get("data"), dict) for row in rows):
        return documents.validated(rows, list[_StudioTask])

    # JSON-MIN has a row for each annotation, with the task's data and a field for each question.
    questions = [] if inventory.has_objects else _flat_questions(inventory, name, rows, request)
    tasks: dict[tuple[str, str | None], _StudioTask] = {}
    for row in rows:
        task_id = str(row.get("id")) if inventory.has_objects else ""
        task = tasks.setdefault((task_id, _image_name(row)), _StudioTask(row))
        results = _flat_results(row, questions)
        if results or row.get("annotation_id") or row.get("annotator"):
            annotation = documents.validated(row | {"result": results}, _StudioAnnotation)
            task.annotations.append(annotation)
    return list(tasks.values())


def _csv_rows(inventory: Inventory, name: str) -> list[dict[str, Any]]:
    """Read the CSV export, which is JSON-MIN with each list or object written in a cell."""
    path = inventory.root / name
    inventory.used_files.add(name)
    sheet = sheets.read(path, lambda row: "annotation_id" in row, inventory.notes) or Sheet([], [])
    rows = []
    for _, row in sheet.rows:
        values = [documents.parse_json(c, path) if c.startswith(("[{", '{"')) else c for c in row]
        rows.append(dict(zip(sheet.header, values, strict=True)))
    return rows


def _flat_questions(
    inventory: Inventory, name: str, rows: list[dict[str, Any]], request: Request
) -> list[str]:
    """Return the fields of JSON-MIN that hold choices, which look like the task's other data."""
    fields: dict[str, None] = {}
    for row in rows:
        fields |= {key: None for key in row if key not in BOOKKEEPING and not _image_in(row[key])}
    stated = [key for key in fields if key in request.options.label_columns]
    known = headings.first(fields, *headings.LABEL_TIERS)
    if stated or known or len(fields) < 2:
        return stated or ([known] if known else list(fields))
    raise ResnetkitError(
        f"Any of {listing(fields, 20)} in {inventory.root / name} could hold the labels. "
        "Name one with --label-column."
    )


def _flat_results(row: dict[str, Any], questions: list[str]) -> list[dict[str, Any]]:
    results = []
    for key, answer in row.items():
        if key in questions and answer not in ("", None):
            value = answer if isinstance(answer, dict) else {"choices": answer}
            results.append({"value": value, "from_name": key, "type": "choices"})
        elif key in ("choice", "choices"):
            results.append({"value": {"choices": []}})
        for region in filter(_is_region, answer if isinstance(answer, list) else ()):
            # A region has no id here, so a shape and its labels from another field pair by place.
            place = repr([region.get(coordinate) for coordinate in GEOMETRY])
            results.append(region | {"value": region, "id": place})
    return results


def _image_in(value: object) -> str | None:
    """Return the path in /data/upload/3/a.jpg, /data/local-files/?d=pets/a.jpg or s3://a.jpg."""
    if not isinstance(value, str):
        return None
    path = path_in_url(value)
    return path if is_image(path) else None


def _image_name(data: dict[str, Any]) -> str | None:
    values = [data.get("image"), data.get("img"), *data.values()]
    return next(filter(None, map(_image_in, values)), None)


def _item(inventory: Inventory, name: str, split: str | None, task: _StudioTask) -> Item | None:
    image = _image_name(task.data)
    if image is None:
        inventory.report_unused(name, "tasks whose data names no image file")
        return None
    stated_split = str(task.data.get("split") or task.data.get("subset") or "")
    item = inventory.add(Item(image, name, split=vocabulary.split_mentioned(stated_split) or split))
    item.group = sheets.as_text(task.data.get("group", task.data.get("group_id")))
    if task.predictions:
        what = "predictions, which count only once they are submitted as annotations"
        inventory.report_unused(name, what)
    if not task.submitted:
        has_predictions = " but predictions" if task.predictions else ""
        item.lack_of_labels = (
            f"its task in {name} was skipped, or has no annotation{has_predictions}"
        )
    return item


def _questions(tasks: list[_StudioTask], request: Request) -> list[str]:
    """Return the questions that have choices: those that --label-column names, or else all."""
    questions: set[str] = set()
    for annotation in itertools.chain.from_iterable(task.submitted for task in tasks):
        questions.update(result.from_name for result in annotation.result if _choices(result.value))
    stated = request.options.label_columns
    if stated and questions.issuperset(stated):
        request.used_flags.add("--label-column")
        return list(stated)
    return sorted(questions)


def _choices(value: object) -> list[str]:
    """Return the choices in a result's value. A taxonomy gives each as a path."""
    if isinstance(value, list):
        return list(itertools.chain.from_iterable(map(_choices, value)))
    if not isinstance(value, dict):
        return [str(value)] if value not in ("", None) else []
    taxonomy = value.get("taxonomy")
    paths = taxonomy if isinstance(taxonomy, list) else []
    return _choices(value.get("choices")) + ["/".join(_choices(path)) for path in paths]


def _add_choices(
    inventory: Inventory, item: Item, annotations: list[_StudioAnnotation], questions: list[str]
) -> None:
    answers = set()
    for annotation in annotations:
        labels: set[str] = set()
        for result in annotation.result:
            if result.from_name in questions:
                # With several questions, "yes" alone would not say which one it answers.
                start = f"{result.from_name}: " if len(questions) > 1 else ""
                labels.update(start + choice for choice in _choices(result.value))
        if labels:
            answers.add(tuple(sorted(labels)))
    if len(answers) > 1:
        item.lack_of_labels = f"its annotations in {item.origin} disagree"
    elif answers:
        item.labels = answers.pop()


def _is_region(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return "points" in value or "rle" in value or {"x", "y"} <= value.keys()


def _add_regions(inventory: Inventory, item: Item, annotations: list[_StudioAnnotation]) -> None:
    def authority(annotation: _StudioAnnotation) -> tuple[bool, str]:
        return bool(annotation.ground_truth), annotation.updated_at or ""

    chosen = max(reversed(annotations), key=authority)
    if len(annotations) > 1:
        which = "the one marked as ground truth" if chosen.ground_truth else "the latest"
        count = f"{file_name(item.image)} has {len(annotations)} annotations"
        inventory.report("ignored", item.origin, f"{count}, and only {which} is used")

    regions = defaultdict(list)
    for position, result in enumerate(chosen.result):
        if _is_region(result.value):
            regions[result.id or position].append(result)
        else:
            what = f"results of the type '{result.type or 'choices'}', which are not shapes"
            inventory.report_unused(item.origin, what)
        if result.original_width and not any(item.stated_size):
            item.stated_size = (result.original_width, result.original_height)
    item.in_fractions = item.is_drawn_upright = True
    with item.parsing():
        item.shapes = []
        for results in regions.values():
            item.shapes += _region_shapes(inventory, item, results)


def _region_shapes(inventory: Inventory, item: Item, results: list[_StudioResult]) -> list[Shape]:
    """Return a shape for each label of one region."""
    values: dict[str, Any] = {}
    for result in results:
        values |= result.value
    shape = _shape(documents.validated(values, _Geometry))
    if shape is None:
        inventory.report_unused(item.origin, "keypoints")
        item.unused_shape_count += 1
        return []
    label_keys = [key for key in values if key.endswith("labels")]
    has_choices = "choices" in values or "taxonomy" in values
    if not label_keys and not has_choices:
        return [shape]
    if label_keys and has_choices:
        inventory.report_unused(item.origin, "choices on regions that also have labels")
    labels = []
    for result in results:
        given = [result.value.get(key) for key in label_keys] if label_keys else result.value
        labels += _choices(given)
    if not labels:
        raise UnusableLabels("a region has no label")
    return [replace(shape, label=label) for label in dict.fromkeys(labels)]


def _shape(region: _Geometry) -> Shape | None:
    """Return a region as a shape with no label, in fractions; or None for a keypoint."""
    if region.rle is not None:
        return Painting(None, functools.partial(_brush_pixels, region.rle))
    if region.points is not None:
        return Polygon(None, [[value / 100 for value in itertools.chain(*region.points)]])
    if region.x is None or region.y is None:
        raise UnusableLabels("a region has no position")
    x, y, degrees = region.x / 100, region.y / 100, region.rotation or 0
    if region.radiusX is not None and region.radiusY is not None:
        return Ellipse(None, (x, y), (region.radiusX / 100, region.radiusY / 100), degrees)
    if region.width is None or region.height is None:
        return None
    numbers = (x, y, region.width / 100, region.height / 100)
    return Rectangle(None, numbers, Convention.XYWH, degrees, turns_about_first_corner=True)


def _brush_pixels(packed: list[int], size: Size) -> np.ndarray:
    """Expand a brush's bit stream, which encodes the whole image as RGBA.

    Its header has the number of values (32 bits), their width (5 bits) and four widths for run
    lengths (4 bits each). Each run has a flag for whether one value repeats, the choice of width
    (2 bits), the length, and then its values. Widths and lengths are stored less one.
    """

    def take(count: int) -> int:
        return int(bits.read(count), 2)  # a ValueError once the stream has run out

    try:
        bits = io.StringIO("".join(f"{byte:08b}" for byte in bytes(packed)))
        value_count, value_bits = take(32), take(5) + 1
        length_bits = [take(4) + 1 for _ in range(4)]
        if value_count != 4 * size[0] * size[1]:
            raise UnusableLabels("a brush mask is not of the image's size")
        channels, filled = np.zeros(value_count, np.uint8), 0
        while filled < value_count:
            repeats, length = take(1), take(length_bits[take(2)]) + 1
            values = [take(value_bits) for _ in range(1 if repeats else length)]
            channels[filled : filled + length] = values
            filled += length
    except (ValueError, OverflowError):
        raise UnusableLabels("a brush mask is damaged") from None
    alpha = channels[3::4].reshape(size[1], size[0])
    return alpha > alpha.max() // 2
