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

CHECKED_IMAGES = 24  # on which an export is compared with its model
SCORE_TOLERANCE = 1e-3  # between their scores of a box, a mask or a pixel
Outputs = dict[str, np.ndarray]  # a graph's, by name, with a row for each image


@dataclass(frozen=True)
class Signature:
    """The input and the outputs of an exported graph."""

    example: Tensor  # the one input
    input: str
    outputs: Sequence[str]
    free_axes: dict[int, Any]  # of the input, as torch.export's dynamic_shapes takes them


class Int8Checks(abc.ABC):
    """How to tell whether a quantised graph is still good enough."""

    @abc.abstractmethod
    def inputs(self, split: Split) -> np.ndarray:
        """Return the graph's input for each image of `split`, to calibrate on."""

    @abc.abstractmethod
    def damage(self, actual: Outputs, expected: Outputs) -> float:
        """Return how far a quantised graph's outputs are from those in floating point."""

    @abc.abstractmethod
    def measure(self, export: Export, name: str, split: Split) -> ExportResult:
        """Return the accuracy of the export and of the model on the split called `name`."""

    @abc.abstractmethod
    def estimate(self, export: Export, photos: Split) -> ExportResult:
        """Return how far the export agrees with the model on photos that have no labels."""

    @abc.abstractmethod
    def card_for(self, actual: Outputs, expected: Outputs) -> Card:
        """Return the card for the quantised graph whose outputs in calibration were `actual`."""


class Exportable(abc.ABC):
    """One model, as `exporting.exporter` needs it."""

    module: nn.Module  # from uint8 pixels to the outputs
    signature: Signature

    @abc.abstractmethod
    def verify(self, export: Export, split: Split | None) -> ExportResult:
        """Compare a floating-point export with the model, and refuse it if they differ.

        They are compared on some of `split`, or without one on made-up images.
        """

    def typical_input(self) -> np.ndarray:
        """Return the graph's input for one ordinary photo, to time. This suits a batch's graph."""
        return self.signature.example[:1].numpy()

    def int8_checks(self) -> Int8Checks:
        """Return how to judge a quantised export, or refuse if the task has none."""
        raise ResnetkitError("--int8 is for classifiers, and this model is not one. Leave it out.")


def checked_indices(split: Split) -> list[int]:
    """Return which of the images an export is compared on."""
    return np.random.default_rng(0).permutation(len(split))[:CHECKED_IMAGES].tolist()


def blotches(size: int) -> np.ndarray:
    """Return made-up pictures with colour and shape, as uint8 (N, size, size, 3)."""
    coarse = torch.rand(CHECKED_IMAGES // 3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    pictures = F.interpolate(coarse, size, mode="bilinear") * 255
    return pictures.byte().permute(0, 2, 3, 1).contiguous().numpy()
