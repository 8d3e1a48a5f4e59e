"""Sibling folders that each have boxes: VOC2007 and VOC2012, an export for each job, or classes."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.classes import loose
from resnetkit.data.dataset import LabelKind
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.pipeline import assembly, class_files, splits
from resnetkit.data.pipeline.records import Inventory, Item, Request, spread
from resnetkit.data.tree import Tree, file_name, folder_of, normalised

NAME = "side-by-side"  # it is not for --layout, which names the format of each folder
FOLDERS_PROBED = 12  # of the siblings, so that a thousand class folders cost no more than a dozen
PARTS_JUDGED = 3  # that are read to tell exports from classes
INNER_FOLDERS_PROBED = 20  # in one sibling, in search of a file that could hold labels
MAX_NESTING = 2  # as in site/day/images
LAYOUT_FOLDERS = (*vocabulary.IMAGE_FOLDERS, *vocabulary.LABEL_FOLDERS)
BATCH_NAME = re.compile(
    r"(.*[\W_])?(batch|job|task|part|export|video|clip|seq|sequence|cam|camera|day|session|fold"
    r"|voc)[\W_]*\d+|\d{4}[-_]\d\d[-_]\d\d.*",
    re.IGNORECASE,
)


@dataclass
class _Part:
    """One folder's boxes in one format."""

    prefix: str
    format: Format
    match: FormatMatch
    inventory: Inventory | None = None  # once it has been read


