"""Labels that are only in the images' names, as in cat.0.jpg and dog.0.jpg."""

import re
from collections import Counter
from pathlib import Path

from resnetkit.core.errors import listing
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import UNSPLIT
from resnetkit.data.readers import labelled, names
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.readers.labelled import Labelled
from resnetkit.data.sources.files import Files

# Words, then a separator and a number: cat.12, great_pyrenees_3, "dog (4)".
NAME = re.compile(r"([^\W\d_]+(?:[-_ ][^\W\d_]+)*)[-_. ]\(?\d+\)?\.\w+")
# How cameras, phones and scripts start a name.
NO_CLASS = {
    *(
        "dsc",
        "dscn",
        "dscf",
        "pxl",
        "dji",
        "gopr",
        "mvimg",
        "vid",
        "pic",
        "photo",
        "picture",
        "frame",
        "screenshot",
    ),
    *(
        "scan",
        "capture",
        "file",
        "download",
        "untitled",
        "sample",
        "page",
        "copy",
        "left",
        "right",
        "cam",
        "camera",
    ),
    *names.IMAGE_WORDS,
    *("mask", "gt", "label", "depth", "rgb", "input", "output", "test", "val", "valid"),
}


def claim(path: Path, request: Request) -> Claim | None:
    if not path.is_dir():
        return None
    folders = entries(path)[0]
    if not all(names.is_split_folder(name) or names.is_image_folder(name) for name in folders):
        return None
    places = {"": UNSPLIT} | {
        names.undoubled(path, f"{name}/"): names.split_of(name) or UNSPLIT for name in folders
    }
    rows, problems = list[Labelled](), list[Problem]()
    for prefix, split in places.items():
        inner, files = entries(path / prefix)
        if (prefix and inner) or any(map(names.may_hold_labels, files)):
            return None
        labels = {name: _label(name) for name in files if is_image(name)}
        if all(labels.values()):
            rows += [Labelled(prefix + name, [label], split) for name, label in labels.items()]
        elif split in ("val", "test") and not any(labels.values()):
            problems.append(labelled.unlabelled_split(prefix.rstrip("/"), len(labels)))
        else:
            return None
    counts, splits = Counter(row.labels[0] for row in rows), {row.split for row in rows}
    if len(counts) < 2 or len(rows) < 2 * len(counts) or (UNSPLIT in splits and len(splits) > 1):
        return None
    return Claim(
        "labels in file names",
        f"{listing(sorted(counts), 3)}, as in {rows[0].name}",
        lambda: labelled.assemble(path, rows, Files(path), None, problems),
        strength=Strength.HINT,
    )


def _label(name: str) -> str:
    match = NAME.fullmatch(tidy(name))
    return match[1] if match and not set(names.words(match[1])) <= NO_CLASS else ""
