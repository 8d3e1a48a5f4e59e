"""COCO: a JSON file for each split, in `annotations/` or beside its images.

Labelling tools give some fields a meaning of their own:

- CVAT's library, datumaro, sets `iscrowd` on every run-length mask, and `isthing` on no class.
- Label Studio gives an image's size as it is stored, before its EXIF turn. Its boxes are in the
  upright picture's pixels, and its polygons are stretched from that picture to the stated size.
  It lists an image once for each annotation, the latest first.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import masks, vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.objects import Instance, Polygons, UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import conventions, placing, shapes, splits
from resnetkit.data.pipeline.finding import ImageFinder
from resnetkit.data.pipeline.records import Inventory, Item, OpenConvention, Request
from resnetkit.data.pipeline.shapes import Convention, Polygon, Rectangle, RunLengths, Shape
from resnetkit.data.tree import Tree, file_name, normalised, without_suffix

LAYOUT = "COCO"
# A bbox, a mask or a panoptic file's segments. A file with none labels whole images.
ANY_SHAPE = rb'"(bbox|segmentation|keypoints)"\s*:\s*[\[{]\s*[^\]\s}]|"segments_info"'
LIST_KEYS = (rb'"images"\s*:\s*\[', rb'"annotations"\s*:')
SHORTEST_BYTES = 100  # of a whole file
# detectron2's. Mode 4 adds an angle in degrees.
BBOX_MODES = {0: Convention.XYXY, 1: Convention.XYWH, 4: Convention.CXCYWH}
PAINTED, CROWDS = "coco-painted", "coco-crowds"  # for --layout: what `iscrowd` marks
# The fractions of all objects above which crowds are suspect. In COCO itself they are about 1%.
MOST_CROWDS, MOST_CROWDS_FROM_DATUMARO = 0.5, 0.1
DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]

Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" and 7 are one id


@dataclass(frozen=True)
class _CocoImage:
    id: Id
    file_name: Annotated[
        str, Field(validation_alias=AliasChoices("file_name", "filename", "coco_url"))
    ]
    width: float | None = None
    height: float | None = None
    split: Any = None


@dataclass(frozen=True)
class _Category:
    id: int
    name: str | int
    isthing: bool | None = None  # false for a panoptic file's regions that are not objects


@dataclass(frozen=True)
class _Segment:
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
    attributes: Any = None  # CVAT's: always `occluded`, and a box's rotation


@dataclass(frozen=True, kw_only=True)
class _CocoAnnotation(_Segment):
    image_id: Id
    segments_info: list[_Segment] | None = None  # a panoptic file has one annotation an image
    file_name: Any = None  # of the PNG that holds those segments


@dataclass(frozen=True)
class _Contents:
    images: list[_CocoImage]
    categories: list[_Category]


@dataclass(frozen=True)
class _CocoFile(_Contents):
    annotations: list[_CocoAnnotation]
    info: Any = None
    licenses: Any = None

    @property
    def is_from_datumaro(self) -> bool:
        return bool(self.licenses == DATUMARO_LICENSES)

    @property
    def is_from_label_studio(self) -> bool:
        return isinstance(self.info, dict) and self.info.get("contributor") == "Label Studio"


@dataclass
class _CrowdMarks:
    """The shapes with `iscrowd`, in all of a data set's files, and the signs of what it means."""

    shapes: list[Shape] = field(default_factory=list)
    from_cvat: list[Shape] = field(default_factory=list)  # run-length masks among those
    follow_encoding: bool = True  # whether every run-length mask is marked, and nothing else
    are_from_datumaro: bool = False

    def add(self, shape: Shape, attributes: dict[str, Any]) -> None:
        is_encoded = isinstance(shape.mask, dict)
        self.follow_encoding &= shape.crowd == is_encoded
        if shape.crowd:
            self.shapes.append(shape)
        if shape.crowd and is_encoded and "occluded" in attributes:
            self.from_cvat.append(shape)

    def settle(self, inventory: Inventory, layout: str | None) -> None:
        """Make single objects of the masks whose mark only says that they were painted."""
        painted = self._painted(inventory, layout)
        for shape in painted:
            shape.crowd = False
        if painted:
            inventory.notes.note(
                f"{counted(len(painted), 'mask')} with iscrowd: each is read as one object, since "
                f"CVAT marks every painted mask so. If they are crowds, pass --layout {CROWDS}."
            )

    def _painted(self, inventory: Inventory, layout: str | None) -> list[Shape]:
        """Return the marked shapes that are single objects, or refuse if that is in doubt."""
        if layout == CROWDS:
            return []
        if layout == PAINTED:
            return [shape for shape in self.shapes if isinstance(shape.mask, dict)]
        if self.from_cvat or not self.follow_encoding:
            return self.from_cvat
        shape_count = sum(len(item.shapes) for item in inventory.items)
        if self.are_from_datumaro and len(self.shapes) > MOST_CROWDS_FROM_DATUMARO * shape_count:
            return self.shapes
        if len(self.shapes) > max(placing.FEW, MOST_CROWDS * shape_count):
            raise ResnetkitError(
                f"In {inventory.root}, {len(self.shapes):,} of {shape_count:,} objects have "
                "iscrowd, and crowds are neither trained on nor scored. Some tools mark every "
                f"painted mask so. If each is one object, pass --layout {PAINTED}. If they are "
                f"crowds, pass --layout {CROWDS}."
            )
        return []


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.for_many_images(tree, ".json")
    # COCO's own download has captions and keypoints beside the instances.
    names = [name for name in names if file_name(name).lower().startswith("instances")] or names
    names = [name for name in names if _is_coco(tree.root / name)]
    if not names:
        return None
    has_shapes = any(documents.mentions(tree.root / name, ANY_SHAPE) for name in names)
    has_labels = any(documents.mentions(tree.root / name, b'"category_id"') for name in names)
    has_objects = has_shapes or not has_labels
    return FormatMatch(tree, names, has_objects, rules_out_folders=not has_objects)


