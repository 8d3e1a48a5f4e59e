"""Files that list each split's images, such as autosplit_val.txt or splits/train.txt, beside any format of boxes."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import replace

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers import names
from resnetkit.data.readers.boxes import documents, paths
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.directories import entries, is_image

FOLDER_WORDS = {
    "split",
    "splits",
    "list",
    "lists",
    "sets",
    "imagesets",
    "folds",
    "meta",
    "metadata",
}
MOST_LISTS = 30  # more than this are files for single images
SPLITS = ("train", "val", "test")


def apply(found: Listing) -> None:
    """Gives the images their listed splits, unless they have splits already. A list that is not followed is named."""
    lists = _lists(found)
    if not any(entry.split for entry in found.entries) and (splits := _splits(found, lists)):
        found.entries = [replace(entry, split=splits.get(entry.image)) for entry in found.entries]
    given = {entry.image: entry.split or "train" for entry in found.entries}
    divided = any(entry.split for entry in found.entries)
    for name, images in lists.items():
        allowed = ("train", "val") if _is_trainval(name) else (_split_of(name),)
        if others := sum(given[image] not in allowed for image in images):
            found.report(
                "ignored",
                name,
                f"{others:,} of its images are not in its split, as other lists or folders differ",
            )
        elif not divided and len(images) < len(given):
            found.report(
                "ignored",
                name,
                "no other list gives a second split, so the data is taken as not split",
            )


def _split_of(name: str) -> str | None:
    return names.split_of(name.rpartition("/")[2])


def _is_trainval(name: str) -> bool:
    return "trainval" in name.lower()


def _splits(found: Listing, lists: dict[str, set[str]]) -> dict[str, str]:
    """Empty unless the lists make one division into two or more splits."""
    by_split = defaultdict(list)
    for name, images in lists.items():
        by_split["trainval" if _is_trainval(name) else _split_of(name)].append(images)
    if any(
        max(Counter(image for images in own for image in images).values()) > 1
        for own in by_split.values()
    ):
        return {}  # several divisions, as for cross-validation
    listed = {split: set[str]().union(*by_split[split]) for split in (*SPLITS, "trainval")}
    if not listed["train"]:
        rest = listed["trainval"] or {entry.image for entry in found.entries} - listed["test"]
        listed["train"] = rest - listed["val"]
    splits = {image: split for split in reversed(SPLITS) for image in listed[split]}
    return splits if len(set(splits.values())) > 1 else {}


def _lists(found: Listing) -> dict[str, set[str]]:
    """The labelled images in each list that has any."""
    read = {*found.label_files, *(entry.label_file for entry in found.entries)}
    files = [name for name in _candidates(found) if name not in read]
    for name in files:
        if not _split_of(name):
            found.report(
                "ignored", name, "splits are read only from lists named like train.txt and val.txt"
            )
    files = [name for name in files if _split_of(name)]
    by_ending, lists = defaultdict(list), {}
    for entry in found.entries if files else ():
        for ending in _endings(entry.image):
            by_ending[ending].append(entry.image)
    for name in files:
        with contextlib.suppress(ResnetkitError):  # it is not text
            cells = (
                line.partition(",")[0].strip('"') for line in documents.lines(found.root / name)
            )
            matches = [next(filter(None, map(by_ending.get, _endings(cell))), []) for cell in cells]
            lists[name] = {images[0] for images in matches if len(images) == 1}
    return {name: images for name, images in lists.items() if images}


def _candidates(found: Listing) -> list[str]:
    folders = [""]
    for name in entries(found.root)[0]:
        if FOLDER_WORDS.intersection(names.words(name)):
            folders += [
                f"{name}/",
                *[f"{name}/{main}/" for main in [paths.child(found.root / name, ["main"])] if main],
            ]
        elif name.lower() in (*paths.IMAGE_FOLDERS, *paths.LABEL_FOLDERS):
            folders.append(f"{name}/")
    candidates = []
    for folder in folders:
        own = [
            name
            for name in paths.files(found.root / folder, ".txt", ".csv")
            if names.split_of(name)
        ]
        others = paths.files(found.root / folder, ".txt", ".csv", ".json")
        own += [name for name in others if paths.stem(name).lower() in ("split", "splits")]
        candidates += [folder + name for name in own if len(own) <= MOST_LISTS]
    return candidates


def _endings(path: str) -> list[str]:
    """`images/a`, and then `a`, for `images/a.jpg`: a list may have stale folders, or none, and no suffix."""
    parts = (
        paths.posix(paths.stem(path) if is_image(path) else path)
        .as_posix()
        .lower()
        .split("/")[-20:]
    )
    return ["/".join(parts[start:]) for start in range(len(parts))]
