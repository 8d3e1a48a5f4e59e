"""Finds what is wrong with a data set before any time is spent on it."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from resnetkit.core.errors import ResnetkitError, UnreadableImage, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import groups
from resnetkit.data.checks.comparison import DETAIL, same_picture
from resnetkit.data.checks.duplicates import SIGNATURE_BYTES, group, signature
from resnetkit.data.dataset import UNSPLIT, Dataset, Split
from resnetkit.data.decode import FIRST_FRAME_ONLY, brightest_of_16_bits, has_several_frames
from resnetkit.data.sources.caches import Cached, Thumbnails
from resnetkit.data.workers import chunks, map_batches

TINY_CLASS = 10
INSPECTED_SIDE = (
    224  # pixels; fixed, so that `check` and `train` find the same duplicates whatever the recipe
)


@dataclass(frozen=True)
class Checked:
    dataset: Dataset  # without its unreadable files, and with every problem
    fingerprint: str
    duplicates: dict[str, str]  # each later copy of a picture, to the first
    short_side: (
        int | None
    )  # of the typical image, capped at INSPECTED_SIDE; None if nothing was decoded


def check_listing(dataset: Dataset) -> Checked:
    """Only what shows without decoding."""
    pixels = next(iter(dataset.splits.values())).pixels
    problems = dataset.problems + groups.leaks(dataset) + _class_problems(dataset)
    side = None if pixels is None else min(pixels.shape[1:3])
    return Checked(replace(dataset, problems=problems), dataset.fingerprint(), {}, side)


def check_files(
    dataset: Dataset, workers: int, reporter: Reporter, thumbnails: Thumbnails | None = None
) -> Checked:
    """Decode every file. The same pass fills `thumbnails`, so that no photo is decoded twice."""
    if dataset.in_memory:
        return check_listing(dataset)
    files = [(split.source, name) for split in dataset.splits.values() for name in split.names]
    signatures = np.zeros((len(files), SIGNATURE_BYTES), np.uint8)
    sides = np.zeros(len(files), np.int64)
    several_frames = np.zeros(len(files), bool)
    brightest = np.zeros(len(files), np.int64)

    def inspect(index: int) -> Problem | int:
        source, name = files[index]
        try:
            image = source.image(
                name, max(INSPECTED_SIDE, thumbnails.short_side if thumbnails else 0)
            )
        except UnreadableImage as error:
            return Problem("unreadable", name, error.reason)
        signatures[index], sides[index] = signature(image), min(*image.size, INSPECTED_SIDE)
        several_frames[index], brightest[index] = (
            has_several_frames(image),
            brightest_of_16_bits(image),
        )
        if thumbnails:
            thumbnails.put(name, image)
        return source.length(name)

    outcomes: list[Problem | int] = []
    for batch in map_batches(inspect, chunks(len(files), 32), workers, ahead=1):
        outcomes += batch
        reporter.advance("checking", len(outcomes), len(files))
    unreadable = [outcome for outcome in outcomes if isinstance(outcome, Problem)]
    if len(unreadable) == len(files):
        raise ResnetkitError(
            f"No image in {dataset.path} is readable. {unreadable[0].path}: {unreadable[0].detail}."
        )
    bad = [problem.path for problem in unreadable]
    splits = {name: split.where(~split.among(bad)) for name, split in dataset.splits.items()}
    if thumbnails:
        splits = {
            name: replace(split, source=Cached(split.source, thumbnails))
            for name, split in splits.items()
        }
    dataset = replace(dataset, splits={name: split for name, split in splits.items() if len(split)})
    duplicates, repeated = _duplicate_problems(dataset.splits, signatures[sides > 0], workers)
    animated = [
        Problem("several-frames", files[at][1], FIRST_FRAME_ONLY)
        for at in np.flatnonzero(several_frames)
    ]
    dark = _too_dark(files[brightest.argmax()][1], int(brightest.max()))
    problems = dataset.problems + unreadable + animated + dark + repeated
    problems += groups.leaks(dataset) + _class_problems(dataset)
    # File lengths stand for the contents: decoders differ between machines, and a run may resume on another.
    lengths = hashlib.sha256(
        repr([outcome for outcome in outcomes if isinstance(outcome, int)]).encode()
    ).digest()
    side = int(np.median(sides[sides > 0]))
    return Checked(
        replace(dataset, problems=problems), dataset.fingerprint(lengths), duplicates, side
    )


def training_split(dataset: Dataset) -> Split:
    """The images to train on, or the reason why this data cannot be trained on."""
    split = dataset.splits.get("train") or dataset.splits.get(UNSPLIT)
    if split is None:
        raise ResnetkitError(
            f"{dataset.path} has no training images, only {listing(dataset.splits)}. Add some."
        )
    present = [
        name
        for name, count in zip(dataset.classes, split.counts(len(dataset.classes)), strict=True)
        if count
    ]
    if dataset.label_kind.has_objects:
        if not present or len(split) < 2:
            raise ResnetkitError(
                f"{dataset.path} needs at least two training images, and an object. Add some."
            )
    elif len(present) < 2 or len(split) < 2:
        raise ResnetkitError(
            f"{dataset.path} has training images for {listing(present) or 'no class'} only. "
            "A classifier needs at least two classes and two images: give each class its own folder. If the labels "
            "are in the files' names or elsewhere, list them in a table with the columns image and label."
        )
    return split


def _too_dark(name: str, brightest: int) -> list[Problem]:
    """Cameras of 10 to 14 bits save 16-bit files. `name` has the highest value of all such files."""
    if not 0 < brightest < 2**14:
        return []
    detail = (
        f"no 16-bit image has a value over this one's {brightest:,} of 65,535, so they are read as nearly black, and "
        f"detail is lost. Multiply them all by {2 ** (16 - brightest.bit_length()):,}, and those to predict as well"
    )
    return [Problem("too-dark", name, detail)]


def _duplicate_problems(
    splits: dict[str, Split], signatures: np.ndarray, workers: int
) -> tuple[dict[str, str], list[Problem]]:
    images = [
        (where, *image)
        for where, split in splits.items()
        for image in zip(split.names, split.labels, strict=True)
    ]

    def confirm(*pair: int) -> bool:
        originals = (
            splits[images[at][0]].source.uncached().image(images[at][1], DETAIL) for at in pair
        )
        try:
            return same_picture(*originals)
        except UnreadableImage:  # the file has changed since it was first read
            return False

    duplicates, problems = {}, []
    for index, first in enumerate(group(signatures, confirm, workers)):
        if first == index:
            continue
        (split, name, label), (first_split, first_name, first_label) = images[index], images[first]
        duplicates[name] = first_name
        conflict = not np.array_equal(label, first_label)
        if conflict:
            problems.append(
                Problem("conflict", name, f"the same picture as {first_name}, under another label")
            )
        if split != first_split:
            problems.append(
                Problem(
                    "leak",
                    name,
                    f"in {split}, and the same picture as {first_name} in {first_split}",
                )
            )
        elif not conflict:
            problems.append(Problem("duplicate", name, f"the same picture as {first_name}"))
    return duplicates, problems


def _class_problems(dataset: Dataset) -> list[Problem]:
    problems = []
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[class_names.loose(name).removesuffix(".0")].append(name)
    for first, *others in spellings.values():
        problems += [
            Problem("similar-classes", name, f"kept as a different class from '{first}'")
            for name in others
        ]
    if train := dataset.splits.get("train") or dataset.splits.get(UNSPLIT):
        for name, count in zip(
            dataset.classes, _examples(train, len(dataset.classes)), strict=True
        ):
            if count == 0:
                problems.append(
                    Problem("untrained-class", name, "no training images, so it is left out")
                )
            elif count < TINY_CLASS:
                examples = counted(count, "object" if dataset.label_kind.has_objects else "image")
                detail = f"only {examples} to train on, before any are held out; aim for at least {TINY_CLASS}"
                problems.append(Problem("tiny-class", name, detail))
    return problems


def _examples(split: Split, classes: int) -> np.ndarray:
    """How many images or objects each class has."""
    if not split.label_kind.has_objects:
        return split.counts(classes)
    labels = [own.labels[own.counted] for own in map(split.objects.__getitem__, split.names)]
    return np.bincount(np.concatenate([np.empty(0, np.int64), *labels]), minlength=classes)
