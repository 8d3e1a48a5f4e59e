"""Class folders inside images/, with text files that list each split's images, as Food-101 and MIT Indoor have."""

from pathlib import Path

from resnetkit.core.errors import counted
from resnetkit.core.problems import Problem
from resnetkit.data.classes import tidy
from resnetkit.data.readers import labelled, names
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.directories import entries, is_image, walk
from resnetkit.data.readers.labelled import Labelled
from resnetkit.data.readers.tables.locating import normalised
from resnetkit.data.readers.text import read_text
from resnetkit.data.sources.files import Files


def claim(path: Path, request: Request) -> Claim | None:
    folders = entries(path)[0] if path.is_dir() else []
    if len(images := list(filter(names.is_image_folder, folders))) != 1:
        return None
    prefix = f"{images[0]}/"
    classes = set(entries(path / prefix)[0])
    if len(classes) < 2 or names.parts(classes):
        return None
    lists: dict[str, str] = {}
    others = []
    for place in ["", *(f"{name}/" for name in folders if names.is_annotation_folder(name))]:
        inner, files = entries(path / place)
        if place and classes.intersection(
            inner
        ):  # annotations that mirror the images are not labels of classes
            return None
        for name in files:
            # Where there are several numbered divisions, as in train1.txt and train2.txt, the first is read.
            if name.lower().endswith(".txt") and (split := names.split_of(name)):
                others += (
                    [place + name] if lists.setdefault(split, place + name) != place + name else []
                )
    if "train" not in lists:
        return None
    lines = {
        split: [
            normalised(line.strip()).removeprefix(prefix)
            for line in text.splitlines()
            if line.strip()
        ]
        for split, name in lists.items()
        if (text := read_text(path / name, request.reporter)) is not None
    }
    if not lines["train"] or not all(
        "/" in line and line.split("/")[0] in classes for line in lines["train"]
    ):
        return None
    files = list(filter(is_image, walk(path, prefix)))
    known = {spelling: name for name in files for spelling in (name.rpartition(".")[0], name)}
    rows = [
        Labelled(
            known.get(prefix + line, prefix + line),
            [tidy(line.split("/")[0])],
            split,
            prefix + line in known,
        )
        for split, own in lines.items()
        for line in own
    ]
    problems = [
        Problem("ignored", name, "another list of the same split is read") for name in others
    ]
    if unlisted := set(files) - {row.name for row in rows}:
        problems.append(
            Problem(
                "ignored", min(unlisted), f"in no split's list ({counted(len(unlisted), 'image')})"
            )
        )
    request.used_files.update(path / name for name in lists.values())
    return Claim(
        "class folders with lists of splits",
        ", ".join(lists.values()),
        lambda: labelled.assemble(path, rows, Files(path), None, problems),
        strength=Strength.STRUCTURE,
    )
