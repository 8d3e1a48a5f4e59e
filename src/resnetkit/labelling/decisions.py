"""What the user has decided: the photos' labels, and the list of classes.

Labels go into the table. All else goes into decisions.json, in a hidden folder beside it. Nothing
changes in memory until it is on disk.
"""

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import Versioned, read_json, rename, write_json, writing
from resnetkit.core.locks import locked
from resnetkit.core.progress import Reporter
from resnetkit.data.classes import LEFT_OUT
from resnetkit.labelling.table import LabelsCsv, matching_class, new_class_name

FORMAT = 2
MAX_CLASSES = 500

# "reviewed": a likely label error that the user has corrected or confirmed.
# "checked": a photo that the user labelled with neither a suggestion nor an earlier label in view.
Status = Literal["skipped", "reviewed", "checked"]


class Conflict(ResnetkitError):
    """The page that asks for a change has not seen an earlier one."""


@dataclass(frozen=True)
class Mark:
    """All that is stored about one photo."""

    label: str | None = None  # in the table
    status: Status | None = None


@dataclass(frozen=True)
class MarkChange:
    """A decision about one photo. Swapping `was` and `now` undoes it."""

    name: str
    was: Mark
    now: Mark


@dataclass(frozen=True)
class Sidecar:
    """The content of decisions.json: what has no place in the table."""

    # In the order of their keys on the page, with those that have no photos.
    classes: list[str] = field(default_factory=list)
    # The new name of each of the model's classes that has one, or None if it was removed.
    renamed: dict[str, str | None] = field(default_factory=dict)
    statuses: dict[str, Status] = field(default_factory=dict)
    format: int = FORMAT


def upgrade(path: Path) -> Sidecar:
    """Return the sidecar at `path` in the current format. Only this knows of the earlier one."""
    version = read_json(path, Versioned)
    if version.format == 1:  # which lacks only the status "checked"
        return replace(read_json(path, Sidecar), format=FORMAT)
    version.require(FORMAT, "labelling", path)
    return read_json(path, Sidecar)


@contextlib.contextmanager
def locked_folder(table: Path) -> Iterator[Path]:
    """Lock and yield the folder beside the table. It is hidden, so no reader takes it for data."""
    folder = table.with_name(f".{table.name}.resnetkit")
    refusal = f"Another `resnet label` is writing {table}. Use its page, or stop it."
    with locked(folder / "lock", table, refusal):
        yield folder


@dataclass(frozen=True)
class _ClassMerge:
    """What it takes to undo merging the class `old` into the class `new`."""

    old: str
    new: str
    position: int  # of `old` among the classes
    rows: dict[str, str | None]  # that its photos had; None where the label came from the run
    model_classes: list[str]  # that went by the name `old`


