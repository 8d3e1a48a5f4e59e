"""What the user states about DATA, which would otherwise be inferred from its files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    layout: str | None = None  # --layout: the name of the format to read
    label_columns: tuple[str, ...] = ()  # --label-column: a table's columns of labels
    box_columns: tuple[str, ...] = ()  # --box-columns: what each cell of a box's row is
    label_separator: str | None = None  # --label-separator: what parts several labels in a cell
