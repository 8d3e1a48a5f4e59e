"""Hugging Face's `objects` column: in an image folder's metadata.jsonl, or in the rows of any other table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.core.progress import Reporter
from resnetkit.data.objects import Polygons, UnusableLabels
from resnetkit.data.readers.boxes import class_lists, conventions, documents, paths
from resnetkit.data.readers.boxes.conventions import Convention, Numbers
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import UNNAMED_CLASS, Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.sources.protocol import ImageSource

LAYOUT = "Hugging Face objects"
BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
CLASS_KEYS = (
    "category_name",
    "category",
    "categories",
    "label",
    "labels",
    "class",
    "classes",
    "category_id",
)
USED_KEYS = (
    *BOX_KEYS,
    *CLASS_KEYS,
    "iscrowd",
    "is_crowd",
    "difficult",
    "segmentation",
    "id",
    "bbox_id",
    "area",
)


@dataclass(frozen=True)
class Row:
    image: str
    label_file: str
    split: str | None
    objects: Any  # a dict of lists, or a list of dicts
    stated_size: tuple[float | None, float | None] = (None, None)


@dataclass(frozen=True)
class _Object:
    bbox: tuple[float, float, float, float]
    category: int | str | None
    crowd: bool | None
    difficult: bool | None
    segmentation: Polygons | dict[str, Any] | None
    area: Any


@dataclass(frozen=True)
class _Line:
    file_name: str
    objects: Any = None
    width: float | None = None
    height: float | None = None
    split: str | None = None


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".jsonl")
    if path.is_dir() and (
        folder := paths.child(path, ["data"])
    ):  # where the hub's repositories keep their splits
        names += [f"{folder}/{name}" for name in paths.label_files(path / folder, ".jsonl")[1]]
    starts = {name: documents.head(root / name) for name in names}
    names = [
        name for name, start in starts.items() if b'"objects"' in start and b'"file_name"' in start
    ]
    if not names:
        return None
    found = Listing(root, LAYOUT, names)
    finder, rows = ImageFinder(found), []
    for name, file_split in paths.splits_of_files(found, names).items():
        for line in documents.json_lines(root / name, _Line, request.reporter):
            split = paths.split_in(line.split or "") or file_split
            if image := finder.require(line.file_name, name, split):
                split = split or paths.split_of_folders(image)
                rows.append(Row(image, name, split, line.objects, (line.width, line.height)))
    _add(found, rows, class_lists.near(root, names, request.reporter), request.reporter)
    if path.is_dir():
        finder.report_unlisted()
    return found


def listed(
    root: Path,
    rows: Iterable[Row],
    class_names: Sequence[str] | None,
    reporter: Reporter,
    source: ImageSource,
) -> Listing:
    """For rows whose images are in `source`. `class_names` gives the name of each numbered category."""
    found = Listing(root, LAYOUT, source=source)
    _add(found, rows, dict(enumerate(class_names)) if class_names else None, reporter)
    return found


def _add(
    found: Listing, rows: Iterable[Row], names: dict[int, str] | None, reporter: Reporter
) -> None:
    parsed = []
    for row in rows:
        if row.objects is None:
            found.report("unlabelled", row.image, f"it has no objects column in {row.label_file}")
            continue
        with found.reading(row.label_file, row.image):
            parsed.append((row, _objects(found, row)))
    numbers = [
        Numbers(row.image, one.bbox, row.stated_size, area=one.area)
        for row, objects in parsed
        for one in objects
    ]
    # The hub's guide has COCO's convention, but nothing enforces it, and many data sets hold corners.
    fitting, normalised = (
        conventions.plausible(found, numbers, list(Convention)),
        conventions.are_shares(numbers),
    )
    usual = [Convention.XYWH] if not normalised and Convention.XYWH in fitting else fitting
    usual = [Convention.XYXY] if not normalised and Convention.XYXY in usual else usual
    if numbers and len(usual) != 1:
        remedy = "Write each bbox as x, y, width and height in pixels."
        raise conventions.undecided(f"In {found.root}, the numbers of each bbox", fitting, remedy)
    if numbers:
        reporter.note(
            f"Each bbox is read as {usual[0].value}, in {'shares' if normalised else 'pixels'}."
        )
    for row, objects in parsed:
        with found.reading(row.label_file, row.image):
            boxes = [
                Box(
                    _label(found, row, one.category, names),
                    usual[0].corners(one.bbox),
                    bool(one.difficult),
                    bool(one.crowd),
                    None if normalised else one.segmentation or None,
                )
                for one in objects
            ]
            size = (row.stated_size[0] or 0, row.stated_size[1] or 0)
            found.entries.append(
                LabelledImage(row.image, row.label_file, row.split, boxes, size, normalised)
            )


def _objects(found: Listing, row: Row) -> list[_Object]:
    records = row.objects
    if isinstance(records, dict):
        columns = {key: cells for key, cells in records.items() if isinstance(cells, list)}
        columns = {
            key: cells for key, cells in columns.items() if cells or key in (*BOX_KEYS, *CLASS_KEYS)
        }
        if len(set(map(len, columns.values()))) > 1 or (records and not columns.keys() & BOX_KEYS):
            raise UnusableLabels(
                "its objects have no list named bbox, or have lists of different lengths"
            )
        records = [
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        ]
    records = documents.validated(records, list[dict[str, Any]])
    for key in sorted({key for record in records for key in record if key not in USED_KEYS}):
        found.unused(row.label_file, f"the objects' field '{key}'")
    fields = {"bbox": BOX_KEYS, "category": CLASS_KEYS, "crowd": ("iscrowd", "is_crowd")}
    fields |= {key: (key,) for key in ("difficult", "segmentation", "area")}
    renamed = [
        {
            field: next((record[key] for key in keys if key in record), None)
            for field, keys in fields.items()
        }
        for record in records
    ]
    return documents.validated(renamed, list[_Object])


def _label(
    found: Listing, row: Row, category: int | str | None, names: dict[int, str] | None
) -> str:
    if category is None:
        found.unnamed(row.label_file)
        return UNNAMED_CLASS
    if isinstance(category, str):
        return category
    if names is None:
        found.unnamed(row.label_file, "no classes.txt is beside it, so the classes are numbers")
    return class_lists.name_of(category, names)
