"""What the user has decided. Nothing changes in memory until it is on disk."""

import contextlib
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import Versioned, read_json, write_json, writing
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import LEFT_OUT
from resnetkit.labelling.table import Table, class_name, same_class

FORMAT = 2  # format 1 is the same without the status "checked"
MAX_CLASSES = 500

# A likely label error is "reviewed" once it is corrected or confirmed.
# A photo is "checked" if the user labelled it with neither a suggestion nor an earlier label in view.
Status = Literal["skipped", "reviewed", "checked"]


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

    classes: list[str] = field(
        default_factory=list
    )  # in the order of their keys, with those that have no photos
    renamed: dict[str, str | None] = field(
        default_factory=dict
    )  # of the model's classes; None if it was removed
    statuses: dict[str, Status] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class _Merge:
    """What is needed to undo the merging of the class `old` into the class `new`."""

    old: str
    new: str
    position: int  # of `old` among the classes
    rows: dict[
        str, str | None
    ]  # that its photos had; None where the label came from the run's data
    model_classes: list[str]  # that went by the name `old`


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
            raise ResnetkitError(
                f"Another `resnet label` is writing {table}. Use its page, or stop it."
            ) from None
    try:
        yield folder
    finally:
        lock.release()


class Decisions:
    """Keeps the table and the file of extras in step with the user's decisions.

    `given` are the labels that photos have in a run's data. They stand wherever the table has none. Skipping
    such a photo gives it a row with `LEFT_OUT`, since `train` would otherwise use the given label.
    """

    def __init__(
        self,
        table: Table,
        folder: Path,
        given: Mapping[str, str],
        model_classes: Sequence[str],
        reporter: Reporter,
    ) -> None:
        self.table, self.given, self.model_classes, self.reporter = (
            table,
            given,
            model_classes,
            reporter,
        )
        self.revision, self._extras_file = 0, folder / "decisions.json"
        self.extras = _read_extras(self._extras_file)
        self._merges: dict[str, _Merge] = {}
        self._adopt(table.read(reporter))

    @property
    def classes(self) -> list[str]:
        return self.extras.classes

    def mark(self, name: str) -> Mark:
        return Mark(self.table_labels.get(name), self.statuses.get(name))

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
                raise Conflict(
                    f"There is no class '{change.now.label}' any more, so this was not saved."
                )
            rows.pop(change.name, None)  # so that the latest decisions are the last rows
            statuses.pop(change.name, None)
            if change.now.label:
                rows[change.name] = change.now.label
            elif change.now.status == "skipped" and change.name in self.given:
                rows[change.name] = LEFT_OUT
            if change.now.status:
                statuses[change.name] = change.now.status
        self._save(rows, replace(self.extras, statuses=statuses))

    def add_class(self, text: str) -> str:
        self.refresh()
        if len(self.classes) >= MAX_CLASSES:
            raise ResnetkitError(f"The limit is {MAX_CLASSES} classes.")
        name = class_name(text, self.classes)
        renamed = {
            own: new for own, new in self.extras.renamed.items() if new or own != name
        }  # it may be coming back
        self._save(self.rows, replace(self.extras, classes=[*self.classes, name], renamed=renamed))
        return name

    def rename_class(self, old: str, text: str) -> str:
        """Give a class a name that no other has, and return that name."""
        new = class_name(text, self._classes_but(old))
        self._move_photos(old, new, [new if name == old else name for name in self.classes])
        return new

    def other_class_named(self, text: str, old: str) -> str | None:
        """The class that `old` would be merged into if it were named `text`."""
        return same_class(text, self._classes_but(old))

    def merge_class(self, old: str, new: str) -> str:
        """Give the photos of `old` the class `new`, and remove `old`. Returns the id that `undo_merge` takes."""
        remaining = self._classes_but(old)
        rows = {name: self.rows.get(name) for name in self._photos_of(old)}
        merge = _Merge(old, new, self.classes.index(old), rows, self._model_classes_named(old))
        self._move_photos(old, new, remaining)
        merge_id = uuid.uuid4().hex
        self._merges[merge_id] = merge
        return merge_id

    def undo_merge(self, merge_id: str) -> None:
        self.refresh()
        merge = self._merges.get(merge_id)
        if merge is None:
            raise Conflict(
                "The classes were merged before `resnet label` last started, so that cannot be undone."
            )
        if same_class(merge.old, self.classes) or any(
            self.labels.get(name) != merge.new for name in merge.rows
        ):
            raise Conflict(
                f"The class '{merge.old}' or its photos were changed elsewhere, so this was not undone."
            )
        rows = {
            name: label for name, label in (self.rows | merge.rows).items() if label is not None
        }
        classes = list(self.classes)
        classes.insert(merge.position, merge.old)
        renamed = self.extras.renamed | dict.fromkeys(merge.model_classes, merge.old)
        self._save(rows, replace(self.extras, classes=classes, renamed=renamed))

    def remove_class(self, old: str) -> None:
        classes = self._classes_but(old)
        if self.counts[old]:
            raise Conflict(f"Some photos have the class '{old}'. Give them another one first.")
        self._save(
            self.rows, replace(self.extras, classes=classes, renamed=self._renamed(old, None))
        )

    def _classes_but(self, old: str) -> list[str]:
        self.refresh()
        if old not in self.classes:
            raise Conflict(f"There is no class '{old}' any more.")
        return [name for name in self.classes if name != old]

    def _photos_of(self, label: str) -> list[str]:
        return [name for name in self.labels if self.labels[name] == label]

    def _model_classes_named(self, name: str) -> list[str]:
        return [
            model_class
            for model_class in self.model_classes
            if self.current_name(model_class) == name
        ]

    def _renamed(self, old: str, new: str | None) -> dict[str, str | None]:
        return self.extras.renamed | dict.fromkeys(self._model_classes_named(old), new)

    def _move_photos(self, old: str, new: str, classes: list[str]) -> None:
        """Relabel the photos of `old`. Those that have it from the run's data get a row, as that is never changed."""
        rows = self.rows | dict.fromkeys(self._photos_of(old), new)
        self._save(rows, replace(self.extras, classes=classes, renamed=self._renamed(old, new)))

    def _save(self, rows: dict[str, str], extras: Extras) -> None:
        """Write both files, or on a full disk neither.

        The extras are written aside, and take their place after the table has. A crash between the two can then only
        bring a photo or an empty class back.
        """
        staged = self._extras_file.with_suffix(".next")
        if extras != self.extras:
            write_json(staged, extras)
        if rows != self.rows:
            self.table.write(rows)
        try:
            if extras != self.extras:
                with writing(self._extras_file):
                    staged.replace(self._extras_file)
                self.extras = extras
        finally:
            self._adopt(rows)

    def _adopt(self, rows: dict[str, str]) -> None:
        table_labels = {name: label for name, label in rows.items() if label not in ("", LEFT_OUT)}
        left_out = [name for name, label in rows.items() if label == LEFT_OUT]
        labels = {**self.given, **table_labels}
        for name in left_out:
            labels.pop(name, None)
        counts = Counter(labels.values())
        of_model = filter(None, map(self.current_name, self.model_classes))
        classes = list(dict.fromkeys([*self.extras.classes, *of_model, *sorted(counts)]))
        if len(classes) > MAX_CLASSES:
            raise ResnetkitError(
                f"The labels have {len(classes):,} classes, and the page's limit is {MAX_CLASSES}."
            )
        self.rows, self.table_labels, self.labels, self.counts = rows, table_labels, labels, counts
        self.statuses = self._statuses_by_the_table(left_out)
        self.extras, self.revision = replace(self.extras, classes=classes), self.revision + 1

    def _statuses_by_the_table(self, left_out: list[str]) -> dict[str, Status]:
        """The stored statuses, corrected so that a photo shows as skipped only if `train` leaves it out."""
        statuses: dict[str, Status] = {}
        for name, status in self.extras.statuses.items():
            if status != "skipped" or name not in self.labels:
                statuses[name] = status
        for name in left_out:
            statuses[name] = "skipped"
        return statuses


def _read_extras(path: Path) -> Extras:
    if not path.exists():
        return Extras()
    stored = read_json(path, Versioned)
    if stored.format != 1:
        stored.require(FORMAT, "labelling", path)
    return replace(read_json(path, Extras), format=FORMAT)
