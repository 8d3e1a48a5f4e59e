"""Recognising the labels that `predict` wrote. They can be trained on, but a score against them would only be the
agreement of two models.

A table of predictions is known by its columns. A folder from `--sort` or `--dataset` is meant to be corrected, so it
has a seal that lists its files. Its labels count as predictions until one of those is edited, moved or deleted, or a
label file is added.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.core.files import Versioned, read_json, write_json
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers.directories import entries, is_image, walk
from resnetkit.data.readers.names import SORTED_UNFAMILIAR, SORTED_UNLABELLED

SEAL, SEAL_FORMAT = ".predictions.json", 1
LABEL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".txt", ".xml")
REMEDY = f"Once you have checked them, delete the table's column 'score', or the folder's {SEAL}."


@dataclass(frozen=True)
class _Seal(Versioned):
    files: dict[str, str]  # by relative path, a label file's SHA-256; for an image it is empty


def has_their_columns(header: Sequence[str]) -> bool:
    """Return whether a table has the columns that `predict` writes, in any order and letter case."""
    return {"path", "label", "score"} <= {heading.strip().lower() for heading in header}


def marked(dataset: Dataset, names: Collection[str]) -> Dataset:
    """Return the data with the labels of these images marked as predictions."""
    if not names:
        return dataset
    splits = {
        where: replace(split, unscored=split.unscored.union(names))
        for where, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)


def seal(folder: Path) -> None:
    """Record what `predict` has just written into `folder`."""
    unused = (
        f"{SORTED_UNFAMILIAR}/",
        f"{SORTED_UNLABELLED}/",
    )  # so deleting these corrects nothing
    if files := {
        name: _digest(folder / name) for name in walk(folder) if not name.startswith(unused)
    }:
        write_json(folder / SEAL, _Seal(SEAL_FORMAT, files))


def marked_by_seals(dataset: Dataset, path: Path) -> Dataset:
    """Return the data that was read from `path`, with the images of any folder that is still sealed marked.

    Such a folder is `path`, one just inside it, or one that holds the label file `path`.
    """
    path = path.resolve()
    folders = (
        [path, *(path / name for name in entries(path)[0])] if path.is_dir() else path.parents[:2]
    )
    sealed = list(filter(_is_as_written, folders))
    names = []
    for split in dataset.splits.values() if sealed else ():
        for name in split.names:
            file = split.source.path(name)
            if file and any(map(file.resolve().is_relative_to, sealed)):
                names.append(name)
    return marked(dataset, names)


def _is_as_written(folder: Path) -> bool:
    if not (folder / SEAL).is_file():
        return False
    read_json(folder / SEAL, Versioned).require(SEAL_FORMAT, "seal", folder / SEAL)
    written, present = read_json(folder / SEAL, _Seal).files, set(walk(folder))
    if any(name.lower().endswith(LABEL_SUFFIXES) for name in present - written.keys()):
        return False
    return all(
        name in present and _digest(folder / name) == digest for name, digest in written.items()
    )


def _digest(file: Path) -> str:
    return "" if is_image(file.name) else hashlib.sha256(file.read_bytes()).hexdigest()
