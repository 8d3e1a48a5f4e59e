"""What a run knows about the photos: the labels that it was trained on, and which of those it doubts."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.readers.directories import leaving_out
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.data.readers.tables.opening import SUFFIXES as TABLE_SUFFIXES
from resnetkit.labelling.decisions import MAX_CLASSES
from resnetkit.labelling.photos import Photos
from resnetkit.results import Mistake
from resnetkit.results.runs import Manifest, run_of_model


@dataclass(frozen=True)
class EarlierRun:
    """Photos are named by their paths from PHOTOS."""

    labels: dict[str, str] = field(default_factory=dict)
    label_errors: dict[str, Mistake] = field(default_factory=dict)  # the likeliest first
    data: list[str] = field(default_factory=list)  # what `train` needs before the table


def read(
    model: PathLike, classes: Sequence[str], photos: Photos, table: Path, reporter: Reporter
) -> EarlierRun:
    """It is empty unless `model` is a finished run. Labels that the run took from `table` are left to the table."""
    run = run_of_model(model)
    if not run.finished:
        return EarlierRun()
    plan, errors = run.plan(), run.results().result.label_errors or []
    if not classes:
        reporter.note(
            f"Only the features of {model} are used: the page gives one of up to {MAX_CLASSES} classes."
        )
        return EarlierRun()

    def opened(places: Sequence[str]) -> Dataset:
        """`table` may lie in the run's folder of data. It is a part of that data only if the rest lacks the classes."""
        with contextlib.suppress(ResnetkitError), leaving_out([table]):
            if set(
                (dataset := open_dataset(places, Reporter(), LabelKind.ONE_CLASS)).classes
            ) & set(classes):
                return dataset
        return open_dataset(places, Reporter(), LabelKind.ONE_CLASS)

    for places, dataset in _datasets(plan.manifest, photos, opened, reporter):
        if located := _located(dataset, photos):
            here = {located[error.path][0]: error for error in errors if error.path in located}
            reporter.note(
                f"{model} found {counted(len(here), 'likely label error')} among these photos."
            )
            others = [place for place in places if Path(place) != table]
            if others != places:
                with leaving_out([table]):
                    located = _located(opened(others), photos) if others else {}
            return EarlierRun(dict(located.values()), here, others)
    if errors:
        reporter.note(
            f"The likely label errors of {model} are not shown: its images are not in {photos.root}."
        )
    return EarlierRun()


def _datasets(
    manifest: Manifest,
    photos: Photos,
    opened: Callable[[Sequence[str]], Dataset],
    reporter: Reporter,
) -> Iterator[tuple[list[str], Dataset]]:
    """The run's data where it was; then PHOTOS, if that is the same data, moved or copied."""
    recorded = manifest.all_data
    # An archive has no files under PHOTOS, and unpacking it would take long.
    near = any(
        Path(place).is_dir() or Path(place).suffix.lower() in TABLE_SUFFIXES for place in recorded
    )
    if near and all(map(os.path.exists, recorded)):
        try:
            yield recorded, opened(recorded)
        except ResnetkitError as error:
            reporter.note(f"The run's labels are not used: {error}")
    try:
        dataset = opened([str(photos.root)])
    except ResnetkitError:  # new photos have no labels
        return
    if dataset.fingerprint() == manifest.listing:
        yield [str(photos.root)], dataset


def _located(dataset: Dataset, photos: Photos) -> dict[str, tuple[str, str]]:
    """For each of the data's images that is among the photos, its name there and its label."""
    return {
        name: (photo, dataset.classes[label])
        for split in dataset.splits.values()
        for name, label in zip(split.names, split.labels.tolist(), strict=True)
        if (path := split.source.path(name)) and (photo := photos.name_of(path))
    }
