"""What the names of folders and files say: which split they are, and which part of a layout."""

import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from resnetkit.data.tree import Tree, file_name, folder_of, without_suffix

SPLITS = ("train", "val", "test")
USUAL_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
# These give way to a usual word, as in `test-dev`, or where `trainval/` lies beside `train/`.
OTHER_SPLIT_WORDS = {
    **dict.fromkeys(("trainval", "trainlist"), "train"),
    **dict.fromkeys(("dev", "vallist"), "val"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "testlist"), "test"),
}
SPLIT_WORDS = USUAL_SPLIT_WORDS | OTHER_SPLIT_WORDS

IMAGE_WORDS = {"image", "images", "img", "imgs", "ims", "jpegimages", "pngimages"}
# These can be classes, as "photos" is beside "drawings". Beside annotations they mean images.
INPUT_WORDS = {
    *("photos", "pictures", "pics", "frames", "rgb", "input", "inputs", "original", "originals"),
    *("raw", "data"),
}
ANNOTATION_WORDS = {
    *("label", "labels", "annotation", "annotations", "annot", "annots", "ann", "meta", "metadata"),
    *("csv", "xmls", "mask", "masks", "gt", "groundtruth", "ground", "truth", "seg", "trimaps"),
    *("segmentation", "segmentations", "semantic", "depth", "target", "targets", "splits", "lists"),
}
# Words that say nothing of what a folder's images show.
FILLER_WORDS = {
    *("set", "dataset", "all", "part", "jpg", "jpeg", "png", "files", "resized", "v", "a", "b"),
    *("obj", "stg"),
}
LIST_WORDS = {"list", "id", "ids", "name", "names", "filenames", "paths", "split", "fold", "index"}
# In the name of a file that a program wrote about a split, and that does not define it.
RESULT_WORDS = {
    *("prediction", "predictions", "preds", "pred", "result", "results", "scores", "errors"),
    *("mistakes", "misclassified", "wrong", "output", "outputs", "log"),
}
# Where formats with a file for each image keep the images, in order of preference.
IMAGE_FOLDERS = ("images", "jpegimages", "pngimages", "imgs", "img")
# Where any format may keep its label files. Some have further names of their own.
LABEL_FOLDERS = ("labels", "annotations", "annotation", "label", "annots", "anno", "ann")
SORTED_UNFAMILIAR, SORTED_UNLABELLED = "_unfamiliar", "_unlabelled"  # from `predict --sort`
UNLABELLED = {"unlabeled", "unlabelled", SORTED_UNFAMILIAR, SORTED_UNLABELLED}

