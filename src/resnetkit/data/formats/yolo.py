"""YOLO: a text file for each image, in `labels/` or beside it, and perhaps a `data.yaml`.

This module lists the images and pairs them with their files. `yolo_rows.py` parses those.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import vocabulary
from resnetkit.data.formats import yolo_rows
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import class_files
from resnetkit.data.pipeline.finding import ImageFinder, Namesakes
from resnetkit.data.pipeline.records import Inventory, Item, Label, Request
from resnetkit.data.tree import Tree, folder_of, normalised
from resnetkit.data.vocabulary import SPLITS

LAYOUT = "YOLO"
# labelTxt is DOTA's, and Roboflow's for oriented boxes.
LABEL_FOLDERS = ("labels", "labeltxt", *vocabulary.LABEL_FOLDERS)
IMAGE_FOLDERS = (*vocabulary.IMAGE_FOLDERS, "obj_train_data", "obj")  # the last two are Darknet's
CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
MAX_CONFIG_BYTES = 10**7  # 50,000 class names take about 1 MB
NO_PATH = ("", "null", "none", "~")
ROW_OF_NUMBERS = re.compile(rb"\d[ \t,;]+-?\d*[.,]?\d+[ \t,;]+-?\d*[.,]?\d")
FILES_PROBED = 50
# Ultralytics takes an image with no label file for a background, and advises up to a tenth of
# those. Where a split has many more, its labelling is more likely unfinished.
MOST_BACKGROUNDS, FEW_IMAGES = 0.2, 3

ImageSplits = dict[str, str | None]  # each image's split


@dataclass(frozen=True)
class DataConfig:
    """Ultralytics' data.yaml, or Darknet's obj.data."""

    name: str
    class_names: dict[Label, str] | None
    places: list[tuple[str, str]]  # a split, and a folder of its images or a file that lists them
    base: str = ""  # the folder that the places start from
    keypoint_shape: tuple[int, int] | None = None  # how many there are, and the numbers in each

    @property
    def is_darknet(self) -> bool:
        return self.name.lower().endswith(".data")


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    config = _config(tree, Reporter())
    if config:
        # Class folders may have label files beside their images, but not folders of labels too.
        has_label_folders = any(tree.child(prefix, LABEL_FOLDERS) for prefix in tree.levels(2))
        return FormatMatch(tree, [config.name], True, rules_out_folders=has_label_folders)
    if tree.file:
        if tree.file.lower().endswith(CONFIG_SUFFIXES):
            raise ResnetkitError(
                f"{tree.path} is not a YOLO data file, which lists the classes under 'names'."
            )
        return None
    return match_text_files(tree, LABEL_FOLDERS, request)


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    inventory = Inventory(tree, LAYOUT, has_objects=True, are_images_found=True)
    config = _config(tree, inventory.notes)
    images = (_configured_images(inventory, config) if config else {}) or usual_images(tree)
    if config:
        inventory.class_names = config.class_names
        inventory.used_files.add(config.name)
        # A config may name only the classes, with the images in folders of any name.
        images = images or {name: vocabulary.split_of_folders(name) for name in tree.images_under()}
    add_items(inventory, images, LABEL_FOLDERS)
    keypoint_shape = config.keypoint_shape if config else None
    yolo_rows.parse(inventory, request.options.layout, keypoint_shape, config is not None)
    return inventory


NEEDS = "a text file of boxes for each image, in labels/ or beside it"
FORMAT = Format("yolo", LAYOUT, NEEDS, detect, read, other_names=yolo_rows.LAYOUTS)


def configured_class_names(inventory: Inventory) -> dict[Label, str] | None:
    config = _config(inventory.tree, inventory.notes)
    return config.class_names if config else None


def match_text_files(
    tree: Tree, label_folders: Sequence[str], request: Request
) -> FormatMatch | None:
    """Match text files of numbers that are named after images in the usual places."""
    files = list(_label_files(tree, usual_images(tree), label_folders)[0].values())
    if any(_has_rows(tree, name) for name in files[:FILES_PROBED]):
        return FormatMatch(tree, files, True)
    if not files or any(documents.head(tree.root / name) for name in files[:FILES_PROBED]):
        return None
    # Empty files are backgrounds, if their place or the command shows that they are labels.
    has_class_list = bool(tree.files("", *class_files.LIST_ENDINGS))
    is_label_place = has_class_list or vocabulary.is_among_annotations(files[0])
    may_add_to_boxes = request.wants_objects or not request.is_only_source
    return FormatMatch(tree, files, True) if is_label_place or may_add_to_boxes else None


def usual_images(tree: Tree) -> ImageSplits:
    images = []
    for place in vocabulary.split_prefixes(tree):
        prefix = tree.child(place, IMAGE_FOLDERS)
        if prefix:
            images += tree.images_under(prefix)
        else:
            images += [place + name for name in tree.images_in(place)]
    return {name: vocabulary.split_of_folders(name) for name in images}


def add_items(inventory: Inventory, images: ImageSplits, label_folders: Sequence[str]) -> None:
    """Add an item for each image, with its label file as the origin, or itself if it has none."""
    files, orphans = _label_files(inventory.tree, images, label_folders)
    image_counts = Counter(images.values())
    labelled_counts = Counter(images[image] for image in files)
    for image, split in images.items():
        item = inventory.add(Item(image, files.get(image, image), split=split))
        if image in files:
            continue
        without_file = image_counts[split] - labelled_counts[split]
        are_few = without_file <= max(FEW_IMAGES, MOST_BACKGROUNDS * image_counts[split])
        if are_few and labelled_counts[split]:
            detail = "no label file, so it counts as having no objects"
            inventory.report("background", image, detail)
        else:
            item.lack_of_labels = (
                f"it is one of {without_file:,} images with no label file, too many to be taken "
                "for backgrounds. Give an empty file to each that has no objects"
            )
    for name in orphans:
        if _has_rows(inventory.tree, name):
            inventory.report("missing", name, "no image has its name")


def _label_files(
    tree: Tree, images: Iterable[str], label_folders: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return each image's label file if it has one, and the other text files beside those."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[folder_of(image)].append(image)
    files: dict[str, str] = {}
    for prefix, images_here in by_folder.items():
        namesakes = Namesakes(images_here, prefix)
        for home in _label_prefixes(tree, prefix, label_folders):
            for name in tree.files(home, ".txt"):
                files |= dict.fromkeys(namesakes.of(name), home + name)
    used = set(files.values())
    orphans = []
    for home in sorted(set(map(folder_of, used))):
        orphans += [home + name for name in tree.files(home, ".txt") if home + name not in used]
    return files, orphans


def _label_prefixes(tree: Tree, prefix: str, label_folders: Sequence[str]) -> list[str]:
    """Return where a folder's labels may be: in it, or with `labels` in place of `images`."""
    prefixes, parts = [prefix], prefix.split("/")
    for depth, part in enumerate(parts):
        if part.lower() in vocabulary.IMAGE_FOLDERS or not prefix:
            labels = tree.child("".join(f"{name}/" for name in parts[:depth]), label_folders)
            if labels:
                prefixes.append(labels + "/".join(parts[depth + 1 :]))
    if vocabulary.is_split_folder(parts[0]):  # train_labels/ beside train_images/
        for name in filter(vocabulary.is_annotation_folder, tree.folders()):
            if vocabulary.split_mentioned(name) == vocabulary.split_mentioned(parts[0]):
                prefixes.append("/".join([name, *parts[1:]]))
    return list(filter(tree.has_folder, prefixes))


