"""Signs in the files themselves that a set of folders is not one for each class."""

import contextlib
import itertools
import re
from pathlib import Path

from resnetkit.core.errors import UnreadableImage, listing
from resnetkit.core.problems import Problem
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset
from resnetkit.data.decode import decode, measure

SAMPLED = 8  # images of a class
MOST_FOLDERS = 4  # of images and their kinds of mask
MOST_MASK_COLOURS = 64
MASK_WORDS = re.compile(
    r"mask|annot|ground.?truth|label|seg|matt(e|ing)|trimap|alpha|(?<![a-z])gt(?![a-z])", re.I
)
MASK_ENDING = re.compile(r"[-_. ](mask|seg\w*|gt|labels?|matte|alpha|l|m)$", re.IGNORECASE)
LABEL_KEYS = "label|class|class_name|category|species|diagnosis"
STATED_LABEL = re.compile(
    rf'"(?:{LABEL_KEYS})"\s*:\s*"([^"]+)"|<(?:{LABEL_KEYS})>([^<]+)<', re.IGNORECASE
)
HEAD_BYTES = 4000

TO_INSTANCES = (
    "resnetkit finds separate objects, and does not label each pixel. Convert the objects to COCO."
)
IF_CLASSES = "If the folders are the classes after all, list the images in a table with the columns image and label."


def objection(root: Path, dataset: Dataset, masks: list[Problem]) -> str | None:
    """The message to refuse with. `masks` are the files and folders inside the classes that were left out as masks."""
    split = next(iter(dataset.splits.values()))
    images: dict[str, list[str]] = {}
    for name, label in zip(split.names, split.labels.tolist(), strict=True):
        images.setdefault(dataset.classes[label], []).append(name)
    for own, other in itertools.permutations(images if len(images) <= MOST_FOLDERS else (), 2):
        if _are_masks(root, own, images[own], images[other]):
            return f"{root} looks like semantic masks: '{own}' holds those of '{other}'. {TO_INSTANCES} {IF_CLASSES}"
    with_masks = {part for problem in masks for part in problem.path.split("/")}
    if len(images) > 2 and all(
        name in with_masks and re.search(r"\D.*\d|\d.*\D", name) for name in images
    ):
        return (
            f"{root} looks like images with masks, in a folder for each case ({listing(images, 3)}). "
            f"Convert the objects to COCO. {IF_CLASSES}"
        )
    if sidecar := _disagreeing_sidecar(root, dataset, images):
        return (
            f"Files such as {root / sidecar} label the images, but not as their folders do. List the images in a table "
            "with the columns image and label, with the labels that you mean."
        )
    return None


def _spread(names: list[str]) -> list[str]:
    return names[:: len(names) // SAMPLED + 1]


def _are_masks(root: Path, folder: str, own: list[str], others: list[str]) -> bool:
    """Each has the name and the size of one of `others`, and looks like a mask where that one does not."""
    by_stem = {Path(name).stem: name for name in others}
    stems = ((name, Path(name).stem) for name in _spread(own))
    pairs = [
        (name, by_stem.get(stem) or by_stem.get(MASK_ENDING.sub("", stem))) for name, stem in stems
    ]
    named = bool(MASK_WORDS.search(folder))
    with contextlib.suppress(UnreadableImage):
        return all(
            image is not None
            and measure(root / mask)[0] == measure(root / image)[0]
            and _is_flat(root / mask, named)
            and not _is_flat(root / image, named)
            for mask, image in pairs
        ) and (named or any(len(_colours(root / mask)) > 1 for mask, _ in pairs))
    return False


def _colours(path: Path) -> list[int]:
    """How many pixels have each colour, commonest first. Empty if there are more than greyscale has."""
    return sorted((count for count, _ in decode(path).getcolors(256) or ()), reverse=True)


def _is_flat(path: Path, soft_edges: bool) -> bool:
    counts = _colours(path)
    return bool(counts) and (
        len(counts) <= MOST_MASK_COLOURS or (soft_edges and 2 * sum(counts[:2]) > sum(counts))
    )


def _disagreeing_sidecar(root: Path, dataset: Dataset, images: dict[str, list[str]]) -> str | None:
    """A JSON or XML file beside an image, if such files give the images of one folder different labels."""
    beside = {problem.path for problem in dataset.problems}
    known = set(map(class_names.loose, dataset.classes))
    for names in itertools.islice(images.values(), SAMPLED):
        files = [
            name.rpartition(".")[0] + suffix
            for name in _spread(names)
            for suffix in (".json", ".xml")
        ]
        stated = {
            file: label
            for file in files
            if file in beside and (label := _stated_label(root / file))
        }
        if len(set(stated.values())) > 1 and known.isdisjoint(stated.values()):
            return next(iter(stated))
    return None


def _stated_label(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        if found := STATED_LABEL.search(file.read(HEAD_BYTES)):
            return class_names.loose(found[1] or found[2])
    return None
