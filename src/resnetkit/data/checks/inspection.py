"""The check: finding what is wrong with a data set before any time is spent on training."""

import hashlib
import itertools
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from resnetkit.config.card import Window, Windowing
from resnetkit.core.errors import ResnetkitError, UnreadableImage, counted, listing
from resnetkit.core.problems import Problem, other_scale
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import decode, groups
from resnetkit.data.checks import depths, duplicates
from resnetkit.data.dataset import Dataset, LabelKind, Split, training_images
from resnetkit.data.deep import Decoded
from resnetkit.data.sources.caches import Thumbnails, ThumbnailSource
from resnetkit.data.sources.protocol import ImageSource
from resnetkit.data.transforms import window
from resnetkit.data.workers import chunks, map_batches

TINY_CLASS = 10  # a class with fewer examples is reported
INSPECTED_SIDE = 224  # fixed, so that `check` and `train` find the same copies whatever the recipe
IMAGES_A_TASK = 8  # handing a thread one small file costs nearly as much as decoding it
EXTRA_BAND = "has a further band, such as infrared, which is no transparency and is not used"


@dataclass(frozen=True)
class Checked:
    """What the check found."""

    dataset: Dataset  # without its unreadable files, and with every problem
    fingerprint: str
    duplicates: dict[str, str]  # each later copy of a picture, to the first
    short_side: int | None  # of the typical image, up to INSPECTED_SIDE; None if none was decoded


@dataclass(frozen=True, slots=True)
class _Inspected:
    """What is kept of one readable image."""

    split_name: str
    index: int  # in that split, as it was listed
    name: str
    file_length: int
    short_side: int  # up to INSPECTED_SIDE
    has_several_frames: bool
    has_extra_band: bool
    warning: str | None  # if its values do not suit the window
    extent: Window | None  # of its values, if they are deep


def check_listing(dataset: Dataset) -> Checked:
    """Find only the problems that show without decoding."""
    problems = dataset.problems + groups.leaks(dataset) + _class_problems(dataset)
    pixels = dataset.first_split.pixels
    short_side = None if pixels is None else min(pixels.shape[1:3])
    return Checked(replace(dataset, problems=problems), dataset.fingerprint(), {}, short_side)


def check_files(
    dataset: Dataset, workers: int, reporter: Reporter, thumbnails: Thumbnails | None = None
) -> Checked:
    """Decode every file, and find every problem.

    The same pass fills `thumbnails`, from which the checked data then reads its images.
    """
    if dataset.in_memory:
        return check_listing(dataset)
    images, signatures, unreadable = _inspect_all(dataset, workers, reporter, thumbnails)
    if not images:
        first = unreadable[0]
        raise ResnetkitError(
            f"No image in {dataset.path} is readable. {first.path}: {first.detail}."
        )
    copies = _find_copies(dataset, images, signatures, workers)
    readable = _without_unreadable(dataset, unreadable, thumbnails)
    problems = [
        *dataset.problems,
        *unreadable,
        *_file_problems(images),
        *_scale_problems(images),
        *_copy_problems(dataset, copies),
        *groups.leaks(readable),
        *_class_problems(readable),
    ]
    # Lengths stand for the contents: decoders differ between machines, and a run may move.
    file_lengths = repr([image.file_length for image in images]).encode()
    return Checked(
        dataset=replace(readable, problems=problems),
        fingerprint=readable.fingerprint(hashlib.sha256(file_lengths).digest()),
        duplicates={copy.name: original.name for copy, original in copies},
        short_side=int(np.median([image.short_side for image in images])),
    )


def training_split(dataset: Dataset) -> Split:
    """Return the images to train on, or raise the reason why this data cannot be trained on."""
    split = training_images(dataset.splits)
    if split is None:
        raise ResnetkitError(
            f"{dataset.path} has no training images, only {listing(dataset.splits)}. Add some."
        )
    classes = list(itertools.compress(dataset.classes, split.counts(len(dataset.classes))))
    if dataset.label_kind is LabelKind.PIXELS:
        if len(classes) < 2 or len(split) < 2:
            raise ResnetkitError(
                f"{dataset.path} needs at least two training images, and two classes in their "
                f"masks. It has {len(split):,}, with {listing(classes) or 'no class'}."
            )
    elif dataset.label_kind.has_objects:
        if not classes or len(split) < 2:
            raise ResnetkitError(
                f"{dataset.path} needs at least two training images, and an object. Add some."
            )
    elif len(classes) < 2 or len(split) < 2:
        raise ResnetkitError(
            f"{dataset.path} has training images for {listing(classes) or 'no class'} only. "
            "A classifier needs at least two classes and two images: give each class its own "
            "folder. If the labels are in the files' names or elsewhere, list them in a table with "
            "the columns image and label."
        )
    return split


