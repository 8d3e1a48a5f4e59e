"""Pairs, arrays and torch Datasets in one form: a way to fetch each image, and a list of labels."""

import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.readers import directories
from resnetkit.data.readers.python.images import is_image
from resnetkit.data.sources.python_images import to_numpy

IMAGE_KEYS = ("image", "img", "pixel_values", "path", "file")
LABEL_KEYS = ("label", "labels", "target", "class", "fine_label")
REPEATED_READS = 12  # of which a random flip changes one, all but surely


@dataclass(frozen=True)
class Examples:
    fetch: Callable[[int], Any]
    labels: list[Any]
    class_names: Sequence[str] = field(default=())
    root: str | None = None  # of an ImageFolder


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if the caller has not, the value cannot be of its type."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_pair(value: Any) -> bool:
    """An image and its label, as against the first two of a list of images."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not is_image(value[0]):
        return False
    return not (directories.is_image(value[1]) if isinstance(value[1], str) else is_image(value[1]))


def of_columns(what: str, images: Any, labels: Any) -> Examples:
    """Two sequences. A pandas Series is read by position, whatever its index."""
    images, labels = (one.to_list() if hasattr(one, "to_list") else one for one in (images, labels))
    if len(images) != len(labels):
        found = f"{counted(len(images), 'image')} and {counted(len(labels), 'label')}"
        raise ResnetkitError(f"{what} has {found}. Give one label for each.")
    return Examples(images.__getitem__, list(to_numpy(labels)))


def of_dataset(what: str, data: Any, reporter: Reporter) -> Examples:
    """Anything with a length whose items are (image, label) pairs, or dictionaries with those."""
    if is_instance(data, "torch.utils.data", "Subset") and _keeps(
        data, "torch.utils.data", "Subset"
    ):
        whole, rows = of_dataset(what, data.dataset, reporter), [int(row) for row in data.indices]
        if wrong := [row for row in rows if not -len(whole.labels) <= row < len(whole.labels)]:
            raise ResnetkitError(
                f"{what} asks for item {wrong[0]} of a Dataset of {len(whole.labels):,}."
            )
        return replace(
            whole,
            fetch=lambda row: whole.fetch(rows[row]),
            labels=[whole.labels[row] for row in rows],
        )
    if is_instance(data, "torch.utils.data", "ConcatDataset"):
        return _concatenated(what, [of_dataset(what, part, reporter) for part in data.datasets])
    if is_instance(data, "torchvision.datasets", "VisionDataset") and data.transform is not None:
        reporter.note(
            "The Dataset's transform is not used: the recipe resizes, augments and normalises the images."
        )
        data = copy.copy(data)
        data.transform = (
            (lambda image: image) if not type(data).__module__.startswith("torchvision.") else None
        )
    class_names = _class_names(data)
    if is_instance(data, "torchvision.datasets", "ImageFolder") and _keeps(
        data, "torchvision.datasets", "ImageFolder"
    ):
        paths, convert = (
            [path for path, _ in data.samples],
            data.target_transform or (lambda label: label),
        )
        if data.loader.__module__ == "torchvision.datasets.folder":
            labels = [convert(label) for _, label in data.samples]
            return Examples(paths.__getitem__, labels, class_names, os.fspath(data.root))
    if not isinstance(data, list | tuple):
        _refuse_random_images(what, data)
    labels = [_image_and_label(what, data, row)[1] for row in range(len(data))]
    return Examples(lambda row: _image_and_label(what, data, row)[0], labels, class_names)


def _keeps(data: Any, module: str, name: str) -> bool:
    """Whether the data reads its items as that class does, and not in a way of a subclass's own."""
    return type(data).__getitem__ is getattr(sys.modules[module], name).__getitem__


def _concatenated(what: str, parts: list[Examples]) -> Examples:
    if len({tuple(part.class_names) for part in parts}) > 1:
        raise ResnetkitError(
            f"The parts of {what} have different classes, so one number means several. Give pairs."
        )
    places = [(part, row) for part in parts for row in range(len(part.labels))]
    labels = [part.labels[row] for part, row in places]
    return Examples(lambda at: places[at][0].fetch(places[at][1]), labels, parts[0].class_names)


def _class_names(data: Any) -> list[str]:
    """As torchvision's and Hugging Face's data sets give them."""
    if (
        getattr(data, "target_transform", None) is not None
    ):  # the labels no longer count in `classes`
        return []
    if isinstance(features := getattr(data, "features", None), Mapping):
        feature = next((features[key] for key in LABEL_KEYS if key in features), None)
        return list(getattr(getattr(feature, "feature", feature), "names", None) or [])
    classes = getattr(data, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray):
        return []
    return [
        str(name[0] if isinstance(name, tuple) else name) for name in classes
    ]  # ImageNet's have synonyms


def _image_and_label(what: str, data: Any, row: int) -> tuple[Any, Any]:
    try:
        item = data[row]
    except Exception as error:  # the caller's own code
        raise ResnetkitError(
            f"Reading item {row} of {what} raised {type(error).__name__}: {error}"
        ) from error
    if isinstance(item, Mapping):
        image, label = (
            next((key for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
        if image is None or label is None:
            raise ResnetkitError(
                f"Item {row} of {what} has the keys {listing(item)}. It needs 'image' and 'label'."
            )
        item = item[image], item[label]
    if not isinstance(item, tuple | list) or len(item) != 2:
        found = (
            counted(len(item), "value")
            if isinstance(item, tuple | list)
            else f"of type {type(item).__name__}"
        )
        raise ResnetkitError(
            f"Item {row} of {what} is {found}, and each must be a pair of an image and its label."
        )
    return plain_image(item[0]), item[1]


def plain_image(image: Any) -> Any:
    """The hub's data sets give an undecoded image as a dictionary."""
    return image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image


def _refuse_random_images(what: str, data: Any) -> None:
    for read in range(REPEATED_READS if len(data) else 0):
        one, other = (to_numpy(_image_and_label(what, data, read % len(data))[0]) for _ in range(2))
        if hasattr(one, "tobytes") and one.tobytes() != other.tobytes():
            raise ResnetkitError(
                f"{what} gives a different image each time that an item is read. Leave out its random transforms: "
                "the recipe augments the training images, and validation needs them unchanged."
            )
