"""The text format of keras-yolo3, which Roboflow calls YOLO Keras and YOLOv4 PyTorch.

Each line has an image's path, and then `left,top,right,bottom,class` in pixels for each of its boxes.
"""

import re
from pathlib import Path

from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import class_lists, documents, paths
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import is_image

FIRST_BOX = re.compile(rb"\.[A-Za-z]{3,4}[ \t]+(-?[\d.]+,){4}\d+(\s|$)")
MOST_TEXT_FILES = 30  # more than this in a folder are files for single images, as in YOLO


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".txt")
    if len(names) > MOST_TEXT_FILES:
        names = [name for name in names if "annotation" in name.rpartition("/")[2].lower()]
    candidates, names = (
        names,
        [name for name in names if FIRST_BOX.search(documents.head(root / name))],
    )
    if not names:
        return None
    found = Listing(root, "YOLO Keras", names)
    finder = ImageFinder(found)
    for name, split in paths.splits_of_files(found, names).items():
        classes = class_lists.near(root, [name], request.reporter)
        if classes is None:
            found.unnamed(name, "no _classes.txt is beside it, so the classes are numbers")
        for line in documents.lines(root / name, request.reporter):
            # A path may have spaces, so it ends at the first word that has the suffix of an image.
            end = next(
                (word.end() for word in re.finditer(r"\S+", line) if is_image(word[0])), len(line)
            )
            if image := finder.require(line[:end], name, split):
                with found.reading(name, image):
                    boxes = [_box(word, classes) for word in line[end:].split()]
                    found.entries.append(LabelledImage(image, name, split, boxes))
    if path.is_dir():
        finder.report_unlisted()
        paths.report_empty_splits(found, candidates)
    return found


def _box(word: str, classes: dict[int, str] | None) -> Box:
    if len(cells := word.split(",")) != 5:
        raise UnusableLabels(f"'{word[:40]}' is not four corner coordinates and a class")
    left, top, right, bottom, number = map(documents.number, cells)
    return Box(class_lists.name_of(number, classes), (left, top, right, bottom))
