"""From images to answers, for any task.

A `Predictor` has three steps: `prepare` decodes and resizes an image, `run` puts a batch through
the network, and `answer` turns one output into a `Prediction`. This module imports no torch, so
that an export can do without.
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from resnetkit.backends.onnx import Export
from resnetkit.config.card import MIN_TILE, Card, Preprocessing
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import ResnetkitError, UnreadableImage, listing
from resnetkit.data import classes as class_names
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.pictures import Overlay
from resnetkit.data.transforms.preprocess import fits_already
from resnetkit.data.workers import chunks, map_batches
from resnetkit.results import Prediction

if TYPE_CHECKING:
    from resnetkit.runtime import Runtime
    from resnetkit.weights.file import Model

CENTER = "center"  # the default protocol
OFF = "off"  # for --tiles
DEFAULT_TOP = 5  # how many classes a prediction ranks
# Pixels in a batch. A CPU is fastest when the maps stay in its cache.
CPU_PIXELS = 8 * 224 * 224
ACCELERATOR_PIXELS = 64 * 224 * 224
P = TypeVar("P")  # an image, prepared for the network
O = TypeVar("O")  # the network's output for one image  # noqa: E741


@dataclass(frozen=True)
class TestOptions:
    """How a model is to see each image: `--protocol`, `--refine` and `--tiles`."""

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
    """Some images, prepared for the network."""

    indices: list[int]  # of the readable images
    prepared: list[P]  # one for each of them
    failures: dict[int, str]  # why each of the others cannot be read


@dataclass(frozen=True)
class Predicted(Generic[P, O]):
    """One image as it went into the network, and what came out."""

    prepared: P
    output: O
    warning: str | None = None  # if its depth or its values are not those that the model is for


def images_per_batch(size: int, accelerated: bool, multiple: int = 1) -> int:
    """Return the batch size for square images. A back end may ask for a `multiple` of the usual."""
    pixels = ACCELERATOR_PIXELS if accelerated else CPU_PIXELS
    return max(1, pixels * multiple // size**2)


class ImageLoader(abc.ABC, Generic[P]):
    """Prepares batches of images for a network."""

    batch_size = 16
    threads: int
    prefetch: int
    # Set if `prepare` does no more than fit an image to this. Images in memory that fit it already
    # then go through `from_pixels`, with no decoding and no threads.
    only_preprocessing: Preprocessing | None = None

    @abc.abstractmethod
    def prepare(self, images: IndexedImages, index: int) -> P:
        """Decode and resize one image, on a worker thread, or raise `UnreadableImage`."""

    def from_pixels(self, pixels: np.ndarray) -> P:
        """Return one image that fits `only_preprocessing`, as `prepare` would."""
        raise NotImplementedError

    def load(self, images: IndexedImages, batches: Sequence[Sequence[int]]) -> Iterator[Batch[P]]:
        """Yield the images at the positions in each of `batches`, prepared."""
        preprocessing = self.only_preprocessing
        pixels = images.pixels if preprocessing else None  # asking may copy them all
        if preprocessing and pixels is not None and fits_already(pixels, preprocessing):
            for indices in batches:
                prepared = [self.from_pixels(pixels[index]) for index in indices]
                yield Batch(list(indices), prepared, {})
        else:
            yield from self._load_on_threads(images, batches)

    def _load_on_threads(
        self, images: IndexedImages, batches: Sequence[Sequence[int]]
    ) -> Iterator[Batch[P]]:
        def attempt(index: int) -> P | UnreadableImage:
            try:
                return self.prepare(images, index)
            except UnreadableImage as error:
                return error

        attempts = map_batches(attempt, batches, self.threads, self.prefetch)
        for indices, images_or_errors in zip(batches, attempts, strict=True):
            batch: Batch[P] = Batch([], [], {})
            for index, image in zip(indices, images_or_errors, strict=True):
                if isinstance(image, UnreadableImage):
                    batch.failures[index] = image.reason
                else:
                    batch.indices.append(index)
                    batch.prepared.append(image)
            yield batch


class MemberInfo(Protocol):
    """What a predictor keeps of a `Member`. It need not hold on to the weights."""

    @property
    def card(self) -> Card: ...

    @property
    def threads(self) -> int: ...

    @property
    def prefetch(self) -> int: ...


class Predictor(ImageLoader[P], Generic[P, O]):
    """Runs one model or an ensemble. `predict`, `load`, `serve` and scoring all share it."""

    def __init__(self, members: Sequence[MemberInfo]) -> None:
        self.card = members[0].card
        self.member_cards = [member.card for member in members]
        self.threads = members[0].threads
        self.prefetch = members[0].prefetch

    @abc.abstractmethod
    def run(self, prepared: Sequence[P]) -> Sequence[O]:
        """Return an output for each image of a batch."""

    @abc.abstractmethod
    def answer(self, path: str | None, output: O, top: int, min_score: float | None) -> Prediction:
        """Return one image's answer. A `min_score` of None stands for the task's default."""

    def overlay(self, picture: Image.Image, output: O, answer: Prediction) -> Overlay:
        """Return a picture of an image, with the part of its answer that a page cannot draw."""
        return Overlay(picture, {})

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        """Return any notes for the user about these answers."""
        return []

    def stream(self, images: ImageInputs) -> Iterator[Predicted[P, O] | str]:
        """Yield each image's output in order, or the reason why it cannot be read."""
        batches = chunks(len(images), self.batch_size)
        for indices, batch in zip(batches, self.load(images, batches), strict=True):
            outputs = self.run(batch.prepared) if batch.prepared else ()
            by_index: dict[int, Predicted[P, O] | str] = dict(batch.failures)
            for index, prepared, output in zip(batch.indices, batch.prepared, outputs, strict=True):
                by_index[index] = Predicted(prepared, output, images.warnings.get(index))
            for index in indices:
                yield by_index[index]

    def prediction(
        self, path: str | None, predicted: Predicted[P, O] | str, top: int, min_score: float | None
    ) -> Prediction:
        """Return the answer for an item of `stream`, with an `error` if it could not be read."""
        if isinstance(predicted, str):
            return Prediction(path, error=predicted)
        answer = self.answer(path, predicted.output, top, min_score)
        return replace(answer, warning=predicted.warning) if predicted.warning else answer


