"""A folder for each class, with or without folders or lists for the splits."""

import re

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import classes as class_names
from resnetkit.data import vocabulary
from resnetkit.data.classes import loose, tidy
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import accounting
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, Order, Request
from resnetkit.data.tree import Tree, folder_of, is_image, normalised, without_suffix
from resnetkit.data.vocabulary import SPLITS

LAYOUT = "class folders"
LISTS_LAYOUT = "class folders with lists of splits"
IMAGENET_NUMBERS = "imagenet-numbers"  # for --layout: folders 0 to 999, as ImageNetV2 has
MASK_FILE = re.compile(r"(.*)_mask(?:_\d+)?\.\w+", re.IGNORECASE)
MASK_FOLDER_DETAIL = "annotations, not images"
MASK_FILE_DETAIL = "named as the mask of another image"
UNSUPPORTED_DETAIL = "not a supported kind of image"
NO_CLASS = {"unknown", "none", "0"}  # what a test split's only folder is called, to suit loaders

ImagesByClass = dict[str, list[str]]


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    if tree.file:
        return None
    classes = _class_names(tree, "")
    if classes:
        confidence = Confidence.FOLDER_NAMES if len(classes) > 1 else Confidence.HINT
        return FormatMatch(tree, [""], False, confidence, listing(classes, 3))

    # The classes may be inside images/. With annotations beside it, they are more likely scenes.
    prefix = _only_image_folder(tree)
    is_annotated = any(map(vocabulary.is_annotation_folder, tree.folders())) or any(
        map(vocabulary.may_hold_labels, tree.files())
    )
    is_likely = len(tree.folders()) > 1 and not is_annotated
    if prefix and (is_likely or request.options.layout in (FORMAT.name, IMAGENET_NUMBERS)):
        classes = _class_names(tree, prefix)
        if classes:
            return FormatMatch(tree, [prefix], False, Confidence.HINT, listing(classes, 3))
    return None


def read(match: FormatMatch, request: Request) -> Inventory:
    inventory = list_classes(match.tree, match.files[0])
    if request.options.layout is None:
        _refuse_mostly_unsupported(inventory)
    if request.options.layout == IMAGENET_NUMBERS:
        _name_as_imagenet(inventory)
    if request.options.label_separator:
        inventory.notes.note(
            "Each class folder is one label. --label-separator applies only to tables."
        )
    return inventory


NEEDS = "a folder of images for each class"
FORMAT = Format("folders", LAYOUT, NEEDS, detect, read, other_names=[IMAGENET_NUMBERS])


def _name_as_imagenet(inventory: Inventory) -> None:
    wordnet_ids = {str(number): name for number, name in enumerate(class_names.imagenet())}
    for name in inventory.classes:
        if loose(name) not in wordnet_ids:
            raise ResnetkitError(
                f"{inventory.root} has the folder '{name}', and ImageNet's classes are numbered "
                f"from 0 to {len(wordnet_ids) - 1}."
            )
    inventory.class_names = {name: wordnet_ids[loose(name)] for name in inventory.classes}
    inventory.classes = ()


def list_classes(tree: Tree, prefix: str) -> Inventory:
    """Return the images in the class folders, or in the split folders, under `prefix`."""
    inventory = Inventory(tree, LAYOUT, order=Order.AS_LISTED, are_images_found=True)
    inventory.folder_splits = FolderSplits.NEVER  # `train` and `test_tube` may be classes
    places = _split_places(tree, prefix)
    if None not in places:
        for name in tree.folders(prefix):
            if not any(place.startswith(f"{prefix}{name}/") for place in places.values()):
                _report_folder(inventory, prefix + name, "not named train, val or test")

    by_split = {split: _images_by_class(inventory, place) for split, place in places.items()}
    for held_out in ("val", "test"):
        if _is_placeholder_class(by_split.get(held_out, {}), by_split.get("train", {})):
            (images,) = by_split.pop(held_out).values()
            inventory.report_unlabelled_split(places[held_out].rstrip("/"), len(images))
    by_split = _splits_inside_classes(tree, prefix, by_split.get(None, {})) or by_split

    for split, images_by_class in by_split.items():
        # A split may spell a class otherwise than an earlier one does, as `Cat` for `cat`.
        positions = class_names.match(list(images_by_class), inventory.classes)
        for (name, images), position in zip(images_by_class.items(), positions, strict=True):
            if position < 0:
                inventory.classes = [*inventory.classes, name]
            labels = (name if position < 0 else inventory.classes[position],)
            inventory.items += [Item(image, "", labels, split=split) for image in images]
        if split in (None, "train") and split in places:
            _report_wrong_level(inventory, places[split], images_by_class)
    return inventory


def _only_image_folder(tree: Tree) -> str | None:
    image_folders = list(filter(vocabulary.is_image_folder, tree.folders()))
    return f"{image_folders[0]}/" if len(image_folders) == 1 else None