class Decisions:
    """Keeps the table and the sidecar in step with the user's decisions.

    `run_labels` are those that photos have in a run's data. They stand wherever the table has none.
    Skipping such a photo gives it a row with `LEFT_OUT`, or `train` would use the run's label.
    """

    # `_take_up` sets these, all by the photos' names.
    rows: dict[str, str]  # of the table, with those that are empty or `LEFT_OUT`
    table_labels: dict[str, str]  # the rows that give a class
    labels: dict[str, str]  # what `train` would read, from the table or else from the run
    statuses: dict[str, Status]

    def __init__(
        self,
        table: LabelsCsv,
        folder: Path,
        run_labels: Mapping[str, str],
        model_classes: Sequence[str],
        reporter: Reporter,
    ) -> None:
        self.table = table
        self.model_classes = model_classes
        self.revision = 0  # rises with every change
        self._run_labels = run_labels
        self._reporter = reporter
        self._sidecar_path = folder / "decisions.json"
        self._sidecar = upgrade(self._sidecar_path) if self._sidecar_path.exists() else Sidecar()
        self._merges: dict[str, _ClassMerge] = {}  # by id
        self._take_up(table.read(reporter))

    @property
    def classes(self) -> list[str]:
        return self._sidecar.classes

    def mark(self, name: str) -> Mark:
        return Mark(self.table_labels.get(name), self.statuses.get(name))

    def current_name(self, model_class: str) -> str | None:
        """Return what one of the model's classes is called now, or None if it was removed."""
        return self._sidecar.renamed.get(model_class, model_class)

    def refresh(self) -> None:
        """Take up what another program, such as a spreadsheet, has saved to the table."""
        if self.table.changed:
            self._take_up(self.table.read(self._reporter))

    # Photos

    def apply(self, changes: Sequence[MarkChange]) -> None:
        """Save all the changes, or none. Repeating one is no conflict, so a page may resend it."""
        self.refresh()
        rows = dict(self.rows)
        statuses = dict(self._sidecar.statuses)
        for change in changes:
            name, label, status = change.name, change.now.label, change.now.status
            if self.mark(name) not in (change.was, change.now):
                raise Conflict(f"{name} was changed elsewhere, so this was not saved.")
            if label is not None and label not in self.classes:
                raise Conflict(f"There is no class '{label}' any more, so this was not saved.")
            rows.pop(name, None)  # so that the latest decisions are the last rows
            statuses.pop(name, None)
            if label:
                rows[name] = label
            elif status == "skipped" and name in self._run_labels:
                rows[name] = LEFT_OUT
            if status:
                statuses[name] = status
        self._save(rows, replace(self._sidecar, statuses=statuses))

    # Classes

    def add_class(self, text: str) -> str:
        """Add a class, and return its name, which is `text` tidied."""
        self.refresh()
        if len(self.classes) >= MAX_CLASSES:
            raise ResnetkitError(f"The limit is {MAX_CLASSES} classes.")
        name = new_class_name(text, self.classes)
        renamed = dict(self._sidecar.renamed)
        if self.current_name(name) is None:  # one of the model's classes is coming back
            del renamed[name]
        classes = [*self.classes, name]
        self._save(self.rows, replace(self._sidecar, classes=classes, renamed=renamed))
        return name

    def rename_class(self, old: str, text: str) -> str:
        """Give a class a name that no other has, and return that name."""
        new = new_class_name(text, self._classes_without(old))
        classes = [new if name == old else name for name in self.classes]
        self._replace_class(old, new, classes)
        return new

    def remove_class(self, old: str) -> None:
        """Remove a class that has no photos."""
        classes = self._classes_without(old)
        if self._photos_of(old):
            raise Conflict(f"Some photos have the class '{old}'. Give them another one first.")
        self._replace_class(old, None, classes)

    def merge_target(self, old: str, text: str) -> str | None:
        """Return the class that `old` would be merged into if it were named `text`, if any."""
        return matching_class(text, self._classes_without(old))

    def merge_class(self, old: str, new: str) -> str:
        """Give the photos of `old` the class `new`, and remove `old`. Return the merge's id."""
        classes = self._classes_without(old)
        merge = _ClassMerge(
            old=old,
            new=new,
            position=self.classes.index(old),
            rows={name: self.rows.get(name) for name in self._photos_of(old)},
            model_classes=self._model_classes_named(old),
        )
        self._replace_class(old, new, classes)
        merge_id = uuid.uuid4().hex
        self._merges[merge_id] = merge
        return merge_id

    def undo_merge(self, merge_id: str) -> None:
        """Give a merged class its photos and its place back, unless they have changed since."""
        self.refresh()
        merge = self._merges.get(merge_id)
        if merge is None:
            raise Conflict(
                "The classes were merged before `resnet label` last started, "
                "so that cannot be undone."
            )
        photos_were_changed = any(self.labels.get(name) != merge.new for name in merge.rows)
        if photos_were_changed or matching_class(merge.old, self.classes):
            raise Conflict(
                f"The class '{merge.old}' or its photos were changed elsewhere, "
                "so this was not undone."
            )
        restored = self.rows | merge.rows
        rows = {name: label for name, label in restored.items() if label is not None}
        classes = list(self.classes)
        classes.insert(merge.position, merge.old)
        renamed = self._sidecar.renamed | dict.fromkeys(merge.model_classes, merge.old)
        self._save(rows, replace(self._sidecar, classes=classes, renamed=renamed))

    def _classes_without(self, old: str) -> list[str]:
        """Refresh, and return the other classes. It is a conflict if `old` has gone."""
        self.refresh()
        if old not in self.classes:
            raise Conflict(f"There is no class '{old}' any more.")
        return [name for name in self.classes if name != old]

    def _photos_of(self, class_name: str) -> list[str]:
        return [name for name, label in self.labels.items() if label == class_name]

    def _model_classes_named(self, class_name: str) -> list[str]:
        return [name for name in self.model_classes if self.current_name(name) == class_name]

    def _replace_class(self, old: str, new: str | None, classes: list[str]) -> None:
        """Save `classes`, with `new` in place of `old` for the photos and the model's classes.

        A photo that has `old` from the run gets a row, since the run's data is never changed.
        """
        rows = self.rows
        if new is not None:
            rows = rows | dict.fromkeys(self._photos_of(old), new)
        renamed = self._sidecar.renamed | dict.fromkeys(self._model_classes_named(old), new)
        self._save(rows, replace(self._sidecar, classes=classes, renamed=renamed))

    # The files

    def _save(self, rows: dict[str, str], sidecar: Sidecar) -> None:
        """Write both files, or on a full disk neither.

        The sidecar is written under another name, and takes its place after the table has. A crash
        between the two can then only bring back a photo or an empty class.
        """
        sidecar_changes = sidecar != self._sidecar
        staged = self._sidecar_path.with_suffix(".next")
        if sidecar_changes:
            write_json(staged, sidecar)
        if rows != self.rows:
            self.table.write(rows)
        try:
            if sidecar_changes:
                with writing(self._sidecar_path):
                    rename(staged, self._sidecar_path)
                self._sidecar = sidecar
        finally:
            self._take_up(rows)

    def _take_up(self, rows: dict[str, str]) -> None:
        """Make `rows` the table's in memory, and work out the labels, statuses and classes."""
        table_labels = {name: label for name, label in rows.items() if label not in ("", LEFT_OUT)}
        left_out = [name for name, label in rows.items() if label == LEFT_OUT]
        labels = {**self._run_labels, **table_labels}
        for name in left_out:
            labels.pop(name, None)
        classes = self._all_classes(labels)

        # The table has the last word: a photo shows as skipped only if `train` leaves it out.
        statuses: dict[str, Status] = {}
        for name, status in self._sidecar.statuses.items():
            if status != "skipped" or name not in labels:
                statuses[name] = status
        for name in left_out:
            statuses[name] = "skipped"

        self.rows = rows
        self.table_labels = table_labels
        self.labels = labels
        self.statuses = statuses
        self._sidecar = replace(self._sidecar, classes=classes)
        self.revision += 1

    def _all_classes(self, labels: Mapping[str, str]) -> list[str]:
        """Return the listed classes, followed by any others of the model or of `labels`."""
        model_classes = filter(None, map(self.current_name, self.model_classes))
        used_classes = sorted(set(labels.values()))
        classes = list(dict.fromkeys([*self.classes, *model_classes, *used_classes]))
        if len(classes) > MAX_CLASSES:
            raise ResnetkitError(
                f"The labels have {len(classes):,} classes, and the page's limit is {MAX_CLASSES}."
            )
        return classes
