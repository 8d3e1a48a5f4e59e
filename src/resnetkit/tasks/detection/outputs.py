"""The files that `predict` writes for a model of boxes. This imports no torch.

`--csv`, `--draw` and `--coco` come first. `--dataset` lays the images out with their objects, in
one of `FORMATS`, for annotation tools and for `train`.
"""

import abc
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from resnetkit.config.card import Card
from resnetkit.core.errors import MAX_PIXELS, ResnetkitError, choose, listing
from resnetkit.core.files import GrowingFile, write_atomically
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data import classes as class_names
from resnetkit.data import decode, masks
from resnetkit.data.video import is_video
from resnetkit.results import Object, Prediction
from resnetkit.tasks.detection import drawing
from resnetkit.tasks.detection.boxes import Size, as_coco, at_both_corners, centres, sides
from resnetkit.tasks.detection.predictor import Detections
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer
from resnetkit.tasks.predictor import Predicted

PredictedImage = Predicted[Picture, Detections]

PORTABLE_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # formats that every tool opens
LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
MAX_STEM_BYTES = 150
NOT_IN_STEMS = re.compile(r"[^\w.()+ -]")
NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
FITS_LABEL_MAP = re.compile(r"[^\s#:][^\n\r:]*")  # a class name that labelmap.txt can hold
WHY_NO_VAL = """\
# These labels are a model's predictions, so there is no validation split.
# Once you have corrected them, `resnet train` holds one out.
# For another trainer, add a `val` of other images, whose labels you have checked.
"""


class ObjectTable(PredictionTable):
    """`--csv`: a row for each object, and one for each image that has none."""

    extra_columns: Sequence[str] = ("x1", "y1", "x2", "y2")

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        for detection in prediction.objects or ():
            yield detection.label, detection.score, self.cells(detection)
        if not prediction.objects:
            yield None, None, [None] * len(self.extra_columns)

    def cells(self, detection: Object) -> Sequence[object]:
        return detection.box


class MaskTable(ObjectTable):
    """`--csv` for objects with masks."""

    extra_columns = (*ObjectTable.extra_columns, "area")

    def cells(self, detection: Object) -> Sequence[object]:
        return *detection.box, detection.area


class Drawings(Writer):
    """`--draw`: each image with its objects drawn on it."""

    def add(self, index: int, predicted: PredictedImage, prediction: Prediction) -> Prediction:
        if prediction.frame is None:  # the network may have seen a shrunken copy of the file
            original = decode.decode(self.job.files[index], None, self.job.predictor.card.windowing)
        else:
            original = predicted.prepared.image
        picture = drawing.drawn(original, prediction.objects or [], self.job.predictor.card.classes)
        path = self.save_picture(picture, index, "jpeg", prediction.frame)
        return replace(prediction, drawing=path)


class CocoResults(Writer):
    """`--coco`: COCO's list of results. By default it has even the lowest scores, as AP needs."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        if any(is_video(file.name) for file in job.files):
            raise ResnetkitError(
                "--coco has no ids for a video's frames. Give --dataset FOLDER --format coco."
            )
        self.image_ids = self._choose_image_ids()
        self.category_ids = self._choose_category_ids()
        self.file = GrowingFile(target, b"[", b"]")
        self.is_empty = True
        if job.min_score is None:
            job.reporter.note(
                f"{target} also gets the objects with low scores, which average precision needs."
            )

    def add(self, index: int, predicted: PredictedImage, prediction: Prediction) -> Prediction:
        job = self.job
        unfiltered = job.predictor.answer(None, predicted.output, job.top, job.min_score or 0)
        rows = []
        for detection in unfiltered.objects or ():
            if detection.label in self.category_ids:
                rows.append(json.dumps(self._row(index, detection)))
        if rows:
            separator = "" if self.is_empty else ", "
            self.file.append((separator + ", ".join(rows)).encode())
            self.is_empty = False
        return prediction

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if self.is_empty:
            self.file.append(b"")  # which creates the file

    def _row(self, index: int, detection: Object) -> dict[str, object]:
        row: dict[str, object] = {
            "image_id": self.image_ids[index],
            "category_id": self.category_ids[detection.label],
            "bbox": as_coco(detection.box),
            "score": detection.score,
        }
        if detection.mask:
            row["segmentation"] = detection.mask
        return row

    def _choose_image_ids(self) -> Sequence[int | str]:
        """Return a COCO file's ids; else the numbers that name the files; else their paths."""
        job = self.job
        ids: list[int | str] = []
        for file, listed_id in zip(job.files, job.image_ids, strict=True):
            if listed_id is not None:
                ids.append(listed_id)
            elif file.stem.isdecimal():
                ids.append(int(file.stem))

        if len(set(ids)) < len(job.files):
            job.reporter.note(
                "Each image's id is its path, or an absolute path's end. "
                "Give one COCO file as PATH to use its ids."
            )
            paths = [str(file) for file in job.files]
            short_paths = ShortPaths(paths)
            return [short_paths.path(path) for path in paths]
        if None in job.image_ids:
            job.reporter.note(
                "Each image's id is the number in its name. "
                "Give a COCO file as PATH to use its ids."
            )
        return ids

    def _choose_category_ids(self) -> dict[str, int]:
        """Return the ids that a COCO file among the inputs gives the classes; else the model's."""
        card, listed, reporter = self.job.predictor.card, self.job.category_ids, self.job.reporter
        if not listed:
            if not (card.detection and card.detection.category_ids):
                reporter.note(
                    "The model was not trained on a COCO file, "
                    "so category ids count its classes from 1."
                )
            return _category_ids_of(card)

        listed_names = list(listed)
        positions = class_names.match(card.classes, listed_names)
        ids = {}
        for name, position in zip(card.classes, positions, strict=True):
            if position >= 0:
                ids[name] = listed[listed_names[position]]
        absent = [name for name in card.classes if name not in ids]
        if absent:
            reporter.note(
                f"The COCO file has no category {listing(absent)}, so the results leave those out."
            )
        return ids


