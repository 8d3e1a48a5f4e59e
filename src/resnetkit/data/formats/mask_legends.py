"""The classes of a set of class masks, and the legend by which each mask is read.

The user's masks share one legend, from their values (`mask_values`) and any list of their names
(`mask_names`). A mask that `predict` wrote holds the names of its classes, and has its own.
"""

from collections.abc import Callable
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import classes as class_names
from resnetkit.data import predicted
from resnetkit.data.formats import mask_names
from resnetkit.data.formats.mask_names import NameList
from resnetkit.data.formats.mask_values import (
    NEAR,
    WHITE,
    Legend,
    MaskSurvey,
    MaskValues,
    colour_value,
    value_text,
)
from resnetkit.data.pictures import mask_colours
from resnetkit.data.pipeline import painting
from resnetkit.data.pipeline.records import Inventory
from resnetkit.data.regions import IGNORED, UNNAMED


def of_each(
    inventory: Inventory,
    surveys: dict[str, MaskSurvey],
    check_unnamed: Callable[[MaskValues], None] | None,
) -> dict[str, Legend]:
    """Return each mask's legend. `check_unnamed` may refuse values that no list names."""
    own_classes = {
        mask: tuple(str(survey.text[predicted.MASK_KEY]).splitlines())
        for mask, survey in surveys.items()
        if survey.text.get(predicted.MASK_KEY)
    }
    inventory.predicted_files.update(own_classes)
    names = _class_names(inventory, list(surveys), own_classes)
    others = {mask: survey for mask, survey in surveys.items() if mask not in own_classes}
    legends = {}
    label_of_value = {}
    if others:
        values = MaskValues(list(others.values()), list(names.by_value))
        if check_unnamed and not names.file:
            check_unnamed(values)
        legend = _legend(inventory, values, names)
        legends = dict.fromkeys(others, legend)
        label_of_value = {value_text(value): label for value, label in legend.labels.items()}
    for classes in dict.fromkeys(own_classes.values()):
        legend = _predicted_legend(inventory, classes, label_of_value)
        legends |= {mask: legend for mask in own_classes if own_classes[mask] == classes}
    for mask in own_classes:
        _refuse_new_classes(inventory.root / mask, surveys[mask], legends[mask])
    return legends


def _refuse_new_classes(mask: Path, survey: MaskSurvey, legend: Legend) -> None:
    """Stop if a predicted mask has since been painted with something that its model lacks."""
    in_colours = survey.in_colours()
    new_colours = in_colours.areas.keys() - legend.labels.keys()
    has_new_index = len(in_colours.areas) < len(survey.areas)  # unused ones are all black
    if has_new_index or not all(map(in_colours.is_thin, new_colours)):
        raise ResnetkitError(
            f"{mask} came from `predict`, and now has a class that its model lacks. Save it "
            "without its metadata, and name all the classes in a classes.txt."
        )


def _class_names(
    inventory: Inventory, masks: list[str], own_classes: dict[str, tuple[str, ...]]
) -> NameList:
    """Return the list of classes. Without one, a predicted mask's names serve the corrected."""
    names = mask_names.list_near(inventory.tree, masks)
    if names.is_unclear:
        raise ResnetkitError(
            f"{inventory.root / names.file} does not have just a value and a name on each line, "
            "such as '1,crack' or 'crack,255,0,0'. Give it that form, or move it out."
        )
    inventory.used_files.update(names.copies)
    if not names.file:
        for mask, classes in own_classes.items():
            if not all(map(UNNAMED.fullmatch, classes)):
                return NameList(mask, in_order=classes)
    return names


def _predicted_legend(
    inventory: Inventory, classes: tuple[str, ...], label_of_value: dict[str, int]
) -> Legend:
    """Return the legend of a model's masks, and add its classes to the inventory's.

    `label_of_value` is for a model that knew its classes only by their values.
    """
    known_classes = list(inventory.classes or ())
    positions = class_names.match(classes, known_classes)
    labels = {WHITE: IGNORED}
    for name, colour, label in zip(classes, mask_colours(classes), positions, strict=True):
        if label < 0 and name in label_of_value:
            label = label_of_value[name]
        elif label < 0:
            label = len(known_classes)
            known_classes.append(name)
        labels[colour_value(*colour)] = label
    inventory.classes = known_classes
    painting.refuse_too_many_classes(inventory, len(known_classes))
    return Legend(labels, by_colour=True, are_numbers=False)


def _legend(inventory: Inventory, values: MaskValues, names: NameList) -> Legend:
    """Return the legend, and give the inventory its classes in the order of their values."""
    if values.is_lossy and 0 < max(values.all.areas) <= 2 * NEAR:
        raise ResnetkitError(
            f"The masks in {inventory.root} hold class numbers as JPEG, which has changed them. "
            "Export them again as PNG."
        )
    class_of_value = mask_names.class_of_each(values, names, inventory.root)
    if class_of_value.get(WHITE, "") is None and WHITE not in names.by_value:
        _refuse_mixed_foregrounds(inventory, values)
    inventory.classes = list(dict.fromkeys(filter(None, class_of_value.values())))
    painting.refuse_too_many_classes(inventory, len(inventory.classes))
    labels = {}
    for value, name in class_of_value.items():
        labels[value] = inventory.classes.index(name) if name else IGNORED
    _note_reading(inventory, values, names, labels)
    return Legend(labels, values.by_colour, values.are_numbers)


def _refuse_mixed_foregrounds(inventory: Inventory, values: MaskValues) -> None:
    """Stop if some masks have 1 for their objects, and the others 255."""
    value_sets = values.value_sets()
    if values.distinct == [0, 1, WHITE] and not any({1, WHITE} <= ones for ones in value_sets):
        raise ResnetkitError(
            f"Some masks in {inventory.root} have 0 and 1, and others 0 and 255. Say what they "
            "are in a classes.txt, with lines such as '0,background', '1,crack', and '255,crack' "
            "or '255,void'."
        )


def _note_reading(
    inventory: Inventory, values: MaskValues, names: NameList, labels: dict[int, int]
) -> None:
    if names.file:
        inventory.notes.note(f"Class names come from {names.file}.")
    else:
        inventory.report_unnamed(
            ".", "no classes.txt names the masks' values, so they are the names"
        )
    areas = values.all.areas
    ignored = [value for value, label in labels.items() if label == IGNORED]
    if ignored:
        fraction = sum(areas[value] for value in ignored) / areas.total()
        inventory.notes.note(
            f"Pixels of {listing(map(value_text, ignored))} are ignored: {fraction:.1%} of all."
        )
    stray_area = sum(area for value, area in areas.items() if value not in labels)
    if stray_area:
        fate = "get the nearer class" if len(labels) == 2 else "are ignored, unless near a class"
        inventory.notes.note(
            f"{counted(stray_area, 'pixel')} of the masks have stray values, as smoothing or JPEG "
            f"leaves them. They {fate}."
        )
