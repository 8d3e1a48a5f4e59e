"""The names of the classes in class masks: from a list beside them, or else their own values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.classes import tidy
from resnetkit.data.formats import mask_pngs
from resnetkit.data.formats.mask_values import (
    COLOUR,
    VOC_VOID,
    WHITE,
    MaskValues,
    colour_value,
    value_text,
)
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import class_files
from resnetkit.data.regions import BACKGROUND, BACKGROUND_NAME
from resnetkit.data.tree import Tree, file_name, is_image

PLAIN_LISTS = (*mask_pngs.CLASS_LISTS, *class_files.LIST_ENDINGS, "labels.txt")
RGB = r"(?P<red>\d{1,3})[\s,;]+(?P<green>\d{1,3})[\s,;]+(?P<blue>\d{1,3})"
NAME = r'"?(?P<name>[^\d\s,;"][^,;"]*?)"?'
COLOUR_LINES = (re.compile(rf"{NAME}[\s,;]+{RGB}"), re.compile(rf"{RGB}[\s,;]+{NAME}"))
IGNORED_NAME = re.compile(r"_*(void|ignored?)_*", re.IGNORECASE)
UNLABELLED_NAME = re.compile(r"unlabell?ed", re.IGNORECASE)  # for the value 0, a background
MOST_FOREGROUND = 0.75  # of the pixels. A brighter level that has more may be the background.


@dataclass(frozen=True)
class NameList:
    """What a file says of the classes."""

    file: str = ""
    by_value: dict[int, str] = field(default_factory=dict)  # if it gives their numbers or colours
    in_order: Sequence[str] = ()  # if its lines count as numbers
    copies: Sequence[str] = ()  # every file that was read for it, as each split may have one
    is_unclear: bool = False  # whether it is named as a list of classes, but has another form


def list_near(tree: Tree, masks: Sequence[str]) -> NameList:
    """Return the list of classes in the masks' folders, or in those above them, if there is one."""
    folders = {PurePosixPath(mask).parent for mask in masks}
    folders = folders.union(*(folder.parents for folder in folders))
    lists = []
    for folder in sorted(folders):
        prefix = f"{folder}/" if folder.name else ""
        for name in tree.files(prefix, ".txt", ".csv", ".tsv", ".json", ".names"):
            lists.append(read_list(tree, prefix + name))
    unclear = [names for names in lists if names.is_unclear]
    lists = [names for names in lists if names.by_value or names.in_order]
    if not lists:
        return unclear[0] if unclear else NameList()
    first = max(lists, key=lambda names: len(names.by_value))  # values say more than an order
    for other in lists:
        is_same_kind = bool(other.by_value) == bool(first.by_value)
        if is_same_kind and (other.by_value, other.in_order) != (first.by_value, first.in_order):
            raise ResnetkitError(
                f"In {tree.root}, the lists of classes in {listing([first.file, other.file])} "
                "differ. Keep the right one."
            )
    return replace(first, copies=[names.file for names in lists])


def read_list(tree: Tree, file: str) -> NameList:
    """Return what a file says of the classes, which is nothing unless it is a list of them."""
    name, path = file_name(file), tree.root / file
    is_plain_list = name.lower().endswith(PLAIN_LISTS)
    is_list = is_plain_list or class_files.MAP_NAME.fullmatch(name)
    if not (is_list and tree.has_file(file)) or path.stat().st_size > class_files.MAX_BYTES:
        return NameList()
    lines = [line for line in documents.read_lines(path) if not line.startswith("#")]

    from_cvat = mask_pngs.parse_class_list(lines)
    if from_cvat.is_from_cvat:
        by_colour, in_order = {}, []
        for key, label in from_cvat.names.items():
            if isinstance(key, str):
                by_colour[colour_value(*map(int, key.split(",")))] = label
            else:
                in_order.append(label)
        return NameList(file, by_colour, in_order)
    by_value = _named_colours(lines) or class_files.read_map(path, set(), may_repeat=True)
    lists_images = any(is_image(re.split(r"[\s,;]", line)[0]) for line in lines)
    if by_value or lists_images:
        return NameList(file, by_value)
    if not is_plain_list:
        return NameList(file, is_unclear=name.lower().endswith("classes.csv"))
    return NameList(file, in_order=lines)


def _named_colours(lines: list[str]) -> dict[int, str]:
    """Read lines such as `road,128,64,128` or `128 64 128 road`. The first may be a header."""
    for pattern in COLOUR_LINES:
        matches = [pattern.fullmatch(line) for line in lines]
        if len(lines) > 1 and all(matches[1:]):
            names = {}
            for match in filter(None, matches):
                names[colour_value(*map(int, match.group("red", "green", "blue")))] = match["name"]
            return names
    return {}


def class_of_each(values: MaskValues, names: NameList, where: object) -> dict[int, str | None]:
    """Return the class of each distinct value, or None if its pixels are ignored.

    `where` is the data's folder, for messages.
    """
    listed = _names_by_value(values, names, where)
    classes: dict[int, str | None] = {}
    for value in values.distinct:
        name = listed.get(value)
        if name is not None:
            is_unlabelled = value and UNLABELLED_NAME.fullmatch(name)
            is_ignored = IGNORED_NAME.fullmatch(name) or is_unlabelled
            classes[value] = None if is_ignored and len(listed) > 2 else tidy(name)
        elif value == VOC_VOID or (value == WHITE and (values.are_numbers or listed)):
            classes[value] = None
        elif listed:
            raise ResnetkitError(
                f"The masks in {where} have the value {value_text(value)}, which {names.file} "
                "does not name. Give each value a line there, such as '1,crack' or "
                "'crack,255,0,0'. A value that is named 'void' is ignored."
            )
        else:
            classes[value] = value_text(value)
    return classes


def _names_by_value(values: MaskValues, names: NameList, where: object) -> dict[int, str]:
    """Return the list's names, by the values that the masks really have."""
    distinct, listed = values.distinct, names.by_value
    unlisted = set(distinct) - {*listed, VOC_VOID}
    if listed and (not unlisted or (unlisted == {WHITE} and len(distinct) > len(listed))):
        return listed
    in_order = list(names.in_order)
    if sorted(listed) == list(range(len(listed))):
        in_order = in_order or [listed[number] for number in range(len(listed))]
    if not in_order:
        has_only_foreground = listed and 0 not in listed and BACKGROUND not in listed.values()
        return {0: BACKGROUND} | listed if has_only_foreground else listed

    # A list may leave out the background, which is then most of the pixels.
    areas = values.all.areas
    may_lack_background = not any(map(BACKGROUND_NAME.fullmatch, in_order))
    may_lack_background &= len(in_order) == 1 or 2 * areas[0] > areas.total()
    if not values.are_numbers and max(distinct) < COLOUR:  # grey levels are named from the darkest
        if may_lack_background and len(distinct) == len(in_order) + 1:
            in_order.insert(0, BACKGROUND)
        if len(distinct) == len(in_order):
            is_on_white = areas[max(distinct)] > MOST_FOREGROUND * areas.total()
            if is_on_white and BACKGROUND_NAME.fullmatch(in_order[0]):
                raise ResnetkitError(
                    f"By the order of {names.file}, {min(distinct)} is the background of the masks "
                    f"in {where}, but they are nearly all {max(distinct)}. Put each value before "
                    f"its name there, as in '{max(distinct)},{in_order[0]}'."
                )
            return dict(zip(distinct, in_order, strict=True))
    if may_lack_background and len(in_order) in distinct:
        in_order.insert(0, BACKGROUND)
    return dict(enumerate(in_order))