LABEL_FILE_SUFFIXES = (
    *(".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".xml", ".txt", ".yaml", ".yml"),
    *(".lst", ".manifest", ".labels", ".xls", ".ods"),
)
SUBMISSION = re.compile(
    r"sample[-_ ]?(submission|submit|solution)|submission[-_ ]?(format|example)", re.IGNORECASE
)
PROSE_OR_LOCK_FILE = re.compile(r"readme|licen[cs]e|~\$", re.IGNORECASE)
MASK_ENDING = re.compile(r"[-_. ](mask|seg\w*|gt|labels?|matte|alpha|l|m)(_\d+)?$", re.IGNORECASE)
NUMBERED_PART = re.compile(r"(fold|shard|chunk|split)[-_ ]?\d+", re.IGNORECASE)
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")


def words(name: str) -> list[str]:
    """Return a name's words in lower case: `trainLabels_2.csv` has train, labels and csv."""
    return [word.lower() for word in WORD.findall(name)]


def split_named(text: str) -> str | None:
    """Return the split whose name is the whole of `text`, as in a table's cell."""
    return SPLIT_WORDS.get(text.strip().lower())


def split_mentioned(name: str) -> str | None:
    """Return the one split that a name mentions, as `instances_val2017.json` does."""
    mentioned = words(name)
    for table in (USUAL_SPLIT_WORDS, OTHER_SPLIT_WORDS):
        splits = {table[word] for word in mentioned if word in table}
        if splits:
            return splits.pop() if len(splits) == 1 else None
    return None


def splits_mentioned(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of the files or folders in one place that mentions one."""
    splits = {}
    for name in names:
        split = split_of_file(name)
        if split:
            splits[name] = split
    usual = {name for name in splits if not USUAL_SPLIT_WORDS.keys().isdisjoint(words(name))}
    taken = {splits[name] for name in usual}
    return {name: split for name, split in splits.items() if name in usual or split not in taken}


@functools.lru_cache(maxsize=1024)
def _split_of_prefix(prefix: str) -> str | None:
    return next(filter(None, map(split_mentioned, prefix.split("/"))), None)


def split_of_folders(name: str) -> str | None:
    """Return the split of the outermost folder around `name` that mentions one."""
    return _split_of_prefix(folder_of(name))


def split_of_file(name: str) -> str | None:
    """Return the split of a file for many images: by its own name, or else its nearest folder's."""
    return next(filter(None, map(split_mentioned, reversed(name.split("/")))), None)


def split_of_source(path: Path) -> str | None:
    """Return the split that one of several DATA is by its name, as `val/` and `GT_test.csv` are."""
    if may_hold_labels(path.name) or is_split_folder(path.stem):
        return split_mentioned(path.stem)
    return None


def _says_only(name: str, subject: Collection[str], beside: Collection[str] = ()) -> bool:
    """Return whether a name has a word of `subject`, and no word that could name a class."""
    present = set(words(name))
    allowed = {*subject, *beside, *SPLIT_WORDS, *FILLER_WORDS}
    return not present.isdisjoint(subject) and present <= allowed


@functools.lru_cache(maxsize=1024)
def is_image_folder(name: str) -> bool:
    """Return True for `images`, `train_imgs` and `HAM10000_images_part_1`, but not `cat_images`."""
    present = set(words(name))
    is_numbered_part = "part" in present and not present.isdisjoint(IMAGE_WORDS)
    return is_numbered_part or _says_only(name, IMAGE_WORDS, INPUT_WORDS)


@functools.lru_cache(maxsize=1024)
def is_annotation_folder(name: str) -> bool:
    return _says_only(name, ANNOTATION_WORDS, {*IMAGE_WORDS, "class", "object"})


def is_split_folder(name: str) -> bool:
    """Return True for `train`, `test_images` and `val2017`, but not `train_station`."""
    return _says_only(name, SPLIT_WORDS, IMAGE_WORDS | INPUT_WORDS) and bool(split_mentioned(name))


@functools.lru_cache(maxsize=1024)
def mentions_images(prefix: str) -> bool:
    """Return whether the outermost folder of a prefix says so, as `birds_images/` does."""
    return not (IMAGE_WORDS | INPUT_WORDS).isdisjoint(words(prefix.partition("/")[0]))


def is_split_list(name: str) -> bool:
    """Return True for `val.txt` and `test_image_ids.csv`, but not `to_test_later.txt`."""
    beside = IMAGE_WORDS | INPUT_WORDS | ANNOTATION_WORDS | LIST_WORDS
    return _says_only(without_suffix(file_name(name)), SPLIT_WORDS, beside)


def is_named_as_results(name: str) -> bool:
    """Return True for `val_errors.txt` and `test_predictions.csv`."""
    return not RESULT_WORDS.isdisjoint(words(name))


def without_mask_ending(stem: str) -> str:
    """Return `a` for `a_mask` and `a-gt`, and any other stem as it is."""
    return MASK_ENDING.sub("", stem)


def is_among_annotations(name: str) -> bool:
    return any(is_annotation_folder(folder) for folder in name.split("/")[:-1])


def is_outside_class_folders(image: str) -> bool:
    """Return whether an image lies in a folder of images, or straight in a split's folder."""
    folders = image.split("/")[:-1]
    others = [folder for folder in folders if not split_mentioned(folder)]
    return others[0].lower() in IMAGE_FOLDERS if others else bool(folders)


def is_prose_or_example(file: str) -> bool:
    return bool(PROSE_OR_LOCK_FILE.match(file) or SUBMISSION.search(file))


def may_hold_labels(file: str) -> bool:
    return file.lower().endswith(LABEL_FILE_SUFFIXES) and not is_prose_or_example(file)


def layout_parts(siblings: Collection[str]) -> set[str]:
    """Return those of the folders in one place that are parts of a layout, and never classes.

    Many depend on their neighbours: `mask` is a class beside `no_mask`, and `train` beside `bus`.
    """
    images = {name for name in siblings if is_image_folder(name)}
    annotations = {name for name in siblings if is_annotation_folder(name)}
    splits = _split_folders(siblings)

    parts = images | {name for name in siblings if name.lower() in UNLABELLED}
    parts |= {name for name in siblings if NUMBERED_PART.fullmatch(name)}
    if len(siblings) == 1 or has_training_and_held_out(map(split_mentioned, splits)):
        parts |= splits | {name for name in siblings if name.lower() == "data"}

    too_few_for_classes = len(siblings) - len(parts) < 2
    inputs = splits | {name for name in siblings if _says_only(name, INPUT_WORDS)}
    only_inputs_and_annotations = inputs and annotations and inputs | annotations >= set(siblings)
    if (images and (annotations or too_few_for_classes)) or only_inputs_and_annotations:
        return set(siblings)
    return parts


def _split_folders(siblings: Collection[str]) -> set[str]:
    mentioning = {name for name in siblings if split_mentioned(name)}
    other_words = set()
    for name in mentioning:
        other_words.add(tuple(word for word in words(name) if word not in SPLIT_WORDS))
    if len(mentioning) > 1 and len(other_words) == 1:  # cars_train and cars_test
        return mentioning
    has_annotations = any(ANNOTATION_WORDS.intersection(words(name)) for name in mentioning)
    if has_annotations and mentioning == set(siblings):  # task_test_input and task_test_groundtruth
        return mentioning
    return {name for name in mentioning if is_split_folder(name)}


def has_training_and_held_out(splits: Iterable[str | None]) -> bool:
    present = set(splits)
    return "train" in present and bool(present & {"val", "test"})


def is_wrapper(tree: Tree) -> bool:
    """Return whether the tree's only folder merely holds the data, as after unpacking a zip."""
    folders = tree.folders()
    if len(folders) != 1 or split_named(folders[0]):
        return False
    inner = f"{folders[0]}/"
    return len(tree.folders(inner)) > 1 or not tree.images_in(inner)


def undoubled(tree: Tree, prefix: str) -> str:
    """Return `train/train/` for `train/`, where a zip was unpacked into a folder of its name."""
    folders = tree.folders(prefix)
    if len(folders) != 1 or tree.images_in(prefix):
        return prefix
    if folders[0].lower() == file_name(prefix).lower() or layout_parts(folders):
        return f"{prefix}{folders[0]}/"
    return prefix


def split_prefixes(tree: Tree) -> list[str]:
    """Return the root's prefix, and those of the folders in it that mention a split."""
    splits = splits_mentioned(tree.folders())
    in_order = sorted(splits, key=lambda name: SPLITS.index(splits[name]))
    return ["", *(f"{name}/" for name in in_order)]
