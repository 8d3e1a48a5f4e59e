"""The pipeline from end to end: from any format's `Inventory` to a `Dataset`.

1. `finding` gives each item its image's file. Choosing a format may have done this already.
2. `naming` turns its labels into the names of classes.
3. `splits` says which split it is in.
4. For shapes, `conventions` and `placing` give boxes in upright pixels. Where a class is wanted
   for each pixel, `painting` gives regions, from those shapes or from class masks.
5. Here the classes are numbered and the splits are built.

Every step names what it leaves out in a problem, and `accounting` names the images that remain.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import groups, vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import UNSPLIT, Dataset, LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.parsing import sheets
from resnetkit.data.pipeline import (
    accounting,
    conventions,
    finding,
    naming,
    painting,
    placing,
    side_files,
    splits,
)
from resnetkit.data.pipeline.records import Inventory, Item, Label, NoLabels, Order, Request
from resnetkit.data.pipeline.shapes import Rectangle, Shape
from resnetkit.data.pipeline.side_files import SideFile
from resnetkit.data.tree import Tree
from resnetkit.data.vocabulary import SPLITS

MAX_LABEL_CELLS = 2 * 10**9  # images times classes
# Up to this fraction of images with several rows, the rows are slips in a table of single labels.
MOST_SLIPS = 0.05
# Kinds of problem that can leave nothing to learn from, the most telling first.
CAUSES = ("bad-labels", "missing", "unreadable", "conflict", "dropped-box", "ignored", "unlabelled")

ItemsBySplit = dict[str, list[Item]]


def to_dataset(
    inventory: Inventory,
    request: Request,
    wrappers: Sequence[Tree] = (),
    coverage: accounting.LabelCoverage | None = None,
) -> Dataset:
    """Run the pipeline. `wrappers` are folders around the data, which may hold lists of splits.

    Python objects have no `coverage`, since no folder's images are expected among them.
    """
    resolve(inventory, request, wrappers)
    if coverage:
        accounting.report_unlisted(inventory, coverage)
    if inventory.has_objects:
        classes, built = _object_splits(inventory, request)
    else:
        classes, built = _image_splits(inventory, request)
    dataset = Dataset(
        inventory.location,
        classes,
        built,
        inventory.all_problems(),
        category_ids={tidy(name): number for name, number in inventory.category_ids.items()},
        class_numbers=inventory.class_numbers,
        layout=inventory.layout,
    )
    return _with_groups_and_predictions(dataset, inventory)


def resolve(inventory: Inventory, request: Request, wrappers: Sequence[Tree] = ()) -> None:
    """Run the steps that need no image opened, unless they have been run."""
    if inventory.is_resolved:
        return
    finding.find_images(inventory)
    naming.name_classes(inventory, request)  # the labels of missing images are evidence too
    inventory.items = [item for item in inventory.items if not item.is_missing]
    inventory.listed_images = accounting.listed_images(inventory)

    side = []
    if inventory.reviews_side_files:
        side = side_files.unused(inventory.tree, inventory.used_files, wrappers)
    if inventory.has_objects:  # labelling tools leave many files of their own beside the boxes
        side = [file for file in side if _may_list_splits(file)]
    splits.assign(inventory, side)
    side_files.report(inventory, side)

    _drop_faulty_items(inventory)
    conventions.settle(inventory)
    inventory.is_resolved = True


def _may_list_splits(file: SideFile) -> bool:
    mentions_split = vocabulary.split_of_file(file.name) or splits.is_named_as_splits(file.name)
    is_table = file.path.suffix.lower() in sheets.SUFFIXES
    return bool(mentions_split or is_table) and not file.series_length


def _drop_faulty_items(inventory: Inventory) -> None:
    usable = []
    for item in inventory.items:
        if item.damage:
            inventory.report_damage(item)
        elif item.lack_of_labels:
            inventory.report("unlabelled", item.image, item.lack_of_labels)
        else:
            usable.append(item)
    inventory.items = usable


def _object_splits(
    inventory: Inventory, request: Request
) -> tuple[tuple[str, ...], dict[str, Split]]:
    inventory.items.sort(key=lambda item: item.image)
    for first, second in itertools.pairwise(inventory.items):
        if first.image == second.image:
            files = listing(dict.fromkeys([first.origin, second.origin]))
            raise ResnetkitError(f"{first.image} is labelled more than once, in {files}. Keep one.")
    for item in inventory.items:
        if item.labels:
            inventory.report_unused(item.origin, "flags or categories that label the whole image")

    kind = LabelKind.PIXELS if inventory.has_class_masks else request.wanted or LabelKind.BOXES
    if kind is LabelKind.PIXELS:
        classes, images = painting.paint_all(inventory, request)
    else:
        images = placing.place_all(inventory, request)
        classes = tuple(sorted(set[str]().union(*(image.classes for image in images))))
    accounting.refuse_mostly_damaged(inventory, len(images))
    # Images that are all said to be empty can be added to other data, or scored for false alarms.
    is_none_left_out = 0 < len(images) == len(inventory.listed_images)
    is_all_background = is_none_left_out and all(map(_is_placeholder, inventory.shapes()))
    if not classes and not is_all_background:
        lack = f"{inventory.layout} labels, but no image with a usable object"
        raise _nothing_usable(inventory, lack)
    _limit_label_cells(inventory, len(images), len(classes))

    position = {name: index for index, name in enumerate(classes)}
    by_split: dict[str, dict[str, Objects]] = {name: {} for name in (*SPLITS, UNSPLIT)}
    for image in images:
        assert image.objects is not None
        labels = np.array([position[name] for name in image.classes], np.int64)
        objects = replace(image.objects, labels=labels)
        by_split[image.item.split or UNSPLIT][image.item.image] = objects
    built = {}
    for name, objects_by_image in by_split.items():
        if any(map(len, objects_by_image.values())) or (objects_by_image and not classes):
            built[name] = Split.of_objects(objects_by_image, len(classes), inventory.images, kind)
        elif objects_by_image:
            inventory.report_unlabelled_split(name, len(objects_by_image))
    return classes, built


def _is_placeholder(shape: Shape) -> bool:
    """Return whether this is the box of zeros that some tools give an image with no object."""
    return isinstance(shape, Rectangle) and not any(shape.numbers)


def _image_splits(
    inventory: Inventory, request: Request
) -> tuple[tuple[str, ...], dict[str, Split]]:
    has_lists = any(len(item.labels) > 1 for item in inventory.items)
    by_split = _without_unlabelled_splits(inventory, _one_item_for_each_image(inventory.items))
    kind = _label_kind(by_split, request, has_lists)
    if kind is LabelKind.ONE_CLASS:
        by_split = {name: _with_one_label(inventory, items) for name, items in by_split.items()}

    used: set[Label] = set()
    for item in itertools.chain(*by_split.values()):
        used.update(item.labels)
    if not used:
        if inventory.items and not any(item.labels for item in inventory.items):
            raise NoLabels(f"No image in {inventory.location} has a label.")
        raise _nothing_usable(inventory, "no usable image")
    numbers = sorted(label for label in used if isinstance(label, int))
    names = sorted(label for label in used if isinstance(label, str))
    classes = tuple(dict.fromkeys([*inventory.classes, *map(str, numbers), *names]))
    position_of_name = {name: index for index, name in enumerate(classes)}
    position = {label: position_of_name[str(label)] for label in used}
    if kind is LabelKind.SEVERAL_CLASSES:
        _limit_label_cells(inventory, sum(map(len, by_split.values())), len(classes))

    built = {}
    for name, items in by_split.items():
        if inventory.order is not Order.AS_LISTED:
            items.sort(key=lambda item: item.image)
        if inventory.order is Order.BY_CLASS and kind is LabelKind.ONE_CLASS:
            items.sort(key=lambda item: position[item.labels[0]])
        if items:
            labels = _label_array(items, position, len(classes), kind)
            built[name] = Split([item.image for item in items], labels, inventory.images, kind)
    return classes, built


def _one_item_for_each_image(items: list[Item]) -> ItemsBySplit:
    """Return each split's items. An image that has several gets all of their labels."""
    by_split: dict[str, dict[str, Item]] = {name: {} for name in (*SPLITS, UNSPLIT)}
    for item in items:
        first = by_split[item.split or UNSPLIT].setdefault(item.image, item)
        if first is not item:
            first.labels = tuple(dict.fromkeys(first.labels + item.labels))
    return {name: list(images.values()) for name, images in by_split.items() if images}


