"""The one evaluation loop, `run_over`, and a task's part in scoring, its `Evaluator`.

Validation, the final score, `eval` and feature extraction all go through that loop.
"""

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
from resnetkit.tasks.outputs import Table
from resnetkit.tasks.predictor import Batch, ImageLoader, Predictor

VALIDATING = "validating"  # stages of the progress
SUMMARISING = "summarising features"
CROSS_FITTING_FOLDS = 10  # for a score on images that also chose some of the model's settings
P = TypeVar("P")  # an image, prepared for the network
R = TypeVar("R")  # one image's result


@dataclass(frozen=True)
class Codec(Generic[R]):
    """How per-image results travel between processes."""

    encode: Callable[[list[R]], bytes]
    decode: Callable[[bytes], Sequence[R]]


def as_json(kind: Any) -> Codec[Any]:
    """Return the codec for results of the type `kind`."""

    def encode(results: list[Any]) -> bytes:
        return to_json(results).encode()

    def decode(content: bytes) -> list[Any]:
        return from_json(content, list[kind])

    return Codec(encode, decode)


def _encode_rows(rows: list[np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.array(rows), allow_pickle=False)
    return buffer.getvalue()


def _decode_rows(content: bytes) -> Sequence[np.ndarray]:
    return np.load(io.BytesIO(content), allow_pickle=False)


AS_ARRAY = Codec(_encode_rows, _decode_rows)  # for results that are arrays of one shape


@dataclass(frozen=True)
class PerImage(Generic[R]):
    """A small result for each image of a split, from which any of its figures can be computed."""

    split: Split  # without its unreadable images
    results: Sequence[R]  # one for each image of `split`
    unreadable: dict[str, str]  # why, by the image's name

    def where(self, keep: np.ndarray) -> "PerImage[R]":
        """Return the images under the mask `keep`, with their results."""
        results = [self.results[index] for index in np.flatnonzero(keep).tolist()]
        return replace(self, split=self.split.where(keep), results=results)


def run_over(
    split: Split,
    loader: ImageLoader[P],
    process: Callable[[Batch[P]], Sequence[R]],
    codec: Codec[R],
    group: ProcessGroup,
    reporter: Reporter,
    stage: str,
) -> PerImage[R]:
    """Apply `process`, which gives a result for each image of a batch, to every image once.

    Processes take whole batches in turn. So their number changes no result, and nothing is padded
    or counted twice.
    """
    batches = chunks(len(split), loader.batch_size)[group.rank :: group.size]
    results: dict[int, R] = {}
    unreadable: dict[str, str] = {}
    reporter.advance(stage, 0, len(split))
    for indices, batch in zip(batches, loader.load(split, batches), strict=True):
        if batch.indices:
            results.update(zip(batch.indices, process(batch), strict=True))
        unreadable |= {split.names[index]: reason for index, reason in batch.failures.items()}
        done = len(split) if indices is batches[-1] else indices.stop
        reporter.advance(stage, done, len(split))
    if group.size > 1:
        results = _from_all_processes(results, codec, group)
    unreadable = group.merged(unreadable)
    if not results:
        name, reason = unreadable.popitem()
        raise ResnetkitError(f"None of the images can be read. For one, {name}: {reason}.")
    is_readable = np.isin(np.arange(len(split)), list(results))
    in_order = [results[index] for index in sorted(results)]
    return PerImage(split.where(is_readable), in_order, unreadable)


def _from_all_processes(
    results: dict[int, R], codec: Codec[R], group: ProcessGroup
) -> dict[int, R]:
    """Exchange this process's `results`, which are by the image's position, for everyone's."""
    indices_by_process = group.gather(to_json(list(results)).encode())
    results_by_process = group.gather(codec.encode(list(results.values())))
    merged: dict[int, R] = {}
    for indices, encoded in zip(indices_by_process, results_by_process, strict=True):
        merged.update(zip(from_json(indices, list[int]), codec.decode(encoded), strict=True))
    return merged


class Evaluator(abc.ABC, Generic[P, R]):
    """A task's part in scoring: a small result for each image, and the figures of them all.

    A task writes `process` and `evaluate`. Callers use `run` and then `summarise`.
    """

    codec: Codec[R]

    def __init__(self, predictor: Predictor[P, Any]) -> None:
        self.predictor = predictor
        self.missing_classes: tuple[str, ...] = ()

    def also_score(self, classes: Sequence[str]) -> None:
        """Also score those of `classes` that the model lacks. They come after its own."""
        self.missing_classes = class_names.missing(classes, self.predictor.card.classes)

    @property
    def card(self) -> Card:
        """The predictor's card, with the classes that it lacks."""
        card = self.predictor.card
        if not self.missing_classes:
            return card
        never_reached = (1.0,) * len(self.missing_classes)
        thresholds = card.thresholds + never_reached if card.thresholds else card.thresholds
        return card.changed(classes=card.classes + self.missing_classes, thresholds=thresholds)

    @abc.abstractmethod
    def process(self, split: Split, batch: Batch[P]) -> Sequence[R]:
        """Run a batch of the images of `split`, and return a result for each."""

    @abc.abstractmethod
    def evaluate(self, name: str, per_image: PerImage[R]) -> Evaluation:
        """Return the figures of the split called `name`."""

    def without(
        self, name: str, per_image: PerImage[R], images: Collection[str]
    ) -> Evaluation | None:
        """Return the figures of all but these images, or None if the others have no labels."""
        others = per_image.where(~per_image.split.among(images))
        has_labels = len(others.split) and others.split.counts(len(self.card.classes)).any()
        return self.evaluate(name, others) if has_labels else None

    def image_scores(self, per_image: PerImage[R]) -> np.ndarray | None:
        """Return each image's score, if the task's is their mean. It makes comparing quicker."""
        return None

    def findings(self, per_image: PerImage[R]) -> Findings:
        """Return what a report shows beyond the figures. It may be slow."""
        return Findings(coverage=[], mistakes=[])

    def table(self, name: str, per_image: PerImage[R]) -> Table | None:
        """Return the rows of predictions.csv, if the task has any for the split called `name`."""
        return None

    def run(self, name: str, split: Split, group: ProcessGroup, reporter: Reporter) -> PerImage[R]:
        """Return the result of every readable image of the split called `name`."""
        return run_over(
            split,
            self.predictor,
            lambda batch: self.process(split, batch),
            self.codec,
            group,
            reporter,
            f"scoring {name}",
        )

    def summarise(self, name: str, per_image: PerImage[R]) -> Evaluation:
        """Return the figures, with the task, the number of groups and the unreadable images."""
        evaluation = self.evaluate(name, per_image)
        task, problems = self.predictor.card.task, as_problems(per_image.unreadable)
        return replace(evaluation, task=task, groups=per_image.split.group_count, problems=problems)
