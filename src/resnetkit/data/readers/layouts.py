"""From DATA, a name or a path, to a Dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnetkit.config.card import MAX_CLASSES
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, listing, suggestion
from resnetkit.core.progress import Reporter
from resnetkit.data import merging
from resnetkit.data.dataset import Data, Dataset, LabelKind
from resnetkit.data.readers import (
    choosing,
    cifar,
    download,
    file_names,
    folders,
    idx,
    ilsvrc,
    labelled,
    names,
    predictions,
    published,
    sheets,
    side_files,
    split_lists,
    tables,
    unread,
)
from resnetkit.data.readers.boxes import formats
from resnetkit.data.readers.claims import Reader, Request, Strength
from resnetkit.data.readers.containers import archives, parquet, webdataset
from resnetkit.data.readers.directories import (
    broken_links,
    entries,
    is_image,
    leaving_out,
    listing_once,
    walk,
)
from resnetkit.data.readers.python import reading as python

# Readers that know a layout by its signature come first, which saves the others from searching a large folder.
READERS: tuple[Reader, ...] = (
    cifar.claim,
    idx.claim,
    ilsvrc.claim,
    webdataset.claim,
    parquet.claim,
    published.claim,
    tables.claim,
    *formats.READERS,
    split_lists.claim,
    file_names.claim,
    folders.claim,
    unread.claim,
    archives.claim_unread,
)
LINK_DEPTH = 2  # links are checked in the data's folder, in its splits and in their classes


class _NoLabels(ResnetkitError):
    """A folder has images, and nothing that labels them."""


def open_dataset(
    data: Data,
    reporter: Reporter,
    wanted: LabelKind | None = None,
    options: ReadOptions = ReadOptions(),
) -> Dataset:
    """With no `wanted` kind of labels, the data decides."""
    request = Request(wanted, options.label_separator, reporter)
    if paths := _paths(data):
        return merging.without_left_out(_joined(paths, request), reporter)
    return conform(python.read(data, request, _open_path), wanted)


def _joined(paths: Sequence[str], request: Request) -> Dataset:
    parts = _parts(paths, request)
    if len(parts) == 1:
        return parts[0]
    if request.wanted is None and {part.label_kind for part in parts} == {
        LabelKind.ONE_CLASS,
        LabelKind.SEVERAL_CLASSES,
    }:
        parts = _with_one_label(paths, parts, request) or parts
        if several := [
            str(part.path) for part in parts if part.label_kind is LabelKind.SEVERAL_CLASSES
        ]:
            request.reporter.note(
                f"Images in {listing(several)} have several labels, so the task is multilabel."
            )
    return conform(merging.merge(parts, request.reporter), request.wanted)


def _with_one_label(
    paths: Sequence[str], parts: list[Dataset], request: Request
) -> list[Dataset] | None:
    """The parts again, if few of all their images have several labels. One repeated row is much of a short table."""
    merged = merging.merge(parts, Reporter())
    several = sum(int((split.labels.sum(1) > 1).sum()) for split in merged.splits.values())
    if request.label_separator or several > labelled.SEVERAL_LABELS_FROM * merged.size:
        return None
    again = _parts(paths, replace(request, wanted=LabelKind.ONE_CLASS))
    # Read as one label, a cell such as `cat dog` would be a new class.
    return (
        again
        if all(set(new.classes) <= set(old.classes) for new, old in zip(again, parts, strict=True))
        else None
    )


def _parts(paths: Sequence[str], request: Request) -> list[Dataset]:
    """A folder is read without the other sources in it. It needs no labels if those name its images."""
    parts, bare = [], dict[str, _NoLabels]()
    for path in paths:
        try:
            with leaving_out(paths if len(paths) > 1 and Path(path).is_dir() else ()):
                parts.append(
                    conform(_open_path(path, replace(request, used_files=set())), request.wanted)
                )
        except _NoLabels as error:
            bare[path] = error
    for path, refusal in bare.items():
        folder = Path(path).resolve()
        if not any(file.is_relative_to(folder) for part in parts for file in merging.files(part)):
            raise refusal
        request.reporter.note(
            f"{path} has no labels of its own. Its images count where another source lists them."
        )
    return parts


def short_name(data: Data) -> str:
    """What to name a run's folder after."""
    if paths := _paths(data):
        return Path(paths[0]).resolve().stem.removesuffix(".tar")
    return python.kind_of(data)


def _paths(data: Data) -> list[str]:
    """The paths or names that DATA gives. There are none if it is Python objects, as a list of image files is."""
    given = data if isinstance(data, list | tuple) else [data]
    paths = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)]
    return (
        [] if len(paths) < len(given) or (len(paths) > 1 and all(map(is_image, paths))) else paths
    )


def _open_path(data: str, request: Request) -> Dataset:
    return read_path(_locate(data, request.reporter), request)