def _has_rows(tree: Tree, name: str) -> bool:
    return bool(ROW_OF_NUMBERS.search(documents.head(tree.root / name)))


def _configured_images(inventory: Inventory, config: DataConfig) -> ImageSplits:
    images: ImageSplits = {}
    finder = ImageFinder(inventory.tree)
    # Some exports give the training folder again as `val`. A split of our own is then held out.
    for split, place in sorted(config.places, key=lambda pair: SPLITS.index(pair[0])):
        name = _existing(inventory.tree, config.base, place)
        if name is None and split == "train" and not config.is_darknet:
            raise ResnetkitError(
                f"{inventory.root / config.name} names '{place}' for {split}, and there is no such "
                "path. Correct it."
            )
        if name is None:
            inventory.report("missing", f"{place}/", "listed, but not found")
            continue
        for image in _images_at(inventory, finder, name, split):
            images.setdefault(image, split)
    if config.is_darknet and set(images.values()) == {"train"}:
        # Darknet needs a list named `train` even for data that is not split.
        by_folder = usual_images(inventory.tree)
        return by_folder if by_folder.keys() == images.keys() else images
    return images


def _images_at(inventory: Inventory, finder: ImageFinder, name: str, split: str) -> list[str]:
    """Return the images in a folder, or those that a file lists."""
    if inventory.tree.has_folder(name):
        return inventory.tree.images_under("" if name == "." else f"{name}/")
    lines = inventory.lines(name)
    files = finder.find(lines, name, split)
    for line in lines:
        if line not in files:
            inventory.report("missing", normalised(line), f"listed in {name}, but not found")
    return [inventory.tree.relative(file) for file in files.values()]


