"""What the names of folders and files say about their place in a layout."""

import re
from collections.abc import Collection
from pathlib import Path

from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.readers.directories import entries, is_image

SPLIT_WORDS = {
    **SPLIT_NAMES,
    "trainval": "train",
    "trainset": "train",
    "testset": "test",
    "valset": "val",
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "ims", "jpegimages", "pngimages"}
# These can be classes, as "photos" is beside "drawings". They mean images only beside a folder of annotations.
INPUT_WORDS = {
    "photos",
    "pictures",
    "pics",
    "frames",
    "rgb",
    "input",
    "inputs",
    "original",
    "originals",
    "raw",
    "data",
}
ANNOTATION_WORDS = {
    *(
        "label",
        "labels",
        "annotation",
        "annotations",
        "annot",
        "annots",
        "ann",
        "meta",
        "metadata",
        "csv",
        "xmls",
    ),
    *(
        "mask",
        "masks",
        "gt",
        "groundtruth",
        "ground",
        "truth",
        "seg",
        "segmentation",
        "segmentations",
        "trimaps",
    ),
    *("semantic", "depth", "target", "targets", "splits", "lists"),
}
# Words that say nothing of what a folder's images show.
FILLER_WORDS = {
    "set",
    "dataset",
    "all",
    "part",
    "jpg",
    "jpeg",
    "png",
    "files",
    "resized",
    "v",
    "a",
    "b",
    "obj",
    "stg",
}
SORTED_UNFAMILIAR, SORTED_UNLABELLED = (
    "_unfamiliar",
    "_unlabelled",
)  # folders that `predict --sort` writes
UNLABELLED = {"unlabeled", "unlabelled", SORTED_UNFAMILIAR, SORTED_UNLABELLED}

LABEL_FILES = (
    *(".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".xml", ".txt", ".yaml", ".yml"),
    *(".lst", ".manifest", ".labels", ".xls", ".ods"),  # these are never read, only named
)
SUBMISSION = re.compile(
    r"sample[-_ ]?(submission|submit|solution)|submission[-_ ]?(format|example)", re.IGNORECASE
)
PROSE = re.compile(r"~\$|readme|licen[cs]e", re.IGNORECASE)  # and Excel's lock files


def words(name: str) -> list[str]:
    """`trainLabels_2.csv` has the words train, labels and csv."""
    return [
        word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+", name)
    ]


def split_of(name: str) -> str | None:
    """The one split that a name mentions, as `train_images` and `valLabels.csv` do."""
    meant = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return meant.pop() if len(meant) == 1 else None


def _says_only(name: str, subject: Collection[str], beside: Collection[str] = ()) -> bool:
    own = set(words(name))
    return not own.isdisjoint(subject) and own <= {*subject, *beside, *SPLIT_WORDS, *FILLER_WORDS}


def is_image_folder(name: str) -> bool:
    """`images`, `train_imgs` and `HAM10000_images_part_1` are; `cat_images` is not."""
    own = set(words(name))
    return _says_only(name, IMAGE_WORDS, INPUT_WORDS) or (
        "part" in own and not own.isdisjoint(IMAGE_WORDS)
    )


def is_annotation_folder(name: str) -> bool:
    return _says_only(name, ANNOTATION_WORDS, {*IMAGE_WORDS, "class", "object"})


def is_split_folder(name: str) -> bool:
    """`train`, `test_images` and `val2017` are; `train_station` and `train_masks` are not."""
    return _says_only(name, SPLIT_WORDS, IMAGE_WORDS | INPUT_WORDS) and split_of(name) is not None


def may_hold_labels(file: str) -> bool:
    return file.lower().endswith(LABEL_FILES) and not (PROSE.match(file) or SUBMISSION.search(file))


def parts(siblings: Collection[str]) -> set[str]:
    """Those of the folders in one place that name a part of a layout, and so are never classes.

    Many names depend on their neighbours: `mask` is a class beside `no_mask`, and `train` is one beside `bus`.
    """
    found = {name for name in siblings if is_image_folder(name) or name.lower() in UNLABELLED}
    found |= {
        name
        for name in siblings
        if re.fullmatch(r"(fold|shard|chunk|split)[-_ ]?\d+", name.lower())
    }
    splits = set(filter(is_split_folder, siblings))
    worded = set(filter(split_of, siblings))
    if (
        len({tuple(word for word in words(name) if word not in SPLIT_WORDS) for name in worded})
        == 1
        < len(worded)
    ):
        splits |= worded  # cars_train and cars_test
    if worded == set(siblings) and any(
        not ANNOTATION_WORDS.isdisjoint(words(name)) for name in worded
    ):
        splits |= worded  # task_training_input and task_training_groundtruth
    if {"train"} < set(map(split_of, splits)) or len(siblings) == 1:
        found |= splits | {name for name in siblings if name.lower() == "data"}
    annotations = set(filter(is_annotation_folder, siblings))
    inputs = splits | {name for name in siblings if _says_only(name, INPUT_WORDS)}
    beside_images = any(map(is_image_folder, siblings)) and (
        annotations or len(siblings) - len(found) < 2
    )
    if beside_images or (annotations and inputs and {*inputs, *annotations} >= set(siblings)):
        return set(siblings)
    return found


def is_wrapper(folder: Path) -> bool:
    """Unpacking an archive often leaves one folder around the data."""
    inner = entries(folder)[0]
    if len(inner) != 1 or inner[0].lower() in SPLIT_NAMES:
        return False
    deeper, files = entries(folder / inner[0])
    return len(deeper) > 1 or not any(map(is_image, files))


def undoubled(root: Path, prefix: str) -> str:
    """`train/train/` for `train/`, where an archive of one folder was unpacked into a folder of its own name."""
    inner, files = entries(root / prefix)
    if len(inner) == 1 and not any(map(is_image, files)):
        name = Path(prefix).name
        if inner[0].lower() == name.lower() or parts(inner):
            return f"{prefix}{inner[0]}/"
    return prefix
