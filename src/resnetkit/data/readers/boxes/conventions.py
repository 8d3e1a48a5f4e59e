"""What the four numbers of a box mean, where a file does not say: the reading under which the boxes fit the images."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import shapes
from resnetkit.data.readers.boxes.listing import Corners, Listing, Size

MAX_SHARE = 1.5  # a coordinate above this is in pixels
SAMPLE = 500  # boxes
OVERHANG = 0.02  # the share of a side by which a box may leave the image and still fit
MOST_MISFITS = 0.25  # the share of boxes that may fail to fit under the right reading
MOST_OTHER_AREAS = 0.1  # the share of boxes whose stated area may differ under the right reading
CLEAR_MARGIN = (
    0.02  # the further share of boxes that must fail to fit before a reading is ruled out
)


class Convention(enum.Enum):
    XYXY = "two corners"
    XYWH = "the top left corner, width and height"
    CXCYWH = "the centre, width and height"

    def corners(self, numbers: Sequence[float]) -> Corners:
        x, y, third, fourth = numbers
        if self is Convention.CXCYWH:
            return shapes.centred(x, y, third, fourth)
        return (x, y, third, fourth) if self is Convention.XYXY else (x, y, x + third, y + fourth)


@dataclass(frozen=True)
class Numbers:
    """A box as it is written."""

    image: str
    values: Sequence[float]
    stated_size: tuple[float | None, float | None] = (None, None)
    degrees: float = 0
    area: object = None  # if the file gives one


def are_shares(boxes: Sequence[Numbers]) -> bool:
    """Whether most boxes are in shares of the image's sides. One mistyped row does not change the answer."""
    return 2 * sum(max(map(abs, box.values)) <= MAX_SHARE for box in boxes) > len(boxes)


def could_be_percent(found: Listing, boxes: Sequence[Numbers]) -> bool:
    """Whether boxes that are taken for pixels all lie in the first 100 of a much larger image."""
    if not boxes or are_shares(boxes) or any(max(box.values) > 100 for box in boxes):
        return False
    try:
        return max(found.size(boxes[0].image, boxes[0].stated_size)) >= 200
    except UnusableLabels:
        return False


def degrees_per_unit(angles: Sequence[float]) -> float:
    """For angles of no stated unit. Radians do not go past a full turn, and degrees hardly ever stay under 6.3."""
    return 1 if any(abs(angle) > 2 * math.pi + 0.01 for angle in angles) else math.degrees(1)


def by_area(boxes: Sequence[Numbers]) -> list[Convention]:
    """The readings under which the boxes have their stated areas. None has, where those are the areas of masks."""
    sample = boxes[:: len(boxes) // SAMPLE + 1]
    stated = [
        (box.values, box.area)
        for box in sample
        if isinstance(box.area, int | float) and 0 < box.area < 1e12
    ]

    def differs(convention: Convention, values: Sequence[float], area: float) -> bool:
        left, top, right, bottom = convention.corners(values)
        return not (
            left < right and math.isclose((right - left) * (bottom - top), area, rel_tol=0.01)
        )

    most = MOST_OTHER_AREAS * len(stated)
    return [
        one for one in Convention if stated and sum(differs(one, *box) for box in stated) <= most
    ]


def plausible(
    found: Listing, boxes: Sequence[Numbers], candidates: Sequence[Convention]
) -> list[Convention]:
    """The `candidates`, in their order, that the stated areas and the sizes of the images do not rule out."""
    matching = by_area(boxes)
    candidates = [one for one in candidates if one in matching] or candidates
    shares, sample = are_shares(boxes), list[tuple[Numbers, Size]]()
    for box in boxes[:: len(boxes) // SAMPLE + 1]:
        try:
            sample.append((box, (1, 1) if shares else found.size(box.image, box.stated_size)))
        except UnusableLabels:
            continue  # the unreadable image is reported later
    misfits = {one: sum(not _fits(one, box, size) for box, size in sample) for one in candidates}
    fewest = min(misfits.values())
    if fewest > max(1, MOST_MISFITS * len(sample)):
        return []
    return [one for one in candidates if misfits[one] <= 2 * fewest + CLEAR_MARGIN * len(sample)]


def undecided(subject: str, fitting: Sequence[Convention], remedy: str) -> ResnetkitError:
    if not fitting:
        return ResnetkitError(
            f"{subject} do not fit inside their images under any usual reading. {remedy}"
        )
    return ResnetkitError(
        f"{subject} could be {'; or '.join(one.value for one in fitting)}. {remedy}"
    )


def _fits(convention: Convention, box: Numbers, size: Size) -> bool:
    left, top, right, bottom = corners = convention.corners(box.values)
    if not (left < right and top < bottom):
        return False
    try:
        left, top, right, bottom = shapes.rectangle("", corners, box.degrees).corners
    except UnusableLabels:
        return False
    return (
        max(-left / size[0], -top / size[1], right / size[0] - 1, bottom / size[1] - 1) <= OVERHANG
    )
