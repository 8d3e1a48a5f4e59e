"""A classifier's graph, from uint8 pixels to scores, and the checks of its export."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.results import ExportResult
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.evaluator import logits_of
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.predictor import (
    DISTANCES,
    EMBEDDINGS,
    INPUT,
    LOGITS,
    SCORES,
    Classifier,
    Prepared,
)
from resnetkit.tasks.classification.scheme import LabelScheme
from resnetkit.tasks.evaluation import AS_ARRAY, PerImage, run_over
from resnetkit.tasks.exportable import (
    CHECKED_IMAGES,
    Exportable,
    Int8Checks,
    Signature,
    blotches,
)
from resnetkit.tasks.predictor import Batch, TorchModel
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

TOLERANCE = 1e-3  # in any score, and in any logit or distance as a share of the largest


class _Graph(nn.Module):
    """All that the card says of a model after the resizing."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.card, self.network, self.summary = model.card, model.network, model.summary
        self.normalize = Normalize(model.card.preprocessing, model.mean_image)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        mirror = self.card.preprocessing.mirror
        inputs = self.normalize(
            torch.cat([images.float(), images.float().flip(2)]) if mirror else images.float()
        )
        pooled = [
            own.unflatten(0, (2, -1)).mean(0) if mirror else own
            for own in self.network.pooled(inputs)
        ]
        logits, distances = (
            self.network.logits(pooled),
            [self.summary(pooled[0])] if self.summary else [],
        )
        return (
            CRITERIA[self.card.task].activate(logits / self.card.temperature),
            logits,
            pooled[0],
            *distances,
        )


class ClassifierExport(Exportable, Int8Checks):
    def __init__(
        self, scheme: LabelScheme, model: Model, runtime: Runtime, reporter: Reporter
    ) -> None:
        self.scheme, self.card, self.group, self.reporter = (
            scheme,
            model.card,
            runtime.group,
            reporter,
        )
        self.source = Classifier(scheme, [TorchModel(model, runtime)])
        self.module, size = _Graph(model), model.card.preprocessing.size
        outputs = [SCORES, LOGITS, EMBEDDINGS, *([DISTANCES] if model.summary else [])]
        self.signature = Signature(
            torch.zeros(2, size, size, 3, dtype=torch.uint8), INPUT, outputs, {0: "batch"}
        )
        # The model's own logits are computed once, however many quantised graphs are tried.
        self._on_calibration: np.ndarray | None = None
        self._on_splits: dict[str, PerImage[np.ndarray]] = {}

    def verify(self, export: Export, split: Split | None) -> ExportResult:
        exported = Classifier(self.scheme, [export])
        pixels = (
            self.inputs(split.where(fixed_sample(split, CHECKED_IMAGES)))
            if split
            else blotches(self.card.preprocessing.size)
        )
        own = np.concatenate(
            [_logits(exported, pixels[:1]), _logits(exported, pixels)[1:]]
        )  # in two sizes of batch
        result = self._compared(own, expected := _logits(self.source, pixels))
        # Logits are compared too, since scores of 0 and 1 would hide a fault.
        gap = max(_gap(own, expected), result.max_difference)
        if self.card.unfamiliar_above is not None:
            gap = max(
                gap, _gap(_distances(exported, pixels[:2]), _distances(self.source, pixels[:2]))
            )
        if not gap <= TOLERANCE:
            raise ResnetkitError(
                f"The export's answers differ from the model's by up to {gap:.2g}, and the limit is "
                f"{TOLERANCE}. Nothing was written. Try other releases of torch and onnxruntime."
            )
        return result

    def int8_checks(self) -> Int8Checks:
        return self

    def inputs(self, split: Split) -> np.ndarray:
        def process(batch: Batch[Prepared]) -> list[np.ndarray]:
            return [one.centre for one in batch.prepared]

        return np.array(
            run_over(
                split, self.source, process, AS_ARRAY, self.group, Reporter(), "reading"
            ).results
        )

    def damage(self, export: Export, inputs: np.ndarray) -> float:
        if self._on_calibration is None:
            self._on_calibration = _logits(self.source, inputs)
        own, expected = map(
            torch.from_numpy,
            (_logits(Classifier(self.scheme, [export]), inputs), self._on_calibration),
        )
        return float(
            CRITERIA[self.card.task].divergence(own, expected, self.card.temperature).mean()
        )

    def measure(self, export: Export, name: str, split: Split) -> ExportResult:
        if name not in self._on_splits:
            self._on_splits[name] = logits_of(split, self.source, self.group, self.reporter)
        split, expected = self._on_splits[name].split, np.array(self._on_splits[name].results)
        own = np.array(
            logits_of(split, Classifier(self.scheme, [export]), self.group, self.reporter).results
        )
        accuracy, source = (
            self.scheme.score(self.scheme.evaluate_logits(self.card, name, split, logits))
            for logits in (own, expected)
        )
        if not source:
            raise ResnetkitError(
                f"The model gets none of these {len(split):,} images right, so int8 cannot be measured on them."
            )
        return replace(
            self._compared(own, expected), split=name, accuracy=accuracy, source_accuracy=source
        )

    def card_for(self, export: Export, inputs: np.ndarray) -> Card:
        """Rounding adds noise to the features, so the threshold of unfamiliar images moves with their distances."""
        if self.card.unfamiliar_above is None:
            return self.card
        own, expected = (
            _distances(Classifier(self.scheme, [export]), inputs),
            _distances(self.source, inputs),
        )
        added = float(np.mean(own**2 - expected**2))
        return self.card.changed(
            unfamiliar_above=max(0, self.card.unfamiliar_above**2 + added) ** 0.5
        )

    def _compared(self, own: np.ndarray, expected: np.ndarray) -> ExportResult:
        gap = np.abs(self.scheme.scores(self.card, own) - self.scheme.scores(self.card, expected))
        agreement = float((own.argmax(1) == expected.argmax(1)).mean())
        return ExportResult(
            out="", images=len(own), agreement=agreement, max_difference=float(gap.max())
        )


def _gap(own: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(own - expected).max() / max(1, np.abs(expected).max()))


def _batches(classifier: Classifier, pixels: np.ndarray) -> list[np.ndarray]:
    return np.split(pixels, range(classifier.batch_size, len(pixels), classifier.batch_size))


def _logits(classifier: Classifier, pixels: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [classifier.runners[0].logits(batch) for batch in _batches(classifier, pixels)]
    )


def _distances(classifier: Classifier, pixels: np.ndarray) -> np.ndarray:
    found = (
        classifier.runners[0].outputs(batch).distances for batch in _batches(classifier, pixels)
    )
    return np.concatenate([distances for distances in found if distances is not None])