def read(match: FormatMatch, request: Request) -> Inventory:
    layout = LAYOUT if match.has_objects else f"{LAYOUT}, with labels of whole images"
    inventory = Inventory(match.tree, layout, has_objects=bool(match.has_objects))
    files = splits.of_label_files(inventory, match.files, keeps_lone_split=True)
    crowd_marks = _CrowdMarks()
    for name, split in splits.one_file_for_each(inventory, files).items():
        with documents.whole_file(inventory.root / name, LAYOUT):
            content = documents.validated(inventory.json(name), _CocoFile)
        crowd_marks.are_from_datumaro |= content.is_from_datumaro
        _FileParser(inventory, name, split, content, crowd_marks).add_items()
    crowd_marks.settle(inventory, request.options.layout)
    return inventory


NEEDS = "a JSON file with images, annotations and categories"
FORMAT = Format("coco", LAYOUT, NEEDS, detect, read, other_names=(PAINTED, CROWDS))


@dataclass(frozen=True)
class ListedImages:
    """What a COCO file says apart from its annotations, for `predict` to answer under its ids."""

    files: list[tuple[Path, int | str]]  # each with its id
    missing: list[str]
    category_ids: dict[str, int]


def listed_images(path: Path) -> ListedImages:
    tree = label_files.rooted(Tree.at(path))
    with documents.whole_file(path, LAYOUT):
        content = documents.validated(documents.load_json(path), _Contents)
    names = ImageFinder(tree).find((i.file_name for i in content.images), tree.file or "", None)
    if not names:
        raise ResnetkitError(
            f"None of the images that {path} lists is beside it, or in a folder near it."
        )
    present = [image for image in content.images if image.file_name in names]
    return ListedImages(
        [(tree.root / names[image.file_name], image.id) for image in present],
        [image.file_name for image in content.images if image.file_name not in names],
        {str(category.name): category.id for category in content.categories},
    )