def _without_unlabelled_splits(inventory: Inventory, by_split: ItemsBySplit) -> ItemsBySplit:
    """Drop a split whose labels are all empty, or placeholders for labels that are withheld."""
    labels = {}
    for name, items in by_split.items():
        labels[name] = set(itertools.chain(*{item.labels for item in items}))
    placeholders = naming.PLACEHOLDERS - labels.get("train", set())
    labelled = {name: items for name, items in by_split.items() if labels[name] - placeholders}
    if not labelled:
        return by_split
    for name, items in by_split.items():
        if name not in labelled:
            inventory.report_unlabelled_split(name, len(items))
    return labelled


def _label_kind(by_split: ItemsBySplit, request: Request, has_lists: bool) -> LabelKind:
    """Return whether images have one label or several. `has_lists` means several in a record."""
    if request.wanted and not request.wanted.has_objects:
        return request.wanted
    image_count = sum(map(len, by_split.values()))
    with_several = sum(len(item.labels) > 1 for item in itertools.chain(*by_split.values()))
    if has_lists or with_several > MOST_SLIPS * image_count:
        return LabelKind.SEVERAL_CLASSES
    return LabelKind.ONE_CLASS


def _with_one_label(inventory: Inventory, items: list[Item]) -> list[Item]:
    for item in items:
        if not item.labels:
            inventory.report("unlabelled", item.image, "its label is empty")
        elif len(item.labels) > 1:
            detail = (
                f"listed as {listing(sorted(map(str, item.labels)))}, so left out; "
                "if all apply, use --task multilabel"
            )
            inventory.report("conflict", item.image, detail)
    return [item for item in items if len(item.labels) == 1]


