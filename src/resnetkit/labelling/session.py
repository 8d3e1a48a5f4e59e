"""What the page is shown: the decisions, the features and the ordering, put together by the photos' names."""

import shlex
import threading
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from resnetkit.labelling.decisions import Decisions, Mark
from resnetkit.labelling.earlier_run import EarlierRun
from resnetkit.labelling.extraction import Extraction
from resnetkit.labelling.head import NO_LABEL
from resnetkit.labelling.ordering import GRID, LARGE_GRID, Estimate, Kind, Ordering

View = Literal["next", "bulk", "check", "labelled", "skipped"]


@dataclass(frozen=True)
class ClassCount:
    name: str
    photos: int


@dataclass(frozen=True)
class Summary:
    table: str
    train_on: str  # the arguments of `train`
    photos: int
    ready: int  # with features
    unreadable: int
    failure: str | None  # why the other features will not come
    labelled: int
    skipped: int
    label_errors: int  # still to review
    classes: list[ClassCount]
    estimate: Estimate | None


@dataclass(frozen=True)
class Card:
    name: str
    mark: Mark
    label: str | None  # in the table, or else in the run's data
    suggestions: list[str]


@dataclass(frozen=True)
class Grid:
    kind: Kind
    cards: list[Card]
    start: int = 0  # the rest is for the views that have pages
    earlier: int = 0
    more: bool = False


@dataclass(frozen=True)
class _Snapshot:
    """The decisions at one revision, as arrays over the photos."""

    revision: int
    classes: list[str]
    labels: np.ndarray
    skipped: np.ndarray
    model_columns: list[int]
    label_errors: list[str]


class Session:
    """Any thread may call it, and must hold `lock` to use `decisions`. A decision never waits for a refit."""

    def __init__(self, decisions: Decisions, extraction: Extraction, run: EarlierRun) -> None:
        self.decisions, self.extraction, self.run, self.photos = decisions, extraction, run, extraction.photos
        self.lock, self._fitting = threading.RLock(), threading.Lock()
        self._snapshot: _Snapshot | None = None
        self._estimate: Estimate | None = None
        self._ordering: Ordering | None = None
        self._fitted_at: object = None

    def summary(self, refit: bool = False) -> Summary:
        """Without `refit`, the estimate is the latest that has been made."""
        now = self._refitted()[0] if refit else self._current()
        counts = Counter(now.labels.tolist())
        return Summary(
            table=str(self.decisions.table.path),
            train_on=shlex.join([*self.run.data, str(self.decisions.table.path)]),
            photos=len(self.photos),
            ready=int(self.extraction.embedding.vectors.ready.sum()),
            unreadable=int(self.extraction.unreadable.sum()),
            failure=self.extraction.failure,
            labelled=len(self.photos) - counts[NO_LABEL],
            skipped=int(now.skipped.sum()),
            label_errors=len(now.label_errors),
            classes=[ClassCount(name, counts[at]) for at, name in enumerate(now.classes)],
            estimate=self._estimate,
        )

    def grid(self, view: View, only: str | None = None, start: int = 0) -> Grid:
        """`only` is a class, for the views that can be limited to one."""
        now, ordering = self._refitted()
        wanted = now.classes.index(only) if only in now.classes else None
        if view == "next" and now.label_errors:
            return self._review(now)
        if view in ("labelled", "skipped"):
            labelled = np.flatnonzero(now.labels != NO_LABEL if wanted is None else now.labels == wanted)
            listed = ordering.worst_fitting(labelled) if view == "labelled" else np.flatnonzero(now.skipped)
            start = start if start < len(listed) else max(0, len(listed) - LARGE_GRID)
            cards = [self._card(self.photos.names[at], []) for at in listed[start : start + LARGE_GRID]]
            return Grid(view, cards, start, max(0, start - LARGE_GRID), start + LARGE_GRID < len(listed))
        kind: Kind = "bulk" if view == "bulk" else "check"
        if view == "next":
            kind, photos = ordering.next_grid()
        else:
            photos = ordering.bulk(wanted) if view == "bulk" else ordering.spot_checks()
        best = ordering.head.scores(photos).topk({"teach": 2, "bulk": 1}.get(kind, 0)).indices.tolist()
        named = ([now.classes[column] for column in own] for own in best)
        return Grid(kind, [self._card(self.photos.names[at], own) for at, own in zip(photos, named, strict=True)])

    def _review(self, now: _Snapshot) -> Grid:
        with self.lock:
            shown = now.label_errors[:GRID]
            named = [self.decisions.current_name(self.run.label_errors[name].predicted) for name in shown]
            cards = [self._card(name, [own] if own else []) for name, own in zip(shown, named, strict=True)]
        return Grid("review", cards)

    def _card(self, name: str, suggestions: list[str]) -> Card:
        with self.lock:
            return Card(name, self.decisions.mark(name), self.decisions.labels.get(name), suggestions)

    def _refitted(self) -> tuple[_Snapshot, Ordering]:
        with self._fitting:
            now, vectors = self._current(), self.extraction.embedding.vectors
            left_out = now.skipped | self.extraction.unreadable
            state = now.revision, left_out.sum()
            if self._ordering is None or state != self._fitted_at or vectors is not self._ordering.head.vectors:
                self._ordering = Ordering(vectors, now.labels, len(now.classes), now.model_columns, left_out)
                self._fitted_at, self._estimate = state, self._ordering.estimate()
            return now, self._ordering

    def _current(self) -> _Snapshot:
        with self.lock:
            self.decisions.refresh()
            if self._snapshot is None or self._snapshot.revision != self.decisions.revision:
                self._snapshot = self._take_snapshot()
            return self._snapshot

    def _take_snapshot(self) -> _Snapshot:
        decisions, names, statuses = self.decisions, self.photos.names, self.decisions.extras.statuses
        columns: dict[str | None, int] = {name: at for at, name in enumerate(decisions.classes)} | {None: NO_LABEL}
        labels = np.array([columns[label] for label in map(decisions.labels.get, names)], dtype=np.int64)
        skipped = np.array([status == "skipped" for status in map(statuses.get, names)])
        errors = [
            name
            for name, error in self.run.label_errors.items()
            if name not in statuses and decisions.labels.get(name) in (error.label, decisions.current_name(error.label))
        ]
        model_columns = [columns[decisions.current_name(name)] for name in decisions.model_classes]
        return _Snapshot(decisions.revision, decisions.classes, labels, skipped, model_columns, errors)
