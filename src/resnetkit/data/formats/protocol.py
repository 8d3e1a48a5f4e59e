"""What a format is: a cheap way to detect it, and a way to parse it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resnetkit.core.errors import counted
from resnetkit.data.dataset import Dataset
from resnetkit.data.pipeline.records import Inventory, Request
from resnetkit.data.tree import Tree


class Confidence(enum.IntEnum):
    """How much the evidence for a format proves."""

    HINT = enum.auto()  # counts only if nothing else fits, as with labels in file names
    FOLDER_NAMES = enum.auto()  # two or more folders that could be classes
    STRUCTURE = enum.auto()  # an arrangement which shows that the folders are not the classes
    LABEL_FILES = enum.auto()  # files that label the images
    SIGNATURE = enum.auto()  # names that only this layout has, so no later format is asked


@dataclass(frozen=True)
class FormatMatch:
    """A format's evidence that DATA is in its layout."""

    tree: Tree  # the data's root, which may lie above a label file that was given as DATA
    files: Sequence[str]  # the label files, or whatever else shows the layout
    has_objects: bool | None  # boxes or masks, as against whole images' labels; None for either
    confidence: Confidence = Confidence.LABEL_FILES
    description: str = ""  # of the evidence, if the names of the files do not do
    rules_out_folders: bool = False  # whether it shows that the folders here are not classes

    @property
    def evidence(self) -> str:
        if self.description:
            return self.description
        if len(self.files) <= 3:
            return ", ".join(self.files)
        return f"{self.files[0]} and {counted(len(self.files) - 1, 'more file')}"


@dataclass(frozen=True)
class Format:
    name: str  # for --layout
    title: str  # as users call it
    needs: str  # what DATA must have, for the message when --layout does not fit
    # It looks at names, and searches or samples a few files. It may raise a ResnetkitError over a
    # damaged one, which stops the command unless another format has a good match.
    detect: Callable[[Tree, Request], FormatMatch | None]
    # A format whose files are whole arrays of pixels and labels has nothing to resolve, and
    # returns the data set itself.
    read: Callable[[FormatMatch, Request], Inventory | Dataset]
    has_columns: bool = False  # whether --label-column or --box-columns can apply
    may_lie_side_by_side: bool = True  # whether several folders of its boxes are one data set
    other_names: Sequence[str] = ()  # for --layout, where they settle a doubt about the content
