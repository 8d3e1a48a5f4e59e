"""A detector as an ONNX graph for an image of any size, checked against its source."""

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
from resnetkit.tasks.detection.boxes import ScoredBoxes
from resnetkit.tasks.detection.inference import as_scored_boxes
from resnetkit.tasks.detection.predictor import EXPORT_INPUT, export_outputs
from resnetkit.tasks.detection.resizing import MIN_INPUT_SIDE, Picture, input_pixels
from resnetkit.tasks.exportable import (
    SCORE_TOLERANCE,
    Exportable,
    Signature,
    blotches,
    checked_indices,
)
from resnetkit.weights.file import Model

MAX_INPUT_SIDE = 4096
TIMED_SHAPE = (4, 3)  # the width to the height of the picture that gives the latency
TRACED_SIZE = (288, 224)
CHECKED_SHAPES = [(4, 3), (3, 4), (1, 1), (7, 2)]  # of the made-up pictures: width to height
BOX_TOLERANCE = 0.1  # in pixels
MIN_AGREEMENT = 0.95  # of the objects, since rounding can tip NMS between two that are nearly tied


class _DetectorGraph(nn.Module):
    """A detector that takes the pixels (H, W, 3) of a scaled image, from 0 to 255."""

    def __init__(self, model: Model[Any]) -> None:
        super().__init__()
        self.network = model.network
        self.preprocessing = model.card.preprocessing

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        mean = torch.tensor(self.preprocessing.mean)
        std = torch.tensor(self.preprocessing.std)
        normalised = (image.float() / 255 - mean) / std
        return self.network(normalised.permute(2, 0, 1)[None])


class DetectorExport(Exportable):
    """Suits any network that maps one normalised image to the fields of `ScoredBoxes`."""

    def __init__(self, model: Model[Any], has_masks: bool) -> None:
        self.card = model.card
        self.module = _DetectorGraph(model).eval()
        input_dtype = next(_checked_inputs(self.card, None)).dtype
        example = np.array(Image.fromarray(blotches(64)[0]).resize(TRACED_SIZE), input_dtype)
        side = torch.export.Dim.DYNAMIC(min=MIN_INPUT_SIDE, max=MAX_INPUT_SIDE)
        self.signature = Signature(
            torch.from_numpy(example), EXPORT_INPUT, export_outputs(has_masks), {0: side, 1: side}
        )

    def typical_input(self) -> np.ndarray:
        picture = Image.fromarray(blotches(self.card.preprocessing.size)[0])
        return input_pixels(Picture(picture, TIMED_SHAPE), self.card)

    @torch.no_grad()
    def verify(self, export: Export, split: Split | None) -> ExportResult:
        images = 0
        has_match: list[bool] = []  # for each object of the export's, and each of the model's
        max_difference = 0.0
        for pixels in _checked_inputs(self.card, split):
            exported = ScoredBoxes(*export.run(pixels, self.signature.outputs))
            expected = as_scored_boxes(*self.module(torch.from_numpy(pixels)))
            matches, differences = _compare(exported, expected)
            images += 1
            has_match += np.concatenate([matches.any(0), matches.any(1)]).tolist()
            max_difference = max(max_difference, float(differences[matches].max(initial=0)))

        agreement = float(np.mean(has_match)) if has_match else 1.0
        if agreement < MIN_AGREEMENT:
            raise ResnetkitError(
                f"Only {agreement:.0%} of the export's objects are the model's, and the limit is "
                f"{MIN_AGREEMENT:.0%}. Nothing was written. "
                "Try other releases of torch and onnxruntime."
            )
        return ExportResult(
            out="", images=images, agreement=agreement, max_difference=max_difference
        )


def _checked_inputs(card: Card, split: Split | None) -> Iterator[np.ndarray]:
    """Yield the inputs for made-up pictures of several shapes, and then for some of `split`."""
    size = card.preprocessing.size
    for pixels, shape in zip(blotches(size), CHECKED_SHAPES, strict=False):
        yield input_pixels(Picture(Image.fromarray(pixels), shape), card)
    if split is None:
        return
    for index in checked_indices(split):
        try:
            picture = Picture(split.image(index, size), split.original_size(index))
        except UnreadableImage:
            continue
        yield input_pixels(picture, card)


def _compare(exported: ScoredBoxes, expected: ScoredBoxes) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each pair of objects matches, and how far their scores or masks differ."""
    differences = np.abs(exported.scores[:, None] - expected.scores)
    if exported.masks is not None and expected.masks is not None:
        differences = np.maximum(differences, _largest_gaps(exported.masks, expected.masks))
    same_box = _largest_gaps(exported.boxes, expected.boxes) <= BOX_TOLERANCE
    matches = same_box & exported.same_class(expected) & (differences <= SCORE_TOLERANCE)
    return matches, differences


def _largest_gaps(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return (rows, others): the largest difference between the values of each pair."""
    first, second = torch.from_numpy(rows).flatten(1), torch.from_numpy(others).flatten(1)
    return torch.cdist(first, second, p=float("inf")).numpy()
