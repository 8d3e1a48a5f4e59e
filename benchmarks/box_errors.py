"""Why a detector's mAP@.5 is under 1, in the kinds of error of TIDE (arXiv 2008.08115).

`truth` is an image's labelled objects, and its `detections` are the model's answers.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from pycocotools.mask import iou

from resnetkit.results import Object
from resnetkit.tasks.detection.boxes import as_coco
from resnetkit.tasks.detection.metrics import coco_precisions

HIT_IOU = 0.5
NEAR_IOU = 0.1

FOUND = "found"
IGNORED = "ignored"  # it is on a crowd, or on a difficult object
WRONG_CLASS = "wrong class"
MISPLACED = "misplaced"
MISSED = "missed"
FALSE_ALARM = "false alarm"
ERROR_KINDS = (WRONG_CLASS, MISPLACED, MISSED, FALSE_ALARM)

# Upper limits on the root of the fraction of its image that a box covers. They are COCO's 32 and
# 96 px in an image of 640 x 480.
SIZES = {"small": 0.058, "medium": 0.173, "large": np.inf}


@dataclass(frozen=True)
class Verdict:
    detection: Object
    kind: str
    target: int | None = None  # the true object that it finds, or would find if it were mended


def judge(truth, detections, classes):
    """Return a verdict on each of one image's detections, best first.

    An error on an object that is found, or that a better error is on, counts as a false alarm,
    since mending it would only make a duplicate.
    """
    detections = sorted(detections, key=lambda detection: -detection.score)
    verdicts = [Verdict(detection, FALSE_ALARM) for detection in detections]
    if not detections or len(truth) == 0:
        return verdicts

    # These two are (detections, objects).
    overlaps = iou(
        np.array([as_coco(detection.box) for detection in detections]),
        np.array([as_coco(box) for box in truth.boxes.tolist()]),
        truth.crowd.astype(np.uint8),
    )
    labels = np.array([classes.index(detection.label) for detection in detections])
    same_class = labels[:, None] == truth.labels
    unmatched = truth.counted.copy()
    undecided = np.ones(len(detections), bool)

    def match(kind, allowed, min_iou):
        """Give each undecided detection the unmatched object that it overlaps most."""
        for row in np.flatnonzero(undecided):
            candidates = overlaps[row] * allowed[row] * unmatched
            if candidates.max() >= min_iou:
                target = int(candidates.argmax())
                verdicts[row] = Verdict(detections[row], kind, target)
                undecided[row] = unmatched[target] = False

    def settle(kind, allowed):
        """Decide the detections that hit an allowed object, without matching them to it."""
        hits = (overlaps * allowed).max(1) >= HIT_IOU
        for row in np.flatnonzero(undecided & hits):
            verdicts[row] = Verdict(detections[row], kind)
            undecided[row] = False

    match(FOUND, same_class, HIT_IOU)
    settle(IGNORED, same_class & ~truth.counted)
    settle(FALSE_ALARM, same_class)  # duplicates
    match(WRONG_CLASS, ~same_class, HIT_IOU)
    match(MISPLACED, same_class, NEAR_IOU)
    return verdicts


def size_of(box, truth):
    """Return the key in SIZES of a box in the image of `truth`."""
    x1, y1, x2, y2 = box
    relative_side = np.sqrt((x2 - x1) * (y2 - y1) / np.prod(truth.size))
    return next(name for name, limit in SIZES.items() if relative_side < limit)


class Breakdown:
    """The errors over a split. `truths` and `detections` have an entry for each image."""

    def __init__(self, truths, detections, classes):
        self.classes = classes
        self.images = list(zip(truths, detections, strict=True))
        self.judged = [(truth, judge(truth, answers, classes)) for truth, answers in self.images]

    def gains(self):
        """Return how much mAP@.5 rises if each kind of error alone is mended."""
        before = self._map50(self.images)
        gains = {}
        for kind in ERROR_KINDS:
            mended = [self._mended(kind, truth, verdicts) for truth, verdicts in self.judged]
            gains[kind] = self._map50(mended) - before
        return gains

    def map50_of(self, size):
        """Return the mAP@.5 on objects of one size.

        By COCO's rule, other objects are ignored, with their hits and with errors of other sizes.
        """
        images = []
        for truth, verdicts in self.judged:
            other_size = np.array([size_of(box, truth) != size for box in truth.boxes], bool)
            detections = [
                verdict.detection
                for verdict in verdicts
                if verdict.kind == FOUND or size_of(verdict.detection.box, truth) == size
            ]
            images.append((replace(truth, difficult=truth.difficult | other_size), detections))
        return self._map50(images)

    def best_min_score(self):
        """Return the minimum score with the highest F1. No fixed one suits every detector."""
        scores_and_hits = []
        for _, verdicts in self.judged:
            for verdict in verdicts:
                if verdict.kind != IGNORED:
                    scores_and_hits.append((verdict.detection.score, verdict.kind == FOUND))
        if not scores_and_hits:
            return 1.0
        scores, hits = np.array(sorted(scores_and_hits, reverse=True)).T
        objects = sum(truth.counted.sum() for truth, _ in self.images)
        f1 = 2 * hits.cumsum() / (objects + np.arange(1, len(hits) + 1))
        return float(scores[f1.argmax()])

    def counts(self, min_score):
        """Count by (size, kind): each true object once, and each false alarm."""
        counts = Counter()
        for truth, detections in self.images:
            confident = [detection for detection in detections if detection.score >= min_score]
            verdicts = judge(truth, confident, self.classes)
            kind_of_object = {verdict.target: verdict.kind for verdict in verdicts}
            for index in np.flatnonzero(truth.counted).tolist():
                counts[size_of(truth.boxes[index], truth), kind_of_object.get(index, MISSED)] += 1
            for verdict in verdicts:
                if verdict.kind == FALSE_ALARM:
                    counts[size_of(verdict.detection.box, truth), FALSE_ALARM] += 1
        return counts

    def _mended(self, kind, truth, verdicts):
        """Return one image's truth and detections, without its errors of this kind."""
        if kind == MISSED:
            targets = [verdict.target for verdict in verdicts if verdict.target is not None]
            missed = truth.counted & ~np.isin(np.arange(len(truth)), targets)
            truth = replace(truth, difficult=truth.difficult | missed)
        detections = [verdict.detection for verdict in verdicts if verdict.kind != kind]
        for verdict in verdicts:
            if verdict.kind == kind and verdict.target is not None:
                label = self.classes[truth.labels[verdict.target]]
                box = tuple(truth.boxes[verdict.target].tolist())
                detections.append(replace(verdict.detection, label=label, box=box))
        return truth, detections

    def _map50(self, images):
        """Return the mAP@.5 of (truth, detections) pairs, or NaN if there is nothing to find."""
        truths, detections = zip(*images, strict=True)
        precisions = coco_precisions(truths, detections, self.classes, of_masks=False)[0]
        return float("nan") if np.isnan(precisions).all() else float(np.nanmean(precisions))
