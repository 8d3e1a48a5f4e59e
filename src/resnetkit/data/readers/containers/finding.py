"""Finding the files of a data set that is published as shards, and telling which split each belongs to."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.readers.tables.headings import LIKELY_SPLIT, SPLIT

SPLIT_WORDS = {
    **SPLIT_NAMES,
    "dev": "val",
    "eval": "test",
    "evaluation": "test",
}  # as the Hugging Face hub has them
MAX_DEPTH = 3
# A repository may have a few pictures for its README. With more, the folder's images are the data.
MAX_LOOSE_IMAGES = 20


def find_shards(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str], bool]:
    """The folder, the names of its files with those suffixes, and whether it has loose images too."""
    if not path.is_dir():
        return path.parent, [path.name] if path.name.lower().endswith(suffixes) else [], False
    found: list[str] = []
    level, images = [""], 0
    for _ in range(MAX_DEPTH + 1):
        prefixes, level = level, []
        for prefix in prefixes:
            folders, files = entries(path / prefix)
            if (images := images + sum(map(is_image, files))) > MAX_LOOSE_IMAGES:
                return path, [], True
            found += [prefix + name for name in files if name.lower().endswith(suffixes)]
            level += [f"{prefix}{name}/" for name in folders]
    return path, sorted(found), images > 0


def split_of(name: str) -> str | None:
    """The split that a file's name speaks of, or else the nearest of its folders."""
    for part in reversed(name.lower().split("/")):
        column, equals, _ = part.partition("=")
        if equals and column not in SPLIT | LIKELY_SPLIT:  # in label=train/, the word is a class
            continue
        if (
            len(
                meant := {
                    SPLIT_WORDS[word] for word in re.findall("[a-z]+", part) if word in SPLIT_WORDS
                }
            )
            == 1
        ):
            return meant.pop()
    return None


def assign_splits(
    root: Path, names: list[str], problems: list[Problem], declared: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The split of each file to read. `declared` has the names that a data set's card gives to its files' splits."""
    splits = {name: split_of(declared.get(name, "") if declared else name) for name in names}
    if any(splits.values()):
        problems += [
            Problem("ignored", name, "not of the split train, val or test")
            for name in names
            if not splits[name]
        ]
        used = {name: split for name, split in splits.items() if split}
    else:
        used = dict.fromkeys(names, UNSPLIT)
    if not declared:
        _refuse_several_versions(root, used)
    return used


def with_stated_splits(
    by_file: list[str], stated: list[str | None], where: str, problems: list[Problem]
) -> list[str]:
    """Each image's split, where images state their own. `where` is the file or folder to name in a problem."""
    # The hub calls everything `train` unless told otherwise, so the images' own splits say more than one such name.
    if len(set(by_file)) == 1 and all(stated):
        return [split or UNSPLIT for split in stated]
    if stated != by_file:
        problems.append(
            Problem("ignored", where, "the images' own 'split' does not decide the splits")
        )
    return by_file


def _refuse_several_versions(root: Path, splits: dict[str, str]) -> None:
    """A repository often has the same images in several configurations, each in a folder of its own."""
    folders: dict[str, set[str]] = {}
    for name, split in splits.items():
        parts = [
            part
            for part in PurePosixPath(name).parent.parts
            if not part.isdigit() and "=" not in part
        ]
        folders.setdefault(split, set()).add("/".join(parts) or ".")
    for found in folders.values():
        if len(found) > 1:
            raise ResnetkitError(
                f"{root} has shards in several folders, {listing(sorted(found))}, which may be versions of the same "
                "data. Give one of them as DATA, or move the shards into one folder."
            )


def missing_shards(names: list[str]) -> list[Problem]:
    """Names such as `train-00001-of-00003` say how many shards there should be."""
    series: dict[tuple[str, int], int] = {}
    for name in names:
        if match := re.search(r"\d+-of-(\d{1,9})", name):
            key = name[: match.start()], int(match[1])
            series[key] = series.get(key, 0) + 1
    return [
        Problem("missing", f"{prefix}*", f"the folder has only {count:,} of these {total:,} shards")
        for (prefix, total), count in series.items()
        if count < total
    ]
