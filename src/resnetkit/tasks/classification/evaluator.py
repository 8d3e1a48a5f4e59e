"""Scoring a classifier on a split, and picturing its mistakes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.pictures import SIDE, base64_jpeg
from resnetkit.results import Evaluation, Findings, PicturedMistake
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks.classification.outputs import heat_picture, square_picture
from resnetkit.tasks.classification.predictor import Classifier, PreparedImage
from resnetkit.tasks.classification.schemes import IndexedMistake
from resnetkit.tasks.evaluation import AS_ARRAY, VALIDATING, Evaluator, PerImage, run_over
from resnetkit.tasks.predictor import Batch

PICTURED_MISTAKES = 18


class ClassifierEvaluator(Evaluator[PreparedImage, np.ndarray]):
    """An image's result is its row, as the label scheme defines it."""

    predictor: Classifier
    codec = AS_ARRAY

    def process(self, split: Split, batch: Batch[PreparedImage]) -> list[np.ndarray]:
        logits = self.predictor.logits(batch.prepared)
        logits = np.pad(logits, [(0, 0), (0, len(self.missing_classes))], constant_values=-np.inf)
        return list(self.predictor.scheme.rows(self.card, logits, split.labels[batch.indices]))

    def evaluate(self, name: str, per_image: PerImage[np.ndarray]) -> Evaluation:
        rows = np.array(per_image.results)
        evaluation = self.predictor.scheme.evaluate(self.card, name, per_image.split, rows)
        return replace(evaluation, protocol=self.predictor.protocol)

    def image_scores(self, per_image: PerImage[np.ndarray]) -> np.ndarray | None:
        return self.predictor.scheme.image_scores(np.array(per_image.results))

    def findings(self, per_image: PerImage[np.ndarray], maps: bool = True) -> Findings:
        scheme, rows = self.predictor.scheme, np.array(per_image.results)
        mistakes = scheme.mistakes(self.predictor.card, per_image.split, rows)
        pictures = self.illustrate(per_image.split, mistakes[:PICTURED_MISTAKES], maps)
        return Findings(
            [] if self.card.recall_targets else scheme.coverage(rows),
            pictures,
            roc_curves=scheme.roc_curves(self.card, per_image.split, rows),
            mistake_count=len(mistakes),
        )

    def illustrate(
        self, split: Split, mistakes: Sequence[IndexedMistake], maps: bool
    ) -> list[PicturedMistake]:
        """Return the mistakes with what the network saw, and with `maps` also where it looked."""
        runner = self.predictor.runners[0]
        batches = self.predictor.load(split, [[mistake.image] for mistake in mistakes])
        pictured = []
        for indexed, batch in zip(mistakes, batches, strict=True):
            if not batch.prepared:  # the image has become unreadable
                continue
            pixels = batch.prepared[0].centre
            picture = square_picture(pixels, SIDE)
            heat = None
            if maps and runner.has_activation_maps:
                activation = runner.activation_map(pixels, indexed.disputed_class)
                heat = base64_jpeg(heat_picture(picture, activation))
            disputed = None
            if split.label_kind is not LabelKind.ONE_CLASS:
                disputed = self.predictor.card.classes[indexed.disputed_class]
            pictured.append(PicturedMistake(indexed.mistake, base64_jpeg(picture), heat, disputed))
        return pictured


def split_logits(
    split: Split,
    classifier: Classifier,
    group: ProcessGroup,
    reporter: Reporter,
    stage: str = VALIDATING,
) -> PerImage[np.ndarray]:
    """Return each image's logits, from the original files, as `eval` and `predict` read them."""

    def process(batch: Batch[PreparedImage]) -> list[np.ndarray]:
        return list(classifier.logits(batch.prepared))

    return run_over(split.uncached(), classifier, process, AS_ARRAY, group, reporter, stage)
