"""What a column's heading or a record's key says that it holds, in any format that has them.

Headings are compared by `key`. Where a role has several tiers, a later tier counts only if no
heading is in an earlier one.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from resnetkit.data import vocabulary
from resnetkit.data.parsing import documents
from resnetkit.data.tree import is_image

IMAGE = (
    ("path", "filepath", "filepaths", "imagepath", "imgpath", "imagefilepath"),
    (
        *("image", "images", "img", "pixelvalues", "file", "filename", "fname", "imagefile"),
        *("imagefilename", "imagename", "imgname", "photo", "picture"),
    ),
    ("imageid", "imgid", "name"),
    ("id",),
)
PLURAL_LABEL = ("labels", "classes", "categories", "tags")
LABEL = (
    *("label", "labels", "finelabel", "class", "classes", "cls", "category", "categories"),
    *("target", "labelname", "classname", "tag", "tags"),
)
LIKELY_LABEL = (
    *("categoryname", "labeltext", "species", "breed", "diagnosis", "dx", "disease", "choice"),
    *("groundtruth", "findinglabel", "findinglabels"),
)
CLASS_NUMBER = (
    *("classid", "labelid", "categoryid", "classidx", "classindex", "labelidx", "labelindex"),
)
LABEL_TIERS = (LABEL, LIKELY_LABEL, CLASS_NUMBER)
# Beside a box, these too name its class. Beside an image they could be anything.
OBJECT_LABEL = ("objectname", "object", "annotationtag", "name", "type", "celltype")
# Headings of the names of classes, where another column has their numbers.
CLASS_NAME = ("classname", "labelname", "labeltext", "categoryname")
CAPTION = ("text", "caption", "captions", "prompt", "description", "additionalfeature")

NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}
# Headings of a column of flags, with the split where it is false and where it is true.
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "val")),
    **dict.fromkeys(("istrain", "istraining"), ("test", "train")),
    "istest": ("train", "test"),
}
SPLIT = ("split", "subset", "partition", *SPLIT_FLAGS)
LIKELY_SPLIT = ("set", "dataset")
GROUP = ("group", "groupid")
LIKELY_GROUP = re.compile(
    r"(patient|subject|participant|person|lesion|product|video)(id|no|number)?"
)
BOX = ("bbox", "bboxes", "box", "boxes", "boundingbox", "boundingboxes")
OBJECTS = ("objects", "annotations", "shapes", "faces")
CROWD = ("iscrowd", "crowd", "isgroupof")
DIFFICULT = ("difficult", "isdifficult", "ignore")


def key(heading: str) -> str:
    """Return a heading without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading.casefold())


def first(present: Iterable[str], *tiers: Sequence[str]) -> str | None:
    """Return the one of the `present` headings that comes first in the tiers, if any is in them."""
    by_key: dict[str, str] = {}
    for heading in present:
        by_key.setdefault(key(heading), heading)
    for wanted in itertools.chain(*tiers):
        if wanted in by_key:
            return by_key[wanted]
    return None


def positions(header: Sequence[str], tier: Collection[str]) -> list[int]:
    return [position for position, heading in enumerate(header) if key(heading) in tier]


def names_an_image(heading: str) -> bool:
    return first([heading], *IMAGE) is not None


def is_row_number(heading: str) -> bool:
    """Return whether this is pandas' index: no heading, or `Unnamed: 0` once it is saved again."""
    return re.fullmatch(r"\s*(unnamed:? ?\d+)?", heading, re.IGNORECASE) is not None


def is_header(row: list[str]) -> bool:
    """Return whether a row is the header of a table with a column of images."""
    has_several = sum(map(bool, row)) > 1
    return has_several and any(map(names_an_image, row)) and not any(map(is_image, row))


def splits_by_value(cells: Sequence[str], heading: str = "") -> dict[str, str]:
    """Return the split that each different cell of a column of splits stands for, if it is one."""
    counts = Counter(cells)
    by_word = {cell: vocabulary.split_named(cell) for cell in counts}
    splits = {cell: split for cell, split in by_word.items() if split}
    meaning = SPLIT_FLAGS.get(key(heading))
    if meaning:
        if_false, if_true = meaning
        for cell in counts.keys() - splits.keys():
            if cell.lower() in documents.YES | documents.NO:
                splits[cell] = if_true if cell.lower() in documents.YES else if_false
    # CelebA and WILDS number their splits. Three folds would be of about one size.
    elif counts.keys() == NUMBERED_SPLITS.keys() and 2 * counts["0"] >= counts.total():
        return NUMBERED_SPLITS
    return splits
