"""Labels as people type them into cells: what spreadsheets do to them, several in one cell, and
columns that hold something other than classes.
"""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import vocabulary
from resnetkit.data.classes import tidy
from resnetkit.data.dataset import LabelKind
from resnetkit.data.parsing import headings
from resnetkit.data.tree import is_image

FORMULA_GUARDS = ("'=", "'+", "'-", "'@")
SPREADSHEET_ERROR = re.compile(
    r"#(N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|FIELD)!|NAME\?|GETTING_DATA)|Err:\d{3}"
)
WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0+)?")
LIST_ITEM = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\d+\b"""
LIST = re.compile(rf"\[ *(?:(?:{LIST_ITEM}),? *)*\]")  # as JSON, pandas and NumPy write one
RECORD = re.compile(r"""\[?\s*\{\s*["'].*["']\s*:""")  # an object, or a list of them
LIKELY_SEPARATORS = "|;, "

QUANTITY = re.compile(
    r"[-+]?[$€£¥]? ?(?:\d[\d,.' ]*|\.\d+)(?:[eE][-+]?\d+)? ?(?:[$€£¥%]|°[CF]?|[kmc]?[gm]|EUR|USD)?"
)
QUANTITY_WORDS = {
    *("price", "cost", "age", "weight", "height", "length", "score", "count", "angle", "amount"),
    "area",
}
NOT_A_VALUE = {"", "na", "n/a", "nan", "null", "none", "-", "?"}
MOST_WORDS_IN_A_NAME = 4  # longer texts are captions


def unescaped(cell: str) -> str:
    """Return a cell without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith(FORMULA_GUARDS) else cell


def list_items(cell: str) -> list[str]:
    """Return the items of a cell such as `['cat', 'dog']`."""
    items = []
    for written in re.findall(LIST_ITEM, cell):
        item = written if written.isdigit() else written[1:-1]
        if written.startswith('"'):
            with contextlib.suppress(ValueError):  # a backslash that is not one of JSON's escapes
                item = json.loads(written)
        items.append(item)
    return items


@dataclass
class LabelColumn:
    """One column of labels. All of its cells are interpreted in the same way."""

    path: Path  # of the table, for messages
    heading: str
    wanted: LabelKind | None
    separator: str | None = None
    notes: Reporter = field(default_factory=Reporter)
    problems: list[Problem] = field(default_factory=list)

    def cleaned(self, cells: Iterable[str]) -> dict[str, str]:
        """Return each cell's text without what a spreadsheet or pandas did to it."""
        texts = {cell: unescaped(cell) for cell in cells}
        errors = {text for text in texts.values() if SPREADSHEET_ERROR.fullmatch(text)}
        if errors:
            detail = (
                f"a spreadsheet's error ({listing(sorted(errors))}) stands in place of some "
                "labels, and is no class"
            )
            self.problems.append(Problem("unlabelled", self.path.name, detail))
        spellings = dict.fromkeys(errors, "") | _one_spelling(set(texts.values()) - {"", *errors})
        return {cell: spellings.get(text, text) for cell, text in texts.items()}

    def labels(self, cells: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Return the labels in each cell."""
        texts = self.cleaned(cells)
        split = self._splitter(set(texts.values()) - {""})
        labels = {}
        for cell, text in texts.items():
            labels[cell] = tuple(tidy(part) for part in split(text) if part.strip())
        return labels

    def refuse_unless_classes(self, counts: Counter[str], may_be_captions: bool) -> None:
        """Refuse masks, captions and quantities. Under a stated task, doubt is only a problem."""
        counts = Counter({text: n for text, n in counts.items() if text.lower() not in NOT_A_VALUE})
        if not counts:
            return
        examples = listing((text[:40] for text in counts), 3)
        if all(map(is_image, counts)) and len(counts) == counts.total():
            raise ResnetkitError(
                f"{self.path}: '{self.heading}' names image files ({examples}), as a table of "
                "masks or of image pairs does. Those are not read. Name the column of classes "
                "with --label-column."
            )
        are_wordy = np.median([len(text.split()) for text in counts]) > MOST_WORDS_IN_A_NAME
        is_text = headings.key(self.heading) in headings.CAPTION or (may_be_captions and are_wordy)
        if is_text and 2 * len(counts) > counts.total():
            doubt = "captions"
        elif self._are_quantities(counts):
            doubt = "quantities"
        else:
            return
        evidence = (
            f"'{self.heading}' has {len(counts):,} different values in "
            f"{counted(counts.total(), 'row')} ({examples})"
        )
        if self.wanted is None:
            raise ResnetkitError(
                f"{self.path}: {evidence}. These labels look like {doubt}, and resnetkit predicts "
                "classes. Group them into a few classes, or name another column with "
                "--label-column; or if each value is a class, pass --task classify."
            )
        detail = f"{evidence}, which look like {doubt}"
        self.problems.append(Problem("similar-classes", self.path.name, detail))

    def _splitter(self, texts: set[str]) -> Callable[[str], list[str]]:
        """Return the function that cuts a cell of this column into its labels."""
        record = min((text for text in texts if RECORD.match(text[:200])), default=None)
        if record:
            raise ResnetkitError(
                f"{self.path}: '{self.heading}' holds records ({record[:60]}), and not the names "
                "of classes. If they are boxes, convert them to COCO, YOLO or PASCAL VOC. "
                "Otherwise give each image's class as plain text."
            )
        if all(map(LIST.fullmatch, texts)):
            return list_items
        separator = self.separator
        if separator and any(separator in text for text in texts):
            return lambda text: text.split(separator)
        if self.wanted is not LabelKind.ONE_CLASS:
            if self._are_lists_of_words(texts):
                self.notes.note(
                    f"Spaces in '{self.heading}' separate labels. "
                    "If each cell is one, pass --task classify."
                )
                return str.split
            for likely in LIKELY_SEPARATORS:
                self._refuse_joined_labels(texts, likely)
        return lambda text: [text]

    def _are_lists_of_words(self, texts: set[str]) -> bool:
        """Return whether cells hold several labels as Kaggle's do, with spaces between them."""
        lists = [text.split() for text in texts]
        words = set(itertools.chain(*lists))
        joined = [parts for parts in lists if len(parts) > 1]
        if not joined or any(re.search("[|;,]", word) for word in words):
            return False
        lengths_vary = len({len(parts) for parts in lists}) > 1
        if all(word.isdecimal() for word in words):
            return lengths_vary
        heading = headings.key(self.heading)
        few_words_recur = sum(map(len, lists)) > 1.5 * len(words)
        if heading == "tags" and lengths_vary and few_words_recur:
            return True
        also_stand_alone = any(word in texts for word in itertools.chain(*joined))
        return heading in headings.PLURAL_LABEL and also_stand_alone and len(words) < len(texts)

    def _refuse_joined_labels(self, texts: set[str], separator: str) -> None:
        """Refuse `dress;red` beside `dress`, which is likely two labels, but not `sea lion`."""
        parts_of = {text: list(map(str.strip, text.split(separator))) for text in sorted(texts)}
        are_combinations = len(set(itertools.chain(*parts_of.values()))) < len(texts)
        advice = f"If it is several labels, pass --label-separator '{separator}'"
        for text, parts in parts_of.items():
            if len(parts) < 2:
                continue
            stand_alone = [part in texts for part in parts]
            if all(stand_alone) or (any(stand_alone) and (separator != " " or are_combinations)):
                raise ResnetkitError(
                    f"{self.path} has the label '{text}'. {advice}; "
                    "if it is one, pass --task classify."
                )
            if separator in "|;" or any(stand_alone):
                detail = f"taken as one class. {advice}"
                self.problems.append(Problem("similar-classes", text, detail))

    def _are_quantities(self, counts: Counter[str]) -> bool:
        if sum(bool(QUANTITY.fullmatch(text)) for text in counts) < 0.9 * len(counts):
            return False
        distinct, rows_each = len(counts), counts.total() / len(counts)
        words = vocabulary.words(self.heading)
        if distinct > 10 and QUANTITY_WORDS.intersection(words) and "id" not in words:
            return True
        if not all(map(WHOLE_NUMBER.fullmatch, counts)):
            return (distinct >= 5 and rows_each < 2) or (distinct > 20 and rows_each < 5)
        # Class numbers run from 0 or 1 with few gaps, and some classes have several images.
        numbers = [int(text.partition(".")[0]) for text in counts]
        could_number_classes = min(numbers) >= -1 and max(numbers) <= 2 * distinct
        return distinct > 10 and rows_each < (1.1 if could_number_classes else 2)


def _one_spelling(texts: set[str]) -> dict[str, str]:
    """Map `1.0` to `1` where both occur: pandas writes floats in a table with an empty cell."""
    plain = {}
    for text in texts:
        match = WHOLE_NUMBER.fullmatch(text)
        if not match:
            return {}
        plain[text] = match[1]
    return plain if len(set(plain.values())) < len(plain) else {}
