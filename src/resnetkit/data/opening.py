"""`open_dataset`: from whatever was given as DATA to a `Dataset`.

A folder or a file goes to `formats.choosing`. Here are the other things that DATA can be: a name,
an archive, several sources, Python objects, and a dict of splits. `open_unlabelled` reads a folder
of photos that have no labels.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resnetkit.config.card import MAX_CLASSES
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, listing, suggestion
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import archives, merging, named_sets, vocabulary
from resnetkit.data.dataset import UNLABELLED, Data, Dataset, LabelKind, Split
from resnetkit.data.formats import choosing, webdataset
from resnetkit.data.pipeline import assembly
from resnetkit.data.pipeline.records import NoLabels, Request
from resnetkit.data.python import reading as python_reading
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.wrappers import Gathered
from resnetkit.data.tree import Tree, is_image
from resnetkit.data.vocabulary import SPLITS

NO_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Without:
    """DATA whose folders are read as if these files were not in them."""

    data: Data
    files: Sequence[PathLike]


def open_dataset(
    data: Data,
    reporter: Reporter,
    wanted: LabelKind | None = None,
    options: ReadOptions = NO_OPTIONS,
) -> Dataset:
    """Read DATA. With no `wanted` kind of labels, the data decides."""
    left_out: Sequence[PathLike] = ()
    if isinstance(data, Without):
        left_out = data.files
        data = data.data
    if options.layout:
        options = replace(options, layout=options.layout.strip().lower())
    paths = _paths(data)
    request = Request(wanted, options, reporter, is_only_source=len(paths) < 2)
    if paths:
        dataset = merging.without_left_out(_joined(paths, request, left_out), reporter)
    else:
        dataset = _conformed(_in_python(data, request), wanted)
    _refuse_unused_flags(dataset, request)
    return dataset


def open_unlabelled(folder: PathLike) -> Dataset:
    """Return every image under `folder`, whatever its subfolders are called.

    Their labels are zeros that mean nothing. Their names differ from any in labelled data.
    """
    root = Path(folder)
    if not root.is_dir():
        raise ResnetkitError(f"--unlabelled takes a folder of images, and '{folder}' is no folder.")
    files = Files(root)
    origins = {f"{UNLABELLED}:{name}": (files, name) for name in Tree(root).images_under()}
    if not origins:
        raise ResnetkitError(f"{folder} holds no images. Give --unlabelled a folder that has some.")
    names = list(origins)
    split = Split(names, np.zeros(len(names), np.int64), Gathered(origins))
    return Dataset(root, (UNLABELLED,), {UNLABELLED: split})


def short_name(data: Data) -> str:
    """Return what to name a run's folder after."""
    paths = _paths(data)
    if paths:
        return Path(paths[0]).resolve().stem.removesuffix(".tar")
    return python_reading.kind_of(data)


