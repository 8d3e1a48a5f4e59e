"""The images on which several runs can be compared fairly: none trained on them, and some run knows their classes."""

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
from resnetkit.data.readers.directories import leaving_out
from resnetkit.data.splitting import relabel
from resnetkit.results.runs import StoredPlan
from resnetkit.workflows import reading, scoring


@dataclass(frozen=True)
class Entrant:
    name: str  # of the run's folder
    plan: StoredPlan
    card: Card
    problems: list[Problem]  # that it found in its data

    @property
    def own_data(self) -> list[str]:
        return self.plan.manifest.all_data


@dataclass(frozen=True)
class SharedImages:
    name: str  # of the split that they come from
    split: Split
    classes: Sequence[str]  # which its labels index
    unverified: list[
        str
    ]  # the runs of which it cannot be told whether they trained on these images


def choose(
    entrants: Sequence[Entrant],
    data: Data | None,
    read_options: ReadOptions,
    pattern: str | None,
    reporter: Reporter,
) -> SharedImages:
    """Without `data`, they are among the images that the runs held out, under the last run's labels."""
    # A table that corrects one run's folder may lie in it, and was not there when another run read that folder.
    tables = [
        path for one in entrants for path in one.plan.manifest.later_data if Path(path).is_file()
    ]

    def opened(entrant: Entrant, notes: Reporter) -> tuple[Dataset, str, Split]:
        given = entrant.own_data if data is None else data
        with leaving_out(tables if data is None else ()):
            dataset = reading.open_for_model(
                entrant.card, entrant.plan, given, read_options, notes, pattern
            )
        for other in entrants if pattern is None else ():
            dataset = groups.by_pattern(
                dataset, other.plan.settings.get("group"), notes, must_match=False
            )
        if (
            UNSPLIT in dataset.splits
        ):  # one run may have trained on the twins of an image that another held out
            for other in entrants:
                if reading.is_runs_data(dataset, other.plan):
                    whole = groups.with_twins(dataset.splits[UNSPLIT], other.plan.division.twins)
                    dataset = replace(dataset, splits={UNSPLIT: whole})
        name, split = next(
            iter(scoring.splits_of(dataset, entrant.plan if data is None else None, notes).items())
        )
        if data is None and name in (UNSPLIT, "train"):
            why = (
                ": with --folds, it trained on them all"
                if entrant.plan.settings.get("folds")
                else ""
            )
            raise ResnetkitError(f"{entrant.name} has no validation images in {dataset.path}{why}.")
        return dataset, name, split

    dataset, name, images = opened(last := entrants[-1], reporter)
    others = []  # what runs on other data held out. In the same data, it is enough not to have trained on an image.
    for entrant in entrants if data is None else ():
        if entrant.own_data != last.own_data:
            other_dataset, _, other_images = opened(entrant, Reporter())
            others.append(replace(other_dataset, splits={name: other_images}))
    if others:
        images, all_classes = _in_common(replace(dataset, splits={name: images}), others, entrants)
        dataset = replace(dataset, classes=all_classes)
    seen = {one.name: _trained_on(one, images, dataset) for one in entrants}
    images = _without_seen(images, seen, reporter)
    classes = _known_classes(entrants, images, dataset, reporter)
    unverified = [
        one.name
        for one in entrants
        if not (one.plan.manifest.read_files or reading.is_runs_data(dataset, one.plan))
    ]
    return SharedImages(name, relabel(images, dataset.classes, classes)[0], classes, unverified)


def _in_common(
    last: Dataset, others: Sequence[Dataset], entrants: Sequence[Entrant]
) -> tuple[Split, tuple[str, ...]]:
    """Return the held-out images that the runs share, with their classes. Each data set has one run's as its split.

    Runs of different classes have held out different images. Then all of those count, so that every class does.
    """
    datasets = (*others, last)  # in a merge, the last labels stand
    same_classes = all(
        (_runs_knowing(dataset.classes, entrants) == len(entrants)).all() for dataset in datasets
    )
    hashes_of_each = [hashes.by_name(dataset) for dataset in datasets]
    shared_hashes = set.intersection(*(set(file_hashes.values()) for file_hashes in hashes_of_each))
    parts = []
    for dataset, file_hashes in zip(datasets, hashes_of_each, strict=True):
        ((name, split),) = dataset.splits.items()
        keep = np.array(
            [file_hashes.get(image) in shared_hashes or not same_classes for image in split.names],
            bool,
        )
        if keep.any():
            parts.append(replace(dataset, splits={name: split.where(keep)}))
    if not parts:
        raise ResnetkitError("The runs share no validation image.")
    merged = merging.merge(parts, Reporter())
    return next(iter(merged.splits.values())), merged.classes


def _runs_knowing(classes: Sequence[str], entrants: Sequence[Entrant]) -> np.ndarray:
    """Return how many of the runs know each class."""
    positions = np.array([class_names.match(classes, entrant.card.classes) for entrant in entrants])
    return (positions >= 0).sum(0)


def _trained_on(entrant: Entrant, images: Split, dataset: Dataset) -> np.ndarray:
    """A mask of the images that the run is known to have trained on, or on whose groups."""
    plan = entrant.plan
    seen = hashes.among(images, plan.trained_on) | hashes.in_groups_of(
        images, dataset.splits.values(), plan.trained_on
    )
    is_own = reading.is_runs_data(dataset, plan)
    if (
        is_own and not plan.division.left_out
    ):  # it trained on the resized copies that its check found
        seen |= images.among(problem.path for problem in entrant.problems if problem.kind == "leak")
    if plan.manifest.read_files or not is_own:
        return seen
    used = ("train", UNSPLIT, "val") if plan.settings.get("folds") else ("train", UNSPLIT)
    names = {
        name for where in used if where in dataset.splits for name in dataset.splits[where].names
    }
    names, group_of = names - set(plan.held_out), groups.by_image(dataset)
    related = {group_of[name] for name in names & group_of.keys()}
    return seen | np.array(
        [name in names or group_of.get(name) in related for name in images.names], dtype=bool
    )


def _without_seen(images: Split, seen: dict[str, np.ndarray], reporter: Reporter) -> Split:
    if not (runs := [run for run, mask in seen.items() if mask.any()]):
        return images
    left_out, also = (
        np.logical_or.reduce(list(seen.values())),
        " or on their groups" * bool(images.group_count),
    )
    if left_out.all():
        raise ResnetkitError(
            f"{listing(runs)} trained on all the images{also}, so none is left to compare on."
        )
    reporter.note(
        f"Left out {left_out.sum():,} of {len(images):,} images: {listing(runs)} trained on those{also}."
    )
    return images.where(~left_out)


def _known_classes(
    entrants: Sequence[Entrant], images: Split, dataset: Dataset, reporter: Reporter
) -> list[str]:
    known = _runs_knowing(dataset.classes, entrants) > 0
    counts = images.counts(len(dataset.classes))
    if not counts[known].any():
        raise ResnetkitError(
            f"No class of these images of {dataset.path} is known to any run. Classes match by name."
        )
    if lacking := list(itertools.compress(dataset.classes, ~known & (counts > 0))):
        lost = counted(int(counts[~known].sum()), "label")
        reporter.note(f"No run knows {listing(lacking)}, which leaves {lost} unscored.")
    return list(itertools.compress(dataset.classes, known))
