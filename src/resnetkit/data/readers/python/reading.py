"""From a Python object to a data set."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, LabelKind
from resnetkit.data.readers import image_list
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.labelled import SEVERAL_LABELS_FROM
from resnetkit.data.readers.python import examples, frames, images, splits
from resnetkit.data.sources.python_images import to_numpy

FORMS = (
    "a path, a DataFrame, a list of (image, label) pairs, a tuple (images, labels) of arrays, a torch Dataset, "
    "or a dict from train, val and test to any of those"
)

OpenPath = Callable[[str, Request], Dataset]


def kind_of(data: object) -> str:
    """A word for the object, as in the name of a run's folder."""
    if isinstance(data, Mapping):
        return "splits"
    if isinstance(data, list | tuple | zip):
        return "arrays" if _is_two_columns(data) else "pairs"
    return type(data).__name__


def read(data: object, request: Request, open_path: OpenPath) -> Dataset:
    """The data set's `path` stands for its content, so that a run knows these images from others in the same form."""
    dataset = (
        _read_splits(data, request, open_path)
        if isinstance(data, Mapping)
        else _read_one(data, request)
    )
    request.reporter.note(f"Layout: {dataset.layout} (given in Python).")
    return replace(
        dataset, path=Path(f"<{kind_of(data)} {dataset.fingerprint()[:8]}>"), given_in_python=True
    )


def _read_splits(data: Mapping[Any, Any], request: Request, open_path: OpenPath) -> Dataset:
    named = {SPLIT_NAMES.get(str(key).lower()): value for key, value in data.items()}
    if not data or None in named or len(named) < len(data):
        keys = f"this one's are {listing(data)}" if data else "this one is empty"
        raise ResnetkitError(
            f"The keys of a dict of splits are train, val and test, each at most once; {keys}."
        )
    parts, problems = {}, []
    for split in filter(named.__contains__, ("train", "val", "test")):
        part = named[split]
        try:
            is_path = isinstance(part, str | os.PathLike)
            parts[split] = (
                open_path(os.fspath(part), request) if is_path else _read_one(part, request, split)
            )
        except image_list.NoLabels:
            if split == "train" or len(named) == 1:
                raise
            problems.append(Problem("unlabelled", split, "it has no labels, so it is left out"))
    if not parts:
        raise image_list.NoLabels("None of the splits has labels.")
    return splits.join(Path("<splits>"), parts, problems)


def _read_one(data: Any, request: Request, split: str = "") -> Dataset:
    what = f"the {split} split" if split else "the data"
    if isinstance(data, zip) and not (data := list(data)):
        raise ResnetkitError(
            "The zip of images and labels is empty, or has been used up. Give list(zip(...))."
        )
    if isinstance(data, tuple) and all(
        isinstance(part, tuple) and part and _is_batch(part[0]) for part in data or [0]
    ):
        raise ResnetkitError(
            'Give several splits as a dict, such as {"train": (x, y), "test": (x_test, y_test)}.'
        )
    if examples.is_instance(data, "torch.utils.data", "DataLoader"):
        raise ResnetkitError(
            "DATA cannot be a DataLoader: resnetkit makes the batches itself. Give its .dataset."
        )
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        return replace(frames.read(what, data, request), layout="DataFrame")
    if _is_two_columns(data):
        found = examples.of_columns(what.capitalize(), *data)
    elif _is_sequence(data) and not hasattr(data, "ndim"):
        found = examples.of_dataset(what, data, request.reporter)
    else:
        raise ResnetkitError(f"DATA cannot be of type {type(data).__name__}. Give {FORMS}.")
    if not found.labels:
        raise ResnetkitError(f"There are no images in {what}.")
    return replace(
        _assemble(what, Path(f"<{split or kind_of(data)}>"), found, request), layout=kind_of(data)
    )


def _is_batch(value: object) -> bool:
    """Whether it is an array of images. Three axes may also be one image with its channels."""
    shape = list(getattr(value, "shape", ()))
    return len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4)


def _is_sequence(data: object) -> bool:
    if isinstance(data, str | bytes | bytearray | Mapping | type) or not hasattr(
        data, "__getitem__"
    ):
        return False
    return hasattr(data, "__len__") and getattr(data, "ndim", 1) > 0


def _is_two_columns(data: Any) -> bool:
    """(images, labels), as against two (image, label) pairs."""
    if not isinstance(data, list | tuple) or len(data) != 2 or not all(map(_is_sequence, data)):
        return False
    first = data[0]
    return hasattr(first, "ndim") or (
        isinstance(first, list | tuple) and not examples.is_pair(first)
    )


def _assemble(what: str, path: Path, found: examples.Examples, request: Request) -> Dataset:
    count = len(found.labels)
    listed = image_list.ImageList(class_names=found.class_names)
    labels = [
        image_list.as_labels(_value(label), f"Item {row} of {what}")
        for row, label in enumerate(found.labels)
    ]
    if is_files := all(isinstance(found.fetch(row), str | os.PathLike) for row in range(count)):
        pictures = images.of_paths(
            [os.fspath(found.fetch(row)) for row in range(count)], found.root
        )
    else:
        pictures = images.of_objects(what, count, found.fetch, request.reporter)
    labels = image_list.positions_of_ones(labels)
    by_name: dict[str, image_list.Labels] = {}
    for name, own in zip(pictures.names, labels, strict=True):
        by_name[name] = by_name.get(name, ()) + own  # a file that is listed twice has both labels
    for name, own in by_name.items():
        if is_files and not _exists(pictures, name):
            listed.problems.append(Problem("missing", name, "there is no such file"))
        else:
            listed.add(name, UNSPLIT, own)
    repeated = sum(len(set(own)) > 1 for own in by_name.values())
    if (
        not request.wanted
        and 0 < repeated <= SEVERAL_LABELS_FROM * count
        and all(len(own) < 2 for own in labels)
    ):
        request = replace(
            request, wanted=LabelKind.ONE_CLASS
        )  # as in a table, a few repeats are slips
    if not listed.names:
        raise ResnetkitError(f"None of the files in {what} exists. The first is {found.fetch(0)}.")
    dataset = image_list.assemble(path, listed, pictures.source, request, by_class=is_files)
    return replace(dataset, small_images=pictures.small, content_digest=pictures.digest)


def _exists(pictures: images.Images, name: str) -> bool:
    try:
        return pictures.source.length(name) >= 0
    except (OSError, ValueError):
        return False


def _value(label: Any, nested: bool = False) -> Any:
    """A label as Python's own numbers, texts and lists."""
    if isinstance(label, list | tuple) and not nested:
        return [_value(item, nested=True) for item in label]
    label = to_numpy(label)
    return (
        None
        if type(label).__name__ == "NAType"
        else label.tolist()
        if hasattr(label, "tolist")
        else label
    )
