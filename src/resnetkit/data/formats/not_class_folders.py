"""Evidence against taking folders for classes, when nothing but their names speaks for it."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from PIL import Image

from resnetkit.core.errors import MAX_PIXELS, UnreadableImage, as_typed, listing
from resnetkit.data import classes as class_names
from resnetkit.data import decode, vocabulary
from resnetkit.data.classes import loose, tidy
from resnetkit.data.formats import class_masks, coordinates, folders
from resnetkit.data.parsing import documents, headings
from resnetkit.data.pipeline import side_files, splits
from resnetkit.data.pipeline.finding import NameIndex
from resnetkit.data.pipeline.records import Inventory, spread
from resnetkit.data.pipeline.side_files import Mentions, SideFile
from resnetkit.data.tree import Tree, file_name, folder_of, without_suffix

SAMPLED = 8  # images of a class, and classes
MOST_FOLDERS = 4  # of images and their kinds of mask
MOST_BYTES_A_PIXEL = 0.5  # in a colour mask's file. A photo's PNG has 1.5 or more.
MASK_WORDS = re.compile(
    r"mask|annot|ground.?truth|label|seg|matt(e|ing)|trimap|alpha|(?<![a-z])gt(?![a-z])",
    re.IGNORECASE,
)
LABEL_KEY = "label|class|class_name|category|species|diagnosis"
STATED_LABEL = re.compile(
    rf'"(?:{LABEL_KEY})"\s*:\s*"([^"]+)"|<(?:{LABEL_KEY})>([^<]+)<', re.IGNORECASE
)
# Words in the names of files and of columns.
LABEL_WORDS = {
    *("label", "labels", "labeled", "labelled", "annotation", "annotations", "truth", "gt"),
    "groundtruth",
}
CLASS_WORDS = {"class", "classes", "categories", "names", "map", "mapping", "taxonomy", "synsets"}
NOT_LABEL_WORDS = {
    *("width", "height", "size", "bytes", "channels", "format", "mode", "date", "time", "year"),
    *("fold", "kfold", "url", "source", "license", "licence", "author", "photographer", "camera"),
    *("split", "valid", "patient", "study", "site", "hospital", "experiment", "batch", "session"),
    "video",
}
TO_MASKS = "Put the images in images/, and their masks under the same names in masks/."
IF_CLASSES = "If the folders are the classes after all, pass --layout folders."


def in_their_files(inventory: Inventory) -> str | None:
    """Return why the folders' own files show that they are not classes, if they do."""
    root, images = inventory.root, defaultdict(list)
    for item in inventory.items:
        if item.split == inventory.items[0].split:
            images[str(item.labels[0])].append(item.image)

    if len(images) <= MOST_FOLDERS:
        for masks, others in itertools.permutations(images, 2):
            is_named = bool(MASK_WORDS.search(masks)) and not MASK_WORDS.search(others)
            if _are_masks(root, images[masks], images[others], is_named):
                return (
                    f"{root} looks like semantic masks: '{masks}' holds those of '{others}'. "
                    f"{TO_MASKS} {IF_CLASSES}"
                )
    if _are_cases_with_masks(inventory, images):
        return (
            f"{root} looks like images with masks, in a folder for each case "
            f"({listing(images, 3)}). To learn the masks, pass --task semantic, and keep each case "
            f"on one side of the split with {as_typed('--group', '^[^/]+/')}. {IF_CLASSES}"
        )
    for names in itertools.islice(images.values(), SAMPLED):
        mask = class_masks.mask_beside_each(inventory.tree, names)
        if mask:
            return (
                f"{root} has masks beside its images, such as {mask}. To learn the masks, pass "
                "--task semantic. To classify the images by their folders, move the masks out. "
                "If those are images to classify too, pass --layout folders."
            )
        stated = _labels_beside(inventory.tree, names)
        labels = set(stated.values())
        if len(labels) > 1 and labels.isdisjoint(map(loose, inventory.classes)):
            return (
                f"Files such as {root / min(stated)} label the images, but not as their folders "
                f"do. List the images in a table with the columns image and label. {IF_CLASSES}"
            )
    return None


def _are_masks(root: Path, masks: list[str], images: list[str], is_named: bool) -> bool:
    """Return whether each of `masks` has an image's name, and two more signs of being its mask."""
    by_stem = {without_suffix(file_name(image)): image for image in images}
    for mask in spread(masks, SAMPLED):
        stem = without_suffix(file_name(mask))
        image = by_stem.get(stem) or by_stem.get(vocabulary.without_mask_ending(stem))
        if image is None:
            return False
        try:
            of_mask, of_image = _header(root / mask), _header(root / image)
        except (UnreadableImage, OSError):
            return False
        is_stored_otherwise = (of_mask.format, of_mask.mode) != (of_image.format, of_image.mode)
        is_plain = of_mask.format != "JPEG" and of_mask.mode not in ("RGB", "RGBA")
        is_flat = (root / mask).stat().st_size < MOST_BYTES_A_PIXEL * math.prod(of_mask.size)
        signs = [
            is_named or stem not in by_stem,
            of_mask.size == of_image.size,
            is_stored_otherwise and (is_plain or (is_flat and of_image.format == "JPEG")),
        ]
        if sum(signs) < 2:
            return False
    return True


