"""Labels that are only in the images' names, as in cat.0.jpg and dog.0.jpg."""

import re
from collections import Counter

from resnetkit.core.errors import listing
from resnetkit.data import vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.tree import Tree, folder_of

LAYOUT = "labels in file names"
# Words, then a separator and a number: cat.12, great_pyrenees_3, "dog (4)".
NAME = re.compile(r"([^\W\d_]+(?:[-_ ][^\W\d_]+)*)[-_. ]\(?\d+\)?\.\w+")
# How cameras, phones and scripts start a name.
NO_CLASS = {
    *("dsc", "dscn", "dscf", "pxl", "dji", "gopr", "mvimg", "vid", "pic", "photo", "picture"),
    *("frame", "screenshot", "scan", "capture", "file", "download", "untitled", "sample", "page"),
    *("copy", "left", "right", "cam", "camera", "mask", "gt", "label", "depth", "rgb", "input"),
    *("output", "test", "val", "valid", *vocabulary.IMAGE_WORDS),
}


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    is_stated = request.options.layout == FORMAT.name
    places = None if tree.file else _places(tree, is_stated)
    if places is None:
        return None
    counts: Counter[str] = Counter()
    splits = set()
    for prefix, split in places.items():
        has_other_labels = any(map(vocabulary.may_hold_labels, tree.files(prefix)))
        if not is_stated and (has_other_labels or (prefix and tree.folders(prefix))):
            return None
        labels = [_label(name) for name in tree.images_in(prefix)]
        if not all(labels) and (any(labels) or split not in ("val", "test")):
            return None
        if any(labels):
            counts.update(labels)
            splits.add(split)
    is_partly_split = None in splits and len(splits) > 1
    if len(counts) < 2 or counts.total() < 2 * len(counts) or is_partly_split:
        return None
    return FormatMatch(tree, list(places), False, Confidence.HINT, listing(sorted(counts), 3))


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LAYOUT, are_images_found=True)
    for prefix, split in (_places(match.tree, request.options.layout == FORMAT.name) or {}).items():
        names = match.tree.images_in(prefix)
        if names and not _label(names[0]):
            inventory.report_unlabelled_split(prefix.rstrip("/"), len(names))
        else:
            inventory.items += [Item(prefix + n, "", (_label(n),), split=split) for n in names]
    return inventory


FORMAT = Format("file-names", LAYOUT, "images with names like cat.0.jpg", detect, read)


def _places(tree: Tree, is_stated: bool) -> dict[str, str | None] | None:
    """Return each prefix of images with its split, unless some folder could be a class."""
    if is_stated:
        prefixes = sorted(set(map(folder_of, tree.images_under())))
        return {prefix: vocabulary.split_of_folders(prefix) for prefix in prefixes}
    places: dict[str, str | None] = {"": None}
    for name in tree.folders():
        if not (vocabulary.is_split_folder(name) or vocabulary.is_image_folder(name)):
            return None
        places[vocabulary.undoubled(tree, f"{name}/")] = vocabulary.split_mentioned(name)
    return places


def _label(name: str) -> str:
    match = NAME.fullmatch(tidy(name))
    return match[1] if match and not set(vocabulary.words(match[1])) <= NO_CLASS else ""
