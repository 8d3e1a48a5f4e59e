"""What the Hugging Face hub says of a data set: in a Parquet file, and atop its README."""

import fnmatch
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.parsing import documents

MAX_DEPTH = 6
# Keys that only wrap a column's type.
WRAPPING_KEYS = ("feature", "sequence", "list", "large_list", "struct", "dtype", "class_label")
FOLDERS_ABOVE = 2  # in which the README may be, when DATA is `data/` or a file in it
MALFORMED = (ValueError, AttributeError, TypeError, KeyError, RecursionError)

ClassNames = dict[str, list[str]]  # by column; a field of a struct is "objects.category"


@dataclass(frozen=True)
class HubCard:
    class_names: ClassNames = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)  # by file, in the default configuration


def class_names_in_metadata(path: Path, metadata: dict[bytes, bytes] | None) -> ClassNames:
    try:
        described = json.loads((metadata or {}).get(b"huggingface", b"{}"))
        return _class_names(described.get("info", described).get("features"), "", 0)
    except MALFORMED as error:
        message = f"The description of the columns in {path} is damaged. Download it again."
        raise ResnetkitError(message) from error


def read(root: Path, files: Sequence[str]) -> HubCard:
    """Return the card of the repository that holds `files`, which are relative to `root`."""
    root = root.absolute()
    readmes = [folder / "README.md" for folder in (root, *root.parents[:FOLDERS_ABOVE])]
    readme = next(filter(Path.is_file, readmes), None)
    front_matter = readme and re.match(r"(?s)\s*---(.*?)\n---", documents.read_text(readme))
    if not readme or not front_matter:
        return HubCard()
    paths = {name: (root / name).relative_to(readme.parent).as_posix() for name in files}
    try:
        return _card(yaml.load(front_matter[1], _TextWithoutAliases), paths)
    except (yaml.YAMLError, *MALFORMED) as error:
        if "dataset_info" not in front_matter[1] and "data_files" not in front_matter[1]:
            return HubCard()  # some other README
        message = f"The YAML at the top of {readme} cannot be read. Correct it, or move the file."
        raise ResnetkitError(message) from error


class _TextWithoutAliases(yaml.BaseLoader):  # type: ignore[misc]
    """Keeps every scalar as text, so that a class may be `no` or `007`, and drops aliases.

    The hub writes none, and a few nested ones can stand for billions of items.
    """

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self.get_event()
            return yaml.ScalarNode("tag:yaml.org,2002:str", "")
        return super().compose_node(parent, index)


def _card(content: Any, paths: dict[str, str]) -> HubCard:
    configs = _as_list(content.get("configs"))
    by_name = {config.get("config_name"): _splits(config, paths) for config in configs}
    present = [name for name in by_name if by_name[name]]
    defaults = [config.get("config_name") for config in configs if config.get("default") == "true"]
    preferred = present if len(present) == 1 else [*defaults, "default"]
    chosen = next((name for name in preferred if name in present), None)

    infos = _as_list(content.get("dataset_info"))
    if len(infos) > 1:
        infos = [info for info in infos if info.get("config_name") == chosen]
    names = _class_names(infos[0].get("features"), "", 0) if infos else {}
    return HubCard(names, by_name[chosen] if chosen else {})


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _splits(config: dict[str, Any], paths: dict[str, str]) -> dict[str, str]:
    """Return the split that one configuration gives to each of the files that it covers."""
    by_file: dict[str, str] = {}
    for entry in _as_list(config.get("data_files")):
        if not isinstance(entry, dict):  # a bare pattern, which names no split
            continue
        for pattern in _as_list(entry["path"]):
            glob = pattern.removeprefix("./").replace("**/", "*")
            covered = [name for name, path in paths.items() if fnmatch.fnmatchcase(path, glob)]
            by_file |= dict.fromkeys(covered, str(entry["split"]))
    return by_file


def _class_names(feature: Any, column: str, depth: int) -> ClassNames:
    """Read both spellings: JSON's maps of features, and YAML's lists of features with `name`."""
    if depth > MAX_DEPTH or not isinstance(feature, dict | list):
        return {}
    children = []
    if isinstance(feature, list):
        for child in feature:
            children.append((child["name"] if isinstance(child.get("name"), str) else "", child))
    else:
        names = feature.get("names")
        if isinstance(names, list):
            return {column: [str(name) for name in names]}
        if isinstance(names, dict) and all(key.isdigit() for key in names):
            return {column: [str(names[str(number)]) for number in range(len(names))]}
        for key, child in feature.items():
            children.append(("" if key in WRAPPING_KEYS and column else key, child))
    by_column: ClassNames = {}
    for name, child in children:
        by_column |= _class_names(child, ".".join(filter(None, [column, name])), depth + 1)
    return by_column
