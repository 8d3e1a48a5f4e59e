"""From images to a classifier's answers: alone or in an ensemble, by each of the paper's protocols.

A `Runner` runs one model. That of an export is here, and that of PyTorch weights in `engine`, so
this imports no torch.

Shapes:
    pixels          uint8 (N, H, W, 3)
    logits, scores  (N, classes)
"""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.data.transforms.preprocess import centre, fit, scaled
from resnetkit.results import Prediction
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.predictor import (
    CENTER,
    IndexedImages,
    Predictor,
    class_columns,
    images_per_batch,
)

# The input and the outputs of an export's graph.
INPUT = "images"
SCORES = "scores"
LOGITS = "logits"
EMBEDDINGS = "embeddings"
DISTANCES = "distances"

TEN_CROP = "ten-crop"
DENSE = "dense"
PROTOCOLS = (CENTER, TEN_CROP, DENSE)
# The protocols' short sides (section 3.4), for a model of 224 px. They scale with a model's size.
TEN_CROP_SIDES = (256,)
DENSE_SIDES = (224, 256, 384, 480, 640)


@dataclass(frozen=True)
class BatchOutputs:
    """All that a network or its export gives for a batch."""

    logits: np.ndarray
    embeddings: np.ndarray | None  # (N, width): the last layer's input. Early exports lack it.
    distances: np.ndarray | None  # (N,): from the training features, if the model has their summary