def _class_names(tree: Tree, prefix: str) -> list[str]:
    names = []
    for place in _split_places(tree, prefix).values():
        parts = vocabulary.layout_parts(tree.folders(place))
        for name in tree.folders(place):
            if name not in parts and tree.has_images(f"{place}{name}/"):
                names.append(tidy(name))
    return list(dict.fromkeys(names))


def _split_places(tree: Tree, prefix: str) -> dict[str | None, str]:
    """Return the prefix of each split's class folders. Data with no splits has the split None."""
    folders = tree.folders(prefix)
    parts = vocabulary.layout_parts(folders)
    mentioned = vocabulary.splits_mentioned(folders)
    places = {name: vocabulary.undoubled(tree, f"{prefix}{name}/") for name in mentioned}

    # Longer names, such as `seg_train` and `seg_test`, count in pairs and above class folders.
    splits = {name: split for name, split in mentioned.items() if vocabulary.split_named(name)}
    if "train" not in splits.values():
        longer = dict(splits)
        for name, split in mentioned.items():
            is_part = name in parts and not vocabulary.is_annotation_folder(name)
            if is_part or len(tree.folders(places[name])) > 1:
                longer[name] = split
        if vocabulary.has_training_and_held_out(longer.values()):
            splits = longer

    # A folder named `train` that holds photos, beside `bus` and `car`, is a class.
    hold_photos = all(
        tree.images_in(places[name]) and len(tree.folders(places[name])) < 2 for name in splits
    )
    if not splits or (hold_photos and len(splits) < len(folders) and not splits.keys() <= parts):
        return {None: prefix}

    chosen: dict[str | None, str] = {}
    for split in SPLITS:
        names = [name for name in splits if splits[name] == split]
        if len(names) > 1 and any(tree.folders(places[name]) for name in names):
            raise ResnetkitError(
                f"{tree.root} has two {split} folders: {listing(names)}. Merge them or move one."
            )
        if names:
            chosen[split] = places[names[0]]
    return chosen


def _images_by_class(inventory: Inventory, prefix: str) -> ImagesByClass:
    tree = inventory.tree
    folders, loose_images = tree.folders(prefix), tree.images_in(prefix)
    if prefix and loose_images and not folders:
        inventory.report_unlabelled_split(prefix.rstrip("/"), len(loose_images))
        return {}
    for name in loose_images:
        inventory.report("unlabelled", prefix + name, "not in a class folder")

    classes: ImagesByClass = {}
    parts = vocabulary.layout_parts(folders)
    for name in folders:
        if name in parts:
            reason = "its name is that of a part of a layout, not a class"
            _report_folder(inventory, prefix + name, reason)
        elif _repeats_its_siblings(tree, prefix, name):
            reason = "it has the other class folders again. To add it, give it as a further DATA"
            _report_folder(inventory, prefix + name, reason)
        else:
            images = _images_of_class(inventory, f"{prefix}{name}/")
            if images:
                classes.setdefault(tidy(name), []).extend(images)
            else:
                inventory.report("ignored", prefix + name, "a class folder with no images")
    return classes


def _repeats_its_siblings(tree: Tree, prefix: str, name: str) -> bool:
    """Return whether a folder is a second copy of the class folders, as some downloads have."""
    inner = tree.folders(f"{prefix}{name}/")
    if len(inner) < 2 or tree.images_in(f"{prefix}{name}/"):
        return False
    return set(inner) == set(tree.folders(prefix)) - {name}


def _report_folder(inventory: Inventory, folder: str, reason: str) -> None:
    count = len(inventory.tree.images_under(f"{folder}/"))
    size = f" ({counted(count, 'image')})" if count else ""
    inventory.report("ignored", folder, reason + size)


def _refuse_mostly_unsupported(inventory: Inventory) -> None:
    """Stop if most of the classes' pictures are in a kind of file that is not read."""
    image_stems = {without_suffix(item.image) for item in inventory.items}
    others = []
    for problem in inventory.problems:
        is_sidecar = vocabulary.may_hold_labels(problem.path)
        if problem.detail == UNSUPPORTED_DETAIL and not is_sidecar:
            others.append(problem.path)
    others = [name for name in others if without_suffix(name) not in image_stems]
    if len(others) > len(inventory.items) and len(others) >= accounting.MANY_IMAGES:
        raise ResnetkitError(
            f"The class folders in {inventory.root} have {counted(len(inventory.items), 'image')}, "
            f"and {len(others):,} files that are not read, such as {others[0]}. Save those as PNG "
            "or JPEG; or to use only the images, pass --layout folders."
        )


def _images_of_class(inventory: Inventory, prefix: str) -> list[str]:
    """Return the images under a class's folder, without the masks that come with them."""
    mask_folders = []
    for name in sorted(vocabulary.layout_parts(inventory.tree.folders(prefix))):
        if vocabulary.is_annotation_folder(name):
            mask_folders.append(f"{prefix}{name}/")
            inventory.report("ignored", prefix + name, MASK_FOLDER_DETAIL)
    names = list(inventory.tree.walk(prefix))
    stems = {name.rpartition(".")[0] for name in names}
    images = []
    for name in names:
        if name.startswith(tuple(mask_folders)):
            continue
        mask = MASK_FILE.fullmatch(name) if "_mask" in name.lower() else None
        if not is_image(name):
            inventory.report("ignored", name, UNSUPPORTED_DETAIL)
        elif mask and mask[1] in stems:
            inventory.report("ignored", name, MASK_FILE_DETAIL)
        else:
            images.append(name)
    return images


