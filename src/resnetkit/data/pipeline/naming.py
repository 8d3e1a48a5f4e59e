"""Step 2: from labels as they are written, in cells or as numbers, to the names of classes."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.classes import tidy
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pipeline import class_files
from resnetkit.data.pipeline.cells import LabelColumn
from resnetkit.data.pipeline.records import UNNAMED_CLASS, Inventory, Label, Labels, Request

NO_LABEL = -1  # how the Hugging Face hub marks the images of a split whose labels are withheld
PLACEHOLDERS = {"-1", "-1.0", "?"}  # and how tables do
AS_FLAG: dict[Label, bool] = {0: False, 1: True, "False": False, "True": True}


def name_classes(inventory: Inventory, request: Request) -> None:
    """Replace each label by its class's name. A whole image's unnamed number stays one."""
    if inventory.has_objects:
        _name_shapes(inventory, request)
    else:
        _name_image_labels(inventory, request)


def _column(inventory: Inventory, request: Request) -> LabelColumn:
    return LabelColumn(
        inventory.location,
        inventory.label_heading or "label",
        request.wanted,
        request.options.label_separator,
        inventory.notes,
        inventory.problems,
    )


def _name_image_labels(inventory: Inventory, request: Request) -> None:
    """Work on each different tuple of labels once, since there may be millions of images."""
    counts = Counter(item.labels for item in inventory.items)
    meanings: dict[Labels, Labels] = {labels: labels for labels in counts}
    is_typed = inventory.label_heading is not None
    column = _column(inventory, request)

    if is_typed and all(len(labels) < 2 for labels in counts):
        cells = [label for label in itertools.chain(*counts) if isinstance(label, str)]
        for cell, parts in column.labels(cells).items():
            meanings[(cell,)] = parts
    elif is_typed:
        meanings |= _positions_of_ones(counts)

    used = set(itertools.chain(*meanings.values()))
    if inventory.class_names or used != {-1, 1}:  # two classes are sometimes numbered -1 and 1
        used.discard(NO_LABEL)
    if is_typed and not inventory.class_names and all(len(m) < 2 for m in meanings.values()):
        text_counts: Counter[str] = Counter()
        for labels, count in counts.items():
            text_counts["".join(map(str, meanings[labels]))] += count
        column.refuse_unless_classes(text_counts, may_be_captions=inventory.source is not None)

    names = _class_names(inventory, used)
    for labels, meant in meanings.items():
        meanings[labels] = tuple(dict.fromkeys(names[label] for label in meant if label in used))
    for item in inventory.items:
        item.labels = meanings[item.labels]


def _positions_of_ones(rows: Collection[Labels]) -> dict[Labels, Labels]:
    """Return the classes that rows of zeros and ones mark, if all labels are such rows."""
    lengths = {len(row) for row in rows}
    if len(lengths) != 1 or not set(itertools.chain(*rows)) <= AS_FLAG.keys():
        return {}
    return {row: tuple(np.flatnonzero([AS_FLAG[flag] for flag in row]).tolist()) for row in rows}


def _class_names(inventory: Inventory, used: set[Label]) -> dict[Label, Label]:
    names: dict[Label, Label] = {
        label: tidy(label) if isinstance(label, str) else label for label in used
    }
    if inventory.class_names:
        for label in used:
            if isinstance(label, int) and label not in inventory.class_names:
                raise ResnetkitError(
                    f"{inventory.location} has the label {label}, but names classes only from 0 "
                    f"to {len(inventory.class_names) - 1}."
                )
            names[label] = inventory.class_names.get(label, names[label])
    else:
        names.update(_from_label_map(inventory, used))
    return names


def _from_label_map(inventory: Inventory, used: set[Label]) -> Iterable[tuple[Label, str]]:
    """Return names for the numbers in a table's cells, from a file beside it."""
    is_table_file = inventory.label_heading is not None and inventory.source is None
    if not is_table_file or not inventory.location.exists():
        return []
    names = class_files.label_map(inventory, set(map(str, used)) - PLACEHOLDERS - {""})
    inventory.class_numbers = {name: number for number, name in names.items()}
    return names.items()


def _name_shapes(inventory: Inventory, request: Request) -> None:
    first_origins: dict[Label | None, str] = {}
    for item in inventory.items:
        for shape in item.shapes:
            first_origins.setdefault(shape.label, item.origin)
    names = _shape_class_names(inventory, request, first_origins)
    for item in inventory.items:
        with item.parsing():
            for shape in item.shapes:
                if shape.label not in names:
                    raise UnusableLabels(f"{shape.label} is not the number of a listed class")
                shape.label = names[shape.label]
                if not shape.label:
                    raise UnusableLabels("an object has no name")


def _shape_class_names(
    inventory: Inventory, request: Request, first_origins: dict[Label | None, str]
) -> dict[Label | None, str]:
    """Return the class of each label that has one. `first_origins` has a file that uses each."""
    texts = {label: label for label in first_origins if isinstance(label, str)}
    numbers = [label for label in first_origins if isinstance(label, int) and label >= 0]
    listed = inventory.class_names
    if inventory.label_heading is not None:
        texts = _column(inventory, request).cleaned(texts)
        listed = listed or _names_for_cells(inventory, set(texts.values()) - {""})
    elif numbers and listed is None:
        listed = class_files.nearest_list(inventory, (item.origin for item in inventory.items))

    names: dict[Label | None, str] = {None: UNNAMED_CLASS}
    for label, text in texts.items():
        names[label] = tidy((listed or {}).get(text, text))
    for number in numbers:
        if listed is None:
            detail = "no data.yaml or classes.txt names the classes, so they are numbers"
            inventory.report_unnamed(".", detail)
            names[number] = str(number)
        elif number in listed:
            names[number] = tidy(listed[number])
    used_names = Counter(names[number] for number in numbers if number in names)
    for name in (name for name, count in used_names.items() if count > 1):
        detail = "several class numbers have this name, so they are one class"
        inventory.report("similar-classes", name, detail)
    if None in first_origins:
        detail = f"some objects have no class, so they are '{UNNAMED_CLASS}'"
        inventory.report_unnamed(first_origins[None], detail)
    return names


def _names_for_cells(inventory: Inventory, texts: set[str]) -> dict[Label, str]:
    """Return names for a table of boxes, whose numbers may also count from 0 in `classes.txt`."""
    if not inventory.location.exists():
        return {}
    mapped = dict(_from_label_map(inventory, set(texts)))
    if mapped or not all(text.isdecimal() for text in texts):
        return mapped
    listed = class_files.nearest_list(inventory, (item.origin for item in inventory.items)) or {}
    names: dict[Label, str] = {str(number): name for number, name in listed.items()}
    return names if texts <= names.keys() else {}