# Decoding every image


def _inspect_all(
    dataset: Dataset, workers: int, reporter: Reporter, thumbnails: Thumbnails | None
) -> tuple[list[_Inspected], np.ndarray, list[Problem]]:
    """Return the readable images, their signatures, and a problem for each unreadable one."""
    listed: list[tuple[str, int]] = []
    for split_name, split in dataset.splits.items():
        listed += [(split_name, index) for index in range(len(split))]
    signatures = np.zeros((len(listed), duplicates.SIGNATURE_BYTES), np.uint8)
    decoded_side = max(INSPECTED_SIDE, thumbnails.short_side if thumbnails else 0)

    def inspect(row: int) -> _Inspected | Problem:
        split_name, index = listed[row]
        split = dataset.splits[split_name]
        name = split.names[index]
        try:
            image = split.image(index, decoded_side)
            signatures[row] = _signature(image, split.source, name)
        except UnreadableImage as error:
            return Problem("unreadable", name, error.reason)
        if thumbnails:
            thumbnails.put(name, image)
        return _Inspected(
            split_name,
            index,
            name,
            file_length=split.source.length(name),
            short_side=min(*image.size, INSPECTED_SIDE),
            has_several_frames=window.has_several_frames(image),
            has_extra_band=window.has_extra_band(image),
            warning=window.warning_of(image),
            extent=window.extent_of(image),
        )

    def inspect_each(rows: range) -> list[_Inspected | Problem]:
        return [inspect(row) for row in rows]

    outcomes: list[_Inspected | Problem] = []
    batches = ([rows] for rows in chunks(len(listed), IMAGES_A_TASK))
    for (inspected,) in map_batches(inspect_each, batches, workers, ahead=4 * workers):
        outcomes += inspected
        reporter.advance("checking", len(outcomes), len(listed))
    images = [outcome for outcome in outcomes if isinstance(outcome, _Inspected)]
    unreadable = [outcome for outcome in outcomes if isinstance(outcome, Problem)]
    is_readable = np.array([isinstance(outcome, _Inspected) for outcome in outcomes], dtype=bool)
    return images, signatures[is_readable], unreadable


def _signature(picture: Image.Image, source: ImageSource, name: str) -> np.ndarray:
    """Return the picture's signature, or that of its stored values if the window left it blank."""
    signature = duplicates.signature(picture)
    if np.ptp(signature) or not window.extent_of(picture):
        return signature
    stored = source.read(name)
    own_windowing = window.spanning([stored])
    assert own_windowing
    return duplicates.signature(window.to_picture(stored, own_windowing, name))


def _without_unreadable(
    dataset: Dataset, unreadable: list[Problem], thumbnails: Thumbnails | None
) -> Dataset:
    """Return the data without these images, and with the rest read from any `thumbnails`."""
    splits = {}
    for split_name, split in dataset.splits.items():
        is_unreadable = split.among(problem.path for problem in unreadable)
        if len(split) > 1 and is_unreadable.all():
            first = next(problem for problem in unreadable if problem.path == split.names[0])
            raise ResnetkitError(
                f"No image of the split '{split_name}' in {dataset.path} can be used. "
                f"{first.path}: {first.detail}. Correct them, or take that split out."
            )
        split = split.where(~is_unreadable)
        if thumbnails:
            split = replace(split, source=ThumbnailSource(split.source, thumbnails))
        if len(split):
            splits[split_name] = split
    return replace(dataset, splits=splits)


