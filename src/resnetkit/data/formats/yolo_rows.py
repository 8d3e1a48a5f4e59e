"""The rows of YOLO's label files. After the class number come fractions of the image's sides:

    box          x y width height, where x and y are the centre
    rotated box  x y width height angle
    pose         x y width height, and then x y or x y visibility for each keypoint
    polygon      x y for each of three or more vertices; an oriented box is a polygon of four

A confidence or a track id may end any of them, so a row's length alone does not give its form.
DOTA's rows differ: four corners in pixels, a name and a difficult flag.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import shapes
from resnetkit.data.pipeline.records import Inventory, Item, spread
from resnetkit.data.pipeline.shapes import Convention, Polygon, Quadrilateral, Rectangle, Shape

POSES, POLYGONS = "yolo-pose", "yolo-polygons"  # for --layout, where the rows could be either
LAYOUTS = (POSES, POLYGONS)
SAMPLED_ROWS = 300
NEARLY_ALL = 0.9
LEAST_ANGLES = 0.1  # of the rows; fewer odd numbers than this are slips
OVERHANG = 0.02  # the fraction of the image's side by which a pose's box may lie outside it
DOTA_ROW = re.compile(r"((?:[-+.\deE]+\s+){8})(\S+(?: \S+)*?)(?:\s+([012]))?")
DOTA_HEADINGS = ("imagesource:", "gsd:")
OTHER_ROWS = (
    "(to read other rows, name all of their cells in order, as in --box-columns x1,y1,x2,y2,label "
    "or, for VisDrone, x,y,w,h,counts,label,cut,hidden)"
)

Numbers = list[float]


@dataclass(frozen=True)
class _Form:
    """What the longer rows of one data set are."""

    are_poses: bool
    keypoint_shape: tuple[int, int] | None  # if data.yaml gives it
    degrees_per_unit: float  # of a fifth number; 0 if that is a confidence or a track id
    polygons_have_score: bool
    are_oriented_boxes: bool


def parse(
    inventory: Inventory,
    layout: str | None,
    keypoint_shape: tuple[int, int] | None,
    has_config: bool,
) -> None:
    """Give each item the shapes in its label file."""
    parsed = []
    for item in inventory.items:
        if not item.has_label_file:
            continue
        with item.parsing():
            lines = read_rows(inventory, item.origin)
            item.shapes = _dota_shapes(item.origin, lines)
            if not item.shapes:
                parsed.append((item, [_numbers(line) for line in lines]))

    rows = list(itertools.chain.from_iterable(item_rows for _, item_rows in parsed))
    long_rows = [numbers[1:] for numbers in rows if len(numbers) > 6]
    fifths = [numbers[5] for numbers in rows if len(numbers) == 6 and math.isfinite(numbers[5])]
    are_poses = keypoint_shape is not None or layout == POSES
    if not are_poses and layout != POLYGONS:
        are_poses = _are_poses(inventory, long_rows, has_config)
    form = _Form(
        are_poses,
        keypoint_shape,
        degrees_per_unit=shapes.degrees_per_unit(fifths) if _are_angles(fifths) else 0,
        polygons_have_score=2 * sum(len(row) % 2 for row in long_rows) > len(long_rows),
        are_oriented_boxes=all(len(row) // 2 == 4 for row in long_rows),
    )
    for item, item_rows in parsed:
        item.in_fractions = True
        with item.parsing():
            item.shapes = [_shape(inventory, item, numbers, form) for numbers in item_rows]


def _numbers(line: str) -> Numbers:
    try:
        return documents.numbers_in_row(line)
    except UnusableLabels as fault:
        raise UnusableLabels(f"{fault} {OTHER_ROWS}") from None


def _are_angles(fifths: Numbers) -> bool:
    """Return whether enough of the numbers after boxes can be neither confidences nor track ids."""
    others = [last for last in fifths if not (0 <= last <= 1 or (last.is_integer() and last >= -1))]
    return len(others) > LEAST_ANGLES * len(fifths)


def read_rows(inventory: Inventory, name: str) -> list[str]:
    try:
        lines = [line.partition("#")[0].strip() for line in inventory.lines(name)]
    except ResnetkitError:
        raise UnusableLabels("it is too large, or is not text") from None
    return [line for line in lines if line and not line.startswith(DOTA_HEADINGS)]


def _dota_shapes(name: str, lines: list[str]) -> list[Shape]:
    """Return a file's shapes if its rows are DOTA's, and otherwise none."""
    if not lines or not ("labeltxt" in name.lower() or re.search(r"\s[^\W\d]", lines[0])):
        return []
    quadrilaterals: list[Shape] = []
    for line in lines:
        match = DOTA_ROW.fullmatch(line)
        if match is None:
            return []
        points = documents.numbers_in_row(match[1])
        quadrilaterals.append(Quadrilateral(match[2], points, difficult=match[3] in ("1", "2")))
    return quadrilaterals


def _shape(inventory: Inventory, item: Item, numbers: Numbers, form: _Form) -> Shape:
    if len(numbers) < 5:
        raise _wrong_length(numbers)
    class_number, *values = numbers
    degrees = 0.0
    if form.are_poses and len(values) > 5:
        shape = form.keypoint_shape
        if shape and len(values) - 4 - math.prod(shape) not in (0, 1):
            raise UnusableLabels(
                f"a row has {len(numbers)} numbers, which does not fit kpt_shape {list(shape)}"
            )
        inventory.report_unused(item.origin, "keypoints; the box of each pose is read")
        values = values[:4]
    elif len(values) == 5 and form.degrees_per_unit:
        degrees = values.pop() * form.degrees_per_unit
    elif len(values) == 5 or (len(values) % 2 and form.polygons_have_score):
        what = "the last number of a row, which is taken for a confidence or a track id"
        inventory.report_unused(item.origin, what)
        values.pop()
    elif len(values) % 2:
        raise _wrong_length(numbers)

    if max(map(abs, values)) > shapes.MAX_FRACTION:
        raise UnusableLabels(
            f"its coordinates look like pixels, and YOLO's are fractions from 0 to 1 {OTHER_ROWS}"
        )
    if not class_number.is_integer():
        raise UnusableLabels(f"{class_number:g} is not the number of a class")
    if len(values) == 4:
        return Rectangle(int(class_number), values, Convention.CXCYWH, degrees)
    is_oriented = form.are_oriented_boxes and _is_parallelogram(values)
    is_rotated = is_oriented and not set(values) <= set(shapes.around(values))
    return Polygon(int(class_number), [values], is_rotated)


def _wrong_length(numbers: Numbers) -> UnusableLabels:
    return UnusableLabels(
        f"a row has {len(numbers)} numbers, where a box has 5 and a polygon 7, 9 or more"
    )


def _are_poses(inventory: Inventory, long_rows: list[Numbers], has_config: bool) -> bool:
    """Return whether rows with no kpt_shape are poses, or refuse if they could be polygons too.

    Where the later points lie says nothing, since keypoints may be outside their box.
    """
    rows = spread(long_rows, SAMPLED_ROWS)
    if not rows:
        return False
    length = Counter(map(len, rows)).most_common(1)[0][0]

    def nearly_all(test: Callable[[Numbers], bool]) -> bool:
        """Every pose has the same length, so a row of another counts against."""
        return sum(len(row) == length and test(row) for row in rows) >= NEARLY_ALL * len(rows)

    start_with_boxes = nearly_all(_starts_with_box)
    has_visibility_flags = length % 3 == 1 and nearly_all(lambda row: set(row[6::3]) <= {0, 1, 2})
    is_any_visible = any(2 in row[6::3] for row in rows)
    if has_visibility_flags and (is_any_visible or start_with_boxes):
        inventory.notes.note(
            "No kpt_shape is given. By their visibility flags, the rows are poses."
        )
        return True
    are_triangles = has_config and length == 6
    if not start_with_boxes or are_triangles or nearly_all(_is_parallelogram):
        return False
    # A prediction has a confidence in place of each visibility flag.
    keypoint_numbers = length - 4
    depth = 3 if keypoint_numbers % 2 and not keypoint_numbers % 3 else 2
    raise ResnetkitError(
        f"The YOLO rows in {inventory.root} could be polygons, or boxes with keypoints. "
        f"Pass --layout {POLYGONS} or --layout {POSES}; or for keypoints, put "
        f"kpt_shape: [{keypoint_numbers // depth}, {depth}] in data.yaml."
    )


def _starts_with_box(row: Numbers) -> bool:
    """Return whether the first four numbers could be a box that lies in the image."""
    left, top, right, bottom = Convention.CXCYWH.corners(row[:4])
    return left < right and top < bottom and max(-left, -top, right - 1, bottom - 1) <= OVERHANG


def _is_parallelogram(row: Numbers) -> bool:
    """Return whether a row is an oriented box, once its x and y are divided by different sides."""
    if len(row) // 2 != 4:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = row[:8]
    return math.hypot(x1 + x3 - x2 - x4, y1 + y3 - y2 - y4) <= 0.05 * math.hypot(x1 - x3, y1 - y3)
