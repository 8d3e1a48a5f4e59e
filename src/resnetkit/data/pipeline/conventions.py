"""What a rectangle's four numbers are, where its file does not say: the reading that fits."""

import itertools
import math
from dataclasses import replace

from resnetkit.core.errors import ResnetkitError, UnreadableImage
from resnetkit.data import decode
from resnetkit.data.masks import Size
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pipeline import placing
from resnetkit.data.pipeline.records import Inventory, Item, OpenConvention, spread
from resnetkit.data.pipeline.shapes import Convention, Corners, Rectangle
from resnetkit.data.sources.protocol import ImageSource

SAMPLED_BOXES = 500
OVERHANG = 0.02  # the fraction of a side by which a box may leave its image and still fit
# Fractions of the boxes.
MOST_MISFITS = 0.25  # that may fail to fit under the right reading
MOST_OTHER_AREAS = 0.1  # whose stated area may differ under the right reading
CLEAR_MARGIN = 0.02  # that must further fail to fit before a reading is ruled out


def settle(inventory: Inventory) -> None:
    """Give each rectangle with an open convention the only one that fits, or refuse."""
    for doubt in inventory.open_conventions:
        if not doubt.rectangles:
            continue
        convention = _choose(inventory, doubt)
        for _, rectangle in doubt.rectangles:
            rectangle.convention = convention
        inventory.notes.note(f"The {doubt.subject} are read as {convention.value}.")
    inventory.open_conventions = []
    if inventory.has_objects and inventory.label_heading and _could_be_percentages(inventory):
        inventory.notes.note(
            "The table's numbers are read as pixels, though none is over 100 and the images are "
            "much larger. If they are percentages, end each of their headings with _pct."
        )


def _could_be_percentages(inventory: Inventory) -> bool:
    """Return whether a table's boxes all lie in the first 100 pixels of much larger images."""
    items = [item for item in inventory.items if item.shapes and not item.in_fractions]
    for shape in itertools.chain.from_iterable(item.shapes for item in items):
        if not isinstance(shape, Rectangle) or max(shape.numbers) > 100:
            return False
    frame = _frame(inventory.images, items[0]) if items else None
    return frame is not None and max(frame) >= 200


def giving_stated_areas(rectangles: list[Rectangle]) -> list[Convention]:
    """Return the readings under which boxes have their stated areas. Masks' areas fit none."""
    areas = []
    for rectangle in spread(rectangles, SAMPLED_BOXES):
        if isinstance(rectangle.area, int | float) and 0 < rectangle.area < 1e12:
            areas.append((rectangle.numbers, rectangle.area))
    matching = []
    for convention in Convention:
        differing = sum(not _has_area(convention.corners(numbers), area) for numbers, area in areas)
        if areas and differing <= MOST_OTHER_AREAS * len(areas):
            matching.append(convention)
    return matching


def _has_area(corners: Corners, area: float) -> bool:
    left, top, right, bottom = corners
    return left < right and math.isclose((right - left) * (bottom - top), area, rel_tol=0.01)


def _choose(inventory: Inventory, doubt: OpenConvention) -> Convention:
    fitting = _fitting(inventory.images, doubt)
    for convention in doubt.preferred:
        if convention in fitting:
            return convention
    fitting = [convention for convention in fitting if convention not in doubt.unlikely] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        verdict = f"could be {'; or '.join(convention.value for convention in fitting)}"
    else:
        verdict = "do not fit inside their images under any usual reading"
    raise ResnetkitError(f"In {inventory.location}, the {doubt.subject} {verdict}. {doubt.remedy}")


def _fitting(source: ImageSource, doubt: OpenConvention) -> list[Convention]:
    """Return the candidates that the stated areas and the images' sizes do not rule out."""
    by_area = giving_stated_areas([rectangle for _, rectangle in doubt.rectangles])
    candidates = [option for option in doubt.candidates if option in by_area] or doubt.candidates
    misfits = dict.fromkeys(candidates, 0)
    sample_size = 0
    for item, rectangle in spread(doubt.rectangles, SAMPLED_BOXES):
        frame = _frame(source, item)
        if frame:
            sample_size += 1
            for convention in candidates:
                misfits[convention] += not _fits(replace(rectangle, convention=convention), frame)
    fewest = min(misfits.values())
    if fewest > max(1, MOST_MISFITS * sample_size):
        return []
    most = 2 * fewest + CLEAR_MARGIN * sample_size
    return [convention for convention in candidates if misfits[convention] <= most]


def _frame(source: ImageSource, item: Item) -> Size | None:
    """Return the image's size in the units of its coordinates, or None if it cannot be read."""
    if item.in_fractions:
        return 1, 1
    try:
        stated = placing.stated_frame(item)
        return stated or decode.upright_size(*placing.measure(source, item.image))
    except UnreadableImage:
        return None


def _fits(rectangle: Rectangle, frame: Size) -> bool:
    left, top, right, bottom = rectangle.convention.corners(rectangle.numbers)
    if not (left < right and top < bottom):
        return False
    try:
        left, top, right, bottom = rectangle.extent(frame, placing.IN_PIXELS).corners
    except UnusableLabels:
        return False
    width, height = frame
    return max(-left / width, -top / height, right / width - 1, bottom / height - 1) <= OVERHANG
