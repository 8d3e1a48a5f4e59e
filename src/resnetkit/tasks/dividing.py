"""Deciding which images a run trains on and which it is scored on, so that no score is flattered.

- Twins and groups stay on one side of any split that is made here.
- The user's own scored splits stand. Training images that are copies of theirs, or in their groups, are left out.
- An image is never scored if its label is a prediction, or if the starting weights or a teacher have learnt it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from resnetkit.config import training_record
from resnetkit.config.recipes import Recipe
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import groups, splitting
from resnetkit.data.checks import hashes, twins
from resnetkit.data.checks.inspection import Checked, training_split
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.readers import predictions
from resnetkit.results.runs import Division
from resnetkit.runtime import Runtime

# The fraction and the number of the user's scored images from which their twins in training are reported.
MANY_LOOKALIKES, FEWEST_LOOKALIKES = 0.1, 3


def read_hashes(dataset: Dataset, recipe: Recipe) -> dict[str, str]:
    """Return each image's hash by its name, unless there are too many files to read."""
    is_read = training_split(dataset).pixels is not None or dataset.size <= recipe.data.check_limit
    return hashes.by_name(dataset) if is_read else {}


def decide(
    checked: Checked,
    file_hashes: Mapping[str, str],
    learnt: set[str],
    fraction: float,
    recipe: Recipe,
    runtime: Runtime,
    reporter: Reporter,
) -> tuple[list[str], Division]:
    """Return the names of about `fraction` of the training images to hold out, and what else was decided.

    `file_hashes` are by name, as far as the files were read. `learnt` has the digests of what other models have learnt.
    """
    dataset, copies = checked.dataset, _copies(checked.duplicates, file_hashes)
    seen = _seen(dataset, copies, file_hashes, learnt)
    left_out = _related_to_scored(dataset, copies)
    dataset = applied(dataset, Division(left_out=left_out))
    is_checked = not dataset.in_memory and dataset.size <= recipe.data.check_limit
    first_twin = copies
    if recipe.data.twins and (fraction or recipe.data.folds or is_checked):
        near = runtime.group.decide(
            lambda: _near_twins(dataset, runtime.threads, reporter), dict[str, str]
        )
        first_twin = splitting.merge_twins(copies, near)

    train = training_split(dataset)
    units = splitting.units(train, first_twin)
    is_seen = np.isin(units, units[train.among(seen)])
    is_predicted = np.isin(units, units[train.among(train.unscored)])
    held_out: list[str] = []
    if fraction and not is_predicted.all():
        labelled = train.where(~is_predicted)
        contents = [file_hashes.get(name) or name for name in labelled.names]
        held = splitting.hold_out(
            labelled, fraction, first_twin, recipe.seed, contents, is_seen[~is_predicted]
        )
        held_out = labelled.where(held).names
    unscored = train.where(is_seen | is_predicted).names
    for name, split in _scored_splits(dataset).items():
        unscored += split.where(split.among(seen | split.unscored)).names
        if count := split.among(seen).sum():
            reporter.note(
                f"{count:,} images of '{name}' are not scored: the model or teacher has learnt them or their groups."
            )
    if predicted := sum(split.among(split.unscored).sum() for split in dataset.splits.values()):
        reporter.note(
            f"{counted(predicted, 'label')} came from `predict`, so no score uses them. {predictions.REMEDY}"
        )
    return held_out, Division(first_twin, left_out, unscored)


def applied(dataset: Dataset, division: Division) -> Dataset:
    """Return the data as a run uses it: without what is left out, and with each set of twins as a group."""
    splits = {}
    for name, split in dataset.splits.items():
        if name in _scored_splits(dataset):
            split = split.where(~split.among(division.unscored))
        else:
            split = split.where(~split.among(division.left_out))
            split = replace(split, unscored=split.unscored.union(division.unscored))
        splits[name] = groups.with_twins(split, division.twins)
    return replace(dataset, splits=splits)


