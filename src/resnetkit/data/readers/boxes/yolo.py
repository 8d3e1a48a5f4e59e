"""YOLO: a text file for each image, in `labels/` or beside it. This module pairs the images with those files."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.readers.boxes import class_lists, documents, paths, yolo_config, yolo_rows
from resnetkit.data.readers.boxes.listing import LabelledImage, Listing
from resnetkit.data.readers.boxes.yolo_config import Config
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import entries, is_image, walk

LABEL_FOLDERS = ("labels", "labeltxt")  # the second is DOTA's, and Roboflow's for oriented boxes
DARKNET_FOLDERS = ("obj_train_data", "obj")
FILES_PROBED = 50

Splits = dict[str, str | None]  # each image's split


def read(path: Path, request: Request) -> Listing | None:
    reporter = request.reporter
    if path.is_dir():
        root, files = path, [path / name for name in paths.files(path, *yolo_config.SUFFIXES)]
    else:
        root, files = path.parent, [path] if path.suffix.lower() in yolo_config.SUFFIXES else []
    configs = [config for file in files if (config := yolo_config.read(file, reporter))]
    configs = [config for config in configs if config.path.suffix.lower() != ".data"] or configs
    if len(configs) > 1:
        names = listing(config.path.name for config in configs)
        raise ResnetkitError(
            f"{root} has several YOLO files, {names}. Give the path of one as DATA."
        )
    if not configs and not path.is_dir():
        if files:
            raise ResnetkitError(
                f"{path} is not a YOLO data file, which lists the classes under 'names'."
            )
        return None
    found, config = Listing(root, "YOLO"), next(iter(configs), None)
    images = (_configured(found, config, reporter) if config else {}) or dict(_conventional(root))
    if (
        config and not images
    ):  # it names only the classes, and the images are in folders of any name
        images = {name: paths.split_of_folders(name) for name in walk(root) if is_image(name)}
    labels = _label_files(root, images)
    if not config:
        if not any(
            _has_rows(root / name) for name in list(filter(None, labels.values()))[:FILES_PROBED]
        ):
            return None
        images = _with_lists(root, images, reporter)
        labels = _label_files(root, images)
    found.label_files = [config.path.name] if config else list(filter(None, labels.values()))
    # Class folders may have label files beside their images, but not a YOLO data file and folders of labels too.
    apart = (
        paths.folder_of(file) != paths.folder_of(image) for image, file in labels.items() if file
    )
    found.rules_out_folders = config is not None and any(apart)
    _add(found, images, labels, config, reporter)
    return found


def _configured(found: Listing, config: Config, reporter: Reporter) -> Splits:
    images: Splits = {}
    for split, place in config.places:
        listed = yolo_config.images(found.root, config.base, place, reporter)
        if listed is None and split == "train" and config.path.suffix.lower() != ".data":
            raise ResnetkitError(
                f"{config.path} names '{place}' for {split}, and there is no such path. Correct it."
            )
        if listed is None:
            found.report("missing", f"{place}/", "listed, but not found")
        for name in listed or ():
            # Some exports give the training folder again as `val`. A split of our own is then held out.
            images[name] = min(images.get(name) or split, split, key=("train", "val", "test").index)
    if config.path.suffix.lower() == ".data" and set(images.values()) == {"train"}:
        # Darknet needs a list named `train` even for data that is not split, so then the folders decide.
        by_folder = dict(_conventional(found.root))
        return by_folder if by_folder.keys() == images.keys() else images
    return images


def _conventional(root: Path) -> Iterator[tuple[str, str | None]]:
    for place in paths.places(root):
        folder = paths.child(root / place, (*paths.IMAGE_FOLDERS, *DARKNET_FOLDERS))
        names = (
            walk(root, f"{place}{folder}/")
            if folder
            else (place + name for name in entries(root / place)[1])
        )
        yield from ((name, paths.split_of_folders(name)) for name in names if is_image(name))


def _with_lists(root: Path, images: Splits, reporter: Reporter) -> Splits:
    """Darknet's train.txt and test.txt give the splits, where they list images for more than one."""
    listed: Splits = {}
    for name in sorted(paths.files(root, ".txt"), key=lambda name: paths.split_in(name) == "train"):
        if split := SPLIT_NAMES.get(paths.stem(name).lower()):
            listed |= dict.fromkeys(
                filter(is_image, yolo_config.images(root, "", name, reporter) or ()), split
            )
    return (
        images | listed
        if len({split for name, split in listed.items() if name in images}) > 1
        else images
    )


def _label_files(root: Path, images: Splits) -> dict[str, str | None]:
    @functools.cache
    def texts(folder: str) -> dict[str, str]:
        """The label files for the images of `folder`, by stem."""
        homes, parts = [folder], folder.split("/")
        for at, part in enumerate(parts):
            above = root.joinpath(*parts[:at])
            if part.lower() in paths.IMAGE_FOLDERS and os.path.isdir(above):  # noqa: PTH112 - no error for a bad name
                labels = paths.child(above, LABEL_FOLDERS)
                homes += ["/".join([*parts[:at], labels, *parts[at + 1 :]])] if labels else []
        homes += ["labels/"] * (not folder)
        files = [
            (paths.stem(name).lower(), home + name)
            for home in homes
            if os.path.isdir(root / home)  # noqa: PTH112
            for name in paths.files(root / home, ".txt")
        ]
        return {paths.UPLOAD_PREFIX.sub("", stem): file for stem, file in files} | dict(files)

    def label_file(image: str) -> str | None:
        folder, name = paths.folder_of(image), image.rpartition("/")[2].lower()
        return texts(folder).get(paths.stem(name)) or texts(folder).get(name)

    return {image: label_file(image) for image in images}


def _has_rows(path: Path) -> bool:
    return bool(re.search(rb"\d[ \t,;]+-?\d*[.,]?\d+[ \t,;]+-?\d*[.,]?\d", documents.head(path)))


def _add(
    found: Listing,
    images: Splits,
    labels: dict[str, str | None],
    config: Config | None,
    reporter: Reporter,
) -> None:
    root, used = found.root, sorted(set(filter(None, labels.values())))
    names = config.names if config and config.names else class_lists.near(root, used, reporter)
    rows = yolo_rows.RowReader(found, names, config, used, reporter)
    labelled_splits = {images[image] for image, file in labels.items() if file}
    for image, file in labels.items():
        if not paths.is_file(root / image):
            found.report("missing", image, "listed, but not found")
        elif file:
            with found.reading(file):
                found.entries.append(rows.read(image, file, images[image]))
        elif images[image] in labelled_splits:
            found.report("background", image, "no label file, so it counts as having no objects")
            found.entries.append(LabelledImage(image, image, images[image], []))
        else:
            found.report("unlabelled", image, "no image of its split has a label file")
    for home in sorted(set(map(paths.folder_of, used))):
        for orphan in sorted(
            {home + name for name in paths.files(root / home, ".txt")}.difference(used)
        ):
            if _has_rows(root / orphan):
                found.report("missing", orphan, "no image has its name")
