"""The files that describe a YOLO data set: Ultralytics' data.yaml, and Darknet's obj.data."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.readers.boxes import documents, paths
from resnetkit.data.readers.directories import is_image, walk
from resnetkit.data.readers.text import read_text

SUFFIXES = (".yaml", ".yml", ".data")
MAX_BYTES = 10**7  # 50,000 class names take about 1 MB
NOTHING = ("", "null", "none", "~")


@dataclass(frozen=True)
class Config:
    path: Path
    names: dict[int, str] | None
    places: list[
        tuple[str, str]
    ]  # a split, and a folder of its images or a text file that lists them
    base: str = ""  # the folder that the places are relative to
    keypoints: tuple[int, int] | None = (
        None  # how many each object has, and how many numbers each of them takes
    )


def read(path: Path, reporter: Reporter) -> Config | None:
    """None for a file of another kind."""
    if path.suffix.lower() == ".data":
        return (
            _darknet(path, reporter)
            if re.search(rb"(?im)^\s*(names|train)\s*=", documents.head(path))
            else None
        )
    if paths.is_file(path) and path.stat().st_size > MAX_BYTES:
        raise ResnetkitError(
            f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a YAML file."
        )
    text = read_text(path, reporter)
    try:
        content = yaml.load(
            text, yaml.BaseLoader
        )  # all text, so that a class named `no` or `007` keeps its name
    except (yaml.YAMLError, RecursionError) as error:
        if "names" not in text.lower():
            return None
        cause = (
            "it is nested too deeply"
            if isinstance(error, RecursionError)
            else " ".join(str(error).split())
        )
        raise ResnetkitError(f"{path} is damaged YAML ({cause}). Correct it.") from None
    given = (
        {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    )
    if not ("names" in given or "kpt_shape" in given or {"nc", "train"} <= given.keys()):
        return None
    places = [
        (SPLIT_NAMES[key], one)
        for key in given
        if key in SPLIT_NAMES
        for one in _texts(path, key, given[key])
    ]
    base = _texts(path, "path", given.get("path", ""))
    names = _names(given["names"], path) if "names" in given else None
    return Config(path, names, places, "".join(base[:1]), _keypoints(given.get("kpt_shape"), path))


def images(root: Path, base: str, place: str, reporter: Reporter) -> list[str] | None:
    """The images of a folder or a list, relative to `root`; or None if there is no such place."""
    if (target := _existing([root / paths.posix(base), root], place)) is None:
        return None
    if target.is_dir():
        files = [target / name for name in walk(target) if is_image(name)]
    else:
        lines = documents.lines(target, reporter)
        files = [
            _existing([target.parent, root], line) or root / paths.posix(line) for line in lines
        ]
    return [Path(os.path.relpath(file, root)).as_posix() for file in files]


def _darknet(path: Path, reporter: Reporter) -> Config:
    pairs = (line.partition("#")[0].partition("=") for line in documents.lines(path, reporter))
    given = {key.strip().lower(): value.strip() for key, _, value in pairs}
    names_file = _existing([path.parent], given["names"]) if given.get("names") else None
    names = dict(enumerate(documents.lines(names_file, reporter))) if names_file else None
    return Config(
        path,
        names,
        [(SPLIT_NAMES[key], given[key]) for key in given if key in SPLIT_NAMES and given[key]],
    )


def _texts(path: Path, key: str, value: Any) -> list[str]:
    """A path or a list of paths. Nothing deeper is looked at, since a few YAML aliases can stand for billions."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(one, str) for one in values):
        raise ResnetkitError(
            f"In {path}, '{key}' must be a path or a list of paths, with nothing nested in it."
        )
    return [one for one in dict.fromkeys(values) if one.lower() not in NOTHING]


def _names(given: Any, path: Path) -> dict[int, str]:
    pairs = list(
        given.items()
        if isinstance(given, dict)
        else enumerate(given)
        if isinstance(given, list)
        else ()
    )
    if not pairs or not all(
        re.fullmatch(r"\d{1,9}", str(key)) and isinstance(name, str) for key, name in pairs
    ):
        raise ResnetkitError(
            f"In {path}, 'names' must be a list of class names, or map each number to one."
        )
    return {int(key): name for key, name in pairs}


def _keypoints(given: Any, path: Path) -> tuple[int, int] | None:
    if given is None:
        return None
    if not (isinstance(given, list) and len(given) == 2 and isinstance(given[0], str)):
        given = ["", ""]
    if not re.fullmatch(r"\d{1,6}", given[0]) or given[1] not in ("2", "3"):
        raise ResnetkitError(
            f"In {path}, 'kpt_shape' must be the number of keypoints and then 2 or 3, as in [17, 3]."
        )
    return int(given[0]), int(given[1])


def _existing(bases: list[Path], place: str) -> Path | None:
    """These files travel between computers, so the start of a stale path is dropped until the rest exists."""
    parts = paths.posix(place).parts or (".",)
    inside = [
        part for part in parts if part != ".."
    ]  # Roboflow writes ../train/images for ./train/images
    tails = [
        inside,
        parts,
        *(inside[start:] for start in range(max(1, len(inside) - 50), len(inside))),
    ]
    return next(
        filter(os.path.exists, (base.joinpath(*tail) for tail in tails for base in bases)), None
    )
