"""The one evaluation loop. Validation, the final score, `eval` and feature extraction all go through `run_over`."""

import abc
import io
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import from_json, to_json
from resnetkit.core.problems import as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Split
from resnetkit.data.workers import chunks
from resnetkit.results import Evaluation, Findings
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks.predictor import Batch, ImageLoader, Predictor

SCORING, VALIDATING = (
    "scoring",
    "validating",
)  # stages of the progress; a split's name follows the first
SUMMARISING = "summarising features"  # a stage that reads a sample of the images, which does not grow with their number
CROSS_FITTING_FOLDS = 10
P = TypeVar("P")  # an image, prepared for the network
R = TypeVar("R")  # one image's result


@dataclass(frozen=True)
class Codec(Generic[R]):
    """How per-image results travel between processes."""

    encode: Callable[[list[R]], bytes]
    decode: Callable[[bytes], Sequence[R]]


def as_json(kind: Any) -> Codec[Any]:
    """For results of the type `kind`."""
    return Codec(
        lambda results: to_json(results).encode(), lambda content: from_json(content, list[kind])
    )


def _encode_rows(rows: list[np.ndarray]) -> bytes:
    np.save(buffer := io.BytesIO(), np.array(rows), allow_pickle=False)
    return buffer.getvalue()


# For results that are arrays of one shape.
AS_ARRAY: Codec[np.ndarray] = Codec(
    _encode_rows, lambda content: np.load(io.BytesIO(content), allow_pickle=False)
)


@dataclass(frozen=True)
class PerImage(Generic[R]):
    split: Split  # without its unreadable images
    results: Sequence[R]  # one for each image of `split`
    unreadable: dict[str, str]

    def where(self, keep: np.ndarray) -> "PerImage[R]":
        return replace(
            self,
            split=self.split.where(keep),
            results=[self.results[at] for at in np.flatnonzero(keep).tolist()],
        )


def run_over(
    split: Split,
    predictor: ImageLoader[P],
    process: Callable[[Batch[P]], Sequence[R]],
    codec: Codec[R],
    group: ProcessGroup,
    reporter: Reporter,
    stage: str,
) -> PerImage[R]:
    """Apply `process`, which gives a result for each image of a batch, to every image once.

    Processes take whole batches in turn, so their number changes no result, and nothing is padded or counted twice.
    """
    mine = chunks(len(split), predictor.batch_size)[group.rank :: group.size]
    results: dict[int, R] = {}
    unreadable: dict[str, str] = {}
    reporter.advance(stage, 0, len(split))
    for indices, batch in zip(mine, predictor.load(split, mine), strict=True):
        if batch.indices:
            results.update(zip(batch.indices, process(batch), strict=True))
        unreadable |= {split.names[index]: reason for index, reason in batch.failures.items()}
        reporter.advance(stage, len(split) if indices is mine[-1] else indices.stop, len(split))
    if group.size > 1:
        positions = group.gather(to_json(list(results)).encode())
        for own, content in zip(
            positions, group.gather(codec.encode(list(results.values()))), strict=True
        ):
            results.update(zip(from_json(own, list[int]), codec.decode(content), strict=True))
    unreadable = group.merged(unreadable)
    if not results:
        name, reason = unreadable.popitem()
        raise ResnetkitError(f"None of the images can be read. For one, {name}: {reason}.")
    readable = np.isin(np.arange(len(split)), list(results))
    return PerImage(
        split.where(readable), [results[index] for index in sorted(results)], unreadable
    )


class Evaluator(abc.ABC, Generic[P, R]):
    """A task's part in scoring: a small result for each image, and the figures that follow from all of them."""

    codec: Codec[R]

    def __init__(self, predictor: Predictor[P, Any]) -> None:
        self.predictor = predictor
        self.missing_classes: tuple[str, ...] = ()

    def also_score(self, classes: Sequence[str]) -> None:
        """Score those of `classes` that the model lacks too, after its own. It never answers them."""
        self.missing_classes = class_names.missing(classes, self.predictor.card.classes)

    @property
    def card(self) -> Card:
        """The predictor's card, with the classes that it lacks."""
        card = self.predictor.card
        if not self.missing_classes:
            return card
        thresholds = card.thresholds and (*card.thresholds, *[1.0] * len(self.missing_classes))
        return card.changed(classes=card.classes + self.missing_classes, thresholds=thresholds)

    @abc.abstractmethod
    def process(self, split: Split, batch: Batch[P]) -> Sequence[R]: ...

    @abc.abstractmethod
    def evaluate(self, name: str, per_image: PerImage[R]) -> Evaluation:
        """The figures of the split called `name`."""

    def without(
        self, name: str, per_image: PerImage[R], images: Collection[str]
    ) -> Evaluation | None:
        """Return the figures of all but these images, or None if the others hold nothing to score."""
        others = per_image.where(~per_image.split.among(images))
        has_labels = len(others.split) and others.split.counts(len(self.card.classes)).any()
        return self.evaluate(name, others) if has_labels else None

    def image_scores(self, per_image: PerImage[R]) -> np.ndarray | None:
        """Each image's own score, if the task's score is their mean. That makes comparing models quicker."""
        return None

    def findings(self, per_image: PerImage[R]) -> Findings:
        """What a report shows beyond the figures. It may be slow, and is asked for only when there is a report."""
        return Findings(coverage=[], mistakes=[])

    def run(self, name: str, split: Split, group: ProcessGroup, reporter: Reporter) -> PerImage[R]:
        return run_over(
            split,
            self.predictor,
            lambda batch: self.process(split, batch),
            self.codec,
            group,
            reporter,
            f"{SCORING} {name}",
        )

    def summarise(self, name: str, per_image: PerImage[R]) -> Evaluation:
        evaluation = self.evaluate(name, per_image)
        task, problems = self.predictor.card.task, as_problems(per_image.unreadable)
        return replace(evaluation, task=task, groups=per_image.split.group_count, problems=problems)
