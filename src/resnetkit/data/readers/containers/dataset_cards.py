"""What the Hugging Face hub says of a data set: in a Parquet file's metadata, and in the YAML atop its README."""

import fnmatch
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.text import read_text

MAX_DEPTH = 6
LIST_KEYS = (
    "feature",
    "sequence",
    "list",
    "large_list",
    "struct",
    "dtype",
    "class_label",
)  # that wrap a column's type
FOLDERS_ABOVE = 2  # in which the README may be, when DATA is `data/` or a file in it

ClassNames = dict[str, list[str]]  # by column; a field of a struct is "objects.category"


@dataclass(frozen=True)
class DatasetCard:
    class_names: ClassNames = field(default_factory=dict)
    splits: dict[str, str] = field(
        default_factory=dict
    )  # by file, for the files of the default configuration


def class_names_in_metadata(path: Path, metadata: dict[bytes, bytes] | None) -> ClassNames:
    try:
        described = json.loads((metadata or {}).get(b"huggingface", b"{}"))
        return _class_names(described.get("info", described).get("features"), "", 0)
    except (ValueError, AttributeError, TypeError, KeyError, RecursionError) as error:
        raise ResnetkitError(
            f"The description of the columns in {path} is damaged. Download it again."
        ) from error


def read(root: Path, files: list[str]) -> DatasetCard:
    """The card of the repository that holds `files`, which are relative to `root`."""
    root = root.absolute()
    readme = next(
        (
            path
            for top in [root, *root.parents][: FOLDERS_ABOVE + 1]
            if (path := top / "README.md").is_file()
        ),
        None,
    )
    parts = ("\n" + read_text(readme).lstrip()).split("\n---", 2) if readme else []
    if readme is None or len(parts) < 3 or parts[0]:
        return DatasetCard()
    try:
        # Every scalar stays text, so that a class named `no` or `007` keeps its name.
        card = yaml.load(parts[1], _WithoutAliases)
        paths = {name: (root / name).relative_to(readme.parent).as_posix() for name in files}
        by_config = {
            one.get("config_name"): _splits(one, paths) for one in _as_list(card.get("configs"))
        }
        matching = [name for name, splits in by_config.items() if splits]
        defaults = [
            one.get("config_name")
            for one in _as_list(card.get("configs"))
            if one.get("default") == "true"
        ]
        config = next((name for name in [*defaults, "default"] if name in matching), None)
        config = matching[0] if len(matching) == 1 else config
        described = _as_list(card.get("dataset_info"))
        described = [
            one for one in described if len(described) == 1 or one.get("config_name") == config
        ]
        names = _class_names(described[0].get("features"), "", 0) if described else {}
        return DatasetCard(names, by_config.get(config, {}) if config else {})
    except (
        yaml.YAMLError,
        ValueError,
        AttributeError,
        TypeError,
        KeyError,
        RecursionError,
    ) as error:
        if "dataset_info" not in parts[1] and "data_files" not in parts[1]:
            return DatasetCard()  # some other README
        raise ResnetkitError(
            f"The YAML at the top of {readme} cannot be read. Correct it, or move the file."
        ) from error


class _WithoutAliases(yaml.BaseLoader):  # type: ignore[misc]
    """The hub writes none, and a few nested aliases can stand for billions of items."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self.get_event()
            return yaml.ScalarNode("tag:yaml.org,2002:str", "")
        return super().compose_node(parent, index)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _splits(config: dict[str, Any], paths: dict[str, str]) -> dict[str, str]:
    return {
        name: entry["split"]
        for entry in _as_list(config.get("data_files"))
        if isinstance(entry, dict)
        for pattern in _as_list(entry["path"])
        for name, path in paths.items()
        if fnmatch.fnmatchcase(path, pattern.removeprefix("./").replace("**/", "*"))
    }


def _class_names(feature: Any, column: str, depth: int) -> ClassNames:
    """Reads both spellings: JSON's maps of features with `_type`, and YAML's lists of features with `name`."""
    if depth > MAX_DEPTH or not isinstance(feature, dict | list):
        return {}
    if isinstance(feature, list):
        inner = [
            (one.get("name") if isinstance(one.get("name"), str) else "", one) for one in feature
        ]
    elif isinstance(names := feature.get("names"), list):
        return {column: [str(name) for name in names]}
    elif isinstance(names, dict) and all(key.isdigit() for key in names):
        return {column: [str(names[str(number)]) for number in range(len(names))]}
    else:
        inner = [
            ("" if key in LIST_KEYS and column else key, value) for key, value in feature.items()
        ]
    found: ClassNames = {}
    for name, value in inner:
        found |= _class_names(value, ".".join(filter(None, [column, name])), depth + 1)
    return found
