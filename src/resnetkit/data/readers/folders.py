"""One folder for each class, with or without train, val and test folders above them."""

import re
from itertools import filterfalse
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import UNSPLIT, Dataset, Split
from resnetkit.data.readers import names, not_class_folders, split_folders
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.directories import entries, is_image, walk
from resnetkit.data.readers.labelled import unlabelled_split
from resnetkit.data.sources.files import Files

LAYOUT = "class folders"
MASK_FILE = re.compile(r"(.*)_mask(?:_\d+)?\.\w+", re.IGNORECASE)
MASK_FOLDER_DETAIL, MASK_FILE_DETAIL = (
    "annotations, not images",
    "named as the mask of another image",
)
NO_CLASS = {
    "unknown",
    "none",
    "0",
}  # what the only folder of a test split is called, so that loaders accept it

Classes = dict[str, list[str]]  # each class's images


def claim(path: Path, request: Request) -> Claim | None:
    if not path.is_dir():
        return None
    dataset, (inner, files) = read(path), entries(path)
    sure = dataset is not None and len(dataset.classes) > 1
    if (
        dataset is None
        and len(inner) > 1
        and len(images := list(filter(names.is_image_folder, inner))) == 1
    ):
        # The classes may be inside images/. With annotations beside it, those folders are more likely scenes.
        annotated = any(map(names.is_annotation_folder, inner)) or any(
            map(names.may_hold_labels, files)
        )
        dataset = None if annotated else read(path, f"{images[0]}/")
    if dataset is None:
        return None
    if request.label_separator:
        request.reporter.note(
            "Each class folder is one label. --label-separator applies only to tables."
        )
    strength = Strength.FOLDER_NAMES if sure else Strength.HINT
    return Claim(
        LAYOUT,
        listing(dataset.classes, 3),
        lambda: _unless_refused(path, dataset),
        strength=strength,
    )


def _unless_refused(root: Path, dataset: Dataset) -> Dataset:
    masks = [
        problem
        for problem in dataset.problems
        if problem.detail in (MASK_FOLDER_DETAIL, MASK_FILE_DETAIL)
    ]
    if objection := not_class_folders.objection(root, dataset, masks):
        raise ResnetkitError(objection)
    return dataset


def read(root: Path, prefix: str = "") -> Dataset | None:
    problems: list[Problem] = []
    places = split_folders.find(root, prefix, problems)
    listed = {split: _list_classes(root, place, problems) for split, place in places.items()}
    for split in ("val", "test"):
        own, trained = listed.get(split, {}), listed.get("train", {})
        if len(own) == 1 and trained and not own.keys() & trained and min(own).lower() in NO_CLASS:
            problems.append(
                unlabelled_split(places[split].rstrip("/"), len(listed.pop(split)[min(own)]))
            )
    if listed.get(UNSPLIT):
        listed = split_folders.inside_classes(root, prefix, listed[UNSPLIT]) or listed
    if not (listed := {split: files for split, files in listed.items() if files}):
        return None
    classes: list[str] = []
    splits = {}
    for split, files in listed.items():
        positions = class_names.match(list(files), classes)
        for index, name in enumerate(files):
            if positions[index] < 0:
                positions[index] = len(classes)
                classes.append(name)
        labels = np.repeat(
            np.array(positions, dtype=np.int64), [len(images) for images in files.values()]
        )
        splits[split] = Split(
            [name for images in files.values() for name in images], labels, Files(root)
        )
    for split in listed.keys() & places.keys() & {UNSPLIT, "train"}:
        problems += _wrong_level(root, places[split], listed[split])
    return Dataset(root, tuple(classes), splits, problems)


def _wrong_level(root: Path, prefix: str, classes: Classes) -> list[Problem]:
    """Signs that the classes are the folders one level further down."""
    inner = []  # for each class, the folders in it; with "" if some of its images are in none
    for images in classes.values():
        paths = {name.removeprefix(prefix).rpartition("/")[0] for name in images}
        inner.append(
            {next(filterfalse(names.is_image_folder, path.split("/")[1:]), "") for path in paths}
        )
    shared, every = sorted(set.intersection(*inner) - {""}), set.union(*inner)
    # Folders of patients, videos or days have numbers in their names, and those of classes seldom do.
    worded = len(every) > len(classes) and all(re.fullmatch(r"\D+", name) for name in every)
    if len(classes) < 2 or not (len(shared) > 1 or worded):
        return []
    held = (
        f"each holds {listing(shared)}"
        if len(shared) > 1
        else f"they hold {listing(sorted(every))}"
    )
    detail = (
        f"its folders {listing(classes)} are taken as the classes, though {held}. If those inside are the classes, "
        "give one outer folder as DATA, or move the inner ones up"
    )
    detail += "" if prefix else ". If the outer ones are splits, name them train, val and test"
    return [Problem("similar-classes", prefix.rstrip("/") or root.resolve().name, detail)]


def _list_classes(root: Path, prefix: str, problems: list[Problem]) -> Classes:
    folders, files = entries(root / prefix)
    loose = [prefix + name for name in files if is_image(name)]
    if prefix and loose and not folders:
        problems.append(unlabelled_split(prefix.rstrip("/"), len(loose)))
        return {}
    problems += [Problem("unlabelled", name, "not in a class folder") for name in loose]
    classes: Classes = {}
    parts = names.parts(folders)
    for folder in folders:
        if folder in parts:
            problems.append(
                Problem(
                    "ignored",
                    prefix + folder,
                    "its name is that of a part of a layout, not a class",
                )
            )
        elif images := _images(root, prefix, folder, problems):
            classes.setdefault(class_names.tidy(folder), []).extend(images)
        else:
            problems.append(Problem("ignored", prefix + folder, "a class folder with no images"))
    return classes


def _images(root: Path, prefix: str, folder: str, problems: list[Problem]) -> list[str]:
    """A class's images, without the masks that come with them."""
    place = f"{prefix}{folder}/"
    annotations = tuple(
        f"{place}{n}/"
        for n in names.parts(entries(root / place)[0])
        if names.is_annotation_folder(n)
    )
    problems += [
        Problem("ignored", name.rstrip("/"), MASK_FOLDER_DETAIL) for name in sorted(annotations)
    ]
    found = list(walk(root, place, frozenset({root.resolve(), (root / prefix).resolve()})))
    stems = {name.rpartition(".")[0] for name in found}
    images = []
    for name in found:
        if name.startswith(annotations):
            continue
        if not is_image(name):
            problems.append(Problem("ignored", name, "not a supported kind of image"))
        elif (mask := MASK_FILE.fullmatch(name)) and mask[1] in stems:
            problems.append(Problem("ignored", name, MASK_FILE_DETAIL))
        else:
            images.append(name)
    return images
