"""Step 3: which split each image is in.

In order of authority: the lists that a format has of its own, what a record or the name of its
label file states, lists that lie beside the data, and the folders that the images are in.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import vocabulary
from resnetkit.data.parsing import headings
from resnetkit.data.pipeline import side_files
from resnetkit.data.pipeline.finding import NameIndex
from resnetkit.data.pipeline.records import FolderSplits, Inventory
from resnetkit.data.pipeline.side_files import Mentions, SideFile
from resnetkit.data.tree import file_name, without_suffix
from resnetkit.data.vocabulary import SPLITS

TRAINVAL = "trainval"  # a list of the training and validation images together
UNUSED_LIST = (
    "a file of splits that is not used. Such files are read if they give one division into train "
    "and val or test, and the data has no other"
)

Members = dict[str, set[str]]  # the images of each split


def of_label_files(
    inventory: Inventory, names: Sequence[str], keeps_lone_split: bool = False
) -> dict[str, str | None]:
    """Return the label files to read, each with the split that its name or its folder mentions.

    A lone `train.csv` is all of the data. Beside a file for each split, one for all is not read.
    """
    if inventory.tree.file:
        return dict.fromkeys(names)
    stated = vocabulary.splits_mentioned(names)
    if len(names) == 1:
        in_split_folder = inventory.has_objects and vocabulary.split_of_folders(names[0])
        return {names[0]: stated.get(names[0]) if keeps_lone_split or in_split_folder else None}
    if not stated:
        return dict.fromkeys(names)
    others = [name for name in names if name not in stated]
    if "train" not in stated.values():  # then labels.csv, beside test.csv, is what to train on
        return {name: stated.get(name, "train") for name in names}
    for name in others:
        detail = "its name gives no split of its own, and the names of the other label files do"
        inventory.report("ignored", name, detail)
    return dict(stated)


def one_file_for_each(inventory: Inventory, splits: dict[str, str | None]) -> dict[str, str | None]:
    """Return one label file for each split, or refuse. `train.csv` beats `train_extra.csv`."""
    chosen: dict[str, str | None] = {}
    for split in (*SPLITS, None):
        names = [name for name in splits if splits[name] == split]
        plain = [name for name in names if _is_named_plainly(name)] or names
        if len(plain) > 1:
            raise ResnetkitError(
                f"{inventory.root} has more than one source of labels: {listing(plain)}. Give the "
                "path of one of them or, if they are splits, put train, val or test in each name."
            )
        chosen |= dict.fromkeys(plain, split)
    for name in splits:
        if name not in chosen:
            inventory.report("ignored", name, f"labels come from {listing(chosen)}")
    return chosen


def train_on_the_rest(inventory: Inventory) -> None:
    """Make the items that have no split training images, if any other item has one."""
    if _is_split(inventory):
        for item in inventory.items:
            item.split = item.split or "train"


def assign(inventory: Inventory, side: Sequence[SideFile]) -> None:
    """Give every item its split, or none of them any. An item that is in no split is left out."""
    lists = _read_lists(inventory, side)
    if inventory.split_lists and lists:
        _apply_lists(inventory, lists, unlisted_are_training=False)
    elif not _is_split(inventory):
        _apply_side_lists(inventory, lists)
    _take_from_folders(inventory)

    if _is_split(inventory):
        for item in inventory.items:
            if item.split is None:
                inventory.report("ignored", item.image, "not in train, val or test")
        inventory.items = [item for item in inventory.items if item.split]
    _report_lists_not_followed(inventory, lists)


def _take_from_folders(inventory: Inventory) -> None:
    if inventory.folder_splits is FolderSplits.NEVER:
        return
    if inventory.folder_splits is FolderSplits.IF_NOTHING_ELSE and _is_split(inventory):
        return
    splits = [vocabulary.split_of_folders(item.image) for item in inventory.items]
    if inventory.folder_splits is FolderSplits.IF_NOTHING_ELSE:
        if not (all(splits) and vocabulary.has_training_and_held_out(splits)):
            return
        if _label_files_name_splits(inventory):  # then the user has divided the images anew
            return
    for item, split in zip(inventory.items, splits, strict=True):
        item.split = item.split or split


def _label_files_name_splits(inventory: Inventory) -> bool:
    origins = {item.origin for item in inventory.items}
    return any(vocabulary.split_mentioned(file_name(origin)) for origin in origins if origin)


def _is_split(inventory: Inventory) -> bool:
    return any(item.split for item in inventory.items)


def _is_named_plainly(name: str) -> bool:
    return without_suffix(file_name(name)).lower() in vocabulary.USUAL_SPLIT_WORDS


def _read_lists(inventory: Inventory, side: Sequence[SideFile]) -> dict[str, Members]:
    """Return what each file that puts some of the images in a split says."""
    is_own = bool(inventory.split_lists)
    files = [SideFile(inventory.tree, name) for name in inventory.split_lists] or side
    if not files:
        return {}
    index = NameIndex(dict.fromkeys(item.image for item in inventory.items))
    lists = {}
    unknown: dict[str, str] = {}  # names that are of no item, with a list that has each
    for file in files:
        if is_own:
            inventory.text(file.name)  # one that cannot be read must not drop its split unseen
        mentions = side_files.mentions(file, index, is_known_list=is_own)
        members = _members(file, mentions) if mentions else {}
        if members is None and not _is_split(inventory):
            raise ResnetkitError(
                f"{file.path} divides the images, but not into train, val and test. Write those "
                f"words in place of its own, or move it out of {file.tree.root} to have the "
                "images divided anew."
            )
        if members:
            lists[file.name] = members
        if mentions and is_own:
            unknown |= dict.fromkeys(mentions.unknown, file.name)
    _report_unknown(inventory, unknown)
    return lists


def _report_unknown(inventory: Inventory, list_by_name: dict[str, str]) -> None:
    """Report listed names that have no labels, unless their image or label file is reported."""
    stems = {without_suffix(file_name(problem.path)) for problem in inventory.problems}
    for name, list_file in list_by_name.items():
        if stems.isdisjoint([file_name(name), without_suffix(file_name(name))]):
            inventory.report("missing", name, f"listed in {list_file}, but it has no labels")


def is_named_as_splits(name: str) -> bool:
    """Return whether a file's name says that it holds all the splits, as `partition.txt` does."""
    words = vocabulary.words(file_name(name))
    says_splits = not {"split", "splits", "partition", "partitions"}.isdisjoint(words)
    return says_splits and vocabulary.USUAL_SPLIT_WORDS.keys().isdisjoint(words)


