"""Scoring a classifier on a split."""

from dataclasses import replace

import numpy as np

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.results import Evaluation, Findings
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks.classification import pictures
from resnetkit.tasks.classification.predictor import Classifier, Prepared
from resnetkit.tasks.evaluation import AS_ARRAY, VALIDATING, Evaluator, PerImage, run_over
from resnetkit.tasks.predictor import Batch

PICTURED_MISTAKES = 18


class ClassifierEvaluator(Evaluator[Prepared, np.ndarray]):
    predictor: Classifier
    codec = AS_ARRAY

    def process(self, split: Split, batch: Batch[Prepared]) -> list[np.ndarray]:
        logits = self.predictor.logits(batch.prepared)
        logits = np.pad(logits, [(0, 0), (0, len(self.missing_classes))], constant_values=-np.inf)
        return list(self.predictor.scheme.results(self.card, logits, split.labels[batch.indices]))

    def evaluate(self, name: str, per_image: PerImage[np.ndarray]) -> Evaluation:
        classifier = self.predictor
        evaluation = classifier.scheme.evaluate(
            self.card, name, per_image.split, np.array(per_image.results)
        )
        return replace(evaluation, protocol=classifier.protocol)

    def image_scores(self, per_image: PerImage[np.ndarray]) -> np.ndarray | None:
        return self.predictor.scheme.image_scores(np.array(per_image.results))

    def findings(self, per_image: PerImage[np.ndarray], maps: bool = True) -> Findings:
        classifier, rows = self.predictor, np.array(per_image.results)
        mistakes = classifier.scheme.mistakes(classifier.card, per_image.split, rows, len(rows))
        pictured = pictures.illustrate(
            classifier, per_image.split, mistakes[:PICTURED_MISTAKES], maps
        )
        return Findings(classifier.scheme.coverage(rows), pictured, mistake_count=len(mistakes))


def logits_of(
    split: Split, classifier: Classifier, group: ProcessGroup, reporter: Reporter
) -> PerImage[np.ndarray]:
    """Each image's logits, from the original files, as `eval` and `predict` will read them."""

    def process(batch: Batch[Prepared]) -> list[np.ndarray]:
        return list(classifier.logits(batch.prepared))

    return run_over(split.uncached(), classifier, process, AS_ARRAY, group, reporter, VALIDATING)
