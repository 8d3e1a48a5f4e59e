"""One Parquet file, read a few rows at a time, so that memory does not grow with the file."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from resnetkit.core import extras
from resnetkit.core.errors import MAX_PIXELS, ResnetkitError, TooManyPixels, UnreadableImage
from resnetkit.data import decode
from resnetkit.data.parsing import hub_cards

IMAGES_AT_ONCE, ROWS_AT_ONCE = 16, 4096
BYTES_TYPES = ("binary", "large_binary", "binary_view")


class ParquetFile:
    def __init__(self, path: Path) -> None:
        extras.require("parquet", path)
        import pyarrow

        self.path = path
        with self._opened() as file:
            schema, self.row_count = file.schema_arrow, file.metadata.num_rows
        self.types: dict[str, Any] = {column.name: column.type for column in schema}
        partitions = _partitions(path)
        self._partitions = {name: partitions[name] for name in partitions if name not in self.types}
        self.types |= dict.fromkeys(self._partitions, pyarrow.string())
        self.class_names = hub_cards.class_names_in_metadata(path, schema.metadata)

    def fields(self, column: str) -> list[str]:
        """Return the names inside a column of structs, or of lists of structs."""
        inner = getattr(self.types[column], "value_type", self.types[column])
        return [inner.field(index).name for index in range(inner.num_fields)]

    def bytes_columns(self) -> list[str]:
        """Return those of plain bytes, and those with `bytes` and `path`, as the hub has files."""
        return [
            column
            for column, kind in self.types.items()
            if str(kind) in BYTES_TYPES or "bytes" in self.fields(column)
        ]

    def holds_images(self, column: str) -> bool:
        with contextlib.closing(self._batches([column], IMAGES_AT_ONCE)) as batches:
            return any(_is_image(_content(row[column])) for row in next(batches, []))

    def images(self, column: str) -> Iterator[bytes]:
        """Yield each row's file. One that is absent is empty, and so is reported as unreadable."""
        for batch in self._batches([column], IMAGES_AT_ONCE):
            yield from (_content(row[column]) for row in batch)

    def rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        """Yield each row's values. A column such as `image.path` is read without the bytes."""
        stored = [column for column in columns if column not in self._partitions]
        for batch in self._batches(stored, ROWS_AT_ONCE):
            yield from (row | self._partitions for row in batch)

    def _batches(
        self, columns: list[str], size: int
    ) -> Generator[list[dict[str, Any]], None, None]:
        row_count = 0
        with self._opened() as file:
            for group in range(file.num_row_groups):  # asked for all, PyArrow keeps what it reads
                for batch in file.iter_batches(size, [group], columns, use_threads=False):
                    row_count += len(batch)
                    yield batch.to_pylist()
            if row_count != self.row_count:
                raise ValueError(f"it has {row_count:,} of its {self.row_count:,} rows")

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
            message = f"{self.path} cannot be read as Parquet ({reason}). Download it again."
            raise ResnetkitError(message) from error


def _partitions(path: Path) -> dict[str, str | int | None]:
    """Return the columns that Spark or pandas moved into folders' names, such as `label=cat`."""
    values: dict[str, str | int | None] = {}
    for folder in path.absolute().parents:
        if "=" not in folder.name:
            break
        column, text = map(unquote, folder.name.split("=", 1))
        if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
            values[column] = int(text)
        else:
            values[column] = None if text == "__HIVE_DEFAULT_PARTITION__" else text
    return values


def _content(cell: Any) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def _is_image(content: bytes) -> bool:
    try:
        decode.identify(io.BytesIO(content), "", MAX_PIXELS)
    except UnreadableImage as error:
        return isinstance(error, TooManyPixels)
    return True
