"""The images on which several runs can be compared fairly, since none has trained on them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import groups, merging
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import UNSPLIT, Data, Dataset, Split
from resnetkit.data.opening import Without
from resnetkit.data.splitting import relabel
from resnetkit.results.runs import StoredPlan
from resnetkit.workflows import reading, scoring


@dataclass(frozen=True)
class ComparedRun:
    name: str  # of its folder
    plan: StoredPlan
    card: Card
    problems: list[Problem]  # that it found in its data


@dataclass(frozen=True)
class SharedImages:
    name: str  # of the split that they come from
    split: Split
    classes: Sequence[str]  # which its labels index
    unverified: list[str]  # the runs of which it cannot be told whether they trained on these


def choose(
    runs: Sequence[ComparedRun],
    data: Data | None,
    read_options: ReadOptions,
    group_pattern: str | None,
    reporter: Reporter,
) -> SharedImages:
    """Return the images of `data` to compare the runs on.

    Without `data`, they are among the images that the runs held out, under the last run's labels.
    """
    if data is None:
        dataset, name, images = _held_out_by_all(runs, read_options, group_pattern, reporter)
    else:
        dataset = _open(runs[-1], runs, data, read_options, group_pattern, reporter)
        name, images = _best_split(dataset, None, reporter)
    images = _without_seen(images, dataset, runs, reporter)
    classes = _known_classes(images, dataset, runs, reporter)
    images, _ = relabel(images, dataset.classes, classes)
    unverified = [
        run.name
        for run in runs
        if not (run.plan.manifest.read_files or reading.is_runs_data(dataset, run.plan))
    ]
    return SharedImages(name, images, classes, unverified)


def _open(
    run: ComparedRun,
    runs: Sequence[ComparedRun],
    data: Data,
    read_options: ReadOptions,
    group_pattern: str | None,
    reporter: Reporter,
) -> Dataset:
    """Open the data for `run`, with the groups and the twins that any of the `runs` knows."""
    dataset = reading.open_unwindowed(
        run.card, run.plan, data, read_options, reporter, group_pattern
    )
    if group_pattern is None:
        for other in runs:
            pattern = other.plan.settings.get("group")
            dataset = groups.by_pattern(dataset, pattern, reporter, must_match=False)
    for other in runs:
        # One run may have trained on the twins of an image that another held out.
        if UNSPLIT in dataset.splits and reading.is_runs_data(dataset, other.plan):
            whole = groups.with_twins(dataset.splits[UNSPLIT], other.plan.division.twins)
            dataset = replace(dataset, splits={UNSPLIT: whole})
    return dataset


def _best_split(dataset: Dataset, plan: StoredPlan | None, reporter: Reporter) -> tuple[str, Split]:
    return next(iter(scoring.scorable_splits(dataset, plan, reporter).items()))


def _held_out_by_all(
    runs: Sequence[ComparedRun],
    read_options: ReadOptions,
    group_pattern: str | None,
    reporter: Reporter,
) -> tuple[Dataset, str, Split]:
    """Return the last run's data, and the name and the images of the split that the runs share."""
    # A table that corrects a folder may lie in it, but was not there when another run read it.
    tables: list[str] = []
    for run in runs:
        tables += [path for path in run.plan.manifest.later_data if Path(path).is_file()]

    def held_out_by(run: ComparedRun, notes: Reporter) -> tuple[Dataset, str, Split]:
        data = Without(run.plan.manifest.all_data, tables)
        dataset = _open(run, runs, data, read_options, group_pattern, notes)
        name, images = _best_split(dataset, run.plan, notes)
        if name in (UNSPLIT, "train"):
            why = ": with --folds, it trained on them all" if run.plan.settings.get("folds") else ""
            raise ResnetkitError(f"{run.name} has no validation images in {dataset.path}{why}.")
        return dataset, name, images

    dataset, name, images = held_out_by(runs[-1], reporter)
    # For a run on the same data, it is enough that it has not trained on an image.
    on_other_data = []
    for run in runs:
        if run.plan.manifest.all_data != runs[-1].plan.manifest.all_data:
            other_dataset, _, other_images = held_out_by(run, Reporter())
            on_other_data.append(replace(other_dataset, splits={name: other_images}))
    if not on_other_data:
        return dataset, name, images
    last = replace(dataset, splits={name: images})
    merged = _in_common([*on_other_data, last], name, runs)
    return replace(dataset, classes=merged.classes), name, next(iter(merged.splits.values()))