class SideBySide:
    """Detects and reads the folders of one tree, each of which may be in any of `formats`."""

    def __init__(self, formats: Sequence[Format], tree: Tree, request: Request) -> None:
        self._formats = [option for option in formats if option.may_lie_side_by_side]
        self._tree, self._request = tree, replace(request, used_flags=set())
        self._parts_by_prefix: dict[str, list[_Part]] = {}

    def as_format(self) -> Format:
        title = "folders of boxes"
        return Format(NAME, title, "", self._detect, self._read, has_columns=True)

    def report_other_exports(self, inventory: Inventory) -> None:
        """Name the folders beside data that has its labels at the top, if they have their own."""
        detail = "it has boxes of its own, which are not used. To use them, give its path as DATA"
        self._report_unread(inventory, detail, lambda prefix: bool(self._parts_in(prefix)))

    def _detect(self, tree: Tree, request: Request) -> FormatMatch | None:
        prefixes = [] if tree.file else self._siblings("")
        if not request.wants_objects:
            prefixes = spread(prefixes, FOLDERS_PROBED)
        judged, errors = [], list[ResnetkitError]()
        for part in self._parts(prefixes, errors, most_inner=FOLDERS_PROBED):
            try:
                if self._inventory(part).items:
                    judged.append(part)
            except ResnetkitError as error:
                errors.append(error)
            if len(judged) == PARTS_JUDGED:
                break
        if not judged and errors and request.wants_objects:
            raise errors[0]
        if not judged:
            return None
        names = list(dict.fromkeys(part.prefix.rstrip("/") for part in judged))
        description = f"in the folders {listing(names)}"
        if len(prefixes) > len(names):
            description = f"in folders such as {listing(names)}"
        if request.wants_objects or self._are_exports(judged):
            return FormatMatch(tree, names, True, Confidence.LABEL_FILES, description, True)
        return FormatMatch(tree, names, True, Confidence.HINT, description)

    def _read(self, match: FormatMatch, request: Request) -> Inventory:
        errors: list[ResnetkitError] = []
        parts = list(self._parts(self._siblings(""), errors))
        if errors:
            raise errors[0]
        whole = _merged(self._tree, [(part.prefix, self._inventory(part)) for part in parts])
        request.used_flags.update(self._request.used_flags)
        whole.format_name = parts[0].format.name
        detail = "it has images, and no boxes in a format that is read"
        self._report_unread(whole, detail, self._tree.has_images)
        return whole

    def _siblings(self, prefix: str) -> list[str]:
        """Return the folders under `prefix` and in its splits, but for a layout's own folders."""
        names = self._tree.folders(prefix)
        split_names = set(filter(vocabulary.is_split_folder, vocabulary.layout_parts(names)))
        prefixes = [f"{prefix}{name}/" for name in names if name not in split_names]
        for name in sorted(split_names):
            place = f"{prefix}{name}/"
            prefixes += [f"{place}{inner}/" for inner in self._tree.folders(place)]
        if len(names) == len(prefixes) == 1 and not prefix:
            return []  # a lone folder is a wrapper, and the data is read from inside it
        return [inner for inner in prefixes if file_name(inner).lower() not in LAYOUT_FOLDERS]

    def _parts(
        self,
        prefixes: Sequence[str],
        errors: list[ResnetkitError],
        most_inner: int | None = None,
        nesting: int = 1,
    ) -> Iterator[_Part]:
        """Yield the parts in these folders or, where a folder is none, in the folders inside it."""
        for prefix in prefixes:
            folder = self._tree.inside(prefix)
            nearest = itertools.islice(folder.levels(4), INNER_FOLDERS_PROBED)
            if all(len(folder.files(inner)) == len(folder.images_in(inner)) for inner in nearest):
                continue
            try:
                parts = self._parts_in(prefix)
            except ResnetkitError as error:
                errors.append(error)
                continue
            yield from parts
            if not parts and prefix.count("/") <= 2 * MAX_NESTING:
                inner_prefixes = self._siblings(prefix)
                deeper = nesting + 1 if len(inner_prefixes) > 1 else nesting
                if deeper <= MAX_NESTING:
                    yield from self._parts(inner_prefixes[:most_inner], errors, most_inner, deeper)

    def _parts_in(self, prefix: str) -> list[_Part]:
        if prefix not in self._parts_by_prefix:
            folder, parts = self._tree.inside(prefix), []
            request = replace(self._request, wanted=LabelKind.BOXES)
            for option in self._formats:
                match = option.detect(folder, request)
                if match and match.has_objects and match.tree.root == folder.root:
                    parts.append(_Part(prefix, option, match))
            self._parts_by_prefix[prefix] = parts
        return self._parts_by_prefix[prefix]

    def _inventory(self, part: _Part) -> Inventory:
        if part.inventory is None:
            inventory = part.format.read(part.match, self._request)
            assert isinstance(inventory, Inventory)
            origins = {item.origin for item in inventory.items}
            if inventory.class_names is None and not class_files.nearest_list(inventory, origins):
                # One list of classes above the folders serves those that have none.
                above = Inventory(self._tree, inventory.layout)
                inventory.class_names = class_files.nearest_list(above, [part.prefix])
            assembly.resolve(inventory, self._request)
            part.inventory = inventory
        return part.inventory

    def _are_exports(self, parts: list[_Part]) -> bool:
        """Return whether the folders are batches of one set of boxes, and not classes."""
        inventories = [self._inventory(part) for part in parts]
        folders = [(file_name(part.prefix), self._inventory(part).items) for part in parts]
        verdict = are_batches(folders)
        if verdict is not None:
            return verdict
        # Where no file names the classes, the folders may be all that does.
        return all(
            has_images_outside_class_folders(inventory) and not inventory.unnamed_classes
            for inventory in inventories
        )

    def _report_unread(
        self, inventory: Inventory, detail: str, matters: Callable[[str], bool]
    ) -> None:
        """Name each sibling that `matters`, and that gave no image and no label file."""
        names = itertools.chain(inventory.used_files, (item.image for item in inventory.items))
        used = set(map(folder_of, names))
        for prefix in self._siblings(""):
            with contextlib.suppress(ResnetkitError):
                if not any(folder.startswith(prefix) for folder in used) and matters(prefix):
                    inventory.report("ignored", prefix.rstrip("/"), detail)


def has_images_outside_class_folders(inventory: Inventory) -> bool:
    prefixes = {folder_of(item.image) for item in inventory.items if not item.is_missing}
    return any(map(vocabulary.is_outside_class_folders, prefixes))


