"""Which images a run trains on and which it is scored on, so that no score is flattered.

- Twins and groups stay on one side of any split that is made here.
- The user's own scored splits stand. Training images that are copies of theirs, or in their
  groups, are left out.
- An image is never scored if its label is a prediction, or if the starting weights or a teacher
  have learnt it.

`decide` applies these rules and returns `DividedData`, from which `divide` makes the `Splits`.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from resnetkit.config import training_record
from resnetkit.config.recipes import Recipe
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import groups, splitting
from resnetkit.data.checks import hashes, twins
from resnetkit.data.checks.inspection import Checked, training_split
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.predicted import REMEDY_FOR_SCORING
from resnetkit.results.runs import Division
from resnetkit.runtime import Runtime

SCORED_SPLITS = ("val", "test")
# Twins across the user's own splits are reported from this fraction, and this number, of a split.
MANY_LOOKALIKES = 0.1
FEWEST_LOOKALIKES = 3


@dataclass(frozen=True)
class DividedData:
    """A checked data set, with what was decided about its images."""

    checked: Checked
    file_hashes: dict[str, str]  # by image name; empty if there were too many files to read
    held_out: list[str]  # the training images that become the validation split
    division: Division
    learnt: set[str]  # digests of the images that the run's earlier models have learnt
    validation_fraction: float  # what `held_out` was meant to be
    folds: int | None = None  # if the run is cross-validated, and so holds nothing out

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The data without the images that are left out, and with each set of twins as a group."""
        return _apply(self.checked.dataset, self.division)

    @functools.cached_property
    def train(self) -> Split:
        """The images to train on, under the data set's classes."""
        whole = training_split(self.dataset)
        return whole.where(~whole.among(self.held_out))

    @property
    def trained_on(self) -> set[str]:
        """The digests of all the images that the trained model will have learnt."""
        names = [name for name in self.train.names if name in self.file_hashes]
        return self.learnt | {training_record.digest(self.file_hashes[name]) for name in names}

    @property
    def contents(self) -> str:
        """One digest of every image's bytes, or "" if they were not read."""
        if not self.file_hashes:
            return ""
        return hashlib.sha256(" ".join(self.file_hashes.values()).encode()).hexdigest()


@dataclass(frozen=True)
class Splits:
    """The splits of a run. Their labels index `classes`, which are those with training images."""

    classes: tuple[str, ...]
    train: Split
    held_out: dict[str, Split]  # val and then test, where they have images
    unknown: dict[str, dict[str, int]]  # by split, the image count of each class that is untrained

    @property
    def monitored(self) -> tuple[str, Split] | None:
        """The split that the curves show, with its name: val, else test."""
        return next(iter(self.held_out.items()), None)

    @property
    def final(self) -> tuple[str, Split]:
        """The split of the final score, with its name: test, else val, else what is scorable."""
        return next(reversed(self.held_out.items()), ("train", self.train.scorable))


def divide(
    dataset: Dataset, validation: Sequence[str], only: Sequence[str] | None = None
) -> Splits:
    """Return a run's splits. `validation` names the training images to hold out.

    Given `only`, the labels of other classes are dropped.
    """
    train, scored = training_split(dataset), _scored_splits(dataset)
    if validation:
        is_held_out = train.among(validation)
        scored = {"val": train.where(is_held_out), **scored}
        train = train.where(~is_held_out)
    counts = train.counts(len(dataset.classes))
    classes = tuple(name for name, count in zip(dataset.classes, counts, strict=True) if count)
    if only:
        classes = _named_classes(classes, only)

    held_out, unknown = {}, {}
    for name in SCORED_SPLITS:
        if name in scored:
            split, unknown[name] = splitting.relabel(scored[name], dataset.classes, classes)
            if len(split):
                held_out[name] = split
    train, _ = splitting.relabel(train, dataset.classes, classes)
    return Splits(classes, train, held_out, {} if only else unknown)


def fixed_sample(split: Split, count: int) -> np.ndarray:
    """Return a mask of at most `count` images, which is the same every time."""
    return np.random.default_rng(0).permutation(len(split)) < count


def read_hashes(dataset: Dataset, recipe: Recipe) -> dict[str, str]:
    """Return each image's hash by its name, unless there are too many files to read."""
    is_array = training_split(dataset).pixels is not None
    return hashes.by_name(dataset) if is_array or dataset.size <= recipe.data.check_limit else {}


