"""What the page is shown: the decisions, the features and the ordering, put together by the photos' names."""

import shlex
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from resnetkit.core.problems import Problem, as_problems
from resnetkit.labelling.decisions import Decisions, Mark
from resnetkit.labelling.earlier_run import EarlierRun
from resnetkit.labelling.extraction import Extraction
from resnetkit.labelling.head import NO_LABEL
from resnetkit.labelling.ordering import GRID, LARGE_GRID, Estimate, Kind, Masks, Ordering

View = Literal["next", "bulk", "check", "labelled", "skipped"]
MOST_NAMED = 100  # unreadable files


@dataclass(frozen=True)
class ClassCount:
    name: str
    photos: int


@dataclass(frozen=True)
class Summary:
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
    estimate: Estimate | None
    needed_for_estimate: str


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
    # All the photos of a view that has pages. The tab keeps this order, so that corrections do not change it.
    listed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Snapshot:
    """The decisions at one revision, as arrays over the photos."""

    revision: tuple[int, int]  # that of the decisions, and the number of unreadable files
    classes: list[str]
    labels: np.ndarray
    masks: Masks
    model_columns: list[int]
    label_errors: list[str]
    unreadable_files: list[Problem]


class Session:
    """Any thread may call it, and must hold `lock` to use `decisions`. A decision never waits for a refit."""

    def __init__(self, decisions: Decisions, extraction: Extraction, run: EarlierRun) -> None:
        self.decisions, self.extraction, self.run, self.photos = (
            decisions,
            extraction,
            run,
            extraction.photos,
        )
        self.lock, self._fitting = threading.RLock(), threading.Lock()
        self._snapshot: _Snapshot | None = None
        self._ordering: Ordering | None = None
        self._fitted_at: object = None

    def summary(self, refit: bool = False) -> Summary:
        """Count the photos of each kind. Without `refit`, the estimate is that of the latest head."""
        if refit or self._ordering is None:
            now, ordering = self._refitted()
        else:
            now, ordering = self._current(), self._ordering
        readable = ~now.masks.unreadable
        counts, estimate = Counter(now.labels.tolist()), ordering.estimate()
        return Summary(
            table=str(self.decisions.table.path),
            train_on=shlex.join([*self.run.data, str(self.decisions.table.path)]),
            photos=int(readable.sum()),
            ready=int((self.extraction.embedding.vectors.ready & readable).sum()),
            unreadable=len(now.unreadable_files),
            unreadable_files=now.unreadable_files[:MOST_NAMED],
            failure=self.extraction.failure,
            labelled=len(self.photos) - counts[NO_LABEL],
            skipped=int(now.masks.skipped.sum()),
            label_errors=len(now.label_errors),
            classes=[ClassCount(name, counts[at]) for at, name in enumerate(now.classes)],
            suggests=ordering.head.suggests,
            estimate=estimate,
            needed_for_estimate="" if estimate else ordering.needed_for_estimate(),
        )

    def grid(self, view: View, only: str | None = None) -> Grid:
        """Choose a view's photos. `only` is a class, for the views that can be limited to one."""
        now, ordering = self._refitted()
        wanted = now.classes.index(only) if only in now.classes else None
        if view == "next" and now.label_errors:
            return self._review(now)
        if view in ("labelled", "skipped"):
            labelled = np.flatnonzero(
                now.labels != NO_LABEL if wanted is None else now.labels == wanted
            )
            listed = (
                ordering.worst_fitting(labelled)
                if view == "labelled"
                else np.flatnonzero(now.masks.skipped)
            )
            names = [self.photos.names[at] for at in listed]
            return Grid(view, self.cards(names[:LARGE_GRID]), names)
        kind: Kind = "bulk" if view == "bulk" else "check"
        if view == "next":
            kind, photos = ordering.next_grid()
        else:
            photos = ordering.bulk(wanted) if view == "bulk" else ordering.spot_checks()
        best = (
            ordering.head.scores(photos).topk({"teach": 2, "bulk": 1}.get(kind, 0)).indices.tolist()
        )
        cards = []
        for at, columns in zip(photos, best, strict=True):
            cards.append(
                self._card(self.photos.names[at], [now.classes[column] for column in columns])
            )
        return Grid(kind, cards)

    def cards(self, names: Iterable[str]) -> list[Card]:
        """These photos as they are now, with no suggestions."""
        self._current()
        return [self._card(name, []) for name in names]

    def _review(self, now: _Snapshot) -> Grid:
        with self.lock:
            shown = now.label_errors[:GRID]
            named = [
                self.decisions.current_name(self.run.label_errors[name].predicted) for name in shown
            ]
            cards = [
                self._card(name, [own] if own else [])
                for name, own in zip(shown, named, strict=True)
            ]
        return Grid("review", cards)

    def _card(self, name: str, suggestions: list[str]) -> Card:
        with self.lock:
            return Card(
                name, self.decisions.mark(name), self.decisions.labels.get(name), suggestions
            )

    def _refitted(self) -> tuple[_Snapshot, Ordering]:
        with self._fitting:
            now, vectors = self._current(), self.extraction.embedding.vectors
            if (
                self._ordering is None
                or now.revision != self._fitted_at
                or vectors is not self._ordering.head.vectors
            ):
                self._ordering = Ordering(
                    vectors, now.labels, len(now.classes), now.model_columns, now.masks
                )
                self._fitted_at = now.revision
            return now, self._ordering

    def _current(self) -> _Snapshot:
        with self.lock:
            self.decisions.refresh()
            unreadable = self.photos.unreadable.copy()
            revision = self.decisions.revision, len(unreadable)
            if self._snapshot is None or self._snapshot.revision != revision:
                self._snapshot = self._take_snapshot(revision, unreadable)
            return self._snapshot

    def _take_snapshot(self, revision: tuple[int, int], unreadable: dict[str, str]) -> _Snapshot:
        decisions, names = self.decisions, self.photos.names
        columns: dict[str | None, int] = {name: at for at, name in enumerate(decisions.classes)} | {
            None: NO_LABEL
        }
        labels = np.array(
            [columns[label] for label in map(decisions.labels.get, names)], dtype=np.int64
        )
        is_unreadable = np.array([name in unreadable for name in names])
        labels[is_unreadable] = NO_LABEL
        statuses = np.array(list(map(decisions.statuses.get, names)), dtype=object)
        masks = Masks(
            (statuses == "skipped") & ~is_unreadable, statuses == "checked", is_unreadable
        )
        errors = []
        for name, error in self.run.label_errors.items():
            unchanged = decisions.labels.get(name) in (
                error.label,
                decisions.current_name(error.label),
            )
            if unchanged and name not in decisions.statuses and name not in unreadable:
                errors.append(name)
        model_columns = [columns[decisions.current_name(name)] for name in decisions.model_classes]
        return _Snapshot(
            revision,
            decisions.classes,
            labels,
            masks,
            model_columns,
            errors,
            as_problems(unreadable),
        )
