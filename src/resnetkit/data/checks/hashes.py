"""Recognising the files that a model was trained on, wherever they have moved and whatever they are now called."""

import hashlib
from collections.abc import Collection, Iterable, Set

import numpy as np

from resnetkit.config import training_record
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.sources.protocol import ImageSource


def length(source: ImageSource, name: str) -> str:
    """The start of the file's hash, which is known without reading it. Like the hash, it is empty for a lost file."""
    try:
        return str(source.length(name))
    except OSError:  # the decoder reports it
        return ""


def file_hash(source: ImageSource, name: str, lengths: Collection[str] | None = None) -> str:
    """The file's length and digest. It is not read unless its length is among `lengths`."""
    if not (size := length(source, name)) or (lengths is not None and size not in lengths):
        return ""
    try:
        with source.open(name) as file:
            return f"{size}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"  # type: ignore[call-overload]
    except OSError:
        return ""


def of_split(split: Split) -> list[str]:
    return [file_hash(split.source, name) for name in split.names]


def by_name(dataset: Dataset) -> dict[str, str]:
    """Return the hash of every image that can be read."""
    file_hashes: dict[str, str] = {}
    for split in dataset.splits.values():
        file_hashes |= {
            name: own for name, own in zip(split.names, of_split(split), strict=True) if own
        }
    return file_hashes


def is_among(source: ImageSource, name: str, digests: Set[str]) -> bool:
    """Return whether the image has one of a training record's `digests`."""
    return bool(digests) and training_record.digest(file_hash(source, name)) in digests


def among(split: Split, digests: Collection[str]) -> np.ndarray:
    """A mask of the images that have one of `digests`."""
    known = set(digests)
    return np.array([is_among(split.source, name, known) for name in split.names], dtype=bool)


def in_groups_of(split: Split, others: Iterable[Split], digests: Collection[str]) -> np.ndarray:
    """A mask of the images whose group has an image with one of `digests`, in any of `others`."""
    wanted, found = {split.groups[name] for name in split.names if name in split.groups}, set()
    for other in others if wanted else ():
        related = other.where(
            np.array([other.groups.get(name) in wanted for name in other.names], dtype=bool)
        )
        found |= {related.groups[name] for name in related.where(among(related, digests)).names}
    return np.array([split.groups.get(name) in found for name in split.names], dtype=bool)
