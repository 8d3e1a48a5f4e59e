"""Recognising the files that a model was trained on, whatever they are now called, and wherever.

A file's *hash* is its length and a checksum. A model's training record keeps a shorter *digest* of
each hash.
"""

import hashlib
from collections.abc import Collection, Iterable, Set

import numpy as np

from resnetkit.config import training_record
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.sources.protocol import ImageSource


def length(source: ImageSource, name: str) -> str:
    """Return the start of the file's hash, which needs no reading. It is empty for a lost file."""
    try:
        return str(source.length(name))
    except OSError:  # the decoder reports it
        return ""


def file_hash(source: ImageSource, name: str, lengths: Collection[str] | None = None) -> str:
    """Return the file's hash. It is empty for a lost file, and one that has none of `lengths`."""
    file_length = length(source, name)
    if not file_length or (lengths is not None and file_length not in lengths):
        return ""
    try:
        with source.open(name) as file:
            checksum = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    except OSError:
        return ""
    return f"{file_length}-{checksum.hexdigest()[:16]}"


def of_split(split: Split) -> list[str]:
    """Return the hash of each image."""
    return [file_hash(split.source, name) for name in split.names]


def by_name(dataset: Dataset) -> dict[str, str]:
    """Return the hash of every image that can be read."""
    hashes = {}
    for split in dataset.splits.values():
        for name, image_hash in zip(split.names, of_split(split), strict=True):
            if image_hash:
                hashes[name] = image_hash
    return hashes


def is_among(source: ImageSource, name: str, digests: Set[str]) -> bool:
    """Return whether the image has one of a training record's `digests`."""
    return bool(digests) and training_record.digest(file_hash(source, name)) in digests


def among(split: Split, digests: Collection[str]) -> np.ndarray:
    """Return a mask of the images that have one of `digests`."""
    known = set(digests)
    return np.array([is_among(split.source, name, known) for name in split.names], dtype=bool)


def in_groups_of(split: Split, others: Iterable[Split], digests: Collection[str]) -> np.ndarray:
    """Return a mask of the images whose group, in any of `others`, has one of `digests`."""
    groups = {split.groups[name] for name in split.names if name in split.groups}
    known = set(digests)
    learnt_groups = set()
    for other in others:
        for name in other.names:
            group = other.groups.get(name)
            if group in groups and is_among(other.source, name, known):
                learnt_groups.add(group)
    return np.array([split.groups.get(name) in learnt_groups for name in split.names], dtype=bool)