def _members(file: SideFile, mentions: Mentions) -> Members | None:
    """Return the splits that a file gives, by a column or by its name; None if they are unclear."""
    if not mentions.targets:
        return {}
    header, is_unclear = mentions.sheet.header, False
    is_file_of_splits = len(header) == 2 and is_named_as_splits(file.name)
    for position in range(len(header)):
        if position == mentions.column:
            continue
        cells = mentions.sheet.column(position)
        worded = filter(vocabulary.is_split_folder, set(cells))
        splits = {cell: _split_of_list(cell) or "train" for cell in worded}
        if is_file_of_splits or headings.key(header[position]) in headings.SPLIT:
            splits |= headings.splits_by_value(cells, header[position])
            is_unclear |= len(set(cells)) > 1
        if splits.keys() == set(cells):
            members: Members = defaultdict(set)
            for cell, image in zip(cells, mentions.targets, strict=True):
                members[splits[cell]].add(image)
            return dict(members)
    split = _split_of_list(file_name(file.name))
    if split and not vocabulary.is_named_as_results(file_name(file.name)):
        return {split: set(mentions.targets)}
    return None if is_unclear else {}


def _split_of_list(name: str) -> str | None:
    words = vocabulary.words(name)
    mentioned = {vocabulary.USUAL_SPLIT_WORDS.get(word) for word in words} - {None}
    if TRAINVAL in words or mentioned == {"train", "val"}:
        return TRAINVAL
    return vocabulary.split_mentioned(name)


