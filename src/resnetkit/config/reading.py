"""What the user states about DATA, which would otherwise be inferred from its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from resnetkit.core.errors import ResnetkitError, as_typed

Columns = str | Sequence[str] | None  # as a user gives them: "a,b" or ["a", "b"]


@dataclass(frozen=True)
class ReadOptions:
    layout: str | None = None  # --layout: the name of the format to read
    label_columns: tuple[str, ...] = ()  # --label-column: a table's columns of labels
    box_columns: tuple[str, ...] = ()  # --box-columns: what each cell of a box's row is
    label_separator: str | None = None  # --label-separator: what parts several labels in a cell

    @classmethod
    def parse(
        cls,
        layout: str | None,
        label_column: Columns,
        box_columns: Columns,
        label_separator: str | None,
    ) -> Self:
        """Return the options that the arguments of a public function state."""
        return cls(
            layout,
            _column_names("--label-column", label_column),
            _column_names("--box-columns", box_columns),
            label_separator,
        )

    def over(self, remembered: "ReadOptions") -> "ReadOptions":
        """Return these options, with a run's `remembered` ones wherever these state nothing."""
        if self.layout and remembered.layout and self.layout != remembered.layout:
            # Its columns are those of another layout.
            remembered = ReadOptions(label_separator=remembered.label_separator)
        return ReadOptions(
            self.layout or remembered.layout,
            self.label_columns or remembered.label_columns,
            self.box_columns or remembered.box_columns,
            self.label_separator or remembered.label_separator,
        )

    def by_flag(self) -> dict[str, str]:
        """Return the value of each flag that is given."""
        values = {
            "--layout": self.layout,
            "--label-column": ",".join(self.label_columns),
            "--box-columns": ",".join(self.box_columns),
            "--label-separator": self.label_separator,
        }
        return {flag: value for flag, value in values.items() if value}

    def flags(self) -> str:
        """Return the options as they would be typed, for a message."""
        return " ".join(as_typed(flag, value) for flag, value in self.by_flag().items())


def _column_names(flag: str, columns: Columns) -> tuple[str, ...]:
    """Split a string at its commas. A sequence is taken as it is, so its names may have commas."""
    if columns is None:
        return ()
    names = [name.strip() for name in columns.split(",")] if isinstance(columns, str) else columns
    if not isinstance(names, Sequence) or not all(name and isinstance(name, str) for name in names):
        raise ResnetkitError(f"{flag} takes names with commas between them, not {columns!r}.")
    return tuple(names)
