"""COCO's annotations as boxes: plain and rotated ones, masks with no bbox, and the segments of panoptic files."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.objects import Instance, Polygons, UnusableLabels
from resnetkit.data.readers.boxes import conventions, documents, paths, shapes
from resnetkit.data.readers.boxes.conventions import Convention, Numbers
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing

Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" and 7 are one id
BBOX_MODES = {
    0: Convention.XYXY,
    1: Convention.XYWH,
    4: Convention.CXCYWH,
}  # detectron2's; 4 adds an angle in degrees


@dataclass(frozen=True)
class Image:
    id: Id
    file_name: Annotated[
        str, Field(validation_alias=AliasChoices("file_name", "filename", "coco_url"))
    ]
    width: float | None = None
    height: float | None = None
    split: Any = None


@dataclass(frozen=True)
class Category:
    id: int
    name: str | int
    isthing: bool | None = (
        None  # false for the regions of a panoptic file that are not countable, such as sky
    )


@dataclass(frozen=True)
class Segment:
    id: Any = None
    category_id: int | None = None
    bbox: list[float] | None = None
    bbox_mode: Any = None
    area: Any = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    difficult: bool | None = None
    segmentation: Polygons | list[float] | dict[str, Any] | None = None
    keypoints: Any = None
    rotation: float | None = None
    angle: float | None = None
    attributes: Any = None  # CVAT keeps the rotation here


@dataclass(frozen=True, kw_only=True)
class Annotation(Segment):
    image_id: Id
    segments_info: list[Segment] | None = None  # a panoptic file has one annotation for each image
    file_name: Any = None  # of the PNG that holds those segments


def add(
    found: Listing,
    label_file: str,
    split: str | None,
    images: list[tuple[Image, str | None]],
    categories: list[Category],
    annotations: list[Annotation],
    reporter: Reporter,
) -> None:
    """`images` pairs each listed image with its path, or with None if it is not found."""
    path, classes = found.root / label_file, {category.id: category for category in categories}
    segments: dict[Id, list[tuple[str, Segment, Path | None]]] = defaultdict(list)
    labels: dict[Id, list[str]] = defaultdict(list)
    has_shapes = any(
        one.bbox or one.segmentation or one.segments_info is not None for one in annotations
    )
    for annotation in annotations:
        panoptic = annotation.segments_info is not None
        png = path.with_suffix("") / paths.posix(str(annotation.file_name)) if panoptic else None
        for segment in (annotation.segments_info or []) if panoptic else [annotation]:
            if segment.category_id is None or segment.category_id not in classes:
                raise ResnetkitError(
                    f"{path} uses the category id {segment.category_id}, but does not list it."
                )
            name = str(classes[segment.category_id].name)
            if not (has_shapes or segment.keypoints):
                labels[annotation.image_id].append(name)
                continue
            if panoptic and classes[segment.category_id].isthing is False:
                found.unused(label_file, "segments of 'stuff' classes, which are not objects")
                continue
            if len(segment.bbox or ()) not in (4, 5) and (segment.bbox or not segment.segmentation):
                raise ResnetkitError(
                    f"In {path}, an object of image {annotation.image_id} has no bbox of four numbers."
                )
            if segment.keypoints:
                found.unused(label_file, "keypoints")
            segments[annotation.image_id].append((name, segment, png))
            if split == "train" or name not in found.category_ids:
                found.category_ids[name] = segment.category_id
    rotated = _rotated_form(found, path, images, segments, reporter)
    plain = _plain_form(segments, reporter)
    for image, file in images:
        own, whole = segments.pop(image.id, []), tuple(labels.pop(image.id, []))
        if file is None:
            found.report("missing", image.file_name, f"listed in {label_file}, but not found")
            continue
        with found.reading(label_file, file):
            boxes = [_box(name, segment, png, plain, rotated) for name, segment, png in own]
            own_split, size = (
                split or paths.split_in(str(image.split)),
                (image.width or 0, image.height or 0),
            )
            found.entries.append(
                LabelledImage(file, label_file, own_split, boxes, size, id=image.id, labels=whole)
            )
    for key in [*segments, *labels]:
        found.report("missing", label_file, f"it has objects for the unlisted image id {key}")


def _plain_form(
    segments: dict[Id, list[tuple[str, Segment, Path | None]]], reporter: Reporter
) -> Convention:
    """COCO's own, unless the areas show that a converter wrote two corners."""
    listed = (one for own in segments.values() for _, one, _ in own if one.bbox_mode is None)
    numbers = [
        Numbers("", one.bbox, area=one.area) for one in listed if one.bbox and len(one.bbox) == 4
    ]
    if conventions.by_area(numbers) != [Convention.XYXY]:
        return Convention.XYWH
    reporter.note("Each bbox is read as two corners, since only then does it have its stated area.")
    return Convention.XYXY