@listing_once()
def read_path(path: Path, request: Request) -> Dataset:
    if (archive := archives.containing(path)) and not (
        path == archive and webdataset.is_shard(path)
    ):
        return archives.read(path, archive, request, read_path)
    found = choosing.survey(path, request, READERS)
    if path.is_dir() and not found.reaches(Strength.SIGNATURE):
        inner, files = entries(path)
        labelled_here = files and (found.errors or found.reaches(Strength.STRUCTURE))
        if not labelled_here and (names.is_wrapper(path) or _labelled_inside(path, request, found)):
            inside = read_path(path / inner[0], request)
            inside = side_files.review(path, 0, inside, (), request.reporter)
            return _with_broken_links(predictions.marked_by_seals(inside, path), path, 0)
    if (dataset := choosing.read_best(path, request, found)) is None:
        raise _unrecognised(path, request)
    dataset = predictions.marked_by_seals(dataset, path)
    return _with_broken_links(dataset, path, LINK_DEPTH) if path.is_dir() else dataset


def _labelled_inside(folder: Path, request: Request, found: choosing.Survey) -> bool:
    """A lone folder of images is a class, unless label files lie among them."""
    inner = entries(folder)[0]
    if len(inner) != 1 or found.reaches(Strength.STRUCTURE):
        return False
    return choosing.survey(folder / inner[0], request, READERS).reaches(Strength.LABEL_FILES)


def _with_broken_links(dataset: Dataset, folder: Path, depth: int) -> Dataset:
    links = broken_links(folder, depth)
    named = {problem.path for problem in links}
    return replace(
        dataset,
        problems=links + [problem for problem in dataset.problems if problem.path not in named],
    )


def conform(dataset: Dataset, wanted: LabelKind | None) -> Dataset:
    """The data set with the wanted kind of labels, if it can give them and is within the limit on classes."""
    if len(dataset.classes) > MAX_CLASSES:
        raise ResnetkitError(
            f"{dataset.path} has {len(dataset.classes):,} classes; the limit is {MAX_CLASSES:,}."
        )
    if wanted and wanted.has_objects != dataset.label_kind.has_objects:
        raise choosing.wrong_kind(dataset.path, wanted)
    if wanted == LabelKind.SEVERAL_CLASSES and dataset.label_kind == LabelKind.ONE_CLASS:
        classes = np.arange(len(dataset.classes))
        splits = {
            name: replace(split, labels=split.labels[:, None] == classes, label_kind=wanted)
            for name, split in dataset.splits.items()
        }
        return replace(dataset, splits=splits)
    return dataset


def _locate(data: str, reporter: Reporter) -> Path:
    path = Path(data)
    if data and (path.exists() or archives.containing(path)):
        return path
    if data.lower() in download.DOWNLOADS:
        return download.fetch(data.lower(), reporter)
    if path.is_symlink():
        raise ResnetkitError(
            f"{path} is a link to {path.readlink()}, which leads to no file or folder."
        )
    siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise ResnetkitError(
        f"There is no file, folder or data set named '{data}'.{suggestion(data, [*download.DOWNLOADS, *siblings])} "
        f"The named data sets are {', '.join(download.DOWNLOADS)}."
    )


def _unrecognised(path: Path, request: Request) -> ResnetkitError:
    wants_boxes = request.wanted and request.wanted.has_objects
    if path.suffix.lower() in (*sheets.SUFFIXES, ".txt") and path.is_file() and not wants_boxes:
        return ResnetkitError(
            f"{path} has no header row with the columns image and label, and its rows are not image files with "
            "their classes or boxes."
        )
    if not path.is_dir():
        return ResnetkitError(
            f"{path} is neither a folder nor a file of labels. Give the folder of your data."
        )
    if names.is_image_folder(path.absolute().name):
        above = choosing.survey(path.absolute().parent, request, READERS)
        if above.reaches(Strength.LABEL_FILES):
            return ResnetkitError(
                f"{path} holds only the images. Give the folder above it, which has their labels."
            )
    if links := broken_links(path, LINK_DEPTH):
        return ResnetkitError(
            f"{path} holds no labelled images, and {links[0].path} in it is {links[0].detail}."
        )
    if wants_boxes:
        return choosing.wrong_kind(path, request.wanted)
    has_images = any(map(is_image, walk(path)))
    held = "images, but no labels" if has_images else "no images"
    if parts := sorted(names.parts(entries(path)[0])):
        held += f". Folders named like {listing(parts, 3)} are parts of a layout, and are not taken for classes"
    return (_NoLabels if has_images else ResnetkitError)(
        f"{path} holds {held}. Put the images in one folder for each class, or list them in a table with the "
        "columns image and label. CIFAR, IDX and ILSVRC files are read too, and boxes as VOC, COCO or YOLO."
    )
