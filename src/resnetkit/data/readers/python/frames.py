"""A pandas or Polars DataFrame, whose images are paths or objects."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers import typed_tables
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.image_list import NoLabels
from resnetkit.data.readers.python import examples, images


def read(what: str, frame: Any, request: Request) -> Dataset:
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise ResnetkitError(
            f"The DataFrame has two columns of one name, among {listing(frame.columns)}. Rename one."
        )
    columns = {str(name): frame[name].to_list() for name in frame.columns}
    if not len(frame) or not columns:
        raise ResnetkitError(f"There are no images in {what}.")
    if (
        (index := getattr(frame, "index", None)) is not None
        and index.name
        and str(index.name) not in columns
    ):
        columns = {str(index.name): index.to_list()} | columns
    if len(columns) == 1:
        raise NoLabels(
            f"The DataFrame has only the column {listing(columns)}. It needs 'image' and 'label'."
        )
    held = [name for name, cells in columns.items() if any(map(_is_image_object, cells[:20]))]
    if not held:
        return typed_tables.read(Path("<DataFrame>"), columns, request)
    if len(held) > 1:
        raise ResnetkitError(
            f"The DataFrame has several columns of images, {listing(held)}. Keep one."
        )
    cells = [examples.plain_image(cell) for cell in columns.pop(held[0])]
    pictures = images.of_objects(what, len(cells), cells.__getitem__, request.reporter)
    dataset = typed_tables.read(
        Path("<DataFrame>"), {**columns, "path": pictures.names}, request, pictures.source
    )
    return replace(dataset, small_images=pictures.small, content_digest=pictures.digest)


def _is_image_object(cell: Any) -> bool:
    return not isinstance(cell, str | os.PathLike) and images.is_image(examples.plain_image(cell))