def _header(path: Path) -> Image.Image:
    with path.open("rb") as file:
        return decode.identify(file, path.name, MAX_PIXELS)


def _are_cases_with_masks(inventory: Inventory, classes: Collection[str]) -> bool:
    with_masks = set()
    for problem in inventory.problems:
        if problem.detail in (folders.MASK_FOLDER_DETAIL, folders.MASK_FILE_DETAIL):
            with_masks.update(problem.path.split("/"))
    are_numbered = all(re.search(r"\D.*\d|\d.*\D", name) for name in classes)
    return len(classes) > 2 and are_numbered and with_masks.issuperset(classes)


def _labels_beside(tree: Tree, images: list[str]) -> dict[str, str]:
    """Return the label in each JSON or XML file that is named after one of a few images."""
    labels = {}
    for image, suffix in itertools.product(spread(images, SAMPLED), (".json", ".xml")):
        name = without_suffix(image) + suffix
        if tree.has_file(name):
            match = STATED_LABEL.search(documents.head(tree.root / name).decode(errors="replace"))
            if match:
                labels[name] = loose(match[1] or match[2])
    return labels


def in_side_files(inventory: Inventory, wrappers: Sequence[Tree]) -> str | None:
    """Return why a file beside the folders seems to hold the true labels, if one does."""
    files = side_files.unused(inventory.tree, (), wrappers)
    if not files:
        return None
    class_of_image = {item.image: str(item.labels[0]) for item in inventory.items}
    class_of_folder: dict[str, str] = {}
    for prefix, label in {(folder_of(image), label) for image, label in class_of_image.items()}:
        class_of_folder |= {folder.as_posix(): label for folder in Path(prefix, "_").parents[:-1]}
    images, image_folders = NameIndex(class_of_image), NameIndex(class_of_folder)

    for file in files:
        mentions, class_of = side_files.mentions(file, images), class_of_image
        if mentions is None:
            mentions, class_of = side_files.mentions(file, image_folders), class_of_folder
            if mentions is None or _describes_classes(file, mentions):
                continue
        by_folder = [class_of[target] for target in mentions.targets]
        rivals = _rival_columns(file, mentions, by_folder, inventory.classes)
        if rivals and not coordinates.has_boxes(mentions.sheet):
            return _rival_message(file, mentions, rivals, inventory.classes)
    return None


def _describes_classes(file: SideFile, mentions: Mentions) -> bool:
    is_named_so = CLASS_WORDS.intersection(vocabulary.words(file.path.stem))
    return bool(is_named_so) or _is_headed_as_labels(mentions.sheet.header, mentions.column)


def _is_headed_as_labels(header: list[str], position: int) -> bool:
    heading = header[position]
    if headings.key(heading) == "y":  # beside x, it is a coordinate
        return headings.first(header, ["x"]) is None
    has_label_word = LABEL_WORDS.intersection(vocabulary.words(heading))
    return bool(has_label_word or headings.first([heading], *headings.LABEL_TIERS))


def _rival_columns(
    file: SideFile, mentions: Mentions, by_folder: list[str], classes: Sequence[str]
) -> list[int]:
    """Return the columns that could be the labels: none, if one only repeats the folders."""
    header = mentions.sheet.header
    others = [position for position in range(len(header)) if position != mentions.column]
    is_named_as_labels = LABEL_WORDS.intersection(vocabulary.words(file.path.stem))
    if len(header) == 2 and splits.is_named_as_splits(file.name):
        return []
    if len(classes) == 1 and is_named_as_labels:
        return others
    likely = [position for position in others if _is_headed_as_labels(header, position)]
    if not likely and (is_named_as_labels or vocabulary.split_mentioned(file.path.stem)):
        likely = [at for at in others if NOT_LABEL_WORDS.isdisjoint(vocabulary.words(header[at]))]

    rivals = []
    for position in likely:
        cells = mentions.sheet.column(position)
        values = set(cells)
        could_be_classes = len(values) > 1 and 4 * len(values) <= 3 * len(cells)
        # Class folders named 0 and 1 share their names with any column of flags.
        are_folder_names = set(map(tidy, values)) <= set(classes) and not "".join(values).isdigit()
        if are_folder_names or (could_be_classes and class_names.is_one_to_one(cells, by_folder)):
            return []
        if could_be_classes and not all(map(vocabulary.is_split_folder, values)):
            rivals.append(position)
    return rivals


def _rival_message(
    file: SideFile, mentions: Mentions, rivals: list[int], classes: Sequence[str]
) -> str:
    columns = [mentions.sheet.header[position] or f"column {position + 1}" for position in rivals]
    message = (
        f"{file.path} seems to label the images (in {listing(columns)}), but not as their folders "
        f"do ({listing(classes, 3)}). To use it, make it a table with a row for each image, give "
        "that as DATA, and name its labels with --label-column."
    )
    if folder_of(file.name):
        message += " If each folder has such a file, join them into one, with paths from the top."
    return f"{message} If the folders are the classes, move it out, or pass --layout folders."
