"""`predict --dataset`: the images with the objects found in them, laid out for annotation tools and for `train`."""

import abc
import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError, choose, listing
from resnetkit.core.files import write_atomically
from resnetkit.data import classes as class_names
from resnetkit.data import decode, masks
from resnetkit.results import Object, Prediction
from resnetkit.tasks.detection.outputs import as_coco
from resnetkit.tasks.detection.resizing import Picture, Size
from resnetkit.tasks.outputs import PredictionJob, Writer
from resnetkit.tasks.predictor import Predicted

COPIED_FORMATS = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # which every tool opens
LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
STEM_BYTES = 150
NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
WHY_NO_VAL = """\
# These labels are a model's predictions, so there is no validation split.
# Once you have corrected them, `resnet train` holds one out.
# For another trainer, add a `val` of other images, whose labels you have checked.
"""


class DatasetWriter(Writer, abc.ABC):
    image_folder = "images"
    holds_masks = False

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.classes = job.predictor.card.classes
        self.taken = {
            "classes"
        }  # stems, in lower case. Tools take labels/classes.txt for the list of classes.
        self.renamed: list[str] = []

    @abc.abstractmethod
    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        """`image` is the file in the data set."""

    @abc.abstractmethod
    def finish_labels(self) -> None:
        """Write the files that describe all the images."""

    def add(
        self, index: int, predicted: Predicted[Picture, Any], prediction: Prediction
    ) -> Prediction:
        file, picture = self.job.files[index], predicted.prepared
        if prediction.frame is None:
            stem, (suffix, content) = self._free_stem(file, ""), _upright_file(file)
        else:
            stem, (suffix, content) = (
                self._free_stem(file, f"-{prediction.frame:06}"),
                _encoded(picture.image, True),
            )
        write_atomically(image := self.target / self.image_folder / (stem + suffix), content)
        objects = [one for one in prediction.objects or () if min(as_coco(one.box)[2:]) > 0]
        if not self.holds_masks and any(one.mask for one in objects):
            self.job.reporter.note(
                f"{self.target} gets the boxes alone. --format coco also holds masks."
            )
        self.add_labels(image, picture.size, objects)
        return prediction

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if self.renamed:
            self.job.reporter.note(
                f"To be plain and distinct, some names differ there: {listing(self.renamed)}."
            )
        if self.target.exists():
            self.finish_labels()

    def write(self, name: str, text: str) -> None:
        write_atomically(self.target / name, text.encode(errors="backslashreplace"))

    def _free_stem(self, file: Path, ending: str) -> str:
        """Labels are paired with images by stem, whatever the suffix, and some file systems ignore case."""
        plain = (
            re.sub(r"[^\w.()+ -]", "_", class_names.tidy(file.stem))
            .encode()[:STEM_BYTES]
            .decode(errors="ignore")
        )
        plain = (plain.strip(". ") or "image") + ending
        stems = itertools.chain(
            [plain], (f"{plain}-{number}" for number in itertools.count(len(self.taken)))
        )
        stem = next(stem for stem in stems if stem.casefold() not in self.taken)
        self.taken.add(stem.casefold())
        if (
            stem != file.stem + ending
            and (change := f"{file} is {stem.removesuffix(ending)}") not in self.renamed[-1:]
        ):
            self.renamed.append(change)
        return stem


class Yolo(DatasetWriter):
    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        rows = []
        for one in objects:
            first, last = np.reshape(one.box, (2, 2)) / size
            shares = " ".join(f"{share:.7f}" for share in (*(first + last) / 2, *(last - first)))
            rows.append(f"{self.classes.index(one.label)} {shares}\n")
        self.write(f"labels/{image.stem}.txt", "".join(rows))

    def finish_labels(self) -> None:
        import yaml  # every `predict` imports this module, and few need YAML

        config = {"train": self.image_folder, "names": dict(enumerate(self.classes))}
        self.write("data.yaml", WHY_NO_VAL + yaml.safe_dump(config, sort_keys=False))
        self.write("classes.txt", "".join(" ".join(name.split()) + "\n" for name in self.classes))