def _is_coco(path: Path) -> bool:
    start = documents.head(path)
    if re.match(rb'(\{\s*"\w+"\s*:\s*)?(\[\s*){100}', start):
        raise documents.too_deep(path)
    if start.startswith(b"["):
        return False
    has_key = [documents.mentions(path, pattern) for pattern in LIST_KEYS]
    if all(has_key):
        has_classes = documents.mentions(path, b'"category_id"')
        return has_classes or not documents.mentions(path, b'"caption"')
    # A file that is damaged or emptied must not drop its split unseen.
    if any(has_key) or (len(start) < SHORTEST_BYTES and vocabulary.split_mentioned(path.name)):
        with documents.whole_file(path, LAYOUT):
            documents.load_json(path)
    return False


class _FileParser:
    def __init__(
        self,
        inventory: Inventory,
        name: str,
        split: str | None,
        content: _CocoFile,
        crowd_marks: _CrowdMarks,
    ) -> None:
        self._inventory, self._name, self._split, self._content = inventory, name, split, content
        self._path, self._crowd_marks = inventory.root / name, crowd_marks
        self._refuse_repeated_ids("image", [image.id for image in content.images])
        self._refuse_repeated_ids("category", [category.id for category in content.categories])
        self._categories = {category.id: category for category in content.categories}
        self._plain: list[Rectangle] = []  # those whose bbox has four numbers and no mode
        self._with_fifth: list[tuple[Item, Rectangle]] = []  # those with an angle in the bbox

        angles = [annotation.angle for annotation in content.annotations if annotation.angle]
        angles += [(a.bbox or [])[4] for a in content.annotations if _has_bare_angle(a)]
        self._angles, self._degrees_per_unit = angles, shapes.degrees_per_unit(angles)

    def add_items(self) -> None:
        by_image = defaultdict(list)
        for annotation in self._content.annotations:
            by_image[annotation.image_id].append(annotation)
        is_from_label_studio = self._content.is_from_label_studio
        added_files = set()
        for image in self._content.images:
            annotations = by_image.pop(image.id, [])
            if is_from_label_studio and image.file_name in added_files:
                what = "annotations of an image that has a later one"
                self._inventory.report_unused(self._name, what)
                continue
            added_files.add(image.file_name)
            split = self._split or vocabulary.split_mentioned(str(image.split or ""))
            item = Item(image.file_name, self._name, split=split, id=image.id)
            item.stated_size = (image.width, image.height)
            item.is_drawn_upright = is_from_label_studio
            if self._inventory.has_objects:
                with item.parsing():
                    item.shapes = list(self._shapes(item, annotations))
            else:
                item.labels = tuple(str(self._category(label).name) for label in annotations)
            self._inventory.add(item)
        for image_id in by_image:
            detail = f"it has objects for the unlisted image id {image_id}"
            self._inventory.report("missing", self._name, detail)
        self._settle_conventions()

    def _refuse_repeated_ids(self, kind: str, ids: Sequence[int | str]) -> None:
        repeated = [key for key, count in Counter(ids).items() if count > 1]
        if repeated:
            raise ResnetkitError(
                f"{self._path} uses the {kind} ids {listing(repeated)} more than once. "
                "Give each its own."
            )

    def _category(self, segment: _Segment) -> _Category:
        if segment.category_id is None or segment.category_id not in self._categories:
            raise ResnetkitError(
                f"{self._path} uses the category id {segment.category_id}, but does not list it."
            )
        return self._categories[segment.category_id]

    def _shapes(self, item: Item, annotations: list[_CocoAnnotation]) -> Iterator[Shape]:
        for annotation in annotations:
            if annotation.segments_info is None:
                yield self._shape(item, annotation)
                continue
            png = f"{without_suffix(self._name)}/{normalised(str(annotation.file_name))}"
            for segment in annotation.segments_info:
                if self._category(segment).isthing is False and not self._content.is_from_datumaro:
                    what = "segments of 'stuff' classes, which are not objects"
                    self._inventory.report_unused(self._name, what)
                    continue
                shape = self._shape(item, segment)
                if isinstance(segment.id, int) and self._inventory.tree.has_file(png):
                    value = masks.panoptic_value(segment.id)
                    shape.mask = Instance(self._inventory.root / png, value)
                yield shape

    def _shape(self, item: Item, segment: _Segment) -> Shape:
        category = self._category(segment)
        label, bbox = str(category.name), segment.bbox or []
        if self._split == "train" or label not in self._inventory.category_ids:
            self._inventory.category_ids[label] = category.id
        if len(bbox) not in (4, 5) and (bbox or not segment.segmentation):
            raise ResnetkitError(
                f"In {self._path}, an object of image {item.id} has no bbox of four numbers."
            )
        if segment.keypoints:
            self._inventory.report_unused(self._name, "keypoints")

        outline: Any = segment.segmentation or None
        if isinstance(outline, list) and not isinstance(outline[0], list):
            outline = [outline]
        attributes = segment.attributes if isinstance(segment.attributes, dict) else {}
        degrees = self._degrees(segment, attributes)
        shape: Shape
        if outline is None or (len(bbox) == 4 and not degrees):
            shape = self._rectangle(item, label, segment, degrees)
        elif isinstance(outline, list):  # an outline needs no convention, as a rotated bbox does
            shape = Polygon(label, outline, is_rotated=bool(degrees))
        else:
            shape = RunLengths(label, outline)
        shape.mask, shape.crowd = outline, bool(segment.iscrowd)
        is_marked = segment.ignore or segment.difficult or attributes.get("difficult") is True
        shape.difficult = bool(is_marked)
        if item.is_drawn_upright and isinstance(outline, list):
            shape.canvas = placing.stated_frame(item)
        self._crowd_marks.add(shape, attributes)
        return shape

    def _degrees(self, segment: _Segment, attributes: dict[str, Any]) -> float:
        bbox = segment.bbox or []
        if len(bbox) == 5:
            return bbox[4] * (self._degrees_per_unit if segment.bbox_mode is None else 1)
        stated = segment.rotation or (segment.angle or 0) * self._degrees_per_unit
        return stated or documents.number(str(attributes.get("rotation") or 0))

    def _rectangle(self, item: Item, label: str, segment: _Segment, degrees: float) -> Rectangle:
        bbox, mode = segment.bbox or [], segment.bbox_mode
        rectangle = Rectangle(label, bbox[:4], Convention.XYWH, degrees)
        if mode is not None:
            if not isinstance(mode, int) or mode not in BBOX_MODES:
                raise UnusableLabels(f"the bbox_mode {str(mode)[:40]} is not one of 0, 1 and 4")
            rectangle.convention = BBOX_MODES[mode]
        elif len(bbox) == 5:
            self._with_fifth.append((item, rectangle))
        else:
            rectangle.area = segment.area
            self._plain.append(rectangle)
        return rectangle

    def _settle_conventions(self) -> None:
        if conventions.giving_stated_areas(self._plain) == [Convention.XYXY]:  # a converter's slip
            self._inventory.notes.note(
                "Each bbox is read as two corners, since only then does it have its stated area."
            )
            for rectangle in self._plain:
                rectangle.convention = Convention.XYXY
        if not self._with_fifth:
            return
        # COCO defines no rotated box. Tools add an angle to the centre, or to the corner.
        remedy = "Give each a bbox of four numbers or a polygon, or detectron2's bbox_mode."
        if any(self._angles) and all(0 <= angle <= 1 for angle in self._angles):
            raise ResnetkitError(
                f"In {self._path}, each bbox has a fifth number, which could be a score or an "
                f"angle. {remedy}"
            )
        unit = "degrees" if self._degrees_per_unit == 1 else "radians"
        subject = f"boxes of five numbers, with an angle in {unit},"
        candidates = [Convention.XYWH, Convention.CXCYWH]
        doubt = OpenConvention(self._with_fifth, candidates, subject, remedy)
        self._inventory.open_conventions.append(doubt)


def _has_bare_angle(segment: _Segment) -> bool:
    return len(segment.bbox or ()) == 5 and segment.bbox_mode is None and not segment.segmentation