def are_batches(folders: Sequence[tuple[str, Sequence[Item]]]) -> bool | None:
    """Return whether named folders with boxes are batches and not classes; None if unclear."""
    names = [name for name, _ in folders]
    labels = [_loose_labels(items) for _, items in folders]
    if any(loose(name) in used for name, used in zip(names, labels, strict=True)):
        return False
    if all(map(BATCH_NAME.fullmatch, names)):
        return True
    if len(folders) > 1:
        if all(len(used) == 1 for used in labels) and len(set.union(*labels)) == len(folders):
            return False  # each folder has one class, which no other has
        if len(set.intersection(*labels)) > 1:
            return True
    return None


def _loose_labels(items: Sequence[Item]) -> set[str]:
    labels = {shape.label for item in items for shape in item.shapes}
    return {loose(str(label)) for label in labels}


def _merged(tree: Tree, parts: list[tuple[str, Inventory]]) -> Inventory:
    """Join resolved inventories. Each keeps its splits, and classes are matched by name."""
    _refuse_unless_alike(tree, parts)
    whole = Inventory(tree, parts[0][1].layout, has_objects=True)
    whole.are_images_found = whole.is_resolved = True
    splits_by_prefix = _splits_by_prefix([prefix for prefix, _ in parts])
    unsplit = []
    for prefix, part in parts:
        own_splits = {item.split for item in part.items} - {None}
        # Some tools call all of any export `train`, so a lone split gives way to the folder's.
        folder_split = splits_by_prefix[prefix] if len(own_splits) < 2 else None
        if not (folder_split or own_splits):
            unsplit.append(prefix.rstrip("/"))
        for item in part.items:
            item.image, item.origin = normalised(prefix + item.image), prefix + item.origin
            item.split = folder_split or item.split
            item.id = None  # each export numbers its own images
        whole.items += part.items
        whole.listed_images.update(normalised(prefix + name) for name in part.listed_images)
        whole.used_files.update(prefix + name for name in part.used_files)
        whole.predicted_files.update(prefix + name for name in part.predicted_files)
        for problem in part.all_problems():
            whole.report(problem.kind, posixpath.normpath(prefix + problem.path), problem.detail)
        for note in part.notes.notes:
            whole.notes.note(note)

    splits.train_on_the_rest(whole)
    if unsplit and any(item.split for item in whole.items):
        whole.notes.note(
            f"Used for training, as they have no splits and other folders do: {listing(unsplit)}."
        )
    for _, part in parts:
        whole.category_ids |= part.category_ids
    agree = all(part.category_ids.items() <= whole.category_ids.items() for _, part in parts)
    if not agree or len(set(whole.category_ids.values())) < len(whole.category_ids):
        whole.category_ids = {}
    return whole


def _splits_by_prefix(prefixes: list[str]) -> dict[str, str | None]:
    """A name such as `cars_train` counts only beside another split's: `train_station` is none."""
    mentioned = {prefix: vocabulary.split_of_folders(prefix) for prefix in prefixes}
    if not vocabulary.has_training_and_held_out(mentioned.values()):
        for prefix in prefixes:
            if not any(map(vocabulary.is_split_folder, prefix.split("/"))):
                mentioned[prefix] = None
    return mentioned


def _refuse_unless_alike(tree: Tree, parts: list[tuple[str, Inventory]]) -> None:
    layouts = dict.fromkeys(part.layout for _, part in parts)
    with_boxes = [part for _, part in parts if any(item.shapes for item in part.items)]
    if len(layouts) > 1:
        cause = f"they are in different formats ({', '.join(layouts)}), and may be copies"
    elif len({part.unnamed_classes is None for part in with_boxes}) > 1:
        cause = "only some of them name their classes"
    elif any(part.source for _, part in parts):
        cause = "some images are inside their label files"
    else:
        return
    names = listing(dict.fromkeys(prefix.rstrip("/") for prefix, _ in parts))
    raise ResnetkitError(
        f"The folders of boxes in {tree.root} cannot be merged: {cause}. "
        f"Give one of these folders: {names}."
    )
