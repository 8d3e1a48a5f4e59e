"""From images to answers, for any task. This imports no torch, so that an export can do without."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import ResnetkitError, UnreadableImage, listing
from resnetkit.data import classes as class_names
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.workers import chunks, map_batches
from resnetkit.results import Prediction

if TYPE_CHECKING:
    from resnetkit.runtime import Runtime
    from resnetkit.weights.file import Model

CENTER = "center"
# Pixels in a batch. A CPU is fastest when the maps stay in its cache.
CPU_PIXELS = 8 * 224 * 224
ACCELERATOR_PIXELS = 64 * 224 * 224
P = TypeVar("P")  # an image, prepared for the network
O = TypeVar("O")  # the network's output for one image  # noqa: E741


@dataclass(frozen=True)
class TestOptions:
    __test__ = False  # not a class of tests, whatever pytest makes of its name

    protocol: str = CENTER
    refine: bool = False
    tiles: int | str = AUTO


@dataclass(frozen=True)
class TorchModel:
    """A model with the runtime to run it on."""

    model: "Model[Any]"
    runtime: "Runtime"

    @property
    def card(self) -> Card:
        return self.model.card

    @property
    def threads(self) -> int:
        return self.runtime.threads

    @property
    def accelerated(self) -> bool:
        return self.runtime.accelerated

    @property
    def prefetch(self) -> int:
        return self.runtime.prefetch


Member: TypeAlias = TorchModel | Export  # one model of an ensemble, which most often has no other


class IndexedImages(Protocol):
    """Images by position: a split's, or a caller's."""

    @property
    def pixels(self) -> np.ndarray | None: ...

    def image(self, index: int, short_side: int | None = None) -> Image.Image: ...

    def original_size(self, index: int) -> tuple[int, int]: ...


@dataclass(frozen=True)
class Batch(Generic[P]):
    indices: list[int]  # of the readable images
    prepared: list[P]  # one for each of them
    failures: dict[int, str]  # why each of the others cannot be read


@dataclass(frozen=True)
class Predicted(Generic[P, O]):
    prepared: P
    output: O


def images_per_batch(size: int, accelerated: bool, multiple: int = 1) -> int:
    """Return the batch size for square images. A back end may ask for a `multiple` of the usual."""
    pixels = ACCELERATOR_PIXELS if accelerated else CPU_PIXELS
    return max(1, pixels * multiple // size**2)


class ImageLoader(abc.ABC, Generic[P]):
    """Prepares batches of images for a network."""

    batch_size = 16
    threads: int
    prefetch: int

    @abc.abstractmethod
    def prepare(self, images: IndexedImages, index: int) -> P:
        """Decode and resize one image. It runs on a worker thread, and may raise `UnreadableImage`."""

    def load(self, images: IndexedImages, batches: Sequence[Sequence[int]]) -> Iterator[Batch[P]]:
        """Prepare the images at the positions in `batches`, on threads."""

        def attempt(index: int) -> P | UnreadableImage:
            try:
                return self.prepare(images, index)
            except UnreadableImage as error:
                return error

        for indices, outcomes in zip(
            batches, map_batches(attempt, batches, self.threads, self.prefetch), strict=True
        ):
            pairs = list(zip(indices, outcomes, strict=True))
            failures = {
                index: outcome.reason
                for index, outcome in pairs
                if isinstance(outcome, UnreadableImage)
            }
            prepared = [outcome for outcome in outcomes if not isinstance(outcome, UnreadableImage)]
            yield Batch([index for index in indices if index not in failures], prepared, failures)


class Predictor(ImageLoader[P], Generic[P, O]):
    def __init__(self, members: Sequence[Member]) -> None:
        self.card, self.member_cards = members[0].card, [member.card for member in members]
        self.threads, self.prefetch = members[0].threads, members[0].prefetch

    @abc.abstractmethod
    def run(self, prepared: Sequence[P]) -> Sequence[O]:
        """An output for each image of a batch."""

    @abc.abstractmethod
    def answer(self, path: str | None, output: O, top: int, min_score: float | None) -> Prediction:
        """A `min_score` of None stands for the task's default."""

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        """Notes for the user about these answers."""
        return []

    def stream(self, images: ImageInputs) -> Iterator[Predicted[P, O] | str]:
        """Each image's output in order, or why it cannot be read."""
        batches = chunks(len(images), self.batch_size)
        for indices, batch in zip(batches, self.load(images, batches), strict=True):
            outputs = map(
                Predicted, batch.prepared, self.run(batch.prepared) if batch.prepared else ()
            )
            yield from (
                batch.failures[index] if index in batch.failures else next(outputs)
                for index in indices
            )

    def prediction(
        self, path: str | None, outcome: Predicted[P, O] | str, top: int, min_score: float | None
    ) -> Prediction:
        if isinstance(outcome, str):
            return Prediction(path, error=outcome)
        return self.answer(path, outcome.output, top, min_score)


def check_limits(top: int, min_score: float | None) -> None:
    if top < 1:
        raise ResnetkitError(f"--top must be 1 or more, not {top}.")
    if not 0 <= (min_score or 0) <= 1:
        raise ResnetkitError(f"--min-score must be from 0 to 1, not {min_score}.")


def class_columns(first: Card, member: Card) -> list[int]:
    """The position among `member`'s classes of each class of the ensemble's `first` model."""
    if first.classes == member.classes:
        return list(range(len(first.classes)))
    positions = class_names.match(first.classes, member.classes)
    if len(first.classes) != len(member.classes) or min(positions) < 0:
        each = (
            f"{card.architecture} has {len(card.classes):,}: {listing(card.classes)}"
            for card in (first, member)
        )
        raise ResnetkitError(
            f"The models of an ensemble need the same task and classes. {'; '.join(each)}."
        )
    return positions
