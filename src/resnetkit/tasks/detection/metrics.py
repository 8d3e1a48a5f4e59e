"""Average precision by COCO's and PASCAL VOC's rules, and the choice of a minimum score.

`truths` and `answers` have an entry for each image: its labelled objects, and a model's.
"""

import contextlib
import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from resnetkit.data import masks
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.results import Object
from resnetkit.tasks.detection.boxes import as_coco, intersections, sides
from resnetkit.tasks.detection.predictor import DEFAULT_MIN_SCORE, Detections

COCO_MAX_DETECTIONS = 100  # of a class in an image
TILED_MAX_DETECTIONS = 1000
VOC_IOU = 0.5
# An answer's outcome is the index of the object that it finds, or one of these.
FALSE_ALARM = -1
UNCOUNTED = -2  # it finds a difficult object or lies in a crowd, so it is neither right nor wrong
MIN_SCORE_CANDIDATES = np.arange(5, 96) / 100


# COCO's rules, as pycocotools computes them


def coco_precisions(
    truths: Sequence[Objects],
    answers: Sequence[list[Object]],
    classes: Sequence[str],
    of_masks: bool,
    max_detections: int = COCO_MAX_DETECTIONS,
) -> np.ndarray:
    """Return the precision at (10 IoUs from 0.5 to 0.95, 101 recalls, classes).

    It is NaN for a class that has no objects.
    """
    # COCO has no "difficult", but it ignores an object whose area is out of the range being scored.
    area_range, in_range, out_of_range = [0, 2], 1, -1
    label_of = {name: label for label, name in enumerate(classes)}
    true_rows = []
    answer_rows = []
    for image, (truth, image_answers) in enumerate(zip(truths, answers, strict=True)):
        for index, box in enumerate(truth.boxes.astype(float).round(2).tolist()):
            mask = masks.of_object(truth, index) if of_masks else None
            row = _coco_row(image, int(truth.labels[index]), box, mask)
            area = out_of_range if truth.difficult[index] else in_range
            true_rows.append(row | {"area": area, "iscrowd": int(truth.crowd[index])})
        for answer in image_answers:
            row = _coco_row(image, label_of[answer.label], answer.box, answer.mask)
            answer_rows.append(row | {"area": in_range, "score": answer.score})

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            _coco_index(true_rows, truths, classes),
            _coco_index(answer_rows, truths, classes),
            "segm" if of_masks else "bbox",
        )
        scorer.params.areaRng = [area_range]
        scorer.params.areaRngLbl = ["all"]
        scorer.params.maxDets = [max_detections]
        scorer.evaluate()
        scorer.accumulate()
    precisions = scorer.eval["precision"][..., 0, 0]
    return np.where(precisions < 0, np.nan, precisions)


def _coco_row(
    image: int, label: int, box: Sequence[float], mask: dict[str, Any] | None
) -> dict[str, Any]:
    return {"image_id": image, "category_id": label, "bbox": as_coco(box), "segmentation": mask}


def _coco_index(
    rows: list[dict[str, Any]], truths: Sequence[Objects], classes: Sequence[str]
) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [
            {"id": image, "width": truth.size[0], "height": truth.size[1]}
            for image, truth in enumerate(truths)
        ],
        "categories": [{"id": label} for label in range(len(classes))],
        # These ids start at 1, since pycocotools takes 0 for "unmatched".
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    index.createIndex()
    return index


# PASCAL VOC's rules, as its development kit defines them


@dataclass(frozen=True)
class VocMatches:
    """A row for each answer in any image, best first."""

    images: np.ndarray
    indices: np.ndarray  # among its image's answers
    labels: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray  # the index of the object that it finds, FALSE_ALARM or UNCOUNTED

    @property
    def is_hit(self) -> np.ndarray:
        return self.outcomes >= 0

    @property
    def is_false_alarm(self) -> np.ndarray:
        return self.outcomes == FALSE_ALARM


class VocPrecision(NamedTuple):
    """A class's average precision."""

    at_11_points: float  # as in VOC 2007
    at_all_points: float  # as in later years