def _in_common(datasets: Sequence[Dataset], name: str, runs: Sequence[ComparedRun]) -> Dataset:
    """Merge the images that every data set has in its split `name`. The last one's labels stand.

    Runs of different classes have held out different images. Then all of those count, so that
    every class does.
    """
    have_same_classes = all(
        (_runs_knowing(dataset.classes, runs) == len(runs)).all() for dataset in datasets
    )
    hashes_by_dataset = [hashes.by_name(dataset) for dataset in datasets]
    shared_hashes = set.intersection(*(set(by_name.values()) for by_name in hashes_by_dataset))
    parts = []
    for dataset, file_hashes in zip(datasets, hashes_by_dataset, strict=True):
        split = dataset.splits[name]
        if have_same_classes:
            is_shared = [file_hashes.get(image) in shared_hashes for image in split.names]
            split = split.where(np.array(is_shared, bool))
        if len(split):
            parts.append(replace(dataset, splits={name: split}))
    if not parts:
        raise ResnetkitError("The runs share no validation image.")
    return merging.merge(parts, Reporter())


def _runs_knowing(classes: Sequence[str], runs: Sequence[ComparedRun]) -> np.ndarray:
    """Return how many of the runs know each class."""
    positions = np.array([class_names.match(classes, run.card.classes) for run in runs])
    return (positions >= 0).sum(0)


def _without_seen(
    images: Split, dataset: Dataset, runs: Sequence[ComparedRun], reporter: Reporter
) -> Split:
    """Return the images that no run has trained on, and tell the user of the others."""
    seen_by_run = {run.name: _trained_on(run, images, dataset) for run in runs}
    seeing_runs = [name for name, is_seen in seen_by_run.items() if is_seen.any()]
    if not seeing_runs:
        return images
    is_seen = np.logical_or.reduce(list(seen_by_run.values()))
    or_groups = " or on their groups" if images.group_count else ""
    if is_seen.all():
        raise ResnetkitError(
            f"{listing(seeing_runs)} trained on all the images{or_groups}, "
            "so none is left to compare on."
        )
    reporter.note(
        f"Left out {is_seen.sum():,} of {len(images):,} images: "
        f"{listing(seeing_runs)} trained on those{or_groups}."
    )
    return images.where(~is_seen)


def _trained_on(run: ComparedRun, images: Split, dataset: Dataset) -> np.ndarray:
    """Return a mask of the images that the run is known to have trained on, or on whose groups."""
    plan = run.plan
    is_seen = hashes.among(images, plan.trained_on)
    is_seen = is_seen | hashes.in_groups_of(images, dataset.splits.values(), plan.trained_on)
    if not reading.is_runs_data(dataset, plan):
        return is_seen
    if not plan.division.left_out:  # so it trained on any resized copies that its check found
        is_seen |= images.among(problem.path for problem in run.problems if problem.kind == "leak")
    if not plan.manifest.read_files:
        is_seen |= _trained_on_by_name(plan, images, dataset)
    return is_seen


def _trained_on_by_name(plan: StoredPlan, images: Split, dataset: Dataset) -> np.ndarray:
    """Return the same mask for a run on this data that has no digests, by the images' names."""
    training_splits = ["train", UNSPLIT]
    if plan.settings.get("folds"):
        training_splits.append("val")
    trained: set[str] = set()
    for name in dataset.splits.keys() & training_splits:
        trained.update(dataset.splits[name].names)
    trained -= set(plan.held_out)
    group_of = groups.by_image(dataset)
    trained_groups = {group_of[name] for name in trained & group_of.keys()}
    is_seen = [name in trained or group_of.get(name) in trained_groups for name in images.names]
    return np.array(is_seen, dtype=bool)


def _known_classes(
    images: Split, dataset: Dataset, runs: Sequence[ComparedRun], reporter: Reporter
) -> list[str]:
    """Return the classes that some run knows, and tell the user of the others that have images."""
    is_known = _runs_knowing(dataset.classes, runs) > 0
    counts = images.counts(len(dataset.classes))
    if not counts[is_known].any():
        raise ResnetkitError(
            f"No class of these images of {dataset.path} is known to any run. "
            "Classes match by name."
        )
    unknown = list(itertools.compress(dataset.classes, ~is_known & (counts > 0)))
    if unknown:
        lost = counted(int(counts[~is_known].sum()), "label")
        reporter.note(f"No run knows {listing(unknown)}, which leaves {lost} unscored.")
    return list(itertools.compress(dataset.classes, is_known))
