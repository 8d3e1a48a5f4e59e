"""Pairs, arrays and torch Datasets in one form: a way to fetch each image, and a list of labels."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.arrays import to_numpy
from resnetkit.data.parsing import headings
from resnetkit.data.python import images
from resnetkit.data.tree import is_image

REPEATED_READS = 12  # of which a random flip changes one, all but surely
TORCH_DATA, TORCHVISION = "torch.utils.data", "torchvision.datasets"
IMAGE_TIERS = (("image", "img", "pixelvalues"), *headings.IMAGE)  # pixels come before a path


@dataclass(frozen=True)
class Examples:
    fetch: Callable[[int], Any]
    labels: list[Any]
    class_names: Sequence[str] = ()
    root: str | None = None  # of an ImageFolder


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test a type without importing its module: if the caller has not, no value can be of it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_pair(value: Any) -> bool:
    """Return whether a value is an image and its label, and not a list of two images."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    first, second = value
    second_is_image = is_image(second) if isinstance(second, str) else images.could_be_image(second)
    return images.could_be_image(first) and not second_is_image


def plain_image(image: Any) -> Any:
    """Return the bytes or path of an image that the hub's data sets give undecoded, as a dict."""
    if isinstance(image, Mapping):
        return image.get("bytes") or image.get("path")
    return image


def of_columns(what: str, pictures: Any, labels: Any) -> Examples:
    """Take two sequences. A pandas Series is read by position, whatever its index."""
    pictures = pictures.to_list() if hasattr(pictures, "to_list") else pictures
    labels = labels.to_list() if hasattr(labels, "to_list") else labels
    if len(pictures) != len(labels):
        raise ResnetkitError(
            f"{what.capitalize()} has {counted(len(pictures), 'image')} and "
            f"{counted(len(labels), 'label')}. Give one label for each."
        )
    return Examples(pictures.__getitem__, list(to_numpy(labels)))


def of_dataset(what: str, data: Any, reporter: Reporter) -> Examples:
    """Take anything with a length whose items are (image, label) pairs, or dicts with those."""
    if _is_plain(data, TORCH_DATA, "Subset"):
        return _subset(what, of_dataset(what, data.dataset, reporter), list(map(int, data.indices)))
    if is_instance(data, TORCH_DATA, "ConcatDataset"):
        return _concatenated(what, [of_dataset(what, part, reporter) for part in data.datasets])
    if is_instance(data, TORCHVISION, "VisionDataset") and data.transform is not None:
        reporter.note(
            "The Dataset's transform is not used: the recipe resizes, augments and normalises the "
            "images."
        )
        data = copy.copy(data)
        is_subclass = not type(data).__module__.startswith("torchvision.")
        data.transform = _unchanged if is_subclass else None  # a subclass may call it unchecked

    names = _class_names(data)
    is_folder = _is_plain(data, TORCHVISION, "ImageFolder")
    if is_folder and data.loader.__module__ == "torchvision.datasets.folder":
        convert = data.target_transform or _unchanged
        paths = [path for path, _ in data.samples]
        labels = [convert(label) for _, label in data.samples]
        return Examples(paths.__getitem__, labels, names, os.fspath(data.root))
    if not isinstance(data, list | tuple):
        _refuse_random_images(what, data)
    labels = [_image_and_label(what, data, row)[1] for row in range(len(data))]
    return Examples(lambda row: _image_and_label(what, data, row)[0], labels, names)


def _unchanged(value: Any) -> Any:
    return value


def _is_plain(data: Any, module: str, name: str) -> bool:
    """Return whether data is of this class and reads its items as that does, not in its own way."""
    if not is_instance(data, module, name):
        return False
    return type(data).__getitem__ is getattr(sys.modules[module], name).__getitem__


def _subset(what: str, whole: Examples, rows: list[int]) -> Examples:
    count = len(whole.labels)
    for row in rows:
        if not -count <= row < count:
            raise ResnetkitError(f"{what} asks for item {row} of a Dataset of {count:,}.")
    labels = [whole.labels[row] for row in rows]
    return replace(whole, fetch=lambda row: whole.fetch(rows[row]), labels=labels)


def _concatenated(what: str, parts: list[Examples]) -> Examples:
    if len({tuple(part.class_names) for part in parts}) > 1:
        raise ResnetkitError(
            f"The parts of {what} have different classes, so one number means several. Give pairs."
        )
    places = [(part, row) for part in parts for row in range(len(part.labels))]

    def fetch(position: int) -> Any:
        part, row = places[position]
        return part.fetch(row)

    return Examples(fetch, [part.labels[row] for part, row in places], parts[0].class_names)


def _class_names(data: Any) -> list[str]:
    """Return the names of the classes, as torchvision's and Hugging Face's data sets give them."""
    if getattr(data, "target_transform", None) is not None:  # the labels no longer count in them
        return []
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        feature = features.get(_keys_of_item(tuple(features))[1])
        return list(getattr(getattr(feature, "feature", feature), "names", None) or [])
    classes = getattr(data, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray):
        return []
    return [str(name[0] if isinstance(name, tuple) else name) for name in classes]  # or synonyms


@functools.lru_cache(maxsize=16)
def _keys_of_item(keys: tuple[Any, ...]) -> tuple[str | None, str | None]:
    texts = [key for key in keys if isinstance(key, str)]
    return headings.first(texts, *IMAGE_TIERS), headings.first(texts, headings.LABEL)


def _image_and_label(what: str, data: Any, row: int) -> tuple[Any, Any]:
    try:
        item = data[row]
    except Exception as error:  # the caller's own code
        message = f"Reading item {row} of {what} raised {type(error).__name__}: {error}"
        raise ResnetkitError(message) from error
    if isinstance(item, Mapping):
        image_key, label_key = _keys_of_item(tuple(item))
        if image_key is None or label_key is None:
            raise ResnetkitError(
                f"Item {row} of {what} has the keys {listing(item)}. It needs 'image' and 'label'."
            )
        item = (item[image_key], item[label_key])
    is_sequence = isinstance(item, tuple | list)
    if not is_sequence or len(item) != 2:
        actual = counted(len(item), "value") if is_sequence else f"of type {type(item).__name__}"
        raise ResnetkitError(
            f"Item {row} of {what} is {actual}, and each must be a pair of an image and its label."
        )
    return plain_image(item[0]), item[1]


def _refuse_random_images(what: str, data: Any) -> None:
    for attempt in range(REPEATED_READS if len(data) else 0):
        row = attempt % len(data)
        first = to_numpy(_image_and_label(what, data, row)[0])
        again = to_numpy(_image_and_label(what, data, row)[0])
        if hasattr(first, "tobytes") and first.tobytes() != again.tobytes():
            raise ResnetkitError(
                f"{what} gives a different image each time that an item is read. Leave out its "
                "random transforms: the recipe augments the training images, and validation needs "
                "them unchanged."
            )
