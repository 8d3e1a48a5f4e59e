"""Sibling folders that each have boxes of their own: VOC2007 and VOC2012, one export for each job, or class folders."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers import names
from resnetkit.data.readers.boxes import assembly, merging, paths
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.claims import Claim, Request
from resnetkit.data.readers.directories import entries, is_image, levels, walk

FOLDERS_PROBED = 12  # of the siblings, so that a thousand class folders cost no more than a dozen
PARTS_JUDGED = 3  # how many are read to tell exports from classes
INNER_FOLDERS_PROBED = 20  # in one sibling, in search of a file that could hold labels
MAX_NESTING = 2  # as in site/day/images
BATCH_NAME = re.compile(
    r"(.*[\W_])?(batch|job|task|part|export|video|clip|seq|sequence|cam|camera|day|session|fold|voc)[\W_]*\d+"
    r"|\d{4}[-_]\d\d[-_]\d\d.*",
    re.IGNORECASE,
)

Read = Callable[[Path], list[Listing]]  # a folder's boxes, in each format that it has
Part = tuple[str, Listing]  # a folder's prefix under the root, and its boxes


def claim(root: Path, request: Request, read: Read) -> Claim | None:
    """Only a few folders are read here. The rest wait until the claim has won."""
    folders = _folders(root, "") if root.is_dir() else []
    wants_boxes = bool(request.wanted and request.wanted.has_objects)
    sample = folders if wants_boxes else folders[:: len(folders) // FOLDERS_PROBED + 1]
    errors: list[ResnetkitError] = []
    usable = (
        part for part in _parts(root, sample, read, errors, FOLDERS_PROBED) if part[1].entries
    )
    judged = list(itertools.islice(usable, PARTS_JUDGED))
    if not (judged or (errors and wants_boxes)) or _has_own_labels(root, read):
        return None
    if not judged:
        raise errors[0]

    def read_all() -> Dataset:
        damaged: list[ResnetkitError] = []
        parts = list(_parts(root, folders, read, damaged))
        if damaged:
            raise damaged[0]
        found = merging.merged(root, parts, request.reporter)
        report_unread(found, "it has images, and no boxes in a format that is read", _has_images)
        return assembly.to_dataset(found, request)

    where = listing(dict.fromkeys(prefix.rstrip("/") for prefix, _ in judged), PARTS_JUDGED)
    evidence = (
        f"in the folders {where}" if len(folders) <= len(judged) else f"in folders such as {where}"
    )
    return Claim(
        judged[0][1].layout,
        evidence,
        read_all,
        has_objects=True,
        rules_out_folders=_are_exports(judged),
    )


def report_unread(found: Listing, detail: str, matters: Callable[[Path], object]) -> None:
    """Name each sibling folder that `matters`, and that gave no image and no label file."""
    files = [*found.label_files, *(entry.image for entry in found.entries)]
    used = {
        folder[: end.end()]
        for folder in set(map(paths.folder_of, files))
        for end in re.finditer("/", folder)
    }
    for prefix in _folders(found.root, ""):
        with contextlib.suppress(ResnetkitError):
            if prefix not in used and matters(found.root / prefix):
                found.report("ignored", prefix.rstrip("/"), detail)


def _has_own_labels(root: Path, read: Read) -> bool:
    """A label file above the folders, such as a data.yaml that lists them, says how they belong together."""
    try:
        return bool(read(root))
    except ResnetkitError:
        return True


def _has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))


def _folders(root: Path, prefix: str) -> list[str]:
    """The folders under `prefix`, and in its splits, whose names are not those of a layout's own folders."""
    inner = entries(root / prefix)[0]
    splits = set(filter(names.is_split_folder, names.parts(inner)))
    found = [f"{prefix}{name}/" for name in inner if name not in splits]
    found += [
        f"{prefix}{split}/{name}/"
        for split in sorted(splits)
        for name in entries(root / prefix / split)[0]
    ]
    if (
        len(inner) == len(found) == 1 and not prefix
    ):  # a lone folder is a wrapper, and the data is read from inside it
        return []
    return [
        one
        for one in found
        if Path(one).name.lower() not in (*paths.IMAGE_FOLDERS, *paths.LABEL_FOLDERS)
    ]


def _parts(
    root: Path,
    folders: Sequence[str],
    read: Read,
    errors: list[ResnetkitError],
    most_inner: int | None = None,
    nesting: int = 1,
) -> Iterator[Part]:
    for prefix in folders:
        nearest = itertools.islice(levels(root / prefix, 4), INNER_FOLDERS_PROBED)
        if all(is_image(name) for _, _, files in nearest for name in files):
            continue
        try:
            own = read(root / prefix)
        except ResnetkitError as error:
            errors.append(error)
            continue
        yield from ((prefix, found) for found in own)
        if not own and prefix.count("/") < 2 * MAX_NESTING + 1:
            inner = _folders(root, prefix)
            if (deeper := nesting + (len(inner) > 1)) <= MAX_NESTING:
                yield from _parts(root, inner[:most_inner], read, errors, most_inner, deeper)


def _are_exports(parts: list[Part]) -> bool:
    """Whether the folders are batches of one data set of boxes, and not classes whose images also have boxes."""
    folders = [Path(prefix).name for prefix, _ in parts]
    labels = [
        {classes.loose(box.label) for entry in found.entries for box in entry.boxes}
        for _, found in parts
    ]
    if any(classes.loose(folder) in own for folder, own in zip(folders, labels, strict=True)):
        return False
    if all(map(BATCH_NAME.fullmatch, folders)):
        return True
    if (
        len(parts) > 1
        and all(len(own) == 1 for own in labels)
        and len(set.union(*labels)) == len(parts)
    ):
        return False  # each folder has one class, which no other has
    if len(parts) > 1 and len(set.intersection(*labels)) > 1:
        return True
    # Where no file names the classes, the folders may be all that does.
    laid_out = all(
        any(paths.is_laid_out(entry.image) for entry in found.entries) for _, found in parts
    )
    return laid_out and not any(found.unnamed_classes for _, found in parts)
