"""One Parquet file, read through PyArrow a few rows at a time, so that memory does not grow with the file."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, TooManyPixels, UnreadableImage
from resnetkit.data import decode
from resnetkit.data.readers.containers import dataset_cards

IMAGES_AT_ONCE, ROWS_AT_ONCE = 16, 4096
MAX_ROWS = 20_000_000
BYTES_TYPES = ("binary", "large_binary", "binary_view")


class ParquetFile:
    def __init__(self, path: Path) -> None:
        extras.require("parquet", path)
        import pyarrow

        self.path = path
        with self._opened() as file:
            schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self.types: dict[str, Any] = {field.name: field.type for field in schema}
        self.partitions = {
            column: value for column, value in _partitions(path).items() if column not in self.types
        }
        self.types |= dict.fromkeys(self.partitions, pyarrow.string())
        self.class_names = dataset_cards.class_names_in_metadata(path, schema.metadata)

    def fields(self, column: str) -> list[str]:
        """The names inside a column of structs, or of lists of structs."""
        inner = getattr(self.types[column], "value_type", self.types[column])
        return [inner.field(index).name for index in range(inner.num_fields)]

    def bytes_columns(self) -> list[str]:
        """Those of plain bytes, and those with `bytes` and `path`, which is how the hub stores a file."""
        return [
            name
            for name, kind in self.types.items()
            if str(kind) in BYTES_TYPES or "bytes" in self.fields(name)
        ]

    def holds_images(self, column: str) -> bool:
        with contextlib.closing(self._batches([column], IMAGES_AT_ONCE)) as batches:  # type: ignore[type-var]
            return any(_is_image(_content(row[column])) for row in next(batches, []))

    def images(self, column: str) -> Iterator[bytes]:
        """Each row's file. One that is absent is empty, and so is reported as unreadable."""
        return (
            _content(row[column])
            for batch in self._batches([column], IMAGES_AT_ONCE)
            for row in batch
        )

    def read(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        """Each row's values. A column such as `image.path` is read without the bytes beside it."""
        stored = [column for column in columns if column not in self.partitions]
        return (
            row | self.partitions for batch in self._batches(stored, ROWS_AT_ONCE) for row in batch
        )

    def _batches(self, columns: list[str], size: int) -> Iterator[list[dict[str, Any]]]:
        rows = 0
        with self._opened() as file:
            for group in range(
                file.num_row_groups
            ):  # asked for all at once, PyArrow keeps what it has read
                for batch in file.iter_batches(size, [group], columns, use_threads=False):
                    rows += len(batch)
                    yield batch.to_pylist()
            if rows != self.rows:
                raise ValueError(f"it has {rows:,} of its {self.rows:,} rows")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            with self.path.open("rb") as stream:
                if stream.peek(32).startswith(b"version https://git-lfs"):
                    raise ResnetkitError(
                        f"{self.path} is a Git LFS pointer, not the data. Run git lfs pull."
                    )
                yield pyarrow.parquet.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or str(error).strip()[:200]
            raise ResnetkitError(
                f"{self.path} cannot be read as Parquet ({reason}). Download it again."
            ) from error


def _partitions(path: Path) -> dict[str, str | int | None]:
    """Spark and pandas move a column that they partition by into the names of folders, such as `label=cat`."""
    found: dict[str, str | int | None] = {}
    for folder in itertools.takewhile(lambda folder: "=" in folder.name, path.absolute().parents):
        column, value = map(unquote, folder.name.split("=", 1))
        is_number = re.fullmatch(r"0|-?[1-9]\d{0,17}", value)
        found[column] = (
            int(value) if is_number else None if value == "__HIVE_DEFAULT_PARTITION__" else value
        )
    return found


def _content(cell: Any) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def _is_image(content: bytes) -> bool:
    try:
        decode.identify(io.BytesIO(content), "", decode.MAX_PIXELS)
    except UnreadableImage as error:
        return isinstance(error, TooManyPixels)
    return True
