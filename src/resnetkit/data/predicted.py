"""Recognising the labels that `predict` wrote.

They can be trained on, but a score against them would only be the agreement of two models. A table
of predictions is known by its columns. A folder from `--sort` or `--dataset` is meant to be
corrected, so it has a seal that lists its files. Its labels count as predictions until one of
those is edited, moved or deleted, or a label file is added.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.core.files import Versioned, read_json, write_json
from resnetkit.data import vocabulary
from resnetkit.data.dataset import Dataset
from resnetkit.data.tree import Tree, is_image

SEAL, SEAL_FORMAT = ".predictions.json", 1
LABEL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".txt", ".xml")
MASK_KEY = "resnetkit classes"  # of the text in a mask's PNG, which has a class on each line
REMEDY_FOR_SCORING = (
    f"Once you have checked them, delete the table's column 'score', or the folder's {SEAL}; "
    "or save masks again without their metadata."
)


@dataclass(frozen=True)
class _Seal(Versioned):
    files: dict[str, str]  # by name, a label file's SHA-256; for an image it is empty


def has_their_columns(header: Sequence[str]) -> bool:
    """Return whether a table has the columns that `predict` writes, in any order and case."""
    return {"path", "label", "score"} <= {heading.strip().lower() for heading in header}


def seal(folder: Path) -> None:
    """Record what `predict` has just written into `folder`."""
    # Deleting the images that were given no label corrects nothing.
    unlabelled = (f"{vocabulary.SORTED_UNFAMILIAR}/", f"{vocabulary.SORTED_UNLABELLED}/")
    names = [name for name in Tree(folder).walk() if not name.startswith(unlabelled)]
    if names:
        digests = {name: _digest(folder / name) for name in names}
        write_json(folder / SEAL, _Seal(SEAL_FORMAT, digests))


def marked_by_seals(dataset: Dataset, tree: Tree) -> Dataset:
    """Return the data that was read from `tree`, with the images of sealed folders unscored.

    Such a folder is the tree's own, one just inside it, or one that holds the given label file.
    """
    path = tree.path.resolve()
    folders = list(path.parents[:2]) if tree.file else [path, *map(path.joinpath, tree.folders())]
    sealed = [folder for folder in folders if _is_as_written(folder)]
    if not sealed:
        return dataset
    splits = {}
    for split_name, split in dataset.splits.items():
        unscored = set(split.unscored)
        for name in split.names:
            file = split.source.path(name)
            if file and any(map(file.resolve().is_relative_to, sealed)):
                unscored.add(name)
        splits[split_name] = replace(split, unscored=frozenset(unscored))
    return replace(dataset, splits=splits)


def _is_as_written(folder: Path) -> bool:
    if not (folder / SEAL).is_file():
        return False
    read_json(folder / SEAL, Versioned).require(SEAL_FORMAT, "seal", folder / SEAL)
    written, present = read_json(folder / SEAL, _Seal).files, set(Tree(folder).walk())
    if any(name.lower().endswith(LABEL_SUFFIXES) for name in present - written.keys()):
        return False
    return all(name in present and _digest(folder / name) == written[name] for name in written)


def _digest(file: Path) -> str:
    return "" if is_image(file.name) else hashlib.sha256(file.read_bytes()).hexdigest()
