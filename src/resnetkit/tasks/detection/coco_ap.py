"""COCO's average precision, computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from resnetkit.data import masks
from resnetkit.data.objects import Objects
from resnetkit.results import Object
from resnetkit.tasks.detection.outputs import as_coco

MOST_OBJECTS = 100  # of a class in an image, as COCO defines it


def precisions(
    truths: Sequence[Objects],
    found: Sequence[list[Object]],
    classes: Sequence[str],
    of_masks: bool,
    most: int = MOST_OBJECTS,
) -> np.ndarray:
    """(10 IoUs from 0.5 to 0.95, 101 recalls, classes), with NaN for a class that has no objects."""
    position = {name: at for at, name in enumerate(classes)}
    true, answers = [], []
    for image, (objects, own) in enumerate(zip(truths, found, strict=True)):
        for at, box in enumerate(objects.boxes.astype(float).round(2).tolist()):
            # COCO has no "difficult". An area outside every range has the same effect.
            row = _row(
                image,
                int(objects.labels[at]),
                box,
                masks.of_object(objects, at) if of_masks else None,
            )
            true.append(
                row
                | {"iscrowd": int(objects.crowd[at]), "area": -1 if objects.difficult[at] else 1}
            )
        answers += [
            _row(image, position[one.label], one.box, one.mask) | {"score": one.score}
            for one in own
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            _index(true, truths, classes),
            _index(answers, truths, classes),
            "segm" if of_masks else "bbox",
        )
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = (
            [[0, 2]],
            ["all"],
            [most],
        )
        scorer.evaluate()
        scorer.accumulate()
    values = scorer.eval["precision"][..., 0, 0]
    return np.where(values < 0, np.nan, values)


def _row(
    image: int, label: int, box: Sequence[float], mask: dict[str, Any] | None
) -> dict[str, Any]:
    return {
        "image_id": image,
        "category_id": label,
        "bbox": as_coco(box),
        "segmentation": mask,
        "area": 1,
    }


def _index(rows: list[dict[str, Any]], truths: Sequence[Objects], classes: Sequence[str]) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [
            {"id": at, "width": own.size[0], "height": own.size[1]} for at, own in enumerate(truths)
        ],
        "categories": [{"id": at} for at in range(len(classes))],
        "annotations": [
            row | {"id": number} for number, row in enumerate(rows, 1)
        ],  # 0 would mean "unmatched"
    }
    index.createIndex()
    return index