class Voc(DatasetWriter):
    image_folder = "JPEGImages"

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        self.stems: list[str] = []
        if unfit := list(filter(NOT_IN_XML.search, self.classes)):
            raise ResnetkitError(
                f"XML cannot hold the class names {listing(unfit)}. Give --format yolo or coco."
            )

    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        top = ElementTree.Element("annotation")
        _append(top, folder=self.image_folder, filename=image.name)
        _append(ElementTree.SubElement(top, "size"), width=size[0], height=size[1], depth=3)
        for one in objects:
            element = ElementTree.SubElement(top, "object")
            _append(element, name=one.label, pose="Unspecified", truncated=0, difficult=0)
            first = np.minimum(np.round(one.box[:2]), np.subtract(size, 1)).astype(
                int
            )  # many tools read only integers
            last = np.maximum(np.round(one.box[2:]), first + 1).astype(int)
            _append(
                ElementTree.SubElement(element, "bndbox"),
                xmin=first[0],
                ymin=first[1],
                xmax=last[0],
                ymax=last[1],
            )
        ElementTree.indent(top)
        self.write(f"Annotations/{image.stem}.xml", ElementTree.tostring(top, "unicode") + "\n")
        self.stems.append(image.stem)

    def finish_labels(self) -> None:
        self.write("ImageSets/Main/default.txt", "".join(f"{stem}\n" for stem in self.stems))


class Coco(DatasetWriter):
    holds_masks = True

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        known = job.predictor.card.detection and job.predictor.card.detection.category_ids
        self.category_ids = dict(zip(self.classes, known or itertools.count(1), strict=False))
        self.images: list[dict[str, object]] = []
        self.annotations: list[dict[str, object]] = []

    def add_labels(self, image: Path, size: Size, objects: Sequence[Object]) -> None:
        self.images.append(
            {
                "id": len(self.images) + 1,
                "file_name": image.name,
                "width": size[0],
                "height": size[1],
            }
        )
        for one in objects:
            bbox = as_coco(one.box)
            self.annotations.append(
                {
                    "id": len(self.annotations) + 1,
                    "image_id": len(self.images),
                    "category_id": self.category_ids[one.label],
                    "bbox": bbox,
                    "area": masks.area(one.mask) if one.mask else round(bbox[2] * bbox[3], 2),
                    "segmentation": one.mask or [],
                    "iscrowd": 0,
                    "score": round(one.score, 4),
                }
            )

    def finish_labels(self) -> None:
        content = {
            "info": {"description": "Objects found by a model"},
            "licenses": [],
            "categories": [{"id": key, "name": name} for name, key in self.category_ids.items()],
            "images": self.images,
            "annotations": self.annotations,
        }
        self.write("annotations/instances_default.json", json.dumps(content))


FORMATS: dict[str, type[DatasetWriter]] = {"yolo": Yolo, "voc": Voc, "coco": Coco}


def writer(target: Path, job: PredictionJob, default: str = "yolo") -> Writer:
    return FORMATS[choose("format", (job.dataset_format or default).lower(), list(FORMATS))](
        target, job
    )


def _append(parent: ElementTree.Element, **tags: object) -> None:
    for tag, value in tags.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _upright_file(file: Path) -> tuple[str, bytes]:
    """A suffix and content. Tools disagree on whether to apply an EXIF orientation, so no copy keeps one."""
    with file.open("rb") as opened:
        kind = decode.identify(opened, str(file), decode.MAX_PIXELS).format
    if kind in COPIED_FORMATS and decode.measure(file)[1] == 1:
        return COPIED_FORMATS[kind], file.read_bytes()
    return _encoded(decode.decode(file), kind in LOSSY_FORMATS)


def _encoded(image: Image.Image, lossy: bool) -> tuple[str, bytes]:
    kind, bare, buffer = "JPEG" if lossy else "PNG", image.copy(), io.BytesIO()
    bare.info.clear()
    bare.save(buffer, kind, quality=95)
    return COPIED_FORMATS[kind], buffer.getvalue()