def voc_overlaps(
    boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False
) -> np.ndarray:
    """Return the IoU (boxes, others), by the kit's rule that a box includes both its end pixels.

    Against another that `is_crowd`, it is the fraction of the box that lies inside.
    """

    def pixel_counts(corners: np.ndarray) -> np.ndarray:
        return (sides(corners) + 1).clip(0).prod(-1)

    boxes = boxes.reshape(-1, 1, 4)
    others = others.reshape(1, -1, 4)
    common = pixel_counts(intersections(boxes, others))
    union = pixel_counts(boxes) + pixel_counts(others) - common
    return common / np.where(is_crowd, pixel_counts(boxes), union)


def voc_matches(
    truths: Sequence[Objects], answers: Sequence[list[Object]], classes: Sequence[str]
) -> VocMatches:
    """Match the answers to the objects. Each object goes to the best answer that overlaps it."""
    label_of = {name: label for label, name in enumerate(classes)}
    images: list[int] = []
    indices: list[int] = []
    labels: list[int] = []
    scores: list[float] = []
    outcomes: list[int] = []
    for image, (truth, image_answers) in enumerate(zip(truths, answers, strict=True)):
        image_labels = [label_of[answer.label] for answer in image_answers]
        images += [image] * len(image_answers)
        indices += range(len(image_answers))
        labels += image_labels
        scores += [answer.score for answer in image_answers]
        outcomes += _voc_outcomes(truth, image_answers, np.array(image_labels))
    best_first = np.argsort(-np.array(scores), kind="stable")
    return VocMatches(
        images=np.array(images, int)[best_first],
        indices=np.array(indices, int)[best_first],
        labels=np.array(labels, int)[best_first],
        scores=np.array(scores, float)[best_first],
        outcomes=np.array(outcomes, int)[best_first],
    )


def _voc_outcomes(truth: Objects, answers: list[Object], labels: np.ndarray) -> list[int]:
    """Return the outcome of each of one image's answers."""
    boxes = np.array([answer.box for answer in answers])
    overlaps = voc_overlaps(boxes, truth.boxes, truth.crowd)
    overlaps = np.where((labels[:, None] == truth.labels) & (overlaps >= VOC_IOU), overlaps, 0)
    outcomes = [FALSE_ALARM] * len(answers)
    taken: set[int] = set()
    for index in np.argsort([-answer.score for answer in answers], kind="stable").tolist():
        with_single_objects = overlaps[index] * ~truth.crowd
        nearest = int(with_single_objects.argmax()) if with_single_objects.any() else None
        if nearest is None or nearest in taken:
            if overlaps[index, truth.crowd].any():
                outcomes[index] = UNCOUNTED
        elif truth.difficult[nearest]:
            outcomes[index] = UNCOUNTED
        else:
            outcomes[index] = nearest
            taken.add(nearest)
    return outcomes


def voc_average_precision(matches: VocMatches, label: int, object_count: int) -> VocPrecision:
    """Return the average precision of a class that has `object_count` objects to find."""
    is_hit = matches.is_hit[(matches.labels == label) & (matches.outcomes != UNCOUNTED)]
    hits = is_hit.cumsum()
    precisions = hits / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]  # the best at this recall or more
    at_tenths = [envelope[10 * hits >= tenth * object_count].max(initial=0) for tenth in range(11)]
    return VocPrecision(float(np.mean(at_tenths)), float(envelope[is_hit].sum() / object_count))


# A detector's minimum score


def best_min_score(
    matches: VocMatches, object_count: int, among: np.ndarray | bool = True
) -> float | None:
    """Return the score with the best F1 over all classes together, or None if no answer is right.

    `among` is a mask of the answers to go by. Few images leave many scores tied, and then the one
    nearest to the usual default is the safest.
    """

    def count_at_each_candidate(rows: np.ndarray) -> np.ndarray:
        scores = matches.scores[rows & among]
        return np.array([(scores >= candidate).sum() for candidate in MIN_SCORE_CANDIDATES])

    hits = count_at_each_candidate(matches.is_hit)
    false_alarms = count_at_each_candidate(matches.is_false_alarm)
    if not hits.any():
        return None
    f1 = 2 * hits / (hits + false_alarms + object_count)
    tied = MIN_SCORE_CANDIDATES[f1 == f1.max()]
    return float(tied[np.abs(tied - DEFAULT_MIN_SCORE).argmin()])


