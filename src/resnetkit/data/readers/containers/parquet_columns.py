"""Which column of a Parquet file has the images, which their labels, and which their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data import groups
from resnetkit.data.dataset import LabelKind
from resnetkit.data.readers.boxes.hugging_face import BOX_KEYS, CLASS_KEYS
from resnetkit.data.readers.containers.dataset_cards import ClassNames
from resnetkit.data.readers.containers.parquet_files import ParquetFile

# Headings without case or punctuation, the most telling first.
IMAGE_HEADINGS = ("image", "img", "pixelvalues", "photo", "jpg", "png")
NAME_HEADINGS = (
    "path",
    "filepath",
    "imagepath",
    "imagefilepath",
    "filename",
    "file",
    "imagename",
    "name",
)
LABEL_HEADINGS = (
    "label",
    "labels",
    "finelabel",
    "class",
    "classes",
    "cls",
    "category",
    "target",
    "labelname",
    "tags",
)
BOX_HEADINGS = ("objects", "bbox", "bboxes", "box", "boxes", "annotations", "xmin", "x1", "faces")


@dataclass(frozen=True)
class Columns:
    """An empty heading means that there is no such column."""

    image: str
    name: str
    split: str
    label: str
    objects: str  # each row's boxes with their classes; never together with `label`
    class_names: list[str]
    undecided: list[str]  # with no obvious label, the columns that are left to the rules for tables
    problems: list[Problem]
    group: str = ""

    def to_read(self, file: ParquetFile) -> list[str]:
        """The columns that are needed of this file, which must agree with the first. A test split may lack labels."""
        if self.image not in file.bytes_columns():
            raise ResnetkitError(
                f"{file.path} lacks the column of images, '{self.image}', that the other files have."
            )
        own = (
            _object_classes(file.class_names, self.objects)
            if self.objects
            else file.class_names.get(self.label)
        )
        if own and own != self.class_names:
            raise ResnetkitError(
                f"{file.path} numbers its classes differently from the other files. Give the files of one data set."
            )
        wanted = [
            name
            for name in (
                self.name,
                self.split,
                self.label,
                self.objects,
                self.group,
                *self.undecided,
            )
            if name in file.types
        ]
        return wanted + [f"{self.image}.path"] * ("path" in file.fields(self.image))


def choose(
    file: ParquetFile, names_in_card: ClassNames, wanted: LabelKind | None
) -> Columns | None:
    """None if no column holds images."""
    if not (images := [name for name in file.bytes_columns() if file.holds_images(name)]):
        return None
    image = images[0] if len(images) == 1 else _headed(images, IMAGE_HEADINGS)
    if not image:
        raise ResnetkitError(
            f"{file.path} has several columns of images, {listing(images)}. Name one 'image'."
        )
    class_names = names_in_card | file.class_names
    plain = [
        name
        for name in file.types
        if name not in file.bytes_columns() and not name.startswith("__")
    ]
    name, split = (
        _headed([one for one in plain if one not in class_names], NAME_HEADINGS),
        _headed(plain, ("split",)),
    )
    boxes = [
        one
        for one in plain
        if _headed([one], BOX_HEADINGS) or _headed(file.fields(one), BOX_HEADINGS)
    ]
    others = [one for one in plain if one not in (name, split, *boxes) and not file.fields(one)]
    named = [one for one in others if one in class_names]
    label = (
        _headed(named, LABEL_HEADINGS)
        or _headed(others, LABEL_HEADINGS)
        or (named[0] if len(named) == 1 else "")
    )
    objects = next((one for one in boxes if set(file.fields(one)) & set(BOX_KEYS)), "")
    if objects and (wanted.has_objects if wanted else not label):
        return Columns(
            image,
            name,
            split,
            "",
            objects,
            _object_classes(class_names, objects),
            [],
            [],
            _headed(others, groups.HEADINGS),
        )
    if boxes and (
        not label or (wanted.has_objects if wanted else "list" in str(file.types[label]))
    ):
        raise ResnetkitError(
            f"{file.path} has boxes in its column '{boxes[0]}'. Boxes in Parquet are read for a detector only, "
            "from a column `objects` with `bbox` and `category` inside."
        )
    if not label and len(images) > 1:
        raise ResnetkitError(
            f"{file.path} pairs each image with another, in {listing(one for one in images if one != image)}, as for "
            "semantic segmentation. That is not read: it needs a column of classes, named 'label'."
        )
    if not label and not others:
        raise ResnetkitError(
            f"{file.path} holds images, but no labels. Add a column named 'label'."
        )
    group = _headed((one for one in others if one != label), groups.HEADINGS) if label else ""
    unused = [
        one
        for one in file.types
        if one not in (image, name, split, label, group) and not one.startswith("__")
    ]
    detail = f"labels come from '{label}', and not from {listing(unused)}"
    problems = [Problem("ignored", file.path.name, detail)] if label and unused else []
    return Columns(
        image,
        name,
        split,
        label,
        "",
        class_names.get(label, []),
        [] if label else others,
        problems,
        group,
    )


def _object_classes(class_names: ClassNames, objects: str) -> list[str]:
    return next(
        (
            class_names[f"{objects}.{key}"]
            for key in CLASS_KEYS
            if f"{objects}.{key}" in class_names
        ),
        [],
    )


def _headed(columns: Iterable[str], headings: tuple[str, ...]) -> str:
    by_heading = {re.sub(r"[\W_]", "", name.casefold()): name for name in columns}
    return next((by_heading[heading] for heading in headings if heading in by_heading), "")