def decide(
    checked: Checked,
    learnt: set[str],
    fraction: float,
    recipe: Recipe,
    runtime: Runtime,
    reporter: Reporter,
) -> DividedData:
    """Hold out about `fraction` of the training images, and apply this module's rules.

    `learnt` has the digests of the images that earlier models have learnt.
    """
    file_hashes = read_hashes(checked.dataset, recipe)
    copies = _copies(checked.duplicates, file_hashes)
    seen = _seen_before(checked.dataset, copies, file_hashes, learnt)
    left_out = _related_to_scored(checked.dataset, copies)
    dataset = _apply(checked.dataset, Division(left_out=left_out))

    first_twin = copies
    was_decoded = not dataset.in_memory and dataset.size <= recipe.data.check_limit
    if recipe.data.twins and (fraction or recipe.data.folds or was_decoded):
        near_twins = runtime.group.decide(
            lambda: _near_twins(dataset, runtime.threads, reporter), dict[str, str]
        )
        first_twin = splitting.merge_twins(copies, near_twins)

    # A unit is a set of images that must stay together. What bars one image bars its whole unit.
    train = training_split(dataset)
    units = splitting.units(train, first_twin)
    is_seen = np.isin(units, units[train.among(seen)])
    is_predicted = np.isin(units, units[train.among(train.unscored)])
    held_out: list[str] = []
    if fraction and not is_predicted.all():
        labelled = train.where(~is_predicted)
        contents = [file_hashes.get(name) or name for name in labelled.names]
        is_held_out = splitting.hold_out(
            labelled, fraction, first_twin, recipe.seed, contents, is_seen[~is_predicted]
        )
        held_out = labelled.where(is_held_out).names

    unscored = list(train.where(is_seen | is_predicted).names)
    for split in _scored_splits(dataset).values():
        unscored += split.where(split.among(seen | split.unscored)).names
    _note_unscored(dataset, seen, reporter)

    # Only the first process may have an earlier model's run folder, so its decision stands.
    decision = (held_out, Division(first_twin, left_out, unscored))
    held_out, division = runtime.group.decide(lambda: decision, tuple[list[str], Division])
    return DividedData(checked, file_hashes, held_out, division, learnt, fraction)


def lookalikes(data: DividedData) -> list[Problem]:
    """Return a problem for each image of the user's scored splits that has a twin in training.

    A split with only a few such images has none listed.
    """
    dataset, first_twin = data.checked.dataset, data.division.twins
    train = training_split(dataset)
    trained = train.where(~train.among(data.division.left_out))
    training_twin = {first_twin.get(name, name): name for name in trained.names}
    problems = []
    for split in _scored_splits(dataset).values():
        in_split = []
        for name in split.names:
            twin = training_twin.get(first_twin.get(name, name))
            if twin:
                detail = f"a near twin of the training image {twin}"
                in_split.append(Problem("lookalike", name, detail))
        if len(in_split) >= max(FEWEST_LOOKALIKES, MANY_LOOKALIKES * len(split)):
            problems += in_split
    return problems


def _scored_splits(dataset: Dataset) -> dict[str, Split]:
    return {name: split for name, split in dataset.splits.items() if name in SCORED_SPLITS}