def _category_ids_of(card: Card) -> dict[str, int]:
    """Return the ids in the COCO file that the model was trained on; else numbers from 1."""
    if card.detection and card.detection.category_ids:
        return dict(zip(card.classes, card.detection.category_ids, strict=True))
    return _numbered_from_1(card.classes)


def _numbered_from_1(classes: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes, 1)}


class DatasetWriter(Writer, abc.ABC):
    """`--dataset`: copies the images under plain names. A subclass writes their labels."""

    image_folder = "images"
    holds_masks = False

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.classes = job.predictor.card.classes
        # In lower case. Tools would take labels/classes.txt for the list of classes.
        self.taken_stems = {"classes"}
        self.renamings: list[str] = []

    @abc.abstractmethod
    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        """Write or keep the labels of `image`, which is the file in the data set."""

    @abc.abstractmethod
    def finish_labels(self) -> None:
        """Write the files that describe all the images."""

    def add(self, index: int, predicted: PredictedImage, prediction: Prediction) -> Prediction:
        file = self.job.files[index]
        if prediction.frame is None:
            stem = self._take_stem(file)
            copy = _upright_copy(file)
        else:
            stem = self._take_stem(file, ending=f"-{prediction.frame:06}")
            copy = _encode(predicted.prepared.image, "JPEG")
        image = self.target / self.image_folder / (stem + copy.suffix)
        write_atomically(image, copy.content)

        objects = [detection for detection in prediction.objects or () if _has_area(detection)]
        if not self.holds_masks and any(detection.mask for detection in objects):
            self.job.reporter.note(
                f"{self.target} gets the boxes alone. --format coco also holds masks."
            )
        self.add_labels(image, predicted.prepared.size, objects)
        return prediction

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if self.renamings:
            self.job.reporter.note(
                f"To be plain and distinct, some names differ there: {listing(self.renamings)}."
            )
        if self.target.exists():
            self.finish_labels()

    def write(self, name: str, text: str) -> None:
        write_atomically(self.target / name, text.encode(errors="backslashreplace"))

    def _take_stem(self, file: Path, ending: str = "") -> str:
        """Return a plain stem for a copy of `file`, which no other image has in any case.

        Tools pair labels with images by stem alone, and some file systems ignore case.
        """
        plain = NOT_IN_STEMS.sub("_", class_names.tidy(file.stem))
        plain = plain.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
        plain = (plain.strip(". ") or "image") + ending
        stem = plain
        number = len(self.taken_stems)
        while stem.casefold() in self.taken_stems:
            stem = f"{plain}-{number}"
            number += 1
        self.taken_stems.add(stem.casefold())

        renaming = f"{file} is {stem.removesuffix(ending)}"
        is_repeat = renaming in self.renamings[-1:]  # as for each frame of a video
        if stem != file.stem + ending and not is_repeat:
            self.renamings.append(renaming)
        return stem


class YoloWriter(DatasetWriter):
    """A text file for each image, with each box's centre and size as fractions of the image."""

    # CVAT takes what follows the first two folders for an image's name.
    image_folder = "images/train"
    label_folder = "labels/train"

    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        lines = []
        for detection in objects:
            box = np.divide(detection.box, at_both_corners(size))
            numbers = " ".join(f"{number:.7f}" for number in (*centres(box), *sides(box)))
            lines.append(f"{self.classes.index(detection.label)} {numbers}\n")
        self.write(f"{self.label_folder}/{image.stem}.txt", "".join(lines))

    def finish_labels(self) -> None:
        import yaml  # every `predict` imports this module, and few need YAML

        config = {"train": self.image_folder, "names": dict(enumerate(self.classes))}
        self.write("data.yaml", WHY_NO_VAL + yaml.safe_dump(config, sort_keys=False))
        self.write("classes.txt", "".join(" ".join(name.split()) + "\n" for name in self.classes))


class FlatYoloWriter(YoloWriter):
    """YOLO with no folder for a split, as Label Studio's importer needs it."""

    image_folder = "images"
    label_folder = "labels"


