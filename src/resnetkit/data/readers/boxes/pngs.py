"""Instance PNGs with no file of boxes: one value for each object, in `masks/` or in VOC's `SegmentationObject/`.

The classes come from `SegmentationClass/` if that is there, as labelme and CVAT export it. Otherwise there is one.
"""

import re
from pathlib import Path

import numpy as np

from resnetkit.core.progress import Reporter
from resnetkit.data import decode, masks
from resnetkit.data.dataset import Dataset
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import assembly, documents, mask_kinds, paths, voc
from resnetkit.data.readers.boxes.listing import UNNAMED_CLASS, Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.directories import is_image, walk

LAYOUT = "instance PNGs"
# Older versions of labelme keep arrays in the plainly named folders, and their PNGs in the first of these.
MASK_FOLDERS = ("segmentationobjectpng", *voc.MASK_FOLDERS, "pedmasks")
CLASS_FOLDERS = ("segmentationclasspng", "segmentationclass")
OTHER_LABELS = (".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv")


def claim(path: Path, request: Request) -> Claim | None:
    """The PNGs are opened only if this claim wins, since they often lie beside VOC's or COCO's own label files."""
    if not path.is_dir():
        return None
    folders = {}
    for place in paths.places(path):
        images, labels = (
            paths.child(path / place, names) for names in (paths.IMAGE_FOLDERS, MASK_FOLDERS)
        )
        if images and labels and _pngs(path, f"{place}{labels}/"):
            folders[place] = (images, labels)
    if not folders:
        return None

    def read() -> Dataset:
        found = Listing(path, LAYOUT)
        for place, (images, labels) in folders.items():
            _add_place(found, place, images, labels, request.reporter)
        return assembly.to_dataset(found, request)

    has_rivals = paths.label_files(path, *OTHER_LABELS)[1] or any(
        paths.child(path / place, voc.LABEL_FOLDERS) for place in folders
    )
    evidence = ", ".join(f"{place}{labels}/" for place, (_, labels) in folders.items())
    strength = Strength.STRUCTURE if has_rivals else Strength.LABEL_FILES
    return Claim(
        LAYOUT, evidence, read, strength=strength, has_objects=True, rules_out_folders=True
    )


def _pngs(root: Path, folder: str) -> dict[str, str]:
    """Paths under the lower-case stem of their images."""
    names = (name for name in walk(root / folder) if name.lower().endswith(".png"))
    return {paths.stem(name).lower().removesuffix("_mask"): folder + name for name in names}


def _add_place(found: Listing, place: str, images: str, labels: str, reporter: Reporter) -> None:
    root, instance_files = found.root, _pngs(found.root, f"{place}{labels}/")
    class_folder = paths.child(root / place, CLASS_FOLDERS)
    class_files = _pngs(root, f"{place}{class_folder}/") if class_folder else {}
    names = _class_names(root / place, reporter) or _class_names(root, reporter)
    lists, usable = voc.image_sets(root / place, "segmentation"), []
    for name in filter(is_image, walk(root / place / images)):
        image, key = f"{place}{images}/{name}", paths.stem(name).lower()
        if (file := instance_files.get(key)) is None:
            found.report("unlabelled", image, "it has no mask")
            continue
        with found.reading(file):
            size, around = masks.instances(root / file)
            mask_kinds.refuse_soft_edges(masks.values(root / file))
            classes = dict.fromkeys(around, UNNAMED_CLASS)
            if class_files:
                classes = _classes(found, file, class_files.get(key), list(around), names)
            boxes = [Box(classes[value], corners) for value, corners in around.items()]
            split = lists.get(key) if lists else paths.split_in(place, *name.split("/")[:-1])
            found.entries.append(
                LabelledImage(image, file, split, boxes, size, instances=root / file)
            )
            usable.append(root / file)
    if not class_files and (sign := mask_kinds.sign_of_classes(usable, has_class_list=bool(names))):
        detail = (
            f"these look like semantic masks, with a value for each class and not for each object: {sign}. "
            f"Each value was read as one object of the class '{UNNAMED_CLASS}'. Export instance masks, or COCO"
        )
        found.report("semantic-masks", f"{place}{labels}", detail)


def _class_names(folder: Path, reporter: Reporter) -> dict[int | str, str]:
    """Names by a class PNG's index, from labelme's list; and also by `r,g,b`, from CVAT's lines of `name:r,g,b::`."""
    for file in paths.files(folder, "class_names.txt", "labelmap.txt", "classes.txt"):
        names: dict[int | str, str] = {}
        for index, line in enumerate(
            line for line in documents.lines(folder / file, reporter) if line[0] != "#"
        ):
            if match := re.fullmatch(r"(.*?):(\d+,\d+,\d+)?:[^:]*:[^:]*", line):
                names[match[2] or index] = line = match[1]
            names[index] = line
        return names
    return {}


def _classes(
    found: Listing,
    file: str,
    class_file: str | None,
    values: list[int],
    names: dict[int | str, str],
) -> dict[int, str]:
    """Each object's class: the one that most of its pixels have in the class PNG."""
    if class_file is None:
        raise UnusableLabels("it has no PNG in SegmentationClass")
    instances, class_values = masks.values(found.root / file), masks.values(found.root / class_file)
    if instances.shape != class_values.shape:
        raise UnusableLabels(f"its size differs from that of {class_file}")
    if not names:
        found.unnamed(class_file, "no class_names.txt or labelmap.txt, so the classes are numbers")
    classes, in_colour = {}, decode.raw(found.root / class_file).mode in ("RGB", "RGBA")
    for value in values:
        present, counts = np.unique(class_values[instances == value], return_counts=True)
        number = int(present[counts.argmax()])
        name = names.get(
            f"{number >> 16},{number >> 8 & 255},{number & 255}" if in_colour else number
        )
        if number == 0 or (names and name is None):
            raise UnusableLabels(f"an object has no listed class in {class_file}")
        classes[value] = name or str(number)
    return classes