@dataclass(frozen=True)
class _RotatedForm:
    convention: Convention  # of the first four numbers of a bbox that has five
    degrees_per_unit: float


def _rotated_form(
    found: Listing,
    path: Path,
    images: list[tuple[Image, str | None]],
    segments: dict[Id, list[tuple[str, Segment, Path | None]]],
    reporter: Reporter,
) -> _RotatedForm:
    """COCO defines no rotated box. Tools add a fifth number to the centre or to the corner, in degrees or radians."""
    listed = [
        (image, file, one)
        for image, file in images
        if file
        for _, one, _ in segments.get(image.id, [])
    ]
    fives = [
        (image, file, one.bbox) for image, file, one in listed if one.bbox and _needs_form(one)
    ]
    angles = [bbox[4] for _, _, bbox in fives] + [one.angle for _, _, one in listed if one.angle]
    unit = conventions.degrees_per_unit(angles)
    if not fives:
        return _RotatedForm(Convention.XYWH, unit)
    remedy = "Give each a bbox of four numbers or a polygon, or detectron2's bbox_mode."
    if any(angles) and all(0 <= angle <= 1 for angle in angles):
        raise ResnetkitError(
            f"In {path}, each bbox has a fifth number, which could be a score or an angle. {remedy}"
        )
    numbers = [
        Numbers(file, bbox[:4], (image.width, image.height), bbox[4] * unit)
        for image, file, bbox in fives
    ]
    fitting = conventions.plausible(found, numbers, [Convention.XYWH, Convention.CXCYWH])
    if len(fitting) != 1:
        raise conventions.undecided(
            f"In {path}, the rotated boxes of five numbers", fitting, remedy
        )
    angle = f"an angle in {'degrees' if unit == 1 else 'radians'}"
    reporter.note(f"Each bbox of five numbers is read as {fitting[0].value}, and {angle}.")
    return _RotatedForm(fitting[0], unit)


def _needs_form(segment: Segment) -> bool:
    return len(segment.bbox or ()) == 5 and segment.bbox_mode is None and not segment.segmentation


def _box(
    name: str, segment: Segment, png: Path | None, plain: Convention, rotated: _RotatedForm
) -> Box:
    outline: Any = segment.segmentation or None
    if isinstance(outline, list) and not isinstance(outline[0], list):
        outline = [outline]
    if png and isinstance(segment.id, int) and paths.is_file(png):
        outline = Instance(png, masks.panoptic_value(segment.id))
    attributes = segment.attributes if isinstance(segment.attributes, dict) else {}
    degrees = segment.rotation or (segment.angle or 0) * rotated.degrees_per_unit
    degrees = degrees or documents.number(str(attributes.get("rotation") or 0))
    bbox, convention = segment.bbox or [], plain
    if segment.bbox_mode is not None:
        if not isinstance(segment.bbox_mode, int) or segment.bbox_mode not in BBOX_MODES:
            raise UnusableLabels(
                f"the bbox_mode {str(segment.bbox_mode)[:40]} is not one of 0, 1 and 4"
            )
        convention, degrees = BBOX_MODES[segment.bbox_mode], degrees or sum(bbox[4:])
    elif len(bbox) == 5:
        convention, degrees = rotated.convention, bbox[4] * rotated.degrees_per_unit
    if segment.segmentation and (len(bbox) != 4 or degrees):  # the outline needs no convention
        flat = (
            [value for polygon in outline for value in polygon]
            if isinstance(outline, list)
            else None
        )
        box = Box(
            name,
            masks.bounds(outline) if flat is None else shapes.around(flat),
            rotated=bool(degrees),
        )
    else:
        box = shapes.rectangle(name, convention.corners(bbox[:4]), degrees)
    difficult = bool(segment.ignore or segment.difficult or attributes.get("difficult") is True)
    return replace(box, difficult=difficult, crowd=bool(segment.iscrowd), outline=outline)
