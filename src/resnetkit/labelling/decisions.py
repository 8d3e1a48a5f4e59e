"""What the user has decided. Nothing changes in memory until it is on disk."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import Versioned, read_json, write_json, writing
from resnetkit.core.progress import Reporter
from resnetkit.labelling.table import Table, class_name

FORMAT = 1
MAX_CLASSES = 500

Status = Literal["skipped", "reviewed"]  # a likely label error is reviewed once it is corrected or confirmed


class Conflict(ResnetkitError):
    """The page that asks for a change has not seen an earlier one."""


@dataclass(frozen=True)
class Mark:
    """All that is stored about one photo."""

    label: str | None = None  # in the table
    status: Status | None = None


@dataclass(frozen=True)
class Change:
    """Swapping `was` and `now` undoes it."""

    name: str
    was: Mark
    now: Mark


@dataclass(frozen=True)
class Extras:
    """What has no place in the table."""

    classes: list[str] = field(default_factory=list)  # in the order of their keys, with those that have no photos
    renamed: dict[str, str | None] = field(default_factory=dict)  # of the model's classes; None if it was removed
    statuses: dict[str, Status] = field(default_factory=dict)
    format: int = FORMAT


@contextlib.contextmanager
def locked_folder(table: Path) -> Iterator[Path]:
    """The folder beside the table for all else that is stored. It is hidden, so no reader takes it for data."""
    folder = table.with_name(f".{table.name}.resnetkit")
    lock = FileLock(folder / "lock", blocking=False)
    with writing(table):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ResnetkitError(f"Another `resnet label` is writing {table}. Use its page, or stop it.") from None
    try:
        yield folder
    finally:
        lock.release()


class Decisions:
    """`given` are the labels that photos have in a run's data. They stand wherever the table has none."""

    def __init__(
        self, table: Table, folder: Path, given: Mapping[str, str], model_classes: Sequence[str], reporter: Reporter
    ) -> None:
        self.table, self.given, self.model_classes, self.reporter = table, given, model_classes, reporter
        self.revision, self._extras_file, self.extras = 0, folder / "decisions.json", Extras()
        if self._extras_file.exists():
            read_json(self._extras_file, Versioned).require(FORMAT, "labelling", self._extras_file)
            self.extras = read_json(self._extras_file, Extras)
        self._adopt(table.read(reporter))

    @property
    def classes(self) -> list[str]:
        return self.extras.classes

    def mark(self, name: str) -> Mark:
        return Mark(self.rows.get(name) or None, self.extras.statuses.get(name))

    def current_name(self, model_class: str) -> str | None:
        return self.extras.renamed.get(model_class, model_class)

    def refresh(self) -> None:
        """Take up what another program, such as a spreadsheet, has saved to the table."""
        if self.table.changed:
            self._adopt(self.table.read(self.reporter))

    def apply(self, changes: Sequence[Change]) -> None:
        """All of them, or none. One that has been made already is no conflict, so a page may send it again."""
        self.refresh()
        rows, statuses = dict(self.rows), dict(self.extras.statuses)
        for change in changes:
            if self.mark(change.name) not in (change.was, change.now):
                raise Conflict(f"{change.name} was changed elsewhere, so this was not saved.")
            if change.now.label is not None and change.now.label not in self.classes:
                raise Conflict(f"There is no class '{change.now.label}' any more, so this was not saved.")
            rows.pop(change.name, None)  # so that the latest decisions are the last rows
            statuses.pop(change.name, None)
            if change.now.label:
                rows[change.name] = change.now.label
            if change.now.status:
                statuses[change.name] = change.now.status
        self._save(rows, replace(self.extras, statuses=statuses))

    def add_class(self, text: str) -> str:
        self.refresh()
        if len(self.classes) >= MAX_CLASSES:
            raise ResnetkitError(f"The limit is {MAX_CLASSES} classes.")
        name = class_name(text, self.classes)
        renamed = {own: new for own, new in self.extras.renamed.items() if new or own != name}  # it may be coming back
        self._save(self.rows, replace(self.extras, classes=[*self.classes, name], renamed=renamed))
        return name

    def rename_class(self, old: str, text: str) -> str:
        """A photo that has the class only in the run's data gets a row, since that data is never changed."""
        new = class_name(text, self._classes_but(old))
        rows = self.rows | {name: new for name, label in self.labels.items() if label == old}
        classes = [new if name == old else name for name in self.classes]
        self._save(rows, replace(self.extras, classes=classes, renamed=self._renamed(old, new)))
        return new

    def remove_class(self, old: str) -> None:
        classes = self._classes_but(old)
        if self.counts[old]:
            raise Conflict(f"Some photos have the class '{old}'. Give them another one first.")
        self._save(self.rows, replace(self.extras, classes=classes, renamed=self._renamed(old, None)))

    def _classes_but(self, old: str) -> list[str]:
        self.refresh()
        if old not in self.classes:
            raise Conflict(f"There is no class '{old}' any more.")
        return [name for name in self.classes if name != old]

    def _renamed(self, old: str, new: str | None) -> dict[str, str | None]:
        return self.extras.renamed | {own: new for own in self.model_classes if self.current_name(own) == old}

    def _save(self, rows: dict[str, str], extras: Extras) -> None:
        """The table goes first. A crash between the two files can then only bring a photo or an empty class back."""
        if rows != self.rows:
            self.table.write(rows)
        try:
            if extras != self.extras:
                write_json(self._extras_file, extras)
                self.extras = extras
        finally:
            self._adopt(rows)

    def _adopt(self, rows: dict[str, str]) -> None:
        labels = {**self.given, **{name: label for name, label in rows.items() if label}}
        counts = Counter(labels.values())
        of_model = filter(None, map(self.current_name, self.model_classes))
        classes = list(dict.fromkeys([*self.extras.classes, *of_model, *sorted(counts)]))
        if len(classes) > MAX_CLASSES:
            raise ResnetkitError(f"The labels have {len(classes):,} classes, and the page's limit is {MAX_CLASSES}.")
        self.rows, self.labels, self.counts = rows, labels, counts
        self.extras, self.revision = replace(self.extras, classes=classes), self.revision + 1
