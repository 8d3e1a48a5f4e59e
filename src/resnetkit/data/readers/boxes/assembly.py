"""From a Listing to a Dataset: each image's boxes are checked, the classes are numbered, and the splits are formed."""

from collections import Counter
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import NoMasks, ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.data import classes as class_names
from resnetkit.data import groups
from resnetkit.data.dataset import UNSPLIT, Dataset, LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.readers import predictions
from resnetkit.data.readers.boxes.checking import CheckedImage, check
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.sources.files import Files
from resnetkit.data.workers import chunks, map_batches

MAX_CELLS = 2 * 10**9  # images times classes
THREADS = 4  # that read the images' headers
MOST_OUTSIDE = (
    0.1  # if more of the boxes than this lie outside their images, the numbers have been misread
)


def to_dataset(found: Listing, request: Request) -> Dataset:
    kind = _label_kind(found, request)
    if twice := [
        name for name, count in Counter(entry.image for entry in found.entries).items() if count > 1
    ]:
        files = dict.fromkeys(
            entry.label_file for entry in found.entries if entry.image == twice[0]
        )
        raise ResnetkitError(
            f"{twice[0]} is labelled more than once, in {listing(files)}. Keep one."
        )
    entries, checked = sorted(found.entries, key=lambda entry: entry.image), list[CheckedImage]()
    for batch in map_batches(
        lambda at: check(entries[at], found, kind), chunks(len(entries), 256), THREADS, 1
    ):
        checked += batch
        request.reporter.advance("reading labels", len(checked), len(entries))
    for entry in entries:
        if entry.labels:
            found.unused(entry.label_file, "flags or categories that label the whole image")
    problems = found.all_problems() + [problem for one in checked for problem in one.problems]
    classes = _classes(found, checked, problems)
    if rotated := sum(box.rotated for entry in entries for box in entry.boxes):
        request.reporter.note(
            f"{counted(rotated, 'rotated box')}: each is read as the upright box around it."
        )
    source = found.source or Files(found.root)
    splits = {
        name: Split.of_objects(objects, len(classes), source, kind)
        for name, objects in _by_split(checked, classes, problems).items()
    }
    if not splits:
        raise ResnetkitError(
            f"In {found.root}, no image of train, val or test has an object. Label some."
        )
    ids = {class_names.tidy(name): key for name, key in found.category_ids.items()}
    dataset = Dataset(found.root, classes, splits, problems, category_ids=ids)
    return predictions.marked(groups.assigned(dataset, found.groups), found.predicted)


def _label_kind(found: Listing, request: Request) -> LabelKind:
    has_masks = any(
        entry.instances or any(box.outline for box in entry.boxes) for entry in found.entries
    )
    if request.wanted == LabelKind.MASKS and not has_masks:
        raise NoMasks(
            f"{found.root} has boxes but no masks. Masks are polygons, ellipses, painted regions, or instance PNGs "
            "in SegmentationObject/ or masks/. Leave out --task to train a detector."
        )
    if has_masks and request.wanted is None:
        request.reporter.note("This data also has masks. --task segment uses them.")
    return request.wanted or LabelKind.BOXES


def _classes(
    found: Listing, checked: list[CheckedImage], problems: list[Problem]
) -> tuple[str, ...]:
    """The sorted names of the classes, unless the labels as a whole are unusable."""
    outside, listed = (
        sum(one.boxes_outside for one in checked),
        sum(len(one.entry.boxes) for one in checked),
    )
    if outside > max(4, MOST_OUTSIDE * listed):
        raise ResnetkitError(
            f"In {found.root}, {outside:,} of {listed:,} boxes lie mostly outside their images, so the others cannot "
            "be trusted. VOC's numbers are two corners, COCO's x, y, width and height, and YOLO's the centre and size."
        )
    classes = tuple(sorted({label for one in checked for label in one.labels}))
    if not classes:
        causes = [
            problem for problem in problems if problem.kind not in ("background", "unnamed-classes")
        ]
        causes.sort(key=lambda problem: problem.kind == "unlabelled")
        advice = (
            f" For one, {causes[0].path}: {causes[0].detail}." if causes else " Label some objects."
        )
        if causes and not checked and causes[0].kind == "missing":
            advice += " Put the images in a folder named images, beside the labels."
        raise ResnetkitError(
            f"{found.root} has {found.layout} labels, but no image with a usable object.{advice}"
        )
    if len(classes) * len(checked) > MAX_CELLS:
        raise ResnetkitError(
            f"{found.root} is over the limit of {MAX_CELLS:,} for images times classes."
        )
    return classes


def _by_split(
    checked: list[CheckedImage], classes: tuple[str, ...], problems: list[Problem]
) -> dict[str, dict[str, Objects]]:
    """Each split's images with their numbered objects. A split that has no object at all counts as absent."""
    divided, position = (
        any(one.entry.split for one in checked),
        {name: at for at, name in enumerate(classes)},
    )
    by_split: dict[str, dict[str, Objects]] = {
        name: {} for name in ("train", "val", "test", UNSPLIT)
    }
    for one in checked:
        if one.objects is not None and divided and not one.entry.split:
            problems.append(Problem("ignored", one.entry.image, "not in train, val or test"))
        elif one.objects is not None:
            labels = np.array([position[label] for label in one.labels], np.int64)
            by_split[one.entry.split or UNSPLIT][one.entry.image] = replace(
                one.objects, labels=labels
            )
    labelled = {name: images for name, images in by_split.items() if any(map(len, images.values()))}
    for name, images in by_split.items():
        if images and name not in labelled:
            detail = f"the split has {counted(len(images), 'image')} and no object, so it is treated as absent"
            problems.append(Problem("unlabelled", name, detail))
    return labelled
