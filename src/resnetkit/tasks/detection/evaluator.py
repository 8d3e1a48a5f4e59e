"""Scoring a model for boxes on a split: its figures, and the findings for its report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import ClassScore, Curve, Evaluation, Findings, OperatingPoint
from resnetkit.tasks.detection import metrics, mistakes
from resnetkit.tasks.detection.metrics import MatchedSplit
from resnetkit.tasks.detection.predictor import Detections, ObjectPredictor
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.evaluation import CROSS_FITTING_FOLDS, Evaluator, PerImage, as_json
from resnetkit.tasks.predictor import Batch

REPORTED_MIN_SCORES = (0.05, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


class BoxEvaluator(Evaluator[Picture, Detections]):
    """Keeps every answer for each image, however low its score, as average precision needs."""

    predictor: ObjectPredictor
    codec = as_json(Detections)
    _last_matched: tuple[PerImage[Detections], MatchedSplit] | None = None

    def process(self, split: Split, batch: Batch[Picture]) -> Sequence[Detections]:
        return self.predictor.run(batch.prepared)

    def evaluate(self, name: str, per_image: PerImage[Detections]) -> Evaluation:
        matched = self.matched(per_image)
        min_score = self.predictor.min_score
        evaluation = Evaluation(
            split=name,
            images=len(matched.truths),
            operating_point=OperatingPoint(min_score, *matched.precision_recall(min_score)),
            false_alarms=matched.false_alarm_count(min_score),
            protocol=self.predictor.protocol,
            tiled=matched.tiled_images,
            refined=self.predictor.refined,
            per_class=_class_scores(matched, min_score),
        )
        if not matched.present_labels:  # average precision needs objects to find
            return evaluation
        voc = [
            metrics.voc_average_precision(matched.voc, label, matched.class_counts[label])
            for label in matched.present_labels
        ]
        voc_11_point, voc_all_point = np.mean(voc, 0).tolist()
        evaluation = replace(
            evaluation,
            map=float(np.nanmean(matched.box_precisions)),
            map50=float(np.nanmean(matched.box_precisions[0])),
            voc_11_point=voc_11_point,
            voc_all_point=voc_all_point,
        )
        if not any(any(truth.outlines) for truth in matched.truths):
            return evaluation
        mask_precisions = matched.mask_precisions()
        return replace(
            evaluation,
            mask_map=float(np.nanmean(mask_precisions)),
            mask_map50=float(np.nanmean(mask_precisions[0])),
        )

    def findings(self, per_image: PerImage[Detections]) -> Findings:
        matched = self.matched(per_image)
        min_score = self.predictor.min_score
        curves = [
            Curve(matched.classes[label], matched.box_precisions[0, :, label].round(4).tolist())
            for label in matched.present_labels
        ]
        operating_points = [
            OperatingPoint(score, *matched.precision_recall(score))
            for score in sorted({*REPORTED_MIN_SCORES, min_score} - {0})
        ]
        misses = mistakes.misses(matched, min_score)
        false_alarms = mistakes.false_alarms(matched, min_score)
        return Findings(
            coverage=[],
            mistakes=[],
            curves=curves,
            operating_points=operating_points,
            misses=misses.pictured,
            false_alarms=false_alarms.pictured,
            miss_count=misses.total,
            false_alarm_count=false_alarms.total,
        )

    def best_min_score(self, per_image: PerImage[Detections]) -> float | None:
        """Return the minimum score with the best F1 on these images, if any answer is right."""
        matched = self.matched(per_image)
        return metrics.best_min_score(matched.voc, int(matched.class_counts.sum()))

    def cross_fitted(
        self, evaluation: Evaluation, per_image: PerImage[Detections], seed: int
    ) -> Evaluation:
        """Correct `evaluation` for having chosen the minimum score on the same images.

        Each image's precision and recall then count at the score that other images would choose.
        """
        matched = self.matched(per_image)
        folds = splitting.folds(per_image.split, CROSS_FITTING_FOLDS, seed)
        object_counts = np.array([truth.counted.sum() for truth in matched.truths])
        min_scores = metrics.cross_fitted_min_scores(matched.voc, object_counts, folds)
        point = OperatingPoint(self.predictor.min_score, *matched.precision_recall(min_scores))
        return replace(
            evaluation,
            operating_point=point,
            false_alarms=matched.false_alarm_count(min_scores),
            per_class=_class_scores(matched, min_scores),
            cross_fitted=True,
        )

    def matched(self, per_image: PerImage[Detections]) -> MatchedSplit:
        """Match the answers to the labels. That is slow, so the last result is kept."""
        if self._last_matched is None or self._last_matched[0] is not per_image:
            matched = MatchedSplit(per_image.split, per_image.results, self.card.classes)
            self._last_matched = per_image, matched
        return self._last_matched[1]


def _class_scores(matched: MatchedSplit, min_score: float | np.ndarray) -> list[ClassScore]:
    scores = []
    for label, name in enumerate(matched.classes):
        images = int(matched.split.labels[:, label].sum())
        objects = int(matched.class_counts[label])
        precision, recall = matched.precision_recall(min_score, label)
        score = ClassScore(name, images, precision, recall, objects=objects)
        if objects:
            curves = matched.box_precisions[..., label]
            score = replace(
                score, average_precision=float(curves.mean()), ap50=float(curves[0].mean())
            )
        scores.append(score)
    return scores