class VocWriter(DatasetWriter):
    """An XML file for each image."""

    image_folder = "JPEGImages"

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.stems: list[str] = []
        unfit = [name for name in self.classes if NOT_IN_XML.search(name)]
        if unfit:
            raise ResnetkitError(
                f"XML cannot hold the class names {listing(unfit)}. Give --format yolo or coco."
            )

    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        root = ElementTree.Element("annotation")
        _add_children(root, folder=self.image_folder, filename=image.name)
        _add_children(ElementTree.SubElement(root, "size"), width=size[0], height=size[1], depth=3)
        for detection in objects:
            element = ElementTree.SubElement(root, "object")
            _add_children(
                element, name=detection.label, pose="Unspecified", truncated=0, difficult=0
            )
            # Many tools read only integers. The box stays in the image, and a pixel across.
            xmin, ymin, xmax, ymax = map(round, detection.box)
            xmin, ymin = min(xmin, size[0] - 1), min(ymin, size[1] - 1)
            xmax, ymax = max(xmax, xmin + 1), max(ymax, ymin + 1)
            bndbox = ElementTree.SubElement(element, "bndbox")
            _add_children(bndbox, xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        ElementTree.indent(root)
        self.write(f"Annotations/{image.stem}.xml", ElementTree.tostring(root, "unicode") + "\n")
        self.stems.append(image.stem)

    def finish_labels(self) -> None:
        self.write("ImageSets/Main/default.txt", "".join(f"{stem}\n" for stem in self.stems))
        # Without this list, datumaro assumes VOC's 20 classes, and CVAT those of its task.
        if all(map(FITS_LABEL_MAP.fullmatch, self.classes)):
            self.write("labelmap.txt", "".join(f"{name}:::\n" for name in self.classes))


class CocoWriter(DatasetWriter):
    """One JSON file for all the images.

    Each mask is a single polygon. Label Studio cannot import run lengths, and would make an object
    of each of several polygons.
    """

    holds_masks = True

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.category_ids = _category_ids_of(job.predictor.card)
        if 0 in self.category_ids.values():  # which CVAT reads as no label
            self.category_ids = _numbered_from_1(self.classes)
        self.images: list[dict[str, object]] = []
        self.annotations: list[dict[str, object]] = []

    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        image_id = len(self.images) + 1
        self.images.append(
            {"id": image_id, "file_name": image.name, "width": size[0], "height": size[1]}
        )
        for detection in objects:
            bbox = as_coco(detection.box)
            polygon = masks.as_polygon(detection.mask) if detection.mask else []
            area = detection.area if polygon else round(bbox[2] * bbox[3], 2)
            annotation = {
                "id": len(self.annotations) + 1,
                "image_id": image_id,
                "category_id": self.category_ids[detection.label],
                "bbox": bbox,
                "area": area,
                "segmentation": [polygon] if polygon else [],
                "iscrowd": 0,
                "score": round(detection.score, 4),
            }
            self.annotations.append(annotation)

    def finish_labels(self) -> None:
        content = {
            "info": {"description": "Objects found by a model"},
            "licenses": [],
            "categories": [{"id": key, "name": name} for name, key in self.category_ids.items()],
            "images": self.images,
            "annotations": self.annotations,
        }
        self.write("annotations/instances_default.json", json.dumps(content))


FORMATS: dict[str, type[DatasetWriter]] = {
    "yolo": YoloWriter,
    "yolo-flat": FlatYoloWriter,
    "voc": VocWriter,
    "coco": CocoWriter,
}


def dataset_writer(target: Path, job: PredictionJob, default_format: str = "yolo") -> Writer:
    """Return the writer for the job's `--format`."""
    name = choose("format", (job.dataset_format or default_format).lower(), list(FORMATS))
    return FORMATS[name](target, job)


def _has_area(detection: Object) -> bool:
    _, _, width, height = as_coco(detection.box)
    return width > 0 and height > 0


def _add_children(parent: ElementTree.Element, **texts: object) -> None:
    for tag, text in texts.items():
        ElementTree.SubElement(parent, tag).text = str(text)


class _ImageCopy(NamedTuple):
    suffix: str
    content: bytes


def _upright_copy(file: Path) -> _ImageCopy:
    """Return the file in a portable format, with no EXIF orientation: tools disagree on that.

    A deep image is copied as it is, orientation and all, since encoding it would lose its values.
    """
    if decode.is_deep(file):
        return _ImageCopy(file.suffix, file.read_bytes())
    with file.open("rb") as stream:
        image_format = decode.identify(stream, str(file), MAX_PIXELS).format
    if image_format in PORTABLE_SUFFIXES:
        _, orientation = decode.measure(file)
        if orientation == 1:
            return _ImageCopy(PORTABLE_SUFFIXES[image_format], file.read_bytes())
    return _encode(decode.decode(file), "JPEG" if image_format in LOSSY_FORMATS else "PNG")


def _encode(image: Image.Image, image_format: str) -> _ImageCopy:
    without_metadata = image.copy()
    without_metadata.info.clear()
    buffer = io.BytesIO()
    without_metadata.save(buffer, image_format, quality=95)
    return _ImageCopy(PORTABLE_SUFFIXES[image_format], buffer.getvalue())
