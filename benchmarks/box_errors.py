"""Why a detector's mAP@.5 is under 1. The kinds of error follow TIDE (Bolya et al., arXiv 2008.08115)."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from pycocotools.mask import iou

from resnetkit.results import Object
from resnetkit.tasks.detection.boxes import as_coco
from resnetkit.tasks.detection.metrics import coco_precisions

HIT, NEAR = 0.5, 0.1  # IoU
FOUND, IGNORED = "found", "ignored"
KINDS = CLASS, PLACEMENT, MISS, FALSE_ALARM = "wrong class", "misplaced", "missed", "false alarm"
# The root of a box's share of its image's area. These are COCO's 32 and 96 px in an image of 640 x 480.
SIZES = {"small": 0.058, "medium": 0.173, "large": np.inf}


@dataclass(frozen=True)
class Judged:
    answer: Object
    kind: str
    target: int | None = (
        None  # the true object that it finds, or that it would find if it were mended
    )


def judge(objects, answers, classes):
    """One image's answers, best first. An error on an object that is found, or that a better error is on, is a false
    alarm, since mending it would only make a duplicate."""
    answers = sorted(answers, key=lambda one: -one.score)
    if not (answers and len(objects)):
        return [Judged(one, FALSE_ALARM) for one in answers]
    boxes = [
        np.array([as_coco(box) for box in own])
        for own in ([one.box for one in answers], objects.boxes.tolist())
    ]
    overlaps = iou(*boxes, objects.crowd.astype(np.uint8))
    same = np.array([classes.index(one.label) for one in answers])[:, None] == objects.labels
    free, judged = objects.counted, {}

    def take(kind, candidates, least):
        for row, own in enumerate(overlaps * candidates):
            if row not in judged and (own * free).max() >= least:
                judged[row] = Judged(answers[row], kind, target := int((own * free).argmax()))
                free[target] = False

    take(FOUND, same, HIT)
    for row in np.flatnonzero((overlaps * same * ~objects.counted).max(1) >= HIT).tolist():
        judged.setdefault(row, Judged(answers[row], IGNORED))
    for row in np.flatnonzero((overlaps * same).max(1) >= HIT).tolist():  # duplicates
        judged.setdefault(row, Judged(answers[row], FALSE_ALARM))
    take(CLASS, ~same, HIT)
    take(PLACEMENT, same, NEAR)
    return [judged.get(row, Judged(one, FALSE_ALARM)) for row, one in enumerate(answers)]


def size_of(box, objects):
    share = np.sqrt((box[2] - box[0]) * (box[3] - box[1]) / np.prod(objects.size))
    return next(name for name, limit in SIZES.items() if share < limit)


class Breakdown:
    def __init__(self, truths, answers, classes):
        self.truths, self.answers, self.classes = truths, answers, classes
        self.judged = [
            judge(objects, own, classes) for objects, own in zip(truths, answers, strict=True)
        ]

    def gains(self):
        """How much mAP@.5 rises if one kind of error alone is mended."""
        before = self._map50(zip(self.truths, self.answers, strict=True))
        images = list(zip(self.truths, self.judged, strict=True))
        return {
            kind: self._map50(self._mended(kind, *image) for image in images) - before
            for kind in KINDS
        }

    def map50_of(self, size):
        """By COCO's rule: objects of other sizes are ignored, with their finds and with false alarms of those sizes."""
        images = []
        for objects, judged in zip(self.truths, self.judged, strict=True):
            others = np.array([size_of(box, objects) != size for box in objects.boxes], bool)
            kept = [
                one.answer
                for one in judged
                if one.kind == FOUND or size_of(one.answer.box, objects) == size
            ]
            images.append((replace(objects, difficult=objects.difficult | others), kept))
        return self._map50(images)

    def best_min_score(self):
        """The one with the highest F1. Detectors score on different scales, so no fixed one would be fair."""
        ranked = sorted(
            (one.answer.score, one.kind == FOUND)
            for own in self.judged
            for one in own
            if one.kind != IGNORED
        )
        if not ranked:
            return 1.0
        scores, hits = np.array(ranked[::-1]).T
        objects = sum(own.counted.sum() for own in self.truths)
        return float(scores[(hits.cumsum() / (objects + np.arange(1, len(hits) + 1))).argmax()])

    def counts(self, min_score):
        """By (size, kind). Each true object is found, of the wrong class, misplaced or missed."""
        counts = Counter()
        for objects, answers in zip(self.truths, self.answers, strict=True):
            judged = judge(
                objects, [one for one in answers if one.score >= min_score], self.classes
            )
            kinds = {one.target: one.kind for one in judged}
            for at in np.flatnonzero(objects.counted).tolist():
                counts[size_of(objects.boxes[at], objects), kinds.get(at, MISS)] += 1
            counts.update(
                (size_of(one.answer.box, objects), one.kind)
                for one in judged
                if one.kind == FALSE_ALARM
            )
        return counts

    def _mended(self, kind, objects, judged):
        if kind == MISS:
            missed = ~np.isin(
                np.arange(len(objects)), [one.target for one in judged if one.target is not None]
            )
            objects = replace(objects, difficult=objects.difficult | (missed & objects.counted))
        answers = [one.answer for one in judged if one.kind != kind]
        for one in judged:
            if one.kind == kind and one.target is not None:
                label, box = (
                    self.classes[objects.labels[one.target]],
                    tuple(objects.boxes[one.target].tolist()),
                )
                answers.append(replace(one.answer, label=label, box=box))
        return objects, answers

    def _map50(self, images):
        """NaN if there is nothing to find."""
        precisions = coco_precisions(*zip(*images, strict=True), self.classes, of_masks=False)[0]
        return float("nan") if np.isnan(precisions).all() else float(np.nanmean(precisions))
