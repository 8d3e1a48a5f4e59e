"""Which columns of a table hold boxes: by their headings, by --box-columns, or by a dialect."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.parsing import documents, headings
from resnetkit.data.parsing.sheets import Sheet
from resnetkit.data.pipeline.shapes import Convention
from resnetkit.data.tree import is_image

# Coordinates are compared by `headings.key`, without a prefix such as `bbox_` or a unit.
PREFIX = re.compile(r"^(boundingbox|bndbox|bbox|box|bb|roi|rect)(?=.)")
UNIT = re.compile(r"(px|pixels?|norm|normali[sz]ed|rel|pct|percent)$")
FOUR_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
TWO_CORNERS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("startx", "starty", "endx", "endy"),
    ("xstart", "ystart", "xend", "yend"),
    ("xleft", "ytop", "xright", "ybottom"),
    ("topleftx", "toplefty", "bottomrightx", "bottomrighty"),
    ("upperleftx", "upperlefty", "lowerrightx", "lowerrighty"),
    ("upperleftcornerx", "upperleftcornery", "lowerrightcornerx", "lowerrightcornery"),
]
CENTRES = [
    *(("cx", "cy"), ("xc", "yc"), ("xmid", "ymid"), ("xcenter", "ycenter")),
    *(("centerx", "centery"), ("xcentre", "ycentre"), ("centrex", "centrey")),
]
SIZES = [("w", "h"), ("width", "height")]
POINT = ("x", "y")
WHOLE_BOX = (*headings.BOX, "annotations", "coordinates", "coords")
COORDINATE_KEYS = {*itertools.chain(FOUR_CORNERS, *TWO_CORNERS, *CENTRES, *SIZES, POINT, WHOLE_BOX)}

# Signs of boxes in forms that are not read.
OTHER_BOX_HEADINGS = (
    *({"xmin", "ymin"}, {"xcenter", "ycenter"}, {"predictionstring"}, {"regionshapeattributes"}),
)
SHAPE_RECORD = re.compile(
    r"""["'](?:x|xmin|x1|topX|bbox|points|polygon|coordinates|rle|box2d)["']\s*:"""
)
FOUR_NUMBERS = re.compile(r"[\[( ]*(?:-?[\d.]+[\])]*[\s,;]+[\[(]*){3}-?[\d.]+")
SAMPLED_ROWS = 1000
MOST_CELLS = 12  # in a row of a table of boxes that has no header

# The tools that write tables with no header, by their headings. An empty heading is unused.
DIALECTS = {
    "RetinaNet and GTSDB": "image,x1,y1,x2,y2,object",
    "SKU-110K": "image,x1,y1,x2,y2,object,image_width,image_height",
    "makesense.ai": "object,xmin,ymin,width,height,image,image_width,image_height",
    "Google's AutoML": "split,image,object,xmin,ymin,,,xmax,ymax,,",
    "Google's AutoML with no splits": ",image,object,xmin,ymin,,,xmax,ymax,,",
    "Google's AutoML with no column of splits": "image,object,xmin,ymin,,,xmax,ymax,,",
}
# GTSRB has a row for each image, which also gives the margin around its sign.
WHOLE_IMAGE_DIALECT = {"roix1", "classid"}
EXAMPLE_FLAG = "--box-columns image,x1,y1,x2,y2,label"


@dataclass(frozen=True)
class BoxColumns:
    positions: tuple[int, ...]  # four; eight for a rotated box's corners; or one of whole boxes
    conventions: tuple[Convention, ...]  # those that the headings allow, the most usual first


def box_columns(header: Sequence[str]) -> BoxColumns | None:
    positions = _coordinate_positions(header)

    def find(groups: Iterable[tuple[str, ...]]) -> tuple[int, ...]:
        for group in groups:
            if positions.keys() >= set(group):
                return tuple(positions[key] for key in group)
        return ()

    corners, sizes = find([FOUR_CORNERS, *TWO_CORNERS]), find(SIZES)
    first_corner = find(group[:2] for group in TWO_CORNERS)
    if corners:
        return BoxColumns(corners, (Convention.XYXY,))
    if sizes and find(CENTRES):
        return BoxColumns(find(CENTRES) + sizes, (Convention.CXCYWH,))
    if sizes and first_corner:
        if _lacks_one_coordinate(header):
            return None
        return BoxColumns(first_corner + sizes, (Convention.XYWH,))
    if sizes and find([POINT]):
        return BoxColumns(find([POINT]) + sizes, (Convention.XYWH, Convention.CXCYWH))
    for convention in Convention:
        if convention.name.lower() in positions:  # as in bbox_xyxy
            return BoxColumns((positions[convention.name.lower()],), (convention,))
    heading = headings.first(header, WHOLE_BOX)
    if heading is None:
        return None
    any_convention = (Convention.XYWH, Convention.XYXY, Convention.CXCYWH)
    return BoxColumns((header.index(heading),), any_convention)


def is_header(cells: list[str]) -> bool:
    has_several = sum(map(bool, cells)) > 1
    return has_several and (box_columns(cells) is not None or _lacks_one_coordinate(cells))


def lists_boxes(sheet: Sheet) -> bool:
    """Return whether a table is one of boxes. A column named `box` may also number cartons."""
    columns = box_columns(sheet.header)
    if columns is None or len(columns.positions) > 1:
        return is_header(sheet.header)
    filled = (cell for cell in sheet.column(columns.positions[0]) if cell not in ("", "[]"))
    return any(len(re.findall(documents.NUMBER, c)) >= 4 for c in itertools.islice(filled, 20))