def _label_array(
    items: list[Item], position: dict[Label, int], class_count: int, kind: LabelKind
) -> np.ndarray:
    if kind is LabelKind.ONE_CLASS:
        return np.array([position[item.labels[0]] for item in items], dtype=np.int64)
    labels = np.zeros((len(items), class_count), dtype=bool)
    for row, item in zip(labels, items, strict=True):
        row[[position[label] for label in item.labels]] = True
    return labels


def _with_groups_and_predictions(dataset: Dataset, inventory: Inventory) -> Dataset:
    named_groups = {item.image: item.group for item in inventory.items if item.group}
    if named_groups:
        dataset = groups.assigned(dataset, named_groups)
    if inventory.predicted_files:
        predicted_images = frozenset(
            item.image for item in inventory.items if item.origin in inventory.predicted_files
        )
        marked = {
            name: replace(split, unscored=predicted_images)
            for name, split in dataset.splits.items()
        }
        dataset = replace(dataset, splits=marked)
    return dataset


def _limit_label_cells(inventory: Inventory, image_count: int, class_count: int) -> None:
    if image_count * class_count > MAX_LABEL_CELLS:
        raise ResnetkitError(
            f"{inventory.location}: images times classes is over the limit of {MAX_LABEL_CELLS:,}."
        )


def _nothing_usable(inventory: Inventory, lack: str) -> ResnetkitError:
    """Return the refusal of data that has nothing to learn from, with its likeliest cause."""
    message = f"{inventory.location} has {lack}."
    causes = [problem for problem in inventory.all_problems() if problem.kind in CAUSES]
    if not causes:
        return ResnetkitError(f"{message} Label some.")
    cause = min(causes, key=lambda problem: CAUSES.index(problem.kind))
    message += f" For one, {cause.path}: {cause.detail}."
    if cause.kind == "missing":
        message += " Put the images under its folder, or give paths relative to the table or file."
    return ResnetkitError(message)
