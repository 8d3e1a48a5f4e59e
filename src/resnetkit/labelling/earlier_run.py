"""What a run knows of the photos: the labels that it was trained on, and those that it doubts."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, as_typed, counted
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data import vocabulary
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.opening import Without, open_dataset
from resnetkit.labelling.decisions import MAX_CLASSES
from resnetkit.labelling.photos import Photos
from resnetkit.results import Mistake
from resnetkit.results.runs import Manifest, run_of_model


@dataclass(frozen=True)
class EarlierRun:
    labels: dict[str, str] = field(default_factory=dict)  # by the photos' names
    label_errors: dict[str, Mistake] = field(default_factory=dict)  # likewise, the likeliest first
    data: list[str] = field(default_factory=list)  # what `train` needs as DATA, before the table
    read_options: ReadOptions = ReadOptions()  # that `data` needs

    def train_arguments(self, table: str) -> str:
        """Return what to type after `resnet train`, for the run's data with the page's `table`."""
        paths = as_typed(*self.data, table)
        flags = self.read_options.flags() if self.data else ""
        return f"{paths} {flags}" if flags else paths


class _LabelledPhoto(NamedTuple):
    name: str
    label: str


@dataclass(frozen=True)
class _DataOpener:
    """Opens DATA as a run did. The page's `table` may lie in it, or be one of its parts."""

    options: ReadOptions
    classes: Sequence[str]  # of the run
    table: Path

    def open(self, data: Sequence[str]) -> Dataset:
        """Open `data`, with a table that lies in it only if the rest lacks the run's classes."""
        with contextlib.suppress(ResnetkitError):
            dataset = self.open_without_table(data)
            if set(dataset.classes) & set(self.classes):
                return dataset
        return open_dataset(data, Reporter(), LabelKind.ONE_CLASS, self.options)

    def open_without_table(self, data: Sequence[str]) -> Dataset:
        others = Without(data, [self.table])
        return open_dataset(others, Reporter(), LabelKind.ONE_CLASS, self.options)


def read(
    model: PathLike, classes: Sequence[str], photos: Photos, table: Path, reporter: Reporter
) -> EarlierRun:
    """Return what `model` knows of the photos, which is nothing unless it is a finished run.

    Labels that the run took from `table` are left out, since the user may change those.
    """
    run = run_of_model(model)
    if not run.finished:
        return EarlierRun()
    manifest = run.plan().manifest
    errors = run.results().result.label_errors or []
    if not classes:
        reporter.note(
            f"Only the features of {model} are used: "
            f"the page gives one of up to {MAX_CLASSES} classes."
        )
        return EarlierRun()

    opener = _DataOpener(manifest.read_options, classes, table)
    for data, dataset in _copies_of_data(manifest, opener, photos, reporter):
        located = _locate(dataset, photos)
        if not located:
            continue
        errors_here = {located[error.path].name: error for error in errors if error.path in located}
        count = counted(len(errors_here), "likely label error")
        reporter.note(f"{model} found {count} among these photos.")
        # The run's own labels are those that its data has without the table.
        other_data = [path for path in data if Path(path) != table]
        if not other_data:
            located = {}
        elif other_data != data:
            located = _locate(opener.open_without_table(other_data), photos)
        labels = {photo.name: photo.label for photo in located.values()}
        return EarlierRun(labels, errors_here, other_data, manifest.read_options)

    if errors:
        reporter.note(
            f"The likely label errors of {model} are not shown: "
            f"its images are not in {photos.root}."
        )
    return EarlierRun()


def _copies_of_data(
    manifest: Manifest, opener: _DataOpener, photos: Photos, reporter: Reporter
) -> Iterator[tuple[list[str], Dataset]]:
    """Yield the run's DATA, opened: first where it was, then PHOTOS if that is a copy of it."""
    recorded = manifest.all_data
    if all(map(os.path.exists, recorded)) and any(map(_is_folder_or_table, recorded)):
        try:
            yield recorded, opener.open(recorded)
        except ResnetkitError as error:
            reporter.note(f"The run's labels are not used: {error}")
    copy = [str(photos.root)]
    try:
        dataset = opener.open(copy)
    except ResnetkitError:  # new photos have no labels
        return
    if dataset.fingerprint() == manifest.listing:
        yield copy, dataset


def _is_folder_or_table(path: str) -> bool:
    """Whether this DATA can have files under PHOTOS. An archive cannot, and is slow to open."""
    return Path(path).is_dir() or Path(path).suffix.lower() in vocabulary.LABEL_FILE_SUFFIXES


def _locate(dataset: Dataset, photos: Photos) -> dict[str, _LabelledPhoto]:
    """Return those of the data's images that are among the photos, by their names in the data."""
    located = {}
    for split in dataset.splits.values():
        for image, label in zip(split.names, split.labels.tolist(), strict=True):
            path = split.source.path(image)
            name = photos.name_of(path) if path else None
            if name:
                located[image] = _LabelledPhoto(name, dataset.classes[label])
    return located