def _named_classes(classes: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Return those of `classes` that `names` match, in their own order."""
    missing = class_names.missing(names, classes)
    if missing:
        raise ResnetkitError(
            f"No training image has {listing(missing)}. The classes are {listing(classes, 20)}."
        )
    positions = set(class_names.match(names, classes))
    return tuple(classes[position] for position in sorted(positions))


def _apply(dataset: Dataset, division: Division) -> Dataset:
    splits = {}
    for name, split in dataset.splits.items():
        if name in SCORED_SPLITS:
            split = split.where(~split.among(division.unscored))
        else:
            split = split.where(~split.among(division.left_out))
            split = replace(split, unscored=split.unscored.union(division.unscored))
        splits[name] = groups.with_twins(split, division.twins)
    return replace(dataset, splits=splits)


def _copies(duplicates: Mapping[str, str], file_hashes: Mapping[str, str]) -> dict[str, str]:
    """Map each later copy of a picture to the first: the check's duplicates, and equal bytes."""
    first_by_hash: dict[str, str] = {}
    equal_bytes = {}
    for name, file_hash in file_hashes.items():
        first = first_by_hash.setdefault(file_hash, name)
        if first != name:
            equal_bytes[name] = first
    return splitting.merge_twins(duplicates, equal_bytes)


def related(split: Split, others: Sequence[Split], copies: Mapping[str, str]) -> np.ndarray:
    """Return a mask of the images that are in `others`, copies of those, or in their groups."""
    pictures: set[str] = set()
    related_groups: set[str] = set()
    for other in others:
        pictures |= {copies.get(name, name) for name in other.names}
        related_groups |= {other.groups[name] for name in other.names if name in other.groups}
    is_related = [
        copies.get(name, name) in pictures or split.groups.get(name) in related_groups
        for name in split.names
    ]
    return np.array(is_related, dtype=bool)


def _seen_before(
    dataset: Dataset, copies: Mapping[str, str], file_hashes: Mapping[str, str], learnt: set[str]
) -> set[str]:
    """Return the images whose digests are among `learnt`, with their copies and their groups."""
    learnt_names = [
        name
        for name, file_hash in file_hashes.items()
        if training_record.digest(file_hash) in learnt
    ]
    learnt_images = [split.where(split.among(learnt_names)) for split in dataset.splits.values()]
    seen: set[str] = set()
    for split in dataset.splits.values():
        seen.update(split.where(related(split, learnt_images, copies)).names)
    return seen


def _related_to_scored(dataset: Dataset, copies: Mapping[str, str]) -> list[str]:
    """Return the training images that are copies of the user's scored ones, or in their groups."""
    train, class_count = training_split(dataset), len(dataset.classes)
    is_related = related(train, list(_scored_splits(dataset).values()), copies)
    is_lost = (train.counts(class_count) > 0) & (train.where(~is_related).counts(class_count) == 0)
    if is_lost.any():
        lost = [dataset.classes[label] for label in np.flatnonzero(is_lost)]
        raise ResnetkitError(
            f"Every training image of {listing(lost)} is a copy of a validation or test image, or "
            "in a group with one. A score would only show what the model remembers. Give the "
            "images without those splits, so that `train` makes its own."
        )
    return train.where(is_related).names


def _near_twins(dataset: Dataset, workers: int, reporter: Reporter) -> dict[str, str]:
    """Map each later near twin to the first, among the images that are in no group."""
    splits = [groups.ungrouped(split) for split in dataset.splits.values()]
    image_count = sum(len(split) for split in splits)
    if image_count > twins.MOST_IMAGES:
        raise ResnetkitError(
            f"Near twins are looked for among up to {twins.MOST_IMAGES:,} images, and this data "
            f"has {image_count:,}. Give it a validation split or groups. If its images are "
            "unrelated, give --set twins=false."
        )
    search = twins.find(splits, workers, reporter)
    if search.first_twin:
        _, later_twins = np.unique(list(search.first_twin.values()), return_counts=True)
        sizes = later_twins + 1
        reporter.note(
            f"Found {counted(len(sizes), 'set')} of near twins, with {sizes.sum():,} images in all "
            f"and {sizes.max():,} in the largest. Each set counts as one group. "
            "--set twins=false treats them as unrelated."
        )
    if search.one_scene > min(twins.SMALL_GROUP, image_count / 2):
        reporter.note(
            f"{search.one_scene:,} images look like one scene, and are nearly all that their "
            "classes have. So they are split, and the score is for that scene alone. For others "
            "it takes images of several."
        )
    return search.first_twin


def _note_unscored(dataset: Dataset, seen: set[str], reporter: Reporter) -> None:
    for name, split in _scored_splits(dataset).items():
        seen_count = split.among(seen).sum()
        if seen_count:
            reporter.note(
                f"{seen_count:,} images of '{name}' are not scored: the model or teacher has "
                "learnt them or their groups."
            )
    predicted = sum(split.among(split.unscored).sum() for split in dataset.splits.values())
    if predicted:
        reporter.note(
            f"{counted(predicted, 'label')} came from `predict`, so no score uses them. "
            f"{REMEDY_FOR_SCORING}"
        )
