"""PNGs with one value for each object and no file of boxes: `masks/`, or `SegmentationObject/`.

The classes come from `SegmentationClass/` if that is there, as labelme and CVAT export it.
Otherwise there is one class.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import decode, masks, vocabulary
from resnetkit.data.formats import label_files, voc
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pipeline.finding import Namesakes
from resnetkit.data.pipeline.records import UNNAMED_CLASS, FolderSplits, Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Rectangle
from resnetkit.data.tree import Tree, file_name

LAYOUT = "instance PNGs"
# Older versions of labelme keep arrays in the plainly named folders, and PNGs in the first here.
MASK_FOLDERS = ("segmentationobjectpng", *voc.MASK_FOLDERS, "pedmasks")
CLASS_FOLDERS = ("segmentationclasspng", "segmentationclass")
CLASS_LISTS = ("class_names.txt", "labelmap.txt", "classes.txt")
OTHER_LABELS = (".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv")
CVAT_CLASS = re.compile(r"(?P<name>.*?):(?P<colour>\d+,\d+,\d+)?:[^:]*:[^:]*")
THIN = 0.1  # a value is a mere line if a smaller fraction of its pixels start a 2 x 2 block of it

ClassesByValue = dict[int | str, str]  # by a class PNG's index, and by its colour as "r,g,b"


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
    instance_files = voc.masks_by_image(tree, folders.masks, namesakes)
    class_files = voc.masks_by_image(tree, tree.child(folders.place, CLASS_FOLDERS), namesakes)
    names = _class_names(inventory, folders.place) or _class_names(inventory, "")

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
            classes = dict.fromkeys(corners_by_value, UNNAMED_CLASS)
            if class_files:
                classes = _classes(inventory, pixels, classes, class_files.get(image), names)
            item.shapes = [Rectangle(classes[v], corners_by_value[v]) for v in corners_by_value]
            value_sets.append(set(corners_by_value))
            has_background |= not pixels.all()

    names_objects = file_name(folders.masks).lower() != "masks"
    if value_sets and not (class_files or names_objects or is_stated):
        doubt = _sign_of_classes(value_sets, has_background, has_class_list=bool(names))
        if doubt:
            raise ResnetkitError(
                f"The PNGs in {tree.root / folders.masks} could be semantic masks, with a value "
                f"for each class and not for each object: {doubt}. If each value is one object, "
                f"pass --layout {FORMAT.name}. Otherwise convert the objects to COCO."
            )


def _sign_of_classes(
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
    corner = pixels[:-1, :-1]
    is_solid = (
        (corner == pixels[1:, :-1]) & (corner == pixels[:-1, 1:]) & (corner == pixels[1:, 1:])
    )
    areas, solid_areas = _areas(pixels), _areas(corner[is_solid])
    thin_count = sum(solid_areas.get(value, 0) < THIN * area for value, area in areas.items())
    if thin_count >= max(2, len(areas) / 2):
        raise UnusableLabels(
            f"it looks anti-aliased or resized: {thin_count} of its {len(areas)} values lie only "
            "along edges. Save masks with one value for each object, and no smoothing"
        )


def _areas(pixels: np.ndarray) -> dict[int, int]:
    values, counts = np.unique(pixels[pixels > 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _class_names(inventory: Inventory, prefix: str) -> ClassesByValue:
    """Read labelme's list of names, or CVAT's lines of `name:r,g,b::`."""
    files = inventory.tree.files(prefix, *CLASS_LISTS)
    lines = inventory.lines(prefix + files[0]) if files else []
    names: ClassesByValue = {}
    for index, line in enumerate(line for line in lines if not line.startswith("#")):
        match = CVAT_CLASS.fullmatch(line)
        names[index] = match["name"] if match else line
        if match and match["colour"]:
            names[match["colour"]] = match["name"]
    return names


def _classes(
    inventory: Inventory,
    instances: np.ndarray,
    values: Iterable[int],
    class_file: str | None,
    names: ClassesByValue,
) -> dict[int, str]:
    """Return each object's class: the one that most of its pixels have in the class PNG."""
    if class_file is None:
        raise UnusableLabels("it has no PNG in SegmentationClass")
    class_pixels = masks.values(inventory.root / class_file)
    if instances.shape != class_pixels.shape:
        raise UnusableLabels(f"its size differs from that of {class_file}")
    if not names:
        detail = "no class_names.txt or labelmap.txt, so the classes are numbers"
        inventory.report_unnamed(class_file, detail)
    is_in_colour = decode.raw(inventory.root / class_file).mode in ("RGB", "RGBA")
    classes = {}
    for value in values:
        present, counts = np.unique(class_pixels[instances == value], return_counts=True)
        number = int(present[counts.argmax()])
        key = ",".join(map(str, number.to_bytes(3, "big"))) if is_in_colour else number
        if number == 0 or (names and key not in names):
            raise UnusableLabels(f"an object has no listed class in {class_file}")
        classes[value] = names.get(key, str(number))
    return classes
