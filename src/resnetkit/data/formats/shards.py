"""What Parquet and WebDataset share: finding the shards, their splits, and their images' names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.parsing import headings
from resnetkit.data.pipeline.records import Inventory, Item
from resnetkit.data.tree import Tree

MAX_DEPTH = 3
MOST_LOOSE_IMAGES = 20  # a README may have a few. With more, the folder's images are the data.
NUMBERED_SHARD = re.compile(r"\d+-of-(\d{1,9})")


def find(tree: Tree, suffixes: tuple[str, ...]) -> tuple[list[str], bool]:
    """Return the files with these suffixes, and whether loose images lie beside them."""
    if tree.file:
        return [tree.file] if tree.file.lower().endswith(suffixes) else [], False
    names, image_count = [], 0
    for prefix in tree.levels(MAX_DEPTH):
        image_count += len(tree.images_in(prefix))
        if image_count > MOST_LOOSE_IMAGES:
            return [], True
        names += [prefix + name for name in tree.files(prefix, *suffixes)]
    return sorted(names), image_count > 0


def split_of(name: str) -> str | None:
    """Return a shard's split. In a partition such as `label=train`, the word is a class."""
    parts = []
    for part in name.split("/"):
        column, equals, _ = part.partition("=")
        if not equals or headings.first([column], headings.SPLIT, headings.LIKELY_SPLIT):
            parts.append(part)
    return vocabulary.split_of_file("/".join(parts))


def most_telling(names: Iterable[str]) -> str:
    """Return a training shard if there is one, since a test split may have no labels."""
    return min(names, key=lambda name: split_of(name) != "train")


def splits_of_files(
    inventory: Inventory, names: Sequence[str], declared: Mapping[str, str] | None = None
) -> dict[str, str | None]:
    """Return the shards to read, with their splits. `declared` has those that a hub card gives."""
    inventory.used_files.update(names)
    if not inventory.tree.file:
        _report_missing_shards(inventory, names)
    by_name = {name: split_of(declared.get(name, "") if declared else name) for name in names}
    if any(by_name.values()):
        for name in names:
            if by_name[name] is None:
                inventory.report("ignored", name, "not of the split train, val or test")
                del by_name[name]
    if not declared:
        _refuse_several_versions(inventory.root, by_name)
    return by_name


def use_stated_splits(inventory: Inventory, stated: Sequence[object]) -> None:
    """Follow the split that each item states, unless the shards' names divide them already."""
    by_record = [vocabulary.split_named(str(value)) for value in stated]
    by_file = [item.split for item in inventory.items]
    # The hub calls everything `train` unless told otherwise, so one such name says little.
    if len(set(by_file)) == 1 and all(by_record):
        for item, split in zip(inventory.items, by_record, strict=True):
            item.split = split
    elif by_record != by_file:
        detail = "the images' own 'split' does not decide the splits"
        inventory.report("ignored", inventory.location.name, detail)


def make_names_unique(items: list[Item]) -> None:
    """Files from different folders often share a name, once a container has dropped the folders."""
    if len({item.image for item in items}) == len(items):
        return
    if len({item.split for item in items}) > 1:
        for item in items:
            item.image = f"{item.split}/{item.image}"
    uses = Counter(item.image for item in items)
    for row, item in enumerate(items):
        if uses[item.image] > 1:
            item.image = f"{item.image}#{row}"


def _refuse_several_versions(root: Path, splits_by_name: dict[str, str | None]) -> None:
    """A repository often has the same images in several configurations, a folder for each."""
    folders_by_split = defaultdict(set)
    for name, split in splits_by_name.items():
        parts = [part for part in name.split("/")[:-1] if not part.isdigit() and "=" not in part]
        folders_by_split[split].add("/".join(parts) or ".")
    for names in folders_by_split.values():
        if len(names) > 1:
            raise ResnetkitError(
                f"{root} has shards in several folders, {listing(sorted(names))}, which may be "
                "versions of the same data. Give one of them as DATA, or move the shards into one "
                "folder."
            )


def _report_missing_shards(inventory: Inventory, names: Sequence[str]) -> None:
    """Names such as `train-00001-of-00003` say how many shards there should be."""
    counts: Counter[tuple[str, int]] = Counter()
    for match in filter(None, map(NUMBERED_SHARD.search, names)):
        counts[match.string[: match.start()], int(match[1])] += 1
    for (start, total), count in counts.items():
        if count < total:
            detail = f"the folder has only {count:,} of these {total:,} shards"
            inventory.report("missing", f"{start}*", detail)
