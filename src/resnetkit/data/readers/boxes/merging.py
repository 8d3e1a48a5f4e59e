"""The boxes of several folders as one Listing. Each folder keeps its splits, and classes are matched by name."""

import posixpath
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.readers import names
from resnetkit.data.readers.boxes import class_lists
from resnetkit.data.readers.boxes.listing import Listing


def merged(root: Path, parts: list[tuple[str, Listing]], reporter: Reporter) -> Listing:
    """`parts` pairs each folder's prefix under `root` with its boxes."""
    for prefix, part in parts:
        _name_classes(root, prefix, part, reporter)
    _refuse_if_unsafe(root, parts)
    found, unsplit = Listing(root, parts[0][1].layout), []
    by_name = _splits_by_name([prefix for prefix, _ in parts])
    divided = any(by_name.values()) or any(
        entry.split for _, part in parts for entry in part.entries
    )
    for prefix, part in parts:
        own = {entry.split for entry in part.entries} - {None}
        split = (
            by_name[prefix] if len(own) < 2 else None
        )  # some tools call all of any export `train`
        if divided and not (split or own):
            split = "train"
            unsplit.append(prefix.rstrip("/"))
        found.label_files += [prefix + name for name in part.label_files]
        found.entries += [
            replace(
                entry,
                image=posixpath.normpath(prefix + entry.image),
                label_file=prefix + entry.label_file,
                split=split or entry.split,
                id=None,  # each export numbers its own images
            )
            for entry in part.entries
        ]
        found.predicted += [posixpath.normpath(prefix + image) for image in part.predicted]
        found.problems += [
            replace(one, path=posixpath.normpath(prefix + one.path)) for one in part.all_problems()
        ]
    ids = {pair for _, part in parts for pair in part.category_ids.items()}
    if len(ids) == len({name for name, _ in ids}) == len({key for _, key in ids}):
        found.category_ids = dict(sorted(ids))
    if unsplit:
        reporter.note(
            f"Used for training, as they have no splits and the other folders do: {listing(unsplit)}."
        )
    return found


def _splits_by_name(prefixes: list[str]) -> dict[str, str | None]:
    """Names such as `cars_train` count only beside another split's, since `train_station` is no split."""
    worded = {
        prefix: next(filter(None, map(names.split_of, prefix.split("/"))), None)
        for prefix in prefixes
    }
    if {"train"} < set(filter(None, worded.values())):
        return worded
    return {
        prefix: worded[prefix] if any(map(names.is_split_folder, prefix.split("/"))) else None
        for prefix in worded
    }


def _name_classes(root: Path, prefix: str, part: Listing, reporter: Reporter) -> None:
    """One list of classes above the folders serves those that have none."""
    if part.unnamed_classes and (listed := class_lists.near(root, [prefix], reporter)):
        known = {str(number): name for number, name in listed.items()}
        if all(box.label in known for entry in part.entries for box in entry.boxes):
            part.unnamed_classes = None
            for entry in part.entries:
                entry.boxes[:] = [replace(box, label=known[box.label]) for box in entry.boxes]


def _refuse_if_unsafe(root: Path, parts: list[tuple[str, Listing]]) -> None:
    layouts = dict.fromkeys(part.layout for _, part in parts)
    with_boxes = [part for _, part in parts if any(entry.boxes for entry in part.entries)]
    if len(layouts) > 1:
        cause = f"they are in different formats ({', '.join(layouts)}), and may be copies of the same data"
    elif len({part.unnamed_classes is None for part in with_boxes}) > 1:
        cause = "only some of them name their classes"
    elif any(part.source for _, part in parts):
        cause = "some images are inside their label files"
    else:
        return
    folders = listing(dict.fromkeys(prefix.rstrip("/") for prefix, _ in parts))
    raise ResnetkitError(
        f"The folders of boxes in {root} cannot be merged: {cause}. Give one of these folders: {folders}."
    )
