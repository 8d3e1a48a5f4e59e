"""Columns that sit where labels would, and hold something else: quantities, captions or masks."""

import re
from collections import Counter
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import LabelKind
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.names import words
from resnetkit.data.readers.tables import headings

NUMBER = re.compile(
    r"[-+]?[$€£¥]? ?(?:\d[\d,.' ]*|\.\d+)(?:[eE][-+]?\d+)? ?(?:[$€£¥%]|°[CF]?|[kmc]?[gm]|EUR|USD)?"
)
WHOLE = re.compile(r"-?\d{1,18}(?:\.0+)?")
QUANTITY_WORDS = {
    "price",
    "cost",
    "age",
    "weight",
    "height",
    "length",
    "score",
    "count",
    "angle",
    "amount",
    "area",
}
NOT_A_VALUE = {"", "na", "n/a", "nan", "null", "none", "-", "?"}


def refuse(
    path: Path, heading: str, cells: list[str], wanted: LabelKind | None, problems: list[Problem]
) -> None:
    """Raises if the column is not one of classes. Where that is only likely, a stated task makes it a problem."""
    counts = Counter(cell for cell in cells if cell.lower() not in NOT_A_VALUE)
    if not counts:
        return
    where, example = f"{path}: '{heading}'", listing((cell[:40] for cell in counts), 3)
    if all(map(is_image, counts)) and len(counts) == counts.total():
        raise ResnetkitError(
            f"{where} names image files ({example}), as a table of masks or of image pairs does. Those are not read. "
            "Give each image's class in a column named 'label'."
        )
    if headings.key(heading) in headings.CAPTION and 2 * len(counts) > counts.total():
        doubt = "captions"
    elif _are_quantities(heading, counts):
        doubt = "quantities"
    else:
        return
    found = f"has {len(counts):,} different values in {counted(counts.total(), 'row')} ({example})"
    if wanted is None:
        raise ResnetkitError(
            f"{where} {found}. These labels look like {doubt}, and resnetkit predicts classes. Group them into a few "
            "classes, in a column named 'label'; or if each value is a class, pass --task classify."
        )
    problems.append(
        Problem("similar-classes", path.name, f"'{heading}' {found}, which look like {doubt}")
    )


def _are_quantities(heading: str, counts: Counter[str]) -> bool:
    if sum(NUMBER.fullmatch(cell) is not None for cell in counts) < 0.9 * len(counts):
        return False
    distinct, rows_each = len(counts), counts.total() / len(counts)
    if distinct > 10 and QUANTITY_WORDS.intersection(words(heading)) and "id" not in words(heading):
        return True
    if not all(map(WHOLE.fullmatch, counts)):
        return (distinct >= 5 and rows_each < 2) or (distinct > 20 and rows_each < 5)
    numbers = [int(cell.partition(".")[0]) for cell in counts]
    # Class numbers run from 0 or 1 with few gaps, and some classes have more than one image.
    numbered = min(numbers) >= -1 and max(numbers) <= 2 * distinct
    return distinct > 10 and rows_each < (1.1 if numbered else 2)