def parse_tiles(option: int | str) -> int | str:
    """Return `--tiles` as AUTO, OFF or a tile's side."""
    text = str(option).strip().lower()
    if text in (AUTO, OFF):
        return text
    if text.isdecimal() and len(text) < 7 and int(text) >= MIN_TILE:
        return int(text)
    raise ResnetkitError(
        f"--tiles is auto, off, or a tile's side of {MIN_TILE} pixels or more, not '{option}'."
    )


def check_limits(top: int, min_score: float | None) -> None:
    """Refuse a `--top` or a `--min-score` that is out of range."""
    if top < 1:
        raise ResnetkitError(f"--top must be 1 or more, not {top}.")
    if min_score is not None and not 0 <= min_score <= 1:
        raise ResnetkitError(f"--min-score must be from 0 to 1, not {min_score}.")


def class_columns(first: Card, member: Card) -> list[int]:
    """Return where `member` has each of the classes of the ensemble's `first` model."""
    if first.classes == member.classes:
        return list(range(len(first.classes)))
    positions = class_names.match(first.classes, member.classes)
    if len(first.classes) != len(member.classes) or min(positions) < 0:
        descriptions = "; ".join(
            f"{card.architecture} has {len(card.classes):,}: {listing(card.classes)}"
            for card in (first, member)
        )
        raise ResnetkitError(
            f"The models of an ensemble need the same task and classes. {descriptions}."
        )
    return positions