def _paths(data: Data) -> list[str]:
    """Return DATA's paths or names. Python objects have none, and a list of images is one."""
    entries = data if isinstance(data, list | tuple) else [data]
    paths = [os.fspath(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    are_images = len(paths) > 1 and all(map(is_image, paths))
    return [] if are_images or len(paths) < len(entries) else paths


def _refuse_unused_flags(dataset: Dataset, request: Request) -> None:
    for flag, value in request.options.by_flag().items():
        if flag != "--label-separator" and flag not in request.used_flags:
            raise ResnetkitError(
                f"{flag} {value} fits nothing in {dataset.path}, which reads as "
                f"{dataset.layout}. Correct it, or leave it out."
            )


def _conformed(dataset: Dataset, wanted: LabelKind | None) -> Dataset:
    """Return the data with the wanted kind of labels, if it has them and not too many classes."""
    if len(dataset.classes) > MAX_CLASSES:
        raise ResnetkitError(
            f"{dataset.path} has {len(dataset.classes):,} classes; the limit is {MAX_CLASSES:,}."
        )
    if wanted and wanted.has_objects != dataset.label_kind.has_objects:
        raise choosing.wrong_kind(dataset.path, wanted)
    if wanted is not LabelKind.SEVERAL_CLASSES or dataset.label_kind is wanted:
        return dataset
    count = len(dataset.classes)
    converted = {name: split.as_multilabel(count) for name, split in dataset.splits.items()}
    return replace(dataset, splits=converted)


def _joined(paths: Sequence[str], request: Request, left_out: Sequence[PathLike]) -> Dataset:
    parts = _parts(paths, request, left_out)
    if len(parts) == 1:
        return parts[0]
    kinds = {part.label_kind for part in parts}
    if request.wanted is None and kinds == {LabelKind.ONE_CLASS, LabelKind.SEVERAL_CLASSES}:
        if _has_only_slips(parts, request):
            again = _parts(paths, replace(request, wanted=LabelKind.ONE_CLASS), left_out)
            # Read as one label, a cell such as `cat dog` would be a new class.
            pairs = zip(parts, again, strict=True)
            if all(set(after.classes) <= set(before.classes) for before, after in pairs):
                parts = again
        several = [part.path for part in parts if part.label_kind is LabelKind.SEVERAL_CLASSES]
        if several:
            request.reporter.note(
                f"Images in {listing(several)} have several labels, so the task is multilabel."
            )
    return _conformed(merging.merge(parts, request.reporter), request.wanted)


def _has_only_slips(parts: list[Dataset], request: Request) -> bool:
    """Return whether few of all the images have several labels. One is much of a short table."""
    merged = merging.merge(parts, Reporter())
    several = sum(int((split.labels.sum(1) > 1).sum()) for split in merged.splits.values())
    return not request.options.label_separator and several <= assembly.MOST_SLIPS * merged.size


def _parts(paths: Sequence[str], request: Request, left_out: Sequence[PathLike]) -> list[Dataset]:
    """Read each source without the others in it. A folder needs no labels if those list it."""
    parts, unlabelled = [], {}
    for path in paths:
        others = paths if len(paths) > 1 and Path(path).is_dir() else ()
        try:
            part = _at_path(_located(path, request.reporter), request, [*left_out, *others])
            parts.append(_conformed(part, request.wanted))
        except NoLabels as error:
            unlabelled[path] = error
    for path, refusal in unlabelled.items():
        files = itertools.chain.from_iterable(map(merging.files, parts))
        folder = Path(path).resolve()
        if not any(file.is_relative_to(folder) for file in files):
            raise refusal
        request.reporter.note(
            f"{path} has no labels of its own. Its images count where another source lists them."
        )
    return parts


def _located(data: str, reporter: Reporter) -> Path:
    path = Path(data)
    if data and (path.exists() or archives.containing(path)):
        return path
    if data.lower() in named_sets.NAMED_SETS:
        return named_sets.fetch(data.lower(), reporter)
    if path.is_symlink():
        raise ResnetkitError(
            f"{path} is a link to {path.readlink()}, which leads to no file or folder."
        )
    siblings = list(map(str, path.parent.iterdir())) if path.parent.is_dir() else []
    raise ResnetkitError(
        f"There is no file, folder or data set named '{data}'."
        f"{suggestion(data, [*named_sets.NAMED_SETS, *siblings])} "
        f"The named data sets are {', '.join(named_sets.NAMED_SETS)}."
    )


def _at_path(path: Path, request: Request, left_out: Sequence[PathLike] = ()) -> Dataset:
    archive = archives.containing(path)
    if archive is None or (path == archive and _is_shard(path, request)):
        return choosing.read(Tree.at(path, left_out), request)

    def read_copy(copy_path: Path, reporter: Reporter) -> Dataset:
        return _at_path(copy_path, replace(request, reporter=reporter))

    return archives.read(path, archive, request.reporter, read_copy)


def _is_shard(path: Path, request: Request) -> bool:
    is_stated = request.options.layout == webdataset.FORMAT.name
    return webdataset.is_shard(path, strict=not is_stated)


def _in_python(data: object, request: Request) -> Dataset:
    """Read objects. Their `path` stands for their content, so that a run knows them from others."""
    if isinstance(data, Mapping):
        dataset = _dict_of_splits(data, replace(request, is_only_source=False))
    else:
        dataset = python_reading.read(data, request)
    request.reporter.note(f"Layout: {dataset.layout} (given in Python).")
    path = Path(f"<{python_reading.kind_of(data)} {dataset.fingerprint()[:8]}>")
    return replace(dataset, path=path, given_in_python=True)


def _dict_of_splits(data: Mapping[Any, Any], request: Request) -> Dataset:
    by_split = {vocabulary.split_named(str(key)): value for key, value in data.items()}
    if not data or None in by_split or len(by_split) < len(data):
        keys = f"this one's are {listing(data)}" if data else "this one is empty"
        raise ResnetkitError(
            f"The keys of a dict of splits are train, val and test, each at most once; {keys}."
        )
    parts, problems = {}, []
    for split in filter(by_split.__contains__, SPLITS):
        value = by_split[split]
        try:
            if isinstance(value, str | os.PathLike):
                parts[split] = _at_path(_located(os.fspath(value), request.reporter), request)
            else:
                parts[split] = python_reading.read(value, request, split)
        except NoLabels:
            if split == "train" or len(by_split) == 1:
                raise
            problems.append(Problem("unlabelled", split, "it has no labels, so it is left out"))
    if not parts:
        raise NoLabels("None of the splits has labels.")
    return merging.as_splits(Path("<splits>"), parts, problems)
