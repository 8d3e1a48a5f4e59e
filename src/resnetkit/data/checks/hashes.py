"""Recognising the files that a model was trained on, wherever they have moved and whatever they are now called."""

import hashlib
from collections.abc import Collection, Iterable

import numpy as np

from resnetkit.core.problems import Problem
from resnetkit.data.dataset import Split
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


def of(split: Split) -> list[str]:
    return [file_hash(split.source, name) for name in split.names]


def among(split: Split, hashes: Collection[str]) -> np.ndarray:
    """A mask of the images whose files have one of `hashes`."""
    if not hashes or split.source.in_memory:
        return np.zeros(len(split), dtype=bool)
    known, lengths = set(hashes), {one.partition("-")[0] for one in hashes}
    return np.array([file_hash(split.source, name, lengths) in known for name in split.names], dtype=bool)


def in_groups_of(split: Split, others: Iterable[Split], hashes: Collection[str]) -> np.ndarray:
    """A mask of the images whose group has a file with one of `hashes`, in any of `others`."""
    wanted, found = {split.groups[name] for name in split.names if name in split.groups}, set()
    for other in others if wanted else ():
        related = other.where(np.array([other.groups.get(name) in wanted for name in other.names], dtype=bool))
        found |= {related.groups[name] for name in related.where(among(related, hashes)).names}
    return np.array([split.groups.get(name) in found for name in split.names], dtype=bool)


def leaks(split: Split, seen: np.ndarray, what: str = "this file") -> list[Problem]:
    detail = f"the model has been trained on {what}, which flatters the score"
    return [Problem("leak", name, detail) for name in split.where(seen).names]
