"""Recognising the labels that `predict` wrote. They can be trained on, but a score against them would only be the
agreement of two models.

A table of predictions is known by its columns. A folder from `--sort` or `--dataset` is meant to be corrected, so it
has a seal that lists its files. Its labels count as predictions until one of those is edited, moved or deleted.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.core.files import Versioned, read_json, write_json
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers.directories import is_image, walk

SEAL, SEAL_FORMAT = ".predictions.json", 1
TABLE_LAYOUT = "table of predictions"
TABLE_COLUMNS = ["path", "label", "score", "error"]  # which every table that `predict` writes begins with
REMEDY = f"Once you have checked them, delete the table's column 'score', or the folder's {SEAL}."


@dataclass(frozen=True)
class _Seal(Versioned):
    files: dict[str, str]  # by relative path, a label file's SHA-256; for an image it is empty


def seal(folder: Path) -> None:
    """Record what `predict` has just written into `folder`."""
    if files := {name: _digest(folder / name) for name in walk(folder)}:
        write_json(folder / SEAL, _Seal(SEAL_FORMAT, files))


def marked(dataset: Dataset, path: Path) -> Dataset:
    """Return the data that was read from `path`, with its labels marked if they are predictions."""
    folders = [path] if path.is_dir() else list(path.absolute().parents)[:2]
    if dataset.layout != TABLE_LAYOUT and not any(map(_is_as_written, folders)):
        return dataset
    splits = {name: replace(split, unscored=frozenset(split.names)) for name, split in dataset.splits.items()}
    return replace(dataset, splits=splits)


def _is_as_written(folder: Path) -> bool:
    if not (folder / SEAL).is_file():
        return False
    read_json(folder / SEAL, Versioned).require(SEAL_FORMAT, "seal", folder / SEAL)
    files = read_json(folder / SEAL, _Seal).files
    present = set(walk(folder))
    return all(name in present and _digest(folder / name) == digest for name, digest in files.items())


def _digest(file: Path) -> str:
    return "" if is_image(file.name) else hashlib.sha256(file.read_bytes()).hexdigest()
