"""Running classifiers, alone or as an ensemble, under each of the paper's test protocols. This imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.data.transforms.preprocess import fit, fits_already
from resnetkit.results import Prediction
from resnetkit.tasks.classification import views
from resnetkit.tasks.classification.scheme import BatchOutputs, LabelScheme
from resnetkit.tasks.classification.views import DENSE, PROTOCOLS
from resnetkit.tasks.predictor import CENTER, Batch, IndexedImages, Member, Predictor, class_columns

if TYPE_CHECKING:
    from resnetkit.tasks.classification.engine import Engine

# Pixels in a batch. A CPU is fastest when the maps stay in its cache.
CPU_PIXELS, ACCELERATOR_PIXELS = 8 * 224 * 224, 64 * 224 * 224
# The ends of an export's graph.
INPUT, SCORES, LOGITS, EMBEDDINGS, DISTANCES = (
    "images",
    "scores",
    "logits",
    "embeddings",
    "distances",
)


class ExportedClassifier:
    """Gives logits as an `Engine` does, from an export."""

    def __init__(self, export: Export) -> None:
        self.export, self.card = export, export.card
        size, shapes = (
            self.card.preprocessing.size,
            {name: shape[1:] for name, shape in export.shapes.items()},
        )
        if (shapes.get(INPUT), shapes.get(LOGITS)) != ([size, size, 3], [len(self.card.classes)]):
            raise export.misfit()
        self.embedding_size: int | None = shapes[EMBEDDINGS][0] if shapes.get(EMBEDDINGS) else None
        if self.card.unfamiliar_above is not None and shapes.get(DISTANCES) != []:
            raise export.misfit()

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype != np.uint8:  # a student's mixed images
            pixels = pixels.round().clip(0, 255).astype(np.uint8)
        return self.export.run(pixels, [LOGITS])[0]

    def outputs(self, pixels: np.ndarray) -> BatchOutputs:
        names = [name for name in (LOGITS, EMBEDDINGS, DISTANCES) if name in self.export.shapes]
        found = dict(zip(names, self.export.run(pixels, names), strict=True))
        return BatchOutputs(found[LOGITS], found.get(EMBEDDINGS), found.get(DISTANCES))


Runner: TypeAlias = "Engine | ExportedClassifier"


def runner(member: Member) -> Runner:
    if isinstance(member, Export):
        return ExportedClassifier(member)
    from resnetkit.tasks.classification.engine import Engine

    return Engine(member.model, member.runtime)


@dataclass(frozen=True)
class Prepared:
    centre: np.ndarray  # uint8 (size, size, 3), as the first model sees the image
    views: Sequence[
        list[np.ndarray]
    ] = ()  # for each member, stacks of uint8 (n, H, W, 3); none if `centre` is all


@dataclass(frozen=True)
class Classified:
    scores: np.ndarray  # (classes,)
    embedding: (
        np.ndarray | None
    )  # this and the next are the first model's, for its view of the centre
    unfamiliar: bool | None


def centres(prepared: Sequence[Prepared]) -> np.ndarray:
    return np.stack([one.centre for one in prepared])


class Classifier(Predictor[Prepared, Classified]):
    """Averages the scores of every member over its views of an image. Most often there is one of each."""

    def __init__(
        self, scheme: LabelScheme, members: Sequence[Member], protocol: str = CENTER
    ) -> None:
        super().__init__(members)
        self.scheme, self.protocol = (
            scheme,
            choose("protocol", protocol.lower().replace("centre", CENTER), PROTOCOLS),
        )
        cards = [member.card for member in members]
        self.columns = [class_columns(cards[0], card) for card in cards]
        if self.protocol == DENSE:
            _refuse_fixed_sizes(members)
        self.runners = list(map(runner, members))
        self.single = len(members) == 1 and self.protocol == CENTER
        self.card = cards[0] if self.single else self._joint_card(cards)
        self.short_side = max(
            max(views.short_sides(card.preprocessing, self.protocol)) for card in cards
        )
        pixels = ACCELERATOR_PIXELS if members[0].accelerated else CPU_PIXELS
        pixels *= self.engine.backend.batch_multiple if self.engine else 1
        batch_size = max(1, pixels // self.card.preprocessing.size**2)
        self.batch_size = batch_size if self.protocol == CENTER else max(2, batch_size // 8)

    @property
    def engine(self) -> "Engine | None":
        """The first model's inner layers. An export does not show its own."""
        return None if isinstance(first := self.runners[0], ExportedClassifier) else first

    def prepare(self, images: IndexedImages, index: int) -> Prepared:
        image, preprocessings = (
            images.image(index, self.short_side),
            [one.card.preprocessing for one in self.runners],
        )
        others = (
            [] if self.single else [views.of(image, own, self.protocol) for own in preprocessings]
        )
        return Prepared(fit(image, preprocessings[0]), others)

    def load(
        self, images: IndexedImages, batches: Sequence[Sequence[int]]
    ) -> Iterator[Batch[Prepared]]:
        if self.single and fits_already(pixels := images.pixels, self.card.preprocessing):
            assert pixels is not None
            return (
                Batch(list(indices), [Prepared(pixels[at]) for at in indices], {})
                for indices in batches
            )
        return super().load(images, batches)

    def logits(self, prepared: Sequence[Prepared]) -> np.ndarray:
        """(N, classes), for `self.card` to turn into scores. Every member and view counts the same."""
        if self.single:
            return self.runners[0].logits(centres(prepared))
        return self._joint_logits(prepared, [])

    def run(self, prepared: Sequence[Prepared]) -> list[Classified]:
        first, limit = self.runners[0].outputs(centres(prepared)), self.card.unfamiliar_above
        logits = first.logits
        if not self.single:
            known = (
                [self.scheme.scores(self.runners[0].card, logits)]
                if self.protocol == CENTER
                else []
            )
            logits = self._joint_logits(prepared, known)
        return [
            Classified(
                scores,
                None if first.embeddings is None else first.embeddings[at],
                None
                if first.distances is None or limit is None
                else bool(first.distances[at] > limit),
            )
            for at, scores in enumerate(self.scheme.scores(self.card, logits))
        ]

    def answer(
        self, path: str | None, output: Classified, top: int, min_score: float | None
    ) -> Prediction:
        answer = self.scheme.answer(self.card, path, output.scores, top, min_score or 0)
        return replace(answer, unfamiliar=output.unfamiliar)

    def _joint_logits(self, prepared: Sequence[Prepared], known: list[np.ndarray]) -> np.ndarray:
        """`known` has the scores of the first members, if they have been run already."""
        by_member = list(
            zip(self.runners, zip(*(one.views for one in prepared), strict=True), strict=True)
        )
        scores = [
            *known,
            *(self._mean_scores(member, own) for member, own in by_member[len(known) :]),
        ]
        return self.scheme.logits_of(
            np.mean([own[:, at] for own, at in zip(scores, self.columns, strict=True)], 0)
        )

    def _mean_scores(self, member: Runner, images: Sequence[list[np.ndarray]]) -> np.ndarray:
        stacks = [stack for image in images for stack in image]
        passes = (
            stacks if self.protocol == DENSE else [np.concatenate(stacks)]
        )  # dense views differ in shape
        scores = self.scheme.scores(
            member.card, np.concatenate([member.logits(stack) for stack in passes])
        )
        return scores.reshape(len(images), -1, scores.shape[1]).mean(1)

    def _joint_card(self, cards: Sequence[Card]) -> Card:
        """Each member's scores are calibrated before they are averaged, so the average needs no temperature."""
        thresholds = cards[0].thresholds and tuple(
            np.mean(
                [
                    np.take(card.thresholds or (), at)
                    for card, at in zip(cards, self.columns, strict=True)
                ],
                0,
            )
        )
        mirror = self.protocol != CENTER or any(card.preprocessing.mirror for card in cards)
        preprocessing = cards[0].preprocessing.changed(mirror=mirror)
        return cards[0].changed(temperature=1, thresholds=thresholds, preprocessing=preprocessing)


def _refuse_fixed_sizes(members: Sequence[Member]) -> None:
    if any(member.card.preprocessing.per_pixel_mean for member in members):
        raise ResnetkitError(
            "This model subtracts a mean image of one size, so it cannot be tested densely. Give --protocol center."
        )
    if any(isinstance(member, Export) for member in members):
        raise ResnetkitError(
            "An export takes images of one size. To test densely, give the model that it came from."
        )
