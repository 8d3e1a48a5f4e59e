"""Recognising the files that a model was trained on, wherever they have moved and whatever they are now called."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from resnetkit.data.dataset import Split
from resnetkit.results import Problem


def _stamp(path: Path, lengths: Collection[str] | None = None) -> str:
    """The file's length and digest. It is not read unless its length is among `lengths`."""
    try:
        length = str(path.stat().st_size)
        if lengths is not None and length not in lengths:
            return ""
        with path.open("rb") as file:
            return f"{length}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    except OSError:  # the decoder reports it
        return ""


def of(split: Split) -> set[str]:
    return {_stamp(split.root / name) for name in split.names} - {""}


def among(split: Split, stamps: Collection[str]) -> np.ndarray:
    """A mask of the images whose files have one of `stamps`."""
    if not stamps or split.pixels is not None:
        return np.zeros(len(split), dtype=bool)
    known, lengths = set(stamps), {stamp.partition("-")[0] for stamp in stamps}
    return np.array([_stamp(split.root / name, lengths) in known for name in split.names], dtype=bool)


def leaks(split: Split, seen: np.ndarray) -> list[Problem]:
    detail = "the model has been trained on this file, which flatters the score"
    return [Problem("leak", name, detail) for name in split.where(seen).names]