def _apply_side_lists(inventory: Inventory, lists: dict[str, Members]) -> None:
    """Follow the lists beside the data, if they make one division."""
    # Beside train.txt and val.txt, there may be train_small.txt.
    plain = {name: members for name, members in lists.items() if _is_named_plainly(name)}
    covered = set[str]().union(*plain.values())
    chosen = {}
    for name, members in lists.items():
        if name in plain or covered.isdisjoint(members):
            chosen[name] = members

    joined = _joined(chosen.values())
    listed_count = sum(len(images) for members in chosen.values() for images in members.values())
    has_several_divisions = listed_count > sum(map(len, joined.values()))
    held_out = joined["val"] | joined["test"]
    image_count = len({item.image for item in inventory.items})
    if held_out and has_several_divisions:
        raise ResnetkitError(
            f"In {inventory.root}, {listing(chosen)} divide the images in more than one way. Keep "
            "the lists of one division there, or name those train, val and test."
        )
    if not 0 < len(held_out) < image_count:
        return
    training = joined["train"] | joined[TRAINVAL]
    if not training and _has_other_test_images(inventory):
        return
    if not training and not all(map(vocabulary.is_split_list, chosen)):
        raise ResnetkitError(
            f"In {inventory.root}, {listing(chosen)} may list images to hold out. If so, name it "
            "val.txt or test.txt. If not, move it out, or take the split's name out of its own."
        )
    # A list of held-out images may stand alone, or beside one of only a few training images.
    lists_most = training and 2 * len(training | held_out) > image_count
    _apply_lists(inventory, chosen, unlisted_are_training=not lists_most)
    note = f"Splits come from {listing(chosen)}."
    unlisted_count = image_count - len(training | held_out)
    if unlisted_count and not lists_most:
        note += f" Training takes the {counted(unlisted_count, 'image')} that no list names."
    inventory.notes.note(note)


def _has_other_test_images(inventory: Inventory) -> bool:
    """Return whether a lone `test.csv` may list images of its own, numbered as these are."""
    has_split_folders = bool(vocabulary.splits_mentioned(inventory.tree.folders()))
    has_one_label_file = len({item.origin for item in inventory.items}) == 1
    return has_split_folders or (has_one_label_file and _label_files_name_splits(inventory))


def _joined(lists: Iterable[Members]) -> Members:
    joined: Members = {split: set() for split in (*SPLITS, TRAINVAL)}
    for members in lists:
        for split, images in members.items():
            joined[split] |= images
    return joined


def _apply_lists(
    inventory: Inventory, lists: dict[str, Members], unlisted_are_training: bool
) -> None:
    """Give each image its listed split. One that is listed in two is not trained on."""
    members = _joined(lists.values())
    if not members["train"]:
        members["train"] = members[TRAINVAL] - members["val"]
    split_of: dict[str, str] = {}
    for split in SPLITS:
        for image in sorted(members[split] & split_of.keys()):
            detail = f"listed in both {split_of[image]} and {split}, so it is kept in {split} alone"
            inventory.report("leak", image, detail)
        split_of |= dict.fromkeys(members[split], split)

    listed, unlisted = [], []
    for item in inventory.items:
        item.split = split_of.get(item.image, "train" if unlisted_are_training else None)
        if item.split:
            listed.append(item)
        else:
            unlisted.append(item.image)
    for image in dict.fromkeys(unlisted):
        inventory.report("ignored", image, "in no split's list")
    inventory.items = listed
    inventory.used_files.update(lists)
    # A format may have named a list as a table that it could not use.
    inventory.problems = [problem for problem in inventory.problems if problem.path not in lists]


def _report_lists_not_followed(inventory: Inventory, lists: dict[str, Members]) -> None:
    """Name each unused list that disagrees with the splits."""
    split_of = {item.image: item.split for item in inventory.items} if lists else {}
    for name, members in lists.items():
        if name in inventory.used_files:
            continue
        if not _agrees(members, split_of):
            inventory.problems = [other for other in inventory.problems if other.path != name]
            inventory.report("ignored", name, UNUSED_LIST)
        elif inventory.has_objects:  # exports of boxes often repeat their splits in such lists
            inventory.used_files.add(name)


def _agrees(members: Members, split_of: dict[str, str | None]) -> bool:
    if not any(split_of.values()):  # a tool's export may call all of its images `train`
        return members.keys() == {"train"} and len(members["train"]) == len(split_of)
    for split, images in members.items():
        allowed = ("train", "val") if split == TRAINVAL else (split,)
        if any(split_of.get(image) not in allowed for image in images):
            return False
    return True