def lookalikes(dataset: Dataset, division: Division) -> list[Problem]:
    """Return a problem for each image of the user's scored splits that has a twin in training, if many have."""
    train = training_split(dataset)
    trained = {
        division.twins.get(name, name): name
        for name in train.where(~train.among(division.left_out)).names
    }
    problems = []
    for split in _scored_splits(dataset).values():
        pairs = [(name, trained.get(division.twins.get(name, name))) for name in split.names]
        own = [
            Problem("lookalike", name, f"a near twin of the training image {twin}")
            for name, twin in pairs
            if twin
        ]
        if len(own) >= max(FEWEST_LOOKALIKES, MANY_LOOKALIKES * len(split)):
            problems += own
    return problems


def _scored_splits(dataset: Dataset) -> dict[str, Split]:
    return {name: split for name, split in dataset.splits.items() if name in ("val", "test")}


def _copies(duplicates: Mapping[str, str], file_hashes: Mapping[str, str]) -> dict[str, str]:
    """Return each later copy of a picture, to the first: those that the check found, and images with equal bytes."""
    first_with: dict[str, str] = {}
    equal = {}
    for name, file_hash in file_hashes.items():
        if first_with.setdefault(file_hash, name) != name:
            equal[name] = first_with[file_hash]
    return splitting.merge_twins(duplicates, equal)


def _related(split: Split, others: Sequence[Split], copies: Mapping[str, str]) -> np.ndarray:
    """Return a mask of the images of `split` that are among `others`, or are copies of those, or in their groups."""
    pictures, related_groups = set[str](), set[str]()
    for other in others:
        pictures |= {copies.get(name, name) for name in other.names}
        related_groups |= {other.groups[name] for name in other.names if name in other.groups}
    is_related = [
        copies.get(name, name) in pictures or split.groups.get(name) in related_groups
        for name in split.names
    ]
    return np.array(is_related, dtype=bool)


def _seen(
    dataset: Dataset, copies: Mapping[str, str], file_hashes: Mapping[str, str], learnt: set[str]
) -> set[str]:
    """Return the images that have one of the digests `learnt`, with their copies and the rest of their groups."""
    learnt_names = [
        name
        for name, file_hash in file_hashes.items()
        if training_record.digest(file_hash) in learnt
    ]
    parts = [split.where(split.among(learnt_names)) for split in dataset.splits.values()]
    seen: set[str] = set()
    for split in dataset.splits.values():
        seen.update(split.where(_related(split, parts, copies)).names)
    return seen


def _related_to_scored(dataset: Dataset, copies: Mapping[str, str]) -> list[str]:
    """Return the training images that are copies of the user's scored images, or in the same groups."""
    train = training_split(dataset)
    related = _related(train, list(_scored_splits(dataset).values()), copies)
    before, after = (
        train.counts(len(dataset.classes)),
        train.where(~related).counts(len(dataset.classes)),
    )
    if lost := [
        name
        for name, had, has in zip(dataset.classes, before, after, strict=True)
        if had and not has
    ]:
        raise ResnetkitError(
            f"Every training image of {listing(lost)} is a copy of a validation or test image, or in a group with one. "
            "A score would only show what the model remembers. Give the images without those splits, so that `train` "
            "makes its own."
        )
    return train.where(related).names


def _near_twins(dataset: Dataset, workers: int, reporter: Reporter) -> dict[str, str]:
    splits = list(map(groups.ungrouped, dataset.splits.values()))
    if (count := sum(map(len, splits))) > twins.MOST_IMAGES:
        raise ResnetkitError(
            f"Near twins are looked for among up to {twins.MOST_IMAGES:,} images, and this data has {count:,}. "
            "Give it a validation split or groups. If its images are unrelated, give --set twins=false."
        )
    found = twins.find(splits, workers, reporter)
    if found.first_twin:
        sizes = np.unique(list(found.first_twin.values()), return_counts=True)[1] + 1
        reporter.note(
            f"Found {counted(len(sizes), 'set')} of near twins, with {sizes.sum():,} images in all and "
            f"{sizes.max():,} in the largest. Each set counts as one group. --set twins=false treats them as unrelated."
        )
    if found.one_scene > min(twins.SMALL_GROUP, count / 2):
        reporter.note(
            f"{found.one_scene:,} images look like one scene, and are nearly all that their classes have. "
            "So they are split, and the score is for that scene alone. For others it takes images of several."
        )
    return found.first_twin