def _is_placeholder_class(held_out: ImagesByClass, training: ImagesByClass) -> bool:
    if len(held_out) != 1 or not training:
        return False
    (name,) = held_out
    return name not in training and name.lower() in NO_CLASS


def _splits_inside_classes(
    tree: Tree, prefix: str, classes: ImagesByClass
) -> dict[str | None, ImagesByClass] | None:
    """Return each split's classes, if every image is at CLASS/SPLIT/NAME."""
    by_split: dict[str | None, ImagesByClass] = {split: {} for split in SPLITS}
    inner_folders = set()
    for label, images in classes.items():
        for image in images:
            _, folder, *rest = image.removeprefix(prefix).split("/")
            split = vocabulary.split_named(folder) if rest else None
            if split is None:
                return None
            by_split[split].setdefault(label, []).append(image)
            if len(rest) > 1:
                inner_folders.add((label, rest[0]))
    if not by_split["train"]:
        return None
    if len(classes) > 1 and len(inner_folders) > len(classes):
        raise ResnetkitError(
            f"{tree.root} holds several data sets, each with its own splits: {listing(classes)}. "
            "Give one."
        )
    return by_split


def _report_wrong_level(inventory: Inventory, prefix: str, classes: ImagesByClass) -> None:
    """Report signs that the classes are the folders one level further down."""
    if len(classes) < 2:
        return
    inner_by_class = [_inner_folders(prefix, images) for images in classes.values()]
    shared = set.intersection(*inner_by_class) - {""}
    every = set.union(*inner_by_class)
    # Folders of patients, videos or days have numbers in their names, and classes seldom do.
    are_words = all(re.fullmatch(r"\D+", name) for name in every)
    if len(shared) > 1:
        sign = f"each holds {listing(sorted(shared))}"
    elif are_words and len(every) > len(classes):
        sign = f"they hold {listing(sorted(every))}"
    else:
        return
    detail = (
        f"its folders {listing(classes)} are taken as the classes, though {sign}. If those inside "
        "are the classes, give one outer folder as DATA, or move the inner ones up"
    )
    if not prefix:
        detail += ". If the outer ones are splits, name them train, val and test"
    inventory.report("similar-classes", prefix.rstrip("/") or inventory.root.resolve().name, detail)


def _inner_folders(prefix: str, images: list[str]) -> set[str]:
    """Return the folders just inside a class's that hold its images, with "" for loose ones."""
    names = set()
    for folder in {folder_of(image) for image in images}:
        inner = folder.removeprefix(prefix).split("/")[1:]
        names.add(next(name for name in inner if not vocabulary.is_image_folder(name)))
    return names


def detect_lists(tree: Tree, request: Request) -> FormatMatch | None:
    """Detect class folders inside images/ with a list for each split, as Food-101 has."""
    prefix = None if tree.file else _only_image_folder(tree)
    classes = set(tree.folders(prefix)) if prefix else set()
    if prefix is None or len(classes) < 2 or vocabulary.layout_parts(classes):
        return None
    annotations = [f"{name}/" for name in tree.folders() if vocabulary.is_annotation_folder(name)]
    if any(classes.intersection(tree.folders(place)) for place in annotations):
        return None  # annotations that mirror the images are not labels of classes

    lists: dict[str, str] = {}
    for place in ["", *annotations]:
        for name, split in vocabulary.splits_mentioned(tree.files(place, ".txt")).items():
            lists.setdefault(split, place + name)  # of train1.txt and train2.txt, the first
    if "train" not in lists:
        return None
    paths = _listed_paths(documents.read_lines(tree.root / lists["train"]), prefix)
    if not paths or not all("/" in path and path.partition("/")[0] in classes for path in paths):
        return None
    return FormatMatch(tree, list(lists.values()), False, Confidence.STRUCTURE)


def read_lists(match: FormatMatch, request: Request) -> Inventory:
    inventory = Inventory(match.tree, LISTS_LAYOUT)
    prefix = _only_image_folder(match.tree) or ""
    for name in match.files:
        split = vocabulary.split_of_file(name)
        for path in _listed_paths(inventory.lines(name), prefix):
            inventory.add(Item(prefix + path, name, (path.partition("/")[0],), split=split))
    return inventory


def _listed_paths(lines: list[str], prefix: str) -> list[str]:
    return [normalised(line).removeprefix(prefix) for line in lines]


LISTS_FORMAT = Format(
    "folder-lists",
    LISTS_LAYOUT,
    "class folders inside images/, and a train.txt that lists CLASS/NAME on each line",
    detect_lists,
    read_lists,
)
