"""Running a `Segmenter`: on its back end, and as an ONNX graph that is checked against it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.backends.onnx import Export
from resnetkit.config.card import MAX_SIDE
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.segmenter import Segmenter
from resnetkit.results import ExportResult
from resnetkit.runtime import torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks.exportable import (
    SCORE_TOLERANCE,
    Exportable,
    Signature,
    blotches,
    checked_indices,
)
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.semantic.predictor import (
    EXPORT_INPUT,
    EXPORT_OUTPUT,
    ExportedSegmenter,
    PixelPredictor,
    padded,
)
from resnetkit.tasks.semantic.scaling import LARGEST_INPUT, SIZE_STEP
from resnetkit.weights.file import Model

TRACED_SHAPE = (2, 128, 160, 3)
CHECKED_SHAPES = ((256, 256), (96, 224), (160, 64), (32, 32))  # of the made-up pictures


class TorchSegmenter(PixelPredictor):
    """A forward-only copy of a model, on its back end."""

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, member: TorchModel, tiles: int | str = AUTO) -> None:
        super().__init__(member, tiles)
        self.runtime = member.runtime
        self.normalize = Normalize(self.card.preprocessing).to(self.runtime.device)
        self.network = choosing.choose(self.runtime).for_inference(member.model.network)

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> np.ndarray:
        with self.runtime.applied():
            inputs = self.normalize(self.runtime.send(pixels[None])).to(self.runtime.dtype)
            logits = self.network(inputs)[0]
            return logits.to("cpu", torch.float32).contiguous().numpy()


class _SegmenterGraph(nn.Module):
    """A `Segmenter` that takes uint8 (N, H, W, 3)."""

    def __init__(self, model: Model[Segmenter]) -> None:
        super().__init__()
        self.network = model.network
        self.mean = nn.Buffer(255 * torch.tensor(model.card.preprocessing.mean).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(model.card.preprocessing.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images.permute(0, 3, 1, 2).float() - self.mean) / self.std)


class SegmenterExport(Exportable):
    def __init__(self, model: Model[Segmenter]) -> None:
        self.module = _SegmenterGraph(model).eval()
        side = torch.export.Dim.DYNAMIC(min=SIZE_STEP, max=MAX_SIDE)
        self.signature = Signature(
            example=torch.zeros(TRACED_SHAPE, dtype=torch.uint8),
            input=EXPORT_INPUT,
            outputs=[EXPORT_OUTPUT],
            free_axes={0: torch.export.Dim.DYNAMIC, 1: side, 2: side},
        )

    @torch.no_grad()
    def verify(self, export: Export, split: Split | None) -> ExportResult:
        exported = ExportedSegmenter(export, AUTO)
        agreements, max_difference = [], 0.0
        for pixels in _checked_inputs(exported, split):
            actual = torch.from_numpy(exported.logits(pixels)).softmax(0)
            expected = self.module(torch.from_numpy(pixels[None]))[0].softmax(0)
            agreements.append(float((actual.argmax(0) == expected.argmax(0)).float().mean()))
            difference = float((actual - expected).abs().max())
            if not difference <= SCORE_TOLERANCE:  # NaN fails this too
                raise ResnetkitError(
                    f"The export's scores differ from the model's by {difference:.2g}, and the "
                    f"limit is {SCORE_TOLERANCE}. Nothing was written. "
                    "Try other releases of torch and onnxruntime."
                )
            max_difference = max(max_difference, difference)
        return ExportResult(
            out="",
            images=len(agreements),
            agreement=float(np.mean(agreements)),
            max_difference=max_difference,
        )


def _checked_inputs(predictor: PixelPredictor, split: Split | None) -> Iterator[np.ndarray]:
    """Yield made-up pictures of several shapes, and then the first tile of some of `split`."""
    for pixels, (height, width) in zip(blotches(256), CHECKED_SHAPES, strict=False):
        yield pixels[:height, :width]
    if split is None:
        return
    for index in checked_indices(split):
        try:
            pixels = np.asarray(predictor.prepare(split, index).image)
        except UnreadableImage:
            continue
        yield padded(pixels[:LARGEST_INPUT, :LARGEST_INPUT])
