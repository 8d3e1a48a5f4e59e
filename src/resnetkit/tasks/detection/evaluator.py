"""Scoring a model for boxes on a split, by COCO's and PASCAL VOC's rules."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.results import ClassScore, Curve, Evaluation, Findings, Object, OperatingPoint
from resnetkit.tasks.detection import coco_ap, min_score, mistakes, voc_ap
from resnetkit.tasks.detection.predictor import Detections, ObjectPredictor
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.evaluation import CROSS_FITTING_FOLDS, Evaluator, PerImage, as_json
from resnetkit.tasks.predictor import Batch

TABLED_SCORES = (0.05, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
MOST_IN_TILES = 1000


class _Matched:
    """A split's true objects and the model's, matched by each set of rules."""

    def __init__(self, per_image: PerImage[Detections], classes: Sequence[str]) -> None:
        self.per_image, self.classes = per_image, classes
        self.truths = [per_image.split.objects[name] for name in per_image.split.names]
        self.answers = [found.objects for found in per_image.results]
        labels = np.concatenate([own.labels[own.counted] for own in self.truths])
        self.counts = np.bincount(labels, minlength=len(classes))
        self.present: list[int] = np.flatnonzero(self.counts).tolist()
        self.tiled = sum(bool(found.tiles) for found in per_image.results)
        self.voc = voc_ap.match(self.truths, self.answers, classes)

    @functools.cached_property
    def coco(self) -> np.ndarray:
        return self.precisions(of_masks=False)

    def precisions(self, of_masks: bool) -> np.ndarray:
        """COCO's limit on an image's detections is meant for photos. On tiled images it would cap the recall."""
        most = (
            max(MOST_IN_TILES, 2 * max(map(len, self.truths)))
            if self.tiled
            else coco_ap.MOST_OBJECTS
        )
        return coco_ap.precisions(self.truths, self.answers, self.classes, of_masks, most)

    def precision_recall(
        self, least: float | np.ndarray, label: int | None = None
    ) -> tuple[float | None, float | None]:
        """Of one class, or of all together. `least` is the minimum score, or one for each answer."""
        chosen = (self.voc.scores >= least) & (label is None or self.voc.labels == label)
        hits, wrong = (
            int((self.voc.objects[chosen] >= 0).sum()),
            int((self.voc.objects[chosen] == voc_ap.FALSE_ALARM).sum()),
        )
        objects = int(self.counts.sum() if label is None else self.counts[label])
        return hits / (hits + wrong) if hits + wrong else None, hits / objects if objects else None


class BoxEvaluator(Evaluator[Picture, Detections]):
    predictor: ObjectPredictor
    codec = as_json(Detections)
    _latest: _Matched | None = None

    def process(self, split: Split, batch: Batch[Picture]) -> list[Detections]:
        known = split.labels[batch.indices, : len(self.predictor.card.classes)]
        pairs = zip(batch.prepared, known, strict=True)
        return [
            self.predictor.detect(picture, np.flatnonzero(labels).tolist())
            for picture, labels in pairs
        ]

    def evaluate(self, name: str, per_image: PerImage[Detections]) -> Evaluation:
        matched = self._matched(per_image)
        if not matched.present:
            raise ResnetkitError(
                f"The split '{name}' has no object to find, so it cannot be scored. Label some."
            )
        coco, counts, matches, least = (
            matched.coco,
            matched.counts,
            matched.voc,
            self.predictor.min_score,
        )
        voc = np.mean(
            [
                voc_ap.average_precisions(matches.objects[matches.labels == at], counts[at])
                for at in matched.present
            ],
            0,
        )
        per_class = [
            ClassScore(
                label,
                int(per_image.split.labels[:, at].sum()),
                *matched.precision_recall(least, at),
                average_precision=float(coco[..., at].mean()) if counts[at] else None,
                objects=int(counts[at]),
                ap50=float(coco[0, :, at].mean()) if counts[at] else None,
            )
            for at, label in enumerate(matched.classes)
        ]
        result = Evaluation(
            split=name,
            images=len(matched.truths),
            map=float(np.nanmean(coco)),
            map50=float(np.nanmean(coco[0])),
            voc_11_point=float(voc[0]),
            voc_all_point=float(voc[1]),
            operating_point=OperatingPoint(least, *matched.precision_recall(least)),
            protocol=self.predictor.protocol,
            tiled=matched.tiled,
            refined=self.predictor.refined,
            per_class=per_class,
        )
        if not any(any(own.outlines) for own in matched.truths):
            return result
        masks = matched.precisions(of_masks=True)
        return replace(
            result, mask_map=float(np.nanmean(masks)), mask_map50=float(np.nanmean(masks[0]))
        )

    def best_min_score(self, per_image: PerImage[Detections]) -> float | None:
        matched = self._matched(per_image)
        return min_score.best(matched.voc, int(matched.counts.sum()))

    def cross_fitted(
        self, result: Evaluation, per_image: PerImage[Detections], seed: int
    ) -> Evaluation:
        """Return `result` for images that chose the minimum score: each counts at the others' choice."""
        matched, folds = (
            self._matched(per_image),
            splitting.folds(per_image.split, CROSS_FITTING_FOLDS, seed),
        )
        least = min_score.cross_fitted(
            matched.voc, np.array([truth.counted.sum() for truth in matched.truths]), folds
        )
        per_class = []
        for label, score in enumerate(result.per_class):
            precision, recall = matched.precision_recall(least, label)
            per_class.append(replace(score, precision=precision, recall=recall))
        point = OperatingPoint(self.predictor.min_score, *matched.precision_recall(least))
        return replace(result, operating_point=point, per_class=per_class, cross_fitted=True)

    def findings(self, per_image: PerImage[Detections]) -> Findings:
        matched = self._matched(per_image)
        pictured = (
            per_image.split,
            matched.answers,
            matched.voc,
            matched.classes,
            self.predictor.min_score,
        )
        scores = sorted({*TABLED_SCORES, self.predictor.min_score} - {0})
        weakest_first = sorted(matched.present, key=lambda label: matched.coco[0, :, label].mean())
        misses, false_alarms = (
            mistakes.misses(*pictured, weakest_first),
            mistakes.false_alarms(*pictured),
        )
        return Findings(
            coverage=[],
            mistakes=[],
            curves=[
                Curve(matched.classes[at], matched.coco[0, :, at].round(4).tolist())
                for at in matched.present
            ],
            operating_points=[
                OperatingPoint(score, *matched.precision_recall(score)) for score in scores
            ],
            misses=misses.pictured,
            false_alarms=false_alarms.pictured,
            miss_count=misses.total,
            false_alarm_count=false_alarms.total,
        )

    def _matched(self, per_image: PerImage[Detections]) -> _Matched:
        """Matching is slow, and the figures and the findings both need it."""
        if self._latest is None or self._latest.per_image is not per_image:
            self._latest = _Matched(per_image, self.card.classes)
        return self._latest


class LocalizerEvaluator(BoxEvaluator):
    def evaluate(self, name: str, per_image: PerImage[Detections]) -> Evaluation:
        """An answer is right if it overlaps any object of its class by over a half. Images with none do not count."""
        result, classes = super().evaluate(name, per_image), self.card.classes

        def right(answer: Object, objects: Objects) -> bool:
            own = objects.boxes[objects.counted & (objects.labels == classes.index(answer.label))]
            return bool((voc_ap.overlaps(np.array(answer.box), own) > voc_ap.OVERLAP).any())

        pairs = [
            pair
            for pair in zip(per_image.results, self._matched(per_image).truths, strict=True)
            if pair[1].counted.any()
        ]
        return replace(
            result,
            operating_point=None,
            tiled=None,
            top5_error=float(
                np.mean([not any(right(one, own) for one in found.objects) for found, own in pairs])
            ),
            true_class_error=float(
                np.mean([not right(one, own) for found, own in pairs for one in found.rescored])
            ),
            rpn_error=float(
                np.mean([not right(one, own) for found, own in pairs for one in found.proposed])
            ),
        )