def has_boxes(sheet: Sheet) -> bool:
    """Return whether a table describes boxes, in a form that is read or in any other."""
    keys = set(map(headings.key, sheet.header))
    if keys >= WHOLE_IMAGE_DIALECT:
        return False
    if lists_boxes(sheet) or any(keys >= signs for signs in OTHER_BOX_HEADINGS):
        return True
    named = [at for at, heading in enumerate(sheet.header) if "box" in heading.lower()]
    for _, cells in sheet.rows[:SAMPLED_ROWS]:
        if any(map(SHAPE_RECORD.search, cells)) or any(is_shape(cells[at]) for at in named):
            return True
    return False


def is_shape(cell: str) -> bool:
    """Return whether a cell holds coordinates, or a record of them."""
    return bool(SHAPE_RECORD.search(cell) or FOUR_NUMBERS.search(cell[:200]))


def is_row_without_header(cells: list[str]) -> bool:
    """Return whether cells could be an image and a box. Only zeros and ones would be classes."""
    filled = [cell for cell in cells if cell]
    if len(filled) > MOST_CELLS or sum(map(is_image, filled)) != 1:
        return False
    has_box = any(all(map(_is_number, filled[at : at + 4])) for at in range(len(filled) - 3))
    return has_box and not set(filter(_is_number, filled)) <= {"0", "1", "-1", "0.0", "1.0"}


def header_of_dialect(path: Path, first_row: list[str]) -> list[str]:
    for dialect in DIALECTS.values():
        header = dialect.split(",")
        if len(first_row) <= len(header):
            cells = first_row + [""] * (len(header) - len(first_row))
            if all(map(_fits_heading, cells, header)) and bool(cells[0]) == bool(header[0]):
                return header
    raise ResnetkitError(
        f"{path} looks like a table of boxes with no header. Say what its columns are, as in "
        f"{EXAMPLE_FLAG}; or add a first row with image, label, xmin, ymin, xmax and ymax."
    )


def _fits_heading(cell: str, heading: str) -> bool:
    if heading == "image":
        return is_image(cell)
    if heading in ("object", "split"):
        return bool(cell) and not is_image(cell)
    return _is_number(cell) or not (cell or heading)


def with_stated_columns(sheet: Sheet, stated: Sequence[str]) -> Sheet | None:
    """Return a table under the headings that --box-columns gives it, or None if it does not fit.

    The flag either picks the table's own headings, or says in order what each of its columns is.
    Then it may leave out the column of images.
    """
    keys = [headings.key(heading) for heading in sheet.header]
    if all(headings.key(name) in keys for name in stated):
        return Sheet(_picked(sheet.header, stated), sheet.rows)
    header = stated_roles(stated)
    if len(keys) == len(header) + 1 and sheet.rows:
        image_position = next((at for at, cell in enumerate(sheet.rows[0][1]) if is_image(cell)), 0)
        header.insert(image_position, "image")
    return Sheet(header, sheet.rows) if len(keys) == len(header) else None


def stated_roles(stated: Sequence[str]) -> list[str]:
    """Return the headings for --box-columns. A user who says x and y means the top left corner."""
    corner = {"x": "left", "y": "top"}
    header = [corner.get(headings.key(name), name) for name in stated]
    if box_columns(header) is None:
        raise ResnetkitError(
            f"--box-columns {','.join(stated)} names no whole box. Use x1,y1,x2,y2 for two "
            "corners, x,y,w,h for the top left corner and the size, or cx,cy,w,h for the centre."
        )
    return header


def _picked(header: list[str], stated: Sequence[str]) -> list[str]:
    """Return a header in which only the stated columns count. Unknown names are two corners."""
    if box_columns(stated) or len(stated) not in (4, 5):
        roles = stated_roles(stated)
    elif tuple(map(_bare, stated[2:4])) in SIZES:  # then the images may tell corner from centre
        roles = [*POINT, "w", "h", "label"][: len(stated)]
    else:
        roles = ["x1", "y1", "x2", "y2", "label"][: len(stated)]
    if len(roles) == 5 and _bare(roles[4]) not in COORDINATE_KEYS:
        roles[4] = "label"
    role_of = dict(zip(map(headings.key, stated), roles, strict=True))
    renamed = []
    for heading in header:
        is_label = "label" in roles and headings.key(heading) in headings.LABEL
        would_compete = is_label or _bare(heading) in COORDINATE_KEYS
        other = f"the other {heading} column" if would_compete else heading
        renamed.append(role_of.get(headings.key(heading), other))
    return renamed


def _is_number(cell: str) -> bool:
    return re.fullmatch(documents.NUMBER, cell.replace(",", ".")) is not None


def _bare(heading: str) -> str:
    return UNIT.sub("", PREFIX.sub("", headings.key(heading)))


def _coordinate_positions(header: Sequence[str]) -> dict[str, int]:
    """Return each column's position by its bare heading. `bbox_width` wins over `width`."""
    positions = {_bare(heading): at for at, heading in enumerate(header)}
    for position, heading in enumerate(header):
        if PREFIX.match(headings.key(heading)):
            positions[_bare(heading)] = position
    return positions


def _lacks_one_coordinate(header: Sequence[str]) -> bool:
    present = set(map(_bare, header))
    return any(len(present.intersection(group)) == 3 for group in TWO_CORNERS)
