"""Scoring a model for pixels on a split: its figures, and its worst images for the report.

An image's result is its *counts*, int64 (3, classes): for each class, the pixels that both the mask
and the model give it, those that the mask does, and those that the model does. Ignored pixels are
in none. Every figure is taken from the counts of all the images together.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data import regions
from resnetkit.data.dataset import Split
from resnetkit.data.pictures import base64_jpeg, mask_colours
from resnetkit.results import ClassScore, Evaluation, Findings, Mistake, PicturedMistake
from resnetkit.tasks.evaluation import AS_ARRAY, Evaluator, PerImage
from resnetkit.tasks.predictor import Batch
from resnetkit.tasks.semantic import drawing, scaling
from resnetkit.tasks.semantic.predictor import PixelPredictor, ScaledImage

RESAMPLES = 1000
WORST_IMAGES = 8
PICTURE_SIDE = 340
PICTURE_GAP = 4

Interval = tuple[float, float]


class PixelEvaluator(Evaluator[ScaledImage, np.ndarray]):
    predictor: PixelPredictor
    codec = AS_ARRAY

    def process(self, split: Split, batch: Batch[ScaledImage]) -> Sequence[np.ndarray]:
        results = []
        for index, output in zip(batch.indices, self.predictor.run(batch.prepared), strict=True):
            table = self._confusion(split.regions(index).class_map(), output.class_map)
            results.append(np.stack([table.diagonal(), table.sum(1), table.sum(0)]))
        return results

    def evaluate(self, name: str, per_image: PerImage[np.ndarray]) -> Evaluation:
        split, counts = per_image.split, np.array(per_image.results)
        right, labelled, predicted = totals = counts.sum(0)
        if not labelled.any():
            raise ResnetkitError(f"Every pixel of '{name}' is ignored, so there is no score.")
        ious, resampled = _ious(totals), _resampled_ious(counts, split.group_numbers)
        with np.errstate(invalid="ignore"):
            recalls, precisions = right / labelled, right / predicted

        per_class = []
        for label, class_name in enumerate(self.card.classes):
            has_several = len(np.unique(split.group_numbers[counts[:, 1, label] > 0])) > 1
            draws = resampled[:, label]
            score = ClassScore(
                class_name,
                images=int(np.count_nonzero(counts[:, 1, label])),
                precision=_figure(precisions[label]),
                recall=_figure(recalls[label]),
                iou=_figure(ious[label]),
                dice=_figure(_dice(ious[label])),
                iou_interval=_interval(draws) if has_several else None,
                dice_interval=_interval(_dice(draws)) if has_several else None,
            )
            per_class.append(score)
        return Evaluation(
            split=name,
            images=len(split),
            miou=float(np.nanmean(ious)),
            interval=_interval(np.nanmean(resampled, 1)) if split.group_numbers.any() else None,
            pixel_accuracy=float(right.sum() / labelled.sum()),
            tiled=sum(self._is_tiled(split, index) for index in range(len(split))),
            per_class=per_class,
        )

    def findings(self, per_image: PerImage[np.ndarray]) -> Findings:
        """Picture the images whose wrong pixels cost the mean IoU most. They are run again."""
        counts = np.array(per_image.results)
        right, labelled, predicted = counts.transpose(1, 0, 2)
        class_weights = 1 / np.maximum(1, (labelled + predicted - right).sum(0))
        costs = (labelled + predicted - 2 * right) @ class_weights
        pictured = []
        for index in np.argsort(-costs, kind="stable")[:WORST_IMAGES].tolist():
            if costs[index]:
                score = float(np.nanmean(_ious(counts[index])))
                pictured += self._pictured(per_image.split, index, score, class_weights)
        return Findings([], pictured, mistake_count=int(np.count_nonzero(costs)))

    def _confusion(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return (classes, classes): how many pixels of each class got each answer."""
        classes = len(self.card.classes)
        pairs, lengths = regions.runs(truth.astype(np.uint16) << 8 | predicted)
        table = np.bincount(pairs, lengths, minlength=1 << 16).reshape(256, 256)
        return table[:classes, :classes].astype(np.int64)

    def _is_tiled(self, split: Split, index: int) -> bool:
        size = self.predictor.scaling.scaled_size(split.original_size(index))
        return max(size) > scaling.LARGEST_INPUT

    def _pictured(
        self, split: Split, index: int, score: float, class_weights: np.ndarray
    ) -> list[PicturedMistake]:
        """Return the image beside its mask and the model's, unless it can no longer be read."""
        try:
            picture = drawing.thumbnail(split, index, PICTURE_SIDE)
            (output,) = self.predictor.run([self.predictor.prepare(split, index)])
        except UnreadableImage:
            return []
        classes, truth = self.card.classes, split.regions(index).class_map()
        pair_weights = np.add.outer(class_weights, class_weights)
        costs = self._confusion(truth, output.class_map) * pair_weights
        np.fill_diagonal(costs, 0)
        label, answer = np.unravel_index(costs.argmax(), costs.shape)

        colours, step = mask_colours(classes), picture.width + PICTURE_GAP
        row = Image.new("RGB", (3 * step - PICTURE_GAP, picture.height), "white")
        row.paste(picture)
        row.paste(drawing.tinted(picture, truth, colours), (step, 0))
        row.paste(drawing.tinted(picture, output.class_map, colours), (2 * step, 0))
        mistake = Mistake(split.names[index], classes[label], classes[answer], score)
        return [PicturedMistake(mistake, base64_jpeg(row))]


def _ious(counts: np.ndarray) -> np.ndarray:
    """Return each class's IoU, which is NaN if neither the masks nor the model have it."""
    right, labelled, predicted = counts
    with np.errstate(invalid="ignore"):
        return right / (labelled + predicted - right)


def _dice(iou: np.ndarray) -> np.ndarray:
    return 2 * iou / (1 + iou)


def _resampled_ious(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (RESAMPLES, classes), by the Bayesian bootstrap over the groups of images.

    Each group gets a random weight. The usual bootstrap would often lose a rare class altogether.
    """
    by_group = np.zeros((groups.max() + 1, counts[0].size))
    np.add.at(by_group, groups, counts.reshape(len(counts), -1))
    generator = np.random.default_rng(0)
    draws = [generator.exponential(size=len(by_group)) @ by_group for _ in range(RESAMPLES)]
    return _ious(np.reshape(draws, (RESAMPLES, 3, -1)).transpose(1, 0, 2))


def _interval(draws: np.ndarray) -> Interval:
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return low, high


def _figure(value: np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)