class Runner(abc.ABC):
    """One classifier, from pixels to logits."""

    card: Card
    threads: int  # that load its images
    prefetch: int
    batch_size: int
    embedding_size: int | None
    has_activation_maps = False

    @abc.abstractmethod
    def logits(self, pixels: np.ndarray) -> np.ndarray:
        """Return the logits, before any temperature. Pixels may also be floats from 0 to 255."""

    @abc.abstractmethod
    def outputs(self, pixels: np.ndarray) -> BatchOutputs:
        """Return the logits, with all else that the same pass gives."""

    def activation_map(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """Return (size, size): how much each place of one image counts for the class `label`.

        Only a runner that `has_activation_maps` can.
        """
        raise NotImplementedError


class ExportRunner(Runner):
    """An ONNX export, whose graph is checked against its card."""

    def __init__(self, export: Export) -> None:
        card, size = export.card, export.card.preprocessing.size
        shapes = {name: shape[1:] for name, shape in export.shapes.items()}  # for one image
        expected = {INPUT: [size, size, 3], LOGITS: [len(card.classes)]}
        if card.unfamiliar_above is not None:
            expected[DISTANCES] = []
        if any(shapes.get(name) != shape for name, shape in expected.items()):
            raise export.misfit()
        self.export = export
        self.card = card
        self.threads = export.threads
        self.prefetch = export.prefetch
        self.batch_size = images_per_batch(size, export.accelerated)
        self.embedding_size = shapes[EMBEDDINGS][0] if shapes.get(EMBEDDINGS) else None

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype != np.uint8:  # a student's mixed images
            pixels = pixels.round().clip(0, 255).astype(np.uint8)
        return self.export.run(pixels, [LOGITS])[0]

    def outputs(self, pixels: np.ndarray) -> BatchOutputs:
        names = [name for name in (LOGITS, EMBEDDINGS, DISTANCES) if name in self.export.shapes]
        outputs = dict(zip(names, self.export.run(pixels, names), strict=True))
        return BatchOutputs(outputs[LOGITS], outputs.get(EMBEDDINGS), outputs.get(DISTANCES))


@dataclass(frozen=True)
class PreparedImage:
    centre: np.ndarray  # uint8 (size, size, 3), as the first model sees the image
    # For each model, its stacks of views. There are none if `centre` is the only view.
    views: Sequence[list[np.ndarray]] = ()


@dataclass(frozen=True)
class ImageOutput:
    scores: np.ndarray  # (classes,)
    # These two are the first model's, for its view of the centre.
    embedding: np.ndarray | None
    unfamiliar: bool | None


class Classifier(Predictor[PreparedImage, ImageOutput]):
    """Averages the scores of its models over their views of an image. Most often there is one."""

    def __init__(
        self, scheme: LabelScheme, runners: Sequence[Runner], protocol: str = CENTER
    ) -> None:
        super().__init__(runners)
        self.scheme = scheme
        self.runners = runners
        self.protocol = choose("protocol", protocol.lower().replace("centre", CENTER), PROTOCOLS)
        cards = [runner.card for runner in runners]
        # For each model, where it has each of the first one's classes.
        self._columns = [class_columns(cards[0], card) for card in cards]
        if self.protocol == DENSE:
            _refuse_fixed_sizes(runners)
        self._has_one_view = len(runners) == 1 and self.protocol == CENTER
        self.card = cards[0] if self._has_one_view else self._joint_card(cards)
        if self._has_one_view:
            self.only_preprocessing = self.card.preprocessing
        self._short_side = max(
            max(_short_sides(card.preprocessing, self.protocol)) for card in cards
        )
        self.batch_size = runners[0].batch_size
        if self.protocol != CENTER:  # each image has ten views
            self.batch_size = max(2, self.batch_size // 8)

    def prepare(self, images: IndexedImages, index: int) -> PreparedImage:
        image = images.image(index, self._short_side)
        centre_view = fit(image, self.runners[0].card.preprocessing)
        if self._has_one_view:
            return PreparedImage(centre_view)
        views = [
            protocol_views(image, runner.card.preprocessing, self.protocol)
            for runner in self.runners
        ]
        return PreparedImage(centre_view, views)

    def from_pixels(self, pixels: np.ndarray) -> PreparedImage:
        return PreparedImage(pixels)

    def logits(self, prepared: Sequence[PreparedImage]) -> np.ndarray:
        """Return logits for `self.card` to turn into scores."""
        if self._has_one_view:
            return self.runners[0].logits(centres(prepared))
        return self._joint_logits(prepared)

    def run(self, prepared: Sequence[PreparedImage]) -> list[ImageOutput]:
        first = self.runners[0].outputs(centres(prepared))
        if self._has_one_view:
            logits = first.logits
        elif self.protocol == CENTER:
            logits = self._joint_logits(prepared, first_logits=first.logits)
        else:
            logits = self._joint_logits(prepared)

        outputs = []
        for index, scores in enumerate(self.scheme.scores(self.card, logits)):
            embedding = None if first.embeddings is None else first.embeddings[index]
            unfamiliar = None
            if first.distances is not None and self.card.unfamiliar_above is not None:
                unfamiliar = bool(first.distances[index] > self.card.unfamiliar_above)
            outputs.append(ImageOutput(scores, embedding, unfamiliar))
        return outputs

    def answer(
        self, path: str | None, output: ImageOutput, top: int, min_score: float | None
    ) -> Prediction:
        prediction = self.scheme.answer(self.card, path, output.scores, top, min_score or 0)
        return replace(prediction, unfamiliar=output.unfamiliar)

    def _joint_logits(
        self, prepared: Sequence[PreparedImage], first_logits: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the logits of the mean scores. `first_logits` spare the first model its pass."""
        scores_by_model = []
        for number, runner in enumerate(self.runners):
            if number == 0 and first_logits is not None:
                scores = self.scheme.scores(runner.card, first_logits)
            else:
                scores = self._mean_over_views(runner, [image.views[number] for image in prepared])
            scores_by_model.append(scores[:, self._columns[number]])
        return self.scheme.logits_of(np.mean(scores_by_model, 0))

    def _mean_over_views(self, runner: Runner, views: Sequence[list[np.ndarray]]) -> np.ndarray:
        """Return each image's mean scores, given each image's stacks of views."""
        stacks = list(itertools.chain.from_iterable(views))
        if self.protocol != DENSE:  # dense views differ in shape, and the others can share a pass
            stacks = [np.concatenate(stacks)]
        logits = np.concatenate([runner.logits(stack) for stack in stacks])
        scores = self.scheme.scores(runner.card, logits)
        return scores.reshape(len(views), -1, scores.shape[1]).mean(1)

    def _joint_card(self, cards: Sequence[Card]) -> Card:
        """Return the card of the mean scores, which are calibrated already."""
        thresholds = None
        if cards[0].thresholds:
            by_model = [
                np.take(card.thresholds or (), columns)
                for card, columns in zip(cards, self._columns, strict=True)
            ]
            thresholds = tuple(np.mean(by_model, 0))
        mirror = self.protocol != CENTER or any(card.preprocessing.mirror for card in cards)
        preprocessing = cards[0].preprocessing.changed(mirror=mirror)
        return cards[0].changed(temperature=1, thresholds=thresholds, preprocessing=preprocessing)


def centres(prepared: Sequence[PreparedImage]) -> np.ndarray:
    """Return the pixels of the images' centre views."""
    return np.stack([image.centre for image in prepared])


# The test protocols


def protocol_views(
    image: Image.Image, preprocessing: Preprocessing, protocol: str
) -> list[np.ndarray]:
    """Return what `protocol` shows a network of an image, as stacks of pixels of one shape each."""
    if protocol == CENTER:
        return [np.array([fit(image, preprocessing)])]
    wholes = [scaled(image, preprocessing, side) for side in _short_sides(preprocessing, protocol)]
    if not preprocessing.mirror:  # a model with mirrored testing mirrors each view itself
        wholes += [whole.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for whole in wholes]
    if protocol == DENSE:
        return [np.array([whole]) for whole in wholes]
    return [np.array(_five_crops(whole, preprocessing.size)) for whole in wholes]


def _short_sides(preprocessing: Preprocessing, protocol: str) -> list[int]:
    if protocol == CENTER:
        return [preprocessing.short_side]
    sides = DENSE_SIDES if protocol == DENSE else TEN_CROP_SIDES
    return [round(side * preprocessing.size / 224) for side in sides]


def _five_crops(image: Image.Image, size: int) -> list[Image.Image]:
    """Return the centre and the four corners."""
    crops = [centre(image, size, size)]
    for left in (0, image.width - size):
        for top in (0, image.height - size):
            crops.append(image.crop((left, top, left + size, top + size)))
    return crops


def _refuse_fixed_sizes(runners: Sequence[Runner]) -> None:
    if any(runner.card.preprocessing.per_pixel_mean for runner in runners):
        raise ResnetkitError(
            "This model subtracts a mean image of one size, so it cannot be tested densely. "
            "Give --protocol center."
        )
    if any(isinstance(runner, ExportRunner) for runner in runners):
        raise ResnetkitError(
            "An export takes images of one size. To test densely, give the model that it came from."
        )
