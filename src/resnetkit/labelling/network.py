"""From photos to features, by the frozen network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.data.dataset import LabelKind
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.workers import chunks
from resnetkit.labelling.decisions import MAX_CLASSES
from resnetkit.models.heads import IntermediateHead
from resnetkit.runtime import Runtime, forked_rng
from resnetkit.tasks import registry
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.weights import file


class FrozenNetwork:
    """A photo's features are the last stage's mean, with the mean and the maximum of the stage before it.

    `classes` are those of the model's own that the page starts with. ImageNet's are too many to be of use.
    """

    def __init__(self, model: file.Model, runtime: Runtime) -> None:
        card, network = model.card, model.network
        one_class = registry.named(card.task).label_kind is LabelKind.ONE_CLASS
        self.classes = card.classes if one_class and len(card.classes) <= MAX_CLASSES else ()
        if (
            not self.classes
        ):  # with no answers of its own to keep, it may see the whole photo, and only once
            whole = card.preprocessing.changed(
                resize="squash", scale_to=None, interpolation="bilinear", mirror=False
            )
            model = replace(model, card=card.changed(preprocessing=whole))
        self.digest, self.temperature = file.digest(model), card.temperature
        self._scoring_heads = len(network.heads)
        if network.intermediate is None:  # the engine pools the earlier stages only for such a head
            with forked_rng():
                network.intermediate = IntermediateHead(network.channels, 1)
        self._earlier_width = 2 * sum(network.channels[-2:-1])
        self.width = network.head.fc.in_features + self._earlier_width
        self._extractor = FeatureExtractor(model, runtime)

    def run(
        self, files: Sequence[Path]
    ) -> Iterator[tuple[list[int], np.ndarray, np.ndarray, dict[int, str]]]:
        """For each batch: the readable files' positions, their features and scores, and why the others failed."""
        batches = chunks(len(files), self._extractor.batch_size)
        for batch in self._extractor.load(ImageInputs(files), batches):
            nothing = np.empty((0, self.width)), np.empty((0, len(self.classes)))
            features, scores = self._outputs(np.stack(batch.prepared)) if batch.indices else nothing
            yield batch.indices, features, scores, batch.failures

    def _outputs(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        engine = self._extractor
        features = engine.features(pixels)
        pooled = [features.last, features.earlier]
        parts = [
            pooled[0],
            *(pooled[-1][:, -self._earlier_width :].chunk(2, 1) if self._earlier_width else ()),
        ]
        heads = zip([engine.head, engine.intermediate][: self._scoring_heads], pooled, strict=False)
        logits = torch.stack([head.fc(own) for head, own in heads]).sum(0)[:, : len(self.classes)]
        return joined(parts).cpu().numpy(), (logits / self.temperature).softmax(
            1
        ).nan_to_num().cpu().numpy()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Square roots keep a few strong channels from deciding everything, and unit length gives each part one share."""
    return torch.cat(
        [F.normalize(part.sign() * part.abs().sqrt()) for part in parts], 1
    ).nan_to_num()
