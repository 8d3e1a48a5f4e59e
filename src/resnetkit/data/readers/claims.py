"""How a reader says that it recognises a path."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, LabelKind


@dataclass(frozen=True)
class Request:
    """What the user said about the data, beside its path."""

    wanted: LabelKind | None  # None lets the data decide
    label_separator: str | None
    reporter: Reporter  # each reader has its own, and only the chosen reader's notes reach the user
    # Each reader has its own here too. One that records all the files it takes labels from has the others reviewed.
    used_files: set[Path] = field(default_factory=set)


class Strength(enum.IntEnum):
    """How much a claim's evidence proves."""

    HINT = (
        enum.auto()
    )  # counts only if nothing else fits: one folder of images, labels in file names
    FOLDER_NAMES = enum.auto()  # two or more folders that could be classes
    STRUCTURE = (
        enum.auto()
    )  # an arrangement of folders and files that shows that the folders are not the classes
    LABEL_FILES = enum.auto()  # files that label the images
    SIGNATURE = enum.auto()  # names that only this layout has, so that no later reader is asked


@dataclass(frozen=True)
class Claim:
    layout: str  # as users call it: "YOLO", "class folders"
    evidence: str  # what shows it: "data.yaml names the classes"
    read: Callable[
        [], Dataset
    ]  # for a layout that is known but not read, it raises the refusal that names it
    choose_by: str | None = (
        None  # the path, relative to the folder, that as DATA would select this layout alone
    )
    strength: Strength = Strength.LABEL_FILES
    has_objects: bool | None = (
        False  # boxes or masks, as against labels of whole images; None if it may be either
    )
    rules_out_folders: bool = (
        False  # whether the label files show that the other folders here are not classes
    )


# A reader gets DATA, which is a folder or a file, and answers None if that is not in its layout. It may raise a
# ResnetkitError over a damaged file, which stops the command unless another reader has a good claim.
Reader = Callable[[Path, Request], Claim | None]


def refusal(layout: str, evidence: str, message: str, strength: Strength) -> Claim:
    """A claim for a layout that is recognised and not read."""

    def refuse() -> Dataset:
        raise ResnetkitError(message)

    return Claim(layout, evidence, refuse, strength=strength, has_objects=None)


def by_signature(
    layout: str, evidence: str, path: Path, read: Callable[[Path], Dataset | None]
) -> Claim | None:
    """For a folder that `read` knows by its file names. If those files are damaged, no other reading will do."""
    try:
        dataset = read(path) if path.is_dir() else None
    except ResnetkitError as error:
        return refusal(layout, evidence, str(error), Strength.SIGNATURE)
    return (
        None
        if dataset is None
        else Claim(layout, evidence, lambda: dataset, strength=Strength.SIGNATURE)
    )
