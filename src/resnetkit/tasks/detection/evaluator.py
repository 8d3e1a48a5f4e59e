"""Scoring a model for boxes on a split: its figures, and the findings for its report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import counted
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import ClassScore, Curve, Evaluation, Findings, OperatingPoint
from resnetkit.tasks import rates, recall
from resnetkit.tasks.detection import metrics, mistakes, outcomes
from resnetkit.tasks.detection.metrics import MatchedSplit
from resnetkit.tasks.detection.predictor import Detections, ObjectPredictor
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.evaluation import CROSS_FITTING_FOLDS, Evaluator, PerImage, as_json
from resnetkit.tasks.outputs import Table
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
        evaluation = Evaluation(
            split=name,
            images=len(matched.truths),
            protocol=self.predictor.protocol,
            tiled=matched.tiled_images,
            refined=self.predictor.refined,
        )
        evaluation = self._at_thresholds(evaluation, matched, self._min_scores[matched.voc.labels])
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
        misses = mistakes.misses(matched, self._min_scores)
        false_alarms = mistakes.false_alarms(matched, self._min_scores)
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

    def table(self, name: str, per_image: PerImage[Detections]) -> Table | None:
        """Return the rows of predictions.csv, unless the split `name` was trained on."""
        if name == "train":
            return None
        matched = self.matched(per_image)
        by_image = outcomes.by_image(matched, self._min_scores[matched.voc.labels])
        return outcomes.table(per_image.split.names, by_image)

    def best_min_score(self, per_image: PerImage[Detections]) -> float | None:
        """Return the minimum score with the best F1 on these images, if any answer is right."""
        matched = self.matched(per_image)
        return metrics.best_min_score(matched.voc, int(matched.class_counts.sum()))

    def fit_recall(
        self,
        card: Card,
        asked: Mapping[str, float] | None,
        validation: PerImage[Detections],
        reporter: Reporter,
    ) -> Card:
        """Return `card` with the thresholds for `--recall`, and score at those from now on.

        None is above the model's minimum score, which must have been chosen already.
        """
        matched, usual = self.matched(validation), self.predictor.min_score
        targets = []
        for target in recall.targets(asked, card.classes):
            label = card.classes.index(target.label)
            scores, images = matched.examples(label)
            groups = matched.split.group_numbers[images]
            threshold = min(usual, _threshold_for(target.recall, scores, groups))
            targets.append(target.changed(threshold=threshold))
            reporter.note(_cost_in_words(matched, label, usual, threshold))
            if not (scores.all() or recall.threshold_for(target.recall, scores, groups)):
                reporter.note(
                    f"No threshold can promise a recall of {target.recall:g} for '{target.label}': "
                    f"{(scores == 0).sum():,} of its objects get no box at any score. So this one "
                    "is set to find the others. Label more of them, or train for longer."
                )
        self.predictor.card = self.predictor.card.changed(recall_targets=targets)
        return card.changed(recall_targets=targets)

    def cross_fitted(
        self, evaluation: Evaluation, per_image: PerImage[Detections], seed: int
    ) -> Evaluation:
        """Correct `evaluation` for having chosen the model's thresholds on the same images.

        Each image's precision and recall then count at the scores that other images would choose.
        """
        matched = self.matched(per_image)
        folds = splitting.folds(per_image.split, CROSS_FITTING_FOLDS, seed)
        object_counts = np.array([truth.counted.sum() for truth in matched.truths])
        min_scores = metrics.cross_fitted_min_scores(matched.voc, object_counts, folds)
        for target in self.card.recall_targets:
            label = self.card.classes.index(target.label)
            scores, images = matched.examples(label)
            groups = matched.split.group_numbers[images]
            for fold in np.unique(folds):
                others = folds[images] != fold
                threshold = _threshold_for(target.recall, scores[others], groups[others])
                rows = (matched.voc.labels == label) & (folds[matched.voc.images] == fold)
                min_scores[rows] = min_scores[rows].clip(max=threshold)
        return replace(self._at_thresholds(evaluation, matched, min_scores), cross_fitted=True)

    def matched(self, per_image: PerImage[Detections]) -> MatchedSplit:
        """Match the answers to the labels. That is slow, so the last result is kept."""
        if self._last_matched is None or self._last_matched[0] is not per_image:
            matched = MatchedSplit(per_image.split, per_image.results, self.card.classes)
            self._last_matched = per_image, matched
        return self._last_matched[1]

    @property
    def _min_scores(self) -> np.ndarray:
        """The score from which each class is answered."""
        min_scores = np.full(len(self.card.classes), float(self.predictor.min_score))
        for label, threshold in self.card.recall_thresholds.items():
            min_scores[label] = threshold
        return min_scores

    def _at_thresholds(
        self, evaluation: Evaluation, matched: MatchedSplit, min_scores: np.ndarray
    ) -> Evaluation:
        """Add the figures that depend on `min_scores`, which has one for each of `matched.voc`."""
        is_kept, groups = matched.voc.scores >= min_scores, matched.split.group_numbers
        objects = np.array([truth.counted.sum() for truth in matched.truths])
        misses = objects - matched.count_by_image(is_kept & matched.voc.is_hit)
        false_alarms = matched.count_by_image(is_kept & matched.voc.is_false_alarm)
        confusion = outcomes.confusion(outcomes.by_image(matched, min_scores))
        boxed = sum(cell.images for cell in confusion if cell.label and cell.predicted)
        point = OperatingPoint(self.predictor.min_score, *matched.precision_recall(min_scores))
        return replace(
            evaluation,
            operating_point=point,
            false_alarms=int(false_alarms.sum()),
            misses_per_image=float(misses.mean()),
            misses_interval=rates.mean_count_interval(misses, groups),
            false_alarms_per_image=float(false_alarms.mean()),
            false_alarms_interval=rates.mean_count_interval(false_alarms, groups),
            any_class_recall=rates.ratio(boxed, objects.sum()),
            per_class=recall.with_targets(_class_scores(matched, min_scores), self.card),
            confusion=confusion,
        )


def _threshold_for(asked: float, scores: np.ndarray, groups: np.ndarray) -> float:
    """Return the threshold for a recall or, if too many objects get no box, for all that do."""
    threshold = recall.threshold_for(asked, scores, groups)
    if threshold or not scores.any():
        return threshold
    return float(scores[scores > 0].min())


def _cost_in_words(matched: MatchedSplit, label: int, usual: float, threshold: float) -> str:
    def at_both(rows: np.ndarray) -> list[int]:
        scores = matched.voc.scores[rows & (matched.voc.labels == label)]
        return [int((scores >= min_score).sum()) for min_score in (usual, threshold)]

    hits, false_alarms = at_both(matched.voc.is_hit), at_both(matched.voc.is_false_alarm)
    return (
        f"The threshold of '{matched.classes[label]}' is {threshold:.3g}. In the "
        f"{counted(len(matched.truths), 'image')} that chose it, the model then finds {hits[1]:,} "
        f"of {counted(matched.class_counts[label], 'object')} in place of {hits[0]:,}, and the "
        f"false alarms go from {false_alarms[0]:,} to {false_alarms[1]:,}."
    )


def _class_scores(matched: MatchedSplit, min_scores: np.ndarray) -> list[ClassScore]:
    is_false_alarm = matched.voc.is_false_alarm & (matched.voc.scores >= min_scores)
    false_alarms = np.bincount(matched.voc.labels[is_false_alarm], minlength=len(matched.classes))
    labels = [truth.labels[truth.counted] for truth in matched.truths]
    object_labels = np.concatenate(labels)
    object_groups = matched.split.group_numbers.repeat([len(of_image) for of_image in labels])
    scores = []
    for label, name in enumerate(matched.classes):
        images = int(matched.split.labels[:, label].sum())
        objects = int(matched.class_counts[label])
        precision, found = matched.precision_recall(min_scores, label)
        score = ClassScore(
            name,
            images,
            precision,
            found,
            objects=objects,
            false_alarms=int(false_alarms[label]),
            recall_interval=rates.proportion_interval(found, object_groups[object_labels == label]),
        )
        if objects:
            curves = matched.box_precisions[..., label]
            score = replace(
                score, average_precision=float(curves.mean()), ap50=float(curves[0].mean())
            )
        scores.append(score)
    return scores
