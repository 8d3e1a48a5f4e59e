"""Well-known data sets whose labels are in text files of their own design."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers import labelled
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.directories import entries, is_image, walk
from resnetkit.data.readers.labelled import Labelled
from resnetkit.data.readers.text import read_text
from resnetkit.data.sources.files import Files

Rows = Iterator[tuple[str, str, str]]  # an image's path, its class and its split


def _pairs(path: Path) -> dict[str, str]:
    """The first word of each line, and the rest of it."""
    pairs = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (words := line.split(maxsplit=1)) and not line.startswith("#"):
            if len(words) < 2 or words[0] in pairs:
                raise ResnetkitError(
                    f"{path}, line {number}: a repeated or empty entry. Copy the file again."
                )
            pairs[words[0]] = words[1].strip()
    return pairs


def _cub(root: Path) -> Rows:
    labels, in_train, classes = (
        _pairs(root / f"{name}.txt")
        for name in ("image_class_labels", "train_test_split", "classes")
    )
    for number, image in _pairs(root / "images.txt").items():
        if labels.get(number) not in classes or in_train.get(number) not in ("0", "1"):
            raise ResnetkitError(
                f"The lists in {root} give no class or no split for image {number}. Copy them again."
            )
        yield (
            f"images/{image}",
            classes[labels[number]],
            "train" if in_train[number] == "1" else "test",
        )


def _pets(root: Path) -> Rows:
    for file, split in (("trainval", "train"), ("test", "test")):
        for name in _pairs(root / f"annotations/{file}.txt"):
            yield f"images/{name}.jpg", name.rpartition("_")[0] or name, split


def _tiny_imagenet(root: Path) -> Rows:
    for folder in entries(root / "train")[0]:
        yield from (
            (name, folder, "train") for name in walk(root, f"train/{folder}/") if is_image(name)
        )
    for name, rest in _pairs(root / "val/val_annotations.txt").items():
        yield f"val/images/{name}", rest.split()[0], "val"


def _aircraft(root: Path) -> Rows:
    for split in ("train", "val", "test"):
        for name, variant in _pairs(root / f"images_variant_{split}.txt").items():
            yield f"images/{name}.jpg", variant, split


# Each layout's reader; the paths that show it; and paths that it leaves unread, with the reason.
LAYOUTS: dict[str, tuple[Callable[[Path], Rows], tuple[str, ...], dict[str, str]]] = {
    "CUB-200": (
        _cub,
        ("image_class_labels.txt", "images.txt", "train_test_split.txt", "classes.txt"),
        {"bounding_boxes.txt": "only the classes of whole images are read"},
    ),
    "Oxford-IIIT Pet": (
        _pets,
        ("annotations/list.txt", "annotations/trainval.txt", "annotations/test.txt", "images"),
        {
            "annotations/xmls": "boxes, which --task detect reads",
            "annotations/trimaps": "semantic masks are not read",
        },
    ),
    "Tiny ImageNet": (
        _tiny_imagenet,
        ("val/val_annotations.txt", "val/images", "train"),
        {"test": "it has no labels, so it is left out"},
    ),
    "FGVC-Aircraft": (
        _aircraft,
        ("images_variant_train.txt", "images_variant_val.txt", "images_variant_test.txt"),
        {"images_box.txt": "only the variants of whole images are read"},
    ),
}


def claim(path: Path, request: Request) -> Claim | None:
    for layout, (_, signs, _) in LAYOUTS.items():
        # Users often sort Tiny ImageNet's validation images into class folders, and leave val/images/ empty.
        if all(
            (path / sign).is_file() or ((path / sign).is_dir() and any(entries(path / sign)))
            for sign in signs
        ):
            return Claim(
                layout,
                signs[0],
                functools.partial(_read, path, layout),
                strength=Strength.SIGNATURE,
            )
    return None


def _read(root: Path, layout: str) -> Dataset:
    read, _, unread = LAYOUTS[layout]
    rows = [
        Labelled(name, [tidy(label)], split, (root / name).is_file())
        for name, label, split in read(root)
    ]
    problems = [
        Problem("ignored", name, reason)
        for name, reason in unread.items()
        if (root / name).exists()
    ]
    return labelled.assemble(root, rows, Files(root), None, problems)
