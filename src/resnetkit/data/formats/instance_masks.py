"""PNGs with one value for each object and no file of boxes: `masks/`, or `SegmentationObject/`.

The classes come from `SegmentationClass/` if that is there, as labelme and CVAT export it.
Otherwise there is one class.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import masks, vocabulary
from resnetkit.data.formats import label_files, mask_pngs, voc
from resnetkit.data.formats.mask_values import MaskSurvey
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pipeline.finding import Namesakes
from resnetkit.data.pipeline.records import UNNAMED_CLASS, FolderSplits, Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Rectangle
from resnetkit.data.tree import Tree, file_name

LAYOUT = "instance PNGs"
# Older versions of labelme keep arrays in the plainly named folders, and PNGs in the first here.
MASK_FOLDERS = ("segmentationobjectpng", *voc.MASK_FOLDERS, "pedmasks")
OTHER_LABELS = (".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv")


@dataclass(frozen=True)
class _Folders:
    place: str  # the root's prefix, or a split's
    images: str
    masks: str


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    every = [] if tree.file else _folders(tree)
    if not every:
        return None
    # These PNGs often lie beside VOC's or COCO's own label files, which say more.
    has_other_labels = label_files.for_many_images(tree, *OTHER_LABELS) or any(
        tree.child(folders.place, voc.LABEL_FOLDERS) for folders in every
    )
    confidence = Confidence.STRUCTURE if has_other_labels else Confidence.LABEL_FILES
    prefixes = [folders.masks for folders in every]
    return FormatMatch(tree, prefixes, True, confidence, rules_out_folders=True)


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, has_objects=True, are_images_found=True)
    inventory.folder_splits = FolderSplits.ALWAYS
    is_stated = request.options.layout == FORMAT.name
    for folders in _folders(match.tree):
        _read_folders(inventory, folders, is_stated)
        voc.use_image_sets(inventory, folders.place, "segmentation")
    return inventory


NEEDS = "images/ beside masks/, whose PNGs have a value for each object"
FORMAT = Format("instance-masks", LAYOUT, NEEDS, detect, read, may_lie_side_by_side=False)


def has_pngs(tree: Tree) -> bool:
    """Return whether the tree has this layout's folders."""
    return bool(_folders(tree))


def _folders(tree: Tree) -> list[_Folders]:
    every = []
    for place in vocabulary.split_prefixes(tree):
        images = tree.child(place, vocabulary.IMAGE_FOLDERS)
        pngs = tree.child(place, MASK_FOLDERS)
        if images and pngs and any(name.lower().endswith(".png") for name in tree.walk(pngs)):
            every.append(_Folders(place, images, pngs))
    return every


def _read_folders(inventory: Inventory, folders: _Folders, is_stated: bool) -> None:
    tree = inventory.tree
    images = tree.images_under(folders.images)
    namesakes = Namesakes(images, folders.images)
    instance_files = mask_pngs.by_image(tree, folders.masks, namesakes)
    class_prefix = tree.child(folders.place, mask_pngs.CLASS_FOLDERS)
    class_files = mask_pngs.by_image(tree, class_prefix, namesakes)
    classes = mask_pngs.class_list(inventory, folders.place)

    value_sets, has_background = [], False
    for image in images:
        if image not in instance_files:
            inventory.report("unlabelled", image, "it has no mask")
            continue
        item = inventory.add(Item(image, instance_files[image]))
        item.instances = tree.root / item.origin
        with item.parsing():
            item.stated_size, corners_by_value = masks.instances(item.instances)
            pixels = masks.values(item.instances)
            _refuse_soft_edges(pixels)
            if class_files:
                class_file = class_files.get(image)
                item.shapes = mask_pngs.objects(inventory, item.origin, class_file, classes)
            else:
                item.shapes = [Rectangle(UNNAMED_CLASS, box) for box in corners_by_value.values()]
            value_sets.append(set(corners_by_value))
            has_background |= not pixels.all()

    names_objects = file_name(folders.masks).lower() != "masks"
    if value_sets and not (class_files or names_objects or is_stated):
        doubt = sign_of_classes(value_sets, has_background, has_class_list=bool(classes.names))
        if doubt:
            raise ResnetkitError(
                f"The PNGs in {tree.root / folders.masks} could be semantic masks, with a value "
                f"for each class and not for each object: {doubt}. If each value is one object, "
                f"pass --layout {FORMAT.name}. Otherwise pass --task semantic."
            )


def sign_of_classes(
    value_sets: list[set[int]], has_background: bool, has_class_list: bool
) -> str | None:
    """Return why masks with these values may be semantic ones, if they may."""
    uses = Counter(itertools.chain(*value_sets))
    if not has_background:
        return "they have no background"
    if len(uses) == 1:
        return "they have only one value, which may cover several objects"
    # Objects are numbered in one order everywhere, so masks with as many have the same values.
    commonest = [value for value, _ in uses.most_common(masks.MAX_INSTANCES)]
    with_gaps = sum(values != set(commonest[: len(values)]) for values in value_sets)
    if uses.total() >= 2 * len(uses) and with_gaps > len(value_sets) / 5:
        return "the same few values recur, and masks skip some of them"
    return "a list of classes lies beside them" if has_class_list and uses else None


def _refuse_soft_edges(pixels: np.ndarray) -> None:
    """Anti-aliasing, resizing and JPEG leave many values along edges, each of them an object."""
    survey = MaskSurvey.of(pixels)
    values = survey.areas.keys() - {0}
    thin_count = sum(map(survey.is_thin, values))
    if thin_count >= max(2, len(values) / 2):
        raise UnusableLabels(
            f"it looks anti-aliased or resized: {thin_count} of its {len(values)} values lie only "
            "along edges. Save masks with one value for each object, and no smoothing"
        )