def cross_fitted_min_scores(
    matches: VocMatches, object_counts: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return for each answer the best minimum score by the folds that its image is not in.

    `object_counts` and `folds` have an entry for each image.
    """
    min_scores = np.zeros(len(matches.scores))
    for fold in np.unique(folds):
        in_fold = folds[matches.images] == fold
        other_objects = int(object_counts[folds != fold].sum())
        min_scores[in_fold] = best_min_score(matches, other_objects, ~in_fold) or DEFAULT_MIN_SCORE
    return min_scores


# Both sets of rules on a whole split


class MatchedSplit:
    """A split's labelled objects and a model's answers, matched by each set of rules."""

    def __init__(
        self, split: Split, detections: Sequence[Detections], classes: Sequence[str]
    ) -> None:
        self.split = split
        self.classes = classes
        self.truths = [split.objects[name] for name in split.names]
        self.answers = [image.objects for image in detections]
        self.tiled_images = sum(bool(image.tiles) for image in detections)
        labels = np.concatenate([truth.labels[truth.counted] for truth in self.truths])
        self.class_counts = np.bincount(labels, minlength=len(classes))  # of the objects to find
        self.present_labels: list[int] = np.flatnonzero(self.class_counts).tolist()
        self.voc = voc_matches(self.truths, self.answers, classes)

    @functools.cached_property
    def box_precisions(self) -> np.ndarray:
        """The `coco_precisions` of the boxes. Index 0 is an IoU of 0.5."""
        return self._coco_precisions(of_masks=False)

    @functools.cached_property
    def object_scores(self) -> list[np.ndarray]:
        """For each image, the score of the answer that finds each object, or 0 if none does."""
        scores = [np.zeros(len(truth)) for truth in self.truths]
        for row in np.flatnonzero(self.voc.is_hit).tolist():
            scores[self.voc.images[row]][self.voc.outcomes[row]] = self.voc.scores[row]
        return scores

    def examples(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `object_scores` of a class's objects, and the image that each is in."""
        scores = [
            image_scores[truth.counted & (truth.labels == label)]
            for truth, image_scores in zip(self.truths, self.object_scores, strict=True)
        ]
        images = np.repeat(np.arange(len(scores)), [len(of_image) for of_image in scores])
        return np.concatenate(scores), images

    def mask_precisions(self) -> np.ndarray:
        return self._coco_precisions(of_masks=True)

    def precision_recall(
        self, min_score: float | np.ndarray, label: int | None = None
    ) -> tuple[float | None, float | None]:
        """Return the precision and recall of one class, or of all. Either is None if it is 0 / 0.

        `min_score` may have an entry for each row of `voc`.
        """
        is_answered = self.voc.scores >= min_score
        objects = int(self.class_counts.sum())
        if label is not None:
            is_answered &= self.voc.labels == label
            objects = int(self.class_counts[label])
        hits = int(self.voc.is_hit[is_answered].sum())
        answers = hits + int(self.voc.is_false_alarm[is_answered].sum())
        precision = hits / answers if answers else None
        recall = hits / objects if objects else None
        return precision, recall

    def count_by_image(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of each image's answers are in the mask `rows`, which is over `voc`."""
        return np.bincount(self.voc.images[rows], minlength=len(self.truths))

    def _coco_precisions(self, of_masks: bool) -> np.ndarray:
        limit = COCO_MAX_DETECTIONS
        if self.tiled_images:  # COCO's limit is meant for photos, and here it would cap the recall
            limit = max(TILED_MAX_DETECTIONS, 2 * max(len(truth) for truth in self.truths))
        return coco_precisions(self.truths, self.answers, self.classes, of_masks, limit)
