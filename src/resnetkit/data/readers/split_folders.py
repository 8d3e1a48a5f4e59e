"""Which folders are the splits of data with labels of whole images."""

from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT
from resnetkit.data.readers import names
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.readers.labelled import Labelled

SPLITS = ("train", "val", "test")


def find(root: Path, prefix: str, problems: list[Problem]) -> dict[str, str]:
    """The prefix of each split's class folders."""
    folders = entries(root / prefix)[0]
    places = {
        name: names.undoubled(root, f"{prefix}{name}/") for name in folders if names.split_of(name)
    }
    inside = {name: entries(root / place) for name, place in places.items()}
    named = _named(folders, {name: len(inner) for name, (inner, _) in inside.items()})
    # A folder named `train` that holds photos, beside `bus` and `car`, is a class.
    hold_photos = all(
        any(map(is_image, inside[name][1])) and len(inside[name][0]) < 2 for name in named
    )
    if not named or (
        hold_photos and len(named) < len(folders) and not named.keys() <= names.parts(folders)
    ):
        return {UNSPLIT: prefix}
    splits = {}
    for split in SPLITS:
        candidates = [name for name in named if named[name] == split]
        if len(candidates) > 1 and any(inside[name][0] for name in candidates):
            raise ResnetkitError(
                f"{root} has two {split} folders: {listing(candidates)}. Merge them or move one."
            )
        if candidates:
            splits[split] = places[candidates[0]]
    problems += [
        Problem("ignored", prefix + n, "not named train, val or test")
        for n in folders
        if n not in named
    ]
    return splits


def _named(folders: list[str], subfolders: dict[str, int]) -> dict[str, str]:
    """Each split folder's split. Names such as `seg_train` and `seg_test` count in pairs, above folders of classes."""
    exact = {name: SPLIT_NAMES[name.lower()] for name in subfolders if name.lower() in SPLIT_NAMES}
    parts = names.parts(folders)
    worded = {
        name: names.split_of(name) or ""
        for name, count in subfolders.items()
        if count > 1 or (name in parts and not names.is_annotation_folder(name))
    }
    if "train" in exact.values():
        return exact
    return worded | exact if {"train"} < {*worded.values(), *exact.values()} else exact


def inside_classes(
    root: Path, prefix: str, classes: dict[str, list[str]]
) -> dict[str, dict[str, list[str]]] | None:
    """Each split's classes, if every image is at CLASS/SPLIT/NAME."""
    splits: dict[str, dict[str, list[str]]] = {split: {} for split in SPLITS}
    nested = set()
    for label, images in classes.items():
        for image in images:
            _, folder, *rest = image.removeprefix(prefix).split("/")
            if not rest or folder.lower() not in SPLIT_NAMES:
                return None
            splits[SPLIT_NAMES[folder.lower()]].setdefault(label, []).append(image)
            if len(rest) > 1:
                nested.add((label, rest[0]))
    if not splits["train"]:
        return None
    if len(nested) > len(classes) > 1:
        raise ResnetkitError(
            f"{root} holds several data sets, each with its own splits: {listing(classes)}. Give one."
        )
    return splits


def of_listed(table: Path, rows: list[Labelled], problems: list[Problem]) -> list[Labelled]:
    """For one table whose images are all in split folders. Hugging Face's metadata file takes its splits from them."""
    folders = {row.name: row.name.lower().split("/")[:-1] for row in rows if row.found}
    splits = {
        name: next(filter(None, map(SPLIT_NAMES.get, own)), "") for name, own in folders.items()
    }
    if not {"train"} < set(splits.values()) <= set(SPLITS):
        return rows
    if table.stem.lower() == "metadata":
        return [replace(row, split=splits.get(row.name, "train")) for row in rows]
    detail = "its images are in train, val or test folders, but only a column named 'split' would keep those apart"
    problems.append(Problem("ignored", table.name, detail))
    return rows
