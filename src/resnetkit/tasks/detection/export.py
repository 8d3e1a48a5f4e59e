"""A detector as an ONNX graph for an image of any size, checked against its source."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.results import ExportResult
from resnetkit.tasks.detection.predictor import INPUT, export_outputs
from resnetkit.tasks.detection.resizing import LEAST_SIDE, whole_pixels
from resnetkit.tasks.exportable import CHECKED_IMAGES, Exportable, Signature, blotches
from resnetkit.weights.file import Model

BOX_TOLERANCE, SCORE_TOLERANCE = 0.1, 1e-3  # the first in pixels
LEAST_AGREEMENT = 0.95  # of the objects. Rounding can tip NMS between two that are nearly tied.


class _Graph(nn.Module):
    def __init__(self, model: Model[Any]) -> None:
        super().__init__()
        self.network, self.preprocessing = model.network, model.card.preprocessing

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        mean, std = torch.tensor(self.preprocessing.mean), torch.tensor(self.preprocessing.std)
        return self.network(((image.float() / 255 - mean) / std).permute(2, 0, 1)[None])


class DetectorExport(Exportable):
    def __init__(self, model: Model[Any], masks: bool) -> None:
        self.card = card = model.card
        if card.spec.unit == "vgg" and card.detection and card.detection.design == "conv4":
            raise ResnetkitError(
                "The paper's detectors on VGG do not export. `resnet serve` runs them."
            )
        self.module, free = _Graph(model).eval(), torch.export.Dim.DYNAMIC(min=LEAST_SIDE, max=4096)
        dtype = next(_pictures(card, None)).dtype
        example = torch.from_numpy(
            np.array(Image.fromarray(blotches(64)[0]).resize((288, 224)), dtype)
        )
        self.signature = Signature(example, INPUT, export_outputs(masks), {0: free, 1: free})

    @torch.no_grad()
    def verify(self, export: Export, split: Split | None) -> ExportResult:
        gaps, same, images = [0.0], list[bool](), 0
        for pixels in _pictures(self.card, split):
            own = list(map(torch.from_numpy, export.run(pixels, self.signature.outputs)))
            matches, differences = _compared(own, self.module(torch.from_numpy(pixels)))
            same, gaps, images = same + matches, gaps + differences, images + 1
        if (agreement := float(np.mean(same or [True]))) < LEAST_AGREEMENT:
            raise ResnetkitError(
                f"Only {agreement:.0%} of the export's objects are the model's, and the limit is "
                f"{LEAST_AGREEMENT:.0%}. Nothing was written. Try other releases of torch and onnxruntime."
            )
        return ExportResult(out="", images=images, agreement=agreement, max_difference=max(gaps))


def _pictures(card: Card, split: Split | None) -> Iterator[np.ndarray]:
    """Made-up pictures in several shapes, and then some of the data's."""
    size = card.preprocessing.size
    for pixels, shape in zip(blotches(size), [(4, 3), (3, 4), (1, 1), (7, 2)], strict=False):
        yield whole_pixels(Image.fromarray(pixels), shape, card)
    for index in itertools.islice(
        np.random.default_rng(0).permutation(len(split or ())), CHECKED_IMAGES
    ):
        assert split
        try:
            yield whole_pixels(split.image(index, size), split.original_size(index), card)
        except UnreadableImage:
            continue


def _compared(own: list[Tensor], expected: tuple[Tensor, ...]) -> tuple[list[bool], list[float]]:
    """Whether each object in either list has a match in the other, and how far the matches' scores differ."""
    gaps = (own[1][:, None] - expected[1]).abs()
    matches = (torch.cdist(own[0], expected[0], p=float("inf")) <= BOX_TOLERANCE) & (
        own[2][:, None] == expected[2]
    )
    if len(own) > 3:
        gaps = torch.maximum(
            gaps, torch.cdist(own[3].flatten(1), expected[3].flatten(1), p=float("inf"))
        )
    matches &= gaps <= SCORE_TOLERANCE
    return [*matches.any(0).tolist(), *matches.any(1).tolist()], gaps[matches].tolist()
