"""Weighing class folders against the label files that lie beside them."""

from collections import defaultdict

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import classes as class_names
from resnetkit.data import vocabulary
from resnetkit.data.formats import (
    class_tables,
    not_class_folders,
    side_by_side,
)
from resnetkit.data.formats.survey import Reading


def refuse_unless_classes(class_folders: Reading) -> None:
    inventory, wrappers = class_folders.inventory, class_folders.wrappers
    objection = not_class_folders.in_their_files(inventory)
    objection = objection or not_class_folders.in_side_files(inventory, wrappers)
    if objection:
        raise ResnetkitError(objection)


def labels_a_further_split(reading: Reading, class_folders: Reading) -> bool:
    """Return whether a table such as `test.csv` labels images that are in no class folder."""
    if reading.format is not class_tables.FORMAT or len(reading.match.files) > 1:
        return False
    (name,) = reading.match.files
    is_held_out = vocabulary.split_of_file(name) in ("val", "test")
    if not is_held_out or vocabulary.is_named_as_results(name):
        return False
    try:
        items = [item for item in reading.inventory.items if not item.is_missing]
    except ResnetkitError:  # it has no labels
        return False
    in_folders = {item.image for item in class_folders.inventory.items}
    return len({item.labels for item in items if item.image not in in_folders}) > 1


def are_not_classes(class_folders: Reading, of_boxes: list[Reading]) -> bool:
    """Return whether the boxes, or the folders' own files, speak against the folders."""
    folder_of_image = {item.image: str(item.labels[0]) for item in class_folders.inventory.items}
    for boxes in of_boxes:
        if side_by_side.has_images_outside_class_folders(boxes.inventory):
            return True
        by_folder = defaultdict(list)
        for item in boxes.inventory.items:
            if item.image in folder_of_image:
                by_folder[folder_of_image[item.image]].append(item)
        if not by_folder or side_by_side.are_batches(list(by_folder.items())):
            return True
    return not_class_folders.in_their_files(class_folders.inventory) is not None


def remaining_sources(class_folders: Reading, label_files: list[Reading]) -> list[Reading]:
    """Return the sources of labels that remain. A file that only indexes the folders is none."""
    for label_file in label_files:
        if _only_indexes(label_file, class_folders):
            continue
        # A tool's export is meant to be used, as is a table that extends the folders' classes.
        has_same_classes = set(class_folders.inventory.classes) >= set(label_file.dataset.classes)
        if has_same_classes or label_file.match.rules_out_folders or _is_for_a_split(label_file):
            return label_files
        return [*label_files, class_folders]
    return [class_folders]


def _is_for_a_split(label_file: Reading) -> bool:
    """Return whether all of a file's images lie in a folder such as `train/`, which is no class."""
    folders_used = {item.image.partition("/")[0] for item in label_file.inventory.items}
    return all(map(vocabulary.is_split_folder, folders_used))


def _only_indexes(label_file: Reading, class_folders: Reading) -> bool:
    """Return whether a file says nothing about the labels that the folders do not."""
    classes, folder_classes = label_file.dataset.classes, set(class_folders.inventory.classes)
    by_file = {item.image: item.labels for item in label_file.inventory.items}
    by_folder = {item.image: item.labels for item in class_folders.inventory.items}
    if folder_classes.issuperset(classes):
        has_more_images = by_file.keys() > by_folder.keys()
        return not has_more_images
    divides_alike = by_file.keys() <= by_folder.keys() and class_names.is_one_to_one(
        list(by_file.values()), [by_folder[image] for image in by_file]
    )
    if label_file.match.rules_out_folders:
        return divides_alike
    numbers_the_folders = divides_alike and all(map(str.isdecimal, classes))
    # A list of URLs or checksums has a different "label" for each image.
    is_no_labelling = len(classes) == len(by_file) > max(2, len(folder_classes))
    return numbers_the_folders or is_no_labelling
