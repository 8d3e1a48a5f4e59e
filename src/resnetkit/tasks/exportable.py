"""A task's part in an export: the module to trace, and the checks that the result must pass."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.results import ExportResult

CHECKED_IMAGES = 24


@dataclass(frozen=True)
class Signature:
    example: Tensor  # the one input
    input: str
    outputs: Sequence[str]
    free_axes: dict[int, Any]  # of the input, as torch.export's dynamic_shapes takes them


class Int8Checks(abc.ABC):
    """How to tell whether a quantised graph is still good enough."""

    @abc.abstractmethod
    def inputs(self, split: Split) -> np.ndarray:
        """The graph's input for each image of `split`, to calibrate on."""

    @abc.abstractmethod
    def damage(self, export: Export, inputs: np.ndarray) -> float:
        """How far the export's outputs are from the model's on the calibration `inputs`. It uses no labels."""

    @abc.abstractmethod
    def measure(self, export: Export, name: str, split: Split) -> ExportResult:
        """The accuracy of the export and of the model on the split called `name`."""

    def card_for(self, export: Export, inputs: np.ndarray) -> Card:
        """The card to store with the chosen export, with anything refitted to the calibration `inputs`."""
        return export.card


class Exportable(abc.ABC):
    module: nn.Module  # from uint8 pixels to the outputs
    signature: Signature

    @abc.abstractmethod
    def verify(self, export: Export, split: Split | None) -> ExportResult:
        """Compare a floating-point export with the model on some of `split` or on made-up images, or refuse it."""

    def int8_checks(self) -> Int8Checks:
        raise ResnetkitError("--int8 is for classifiers, and this model is not one. Leave it out.")


def blotches(size: int) -> np.ndarray:
    """uint8 (N, size, size, 3): made-up pictures with colour and shape, for when there is no data to check on."""
    coarse = torch.rand(CHECKED_IMAGES // 3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return (
        (F.interpolate(coarse, size, mode="bilinear") * 255)
        .byte()
        .permute(0, 2, 3, 1)
        .contiguous()
        .numpy()
    )