def _find_copies(
    dataset: Dataset, images: list[_Inspected], signatures: np.ndarray, workers: int
) -> list[tuple[_Inspected, _Inspected]]:
    """Return each later copy of a picture, with the first."""

    def in_detail(image: _Inspected) -> Decoded:
        return dataset.splits[image.split_name].source.read(image.name, duplicates.COMPARED_SIDE)

    def look_alike(pair: list[Decoded], windowing: Windowing) -> bool:
        pictures = [window.to_picture(image, windowing, "the image") for image in pair]
        return duplicates.same_picture(*pictures)

    def confirm(first: int, second: int) -> bool:
        try:
            pair = [in_detail(images[first]), in_detail(images[second])]
            if not look_alike(pair, dataset.windowing):
                return False
            # The data's window may have clipped all that tells two deep images apart.
            own_windowing = window.spanning(pair)
            return own_windowing is None or look_alike(pair, own_windowing)
        except UnreadableImage:  # the file has changed since it was first read
            return False

    firsts = duplicates.first_copies(signatures, confirm, workers).tolist()
    return [(images[row], images[first]) for row, first in enumerate(firsts) if first != row]


# Each kind of problem


def _file_problems(images: list[_Inspected]) -> list[Problem]:
    problems = []
    for image in images:
        if image.has_several_frames:
            problems.append(Problem("several-frames", image.name, decode.FIRST_FRAME_ONLY))
        if image.has_extra_band:
            problems.append(Problem("extra-band", image.name, EXTRA_BAND))
    return problems


def _scale_problems(images: list[_Inspected]) -> list[Problem]:
    """Report the images that do not suit the window, but not the dark end of many exposures."""
    extents = [image.extent for image in images if image.extent]
    crossed = [top for top in window.CAMERA_MAXIMA if depths.count_just_over(top, extents)]
    problems = []
    for image in images:
        is_merely_dark = image.extent and window.filled_maximum(image.extent) in crossed
        if image.warning and not is_merely_dark:
            problems.append(other_scale(image.name, image.warning))
    return problems


def _copy_problems(dataset: Dataset, copies: list[tuple[_Inspected, _Inspected]]) -> list[Problem]:
    """Report each copy: as a conflict, a leak or both, or else as a mere duplicate."""
    problems = []
    for copy, original in copies:
        copy_labels = dataset.splits[copy.split_name].labels_of(copy.index)
        original_labels = dataset.splits[original.split_name].labels_of(original.index)
        same_as = f"the same picture as {original.name}"
        if copy_labels != original_labels:
            problems.append(Problem("conflict", copy.name, f"{same_as}, under another label"))
        if copy.split_name != original.split_name:
            detail = f"in {copy.split_name}, and {same_as} in {original.split_name}"
            problems.append(Problem("leak", copy.name, detail))
        elif copy_labels == original_labels:
            problems.append(Problem("duplicate", copy.name, same_as))
    return problems


def _class_problems(dataset: Dataset) -> list[Problem]:
    return _similar_class_problems(dataset.classes) + _small_class_problems(dataset)


def _similar_class_problems(classes: tuple[str, ...]) -> list[Problem]:
    """Report names that may be slips for each other, such as `Cat` and `cat`, or 1.0 and 1."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(class_names.loose(name).removesuffix(".0"), []).append(name)
    problems = []
    for first, *others in spellings.values():
        detail = f"kept as a different class from '{first}'"
        problems += [Problem("similar-classes", name, detail) for name in others]
    return problems


def _small_class_problems(dataset: Dataset) -> list[Problem]:
    train = training_images(dataset.splits)
    if train is None:
        return []
    if dataset.label_kind.has_boxes:
        noun, counts = "object", _object_counts(train, len(dataset.classes))
    else:
        noun, counts = "image", train.counts(len(dataset.classes))
    problems = []
    for name, count in zip(dataset.classes, counts, strict=True):
        if count == 0:
            detail = "no training images, so it is left out"
            problems.append(Problem("untrained-class", name, detail))
        elif count < TINY_CLASS:
            detail = (
                f"only {counted(count, noun)} to train on, before any are held out; "
                f"aim for at least {TINY_CLASS}"
            )
            problems.append(Problem("tiny-class", name, detail))
    return problems


def _object_counts(split: Split, classes: int) -> np.ndarray:
    """Return how many counted objects each class has."""
    labels = [np.empty(0, np.int64)]
    for name in split.names:
        objects = split.objects[name]
        labels.append(objects.labels[objects.counted])
    return np.bincount(np.concatenate(labels), minlength=classes)
