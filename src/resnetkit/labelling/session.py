"""What the page is shown: the decisions, the features and the ordering, put together.

The page knows photos and classes by name, and the ordering by position. This module translates.
The dataclasses that it returns go to the page as JSON.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from resnetkit.config.card import Card, Windowing
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem, as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import depths
from resnetkit.data.sources.files import Files
from resnetkit.labelling import earlier_run
from resnetkit.labelling.decisions import Decisions, Mark, locked_folder
from resnetkit.labelling.earlier_run import EarlierRun
from resnetkit.labelling.features import Extraction, FrozenNetwork
from resnetkit.labelling.ordering import (
    GRID_SIZE,
    LARGE_GRID_SIZE,
    AccuracyEstimate,
    GridKind,
    Ordering,
    PhotoFlags,
)
from resnetkit.labelling.photos import Photos
from resnetkit.labelling.suggestions import NO_LABEL
from resnetkit.labelling.table import LabelsCsv
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.workflows.models import load_classifier_for_features

ViewName = Literal["next", "bulk", "check", "labelled", "skipped"]
SUGGESTIONS_SHOWN = {"teach": 2, "bulk": 1}  # for each photo, by the kind of grid
MAX_UNREADABLE_NAMED = 100


@dataclass(frozen=True)
class ClassCount:
    name: str
    photos: int


@dataclass(frozen=True)
class LabellingSummary:
    table: str
    train_on: str  # the arguments of `train`
    photos: int  # this and the other counts leave out the unreadable files
    ready: int  # with features
    unreadable: int
    unreadable_files: list[Problem]
    failure: str | None  # why the other features will not come
    labelled: int
    skipped: int
    label_errors: int  # still to review
    classes: list[ClassCount]
    suggests: bool
    estimate: AccuracyEstimate | None
    needed_for_estimate: str


@dataclass(frozen=True)
class PhotoCard:
    name: str
    mark: Mark
    label: str | None  # in the table, or else in the run's data
    suggestions: list[str]


@dataclass(frozen=True)
class PhotoGrid:
    kind: GridKind
    cards: list[PhotoCard]
    # All the photos of a view that has pages. The tab keeps this order while labels are corrected.
    listed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Snapshot:
    """The decisions at one moment, as arrays over the photos."""

    revision: int  # of the decisions
    classes: list[str]
    labels: np.ndarray  # for each photo, its class's position or NO_LABEL
    model_columns: list[int]  # likewise, for each of the model's own classes
    flags: PhotoFlags
    label_errors: list[str]  # the photos still to review
    unreadable_files: list[Problem]


@contextlib.contextmanager
def open_session(
    folder: Path, out: Path, model: PathLike, runtime: Runtime, reporter: Reporter
) -> Iterator["LabellingSession"]:
    """Yield a session. Until the block ends, the table is locked and features are computed."""
    photos = Photos(folder, reporter)
    table = LabelsCsv(out, photos.root)
    table.read(reporter)  # to refuse an unusable one before the weights are downloaded
    loaded = load_classifier_for_features(model, reporter)
    photos.windowing = _windowing(photos, loaded.card, runtime.threads, reporter)
    loaded = replace(loaded, card=loaded.card.with_windowing(photos.windowing))
    network = FrozenNetwork(loaded, runtime)
    run = earlier_run.read(model, network.classes, photos, table.path, reporter)
    with locked_folder(table.path) as state_folder:
        decisions = Decisions(table, state_folder, run.labels, network.classes, reporter)
        trained_on = continuing.learnt_by(model, loaded.card)
        extraction = Extraction(photos, network, state_folder, trained_on)
        with extraction.in_background(set(decisions.rows), reporter):
            yield LabellingSession(decisions, extraction, run)


def _windowing(photos: Photos, card: Card, workers: int, reporter: Reporter) -> Windowing:
    """Return how the photos become 8 bits, for the page and for the network alike."""
    if continuing.keeps_its_windowing(card):
        return card.windowing
    return depths.for_images(Files(photos.root), photos.names, workers, reporter)


class LabellingSession:
    """Any thread may call it, and must hold `lock` to use `decisions`.

    The head is fitted to a snapshot, outside `lock`, so a decision never waits for a refit.
    """

    def __init__(self, decisions: Decisions, extraction: Extraction, run: EarlierRun) -> None:
        self.decisions = decisions
        self.photos = extraction.photos
        self.lock = threading.RLock()
        self._extraction = extraction
        self._run = run
        self._snapshot: _Snapshot | None = None
        self._fitting_lock = threading.Lock()  # never taken while `lock` is held
        self._ordering: Ordering | None = None
        self._fitted_snapshot: _Snapshot | None = None

    def refit(self) -> tuple[_Snapshot, Ordering]:
        """Return the present decisions and their ordering, fitted again if anything has changed."""
        with self._fitting_lock:
            snapshot = self._current_snapshot()
            vectors = self._extraction.embedding.vectors
            if (
                self._ordering is None
                or self._ordering.vectors is not vectors
                or self._fitted_snapshot is not snapshot
            ):
                self._ordering = Ordering(
                    vectors,
                    snapshot.labels,
                    len(snapshot.classes),
                    snapshot.model_columns,
                    snapshot.flags,
                )
                self._fitted_snapshot = snapshot
            return snapshot, self._ordering

    def summary(self) -> LabellingSummary:
        """Count the photos of each kind. The estimate is that of the latest `refit`."""
        ordering = self._ordering
        if ordering is None:
            _, ordering = self.refit()
        snapshot = self._current_snapshot()
        readable = ~snapshot.flags.unreadable
        counts = Counter(snapshot.labels.tolist())
        classes = [ClassCount(name, counts[column]) for column, name in enumerate(snapshot.classes)]
        estimate = ordering.estimate()
        table = str(self.decisions.table.path)
        return LabellingSummary(
            table=table,
            train_on=self._run.train_arguments(table),
            photos=int(readable.sum()),
            ready=int((self._extraction.embedding.vectors.ready & readable).sum()),
            unreadable=len(snapshot.unreadable_files),
            unreadable_files=snapshot.unreadable_files[:MAX_UNREADABLE_NAMED],
            failure=self._extraction.failure,
            labelled=len(self.photos) - counts[NO_LABEL],
            skipped=int(snapshot.flags.skipped.sum()),
            label_errors=len(snapshot.label_errors),
            classes=classes,
            suggests=ordering.head.suggests,
            estimate=estimate,
            needed_for_estimate="" if estimate else ordering.needed_for_estimate(),
        )

    def cards(self, names: Iterable[str]) -> list[PhotoCard]:
        """Return these photos as they are now, with no suggestions."""
        with self.lock:
            self.decisions.refresh()
            return [self._card(name, []) for name in names]

    def grid(self, view: ViewName, only: str | None = None) -> PhotoGrid:
        """Choose a view's photos. `only` limits the views "bulk" and "labelled" to one class."""
        snapshot, ordering = self.refit()
        only_class = snapshot.classes.index(only) if only in snapshot.classes else None
        if view == "labelled":
            is_shown = ordering.labelled if only_class is None else snapshot.labels == only_class
            return self._paged_grid("labelled", ordering.worst_fitting(np.flatnonzero(is_shown)))
        if view == "skipped":
            return self._paged_grid("skipped", np.flatnonzero(snapshot.flags.skipped))
        if view == "next" and snapshot.label_errors:
            return self._review_grid(snapshot.label_errors[:GRID_SIZE])

        kind: GridKind
        if view == "bulk":
            kind, photos = "bulk", ordering.bulk(only_class)
        elif view == "check":
            kind, photos = "check", ordering.spot_checks()
        else:
            kind, photos = ordering.next_grid()
        best_classes = ordering.head.scores(photos).topk(SUGGESTIONS_SHOWN.get(kind, 0)).indices
        cards = []
        for photo, columns in zip(photos, best_classes.tolist(), strict=True):
            suggestions = [snapshot.classes[column] for column in columns]
            cards.append(self._card(self.photos.names[photo], suggestions))
        return PhotoGrid(kind, cards)

    def _paged_grid(self, kind: GridKind, photos: np.ndarray) -> PhotoGrid:
        names = [self.photos.names[photo] for photo in photos]
        return PhotoGrid(kind, self.cards(names[:LARGE_GRID_SIZE]), listed=names)

    def _review_grid(self, names: list[str]) -> PhotoGrid:
        """Return likely label errors, each with the run's prediction unless that was removed."""
        cards = []
        with self.lock:
            for name in names:
                predicted = self.decisions.current_name(self._run.label_errors[name].predicted)
                cards.append(self._card(name, [predicted] if predicted else []))
        return PhotoGrid("review", cards)

    def _card(self, name: str, suggestions: list[str]) -> PhotoCard:
        with self.lock:
            label = self.decisions.labels.get(name)
            return PhotoCard(name, self.decisions.mark(name), label, suggestions)

    def _current_snapshot(self) -> _Snapshot:
        """Return the latest snapshot, or a new one if a decision or an unreadable file is new."""
        with self.lock:
            self.decisions.refresh()
            unreadable = self.photos.unreadable.copy()
            if (
                self._snapshot is None
                or self._snapshot.revision != self.decisions.revision
                or len(self._snapshot.unreadable_files) != len(unreadable)
            ):
                self._snapshot = self._take_snapshot(unreadable)
            return self._snapshot

    def _take_snapshot(self, unreadable: dict[str, str]) -> _Snapshot:
        decisions = self.decisions
        names = self.photos.names
        columns: dict[str | None, int] = {None: NO_LABEL}
        for column, class_name in enumerate(decisions.classes):
            columns[class_name] = column
        is_unreadable = np.array([name in unreadable for name in names])
        labels = np.array([columns[label] for label in map(decisions.labels.get, names)], np.int64)
        labels[is_unreadable] = NO_LABEL
        statuses = np.array(list(map(decisions.statuses.get, names)), dtype=object)
        flags = PhotoFlags(
            skipped=(statuses == "skipped") & ~is_unreadable,
            checked=statuses == "checked",
            unreadable=is_unreadable,
        )
        model_classes = map(decisions.current_name, decisions.model_classes)
        return _Snapshot(
            revision=decisions.revision,
            classes=decisions.classes,
            labels=labels,
            model_columns=[columns[name] for name in model_classes],
            flags=flags,
            label_errors=self._errors_to_review(unreadable),
            unreadable_files=as_problems(unreadable),
        )

    def _errors_to_review(self, unreadable: dict[str, str]) -> list[str]:
        """Return the photos that still have a label that the run doubts, and no decision on it."""
        names = []
        for name, error in self._run.label_errors.items():
            doubted_labels = (error.label, self.decisions.current_name(error.label))
            is_unchanged = self.decisions.labels.get(name) in doubted_labels
            if is_unchanged and name not in self.decisions.statuses and name not in unreadable:
                names.append(name)
        return names