def _existing(tree: Tree, base: str, place: str) -> str | None:
    """Return the name of a config's path. A stale one loses its start until the rest exists."""
    parts = PurePosixPath(normalised(place.strip())).parts or (".",)
    inside = [part for part in parts if part != ".."]  # Roboflow writes ../train for ./train
    tails = [inside, list(parts)]
    for start in range(max(1, len(inside) - 50), len(inside)):
        if vocabulary.is_split_folder(inside[start - 1]) and start >= len(inside) - 1:
            break  # without its `test`, test/images would be the images of every split
        tails.append(inside[start:])
    for tail, folder in itertools.product(tails, (normalised(base), ".")):
        # Windows would join the parts `C:` and `data` as C:data, which is not C:/data.
        path = Path(folder, PurePosixPath(*tail).as_posix())
        if os.path.exists(tree.root / path):  # noqa: PTH110 - no error for a bad name
            return tree.as_listed(tree.relative(normalised(path.as_posix())))
    return None


def _config(tree: Tree, notes: Reporter) -> DataConfig | None:
    names = [tree.file] if tree.file else tree.files()
    configs: list[DataConfig] = []
    for name in names:
        if name.lower().endswith(CONFIG_SUFFIXES):
            read_config = _darknet_config if name.lower().endswith(".data") else _yaml_config
            configs += filter(None, [read_config(tree, name, notes)])
    configs = [config for config in configs if not config.is_darknet] or configs
    if len(configs) > 1:
        raise ResnetkitError(
            f"{tree.root} has several YOLO files, {listing(config.name for config in configs)}. "
            "Give the path of one as DATA."
        )
    return configs[0] if configs else None


def _darknet_config(tree: Tree, name: str, notes: Reporter) -> DataConfig | None:
    if not re.search(rb"(?im)^\s*(names|train)\s*=", documents.head(tree.root / name)):
        return None
    settings = {}
    for line in documents.read_lines(tree.root / name, notes):
        key, _, value = line.partition("#")[0].partition("=")
        settings[key.strip().lower()] = value.strip()
    names_file = _existing(tree, "", settings["names"]) if settings.get("names") else None
    names: dict[Label, str] | None = None
    if names_file:
        names = class_files.by_line(documents.read_text(tree.root / names_file, notes))
    return DataConfig(name, names, _places(tree.root / name, settings))


def _yaml_config(tree: Tree, name: str, notes: Reporter) -> DataConfig | None:
    path = tree.root / name
    if tree.has_file(name) and path.stat().st_size > MAX_CONFIG_BYTES:
        limit = f"{MAX_CONFIG_BYTES // 10**6} MB"
        raise ResnetkitError(f"{path} is over the limit of {limit} for a YAML file.")
    # Text copied from a web page has no-break spaces, which YAML would take for letters.
    text = documents.read_text(path, notes).replace("\N{NO-BREAK SPACE}", " ")
    try:
        content = yaml.load(text, yaml.BaseLoader)  # all text, so that `no` and `007` stay names
    except (yaml.YAMLError, RecursionError) as error:
        if "names" not in text.lower():
            return None
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        message = f"{path} is damaged YAML ({' '.join(cause.split())}). Correct it."
        raise ResnetkitError(message) from None
    if not isinstance(content, dict):
        return None
    settings = {key.lower(): value for key, value in content.items()}
    if not ("names" in settings or "kpt_shape" in settings or {"nc", "train"} <= settings.keys()):
        return None
    bases = _paths(path, "path", settings.get("path", ""))
    return DataConfig(
        name,
        _class_names(path, settings["names"]) if "names" in settings else None,
        _places(path, settings),
        bases[0] if bases else "",
        _keypoint_shape(path, settings["kpt_shape"]) if "kpt_shape" in settings else None,
    )


def _places(path: Path, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    places = []
    for key, value in settings.items():
        split = vocabulary.USUAL_SPLIT_WORDS.get(key)  # Darknet's `eval` names a metric
        if split:
            places += [(split, place) for place in _paths(path, key, value)]
    return places


def _paths(path: Path, key: str, value: Any) -> list[str]:
    """Return a path or a list of them. A few nested YAML aliases can stand for billions."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise ResnetkitError(
            f"In {path}, '{key}' must be a path or a list of paths, with nothing nested in it."
        )
    return [text for text in dict.fromkeys(values) if text.lower() not in NO_PATH]


def _class_names(path: Path, value: Any) -> dict[Label, str]:
    names = dict(enumerate(value)) if isinstance(value, list) else value
    if isinstance(names, dict) and names:
        are_numbered = all(class_files.CLASS_NUMBER.fullmatch(str(number)) for number in names)
        if are_numbered and all(isinstance(name, str) for name in names.values()):
            return {int(number): name for number, name in names.items()}
    raise ResnetkitError(
        f"In {path}, 'names' must be a list of class names, or map each number to one."
    )


def _keypoint_shape(path: Path, value: Any) -> tuple[int, int]:
    match value:
        case [str(count), "2" | "3" as depth] if re.fullmatch(r"\d{1,6}", count):
            return int(count), int(depth)
    raise ResnetkitError(
        f"In {path}, 'kpt_shape' must be the number of keypoints and then 2 or 3, as in [17, 3]."
    )
