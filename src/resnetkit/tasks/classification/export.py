"""A classifier's graph for ONNX, from uint8 pixels to scores, and the checks of its export.

Throughout, `expected` is what the source model gives, and `actual` what the export does.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import UNLABELLED, Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.workers import chunks
from resnetkit.results import ExportResult
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.evaluator import split_logits
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.predictor import (
    DISTANCES,
    EMBEDDINGS,
    INPUT,
    LOGITS,
    SCORES,
    Classifier,
    ExportRunner,
    Runner,
)
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.evaluation import AS_ARRAY, PerImage, run_over
from resnetkit.tasks.exportable import (
    CHECKED_IMAGES,
    Exportable,
    Int8Checks,
    Outputs,
    Signature,
    blotches,
)
from resnetkit.tasks.predictor import Batch
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

TOLERANCE = 1e-3  # in any score, and in any logit or distance as a fraction of the largest


class _ClassifierGraph(nn.Module):
    """All that the card says of a model after the resizing."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.card = model.card
        self.network = model.network
        self.summary = model.summary
        self.normalize = Normalize(model.card.preprocessing, model.mean_image)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the scores, the logits, the embeddings and any distances."""
        pixels = images.float()
        if self.card.preprocessing.mirror:
            both_ways = self.network.pooled(self.normalize(torch.cat([pixels, pixels.flip(2)])))
            head_inputs = [features.unflatten(0, (2, -1)).mean(0) for features in both_ways]
        else:
            head_inputs = self.network.pooled(self.normalize(pixels))
        embeddings = head_inputs[0]
        logits = self.network.logits(head_inputs)
        scores = CRITERIA[self.card.task].activate(logits / self.card.temperature)
        if self.summary:
            return scores, logits, embeddings, self.summary(embeddings)
        if self.card.has_own_network:
            return scores, logits
        return scores, logits, embeddings


class ClassifierExport(Exportable, Int8Checks):
    def __init__(
        self, scheme: LabelScheme, model: Model, runtime: Runtime, reporter: Reporter
    ) -> None:
        self.scheme = scheme
        self.card = model.card
        self.group = runtime.group
        self.reporter = reporter
        self.source = Engine(model, runtime)
        self.module = _ClassifierGraph(model)
        size = model.card.preprocessing.size
        example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
        outputs = [SCORES, LOGITS] if model.card.has_own_network else [SCORES, LOGITS, EMBEDDINGS]
        if model.summary:
            outputs.append(DISTANCES)
        self.signature = Signature(example, INPUT, outputs, {0: "batch"})
        # The source's logits are computed once, however many quantised graphs are tried.
        self._expected_by_split: dict[str, PerImage[np.ndarray]] = {}

    def verify(self, export: Export, split: Split | None) -> ExportResult:
        exported = ExportRunner(export)
        if split:
            pixels = self.inputs(split.where(fixed_sample(split, CHECKED_IMAGES)))
        else:
            pixels = blotches(self.card.preprocessing.size)
        expected = _logits(self.source, pixels)
        actual = _logits(exported, pixels)
        actual[:1] = _logits(exported, pixels[:1])  # which tries another size of batch
        result = self._compare(actual, expected)
        # Logits are compared too, since scores of 0 and 1 would hide a fault.
        gap = max(_relative_gap(actual, expected), result.max_difference)
        if self.card.unfamiliar_above is not None:
            few = pixels[:2]
            gap = max(gap, _relative_gap(_distances(exported, few), _distances(self.source, few)))
        if not gap <= TOLERANCE:  # a NaN fails too
            raise ResnetkitError(
                f"The export's answers differ from the model's by up to {gap:.2g}, and the limit "
                f"is {TOLERANCE}. Nothing was written. Try other releases of torch and onnxruntime."
            )
        return result

    def int8_checks(self) -> Int8Checks:
        return self

    def inputs(self, split: Split) -> np.ndarray:
        def process(batch: Batch[np.ndarray]) -> list[np.ndarray]:
            return batch.prepared

        loader = self.source.extractor
        pixels = run_over(split, loader, process, AS_ARRAY, self.group, Reporter(), "reading")
        return np.array(pixels.results)

    def damage(self, actual: Outputs, expected: Outputs) -> float:
        divergences = CRITERIA[self.card.task].divergence(
            torch.from_numpy(actual[LOGITS]),
            torch.from_numpy(expected[LOGITS]),
            self.card.temperature,
        )
        return float(divergences.mean())

    def measure(self, export: Export, name: str, split: Split) -> ExportResult:
        readable, actual, expected = self._both_logits(export, name, split)
        source_accuracy = self.scheme.score_logits(self.card, readable, expected)
        if not source_accuracy:
            raise ResnetkitError(
                f"The model gets none of these {len(readable):,} images right, so int8 cannot be "
                "measured on them."
            )
        accuracy = self.scheme.score_logits(self.card, readable, actual)
        return replace(
            self._compare(actual, expected),
            split=name,
            accuracy=accuracy,
            source_accuracy=source_accuracy,
            relative_accuracy=accuracy / source_accuracy,
        )

    def estimate(self, export: Export, photos: Split) -> ExportResult:
        """Take the model's calibrated scores as the chance that each label is true.

        So a changed answer costs little where the model itself could hardly choose.
        """
        _, actual, expected = self._both_logits(export, UNLABELLED, photos)
        chances = self.scheme.scores(self.card, expected)
        # An answer that only a recall's threshold gives is unlikely, so losing it would be a gain.
        card = self.card.changed(recall_targets=())

        def expected_f1(logits: np.ndarray) -> float:
            """With one label an image, this is the expected accuracy."""
            answered = self.scheme.answered(card, self.scheme.scores(card, logits))
            return float(2 * chances[answered].sum() / (chances.sum() + answered.sum()))

        source_f1 = expected_f1(expected)
        if not source_f1:
            raise ResnetkitError(
                "The model gives no label to any of these photos, so int8 cannot be measured on "
                "them."
            )
        relative_accuracy = expected_f1(actual) / source_f1
        return replace(
            self._compare(actual, expected),
            split=UNLABELLED,
            agreement=self._shared_answers(actual, expected),
            relative_accuracy=relative_accuracy,
        )

    def card_for(self, actual: Outputs, expected: Outputs) -> Card:
        """Move the threshold of unfamiliar images by the noise that rounding adds to features."""
        threshold = self.card.unfamiliar_above
        if threshold is None:
            return self.card
        added_variance = float(np.mean(actual[DISTANCES] ** 2 - expected[DISTANCES] ** 2))
        return self.card.changed(unfamiliar_above=max(0, threshold**2 + added_variance) ** 0.5)

    def _both_logits(
        self, export: Export, name: str, split: Split
    ) -> tuple[Split, np.ndarray, np.ndarray]:
        """Return the readable images of `split`, with their actual and their expected logits."""
        if name not in self._expected_by_split:
            self._expected_by_split[name] = self._split_logits(self.source, split)
        expected = self._expected_by_split[name]
        actual = self._split_logits(ExportRunner(export), expected.split)
        return expected.split, np.array(actual.results), np.array(expected.results)

    def _split_logits(self, runner: Runner, split: Split) -> PerImage[np.ndarray]:
        return split_logits(split, Classifier(self.scheme, [runner]), self.group, self.reporter)

    def _shared_answers(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the fraction of the labels from either set of logits that the other gives too."""
        given, wanted = (
            self.scheme.answered(self.card, self.scheme.scores(self.card, logits))
            for logits in (actual, expected)
        )
        return float(2 * (given & wanted).sum() / (given.sum() + wanted.sum()))

    def _compare(self, actual: np.ndarray, expected: np.ndarray) -> ExportResult:
        """Return how far two sets of logits agree."""
        actual, expected = (self.scheme.scores(self.card, logits) for logits in (actual, expected))
        best_classes = functools.partial(self.scheme.best_classes, self.card)
        return ExportResult(
            out="",
            images=len(actual),
            agreement=float((best_classes(actual) == best_classes(expected)).mean()),
            max_difference=float(np.abs(actual - expected).max()),
        )


def _relative_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def _logits(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    batches = chunks(len(pixels), runner.batch_size)
    return np.concatenate([runner.logits(pixels[batch]) for batch in batches])


def _distances(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    distances = runner.outputs(pixels).distances
    assert distances is not None
    return distances
