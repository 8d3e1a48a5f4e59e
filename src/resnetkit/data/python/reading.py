"""From a DataFrame, pairs, arrays or a torch Dataset, through the pipeline, to a data set."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.arrays import to_numpy
from resnetkit.data.dataset import Dataset
from resnetkit.data.formats import value_tables
from resnetkit.data.pipeline import assembly, records
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, NoLabels, Order, Request
from resnetkit.data.python import examples, images
from resnetkit.data.python.examples import Examples
from resnetkit.data.python.images import GivenImages
from resnetkit.data.tree import Tree

FORMS = (
    "a path, a DataFrame, a list of (image, label) pairs, a tuple (images, labels) of arrays, a "
    "torch Dataset, or a dict from train, val and test to any of those"
)
CELLS_PROBED = 20


def kind_of(data: object) -> str:
    """Return a word for the object, as in the name of a run's folder."""
    if isinstance(data, Mapping):
        return "splits"
    if isinstance(data, list | tuple | zip):
        return "arrays" if _is_two_columns(data) else "pairs"
    return type(data).__name__


def read(data: Any, request: Request, split: str = "") -> Dataset:
    """Return the data in one object. `split` names it in messages, if it is one of several."""
    what = f"the {split} split" if split else "the data"
    if isinstance(data, zip):
        data = list(data)
        if not data:
            raise ResnetkitError(
                "The zip of images and labels is empty, or has been used up. Give list(zip(...))."
            )
    is_frame = hasattr(data, "columns") and hasattr(data, "to_dict")
    layout = "DataFrame" if is_frame else kind_of(data)
    name = f"<{layout if is_frame else split or layout}>"
    inventory = Inventory(Tree(Path(), name), layout, path=Path(name))
    inventory.folder_splits = FolderSplits.NEVER  # the caller may have divided the files anew
    if is_frame:
        pictures = _add_frame(inventory, what, data, request)
    else:
        pictures = _add_examples(inventory, what, _examples(what, data, request), request)

    dataset = assembly.to_dataset(inventory, request)
    for note in inventory.notes.notes:
        request.reporter.note(note)
    if pictures is None:
        return dataset
    return replace(dataset, small_images=pictures.are_small, content_digest=pictures.digest)


def _examples(what: str, data: Any, request: Request) -> Examples:
    if isinstance(data, tuple) and data and all(map(_is_images_and_labels, data)):
        raise ResnetkitError(
            'Give several splits as a dict, such as {"train": (x, y), "test": (x_test, y_test)}.'
        )
    if examples.is_instance(data, examples.TORCH_DATA, "DataLoader"):
        raise ResnetkitError(
            "DATA cannot be a DataLoader: resnetkit makes the batches itself. Give its .dataset."
        )
    if _is_two_columns(data):
        return examples.of_columns(what, *data)
    if _is_sequence(data) and not hasattr(data, "ndim"):
        return examples.of_dataset(what, data, request.reporter)
    raise ResnetkitError(f"DATA cannot be of type {type(data).__name__}. Give {FORMS}.")


def _is_images_and_labels(value: object) -> bool:
    """Return whether a tuple starts with an array of images. Three axes may be one image, too."""
    if not isinstance(value, tuple) or not value:
        return False
    shape = list(getattr(value[0], "shape", ()))
    return len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4)


def _is_sequence(data: object) -> bool:
    if isinstance(data, str | bytes | bytearray | Mapping | type):
        return False
    is_scalar = getattr(data, "ndim", 1) == 0
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_scalar


def _is_two_columns(data: Any) -> bool:
    """Return whether data is (images, labels), as against two (image, label) pairs."""
    if not isinstance(data, list | tuple) or len(data) != 2 or not all(map(_is_sequence, data)):
        return False
    is_list = isinstance(data[0], list | tuple)
    return hasattr(data[0], "ndim") or (is_list and not examples.is_pair(data[0]))


def _add_examples(
    inventory: Inventory, what: str, pairs: Examples, request: Request
) -> GivenImages:
    rows = range(len(pairs.labels))
    if not rows:
        raise ResnetkitError(f"There are no images in {what}.")
    labels = [records.as_labels(_plain(pairs.labels[row]), f"Item {row} of {what}") for row in rows]
    are_files = all(isinstance(pairs.fetch(row), str | os.PathLike) for row in rows)
    if are_files:
        pictures = images.of_paths([os.fspath(pairs.fetch(row)) for row in rows], pairs.root)
    else:
        pictures = images.of_objects(what, len(rows), pairs.fetch, request.reporter)

    inventory.source, inventory.are_images_found = pictures.source, True
    inventory.order = Order.BY_CLASS if are_files else Order.AS_LISTED
    inventory.label_heading = "label"
    inventory.declare_classes(pairs.class_names)
    for name, image_labels in zip(pictures.names, labels, strict=True):
        if are_files and not os.path.exists(pictures.source.path(name) or ""):  # noqa: PTH110
            inventory.report("missing", name, "there is no such file")
        else:
            inventory.add(Item(name, "", image_labels))
    if not inventory.items:
        raise ResnetkitError(f"None of the files in {what} exists. The first is {pairs.fetch(0)}.")
    return pictures


def _plain(label: Any, is_nested: bool = False) -> Any:
    """Return a label as Python's own numbers, texts and lists."""
    if isinstance(label, list | tuple) and not is_nested:
        return [_plain(entry, is_nested=True) for entry in label]
    label = to_numpy(label)
    if type(label).__name__ == "NAType":
        return None
    return label.tolist() if hasattr(label, "tolist") else label


def _add_frame(inventory: Inventory, what: str, frame: Any, request: Request) -> GivenImages | None:
    """Add a pandas or Polars DataFrame, and return its images if they are objects and not paths."""
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise ResnetkitError(
            f"The DataFrame has two columns of one name, among {listing(frame.columns)}. "
            "Rename one."
        )
    columns = {str(name): frame[name].to_list() for name in frame.columns}
    if not len(frame) or not columns:
        raise ResnetkitError(f"There are no images in {what}.")
    index = getattr(frame, "index", None)
    if index is not None and index.name and str(index.name) not in columns:
        columns = {str(index.name): index.to_list()} | columns
    if len(columns) == 1:
        raise NoLabels(
            f"The DataFrame has only the column {listing(columns)}. It needs 'image' and 'label'."
        )

    of_objects = [
        name for name in columns if any(map(_is_image_object, columns[name][:CELLS_PROBED]))
    ]
    if len(of_objects) > 1:
        raise ResnetkitError(
            f"The DataFrame has several columns of images, {listing(of_objects)}. Keep one."
        )
    pictures = None
    if of_objects:
        values = [examples.plain_image(cell) for cell in columns.pop(of_objects[0])]
        pictures = images.of_objects(what, len(values), values.__getitem__, request.reporter)
        inventory.source, inventory.are_images_found = pictures.source, True
        columns["path"] = pictures.names
    value_tables.parse(inventory, inventory.location.name, columns, request)
    return pictures


def _is_image_object(cell: Any) -> bool:
    is_path = isinstance(cell, str | os.PathLike)
    return not is_path and images.could_be_image(examples.plain_image(cell))
