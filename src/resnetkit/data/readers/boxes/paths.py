"""Where label files lie, and what their names and folders say about splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.directories import entries

IMAGE_FOLDERS = ("images", "jpegimages", "pngimages", "imgs", "img")
LABEL_FOLDERS = ("annotations", "labels")
UPLOAD_PREFIX = re.compile(
    r"^[0-9a-f]{8}(-|__)"
)  # Label Studio puts this before the name of each uploaded file
FOLDERS_PROBED = 10


def child(folder: Path, names: Iterable[str]) -> str | None:
    """The first of the lower-case `names` that is a folder in `folder`, as it is spelt there."""
    present = {name.lower(): name for name in entries(folder)[0]}
    return next((present[name] for name in names if name in present), None)


def files(folder: Path, *suffixes: str) -> list[str]:
    return [
        name
        for name in entries(folder)[1]
        if name.lower().endswith(suffixes) and not name.startswith("~$")
    ]


def split_in(*names: str) -> str | None:
    """The split in the first of `names` that mentions exactly one, as `instances_val2017.json` does."""
    for name in names:
        meant = {
            SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES
        }
        if len(meant) == 1:
            return meant.pop()
    return None


def split_of_folders(name: str) -> str | None:
    """The split that a file's folders name. The name of a file for one image says nothing of its split."""
    return split_in(*name.split("/")[:-1])


def split_of_file(name: str) -> str | None:
    return split_in(*reversed(name.split("/")))


def is_laid_out(image: str) -> bool:
    """Whether the image lies in a folder of images or straight in a split's, and so not in a folder for its class."""
    folders = image.split("/")[:-1]
    others = [name for name in folders if not split_in(name)]
    return others[0].lower() in IMAGE_FOLDERS if others else bool(folders)


def places(root: Path) -> list[str]:
    """The prefixes under which label files may lie: the root's own, and those of its split folders."""
    return ["", *(f"{name}/" for name in entries(root)[0] if split_in(name))]


def label_files(path: Path, *suffixes: str) -> tuple[Path, list[str]]:
    """The data's root, and the files under it that may hold labels. `path` is DATA: a folder, or one such file."""
    if not path.is_dir():
        root, name = placed(path)
        return root, [name] if name.lower().endswith(suffixes) else []
    names = []
    for place in places(path):
        inner = (child(path / place, [name]) for name in (*LABEL_FOLDERS, "images"))
        for prefix in (place, *(f"{place}{name}/" for name in inner if name)):
            names += [prefix + name for name in files(path / prefix, *suffixes)]
    return path, names


def placed(label_file: Path) -> tuple[Path, str]:
    """The root of the data that one label file belongs to, and the file's name under that root."""
    folder = label_file.absolute().parent
    if folder.name.lower() in LABEL_FOLDERS:
        return folder.parent, f"{folder.name}/{label_file.name}"
    return label_file.parent, label_file.name


def first_in_subfolders(root: Path, suffix: str) -> list[str]:
    """One file with `suffix` from each of the first few folders: a cheap test before a search of the whole tree."""
    folders = [
        f"{place}{name}/"
        for place in places(root)
        for name in entries(root / place)[0][:FOLDERS_PROBED]
    ]
    if len(folders) < 2:  # a lone folder is a wrapper, and the data is read from inside it
        return []
    return [folder + name for folder in folders for name in files(root / folder, suffix)[:1]]


def splits_of_files(found: Listing, names: list[str]) -> dict[str, str | None]:
    """The label files to read, each with its split. Beside files for each split, a file for all of them is not read."""
    splits = {name: split_of_file(name) for name in names}
    if len(names) == 1 and not split_of_folders(names[0]):
        return dict.fromkeys(names)
    unsplit = [name for name in names if not splits[name]]
    if not unsplit or len(unsplit) == len(names):
        return splits
    if "train" not in splits.values():
        raise ResnetkitError(
            f"{found.root} has the label files {listing(names)}, and only some of their names give a split. "
            "Put train, val or test in each name, or give the path of one as DATA."
        )
    for name in unsplit:
        found.report(
            "ignored", name, "its name gives no split, and the names of the other label files do"
        )
    return {name: split for name, split in splits.items() if split}


def report_empty_splits(found: Listing, candidates: list[str]) -> None:
    """A split's file with no box in it does not show its format, so no reader takes it. Name it all the same."""
    read = set(map(split_of_file, found.label_files))
    for split, name in {split_of_file(name): name for name in reversed(candidates)}.items():
        if split and split not in read and None not in read:
            found.report("ignored", name, f"it lists no boxes, so there is no {split} split")


def folder_of(name: str) -> str:
    """With its closing slash; empty for a name that has no folder."""
    return name[: name.rfind("/") + 1]


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """Paths under their lower-case form without the suffix."""
    found = defaultdict(list)
    for name in names:
        found[stem(name).lower()].append(name)
    return dict(found)


def posix(name: str) -> PurePosixPath:
    """A path that may have been written on Windows."""
    return PurePosixPath(name.strip().replace("\\", "/"))


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # too long, or otherwise not a possible name
        return False
